"""Shape inference: the layouts that eager would give an op's results.

Small operands go through the hardware's own kernel, filled with placeholder values. That is exact,
errors and strides included, and quicker than a meta kernel. Large ones go through the meta kernel.
Either is skipped where the shape cache has a rule from a call with other sizes.
"""

import contextlib
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_lazy import system
from torch_lazy._torch.modes import bare_kernels, fake_tensors, no_overrides
from torch_lazy._torch.tensors import set_lazy_bits, storage_identity
from torch_lazy.memory import hardware
from torch_lazy.trace.ops import op_tables
from torch_lazy.trace.ops.operator import Kind, Operator
from torch_lazy.trace.ops.shape_cache import rule_key_for
from torch_lazy.trace.ops.signature import Number, Signature
from torch_lazy.trace.storage.layout import HOST, Layout

REAL_KERNEL_LIMIT = 1 << 18
"""Up to this many elements in all, a real kernel costs less than a meta kernel."""

_MEMORY_BYTES = system.memory_bytes()
_ABOUT_DTYPES = re.compile(r"[Tt]ype|not implemented for")


class _Unrecordable(Exception):
    pass


def infer(operator: Operator, arguments: Sequence[Any], numbers: Sequence[Any]) -> Signature | None:
    """The call's signature, or None if only running it on its real data can tell.

    That covers bad calls: running them raises exactly eager's error.
    """
    with bare_kernels(), no_overrides():
        signature = Signature(operator, arguments)
        layouts = [each for each in signature.operands if isinstance(each, Layout)]
        if any(signature.operands[i].may_repeat_elements() for i in signature.written):
            return None
        if operator.family == "index" and any(
            each.dtype in (torch.bool, torch.uint8) for each in layouts[1:]
        ):
            return None
        key = rule_key_for(signature)
        if key is not None and key.apply_rule() and _within_limits(signature, numbers):
            return _if_it_fits_in_memory(signature)
        try:
            # A user's kernel is not ours to try out, and ours would trust a placeholder workspace.
            if operator.has_shape_function or operator.op.namespace == "torch_lazy":
                with fake_tensors():
                    _note_results(signature, *_run(signature, numbers, Layout.empty))
            elif not (_suits_meta_kernel(operator, layouts) and _infer_by_meta(signature, numbers)):
                _note_results(signature, *_run_on_placeholders(signature, numbers))
        except Exception:
            return None
    if key is not None:
        key.cache_rule()
    return _if_it_fits_in_memory(signature)


def _within_limits(signature: Signature, numbers: Sequence[Any]) -> bool:
    return signature.limits is None or signature.within_limits(numbers)


def _if_it_fits_in_memory(signature: Signature) -> Signature | None:
    """Let the allocator refuse at the call what it would refuse later."""
    return None if any(each.nbytes > _MEMORY_BYTES for each in signature.results) else signature


def _suits_meta_kernel(operator: Operator, layouts: Sequence[Layout]) -> bool:
    family = operator.family
    if family in op_tables.NO_META_KERNEL or family in op_tables.INEXACT_META_KERNEL:
        return False
    # In mixed precision they give side results, such as a norm's statistics, the wrong dtype.
    precisions = {each.dtype for each in layouts if each.dtype.is_floating_point}
    if len(operator.returned) > 1 and len(precisions) > 1:
        return False
    # Only the real kernel refuses to index a dimension that is empty.
    sizes = [each.numel for each in layouts]
    return sum(sizes) > REAL_KERNEL_LIMIT and all(sizes)


def _infer_by_meta(signature: Signature, numbers: Sequence[Any]) -> bool:
    """False if the real kernel must be asked.

    A meta kernel may refuse what that takes, and seldom lays out an `out=` tensor as it does.
    """
    _check_dtypes(signature, numbers)
    try:
        with fake_tensors():
            call = _run(signature, numbers, Layout.empty)
    except Exception:
        return False
    with fake_tensors():
        _note_results(signature, *call)
    resized, signature.resized = signature.resized, {}
    return not resized


def _run(
    signature: Signature,
    numbers: Sequence[Any],
    make: Callable[[Layout], torch.Tensor],
    adjust: Callable[[list[Any]], list[Any]] = list,
) -> tuple[list[Any], Any]:
    operands = []
    for operand, number in zip(signature.operands, numbers, strict=True):
        if isinstance(operand, Layout):
            operands.append(set_lazy_bits(make(operand), operand.conj, operand.neg))
        elif isinstance(operand, Number) and operand.as_tensor:
            operands.append(torch.tensor(number, dtype=operand.as_tensor, device=HOST))
        else:
            operands.append(number)
    arguments = adjust(signature.bind(operands))
    return arguments, signature.operator.call(arguments)


