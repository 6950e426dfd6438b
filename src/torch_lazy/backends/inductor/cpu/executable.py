"""Running what Inductor generated, without importing Inductor."""

import ctypes
import functools
import marshal
import math
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from torch_lazy import native, system
from torch_lazy._torch.inductor.runtime import DATA_POINTER_FUNCTION
from torch_lazy.backends.inductor.cpu import externs
from torch_lazy.backends.inductor.cpu.linking import take_apart
from torch_lazy.backends.inductor.cpu.steps import Steps
from torch_lazy.backends.inductor.kernels import library, ops
from torch_lazy.graph import Graph
from torch_lazy.memory import allocator

if TYPE_CHECKING:
    from torch_lazy._torch.inductor.codegen import Code

SUPPLIED = {
    "extern_kernels": externs.Kernels(),
    "empty_strided_cpu": allocator.empty,
    "arena": allocator.arena,
}

_SETTLED = 4
"""By this run the interpreter's memory is no longer needed."""


@dataclass(frozen=True, slots=True)
class Built:
    """An executable as data."""

    bytecode: bytes
    steps: Steps | None
    library: bytes | None
    kernels: dict[str, int]
    """Each kernel's name in the bytecode, and its number in the library."""
    constants: dict[str, torch.Tensor]
    guards: str
    donations: dict[int, int]
    """Those of the graph's that it takes."""
    own_kernels: bytes | None
    """Their library, if it calls any."""
    unapplied: dict[str, str]
    """The tuning patches that did not fit this torch, each with its error."""


def build_library(code: "Code", graph: Graph) -> Built:
    from torch_lazy._torch.inductor import codegen, tuning

    parts = take_apart(code.source, [*SUPPLIED, *code.constants], len(graph.symbols))
    bytecode = marshal.dumps(compile(parts.python, "<inductor>", "exec"))
    generated = None if parts.cpp is None else codegen.build_library(parts.cpp)
    own = library.build() if any(x.op in ops.ALL for x in graph.nodes) else None
    rest = code.constants, code.guards, dict(graph.donations), own, dict(tuning.unapplied)
    return Built(bytecode, parts.steps, generated, parts.kernels, *rest)


class InductorExecutable:
    def __init__(self, built: Built) -> None:
        self.built = built
        self._runs = 0
        self._donations = sorted(built.donations.items())
        if built.own_kernels is not None:
            library.load(built.own_kernels)
        self._namespace: dict[str, Any] = {**SUPPLIED, **built.constants, **_kernels(built)}
        exec(marshal.loads(built.bytecode), self._namespace)

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        self._runs += 1
        if self._runs == _SETTLED:
            system.trim_heap()
        if native.is_on and self.built.steps is not None:
            wrapper, integers, symbols = self._native
            table = integers(*inputs[len(inputs) - symbols :])
            returned = native.library.run_wrapper(wrapper, inputs, table)
        else:
            returned = self._namespace["call"](list(inputs))
        return with_donors(returned, inputs, self._donations)

    @functools.cached_property
    def _native(self) -> tuple[Any, Callable[..., list[int]], int]:
        """The wrapper; the function for its table of integers; how many symbols that takes."""
        steps, namespace = self.built.steps, self._namespace
        assert steps is not None
        exec(marshal.loads(steps.bytecode), namespace)
        wrapper = native.library.new_wrapper({
            "steps": steps.steps, "registers": steps.registers, "outputs": steps.outputs,
            "kernels": {name: namespace[name].__self__ for name in self.built.kernels},
            "lambdas": namespace["lambdas"], "address_of": library.address_of,
            "allocate": allocator.empty, "least_kept": allocator.MIN_BYTES,
        })  # fmt: skip
        return wrapper, namespace["integers"], namespace["integers"].__code__.co_argcount

    def fits(self, sizes: Sequence[int]) -> bool:
        return guards_hold(self.built.guards, sizes)


def with_donors(
    returned: Sequence[torch.Tensor], inputs: Sequence[Any], donations: list[tuple[int, int]]
) -> list[torch.Tensor]:
    """Generated code leaves out each output that it has written over an input."""
    outputs = list(returned)
    for output, donor in donations:
        outputs.insert(output, inputs[donor])
    return outputs


def guards_hold(guards: str, sizes: Sequence[int]) -> bool:
    symbols = {f"t{i}": size for i, size in enumerate(sizes)}
    return bool(eval(guards, {"L": symbols, "math": math, "torch": torch}))


def _kernels(built: Built) -> dict[str, types.BuiltinFunctionType]:
    if built.library is None:
        return {}
    look_up = library.load_library(built.library, ctypes.PyDLL).kernel_number
    look_up.argtypes, look_up.restype = (ctypes.c_int, ctypes.c_void_p), ctypes.py_object
    return {name: look_up(number, DATA_POINTER_FUNCTION) for name, number in built.kernels.items()}
