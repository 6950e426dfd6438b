"""States of CUDA's generator as operands, for kernels that draw their own numbers.

A state is the seed and the offset, on the GPU. Such a kernel takes them from the generator, so that
is set for each call. In a CUDA graph, each call has a generator of its own, set before each replay.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from torch_lazy.memory import hardware


def generator() -> torch.Generator:
    return torch.cuda.default_generators[hardware.device.index]


def take(count: int) -> Tensor:
    """The present state. The generator moves on as if a kernel had drawn that many numbers."""
    default = generator()
    state = default.get_state()
    default.set_offset(default.get_offset() + count)
    sent = hardware.send(state.view(torch.int64))
    vars(sent.untyped_storage())["on_host"] = state
    return sent


def on_host(state: Tensor) -> Tensor:
    """As bytes. Only a copy of the one that was taken is downloaded, which waits for the GPU."""
    known = getattr(state.untyped_storage(), "on_host", None)
    return state.cpu().view(torch.uint8) if known is None else known


def new_for_capture(graph: torch.cuda.CUDAGraph, state: Tensor) -> torch.Generator:
    """For one call on that state, in the capture that is about to begin."""
    own = generator().clone_state()
    if torch.__version__ < "2.14":
        graph.register_generator_state(own)
    vars(state.untyped_storage()).setdefault("generators", []).append(own)
    return own


@contextlib.contextmanager
def drawing_from(state: Tensor) -> Iterator[None]:
    default = generator()
    if waiting := getattr(state.untyped_storage(), "generators", None):
        own = waiting.pop()
    else:
        own = default.clone_state()
        own.set_state(on_host(state))
    users = default.graphsafe_get_state()
    default.graphsafe_set_state(own)
    try:
        yield
    finally:
        default.graphsafe_set_state(users)
