"""Eager's arithmetic in Inductor's loops. Only a compile imports this."""

import functools
import platform
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch._inductor import ir, lowering
from torch._inductor.codegen.cpp import CppKernel, CppOverrides, CppVecKernel, CppVecOverrides
from torch._inductor.codegen.cpp_utils import unify_mask_base_type
from torch._inductor.virtualized import V, ops

from torch_lazy._torch.dispatch import Op, aten, overloads_of, schema_of

_RARE = (
    "acosh", "digamma", "erfinv", "i0", "igamma", "igammac", "ldexp", "linspace", "logaddexp2",
    "logit", "logit_backward", "logspace", "mvlgamma", "nextafter", "polygamma", "soft_margin_loss",
    "soft_margin_loss_backward", *(f"special_{name}" for name in dir(torch.special)),
    # Inductor's indices pass over a NaN, or name another than eager's.
    "adaptive_max_pool2d", "adaptive_max_pool3d", "fractional_max_pool2d", "fractional_max_pool3d",
    # For a point outside the image it multiplies the first pixel by 0, which may give NaN.
    "grid_sampler_2d",
)  # fmt: skip

UNFUSED = frozenset(
    {op for name in _RARE for op in overloads_of(name) if not schema_of(op).is_mutable}
    | {aten.round.decimals}
)
"""Rare ops whose formulas in Inductor are not eager's. Its code calls eager's kernels for them."""

_RANGE = aten.arange.start_step
"""Only a range of fractions is still one by the time that it is lowered."""
_CAST = torch.ops.prims.convert_element_type.default
_DIVISIONS = (aten.div.Scalar_mode, aten.div.Tensor_mode)
_VARIANCES = (aten.std, aten.std_mean, aten.var, aten.var_mean)
_WIDER = {"float": "double"} | ({"double": "long double"} if platform.machine() == "x86_64" else {})
"""Elsewhere a long double is emulated, or no wider."""

_divide_as_usual = lowering.lowerings[aten.div.Tensor_mode]
_cast_as_usual = lowering.lowerings[_CAST]
_remainder_as_usual = CppVecOverrides.remainder
_bitcast_as_usual = CppVecOverrides.to_dtype_bitcast
_declare_as_usual = CppKernel._gen_reduction_prefix
_store_as_usual = CppVecKernel.store_reduction
_variance_as_usual = lowering.var_mean_helper_


def patches() -> list[Any]:
    unfused = {op: functools.partial(_in_eager, op) for op in (*UNFUSED, _RANGE)}
    divisions = {op: functools.partial(_divide, op) for op in _DIVISIONS}
    return [
        *(_rounding_casts() if torch.__version__ < "2.13" else ()),
        mock.patch.multiple(CppOverrides, **_methods_of(_Scalars)),
        mock.patch.multiple(CppVecOverrides, **_methods_of(_Vectors)),
        mock.patch.dict(lowering.lowerings, unfused | divisions),
        mock.patch.object(CppKernel, "_gen_reduction_prefix", _declare_total),
        mock.patch.object(CppVecKernel, "store_reduction", _store_reduction),
        mock.patch.object(lowering, "var_mean_helper_", _variance),
    ]


def _rounding_casts() -> list[Any]:
    """An older Inductor keeps a value that is cast to 16 bits in 32, or casts it back unrounded."""
    return [
        mock.patch.dict(lowering.lowerings, {_CAST: _cast}),
        mock.patch.object(CppKernel, "cache_dtype_convert", lambda *args: None),
    ]


def _methods_of(owner: type) -> dict[str, Any]:
    return {name: x for name, x in vars(owner).items() if isinstance(x, staticmethod)}


class _Scalars:
    """C++ widens a short integer to `int`, which would then not wrap, or match its neighbours."""

    @staticmethod
    def abs(x: Any) -> str:
        return f"decltype({x})(std::abs({x}))"

    @staticmethod
    def truncdiv(a: Any, b: Any) -> str:
        return f"decltype({a})({a} / {b})"


def _comparison(symbol: str, as_usual: Callable[[Any, Any], str]) -> Any:
    """Booleans are masks, whose C++ type depends on the op that made them."""

    def compare(a: Any, b: Any) -> str:
        if a.dtype is not torch.bool:
            return as_usual(a, b)
        left, right = unify_mask_base_type(V.kernel.compute, (a, b))
        return f"{left} {symbol} {right}"

    compare.__name__ = as_usual.__name__  # Inductor finds the op on scalars by it.
    return staticmethod(compare)


