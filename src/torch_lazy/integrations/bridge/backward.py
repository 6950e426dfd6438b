"""The backward pass of a captured graph: one autograd node, which records one entry."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_lazy._torch import dynamo
from torch_lazy.device.module import get_rng_state, set_rng_state
from torch_lazy.integrations.bridge.fragment import Fragment, Operands, placement
from torch_lazy.trace.block import Kept
from torch_lazy.trace.capture import Capture, RandomOp, capturing, stand_in
from torch_lazy.trace.device_state import DeviceState, NotRepeatable
from torch_lazy.trace.storage.buffer import Buffer, buffer_of
from torch_lazy.trace.storage.layout import Layout

MAX_PATTERNS = 64

_WAY_OUT = "run this function without torch.compile: the lazy device still compiles its ops"


@contextlib.contextmanager
def rehearsal(state: DeviceState) -> Iterator[Capture]:
    """A capture that leaves the generator, grad mode and autocast as they were."""
    generator = get_rng_state()
    try:
        with dynamo.switches_restored(), capturing(state, get_rng_state) as capture:
            yield capture
    finally:
        set_rng_state(generator)


class Backward:
    """Keeps autograd's graph of the stand-ins, and captures a block per pattern of gradients.

    The block for dense gradients of all outputs is captured at once. That shows what to save, and
    that there will be a block to use: any gradients can be brought to that pattern.
    """

    def __init__(self, forward: Fragment, argument_count: int, draws: Sequence[RandomOp]) -> None:
        values = forward.values
        self._forward = forward
        self._draws = {(x.state, Layout.of(x.tensor)): buffer_of(x.tensor) for x in draws}
        self._argument_count = argument_count
        first_made = len(values) - len(forward.outputs.made)
        self.outputs = [i for i in range(first_made, len(values)) if values[i].requires_grad]
        self.inputs = [i for i in range(argument_count) if values[i].requires_grad]
        """Like `outputs` and `saved`, as positions in the forward fragment's values."""

        self._dense = [Layout.of(_like(values[i])) for i in self.outputs]
        tangents = [Buffer(layout, forward.state.device).new_tensor() for layout in self._dense]
        capture, stand_ins, grads = self._capture(tangents)
        self.inputs = [i for i, grad in zip(self.inputs, grads, strict=True) if grad is not None]
        grads = [grad for grad in grads if grad is not None]
        if not grads:
            raise NotRepeatable("no gradient reaches its inputs")

        same_as = self._repeated_draws(capture)
        used = {*capture.live.values(), *map(buffer_of, grads), *same_as.values()}
        self.saved = [i for i, value in enumerate(values) if buffer_of(value) in used]
        self._saved_layouts = [buffer_of(values[i]).layout for i in self.saved]
        unsaved = used.difference(map(buffer_of, values))
        self._kept = {x: place for x, place in forward.results.items() if x in unsaved}
        self._kept_places = list(self._kept.values())
        self._for_dense = self._fragment(capture, stand_ins, grads)
        self._patterns: dict[Any, Fragment | None] = {_pattern(tangents): self._for_dense}
        self.written = [self.saved[i] for i in self._for_dense.written if i < len(self.saved)]
        self.pinned = {self.saved[i] for i in self._for_dense.pinned if i < len(self.saved)}

    def _capture(self, tangents: Sequence[Tensor | None]) -> tuple[Capture, list[Tensor], Any]:
        values = self._forward.values
        pairs = zip(self.outputs, tangents, strict=True)
        outputs = [values[i] for i, tangent in pairs if tangent is not None]
        with rehearsal(self._forward.state) as capture:
            torch.set_autocast_enabled("lazy", False)
            stand_ins = [stand_in(tangent) for tangent in tangents if tangent is not None]
            inputs = [values[i] for i in self.inputs]
            state = get_rng_state()
            grads = torch.autograd.grad(
                outputs, inputs, stand_ins, retain_graph=True, allow_unused=True
            )
            if not state.equal(get_rng_state()):  # A checkpoint puts it back.
                raise NotRepeatable("its backward pass draws random numbers")
        return capture, stand_ins, grads

    def _repeated_draws(self, capture: Capture) -> dict[Buffer, Buffer]:
        """A checkpoint draws again what the forward pass drew, so that is used instead."""
        written = {buffer_of(self._forward.values[i]) for i in self._forward.written}
        same_as = {}
        for draw in capture.draws:
            first = self._draws.get((draw.state, Layout.of(draw.tensor)))
            if first is None or first in written:
                raise NotRepeatable("its backward pass draws random numbers")
            same_as[buffer_of(draw.tensor)] = first
        return same_as

    def _fragment(self, capture: Capture, tangents: list[Tensor], grads: Any) -> Fragment:
        operands = [*(self._forward.values[i].detach() for i in self.saved), *tangents]
        same_as = self._repeated_draws(capture)
        fragment = Fragment(capture, self._forward.state, operands, grads, self._kept, same_as)
        for i in fragment.written:
            is_argument = i < len(self.saved) and self.saved[i] < self._argument_count
            if i < len(operands) and not is_argument:
                raise NotRepeatable("its backward pass writes to a gradient or a saved tensor")
        return fragment

    def new_kept(self) -> Kept:
        return Kept(self._kept_places, self._forward.block.results)

    def record(self, saved: Operands, kept: Kept, tangents: Sequence[Any]) -> tuple[Any, ...]:
        """The gradients of `inputs`."""
        if [buffer.layout for buffer in saved.buffers] != self._saved_layouts:
            self._check_layouts(saved.tensors)
        device = self._forward.state.device
        fragment = self._fragment_for(tangents)
        if fragment is None:
            fragment = self._for_dense
            tangents = [_filled(x, y, device) for x, y in zip(self._dense, tangents, strict=True)]
        saved.add([tangent for tangent in tangents if tangent is not None])
        fragment.record(saved, earlier=kept)
        return fragment.outputs.assemble(saved.tensors)

    def _check_layouts(self, saved: Sequence[Tensor]) -> None:
        for i, tensor in zip(self.saved, saved, strict=True):
            then, now = Layout.of(self._forward.values[i]), Layout.of(tensor)
            if now is not then:
                raise RuntimeError(
                    f"a tensor saved for the backward pass has changed from {then} to {now}; "
                    "assign to its `.data` only after the backward pass"
                )

    def _fragment_for(self, tangents: Sequence[Tensor | None]) -> Fragment | None:
        if not all(each is None or type(each) is Tensor for each in tangents):
            return None
        pattern = _pattern(tangents)
        if pattern not in self._patterns and len(self._patterns) < MAX_PATTERNS:
            self._patterns[pattern] = None
            with contextlib.suppress(Exception):
                fragment = self._fragment(*self._capture(tangents))
                pinned = {self.saved[i] for i in fragment.pinned if i < len(self.saved)}
                if pinned <= self.pinned:
                    self._patterns[pattern] = fragment
        return self._patterns.get(pattern)


