"""Giving a call's outputs the aliasing that they had when it was captured."""

import collections
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from torch_lazy._torch.dynamo import base_of
from torch_lazy.trace.device_state import NotRepeatable
from torch_lazy.trace.storage.buffer import Buffer, buffer_of, is_lazy
from torch_lazy.trace.storage.layout import Layout


class Outputs:
    """Each new buffer gets one tensor. The other outputs are views, which autograd knows of."""

    def __init__(
        self,
        returned: Sequence[Any],
        given: Sequence[Tensor],
        index: Mapping[Buffer, int],
        results: Container[Buffer],
    ) -> None:
        """`index` says which of the `given` tensors is on a buffer, and `results` are new."""
        sharing: dict[Buffer, dict[int, Tensor]] = collections.defaultdict(dict)
        for value in returned:
            if is_lazy(value) and (buffer_of(value) in index or buffer_of(value) in results):
                sharing[buffer_of(value)][id(value)] = value
            elif not isinstance(value, int | float | torch.Size | None):
                what = f"a tensor on {value.device}" if isinstance(value, Tensor) else type(value)
                raise NotRepeatable(f"it returns {what}")
        new = {
            b: _common_base(list(same.values())) for b, same in sharing.items() if b not in index
        }
        self.made = list(new.values())
        """The stand-in of each new buffer's tensor."""

        values = [*given, *self.made]
        places = {id(value): i for i, value in enumerate(values)}
        self._extras: list[Callable[[Sequence[Tensor]], Any]] = []
        for value in returned:
            if id(value) not in places:
                places[id(value)] = len(values) + len(self._extras)
                if isinstance(value, Tensor):
                    buffer = buffer_of(value)
                    i = index[buffer] if buffer in index else places[id(new[buffer])]
                    self._extras.append(_view_maker(value, values[i], i))
                else:
                    self._extras.append(lambda _, constant=value: constant)  # type: ignore[misc]
        self._order = [places[id(value)] for value in returned]

    def assemble(self, values: list[Tensor]) -> tuple[Any, ...]:
        """The outputs, given the real tensors for `given` and then for `made`."""
        everything = [*values, *[make(values) for make in self._extras]]
        return tuple(map(everything.__getitem__, self._order))


def _common_base(tensors: list[Tensor]) -> Tensor:
    differentiable = [each for each in tensors if each.requires_grad]
    if len(differentiable) > 1:
        return base_of(differentiable[0])
    return (differentiable or tensors)[0]


def _view_maker(view: Tensor, base: Tensor, i: int) -> Callable[[Sequence[Tensor]], Tensor]:
    layout, whole = Layout.of(view), Layout.of(base)
    if (layout.dtype, layout.conj, layout.neg) != (whole.dtype, whole.conj, whole.neg):
        raise NotRepeatable("it returns a view that reinterprets its base")
    tracked, detached = view.grad_fn is not None, base.requires_grad and not view.requires_grad
    if tracked and (whole.may_repeat_elements() or not _only_views_between(view, base)):
        raise NotRepeatable("it returns an alias whose gradient is not that of a view")
    if view.requires_grad and not base.requires_grad:
        raise NotRepeatable("it returns a new leaf that requires grad")
    start = view.storage_offset() - base.storage_offset()

    def make(values: Sequence[Tensor]) -> Tensor:
        real = values[i].detach() if detached else values[i]
        with torch.set_grad_enabled(tracked):
            return real.as_strided(layout.shape, layout.stride, real.storage_offset() + start)

    return make


def _only_views_between(view: Tensor, base: Tensor) -> bool:
    if not base.requires_grad or base_of(view) is not base_of(base):
        return False
    node, end = view.grad_fn, get_gradient_edge(base).node
    while node is not end:
        if node is None or isinstance(node, BackwardCFunction) or len(node.next_functions) != 1:
            return False
        node = node.next_functions[0][0]
    return True
