"""Errors that depend on data, as values.

Compiled code cannot raise: a bad index would read out of bounds or abort the process. So each rule
here states what the op requires, and swaps bad operands for harmless ones. The graph returns
whether every requirement held; if not, the interpreter runs the tape again and finds the error.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from torch_lazy._torch.dispatch import aten
from torch_lazy.graph.builder import Builder, rule_for
from torch_lazy.graph.node import Value
from torch_lazy.trace.ops import op_tables
from torch_lazy.trace.ops.signature import may_overflow, value_range


class Checks:
    def __init__(self, builder: Builder) -> None:
        self.b = builder
        self.ok: Value | None = None
        """Whether all requirements so far hold, or None if there are none."""
        self._checked: dict[tuple[Any, ...], Value] = {}

    def require(self, holds: Value) -> None:
        holds = self.b.call(aten.all.default, holds)
        self.ok = (
            holds if self.ok is None else self.b.call(aten.logical_and.default, self.ok, holds)
        )

    def keep_if(self, holds: Value, value: Value, otherwise: int) -> Value:
        self.require(holds)
        return self.b.call(aten.where.self, holds, value, self.b.full((), otherwise, value.dtype))

    def between(self, value: Value, low: float, high: float) -> Value:
        above = self.b.call(aten.ge.Scalar, value, low)
        below = self.b.call(aten.le.Scalar, value, high)
        return self.b.call(aten.logical_and.default, above, below)

    def index(self, index: Value, low: int, size: int, ignored: int | None = None) -> Value:
        """`index`, required to lie in [low, size) or to be the ignored value."""
        key = (index, low, size, ignored)
        if key not in self._checked:
            wide = self.b.cast(index, torch.int64)
            holds = self.between(wide, low, size - 1)
            if ignored is not None:
                is_ignored = self.b.call(aten.eq.Scalar, wide, ignored)
                holds = self.b.call(aten.logical_or.default, holds, is_ignored)
            self._checked[key] = self.keep_if(holds, index, 0)
        return self._checked[key]


Arguments = dict[str, Any]

RULES: dict[str, Callable[[Checks, Arguments], bool | None]] = {}
"""A rule updates the arguments. It returns True if the op can raise in other ways as well."""


def _size(value: Value, dim: int) -> int:
    return value.shape[dim] if value.shape else 1


@rule_for(RULES, "embedding")
def _embedding(c: Checks, a: Arguments) -> None:
    a["indices"] = c.index(a["indices"], 0, a["weight"].shape[0])


@rule_for(RULES, "embedding_dense_backward")
def _embedding_backward(c: Checks, a: Arguments) -> None:
    a["indices"] = c.index(a["indices"], 0, a["num_weights"])


@rule_for(
    RULES, "gather", "index_add", "index_copy", "index_reduce", "index_select", "scatter",
    "scatter_add", "scatter_reduce",
)  # fmt: skip
def _along_dim(c: Checks, a: Arguments) -> None:
    a["index"] = c.index(a["index"], 0, _size(a["self"], a["dim"]))


@rule_for(RULES, "index_fill")
def _index_fill(c: Checks, a: Arguments) -> None:
    size = _size(a["self"], a["dim"])
    a["index"] = c.index(a["index"], -size, size)
    _fill_value(c, a)


@rule_for(RULES, "masked_fill")
def _fill_value(c: Checks, a: Arguments) -> None:
    value, dtype = a["value"], a["self"].dtype
    if not isinstance(value, Value) or not may_overflow(value.dtype, dtype):
        return
    # Stricter than eager for a complex value, which costs only a run on the interpreter.
    real = c.b.cast(value, torch.float64)
    if value.dtype.is_complex:
        c.require(c.b.call(aten.eq.Tensor, value, real))
    fits = c.between(real, *map(float, value_range(dtype) or ()))
    if dtype.is_floating_point or dtype.is_complex:
        fits = c.b.call(aten.logical_or.default, fits, c.b.call(aten.isinf.default, real))
    c.require(fits)
    a["value"] = c.b.cast(value, dtype)


@rule_for(RULES, "take", "put")
def _flat_index(c: Checks, a: Arguments) -> None:
    size = math.prod(a["self"].shape)
    a["index"] = c.index(a["index"], -size, size)


@rule_for(RULES, "index", "index_put", "_index_put_impl", "_unsafe_index", "_unsafe_index_put")
def _advanced_index(c: Checks, a: Arguments) -> bool:
    indices, dim, masked = [], 0, False
    for index in a["indices"]:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            masked = True
            dim += len(index.shape) - 1
        elif index is not None:
            size = a["self"].shape[dim]
            index = c.index(index, -size, size)
        indices.append(index)
        dim += 1
    a["indices"] = indices
    # How many elements a mask selects must suit the values and the other indices.
    several = sum(each is not None for each in indices) > 1
    return masked and (several or ("values" in a and math.prod(a["values"].shape) > 1))


@rule_for(
    RULES, "nll_loss_forward", "nll_loss_backward", "nll_loss2d_forward", "nll_loss2d_backward"
)
def _class_labels(c: Checks, a: Arguments) -> None:
    classes = a["self"].shape[min(1, len(a["self"].shape) - 1)]
    labels = c.b.cast(a["target"], torch.int64)  # The kernels take bytes too; compilers do not.
    a["target"] = c.index(labels, 0, classes, a["ignore_index"])


@rule_for(RULES, "multi_margin_loss", "multi_margin_loss_backward")
def _margin_labels(c: Checks, a: Arguments) -> None:
    a["target"] = c.index(a["target"], 0, _size(a["self"], -1))


@rule_for(RULES, "multilabel_margin_loss_forward")
def _multiple_labels(c: Checks, a: Arguments) -> None:
    a["target"] = c.index(a["target"], -1, _size(a["self"], -1))


@rule_for(RULES, "max_unpool2d", "max_unpool3d")
def _unpool(c: Checks, a: Arguments) -> None:
    a["indices"] = c.index(a["indices"], 0, math.prod(a["output_size"]))


@rule_for(RULES, "searchsorted")
def _sorter(c: Checks, a: Arguments) -> None:
    if a["sorter"] is not None:
        a["sorter"] = c.index(a["sorter"], 0, a["sorter"].shape[-1])


@rule_for(RULES, "masked_scatter")
def _masked_scatter(c: Checks, a: Arguments) -> None:
    shape = torch.broadcast_shapes(a["self"].shape, a["mask"].shape)
    wanted = c.b.call(aten.sum.default, c.b.expand(a["mask"], shape))
    enough = c.b.call(aten.le.Scalar, wanted, math.prod(a["source"].shape))
    a["mask"] = c.keep_if(enough, a["mask"], 0)


@rule_for(RULES, *op_tables.INTEGER_DIVISIONS)
def _divisor(c: Checks, a: Arguments) -> None:
    divisor = a["other"]
    if not isinstance(divisor, Value):
        if divisor:
            return
        divisor = c.b.full((), 0, torch.int64)
    dividend = a["self"]
    # A 0-d divisor takes the dividend's dtype, in which it may be zero.
    if isinstance(dividend, Value) and dividend.shape and not divisor.shape:
        divisor = divisor if dividend.dtype is torch.bool else c.b.cast(divisor, dividend.dtype)
    a["other"] = c.keep_if(c.b.call(aten.ne.Scalar, divisor, 0), divisor, 1)


@rule_for(RULES, "binary_cross_entropy")
def _probabilities(c: Checks, a: Arguments) -> None:
    c.require(c.between(a["self"], 0, 1))
    c.require(c.between(a["target"], 0, 1))


@rule_for(RULES, "histc")
def _histogram_range(c: Checks, a: Arguments) -> bool:
    """With no range given it takes the data's, which may not be finite."""
    return bool(a["min"] == a["max"])


@rule_for(RULES, "_linalg_check_errors")
def _lapack_info(c: Checks, a: Arguments) -> None:
    c.require(c.b.call(aten.eq.Scalar, a["info"], 0))


@rule_for(RULES, "_assert_async")
def _assertion(c: Checks, a: Arguments) -> None:
    c.require(c.b.call(aten.ne.Scalar, a["self"], 0))