def _pattern(tangents: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple(
        None if x is None else (x.stride(), x.is_conj(), x.is_neg(), placement(x)) for x in tangents
    )


def _like(tensor: Tensor) -> Tensor:
    layout = Layout.of(tensor)
    strided = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device="meta")
    return torch.empty_like(strided)


def _filled(layout: Layout, tangent: Tensor | None, device: torch.device) -> Tensor:
    dense = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device=device)
    return dense.zero_() if tangent is None else dense.copy_(tangent)


class LazyGraph(torch.autograd.Function):
    """Joins outputs that have been recorded already to the inputs that they came from."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Backward, list[Tensor], Kept], *inputs: Tensor) -> Any:
        backward, values, ctx.kept = call
        ctx.plan = backward
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*map(values.__getitem__, backward.saved))
        return tuple(map(values.__getitem__, backward.outputs))

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f'torch.compile(backend="lazy") does not support create_graph=True; {_WAY_OUT}'
            )
        if not all(each is None or dynamo.has_storage(each) for each in tangents):
            raise RuntimeError(
                f'torch.compile(backend="lazy") does not support batched gradients; {_WAY_OUT}'
            )
        saved, kept = Operands.of(ctx.saved_tensors), ctx.kept
        if kept is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time: the saved values of a "
                "compiled function have been freed. Pass retain_graph=True to the first call."
            )
        if not dynamo.keeps_graph():
            ctx.kept = None
        return None, *ctx.plan.record(saved, kept, tangents)
