"""PyTorch's dtypes, casts and promotion, in JAX's terms."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

_NAMES = (
    "bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64",
    "float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64",
    "complex64", "complex128",
)  # fmt: skip

TO_JAX: dict[torch.dtype, Any] = {getattr(torch, name): jnp.dtype(name) for name in _NAMES}
TO_TORCH: dict[Any, torch.dtype] = {theirs: ours for ours, theirs in TO_JAX.items()}

_ROUNDS_TO_E4M3 = 464
_BEYOND_E4M3 = torch.tensor(1e4, device="cpu").to(torch.float8_e4m3fn).item()
"""This dtype has no infinity. XLA overflows to NaN, and recent versions of eager saturate."""


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """On the same memory."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.dtype.is_floating_point and tensor.itemsize < 4:  # NumPy lacks most of these.
        bits = torch.int16 if tensor.itemsize == 2 else torch.int8
        return tensor.view(bits).numpy().view(TO_JAX[tensor.dtype])
    return tensor.numpy()


def is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def is_complex(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.complexfloating)


def is_bool(x: Any) -> bool:
    return x.dtype == np.bool_


def is_exact(x: Any) -> bool:
    return not jnp.issubdtype(x.dtype, jnp.inexact)


def wide(dtype: Any) -> Any:
    """The dtype that eager computes in: float32 for narrower floats."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if narrow else dtype


def cast(x: Any, dtype: Any) -> Array:
    """An array or a Python number as `dtype`, converted as eager would."""
    target = jax.ShapeDtypeStruct((), dtype)
    if not isinstance(x, Array):
        x = np.asarray(x)
    if is_complex(x) and not is_complex(target):
        x = x != 0 if is_bool(target) else x.real
    if is_float(x) and jnp.issubdtype(dtype, jnp.integer) and target.dtype.itemsize < 4:
        x = x.astype(np.int64)  # Eager wraps where XLA would saturate.
    if isinstance(x, Array) and is_bool(x) and not is_exact(target):
        x = x.astype(np.uint8)  # XLA makes a choice of a product with a mask, so inf * False is 0.
    if isinstance(x, Array) and dtype == jnp.float8_e4m3fn and x.dtype != dtype:
        x = x.astype(np.float32)
        x = jnp.where(jnp.abs(x) > _ROUNDS_TO_E4M3, jnp.copysign(_BEYOND_E4M3, x), x)
    if isinstance(x, Array):
        return lax.convert_element_type(x, dtype)
    with np.errstate(all="ignore"):
        return jnp.asarray(x.astype(dtype))


def operand(x: Any, dtype: Any) -> Array:
    """`x` ready for arithmetic that gives `dtype`. Only arrays are rounded to it first."""
    return cast(cast(x, dtype) if isinstance(x, Array) else x, wide(dtype))


def rounded(x: Array) -> Array:
    """`x`, the same for every reader. XLA would fuse a product into a later sum, unrounded.

    On the CPU it does so through an optimization barrier too, but not through a choice.
    """
    return jnp.where(jnp.isnan(x), np.nan, x) if is_float(x) else x


def promoted(x: Any, y: Any) -> tuple[Array, Array]:
    """Two arrays or numbers in their common dtype, by PyTorch's rules."""
    examples = [
        torch.empty(each.shape, dtype=TO_TORCH[each.dtype], device="meta")
        if isinstance(each, Array)
        else each
        for each in (x, y)
    ]
    dtype = TO_JAX[torch.result_type(*examples)]
    return cast(x, dtype), cast(y, dtype)


def extreme(dtype: Any, *, largest: bool) -> Any:
    """The value that no other of the dtype is above, or below."""
    if dtype == np.bool_:
        return largest
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).max if largest else jnp.iinfo(dtype).min
    return np.inf if largest else -np.inf
