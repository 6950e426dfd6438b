"""Arguments that eager's kernels read in a way of their own, restated as a compiler expects them.

A rule changes the named arguments in place. The op means the same afterwards.
"""

import re
from collections.abc import Callable
from typing import Any

from torch_lazy.graph.builder import rule_for
from torch_lazy.memory import hardware
from torch_lazy.trace.ops.signature import Signature
from torch_lazy.trace.storage.layout import Layout

RULES: dict[str, Callable[[Signature, dict[str, Any]], None]] = {}

_SMALL_RESULT = 128
"""If an image's new height and width add up to no more, it takes the channels-last kernel."""


def _with_gradients(*families: str) -> list[str]:
    return [*families, *(f"{each}_backward" for each in families)]


@rule_for(
    RULES,
    *_with_gradients(
        "avg_pool2d", "avg_pool3d", "max_pool2d_with_indices", "max_pool3d_with_indices"
    ),
)
def _window(signature: Signature, a: dict[str, Any]) -> None:
    """One number serves for every axis."""
    (rank,) = map(int, re.findall(r"\d", signature.operator.family))
    for name in ("kernel_size", "stride", "padding", "dilation"):
        if len(a.get(name, ())) == 1:
            a[name] = [*a[name]] * rank


@rule_for(
    RULES,
    *_with_gradients(
        "upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "upsample_linear1d",
        "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d",
    ),
)  # fmt: skip
def _ignored_scales(signature: Signature, a: dict[str, Any]) -> None:
    """Some kernels copy an axis that keeps its size, or double it, whatever its scale factor."""
    names = [name for name in a if name.startswith("scales")]
    if all(a[name] is None for name in names):
        return
    family = signature.operator.family
    is_gradient = family.endswith("_backward")
    before = (a["input_size"] if is_gradient else a["self"].shape)[2:]
    after = a["output_size"]
    if hardware.on_gpu or "bicubic" in family:
        is_copy = tuple(before) == tuple(after) and (hardware.on_gpu or is_gradient)
        factors = [1] if is_copy else []
    elif "linear" in family:
        factors = [1]
    else:
        factors = [1, 2] if is_gradient or _takes_short_cuts(signature.operands[0], after) else []
    for name, old, new in zip(names, before, after, strict=True):
        if any(new == old * factor for factor in factors):
            a[name] = None


def _takes_short_cuts(image: Layout, size: Any) -> bool:
    """Whether the CPU resizes this with its channels-last kernel."""
    if len(size) == 1:
        return False
    if len(size) == 2 and sum(size) <= _SMALL_RESULT:
        return True
    step = 1
    for dim in (1, *reversed(range(2, len(image.shape))), 0):
        if image.shape[dim] != 1 and image.stride[dim] != step:
            return False
        step *= image.shape[dim]
    return image.shape[1] > 3
