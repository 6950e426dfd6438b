"""Ops that make a tensor out of numbers."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_lazy.backends.xla.dtypes import TO_TORCH, cast, is_exact
from torch_lazy.backends.xla.rules.axes import positions
from torch_lazy.backends.xla.rules.table import RULES, Rule, Type, lowers


@lowers(
    "zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor",
    "empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided",
    "prims::empty", "prims::empty_strided", "prims::empty_permuted",
)  # fmt: skip
def _zeros(out: Type, *_: Any) -> int:
    return 0


@lowers("ones", "ones_like", "new_ones")
def _ones(out: Type, *_: Any) -> int:
    return 1


@lowers("scalar_tensor", "prims::scalar_tensor")
def _scalar_tensor(out: Type, value: Any, *_: Any) -> Any:
    return value


@lowers("full", "full_like", "fill", "prims::full", "prims::full_like", "prims::fill")
def _full(out: Type, shape: Any, value: Any, *_: Any) -> Any:
    return value


@lowers("new_full")
def _new_full(out: Type, x: Array, shape: Any, value: Any, *_: Any) -> Any:
    return value


def _steps(out: Type, start: Any, step: Any) -> Array:
    dtype = np.dtype(np.int64 if is_exact(out) else np.float64)
    return cast(start, dtype) + cast(step, dtype) * lax.iota(dtype, out.shape[0])


@lowers("arange.default")
def _arange(out: Type, *_: Any) -> Array:
    return _steps(out, 0, 1)


@lowers("arange.start")
def _arange_from(out: Type, start: Any, end: Any, *options: Any) -> Array:
    return _arange_by(out, start, end, 1, *options)


@lowers("arange.start_step")
def _arange_by(out: Type, start: Any, end: Any, step: Any, *options: Any) -> Array:
    if start % 1 or step % 1:  # Programs bin by such ranges, so their last bits count.
        return _constant("arange")(out, start, end, step, *options)
    return _steps(out, start, step)


@lowers("range.default")
def _range_from(out: Type, start: Any, *_: Any) -> Array:
    return _steps(out, start, 1)


@lowers("range.step")
def _range_by(out: Type, start: Any, end: Any, step: Any, *_: Any) -> Array:
    return _steps(out, start, step)


@lowers("prims::iota")
def _iota(out: Type, length: int, start: int, step: int, *_: Any) -> Array:
    return _steps(out, start, step)


@lowers("eye")
def _eye(out: Type, *_: Any) -> Array:
    return positions(out.shape, 0) == positions(out.shape, 1)


def _constant(name: str) -> Rule:
    """A small table with no tensor arguments, which PyTorch computes once at compile time."""

    def rule(out: Type, *arguments: Any) -> Array:
        dtype = TO_TORCH[out.dtype]
        table = getattr(torch.ops.aten, name)(*arguments[:-4], dtype=dtype, device="cpu")
        flat = table.view(torch.uint8).numpy().view(out.dtype)
        return jnp.asarray(flat.reshape(math.prod(out.shape)))

    return rule


for _name in (
    "bartlett_window", "blackman_window", "hamming_window", "hann_window", "kaiser_window",
    "fft_fftfreq", "fft_rfftfreq", "tril_indices", "triu_indices",
):  # fmt: skip
    RULES[_name] = _constant(_name)
RULES["linspace.default"] = _constant("linspace")
RULES["logspace.default"] = _constant("logspace")
