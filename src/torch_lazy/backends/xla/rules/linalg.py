"""Factorisations and solvers, with LAPACK's conventions.

Singular vectors and eigenvectors are left to PyTorch: their signs differ between libraries.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import linalg
from jax.scipy.linalg import expm

from torch_lazy.backends.xla.dtypes import cast, is_complex
from torch_lazy.backends.xla.rules.axes import positions, take_along
from torch_lazy.backends.xla.rules.table import Checked, Type, lowers, require


def _adjoint(a: Array) -> Array:
    return jnp.conj(a.mT)


def _diagonal(a: Array) -> Array:
    return jnp.diagonal(a, axis1=-2, axis2=-1)


def _batched_like(a: Array, b: Array) -> list[Array]:
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return [jnp.broadcast_to(each, (*batch, *each.shape[-2:])) for each in (a, b)]


def _reported(results: tuple[Any, ...], check_errors: bool) -> Any:
    """Results whose last is LAPACK's `info`."""
    return Checked(results, results[-1] == 0) if check_errors else results


def _solve_triangular(a: Array, b: Array, **options: bool) -> Array:
    return linalg.triangular_solve(*_batched_like(a, b), **{"left_side": True, **options})


@lowers("linalg_solve_triangular")
def _triangular(out: Type, a: Array, b: Array, upper: bool, left: bool, unit: bool) -> Array:
    return _solve_triangular(a, b, left_side=left, lower=not upper, unit_diagonal=unit)


@lowers("triangular_solve")
def _old_triangular(out: Type, b: Array, a: Array, upper: bool, flip: bool, unit: bool) -> Any:
    return _solve_triangular(a, b, lower=not upper, transpose_a=flip, unit_diagonal=unit), a


def _cholesky(a: Array) -> tuple[Array, Array]:
    """The lower factor, and whether there is none."""
    factor = linalg.cholesky(a, symmetrize_input=False)
    return factor, jnp.isnan(_diagonal(factor)).any(-1)


def _first_indefinite_minor(a: Array) -> Array:
    """LAPACK's `info`, which JAX drops, by bisection on the order of the leading minor."""
    size = a.shape[-1]
    order = jnp.maximum(positions((size, size), 0), positions((size, size), 1))

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        good, bad = bounds
        middle = (good + bad) // 2
        minor = jnp.where(order < middle[..., None, None], a, jnp.eye(size, dtype=a.dtype))
        fails = _cholesky(minor)[1]
        return jnp.where(fails, good, middle), jnp.where(fails, middle, bad)

    start = jnp.zeros(a.shape[:-2], np.int64), jnp.full(a.shape[:-2], size, np.int64)
    return lax.fori_loop(0, size.bit_length(), halve, start)[1]


@lowers("linalg_cholesky_ex")
def _cholesky_ex(out: Type, a: Array, upper: bool, check_errors: bool) -> Any:
    a = _adjoint(a) if upper else a
    factor, fails = _cholesky(a)
    info = lax.cond(fails.any(), _first_indefinite_minor, lambda a: cast(fails, np.int64), a)
    return _reported((_adjoint(factor) if upper else factor, info * fails), check_errors)


@lowers("cholesky")
def _old_cholesky(out: Type, a: Array, upper: bool) -> Checked:
    factor, fails = _cholesky(_adjoint(a) if upper else a)
    return Checked(_adjoint(factor) if upper else factor, ~fails)


@lowers("cholesky_solve", "_cholesky_solve_helper")
def _cholesky_solve(out: Type, b: Array, factor: Array, upper: bool) -> Array:
    lower = _adjoint(factor) if upper else factor
    return _solve_triangular(_adjoint(lower), _solve_triangular(lower, b, lower=True))


@lowers("cholesky_inverse")
def _cholesky_inverse(out: Type, factor: Array, upper: bool) -> Checked:
    identity = jnp.eye(factor.shape[-1], dtype=factor.dtype)
    return Checked(_cholesky_solve(out, identity, factor, upper), _diagonal(factor) != 0)


def _lu(a: Array) -> tuple[Array, Array, Array]:
    """The packed factors, the pivots counted from one, and `info`."""
    factors, pivots, _ = linalg.lu(a)
    singular = _diagonal(factors) == 0
    if not singular.shape[-1]:
        return factors, pivots, singular.sum(-1)
    return factors, pivots + 1, jnp.where(singular.any(-1), singular.argmax(-1) + 1, 0)


def _row_order(pivots: Array, rows: int) -> Array:
    return linalg.lu_pivots_to_permutation(cast(pivots - 1, np.int32), rows)


def _lu_solve(factors: Array, pivots: Array, b: Array, left: bool, adjoint: bool) -> Array:
    if not left:
        return _adjoint(_lu_solve(factors, pivots, _adjoint(b), True, not adjoint))
    factors, b = _batched_like(factors, b)
    order = jnp.broadcast_to(_row_order(pivots, b.shape[-2]), b.shape[:-1])[..., None]
    if adjoint:
        b = _solve_triangular(_adjoint(factors), b, lower=True)
        b = _solve_triangular(_adjoint(factors), b, unit_diagonal=True)
        return take_along(b, jnp.argsort(order, -2), -2)
    b = _solve_triangular(factors, take_along(b, order, -2), lower=True, unit_diagonal=True)
    return _solve_triangular(factors, b)


@lowers("linalg_lu_factor_ex")
def _lu_factor(out: Type, a: Array, pivot: bool, check_errors: bool) -> Any:
    return _reported(_lu(a), check_errors)


