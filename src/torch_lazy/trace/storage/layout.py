"""How a tensor reads its storage, apart from the offset."""

import math
import weakref
from collections.abc import Iterable
from typing import Any, Self

import torch

from torch_lazy import system
from torch_lazy._torch.tensors import set_lazy_bits
from torch_lazy.graph.sizes import NotPolynomial, common_divisor
from torch_lazy.interrupts import new_lock
from torch_lazy.memory import hardware

HOST = torch.device("cpu")
"""For numbers made into tensors, and the `device` of nodes. Data is on `hardware.device`."""


class Layout:
    """A dtype, sizes, strides, and the conjugate and negative bits.

    Layouts are interned, so equal ones are the same object and hash by identity.
    """

    __slots__ = (
        "__weakref__", "arrangement", "axes", "conj", "dense", "dtype", "extent", "nbytes", "neg",
        "numel", "parts", "plain", "shape", "stride",
    )  # fmt: skip

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    conj: bool
    neg: bool
    numel: int
    extent: int
    """The elements from the first one read to the last, gaps included."""
    nbytes: int
    axes: tuple[int, ...]
    """The dimensions that move through the storage, outermost first."""
    dense: bool
    """Whether each element of the extent is read exactly once."""
    plain: bool
    """Dense, and with neither bit set: the only kind of layout that a buffer has."""
    parts: tuple[str, tuple[int, ...]] | None
    """Its template and integers, once `templates` has been asked."""
    arrangement: tuple[Any, ...] | None
    """The order of its strides, once `shape_cache` has been asked."""

    def __new__(
        cls,
        dtype: torch.dtype,
        shape: tuple[int, ...],
        stride: tuple[int, ...],
        conj: bool = False,
        neg: bool = False,
    ) -> Self:
        key = (dtype, tuple(shape), stride, conj, neg)
        with _interning:
            self = _interned.get(key)
            if self is None:
                self = super().__new__(cls)
                self.dtype, self.shape, self.stride, self.conj, self.neg = key
                self._derive()
                _interned[key] = self
        return self  # type: ignore[return-value]

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.dtype, self.shape, self.stride, self.conj, self.neg)

    def _derive(self) -> None:
        shape, stride = self.shape, self.stride
        self.parts = self.arrangement = None
        self.numel = math.prod(shape)
        moving = [d for d in range(len(shape)) if shape[d] > 1 and stride[d]]
        self.axes = tuple(sorted(moving, key=stride.__getitem__, reverse=True))
        self.extent = self.numel and 1 + sum((shape[d] - 1) * stride[d] for d in moving)
        self.nbytes = self.extent * self.dtype.itemsize
        self.dense = self.extent == self.numel and not self.may_repeat_elements()
        self.plain = self.dense and not self.conj and not self.neg

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        return cls(tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())

    @classmethod
    def flat(cls, nbytes: int, dtype: torch.dtype = torch.uint8) -> Self:
        """One dimension over `nbytes`: of `dtype` if that divides them, or else of bytes."""
        if nbytes % dtype.itemsize:
            dtype = torch.uint8
        return cls(dtype, (nbytes // dtype.itemsize,), (1,))

    def may_repeat_elements(self) -> bool:
        """False if no two indices name the same element; True if they do or might."""
        if not self.numel:
            return False
        reach = count = 1
        for d in reversed(self.axes):
            if self.stride[d] < reach:
                return True
            reach += (self.shape[d] - 1) * self.stride[d]
            count *= self.shape[d]
        return count != self.numel

    def grid(
        self, total: int, offset: int, rows: Iterable[int] = ()
    ) -> list[tuple[int, int, int, int]] | None:
        """This view as a box in a storage of `total` elements, reshaped to suit it.

        Gives (size, start, count, step) for each dimension of that reshape, or None where the
        view is no such box, as with overlapping views. The reshape also has a dimension for
        each stride in `rows`.
        """
        spans = [(self.stride[d], self.shape[d]) for d in self.axes]
        if extra := [(x, 1) for x in rows if all(x != stride for stride, _ in spans)]:
            spans = sorted(spans + extra, key=lambda span: span[0], reverse=True)
        box = []
        outer = total
        for stride, count in [*spans, (1, 1)]:
            inner = common_divisor(stride, outer)
            try:
                size, start, step = outer // inner, offset % outer // inner, stride // inner
            except NotPolynomial:
                return None
            if start + (count - 1) * step >= size:
                return None
            if size > 1:
                box.append((size, start, count, step))
            outer = inner
        return box

    def empty(self) -> torch.Tensor:
        """An uninitialised hardware tensor with these sizes and strides."""
        return torch.empty_strided(
            self.shape, self.stride, dtype=self.dtype, device=hardware.device
        )

    def view(self, data: torch.Tensor, offset: int) -> torch.Tensor:
        """A hardware tensor that reads the storage of `data` in this layout."""
        if data.dtype is self.dtype:
            view = data.as_strided(self.shape, self.stride, offset)
        else:
            view = data.new_empty(0, dtype=self.dtype)
            view.set_(data.untyped_storage(), offset, self.shape, self.stride)
        return set_lazy_bits(view, self.conj, self.neg) if self.conj or self.neg else view

    def conform(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same values with exactly this plain layout, copied only if they must be."""
        stride = tensor.stride()
        if not (tensor.storage_offset() or tensor.is_conj() or tensor.is_neg()):
            if stride == self.stride:
                return tensor
            if all(stride[d] == self.stride[d] for d in self.axes):
                return tensor.as_strided(self.shape, self.stride)
        return self.empty().copy_(tensor)

    def __repr__(self) -> str:
        return f"Layout({self.dtype}, {self.shape}, {self.stride}, {self.conj}, {self.neg})"


_interned: "weakref.WeakValueDictionary[tuple[object, ...], Layout]" = weakref.WeakValueDictionary()
_interning = new_lock()
# A child must not inherit the lock from a thread that it does not have.
system.at_fork(
    before=_interning.acquire, after_in_parent=_interning.release, after_in_child=_interning.release
)
