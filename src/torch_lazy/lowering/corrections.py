"""Ops that would differ from eager's kernels if they were put into a graph as recorded.

A rule gets the op's operands and a function that lowers the op, and changes what goes into that
function or what comes out.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from torch_lazy._torch.dispatch import aten
from torch_lazy.graph.builder import Builder, rule_for
from torch_lazy.graph.node import Value
from torch_lazy.trace.ops.signature import Signature
from torch_lazy.trace.storage.layout import Layout

_Results: TypeAlias = tuple[list[Value], list[Value]]
"""The new results, and the written operands' values."""

_Lower: TypeAlias = Callable[[list[Any], Any], _Results]
"""It takes the operands, and the types of what the op returns."""

_GROUP_ALIGNMENT_BYTES = 16

RULES: dict[str, Callable[[Builder, Signature, list[Any], _Lower], _Results]] = {}


@rule_for(
    RULES,
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_no_training",
    "native_batch_norm_backward",
    "native_group_norm",
    "native_group_norm_backward",
    "native_layer_norm",
    "native_layer_norm_backward",
)
def _norm(b: Builder, signature: Signature, operands: list[Any], lower: _Lower) -> _Results:
    """For 16-bit inputs beside float32 weights, the kernels compute and keep statistics in float32.

    The meta kernels and decompositions would round those to 16 bits, so the inputs are widened.
    """
    dtypes = {x.dtype for x in operands if isinstance(x, Value)}
    if torch.float32 not in dtypes or len(dtypes) == 1:
        return lower(operands, signature.returns)
    widened = [b.cast(x, torch.float32) if isinstance(x, Value) else x for x in operands]
    returns = [Value(-1, torch.float32, x.shape) if x else None for x in signature.returns]
    return lower(widened, returns)


@rule_for(RULES, "scatter", "scatter_add", "scatter_reduce")
def _scattered_sums(
    b: Builder, signature: Signature, operands: list[Any], lower: _Lower
) -> _Results:
    """The kernels accumulate 16-bit floats in float32. In bfloat16, 256 + 1 would be 256."""
    operator, target = signature.operator, operands[0]
    reduces = operator.family != "scatter" or "reduce" in operator.named(signature.arguments)
    if not reduces or target.dtype not in (torch.bfloat16, torch.float16):
        return lower(operands, signature.returns)
    widened = [
        b.cast(x, torch.float32) if isinstance(x, Value) and x.dtype is target.dtype else x
        for x in operands
    ]
    return lower(widened, Value(-1, torch.float32, target.shape))


@rule_for(RULES, "smooth_l1_loss", "xlogy")
def _promoted(b: Builder, signature: Signature, operands: list[Any], lower: _Lower) -> _Results:
    """The kernels round their operands to the result's dtype first. The decompositions do not."""
    result = signature.returns
    if isinstance(result, Layout):
        operands = [b.cast(x, result.dtype) if isinstance(x, Value) else x for x in operands]
    return lower(operands, result)


@rule_for(RULES, "logical_and", "logical_or", "logical_xor")
def _logical(b: Builder, signature: Signature, operands: list[Any], lower: _Lower) -> _Results:
    """The kernels cast a 0-d operand to the common dtype, in which it may be zero."""
    first, second, *out = operands
    if first.shape and second.shape:
        return lower(operands, signature.returns)
    common = torch.result_type(
        *(torch.empty([1] * len(x.shape), dtype=x.dtype, device="meta") for x in (first, second))
    )
    pair = [x if x.shape else b.cast(x, common) for x in (first, second)]
    return lower([*pair, *out], signature.returns)


@rule_for(RULES, "_linalg_det", "_linalg_slogdet")
def _determinant(b: Builder, signature: Signature, operands: list[Any], lower: _Lower) -> _Results:
    """Its last two results are the LU factors and pivots, which it saves for its gradient.

    Eager factorises the transpose of a contiguous real matrix, and any other as it is. The
    gradient goes by the lazy tensor's strides, whatever strides a compiler has chosen.
    """
    made, written = lower(operands, signature.returns)
    if not made:  # With `out=`, there is no gradient.
        return made, written
    matrix, layout = operands[0], signature.operands[0]
    recorded = torch.empty_strided(layout.shape, layout.stride, device="meta")
    if recorded.is_contiguous() and not matrix.dtype.is_complex:
        *batch, rows, columns = range(len(matrix.shape))
        matrix = b.permute(matrix, [*batch, columns, rows])
    op = aten.linalg_lu_factor_ex.default
    factors, pivots, _ = b.add(op, (matrix,), {}, b.result_types(op, (matrix,), {}))
    return [*made[:-2], factors, pivots], written


@rule_for(RULES, "_grouped_mm")
def _grouped(b: Builder, signature: Signature, operands: list[Any], lower: _Lower) -> _Results:
    """The kernel wants aligned rows or aligned columns, and a graph's values have no strides.

    So the rows are padded with zeros, and then a contiguous operand always suits it.
    """
    left, right, *rest = operands
    result = signature.returns
    unit = _GROUP_ALIGNMENT_BYTES // left.dtype.itemsize
    inner, columns = -left.shape[-1] % unit, -right.shape[-1] % unit

    def padded(matrix: Value, down: int, across: int) -> Value:
        if not down and not across:
            return matrix
        *batch, height, width = matrix.shape
        like = Value(-1, matrix.dtype, (*batch, height + down, width + across))
        return b.add(aten.constant_pad_nd.default, (matrix, (0, across, 0, down)), {}, like)

    wide = Value(-1, result.dtype, (*result.shape[:-1], result.shape[-1] + columns))
    (made,), _ = lower([padded(left, 0, inner), padded(right, inner, columns), *rest], wide)
    return [b.slice(made, len(made.shape) - 1, 0, result.shape[-1])], []
