"""Calling one of Dynamo's graphs: as one entry where that is the same, or else op by op."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_lazy import metrics
from torch_lazy._torch import dynamo, flags
from torch_lazy._torch.dispatch import aten
from torch_lazy._torch.modes import bare_kernels, no_overrides
from torch_lazy.config import config
from torch_lazy.integrations.bridge import inspection
from torch_lazy.integrations.bridge.backward import Backward, LazyGraph, rehearsal
from torch_lazy.integrations.bridge.fragment import Fragment, Operands, placement
from torch_lazy.runtime import events
from torch_lazy.trace import recorder
from torch_lazy.trace.capture import stand_in
from torch_lazy.trace.device_state import DeviceState, NotRepeatable, state_for
from torch_lazy.trace.source_lines import user_line
from torch_lazy.trace.storage.buffer import buffer_of, is_lazy
from torch_lazy.trace.storage.layout import Layout

MAX_OPS = 100_000
"""In all of a graph's variants together. Each counts as at least `MIN_OPS`."""
MIN_OPS = 400

_op_by_op = metrics.counter("BridgeOpByOp")


class Variant:
    """The graph as it was captured for one set of sizes, numbers and modes."""

    def __init__(
        self, run: Callable[..., Any], args: Sequence[Any], state: DeviceState, pin_all: bool
    ) -> None:
        grad_mode = torch.is_grad_enabled()
        with rehearsal(state) as capture:
            stand_ins = list(map(_stand_in_for, args))
            tensors = [each for each in stand_ins if isinstance(each, Tensor)]
            before = [(_identity(each), dynamo.version_of(each)) for each in tensors]
            returned = run(*stand_ins)
            if not capture.made_every_draw():
                raise NotRepeatable("it draws random numbers on another device")
            if torch.is_grad_enabled() is not grad_mode:
                raise NotRepeatable("it leaves grad mode changed")
        modified = set()
        for tensor, (identity, version) in zip(tensors, before, strict=True):
            if _identity(tensor) != identity:
                raise NotRepeatable("it changes a CPU input, or an input's sizes or history")
            if dynamo.version_of(tensor) != version:
                modified.add(id(tensor))
        given = list(filter(is_lazy, tensors))
        self._modified = [i for i, each in enumerate(given) if id(each) in modified]

        self._draws = [draw.make for draw in capture.draws]
        operands = [*given, *(draw.tensor for draw in capture.draws)]
        self._forward = forward = Fragment(capture, state, operands, returned, {}, {})
        self.size = max(len(forward.block.steps), MIN_OPS)
        self._backward = None
        written, pinned = set(forward.written), set(forward.pinned)
        if any(each.requires_grad and each.is_leaf for each in forward.outputs.made):
            raise NotRepeatable("it returns a new leaf that requires grad")
        uploads = forward.values[len(given) : len(forward.values) - len(forward.outputs.made)]
        if any(each.requires_grad for each in uploads):
            raise NotRepeatable("it differentiates an upload")
        if any(each.requires_grad for each in forward.outputs.made):
            self._backward = Backward(forward, len(given), capture.draws)
            written.update(self._backward.written)
            pinned.update(self._backward.pinned)
        self._written = [i for i in written if i < len(given)]
        self._pinned = [(i, placement(x)) for i, x in enumerate(given) if pin_all or i in pinned]

    def fits(self, operands: Operands) -> bool:
        return all(placement(operands.tensors[i]) == place for i, place in self._pinned)

    def writes_an_alias(self, operands: Operands) -> bool:
        """Whether it would write memory that two inputs share. Each stand-in had its own."""
        buffers = operands.buffers
        if not self._written or len(set(buffers)) == len(buffers):
            return False
        return any(buffers.count(buffers[i]) > 1 for i in self._written)

    def record(self, operands: Operands) -> tuple[Any, ...]:
        forward, backward, values = self._forward, self._backward, operands.tensors
        if self._draws:
            with bare_kernels(), no_overrides():
                operands.add([draw() for draw in self._draws])
        kept = backward.new_kept() if backward else None
        forward.record(operands, keep=kept)
        if self._modified:
            torch.autograd.graph.increment_version([values[i] for i in self._modified])
        if backward:
            with torch.enable_grad():
                inputs = map(values.__getitem__, backward.inputs)
                joined = LazyGraph.apply((backward, values, kept), *inputs)
            for i, tensor in zip(backward.outputs, joined, strict=True):
                values[i] = tensor
        return forward.outputs.assemble(values)


