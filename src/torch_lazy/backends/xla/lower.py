"""From a graph to a JAX function, one rule at a time."""

import contextlib
import functools
import logging
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from torch_lazy._torch.dispatch import schema_of
from torch_lazy.backends.xla.dtypes import TO_JAX, cast, rounded
from torch_lazy.backends.xla.rules.table import Checked, rule_named
from torch_lazy.graph import Node, Value
from torch_lazy.graph.node import map_values, values_in

_log = logging.getLogger(__name__)

_EXTREMA = re.compile(r"aten::(a?(max|min|minmax)|logsumexp|(_safe|_log)?_softmax)\b")
"""An operand of these, less its extremum, must come to exactly zero somewhere."""


@contextlib.contextmanager
def exact_numerics() -> Iterator[None]:
    """The JAX settings that the rules assume, for this thread and this block only."""
    with (
        jax.enable_x64(True),
        jax.default_matmul_precision("highest"),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.disable_jit(False),
    ):
        yield


def type_of(value: Value) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(value.shape, TO_JAX[value.dtype])


def can_lower(node: Node) -> bool:
    """Whether there is a rule for the op, and both it and JAX take these arguments."""
    values = [*node.operands, *values_in(node.results)]
    if rule_named(node.op.name()) is None or any(each.dtype not in TO_JAX for each in values):
        return False
    try:
        with exact_numerics():
            _function_for(_Call.of(node)).trace(*map(type_of, node.operands))
    except Exception:
        _log.debug("%s is left to PyTorch", node.op, exc_info=True)
        return False
    return True


def run_nodes(nodes: Sequence[Node], arrays: dict[Value, Array]) -> list[Array]:
    """Add each node's results to `arrays`. Gives flags that must be true, or eager would raise."""
    flags = []
    searched = {x for node in nodes if _EXTREMA.match(node.op.name()) for x in node.operands}
    for node in nodes:
        results, holds = _function_for(_Call.of(node))(*(arrays[x] for x in node.operands))
        arrays.update(zip(values_in(node.results), results, strict=True))
        arrays.update({x: rounded(arrays[x]) for x in values_in(node.results) if x in searched})
        flags += holds
    return flags


@dataclass(frozen=True)
class _Call:
    """A node, equal to any other with the same op, constants and types."""

    key: str
    node: Node = field(compare=False)

    @staticmethod
    def of(node: Node) -> "_Call":
        # As text, because 1 == 1.0 == True and 0.0 == -0.0.
        parts = (node.args, tuple(node.kwargs.items()), node.results)
        return _Call(f"{node.op}{map_values(lambda x: (x.dtype, x.shape), parts)}", node)


@functools.lru_cache(maxsize=4096)
def _function_for(call: _Call) -> Any:
    """The node as a function of its operands. JAX traces it once, for all the layers of a model."""
    return jax.jit(functools.partial(_apply_rule, call.node), inline=True)


def _apply_rule(node: Node, *operands: Array) -> tuple[list[Array], list[Array]]:
    types = map_values(type_of, node.results)
    if not any(math.prod(each.shape) for each in values_in(node.results)):
        return _conformed(None, types), []
    remaining = iter(operands)
    args = map_values(lambda _: next(remaining), node.args)
    kwargs = {name: map_values(lambda _: next(remaining), x) for name, x in node.kwargs.items()}
    omitted = schema_of(node.op).arguments[len(args) :]
    rest = [kwargs.get(each.name, each.default_value) for each in omitted]
    rule = rule_named(node.op.name())
    assert rule is not None
    results = rule(types, *args, *(tuple(x) if isinstance(x, list) else x for x in rest))
    if isinstance(results, Checked):
        return _conformed(results.results, types), [results.holds.all()]
    return _conformed(results, types), []


def _conformed(results: Any, types: Any) -> list[Array]:
    """A rule's results in a flat list, with the dtypes and shapes that the node declares."""
    if types is None:
        return []
    if isinstance(types, tuple):
        pairs = zip([None] * len(types) if results is None else results, types, strict=True)
        return [array for pair in pairs for array in _conformed(*pair)]
    if not types.size:
        return [jnp.zeros(types.shape, types.dtype)]
    array = cast(results, types.dtype)
    fit = jnp.reshape if array.size == types.size else jnp.broadcast_to
    return [fit(array, types.shape)]
