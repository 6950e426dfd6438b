"""CUDA graphs: one launch in place of one for each kernel.

A CUDA graph has its addresses built in. Inputs that stay where they are, as weights and an
optimizer's state do, are used in place. The others are copied in, and new outputs are copied out.
"""

import itertools
import operator
import warnings
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from torch_lazy import metrics
from torch_lazy._torch.inductor.runtime import copy_each
from torch_lazy._torch.modes import bare_kernels
from torch_lazy.memory import generator_states, graph_pool

WARM_UP_RUNS = 2
"""They tune the kernels and start the libraries, and show which inputs move."""
PROMPT_CAPTURES = 4
"""After this many have been lost to inputs that moved, each waits longer than the last."""
BACK_OFF = 4
BYTES_PER_LAUNCH = 4 << 20
"""What a GPU copies, at the least, in the time that Python takes to launch a kernel."""


class Replayed:
    """A function of CUDA tensors of fixed layouts, which may write the inputs at `written`.

    It is captured unless the copies would cost more than its `launches` do.
    """

    def __init__(
        self,
        run: Callable[[list[Any]], Sequence[torch.Tensor]],
        written: Collection[int],
        launches: int,
        nbytes: int = 0,
        draws: Sequence[int] = (),
    ) -> None:
        """`nbytes` is the most that a run allocates. `draws` has each random kernel's state."""
        self._run, self._nbytes, self._draws = run, nbytes, draws
        self._generators: list[torch.Generator] = []
        self._affordable_bytes = launches * BYTES_PER_LAUNCH
        self._output_bytes = 0
        self._written = written
        self._runs, self._warm_up_runs = 0, WARM_UP_RUNS
        self._may_capture, self._losses = True, 0
        self._storages: list[weakref.ref[torch.UntypedStorage]] = []
        self._renewed: set[int] = set()
        """The inputs that have had a new storage, though perhaps at the old address."""
        self._addresses: list[int] = []
        self._moving: set[int] = set(draws)
        self._graph: Any = None
        self._copies: dict[int, torch.Tensor] = {}
        self._outputs: Sequence[torch.Tensor] = ()

    def __call__(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if self._may_capture:
            self._follow(list(map(torch.Tensor.data_ptr, inputs)))
        self._runs += 1
        if self._graph is None and self._may_capture:
            self._note_storages(inputs)
            if self._runs > self._warm_up_runs:
                self._capture(inputs)
        if self._graph is None:
            graph_pool.make_room(self._nbytes)
            outputs = self._run(list(inputs))
            self._output_bytes = self._output_bytes or sum(each.nbytes for each in outputs)
            return outputs
        copy_each(list(self._copies.values()), [inputs[i] for i in self._copies])
        for generator, i in zip(self._generators, self._draws, strict=True):
            generator.set_state(generator_states.on_host(inputs[i]))
        self._graph.replay()
        metrics.increment("CudaGraphReplay")
        outputs = list(map(_empty_like, self._outputs))
        back = self._moving.intersection(self._written)
        copy_each(
            [*outputs, *(inputs[i] for i in back)],
            [*self._outputs, *(self._copies[i] for i in back)],
        )
        return outputs

    def _follow(self, addresses: list[int]) -> None:
        """Drop the CUDA graph if an input that it uses in place has moved."""
        differ = map(operator.ne, addresses, self._addresses)
        if moved := set(itertools.compress(itertools.count(), differ)) - self._moving:
            self._moving |= moved
            if self._graph is not None:
                self._losses += 1
                if self._losses < PROMPT_CAPTURES:
                    self._forget()
                else:
                    self.drop(may_recur=True)
        self._addresses = addresses

    def _note_storages(self, inputs: Sequence[torch.Tensor]) -> None:
        storages = [each.untyped_storage() for each in inputs]
        self._renewed |= {i for i, old in enumerate(self._storages) if old() is not storages[i]}
        self._storages = list(map(weakref.ref, storages))

    def _forget(self) -> None:
        self._graph, self._copies, self._outputs = None, {}, ()
        graph_pool.holders.discard(self)

    def drop(self, may_recur: bool = False) -> None:
        """Until it has warmed up again, which takes longer each time if the cause may recur."""
        self._forget()
        self._runs = 0
        self._warm_up_runs *= BACK_OFF if may_recur else 1

    def pool(self) -> Any:
        return self._graph.pool()

    def _can_afford(self, moving: set[int], inputs: Sequence[torch.Tensor]) -> bool:
        copied = sum(inputs[i].nbytes * (1 + (i in self._written)) for i in moving)
        return copied + self._output_bytes <= self._affordable_bytes

    def _capture(self, inputs: Sequence[torch.Tensor]) -> None:
        """Capturing runs nothing, so one that fails leaves the inputs as they were."""
        # An address that has only come round again is relied on if there is no other way.
        if self._can_afford(self._moving | self._renewed, inputs):
            self._moving |= self._renewed
        elif not self._can_afford(self._moving, inputs):
            self._may_capture = False
            return
        pool = next((each.pool() for each in graph_pool.holders), None)
        is_inference = torch.is_inference_mode_enabled()
        try:
            # A replay writes the copies and the generator's tensors, in whichever mode it is.
            with torch.inference_mode(False):
                graph = torch.cuda.CUDAGraph()
                copies = {i: _empty_like(inputs[i]) for i in self._moving}
                generators = [
                    generator_states.new_for_capture(graph, copies[i]) for i in self._draws
                ]
                with (
                    # `graph` leaves its own stream current if the capture fails.
                    torch.cuda.stream(torch.cuda.current_stream()),
                    # A loader's thread may pin memory meanwhile.
                    torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"),
                    torch.inference_mode(is_inference),
                    bare_kernels(),
                ):
                    before = torch.cuda.memory_reserved()
                    outputs = self._run([copies.get(i, each) for i, each in enumerate(inputs)])
                    growth = torch.cuda.memory_reserved() - before
        except RuntimeError as error:
            self._may_capture = False
            warnings.warn(f"torch_lazy runs a graph without CUDA graphs: {error}", stacklevel=1)
            return
        self._graph, self._copies, self._outputs = graph, copies, outputs
        self._generators = generators
        graph_pool.add(self, growth)
        metrics.increment("CudaGraphCapture")


def _empty_like(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())
