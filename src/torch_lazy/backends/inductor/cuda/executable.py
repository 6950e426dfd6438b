"""What Inductor generates for a GPU: Triton kernels, replayed as a CUDA graph."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from torch_lazy.backends.inductor.cpu.executable import guards_hold, with_donors
from torch_lazy.backends.inductor.cuda.cuda_graphs import Replayed
from torch_lazy.graph import Graph

if TYPE_CHECKING:
    from torch_lazy._torch.inductor.codegen import Code

MAX_REPLAYED_SHAPES = 8

_ALIGNMENT = 16
"""What the kernels assume of each input's address. Only a stage's input, a view, can lack it."""

_ATEN_CALL = re.compile(r"\baten\.(\w+)[.\w]*\(")
_LAUNCH = re.compile(r"\.run\(|\bextern_kernels\.")
# Any other kernel may wait for the GPU, and a capture that fails can break CUDA's generator.
_NEVER_WAITS = re.compile(
    r"_scaled_dot_product_efficient_attention.*|convolution.*|.*pool\dd.*|upsample.*|cumsum|reshape"
    r"|scatter_|scatter_reduce_|sort|topk|view"
)


@dataclass(frozen=True, slots=True)
class Module:
    """An executable as data. Triton's own disk cache keeps the kernels that it compiles to."""

    source: str
    constants: dict[str, torch.Tensor]
    guards: str
    donations: dict[int, int]
    unapplied: dict[str, str]

    @property
    def can_be_captured(self) -> bool:
        uses_host = "cpp_fused" in self.source or "empty_strided_cpu(" in self.source
        calls = _ATEN_CALL.findall(self.source)
        return not uses_host and all(map(_NEVER_WAITS.fullmatch, calls))

    @property
    def launches(self) -> int:
        return len(_LAUNCH.findall(self.source)) + len(_ATEN_CALL.findall(self.source))


def build_module(code: "Code", graph: Graph) -> Module:
    from torch_lazy._torch.inductor import codegen, tuning

    with torch.cuda.device(graph.device.ordinal):
        # In a worker, this fills Triton's cache for the process that will run the kernels.
        codegen.load(code.source, code.constants, in_pool=True)
    rest = code.guards, dict(graph.donations), dict(tuning.unapplied)
    return Module(code.source, code.constants, *rest)


class TritonExecutable:
    def __init__(self, built: Module, graph: Graph) -> None:
        from torch_lazy._torch.inductor import codegen

        self.built = built
        self._gpu = graph.device.ordinal
        self._tensors = len(graph.inputs)
        self._donations = sorted(built.donations.items())
        self._room = MAX_REPLAYED_SHAPES if built.can_be_captured else 0
        self._replayed: dict[tuple[int, ...], Replayed] = {}
        with torch.cuda.device(self._gpu):
            self._call = codegen.load(built.source, built.constants)

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        tensors = [x.clone() if x.data_ptr() % _ALIGNMENT else x for x in inputs[: self._tensors]]
        sizes, call = inputs[self._tensors :], self._call
        if sizes not in self._replayed and len(self._replayed) < self._room:
            donors = {donor for _, donor in self._donations}
            self._replayed[sizes] = Replayed(
                lambda given: call([*given, *sizes]), donors, self.built.launches
            )
        with torch.cuda.device(self._gpu):
            replayed = self._replayed.get(sizes)
            outputs = replayed(tensors) if replayed else call([*tensors, *sizes])
        return with_donors(outputs, tensors, self._donations)

    def fits(self, sizes: Sequence[int]) -> bool:
        return guards_hold(self.built.guards, sizes)
