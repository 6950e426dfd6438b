"""Inductor's entry points. Importing them takes seconds, so only its backend imports this."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._guards import TracingContext, tracing
from torch._inductor.compile_fx import compile_fx
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.exc import InvalidCxxCompiler
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv


def has_cpp_compiler() -> bool:
    try:
        get_cpp_compiler()
    except InvalidCxxCompiler:
        return False
    return True


def compile_module(
    module: torch.fx.GraphModule,
    make_inputs: Callable[[], Sequence[torch.Tensor]],
    options: dict[str, Any],
) -> Callable[..., Any]:
    """Compile an FX module for inputs like those that `make_inputs` builds, without Dynamo."""
    # Inductor's own disk cache is used only under a tracing context with a shape environment.
    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    with mode:
        inputs = make_inputs()
    with tracing(TracingContext(mode)):
        compiled: Any = compile_fx(module, inputs, config_patches=options)

    def run(*tensors: torch.Tensor) -> Any:
        # AOTAutograd makes the first call under a dispatch mode that lints custom ops. Under any
        # mode, a kernel's own conjugate views are ignored, so a complex `pinv` comes out wrong.
        with torch._C._DisableTorchDispatch():
            return compiled(*tensors)

    return run