def _filled(layout: Layout, fill: int) -> torch.Tensor:
    data = torch.full((layout.extent,), fill, dtype=layout.dtype, device=hardware.device)
    return data.as_strided(layout.shape, layout.stride)


def _identity(layout: Layout) -> torch.Tensor:
    if len(layout.shape) < 2 or not (layout.dtype.is_floating_point or layout.dtype.is_complex):
        return _filled(layout, 1)
    matrices = _filled(layout, 0)
    matrices.diagonal(0, -2, -1).fill_(1)
    return matrices


def _run_on_placeholders(
    signature: Signature,
    numbers: Sequence[Any],
    resize: Callable[[Layout], Layout] = lambda layout: layout,
    adjust: Callable[[list[Any]], list[Any]] = list,
) -> tuple[list[Any], Any]:
    # Zero is a valid index, one a valid divisor and pivot, and the identity can be factored.
    makers = [lambda x: _filled(resize(x), 0), lambda x: _filled(resize(x), 1)]
    # Not every kernel checks its pivots before LAPACK writes through them.
    has_pivots = any(each.name.endswith("pivots") for each in signature.operator.parameters)
    for make in makers[has_pivots:]:
        with contextlib.suppress(Exception):
            return _run(signature, numbers, make, adjust)
    return _run(signature, numbers, lambda x: _identity(resize(x)), adjust)


def _check_dtypes(signature: Signature, numbers: Sequence[Any]) -> None:
    """Meta kernels accept dtypes that real ones lack, so try the real one on a miniature."""
    parameters = signature.operator.parameters
    sizes = [each.name for each in parameters if "int" in each.type and "dim" not in each.name]
    # With other size arguments the miniature would be inconsistent, which not all kernels check.
    if sizes not in ([], ["normalized_shape"]) and signature.operator.family != "convolution":
        return

    def shrink(layout: Layout) -> Layout:
        return Layout.of(torch.empty([min(size, 2) for size in layout.shape], dtype=layout.dtype))

    def shrink_sizes(arguments: list[Any]) -> list[Any]:
        return [
            [min(size, 2) for size in value] if each.name == "normalized_shape" else value
            for each, value in zip(parameters, arguments, strict=True)
        ]

    try:
        with warnings.catch_warnings(action="ignore"):
            _run_on_placeholders(signature, numbers, shrink, shrink_sizes)
    except Exception as error:
        if _ABOUT_DTYPES.search(str(error)):
            raise


def _note_results(signature: Signature, arguments: list[Any], returned: Any) -> None:
    operator = signature.operator
    operands = [value for _, value in operator.operands(arguments)]
    storages = {storage_identity(each) for each in operands if isinstance(each, torch.Tensor)}
    results: list[Layout] = []

    def describe(value: Any) -> Any:
        if isinstance(value, (tuple, list)):
            return tuple(map(describe, value))
        if value is None:
            return None
        if value.layout is not torch.strided or value.is_quantized or value.is_nested:
            raise _Unrecordable
        layout = Layout.of(value)
        if not layout.plain or value.storage_offset() or storage_identity(value) in storages:
            raise _Unrecordable
        storages.add(storage_identity(value))
        results.append(layout)
        return layout

    values = returned if len(operator.returned) > 1 else [returned] * len(operator.returned)
    returns = tuple(
        describe(value) if position is None else position
        for position, value in zip(operator.returned, values, strict=True)
    )
    signature.set_returns(returns[0] if len(returns) == 1 else returns or None, results)

    for position, place in signature.places:
        if operator.parameters[position].written and arguments[position] is not None:
            before: Any = signature.operands[place]
            after = arguments[position]
            if operator.parameters[position].kind is Kind.TENSOR_LIST:
                if [each.shape for each in before] != [each.shape for each in after]:
                    raise _Unrecordable
            elif (before.shape, before.stride) != (after.shape, after.stride()):
                # Only `out=` can be resized beforehand. An op that reads the operand, as an
                # observer does its state, would no longer find it empty.
                if not operator.parameters[position].is_out:
                    raise _Unrecordable
                signature.resized[position] = Layout.of(after)
                signature.only_updates_first = False
