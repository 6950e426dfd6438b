"""The kernels of `fused=True` optimizers and of `GradScaler`, written in plain ops.

PyTorch's own take the learning rate as a `float`, which would be in the graph's key, and have no
pure form. In plain ops it is an input, and the compiler does the fusing.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import TypeAlias

import torch
from torch import Tensor

from torch_lazy._torch.dispatch import Kernel, overloads_of
from torch_lazy._torch.modes import bare_kernels, no_overrides
from torch_lazy.device.kernels import hand_written

_Rate: TypeAlias = float | Tensor


def _serve(name: str, function: Kernel) -> None:
    """Serve each overload: they differ only in whether the learning rate is a tensor."""

    def kernel(*args: object, **kwargs: object) -> object:
        with bare_kernels(), no_overrides():
            return function(*args, **kwargs)

    hand_written.update({op.name(): kernel for op in overloads_of(name)})


def _widened(tensor: Tensor, copy: bool = False) -> Tensor:
    """Fused kernels compute 16-bit floats in 32 bits."""
    if tensor.dtype is torch.float32 and not copy:
        return tensor
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=copy)


@contextlib.contextmanager
def _updating(tensors: list[Tensor], skip: Tensor | None) -> Iterator[list[Tensor]]:
    """Tensors to update in place. What is written reaches the given ones unless `skip` is true."""
    working = [_widened(each, copy=skip is not None) for each in tensors]
    yield working
    for tensor, new in zip(tensors, working, strict=True):
        if new is not tensor:
            tensor.copy_(new if skip is None else torch.where(skip, tensor, new))


def _overflowed(found_inf: Tensor | None) -> Tensor | None:
    return None if found_inf is None else found_inf.reshape(()) == 1


def _descent(grad: Tensor, scale: Tensor | None, skip: Tensor | None, maximize: bool) -> Tensor:
    """The gradient to step along. The unscaled one is also stored, for the user to see."""
    if scale is None:
        grad = _widened(grad)
    else:
        with _updating([grad], skip) as (grad,):
            grad.div_(scale.reshape(()))
    return -grad if maximize else grad


def _one_number(rate: _Rate) -> _Rate:
    return rate.reshape(()).double() if isinstance(rate, Tensor) else rate


def _bias_correction(beta: float, steps: Tensor) -> Tensor:
    # Inductor stores the result of `exp`, but would compute a `pow` again for every element.
    return 1 - (steps * (math.log(beta) if beta else -math.inf)).exp()


def _step_counts(steps: list[Tensor], like: Tensor) -> Tensor:
    stacked = torch.stack([each.reshape(()) if each.dim() else each for each in steps])
    return stacked.to(like.device, torch.float64)


def _adam(
    params: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    max_squares: list[Tensor],
    steps: list[Tensor],
    *,
    decoupled: bool,
    lr: _Rate,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    lr, skip = _one_number(lr), _overflowed(found_inf)
    counts = _step_counts(steps, params[0])
    first, second = _bias_correction(beta1, counts), _bias_correction(beta2, counts)
    # Both corrections go into the denominator: first * (sqrt(square / second) + eps).
    factors, offsets = (first / second.sqrt()).unbind(), (first * eps).unbind()
    for i, param in enumerate(params):
        grad = _descent(grads[i], grad_scale, skip, maximize)
        state = [param, means[i], squares[i], *([max_squares[i]] if amsgrad else [])]
        with _updating(state, skip) as (param, mean, square, *largest):
            if weight_decay and decoupled:
                param.mul_(1 - lr * weight_decay)
            elif weight_decay:
                grad = grad.add(param, alpha=weight_decay)
            mean.lerp_(grad, 1 - beta1)
            square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
            if amsgrad:
                square = largest[0].clamp_min_(square)
            denominator = torch.addcmul(offsets[i], square.sqrt(), factors[i])
            if isinstance(lr, Tensor):
                param.addcdiv_(mean * -lr, denominator)
            else:
                param.addcdiv_(mean, denominator, value=-lr)


def _sgd(
    params: list[Tensor],
    grads: list[Tensor],
    velocities: list[Tensor],
    *,
    weight_decay: float,
    momentum: float,
    lr: _Rate,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    lr, skip = _one_number(lr), _overflowed(found_inf)
    for i, param in enumerate(params):
        grad = _descent(grads[i], grad_scale, skip, maximize)
        if velocities and is_first_step and skip is not None:
            velocities[i].zero_()  # A skipped first step would leave it uninitialised.
        with _updating([param, *velocities[i : i + 1]], skip) as (param, *moving):
            if weight_decay:
                grad = grad.add(param, alpha=weight_decay)
            for velocity in moving:
                if is_first_step:
                    velocity.copy_(grad)
                else:
                    velocity.mul_(momentum).add_(grad, alpha=1 - dampening)
                grad = grad.add(velocity, alpha=momentum) if nesterov else velocity
            if isinstance(lr, Tensor):
                param.sub_(grad * lr)
            else:
                param.sub_(grad, alpha=lr)


def _adagrad(
    params: list[Tensor],
    grads: list[Tensor],
    sums: list[Tensor],
    steps: list[Tensor],
    *,
    lr: _Rate,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    skip = _overflowed(found_inf)
    rates = (-_one_number(lr) / (1 + (_step_counts(steps, params[0]) - 1) * lr_decay)).unbind()
    for i, param in enumerate(params):
        grad = _descent(grads[i], grad_scale, skip, maximize)
        with _updating([param, sums[i]], skip) as (param, total):
            if weight_decay:
                grad = grad.add(param, alpha=weight_decay)
            total.addcmul_(grad, grad)
            param.addcdiv_(grad * rates[i], total.sqrt() + eps)


def _check_and_unscale(grads: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    if peaks := [grad.abs().amax() for grad in grads if grad.numel()]:
        found_inf.masked_fill_(~torch.stack(peaks).isfinite().all(), 1.0)
    inverse_scale = inverse_scale.reshape(())
    for grad in grads:
        with _updating([grad], None) as (grad,):
            grad.mul_(inverse_scale)


def _update_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    overflowed, longer = found_inf.reshape(()) != 0, streak + 1
    is_due, grown = longer == interval, scale * growth
    unless_overflowed = torch.where(is_due.reshape(()) & grown.isfinite(), grown, scale)
    streak.copy_(longer.masked_fill(overflowed | is_due, 0))
    return scale.copy_(torch.where(overflowed, scale * backoff, unless_overflowed))


_serve("_fused_adam_", functools.partial(_adam, decoupled=False))
_serve("_fused_adamw_", functools.partial(_adam, decoupled=True))
_serve("_fused_sgd_", _sgd)
_serve("_fused_adagrad_", _adagrad)
_serve("_amp_foreach_non_finite_check_and_unscale_", _check_and_unscale)
_serve("_amp_update_scale_", _update_scale)
