"""Reads and writes through views, as reshapes, permutes, slices and scatters.

`as_strided` is never used: it depends on how a compiler lays a value out, and it blocks fusion. A
view that slices cannot express, or whose offset is an input, is gathered by computed indices.
"""

from dataclasses import dataclass, field

import torch

from torch_lazy._torch.dispatch import aten
from torch_lazy.graph.builder import Builder
from torch_lazy.graph.node import Value
from torch_lazy.trace.storage.layout import HOST, Layout


@dataclass(frozen=True, slots=True)
class Contents:
    """A buffer's whole contents at one moment: `value`, stored in the plain `layout`."""

    value: Value
    layout: Layout
    reads: dict[tuple[Layout, int | Value], Value] = field(default_factory=dict)


def read(b: Builder, contents: Contents, view: Layout, offset: int | Value) -> Value:
    if view is contents.layout:
        return contents.value
    if not view.numel:
        return b.full(view.shape, 0, view.dtype)
    if (view, offset) not in contents.reads:
        contents.reads[view, offset] = _read(b, contents, view, offset)
    return contents.reads[view, offset]


def _read(b: Builder, contents: Contents, view: Layout, offset: int | Value) -> Value:
    value = _elements(b, contents, view.dtype)
    box = _box(contents, view, offset, value.shape[0])
    if box is None:
        value = b.call(aten.index.Tensor, value, [_addresses(b, view, offset)])
    else:
        value = b.reshape(value, [size for size, *_ in box])
        for dim, (_, start, count, step) in enumerate(box):
            value = b.slice(value, dim, start, count, step)
    return b.expand(_apply_bits(b, _unflattened(b, value, view), view), view.shape)


def _box(
    contents: Contents, view: Layout, offset: int | Value, total: int
) -> list[tuple[int, int, int, int]] | None:
    """In the buffer's own shape if that will do: a compiler sees through slices, not reshapes."""
    if isinstance(offset, Value):
        return None
    own = contents.layout
    rows = [own.stride[d] for d in own.axes] if own.dtype is view.dtype else []
    return view.grid(total, offset, rows) or view.grid(total, offset)


def _unflattened(b: Builder, elements: Value, layout: Layout) -> Value:
    """From a layout's distinct elements in the order of the storage, to its dimensions."""
    order = _storage_order(layout)
    value = b.reshape(elements, [layout.shape[d] if d in layout.axes else 1 for d in order])
    return b.permute(value, [order.index(d) for d in range(len(order))])


def write(
    b: Builder, contents: Contents, view: Layout, offset: int | Value, new: Value
) -> Contents:
    """The contents after `new` is stored through a view that repeats no element."""
    if not view.numel:
        return contents
    new = _apply_bits(b, new, view)
    if view.dense and view.nbytes == contents.layout.nbytes:
        return Contents(new, Layout(view.dtype, view.shape, view.stride))
    new = b.permute(new, _storage_order(view))
    value = _elements(b, contents, view.dtype)
    box = _box(contents, view, offset, value.shape[0])
    if box is None:
        addresses = _addresses(b, view, offset)
        value = b.call(aten.index_put.default, value, [addresses], b.reshape(new, addresses.shape))
    else:
        nested = [b.reshape(value, [size for size, *_ in box])]
        for dim, (_, start, count, step) in enumerate(box):
            nested.append(b.slice(nested[-1], dim, start, count, step))
        value = b.reshape(new, nested[-1].shape)
        for dim, (_, start, _, step) in reversed(list(enumerate(box))):
            value = b.replace_slice(nested[dim], value, dim, start, step)
    value = b.flatten(value)
    if view.dtype is contents.layout.dtype:
        return Contents(_unflattened(b, value, contents.layout), contents.layout)
    if contents.layout.nbytes % view.dtype.itemsize:
        whole = _elements(b, contents, torch.uint8)
        value = b.replace_slice(whole, _reinterpret(b, value, torch.uint8), 0, 0)
    return Contents(value, Layout.flat(contents.layout.nbytes, value.dtype))


def _storage_order(layout: Layout) -> list[int]:
    """A permutation that sorts the dimensions that move by stride, and leaves the rest alone."""
    axes = iter(layout.axes)
    return [next(axes) if d in layout.axes else d for d in range(len(layout.shape))]


def _elements(b: Builder, contents: Contents, dtype: torch.dtype) -> Value:
    """The storage as a vector of `dtype`, less any bytes left over at its end."""
    value = b.flatten(b.permute(contents.value, _storage_order(contents.layout)))
    spare = contents.layout.nbytes % dtype.itemsize
    if spare:
        value = b.slice(_reinterpret(b, value, torch.uint8), 0, 0, contents.layout.nbytes - spare)
    return _reinterpret(b, value, dtype)


def _reinterpret(b: Builder, vector: Value, dtype: torch.dtype) -> Value:
    if vector.dtype is dtype:
        return vector
    if vector.dtype.is_complex:
        return _reinterpret(b, b.flatten(b.call(aten.view_as_real.default, vector)), dtype)
    if dtype.is_complex:
        parts = _reinterpret(b, vector, dtype.to_real())
        pairs = b.reshape(parts, (parts.shape[0] // 2, 2))
        return b.call(aten.view_as_complex.default, _packed(b, pairs))
    return b.call(aten.view.dtype, _packed(b, vector), dtype)


def _packed(b: Builder, value: Value) -> Value:
    """A copy with the unit stride and zero offset that views of another dtype insist on."""
    return b.call(aten.clone.default, value, memory_format=torch.contiguous_format)


def _addresses(b: Builder, view: Layout, offset: int | Value) -> Value:
    """Where each distinct element of the view lies in the storage, outermost dimension first."""
    addresses = offset if isinstance(offset, Value) else b.full((1,), offset, torch.int64)
    addresses = b.reshape(addresses, (1,))
    for i, d in enumerate(view.axes):
        size, stride = view.shape[d], view.stride[d]
        steps = b.call(aten.arange.default, size, device=HOST)
        steps = steps if stride == 1 else b.call(aten.mul.Tensor, steps, stride)
        steps = b.reshape(steps, (size, *[1] * (len(view.axes) - i - 1)))
        addresses = b.call(aten.add.Tensor, addresses, steps)
    return addresses


def _apply_bits(b: Builder, value: Value, view: Layout) -> Value:
    if view.conj:
        value = b.call(aten._conj_physical.default, value)
    return b.call(aten.neg.default, value) if view.neg else value
