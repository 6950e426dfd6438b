"""Our kernels as ops. Generated code calls these functions with a result that it has planned."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_lazy._torch.library import define
from torch_lazy.backends.inductor.kernels import library
from torch_lazy.memory import weight_cache

_CHANNELS_LAST = torch.channels_last


def gemm(a: Tensor, b: Tensor, bias: Any, weight: Any, *form: bool, out: Tensor) -> None:
    """If `weight` is given, it is the input of which `b` is all, or the transpose."""
    library.run("gemm", (), out, a, b, bias, None if weight is None else prepared(weight, *form))


def prepared(weight: Tensor, is_transposed: bool, has_few_rows: bool) -> Tensor | None:
    """A right factor as `gemm` reads it fastest, if that can be kept for later runs."""
    prepare = library.halved if has_few_rows else library.packed
    return weight_cache.packed(weight, (prepare, is_transposed), prepare, weight, is_transposed)


def linear(x: Tensor, weight: Tensor, bias: Any, is_bfloat: bool, *, out: Tensor) -> None:
    """On a few rows, in float32 but for the weight, which is rounded to 16 bits."""
    library.run("linear", (), out, x, narrowed(weight, is_bfloat), bias)


def narrowed(weight: Tensor, is_bfloat: bool) -> Tensor:
    return cast_once(weight, torch.bfloat16 if is_bfloat else torch.float16).contiguous()


def cast_once(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """While nothing writes it."""
    if weight.dtype is dtype:
        return weight
    cast = weight_cache.packed(weight, dtype, weight.to, dtype)
    return weight.to(dtype) if cast is None else cast


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, *numbers: float, out: Tensor
) -> None:
    library.run("attention", numbers, out, query, key, value, mask)


def winograd(x: Tensor, weight: Tensor, bias: Any, *padding: int, out: Tensor) -> None:
    """The transforms make NaNs of infinities, so PyTorch redoes a result that is not finite."""
    transform = functools.partial(library.winograd_filter, weight)
    if (transformed := weight_cache.packed(weight, "winograd", transform)) is None:
        transformed = transform()
    x, has_failed = x.contiguous(memory_format=_CHANNELS_LAST), x.new_zeros((), dtype=torch.int32)
    library.run("winograd", padding, out, x, transformed, bias, has_failed)
    if has_failed:
        out.copy_(torch.conv2d(x, weight, bias, padding=padding))


def _convolved_like(x: Tensor, weight: Tensor, bias: Any, *padding: int) -> Tensor:
    sides = (side + 2 * each - 2 for side, each in zip(x.shape[2:], padding, strict=True))
    return x.new_empty((x.shape[0], *sides, weight.shape[0])).permute(0, 3, 1, 2)


def _product_like(a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[-1]))


def _attended_like(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    """Each query's heads lie side by side, as the next layer wants them."""
    batch, heads, length, _ = query.shape  # type: ignore[assignment]
    return query.new_empty((batch, length, heads, value.shape[-1])).transpose(1, 2)


def _define(kernel: Callable[..., None], parameters: str, like: Callable[..., Tensor]) -> Any:
    def allocating(*args: Any) -> Tensor:
        kernel(*args, out=(out := like(*args)))
        return out

    return define(f"{kernel.__name__}({parameters}) -> Tensor", allocating, like)


GEMM = _define(
    gemm,
    "Tensor a, Tensor b, Tensor? bias, Tensor? weight, bool is_transposed, bool has_few_rows",
    _product_like,
)
LINEAR = _define(
    linear,
    "Tensor x, Tensor weight, Tensor? bias, bool is_bfloat",
    lambda x, weight, *_: x.new_empty((x.shape[0], weight.shape[0])),
)
ATTENTION = _define(
    attention,
    "Tensor query, Tensor key, Tensor value, Tensor? mask, float scale, bool is_causal",
    _attended_like,
)
WINOGRAD = _define(
    winograd, "Tensor x, Tensor weight, Tensor? bias, int top, int left", _convolved_like
)
ALL = GEMM, LINEAR, ATTENTION, WINOGRAD