@lowers("linalg_lu_solve")
def _checked_lu_solve(out: Type, factors: Array, pivots: Array, *rest: Any) -> Checked:
    return Checked(_lu_solve(factors, pivots, *rest), (pivots > 0) & (pivots <= factors.shape[-1]))


def _triangles(factors: Array) -> tuple[Array, Array]:
    rows, rank = factors.shape[-2], min(factors.shape[-2:])
    lower = jnp.tril(factors[..., :rank], -1) + jnp.eye(rows, rank, dtype=factors.dtype)
    return lower, jnp.triu(factors[..., :rank, :])


def _unpacked(factors: Array, pivots: Array) -> tuple[Array, Array, Array]:
    rows = factors.shape[-2]
    return _row_order(pivots, rows)[..., None, :] == jnp.arange(rows)[:, None], *_triangles(factors)


@lowers("lu_unpack")
def _lu_unpack(out: Type, factors: Array, pivots: Array, data: bool, with_pivots: bool) -> Any:
    if not with_pivots:
        return None, *_triangles(factors)
    return Checked(_unpacked(factors, pivots), (pivots > 0) & (pivots <= factors.shape[-2]))


@lowers("linalg_lu")
def _lu_matrices(out: Type, a: Array, pivot: bool) -> tuple[Array, Array, Array]:
    return _unpacked(*_lu(a)[:2])


@lowers("linalg_inv_ex")
def _inverse(out: Type, a: Array, check_errors: bool) -> Any:
    factors, pivots, info = _lu(a)
    identity = jnp.eye(a.shape[-1], dtype=a.dtype)
    return _reported((_lu_solve(factors, pivots, identity, True, False), info), check_errors)


@lowers("_linalg_solve_ex")
def _solve(out: Type, a: Array, b: Array, left: bool, check_errors: bool) -> Any:
    factors, pivots, info = _lu(a)
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    x = _lu_solve(factors, pivots, b[..., None] if is_vector else b, left, False)
    return _reported((x, factors, pivots, info), check_errors)


def _signed_diagonal(a: Array) -> tuple[Array, Array, Array]:
    """Numbers whose product is the determinant, and the factorisation that eager would save."""
    factors, pivots, _ = _lu(a if is_complex(a) else a.mT)
    swapped = pivots != jnp.arange(1, a.shape[-1] + 1)
    return jnp.where(swapped, -_diagonal(factors), _diagonal(factors)), factors, pivots


@lowers("_linalg_det")
def _det(out: Type, a: Array) -> tuple[Array, ...]:
    diagonal, *saved = _signed_diagonal(a)
    return diagonal.prod(-1), *saved


@lowers("_linalg_slogdet")
def _slogdet(out: Type, a: Array) -> tuple[Array, ...]:
    diagonal, *saved = _signed_diagonal(a)
    return jnp.sign(diagonal).prod(-1), lax.log(jnp.abs(diagonal)).sum(-1), *saved


@lowers("linalg_matrix_exp")
def _matrix_exp(out: Type, a: Array) -> Array:
    require(a.dtype.itemsize >= 4, "32 bits or more")
    # Each squaring doubles the rounding error, so they are done in double precision.
    return expm(cast(a, jnp.promote_types(a.dtype, np.float64)), max_squarings=1024)


@lowers("linalg_qr")
def _qr(out: Type, a: Array, mode: str) -> tuple[Array, Array]:
    return linalg.qr(a, full_matrices=mode == "complete")


@lowers("geqrf")
def _geqrf(out: Type, a: Array) -> tuple[Array, Array]:
    reflectors, scales = jnp.linalg.qr(a, mode="raw")
    return reflectors.mT, scales


@lowers("linalg_householder_product")
def _householder_product(out: Type, reflectors: Array, scales: Array) -> Array:
    return linalg.householder_product(reflectors, scales)


@lowers("ormqr")
def _ormqr(out: Type, reflectors: Array, scales: Array, x: Array, left: bool, flip: bool) -> Array:
    return linalg.ormqr(reflectors, scales, x, left=left, transpose=flip)


@lowers("_linalg_svd")
def _singular_values(out: Type, a: Array, full: bool, vectors: bool, driver: Any) -> Checked:
    require(not vectors, "no singular vectors")
    values = linalg.svd(a, full_matrices=False, compute_uv=False)
    return Checked((None, values, None), jnp.isfinite(values))


@lowers("_linalg_eigh")
def _eigenvalues(out: Type, a: Array, triangle: str, vectors: bool) -> Checked:
    require(not vectors, "no eigenvectors")
    values = linalg.eigh(a, lower=triangle.upper() == "L", symmetrize_input=False)[1]
    return Checked((values, None), jnp.isfinite(values))


@lowers("linalg_pinv.atol_rtol_tensor")
def _pinv(out: Type, a: Array, atol: Array | None, rtol: Array | None, hermitian: bool) -> Checked:
    if hermitian:
        # Only the lower triangle and the diagonal's real part count.
        half = (jnp.tril(a) + jnp.tril(a, -1)) / 2
        a = half + _adjoint(half)
    u, values, vh = linalg.svd(a, full_matrices=False)
    absolute = jnp.zeros(()) if atol is None else atol
    default = jnp.where(absolute > 0, 0, jnp.finfo(a.dtype).eps * max(a.shape[-2:]))
    cutoff = jnp.maximum(absolute, (default if rtol is None else rtol) * values[..., 0])
    inverted = jnp.where(values > cutoff[..., None], 1 / values, 0)
    return Checked(_adjoint(vh) * inverted[..., None, :] @ _adjoint(u), jnp.isfinite(values))
