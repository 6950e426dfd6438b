"""What the user is told of a backend's fault, and the ops that are left to PyTorch after one."""

import weakref
from collections.abc import Hashable

from torch_lazy.backends.base import Backend
from torch_lazy.trace.program import Instruction, Program
from torch_lazy.trace.storage.layout import Layout


class MismatchError(RuntimeError):
    """A compiled graph gave other results than the interpreter, under `check="on"`."""


class MismatchWarning(UserWarning):
    """A compiled graph gave other results than the interpreter. The program never saw them."""


class UncompiledOpWarning(UserWarning):
    """A backend failed to compile an op, which PyTorch runs in its place."""


_distrusted: weakref.WeakKeyDictionary[Backend, frozenset[Hashable]] = weakref.WeakKeyDictionary()


def kind_of(instruction: Instruction) -> Hashable:
    """Calls of one kind are taken to share a fault: the op, its dtypes and its modes."""
    signature = instruction.signature
    layouts = [x for x in (*signature.operands, *signature.results) if isinstance(x, Layout)]
    modes = tuple(x for x in signature.arguments if isinstance(x, str))
    return signature.operator.family, frozenset(x.dtype for x in layouts), modes


def distrust(backend: Backend, instruction: Instruction) -> None:
    """The op fails on its own, so no later graph gives its kind to the backend."""
    _distrusted[backend] = _distrusted.get(backend, frozenset()) | {kind_of(instruction)}


def distrusted_in(program: Program, backend: Backend) -> frozenset[int]:
    """The positions of the instructions that the backend is not to be given."""
    if not (kinds := _distrusted.get(backend)):
        return frozenset()
    return frozenset(i for i, x in enumerate(program.instructions) if kind_of(x) in kinds)
