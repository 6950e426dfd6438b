"""Nodes for which Inductor's answer is not eager's: reworded, or left for PyTorch to run."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch

from torch_lazy._torch.dispatch import aten, schema_of
from torch_lazy.backends import nearest
from torch_lazy.backends.inductor.passes.grouped import multiply_groups
from torch_lazy.graph import Graph, Node, Value
from torch_lazy.graph.builder import Builder, rule_for
from torch_lazy.graph.fx import reads_back
from torch_lazy.graph.node import map_values
from torch_lazy.graph.sizes import Size

_FAULTS: dict[str, Callable[[Any], bool]] = {}
_AVERAGES_GRADIENTS = (aten.avg_pool2d_backward.default, aten.avg_pool3d_backward.default)
_WITH_WIDE_NUMBERS = (aten.div.Tensor, aten.mul.Tensor, aten.softshrink.default)
_NARROW = (torch.bfloat16, torch.float16)
_SLICE_WRITES = (
    aten.select_backward.default,
    aten.select_scatter.default,
    aten.slice_backward.default,
    aten.slice_scatter.default,
)


def gets_wrong(node: Node) -> bool:
    # It writes a constant's repr into its Python, and `infj` is no literal.
    if any(
        isinstance(x, complex) and not reads_back(x) for x in (*node.args, *node.kwargs.values())
    ):
        return True
    test = _FAULTS.get(schema_of(node.op).name.removeprefix("aten::"))
    return test is not None and test(node)


def reworded(graph: Graph) -> Graph:
    """The same function, without the ops that Inductor mishandles."""
    b = Builder.rewriting(graph)
    for node in graph.nodes:
        complex_operands = sum(value.dtype.is_complex for value in node.operands)
        if node.op is aten.add.Tensor and complex_operands == 2:
            # It would add real views, which fails for some strides. It leaves `sub` to eager.
            alpha = -node.kwargs.get("alpha", 1)
            b.keep(Node(aten.sub.Tensor, node.args, {"alpha": alpha}, node.results))
        elif node.op in _SLICE_WRITES and complex_operands:
            _on_real_views(b, node)
        elif node.op in _AVERAGES_GRADIENTS and _counts_overhang(*node.args[5:]):
            _divide_by_windows(b, node)
        elif graph.device.type == "cpu" and _has_wide_number(node):
            _in_float32(b, node)
        elif node.op is aten._grouped_mm.default and graph.device.type == "cpu":
            _multiply_groups(b, node)
        else:
            b.keep(node)
    return dataclasses.replace(graph, nodes=tuple(b.nodes))


def _has_wide_number(node: Any) -> bool:
    """Whether eager keeps the second argument in float32, where Inductor rounds it to 16 bits."""
    if node.op not in _WITH_WIDE_NUMBERS or node.results.dtype not in _NARROW:
        return False
    if node.op is aten.softshrink.default:
        return True
    other = node.args[1]
    is_wide = isinstance(other, Value) and other.dtype is not node.results.dtype
    return is_wide and math.prod(other.shape) == 1


def _in_float32(b: Builder, node: Any) -> None:
    first, *rest = node.args
    rounded = b.cast(first, node.results.dtype) if isinstance(first, Value) else first
    args = map_values(lambda x: b.cast(x, torch.float32), (rounded, *rest))
    wide = b.add(node.op, args, dict(node.kwargs), Value(-1, torch.float32, node.results.shape))
    b.define(node.results, b.cast(wide, node.results.dtype))


def _multiply_groups(b: Builder, node: Any) -> None:
    b.keep(Node(multiply_groups, (*node.args[:3], node.results.shape), {}, node.results))


def _counts_overhang(ceil_mode: bool, counts_padding: bool, divisor: int | None) -> bool:
    return ceil_mode and counts_padding and divisor is None


def _divide_by_windows(b: Builder, node: Any) -> None:
    """It would divide by the whole kernel, where the last window ends beyond the padding."""
    grad, x, kernel, stride, padding, *_ = node.args
    wide = torch.promote_types(grad.dtype, torch.float32)
    options = {"dtype": torch.int64, "device": torch.device("cpu")}
    share = b.cast(grad, wide)
    for d in range(-len(kernel), 0):
        room, count, step = x.shape[d] + 2 * padding[d], grad.shape[d], (stride or kernel)[d]
        like = Value(-1, torch.int64, (count,))
        rooms = b.add(aten.arange.start_step, (room, room - count * step, -step), options, like)
        lengths = b.add(aten.clamp_max.default, (rooms, kernel[d]), {}, like)
        divisor = b.reshape(b.cast(lengths, wide), (count, *[1] * (-1 - d)))
        share = b.add(aten.div.Tensor, (share, divisor), {}, share)
    args = (share, b.cast(x, wide), *node.args[2:-1], 1)
    spread = b.add(node.op, args, {}, Value(-1, wide, x.shape))
    b.define(node.results, b.cast(spread, x.dtype))


def _on_real_views(b: Builder, node: Any) -> None:
    """Inductor may schedule a write through a complex view after the result has been read."""

    def pairs_like(value: Value) -> Value:
        return Value(-1, value.dtype.to_real(), (*value.shape, 2))

    real = {z: b.add(aten.view_as_real.default, (z,), {}, pairs_like(z)) for z in node.operands}
    first, second, dim, *rest = map_values(real.__getitem__, node.args)
    if not isinstance(second, Value):  # A gradient takes the result's sizes.
        second = (*second, 2)
    args = (first, second, dim % len(node.results.shape), *rest)
    written = b.add(node.op, args, {}, pairs_like(node.results))
    options = {"memory_format": torch.contiguous_format}
    packed = b.add(aten.clone.default, (written,), options, written)
    b.keep(Node(aten.view_as_complex.default, (packed,), {}, node.results))


@rule_for(_FAULTS, "diagonal_backward", "diagonal_scatter")
def _complex_scatter(node: Any) -> bool:
    """It writes through a complex view, and may schedule that after the result has been read."""
    return node.results.dtype.is_complex


@rule_for(_FAULTS, "add")
def _scaled_booleans(node: Any) -> bool:
    """It makes integers of them, and stores those in the booleans' memory."""
    return node.results.dtype is torch.bool and node.kwargs.get("alpha", 1) != 1


