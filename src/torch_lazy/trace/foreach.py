"""One op on many tensors, as an optimizer applies it, recorded as one entry.

The tensors are looked at in bulk, by loops that run in C.
"""

from collections.abc import Sequence
from itertools import chain, count
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from torch_lazy._torch import flags
from torch_lazy._torch.dispatch import Kernel
from torch_lazy.trace import recorder, source_lines
from torch_lazy.trace.block import Block, block_for
from torch_lazy.trace.device_state import states
from torch_lazy.trace.ops.signature import Signature
from torch_lazy.trace.storage.buffer import Buffer, buffers_of
from torch_lazy.trace.storage.pool import take

BLOCKS_PER_OP = 64

_dtype_of, _shape_of, _ordinal_of = map(attrgetter, ("dtype", "shape", "ordinal"))


class Batcher:
    """For an op whose arguments are tensors and then scalars, and which makes or updates one."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._blocks: dict[Any, tuple[Block, source_lines.Lines] | None] = {}

    def record(
        self, tensors: Sequence[list[Tensor]], scalars: Sequence[list[Any]]
    ) -> list[Tensor] | None:
        """Each list is one argument of all the calls. Gives their new results, if any.

        None means that it recorded nothing, since some call needs a look of its own.
        """
        flat = list(chain.from_iterable(tensors))
        try:
            buffers = buffers_of(flat)
        except (AttributeError, NotImplementedError):
            return None
        key = (
            torch.get_default_dtype(),
            flags.current,
            recorder.generation,
            *map(_ordinal_of, buffers),
            *map(_dtype_of, flat),
            *map(_shape_of, flat),
            *map(Tensor.stride, flat),
            *map(type, chain.from_iterable(scalars)),
        )
        try:
            known = self._blocks[key]
        except KeyError:
            if len(self._blocks) >= BLOCKS_PER_OP:
                self._blocks.clear()
            is_one_device = len(set(map(_ordinal_of, buffers))) == 1
            known = self._blocks[key] = self._block(tensors, scalars) if is_one_device else None
        if known is None or _writes_a_shared_buffer(known[0], buffers):
            return None
        block, lines = known
        ordinal = buffers[0].ordinal
        offsets = (map(Tensor.storage_offset, each) for each in tensors)
        numbers = list(chain.from_iterable(zip(*offsets, *scalars, strict=True)))
        shells = [take(ordinal, layout) for layout in block.results]
        results = [shell.tensor.data for shell in shells]
        states[ordinal].tape.append_block(block, buffers, numbers, lines, dict(enumerate(shells)))
        block.steps[0][0].counter.value += len(block.steps)
        return results

    def _block(
        self, tensors: Sequence[list[Tensor]], scalars: Sequence[list[Any]]
    ) -> tuple[Block, source_lines.Lines] | None:
        calls = len(tensors[0])
        find = recorder.signature_finder(self._kernel)
        signatures: list[Any] = list(map(find, zip(*tensors, *scalars, strict=True)))
        if not all(map(_is_plain, signatures)):
            return None
        slots = zip(*(count(i * calls) for i in range(len(tensors))), strict=False)
        padded = ((*each, *[None] * len(scalars)) for each in slots)
        block = block_for(calls * len(tensors), zip(signatures, padded, strict=False))
        return block, source_lines.Lines([None] * calls, [])


def _is_plain(signature: Signature | None) -> bool:
    if signature is None or signature.can_fail:
        return False
    return signature.result is not None or signature.only_updates_first


def _writes_a_shared_buffer(block: Block, buffers: list[Buffer]) -> bool:
    """The written ones come first."""
    written = set(buffers[: len(block.written)])
    return len(written) < len(block.written) or not written.isdisjoint(buffers[len(written) :])
