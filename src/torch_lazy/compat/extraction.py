"""Running a recorded graph again on CPU tensors, without running the Python that made it."""

import copy
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_lazy import metrics
from torch_lazy._torch.modes import bare_kernels, no_overrides
from torch_lazy._torch.tensors import storage_identity
from torch_lazy.device.module import get_rng_state, synchronize
from torch_lazy.runtime import cuts, events, executor
from torch_lazy.runtime.execute.backend_data import host_copy
from torch_lazy.runtime.executor import TensorInfo, info_of
from torch_lazy.runtime.pending import pending_for
from torch_lazy.trace.ops.signature import Number
from torch_lazy.trace.storage.buffer import Failure, buffer_of
from torch_lazy.trace.storage.layout import Layout
from torch_lazy.trace.tape import lock

MAX_HASHES = 1024
NO_TENSOR = -1


class _Extracted:
    """The pending graph of some tensors. Its inputs are tensors, and then scalars."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        unique = list({id(each): each for each in tensors}.values())
        with lock, bare_kernels(), no_overrides():
            pending = pending_for(unique)
            self.subprogram = subprogram = pending.subprogram
            layouts = (subprogram.layouts[slot] for slot in subprogram.inputs)
            self.inputs = list(map(host_copy, pending.data, layouts))
        for each in self.inputs:
            if isinstance(each, Failure):
                raise each.error()
        self.device = pending.device
        self.views = [(Layout.of(each), int(each.storage_offset())) for each in unique]
        operands = [x for each in subprogram.instructions for x in each.signature.operands]
        self.scalars = [i for i, operand in enumerate(operands) if isinstance(operand, Number)]
        self.inputs += [subprogram.numbers[i] for i in self.scalars]
        self.ids = [info_of(each).id if each else NO_TENSOR for each in pending.buffers]
        self.ids += [NO_TENSOR] * len(self.scalars)

    def hash(self) -> bytes:
        program = self.subprogram.program
        ops = [
            (x.signature.operator.op, x.signature.arguments, x.signature.operands, x.slots)
            for x in program.instructions
        ]
        numbers = self._numbers([type(self.subprogram.numbers[i]) for i in self.scalars])
        whole = self.device, program.layouts, ops, numbers, self.subprogram.own_outputs, self.views
        return hashlib.blake2b(repr(whole).encode(), digest_size=16).digest()

    def _numbers(self, scalars: Sequence[Any]) -> list[Any]:
        numbers = list(self.subprogram.numbers)
        for position, scalar in zip(self.scalars, scalars, strict=True):
            numbers[position] = scalar
        return numbers

    def run(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        subprogram = self.subprogram
        count = len(subprogram.inputs)
        if len(inputs) != count + len(self.scalars):
            raise RuntimeError(
                f"the graph takes {count + len(self.scalars)} inputs, but got {len(inputs)}"
            )
        with lock, bare_kernels(), no_overrides():
            data = [
                _checked_copy(x, subprogram.layouts[slot])
                for x, slot in zip(inputs, subprogram.inputs, strict=False)
            ]
            state, buffers = subprogram.recorded(self.device, data, self._numbers(inputs[count:]))
            executor.cut(state, events.SYNCHRONIZE)
            cuts.raise_failure(state)
            whole = {each: host_copy(each.data, each.layout) for each in buffers}
            pairs = zip(buffers, self.views, strict=True)
            return [layout.view(whole[each], offset) for each, (layout, offset) in pairs]


def _checked_copy(tensor: Any, layout: Layout) -> torch.Tensor:
    is_tensor = isinstance(tensor, torch.Tensor)
    if not is_tensor or (tensor.dtype, tensor.shape) != (layout.dtype, layout.shape):
        got = f"{tensor.dtype}{list(tensor.shape)}" if is_tensor else repr(tensor)
        raise RuntimeError(f"the graph takes {layout.dtype}{list(layout.shape)}, but got {got}")
    return layout.empty().copy_(tensor)


_by_hash: dict[bytes, _Extracted] = {}


def tensor_id(tensor: torch.Tensor) -> int:
    """A view has an id of its own, unless it is the whole of its base."""
    whole = TensorInfo.of(tensor).id
    if Layout.of(tensor) is buffer_of(tensor).layout:
        return whole
    return abs(hash((whole, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())))


def graph_inputs(tensors: Sequence[torch.Tensor]) -> tuple[list[int], list[Any]]:
    extracted = _Extracted(tensors)
    return extracted.ids, extracted.inputs


def graph_hash(tensors: Sequence[torch.Tensor]) -> bytes:
    extracted = _Extracted(tensors)
    extracted.inputs.clear()
    key = extracted.hash()
    _by_hash.pop(key, None)
    _by_hash[key] = extracted
    if len(_by_hash) > MAX_HASHES:
        del _by_hash[next(iter(_by_hash))]
    return key


def run_cached_graph(hash_str: bytes, graph_inputs: Sequence[Any]) -> list[torch.Tensor]:
    if hash_str not in _by_hash:
        raise RuntimeError(
            f"no graph has this hash: it must be one of get_graph_hash's last {MAX_HASHES}"
        )
    return _by_hash[hash_str].run(graph_inputs)


def extract_compiled_graph(
    model: torch.fx.GraphModule, example_inputs: Sequence[torch.Tensor]
) -> Callable[..., list[torch.Tensor]]:
    """Record the model once. The result runs that graph on CPU tensors like the examples."""
    arguments = [each.detach().to("lazy", copy=True) for each in example_inputs]
    layouts = list(map(Layout.of, arguments))
    results = _record(_on_lazy_device(model), arguments)
    if layouts != list(map(Layout.of, arguments)):
        raise RuntimeError("cannot extract a graph that changes an input's shape or strides")
    extracted = _Extracted([*arguments, *results])
    place = {key: i for i, key in enumerate(dict.fromkeys(map(id, [*arguments, *results])))}
    returned = [place[id(each)] for each in results]
    given = [extracted.ids.index(tensor_id(each)) for each in arguments]
    changed = {slot for each in extracted.subprogram.instructions for slot in each.written}
    written = [i for i in range(len(arguments)) if extracted.subprogram.outputs[i] in changed]

    def run(*args: torch.Tensor) -> list[torch.Tensor]:
        if len(args) != len(given):
            raise TypeError(f"the graph takes {len(given)} arguments, but got {len(args)}")
        storages = list(map(storage_identity, args))
        if any(storages.count(storages[i]) > 1 for i in written):
            raise RuntimeError("an argument that the graph updates shares memory with another")
        inputs = list(extracted.inputs)
        for position, argument in zip(given, args, strict=True):
            inputs[position] = argument
        outputs = extracted.run(inputs)
        for i in written:
            args[i].copy_(outputs[i])
        return [outputs[i] for i in returned]

    return run


def _on_lazy_device(model: torch.fx.GraphModule) -> torch.fx.GraphModule:
    def move(argument: Any) -> Any:
        return torch.device("lazy") if isinstance(argument, torch.device) else argument

    model = copy.deepcopy(model).to("lazy")
    for node in model.graph.nodes:
        node.args = tuple(map(move, node.args))
        node.kwargs = {name: move(argument) for name, argument in node.kwargs.items()}
    model.recompile()
    return model


def _record(model: torch.fx.GraphModule, arguments: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Call the model, and refuse whatever the graph would wrongly keep as a constant."""
    synchronize()
    before = {name: metrics.counter_value(name) for name in metrics.counter_names()}
    generator, reads = get_rng_state(), executor.reads
    with torch.no_grad(), torch.device("lazy"):
        results = model(*arguments)
    faults = [
        f"fallback: {name}"
        for name in metrics.counter_names()
        if name.startswith("aten::") and metrics.counter_value(name) != before.get(name)
    ]
    if not faults and executor.reads != reads:
        faults.append("fallback: aten::_local_scalar_dense, or another read of a tensor's values")
    if not torch.equal(generator, get_rng_state()):
        faults.append("random numbers, which would be the same on every call")
    if faults:
        raise RuntimeError(f"cannot extract the compiled graph because of {'; '.join(faults)}")
    return results if isinstance(results, (tuple, list)) else [results]