@rule_for(_FAULTS, "eq", "ne")
def _complex_number(node: Any) -> bool:
    """It fails to lower the comparison of a real tensor with one."""
    return isinstance(node.args[1], complex) and not node.args[0].dtype.is_complex


@rule_for(_FAULTS, "__lshift__", "__rshift__")
def _boolean_operand(node: Any) -> bool:
    """The meta kernel refuses one, which eager promotes."""
    return any(x.dtype is torch.bool for x in node.operands)


@rule_for(_FAULTS, "view")
def _bits_of_booleans(node: Any) -> bool:
    """An older Inductor fails to find their width."""
    is_cast = node.op is aten.view.dtype and torch.bool in (node.args[0].dtype, node.results.dtype)
    return is_cast and torch.__version__ < "2.13"


@rule_for(_FAULTS, "lerp")
def _integer_ends(node: Any) -> bool:
    """It subtracts them before they are promoted, which overflows."""
    return node.args[0].dtype is not node.results.dtype


@rule_for(_FAULTS, "binary_cross_entropy_with_logits", "huber_loss")
def _mixed_dtypes(node: Any) -> bool:
    """Their decompositions promote and round at other places than eager does."""
    return len({x.dtype for x in node.operands}) > 1


@rule_for(_FAULTS, "std_mean", "var_mean")
def _mean_of_nothing(node: Any) -> bool:
    """It gives 0 instead of NaN."""
    return 0 in node.args[0].shape


@rule_for(_FAULTS, "multi_margin_loss", "multilabel_margin_loss_forward")
def _single_sample(node: Any) -> bool:
    """Their decompositions give its loss a batch dimension, which eager's may lack."""
    return any(len(x.shape) < rank for x, rank in zip(node.args[:2], (2, 1), strict=True))


@rule_for(_FAULTS, "take")
def _single_index(node: Any) -> bool:
    """Its decomposition reads a 0-d index while compiling, and fails."""
    return not node.args[1].shape


def _uneven_axes(before: Any, after: Any, scales: Any) -> list[tuple[Any, Any, Any]]:
    """Those that are not just repeated a few times, which no rounding gets wrong."""
    return [
        (old, new, scale)
        for old, new, scale in zip(before[2:], after, scales, strict=True)
        if not any(new == old * times and scale in (None, times) for times in range(1, 9))
    ]


@rule_for(_FAULTS, "upsample_nearest2d_backward")
def _inexact_scale(node: Any) -> bool:
    """It ignores the scale factors, and divides the sizes exactly where eager rounds."""
    _, after, before, *scales = node.args
    return any(
        Size in (type(old), type(new))
        or nearest.sources(old, new, scale, 0) != [i * old // new for i in range(new)]
        for old, new, scale in _uneven_axes(before, after, scales)
    )


@rule_for(_FAULTS, *(f"upsample_nearest{rank}d" for rank in (1, 2, 3)))
@rule_for(_FAULTS, *(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)))
def _other_neighbour(node: Any) -> bool:
    """It reads past the last element, and lacks the float64 positions of one of eager's kernels."""
    x, after, *scales = node.args
    offset = 0.5 if "exact" in schema_of(node.op).name else 0
    is_wide = x.dtype is torch.float64
    for old, new, scale in _uneven_axes(x.shape, after, scales):
        if Size in (type(old), type(new)):
            differs = is_wide or scale is not None
        else:
            overruns = scale is not None and new - 1 + offset >= old * scale
            differs = overruns or (is_wide and nearest.needs_float64(old, new, scale, offset))
        if differs:
            return True
    return False


@rule_for(_FAULTS, "upsample_bicubic2d", "upsample_bilinear2d")
def _byte_pixels(node: Any) -> bool:
    """Eager mixes them in fixed point, and rounds after each axis."""
    return node.results.dtype is torch.uint8
