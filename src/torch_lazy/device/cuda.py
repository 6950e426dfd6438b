"""What the device needs once its hardware is a GPU. On the CPU, none of this runs."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from torch_lazy._torch import cudnn, dispatch, patches
from torch_lazy._torch.attention import stand_in
from torch_lazy._torch.dispatch import Kernel, Op, aten
from torch_lazy._torch.modes import no_user_modes
from torch_lazy._torch.tensors import format_of, map_tensors
from torch_lazy.device import kernels, module, native_path
from torch_lazy.lowering import checks
from torch_lazy.memory import hardware
from torch_lazy.runtime.fallback import run_now
from torch_lazy.trace import tape
from torch_lazy.trace.ops import op_tables
from torch_lazy.trace.ops.operator import Operator, operator_for
from torch_lazy.trace.recorder import recording_kernel

# An op with a kernel for one of these is on the lazy device already, whatever the hardware.
_SERVED_KEYS = "CPU", *dispatch.COMPOSITE_KEYS
# CUDA's kernels for these raise on the host, or do not fail at all.
_NEVER_ASSERT = op_tables.INTEGER_DIVISIONS | {"masked_fill", "_linalg_check_errors"}
_UPLOADS_SHARE = 16
"""A tape may hold this part of the GPU's memory in uploads and draws, such as dropout's masks."""

_stock_batch_norm = dispatch.composite_kernel(aten.batch_norm.default)


def install() -> None:
    hardware.before_gpu_use.append(_prepare)


def _prepare() -> None:
    patches.declare_own_generator(module)
    served = set(kernels.hand_written).union(*map(dispatch.names_with_kernel, _SERVED_KEYS))
    for name in dispatch.names_with_kernel("CUDA") - served:
        dispatch.register_kernel(name, "Lazy", recording_kernel(name, run_now))
        kernels.generated.add(name)
        native_path.replaces(name, "Lazy", "recording")
    for family in checks.RULES.keys() - _NEVER_ASSERT:
        for op in (*dispatch.overloads_of(family), *dispatch.overloads_of(f"{family}_")):
            operator_for(op).wrap_kernel(_checked_first)
    norm, frozen_norm = aten._native_batch_norm_legit, aten._native_batch_norm_legit_no_training
    for op in (norm.default, norm.no_stats, frozen_norm.default):
        operator_for(op).wrap_kernel(_batch_norm)
    operator_for(aten.native_batch_norm_backward.default).wrap_kernel(_batch_norm_backward)
    for key in ("Lazy", "AutogradLazy"):
        dispatch.register_kernel(aten.batch_norm.default.name(), key, _dense_for_cudnn)
    total = torch.cuda.mem_get_info(hardware.device)[1]
    tape.MAX_UPLOADED_BYTES = max(tape.MAX_UPLOADED_BYTES, total // _UPLOADS_SHARE)


class _AtOnce:
    """Takes the graph builder's place, so that the checks of compiled code run on tensors."""

    def call(self, op: Op, *args: Any) -> Any:
        return op(*args)

    def cast(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return tensor.to(dtype)

    def expand(self, tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        return tensor.expand(shape)

    def full(self, shape: Sequence[int], fill: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.full(shape, fill, dtype=dtype, device=hardware.device)


def _checked_first(operator: Operator, kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
    """On a bad index CUDA's kernel would assert, and every tensor on the GPU would be lost."""
    if not _passes_checks(operator, operator.named(operator.flatten(args, kwargs))):
        # The CPU's kernel raises, and says which value is wrong.
        copies, keywords = map_tensors(lambda x: x.to("cpu", copy=True), (args, kwargs))
        kernel(*copies, **keywords)
    return kernel(*args, **kwargs)


def _passes_checks(operator: Operator, arguments: dict[str, Any]) -> bool:
    required = checks.Checks(_AtOnce())  # type: ignore[arg-type]
    # A rule expects a valid call on real data. Any other is left to the CPU's kernel.
    with contextlib.suppress(IndexError, KeyError, RuntimeError):
        checks.RULES[operator.family](required, arguments)
        return required.ok is None or bool(required.ok)
    return False


def _dense_for_cudnn(x: torch.Tensor, *args: Any) -> Any:
    """Eager copies a permuted input for cuDNN, so its result is not permuted."""
    *vectors, is_training, _, eps, _ = args
    if not x.is_contiguous(memory_format=(wanted := format_of(x))):
        with no_user_modes():
            likes = [stand_in(each, hardware.device) for each in (x, *vectors)]
            is_picked = cudnn.is_picked_for_batch_norm(likes, is_training, eps)
        x = x.contiguous(memory_format=wanted) if is_picked else x
    return _stock_batch_norm(x, *args)


def _batch_norm(operator: Operator, kernel: Kernel, *args: Any) -> Any:
    named = operator.named(args)
    operands = *args[:3], named.get("running_mean"), named.get("running_var")
    is_training, momentum, eps = named.get("training", False), *args[-2:]
    if _is_real(args[0]) and cudnn.suits_batch_norm(operands, is_training, eps):
        return cudnn.batch_norm(*operands, is_training, momentum, eps)
    return kernel(*args)


def _batch_norm_backward(operator: Operator, kernel: Kernel, *args: Any) -> Any:
    grad, x, weight, mean, var, *saved, is_training, eps, wanted = args
    operands = x, weight, weight, mean, var
    if is_training and _is_real(x) and cudnn.suits_batch_norm(operands, True, eps):
        grads = cudnn.batch_norm_backward(grad, x, weight, mean, var, *saved, eps)
        return tuple(
            each if is_wanted else None for each, is_wanted in zip(grads, wanted, strict=True)
        )
    return kernel(*args)


def _is_real(x: torch.Tensor) -> bool:
    """Shape inference calls these with fake tensors too."""
    return x.__class__ is torch.Tensor
