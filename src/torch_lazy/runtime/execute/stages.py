"""Running a graph in stages: the backend's nodes compiled, and the rest with PyTorch."""

import collections
from collections.abc import Sequence
from typing import Any

import torch

from torch_lazy import metrics
from torch_lazy._torch.dispatch import schema_of
from torch_lazy.backends.base import Backend, Executable
from torch_lazy.backends.results import check_results, check_type
from torch_lazy.backends.transfer import download, shard, upload
from torch_lazy.graph import Graph, Value
from torch_lazy.memory import hardware


class Staged:
    """An executable made of stages. It takes and returns the backend's data, like any other."""

    def __init__(
        self,
        graph: Graph,
        parts: list[tuple[Graph, bool]],
        name: str,
        backend: Backend,
        executables: Sequence[Executable],
    ) -> None:
        """`executables` are for the parts that the backend supports."""
        compiled = iter(executables)
        self._graph = graph
        self._name = name
        self._backend = backend
        last_stage = {value: i for i, (part, _) in enumerate(parts) for value in part.inputs}
        kept = set(graph.outputs)
        self._stages = [
            (
                part,
                supported,
                next(compiled) if supported else _with_pytorch(part, backend.fallback_device),
                [x for x in part.inputs if last_stage[x] == i and x not in kept],
            )
            for i, (part, supported) in enumerate(parts)
        ]

    def __call__(self, *inputs: Any) -> list[Any]:
        backend, device = self._backend, self._graph.device
        data: dict[Value, Any] = dict(zip(self._graph.inputs, inputs, strict=True))
        tensors: dict[Value, torch.Tensor] = {}

        def as_data(value: Value) -> Any:
            if mesh := self._graph.mesh:
                data[value] = shard(backend, data.get(value, tensors.get(value)), mesh)
            elif value not in data:
                data[value] = upload(backend, tensors[value].contiguous(), device)
            return data[value]

        def as_tensor(value: Value) -> torch.Tensor:
            if value not in tensors:
                tensors[value] = tensor = download(backend, data[value])
                check_type(self._name, None, (tensor.dtype, tensor.shape), value)
            return tensors[value]

        for part, supported, run, finished in self._stages:
            if supported:
                results = run(*map(as_data, part.inputs))
                check_results(self._name, backend, results, part.outputs)
                if not backend.owns_data:
                    results = [result.contiguous() for result in results]
                data.update(zip(part.outputs, results, strict=True))
            else:
                tensors.update(zip(part.outputs, run(*map(as_tensor, part.inputs)), strict=True))
            for value in finished:
                data.pop(value, None)
                tensors.pop(value, None)
        return [as_data(value) for value in self._graph.outputs]


def _with_pytorch(part: Graph, device: torch.device) -> Executable:
    module, device = part.to_fx(), hardware.device if hardware.on_gpu else device
    for node in module.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", device)
    module.recompile()
    names = collections.Counter(schema_of(node.op).name.partition("::")[2] for node in part.nodes)

    def run(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        for name, times in names.items():
            metrics.increment(f"aten::{name}", times)
        results = module(*(x.to(device).contiguous() for x in tensors))
        return [result.to(hardware.device) for result in results]

    return run