class _Vectors:
    """C++ for ops on vectors, where Inductor's own loses digits or does not compile."""

    eq = _comparison("==", CppVecOverrides.eq)
    lt = _comparison("<", CppVecOverrides.lt)
    le = _comparison("<=", CppVecOverrides.le)
    gt = _comparison(">", CppVecOverrides.gt)
    ge = _comparison(">=", CppVecOverrides.ge)

    @staticmethod
    def to_dtype_bitcast(x: Any, dtype: torch.dtype, src_dtype: torch.dtype) -> Any:
        if dtype is torch.bool:
            return ops.to_dtype(x, dtype)
        return _bitcast_as_usual(x, dtype, src_dtype)

    @staticmethod
    def expm1(x: Any) -> str:
        return f"{x}.expm1()"

    @staticmethod
    def atanh(x: Any) -> str:
        return f"{x}.atanh()"

    @staticmethod
    def remainder(a: Any, b: Any) -> Any:
        if not a.dtype.is_floating_point:
            return _remainder_as_usual(a, b)
        rest, zero = ops.fmod(a, b), ops.constant(0, a.dtype)
        signs_differ = ops.logical_xor(ops.lt(rest, zero), ops.lt(b, zero))
        return ops.where(ops.logical_and(ops.ne(rest, zero), signs_differ), ops.add(rest, b), rest)


def _in_eager(op: Op, *args: Any, **kwargs: Any) -> Any:
    """With contiguous operands, for which the kernel and its meta kernel agree on strides."""
    dense = [ir.ExternKernel.require_contiguous(x) if isinstance(x, ir.IRNode) else x for x in args]
    return lowering.fallback_handler(op, add_to_fallback_set=False)(*dense, **kwargs)


def _divide(op: Op, a: Any, b: Any, *, rounding_mode: str | None) -> Any:
    """Inductor would round the quotient first, which makes 1.0 // 0.1 ten."""
    quotient = _divide_as_usual(a, b, rounding_mode=rounding_mode)
    dtype = quotient.get_dtype()
    # Eager truncates a rounded quotient too, but not always one that is rounded to 16 bits.
    is_wrong = rounding_mode == "floor" or (rounding_mode == "trunc" and dtype.itemsize == 2)
    if is_wrong and dtype.is_floating_point:
        return _in_eager(op, a, b, rounding_mode=rounding_mode)
    return quotient


def _cast(x: Any, dtype: torch.dtype) -> Any:
    if dtype not in (torch.bfloat16, torch.float16) or x.get_dtype().is_complex:
        return _cast_as_usual(x, dtype)
    load, source = x.make_loader(), x.get_dtype()

    def rounded(index: Any) -> Any:
        return ops.to_dtype(
            ops.to_dtype(load(index), dtype, src_dtype=source, use_compute_types=False), dtype
        )

    return ir.Pointwise.create(
        device=x.get_device(), dtype=dtype, inner_fn=rounded, ranges=x.get_size()
    )


def _declare_total(kernel: Any, name: Any, c_type: str, reduction: str, *rest: Any) -> Any:
    """A scalar loop adds its terms one by one, so it needs more digits than eager's cascade."""
    if reduction == "sum" and not isinstance(kernel, CppVecKernel):
        c_type = _WIDER.get(c_type, c_type)
    return _declare_as_usual(kernel, name, c_type, reduction, *rest)


def _store_reduction(kernel: Any, *args: Any) -> None:
    """In a block of its own: two stores of one total would declare the same variable."""
    kernel.reduction_suffix.writeline("{")
    _store_as_usual(kernel, *args)
    kernel.reduction_suffix.writeline("}")


def _variance(x: Any, *, axis: Any, keepdim: bool, return_mean: bool, **options: Any) -> Any:
    """Of the distances from the first element, so that equal values have a variance of exactly 0.

    A normalisation adds its epsilon, and can do without.
    """
    options |= {"axis": axis, "keepdim": keepdim}
    origin = V.graph.current_node.meta.get("original_aten")
    if getattr(origin, "overloadpacket", None) not in _VARIANCES or x.get_numel() == 0:
        return _variance_as_usual(x, return_mean=return_mean, **options)
    dtype = x.get_dtype()
    first = wide = lowering.to_dtype(x, torch.promote_types(dtype, torch.float32))
    for dim in lowering._validate_reduction_axis(x, axis):
        first = lowering.slice_(first, dim, 0, 1)
    spread = _variance_as_usual(lowering.sub(wide, first), return_mean=False, **options)
    spread = lowering.to_dtype(spread, dtype)
    return (spread, lowering.mean(x, axis, keepdim)) if return_mean else spread
