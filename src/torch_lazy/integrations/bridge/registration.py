"""What Dynamo is told: the backend's name, and to keep out of torch_lazy's own code."""

import os
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torch_lazy._torch import dynamo, dynamo_import
from torch_lazy.backends import topology
from torch_lazy.config import PACKAGE_DIR
from torch_lazy.integrations.bridge import inspection
from torch_lazy.integrations.bridge.calls import BridgedGraph

_ROOT = f"{PACKAGE_DIR}{os.sep}"
# Not all of the package: Dynamo must still inline the hooks and patches that other devices meet.
_OPAQUE = ("device/module.py", "diagnostics/", "lowering/", "metrics.py", "runtime/", "trace/")


def compile_graph(
    module: torch.fx.GraphModule, examples: Sequence[Any], **settings: Any
) -> Callable[..., Any]:
    """The backend. A graph with no lazy tensor in it runs as it stands."""
    if settings:
        raise ValueError(
            f'torch.compile(backend="lazy") takes no {" or ".join(settings)}; '
            "choose the compiler with torch_lazy.config.backend"
        )
    return _compile_if_lazy(module) or module.forward


def _compile_if_lazy(module: torch.fx.GraphModule) -> Callable[..., Any] | None:
    return BridgedGraph(module).call if inspection.lazy_devices(module) else None


def register() -> None:
    dynamo.register_backend("lazy", compile_graph)
    dynamo_import.divert_inductor(_compile_if_lazy)
    dynamo.lay_out_fake_convolutions()
    dynamo.spell_out_fake_devices(lambda: topology.default_device().ordinal)
    dynamo.never_inline(os.path.join(_ROOT, path) for path in _OPAQUE)
    for name, module in list(sys.modules.items()):
        if name.startswith("torch_lazy."):
            for code in _code_in(vars(module), name):
                dynamo.never_trace_below(code)


def _code_in(namespace: Any, module_name: str) -> Iterator[types.CodeType]:
    """The code of a module's functions and methods, and of those that they define."""
    for value in list(namespace.values()):
        if type(value) is types.FunctionType and value.__code__.co_filename.startswith(_ROOT):
            yield from _with_nested(value.__code__)
        elif isinstance(value, type) and value.__module__ == module_name:
            yield from _code_in(vars(value), "")


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)
