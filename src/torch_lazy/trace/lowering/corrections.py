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
from torch_lazy.trace.signature import Signature

_Results: TypeAlias = tuple[list[Value], list[Value]]
"""The new results, and the written operands' values."""

_Lower: TypeAlias = Callable[[list[Any], Any], _Results]
"""It takes the operands, and the types of what the op returns."""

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
