"""Cached shape rules, for ops that only compare and copy their operands' sizes.

Take two calls whose sizes are equal in the same places, and whose strides are in the same order.
If one is valid so is the other, and its results have the corresponding sizes, in the same order
in memory. So a kernel is asked once, and a new batch size or sequence length costs a look-up.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch

from torch_lazy._torch.dispatch import size_arguments
from torch_lazy.trace.ops.operator import Operator
from torch_lazy.trace.ops.signature import Signature
from torch_lazy.trace.storage.layout import Layout

MAX_RULES = 16384

_FAMILIES = frozenset({
    "_log_softmax", "_log_softmax_backward_data", "_softmax", "_softmax_backward_data",
    "_safe_softmax", "_to_copy", "copy", "cumsum", "fill", "masked_fill", "tril", "triu", "zero",
    "gelu", "gelu_backward", "silu_backward", "cat", "empty", "full", "ones", "zeros",
    "all", "amax", "amin", "any", "argmax", "argmin", "linalg_vector_norm", "max", "mean", "min",
    "prod", "sum", "addmm", "baddbmm", "bmm", "mm", "mv", "embedding", "embedding_dense_backward",
    "index", "index_select", "native_layer_norm", "native_layer_norm_backward", "nll_loss_forward",
    "nll_loss_backward", "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention_for_cpu_backward",
})  # fmt: skip
"""Besides those that PyTorch tags as pointwise."""

_ONE, _TOTAL = 0, 1
"""The first two of a call's sizes: 1, and the length that `cat` makes."""


@dataclass(frozen=True, slots=True)
class _Result:
    dtype: torch.dtype
    sizes: tuple[int, ...]
    """Each dimension's place among the call's sizes."""
    order: tuple[int, ...]
    """The dimensions, innermost first."""


_rules: dict[Any, Any] = {}


class RuleKey:
    """All of a call but its sizes, which are numbered in order of appearance."""

    __slots__ = ("_key", "_signature", "_sizes")

    def __init__(self, signature: Signature) -> None:
        operator, arguments = signature.operator, list(signature.arguments)
        numbering = {1: _ONE, -math.inf: _TOTAL}

        def numbered(sizes: Any) -> tuple[int, ...]:
            return tuple([numbering.setdefault(size, len(numbering)) for size in sizes])

        layouts = [each for each in signature.operands if each.__class__ is Layout]
        operands = [
            (numbered(x.shape), x.arrangement or _arrangement(x)) if x.__class__ is Layout else x
            for x in signature.operands
        ]
        for position in _shape_arguments(operator):
            sizes = arguments[position]
            arguments[position] = numbered([sizes] if isinstance(sizes, int) else sizes)
        if "attention" in operator.family:  # One number of heads must divide the other.
            arguments.append([each.shape[1:2] for each in layouts[:4]])
        self._signature = signature
        self._sizes: list[Any] = list(numbering)
        settings = signature.default_dtype, signature.flags
        self._key: Any = operator, *settings, *operands, repr(arguments)
        if min(self._sizes[2:], default=1) < 1:
            self._key = None
        elif operator.family == "cat":
            dim = signature.arguments[1]
            self._sizes[_TOTAL] = sum(sum(each.shape[dim:][:1]) for each in layouts)

    def apply_rule(self) -> bool:
        """Give the signature its results, if a rule is cached."""
        returns = _rules.get(self._key, self)
        if returns is self:
            return False
        results: list[Layout] = []
        self._signature.set_returns(self._instantiated(returns, results), results)
        return True

    def cache_rule(self) -> None:
        """From the results that a kernel gave the signature."""
        if self._key is None or self._signature.resized:
            return
        try:
            returns = self._abstracted(self._signature.returns)
        except ValueError:  # A result has a size that no operand has.
            return
        if self._instantiated(returns, []) == self._signature.returns:
            if len(_rules) >= MAX_RULES:
                _rules.clear()
            _rules[self._key] = returns

    def _abstracted(self, returns: Any) -> Any:
        if isinstance(returns, tuple):
            return tuple(map(self._abstracted, returns))
        if not isinstance(returns, Layout):
            return returns
        shape, stride = returns.shape, returns.stride
        joined = self._signature.arguments[1] % len(shape) if self._sizes[_TOTAL] > 0 else None
        sizes = [
            _TOTAL if d == joined else _ONE if size == 1 else self._sizes.index(size, _TOTAL + 1)
            for d, size in enumerate(shape)
        ]
        order = sorted(range(len(shape)), key=lambda d: (stride[d], shape[d] > 1))
        return _Result(returns.dtype, tuple(sizes), tuple(order))

    def _instantiated(self, returns: Any, results: list[Layout]) -> Any:
        if isinstance(returns, tuple):
            return tuple([self._instantiated(each, results) for each in returns])
        if not isinstance(returns, _Result):
            return returns
        shape = tuple([self._sizes[place] for place in returns.sizes])
        stride, step = [0] * len(shape), 1
        for d in returns.order:
            stride[d], step = step, step * shape[d]
        results.append(Layout(returns.dtype, shape, tuple(stride)))
        return results[-1]


def rule_key_for(signature: Signature) -> RuleKey | None:
    return RuleKey(signature) if _follows_rules(signature.operator) else None


def forget() -> None:
    _rules.clear()


@functools.cache
def _follows_rules(operator: Operator) -> bool:
    functional = operator.functional or operator
    is_known = operator.family in _FAMILIES or torch.Tag.pointwise in functional.op.tags
    is_plain = operator.op.namespace == "aten" and not any(x.is_out for x in operator.parameters)
    return is_known and is_plain and not operator.has_shape_function


@functools.cache
def _shape_arguments(operator: Operator) -> list[int]:
    names = size_arguments(operator.op) & {"size", "normalized_shape", "num_weights"}
    return [i for i, each in enumerate(operator.parameters) if each.name in names]


def _arrangement(layout: Layout) -> tuple[Any, ...]:
    """What kernels look at when they choose a result's strides."""
    ranks = sorted({0, 1, layout.numel, *layout.stride})
    order = tuple([ranks.index(each) for each in (*layout.stride, layout.numel)])
    layout.arrangement = layout.dtype, order, layout.dense, layout.conj, layout.neg
    return layout.arrangement
