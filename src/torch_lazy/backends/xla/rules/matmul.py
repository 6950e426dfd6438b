"""Matrix products and distances."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_lazy.backends.xla.dtypes import operand
from torch_lazy.backends.xla.rules.reductions import norm
from torch_lazy.backends.xla.rules.table import Ints, Type, computes, require


@computes("mm", "bmm", "mv", "dot", "_int_mm")
def _matmul(out: Type, a: Array, b: Array, *_: Any) -> Array:
    return jnp.matmul(operand(a, out.dtype), operand(b, out.dtype))


@computes("vdot")
def _vdot(out: Type, a: Array, b: Array) -> Array:
    return jnp.vdot(a, b)


def _added(addend: Array, product: Array, beta: Any, alpha: Any) -> Array:
    product = product if alpha == 1 else product * operand(alpha, product.dtype)
    if beta == 0:  # The addend is ignored, NaNs and all.
        return product
    return product + (addend if beta == 1 else addend * operand(beta, product.dtype))


@computes("addmm.default", "addmv", "baddbmm.default")
def _addmm(out: Type, addend: Array, a: Array, b: Array, beta: Any, alpha: Any) -> Array:
    return _added(addend, a @ b, beta, alpha)


@computes("addbmm")
def _addbmm(out: Type, addend: Array, a: Array, b: Array, beta: Any, alpha: Any) -> Array:
    return _added(addend, jnp.tensordot(a, b, ((0, 2), (0, 1))), beta, alpha)


@computes("_grouped_mm")
def _grouped_mm(out: Type, a: Array, b: Array, ends: Array | None, bias: Any, _: Any) -> Array:
    """`ends` divide the rows of a, the columns of b or, if both are matrices, what is summed."""
    require(bias is None, "no bias")
    if ends is None:
        return a @ b
    sizes = jnp.diff(ends, prepend=0)
    if a.ndim == 3:
        return lax.ragged_dot(b.T, a.mT, sizes).T
    if b.ndim == 3:
        return lax.ragged_dot(a, b, sizes)
    numbers = lax.RaggedDotDimensionNumbers((((1,), (0,)), ((), ())), [1], [])
    return lax.ragged_dot_general(a, b, sizes, numbers)


@computes("_trilinear")
def _trilinear(out: Type, a: Array, b: Array, c: Array, *dims: Any) -> Array:
    *expansions, summed, _ = dims
    rank = a.ndim + len(expansions[0])

    def others(these: Ints) -> list[int]:
        return [d for d in range(rank) if d not in [each % rank for each in these]]

    first, second, third = map(others, expansions)
    return jnp.einsum(a, first, b, second, c, third, others(summed))


@computes("_cdist_forward")
def _cdist(out: Type, a: Array, b: Array, order: float, mode: Any) -> Array:
    return norm(a[..., :, None, :] - b[..., None, :, :], order, (-1,))


def _slopes(gaps: Array, order: float, distances: Array) -> Array:
    """The derivative of each distance by each of its coordinates' differences."""
    if order in (0, 1):
        return jnp.sign(gaps) * order
    sizes, distances = jnp.abs(gaps), distances[..., None]
    steepness = sizes == distances if order == np.inf else (sizes / distances) ** (order - 1)
    return jnp.where((gaps == 0) | (distances == 0), 0, jnp.sign(gaps) * steepness)


@computes("_cdist_backward")
def _cdist_backward(out: Type, grad: Array, a: Array, b: Array, *saved: Any) -> Array:
    return (_slopes(a[..., :, None, :] - b[..., None, :, :], *saved) * grad[..., None]).sum(-2)


@computes("_pdist_backward")
def _pdist_backward(out: Type, grad: Array, x: Array, *saved: Any) -> Array:
    first, second = np.triu_indices(x.shape[0], 1)
    pulls = _slopes(x[first] - x[second], *saved) * grad[:, None]
    return jnp.zeros_like(x).at[first].add(pulls).at[second].add(-pulls)


@computes("_pdist_forward")
def _pdist(out: Type, x: Array, order: float) -> Array:
    first, second = np.triu_indices(x.shape[0], 1)
    return norm(x[first] - x[second], order, (-1,))
