"""Fourier transforms."""

import math

import jax.numpy as jnp
from jax import Array

from torch_lazy.backends.xla.rules.table import Ints, Type, computes


def _normalized(x: Array, shape: Ints, dims: Ints, normalization: int) -> Array:
    """Divided by 1, by the root of the signal's size, or by its size."""
    return x / math.prod(shape[d] for d in dims) ** (normalization / 2)


def _transformed(x: Array, dims: Ints, forward: bool) -> Array:
    # One axis at a time, since XLA transforms at most three at once.
    for dim in dims:
        x = jnp.fft.fft(x, axis=dim) if forward else jnp.fft.ifft(x, axis=dim, norm="forward")
    return x


@computes("_fft_c2c")
def _complex_fft(out: Type, x: Array, dims: Ints, normalization: int, forward: bool) -> Array:
    return _normalized(_transformed(x, dims, forward), x.shape, dims, normalization)


@computes("_fft_r2c")
def _real_fft(out: Type, x: Array, dims: Ints, normalization: int, onesided: bool) -> Array:
    y = (jnp.fft.rfft if onesided else jnp.fft.fft)(x, axis=dims[-1])
    return _normalized(_transformed(y, dims[:-1], True), x.shape, dims, normalization)


@computes("_fft_c2r")
def _inverse_real_fft(out: Type, x: Array, dims: Ints, normalization: int, size: int) -> Array:
    y = jnp.fft.irfft(_transformed(x, dims[:-1], False), size, dims[-1], norm="forward")
    return _normalized(y, out.shape, dims, normalization)