def _stand_in_for(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if not is_lazy(value):
        return value.clone()
    with torch.inference_mode(value.is_inference()), torch.enable_grad():
        tensor = stand_in(value).requires_grad_(value.requires_grad)
        # Autocast tells weights by their being leaves.
        return tensor if value.is_leaf else aten.alias.default(tensor)


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    """What a call must leave as it is."""
    if not is_lazy(tensor):
        return dynamo.version_of(tensor), repr(tensor.tolist())
    place = buffer_of(tensor), placement(tensor), Layout.of(tensor)
    return *place, tensor.requires_grad, tensor.grad_fn


class BridgedGraph:
    """Dynamo's guards fix most of what a capture depends on. The rest is each variant's key."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        inspection.restore_checkpoints(module)
        inspection.note_source_lines(module)
        self._run = module.forward
        self._pin_all = inspection.addresses_storage(module)
        self._variants: dict[Any, list[Variant]] = {}
        self._size = 0
        self._turned_away: Any = None
        self._tensors: list[int] = []
        self._resizable: list[int] = []
        self._numbers: list[int] = []
        self._host_scalars: list[int] = []
        self._is_repeatable = True
        device, *others = inspection.lazy_devices(module)
        self._state = state_for(device)
        obstacle = inspection.obstacle(module) or self._sort_inputs(module)
        if others or obstacle:
            self._give_up(obstacle or "it uses several lazy devices")

    def _sort_inputs(self, module: torch.fx.GraphModule) -> str | None:
        """Note the position of each kind of input. Gives the obstacle, if one is of no kind."""
        for i, node in enumerate(module.graph.find_nodes(op="placeholder")):
            value = dynamo.examples_of(node)[0]
            if isinstance(value, int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
                self._numbers.append(i)
            elif not dynamo.stands_for_plain_tensor(value):
                return f"its input {node.name} is not a plain tensor"
            elif is_lazy(value):
                self._tensors.append(i)
                if not all(type(n) is int for n in (*value.shape, *value.stride())):
                    self._resizable.append(i)
            elif value.dim() or value.requires_grad:
                return f"its input {node.name} is on {value.device}"
            else:
                self._host_scalars.append(i)  # This is how Dynamo passes a float that has varied.
        return None

    def _give_up(self, reason: str) -> None:
        self._is_repeatable = False
        self._variants.clear()
        events.logger.info("the graph at %s is recorded op by op: %s", user_line(), reason)

    def call(self, *args: Any) -> Any:
        if self._is_repeatable and not dynamo.must_see_each_op():
            operands = Operands.of(list(map(args.__getitem__, self._tensors)))
            variant = self._variant_for(args, operands)
            if variant is not None and not variant.writes_an_alias(operands):
                return variant.record(operands)
        _op_by_op.value += 1
        return self._run(*args)

    def _variant_for(self, args: Sequence[Any], operands: Operands) -> Variant | None:
        key = (
            *[args[i] for i in self._numbers],
            *[repr(args[i].item()) for i in self._host_scalars],
            *[(args[i].shape, args[i].stride()) for i in self._resizable],
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled("lazy") and torch.get_autocast_dtype("lazy"),
            torch.backends.cuda.flash_sdp_enabled(),  # It is the switch for the CPU's kernel too.
            config.rng,
            flags.current,
            recorder.generation,
        )
        for variant in self._variants.get(key, ()):
            if variant.fits(operands):
                return variant
        if self._size >= MAX_OPS:
            # Capturing costs more than recording op by op, so now a key must show that it recurs.
            last, self._turned_away = self._turned_away, key
            if key != last:
                return None
            oldest = self._variants.pop(next(iter(self._variants)))
            self._size -= sum(each.size for each in oldest)
        try:
            variant = Variant(self._run, args, self._state, self._pin_all)
        except Exception as error:  # If the fault is the function's own, running it raises again.
            self._give_up(str(error))
            return None
        self._size += variant.size
        self._variants.setdefault(key, []).append(variant)
        return variant
