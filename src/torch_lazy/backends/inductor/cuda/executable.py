"""What Inductor generates for a GPU: Triton kernels, replayed as a CUDA graph."""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from torch_lazy.backends.inductor.cpu.executable import guards_hold, with_donors
from torch_lazy.backends.inductor.cuda.cuda_graphs import Replayed
from torch_lazy.backends.inductor.cuda.early_results import HOOK, EarlyResults, with_early_sends
from torch_lazy.graph import Graph, Value
from torch_lazy.graph.node import values_in
from torch_lazy.graph.sizes import sizes_at
from torch_lazy.memory import graph_pool, hardware, mirrors

if TYPE_CHECKING:
    from torch_lazy._torch.inductor.codegen import Code

MAX_REPLAYED_SHAPES = 8

_ALIGNMENT = 16
"""What the kernels assume of each input's address. Only a stage's input, a view, can lack it."""

_ATEN_CALL = re.compile(r"\baten\.(\w+)[.\w]*\(")
_LAUNCH = re.compile(r"\.run\(|\bextern_kernels\.")
# Any other kernel may wait for the GPU, and a capture that fails can break CUDA's generator.
_NEVER_WAITS = re.compile(
    r"convolution.*|.*pool\dd.*|upsample.*|cumsum|reshape|scatter_|scatter_reduce_|sort|topk|view"
)
_ATTENTION = "torch_lazy::gpu_attention"
_ORDINAL = re.compile(
    r"(_DeviceGuard\(|set_device\(|get_raw_stream\(|type='cuda', index=|cuda:|\b(?:raw_)?stream)\d+"
)


@dataclass(frozen=True, slots=True)
class Module:
    """An executable as data. Triton's own disk cache keeps the kernels that it compiles to."""

    source: str
    constants: dict[str, tuple[torch.Tensor, bool]]
    """On the CPU, each with whether it belongs on the GPU."""
    guards: str
    donations: dict[int, int]
    unapplied: dict[str, str]
    has_host_code: bool = False
    """A replay would not repeat it."""

    def on_gpu(self, ordinal: int) -> str:
        """The source, for another GPU of the same model."""
        return _ORDINAL.sub(rf"\g<1>{ordinal}", self.source)

    @property
    def receipt(self) -> Path:
        """A file in Triton's cache, which says that the kernels have been compiled into it."""
        from torch_lazy._torch.inductor import codegen

        name = hashlib.sha256(self.on_gpu(0).encode()).hexdigest()
        return codegen.triton_cache() / f"{name}.torch_lazy"

    @property
    def can_be_captured(self) -> bool:
        uses_host = "cpp_fused" in self.source or "empty_strided_cpu(" in self.source
        calls = _ATEN_CALL.findall(self.source)
        return not (uses_host or self.has_host_code) and all(map(_NEVER_WAITS.fullmatch, calls))

    @property
    def launches(self) -> int:
        return len(_LAUNCH.findall(self.source)) + len(_ATEN_CALL.findall(self.source))


def _generator_states(graph: Graph) -> list[Value]:
    """Those from which attention draws its dropout."""
    states = (node.args[4] for node in graph.nodes if node.op.name() == _ATTENTION)
    return [each for each in states if each is not None]


def _has_host_code(graph: Graph) -> bool:
    """A custom op may have. Attention needs its generator's state before a replay starts."""
    others = (node.op for node in graph.nodes if node.op.namespace not in ("aten", "prims"))
    is_custom = any(not op.name().startswith(_ATTENTION) for op in others)
    return is_custom or any(each not in graph.inputs for each in _generator_states(graph))


def build_module(code: "Code", graph: Graph) -> Module:
    from torch_lazy._torch.inductor import codegen, tuning

    constants = {name: (x.cpu(), x.is_cuda) for name, x in code.constants.items()}
    returned = [x for i, x in enumerate(graph.outputs) if i not in graph.donations]
    source = with_early_sends(code.source, [i for i, x in enumerate(returned) if not x.shape])
    rest = code.guards, dict(graph.donations), dict(tuning.unapplied)
    built = Module(source, constants, *rest, _has_host_code(graph))
    with torch.cuda.device(graph.device.ordinal):
        # In a worker, this fills Triton's cache for the process that will run the kernels.
        codegen.load_for_gpu(source, code.constants, in_pool=True)
    built.receipt.touch()
    return built


class TritonExecutable:
    def __init__(self, built: Module, graph: Graph) -> None:
        from torch_lazy._torch.inductor import codegen

        if not built.receipt.exists():  # The caller may be a step, which must not wait for them.
            raise FileNotFoundError("Triton's cache no longer has this executable's kernels")
        self.built = built
        self._gpu = gpu = hardware.device
        self._tensors = len(graph.inputs)
        self._results: Counter[Any] = Counter()
        """By shape: the bytes that the results take for each element."""
        for value in values_in([node.results for node in graph.nodes if not node.op.is_view]):
            self._results[value.shape] += value.dtype.itemsize
        self._donations = sorted(built.donations.items())
        self._room = MAX_REPLAYED_SHAPES if built.can_be_captured else 0
        self._replayed: dict[tuple[int, ...], Replayed] = {}
        constants = {k: x.to(gpu) if on_gpu else x for k, (x, on_gpu) in built.constants.items()}
        self._draws = [graph.inputs.index(x) for x in _generator_states(graph) if x in graph.inputs]
        self._early = EarlyResults()
        with torch.cuda.device(gpu):
            names = constants | {HOOK: self._early.send}
            self._call = codegen.load_for_gpu(built.on_gpu(gpu.index), names)

    def _most_bytes(self, sizes: tuple[int, ...]) -> int:
        """As if nothing were fused or freed."""
        return sum(size * math.prod(sizes_at(x, sizes)) for x, size in self._results.items())

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        tensors = [x.clone() if x.data_ptr() % _ALIGNMENT else x for x in inputs[: self._tensors]]
        sizes, call = inputs[self._tensors :], self._call
        if sizes not in self._replayed and len(self._replayed) < self._room:
            donors = {donor for _, donor in self._donations}
            self._replayed[sizes] = Replayed(
                lambda given: call([*given, *sizes]),
                donors,
                self.built.launches,
                self._most_bytes(sizes),
                self._draws,
            )
        mirrors.forget_results()  # The run may overwrite their copies.
        with torch.cuda.device(self._gpu):
            replayed = self._replayed.get(sizes)
            if replayed is None and graph_pool.holders:
                graph_pool.make_room(self._most_bytes(sizes))
            outputs = replayed(tensors) if replayed else call([*tensors, *sizes])
        self._early.offer(outputs)
        return with_donors(outputs, tensors, self._donations)

    def fits(self, sizes: Sequence[int]) -> bool:
        return guards_hold(self.built.guards, sizes)
