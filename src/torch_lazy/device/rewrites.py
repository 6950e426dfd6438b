"""Calls that cannot be recorded as they stand, written with ops that can."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_lazy._torch.dispatch import aten, composite_kernel
from torch_lazy._torch.modes import bare_kernels, no_overrides
from torch_lazy.device.kernels import hand_written, recorder_for, serves, twins
from torch_lazy.memory import hardware
from torch_lazy.runtime.fallback import run_now
from torch_lazy.trace.ops.operator import Operator
from torch_lazy.trace.recorder import recording_kernel
from torch_lazy.trace.storage.layout import Layout


def _empty_with_gaps(operator: Operator, arguments: Sequence[Any]) -> Any:
    """A buffer is dense, so a tensor with gaps or repeats is a view on a flat one."""
    (size, stride), options = operator.split(arguments)
    with bare_kernels(), no_overrides():
        wanted = Layout.of(operator.op(size, stride, dtype=options["dtype"], device="meta"))
        if wanted.dense:
            return run_now(operator, arguments)
        return aten.empty.memory_format([wanted.extent], **options).as_strided_(size, stride)


hand_written["aten::empty_strided"] = recording_kernel("aten::empty_strided", _empty_with_gaps)
twins["aten::empty_strided"] = "recording"

# It reads the lengths, which are on the CPU, and only slices and joins the data. Its second result
# must stay on the CPU too.
hand_written["aten::_pack_padded_sequence"] = composite_kernel(aten._pack_padded_sequence.default)

_equal_at_once = recorder_for(aten.equal.default)


@serves(aten.equal.default)
def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Compare in the graph and read one flag, so that a backend keeps both tensors."""
    if a.device != b.device or a.dtype is not b.dtype:
        return bool(_equal_at_once(a, b))
    with bare_kernels(), no_overrides():
        return a.shape == b.shape and bool((a == b).all())


_histogram = recorder_for(aten.histc.default)


@serves(aten.histc.default)
def _histc(x: torch.Tensor, *options: Any) -> Any:
    """Libraries give it integers on any device but the CPU, whose kernel alone refuses them."""
    if hardware.on_gpu or x.is_floating_point() or x.is_complex() or x.dtype is torch.bool:
        return _histogram(x, *options)
    return _histogram(x.double(), *options).to(x.dtype)
