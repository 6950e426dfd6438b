"""Random numbers, drawn at the call by the hardware's own kernel and generator.

They enter the graph as data, so a seed gives eager's numbers on every backend, wherever the graph
is cut. Draws that depend on tensor values, such as `multinomial`, cut and run at once.
`fused_random_ops` is the other way.
"""

import functools
from typing import Any

import torch

from torch_lazy import native
from torch_lazy._torch.dispatch import Kernel, Op, aten
from torch_lazy._torch.modes import bare_kernels, no_overrides
from torch_lazy.backends import topology
from torch_lazy.config import config
from torch_lazy.device.fused_random_ops import fused
from torch_lazy.device.kernels import hand_written, serves
from torch_lazy.memory import hardware
from torch_lazy.trace.capture import hoisted
from torch_lazy.trace.storage.layout import Layout

MIN_BULK = 1024


def generator_device(device: torch.device) -> torch.device:
    """Where the generators are that ops on this lazy device accept."""
    topology.claim(device)
    return hardware.device


def _drawn(op: Op, target: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The values that the op would fill a tensor like `target` with."""
    if config.rng == "fused" and (values := fused(op, target, *args, **kwargs)) is not None:
        return values
    # The stream that a kernel draws depends on the strides that it writes.
    layout, device = Layout.of(target), target.device
    if op is aten.bernoulli_.float and _suits_bulk(layout, *args, **kwargs):
        return hoisted(lambda: native.library.fill_below(layout.empty(), float(args[0])), device)
    return hoisted(lambda: op(layout.empty(), *args, **kwargs), device)


def _suits_bulk(layout: Layout, p: float | None = None, generator: Any = None) -> bool:
    """Whether `native/random.h` can draw this mask. An export needs PyTorch's own op."""
    if not native.is_on or hardware.on_gpu or torch.compiler.is_exporting():
        return False
    is_mask = layout.dtype is torch.bool and layout.dense and layout.numel >= MIN_BULK
    return is_mask and p is not None and 0 <= p <= 1 and generator is None and _bulk_is_eagers()


@functools.cache
def _bulk_is_eagers() -> bool:
    """Some builds of PyTorch draw masks with MKL's generator instead."""
    state, mask = torch.get_rng_state(), torch.empty(MIN_BULK, dtype=torch.bool, device="cpu")
    wanted = mask.clone().bernoulli_(0.5, generator=torch.Generator().set_state(state))
    drawn = native.library.fill_below(mask, 0.5)
    torch.set_rng_state(state)
    return torch.equal(drawn, wanted)


def _fill_with_draw(op: Op) -> Kernel:
    def kernel(target: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        with bare_kernels(), no_overrides():
            return target.copy_(_drawn(op, target, *args, **kwargs))

    return kernel


hand_written.update({
    op.name(): _fill_with_draw(op)
    for op in (
        aten.bernoulli_.float, aten.cauchy_.default, aten.exponential_.default,
        aten.geometric_.default, aten.log_normal_.default, aten.normal_.default,
        aten.random_.default, getattr(aten.random_, "from"), aten.random_.to, aten.uniform_.default,
    )
})  # fmt: skip


@serves(aten.randperm.generator_out)
def _randperm(n: int, *, generator: torch.Generator | None, out: torch.Tensor) -> torch.Tensor:
    with bare_kernels(), no_overrides():
        draw = functools.partial(
            torch.randperm, n, generator=generator, dtype=out.dtype, device=hardware.device
        )
        return out.resize_(n).copy_(hoisted(draw, out.device))


@serves(aten.native_dropout.default)
def _dropout(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The hardware's dropout, with the mask kept as booleans: a quarter of the memory."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    with bare_kernels(), no_overrides():
        # A GPU's own kernel draws otherwise than `bernoulli_`.
        if hardware.on_gpu and p < 1 and config.rng == "eager":
            like = Layout.of(x)
            mask = hoisted(lambda: torch.native_dropout(like.empty(), p, True)[1], x.device)
            return x * mask * (1 / (1 - p)), mask
        mask = _drawn(aten.bernoulli_.float, torch.empty_like(x, dtype=torch.bool), 1 - p)
        return x * (mask.to(x.dtype) / (1 - p) if p < 1 else 0), mask


@serves(aten.native_dropout_backward.default)
def _dropout_backward(grad: torch.Tensor, mask: torch.Tensor, scale: float) -> torch.Tensor:
    """On the CPU, eager's `dropout` rounds its factor to the dtype, both ways."""
    with bare_kernels(), no_overrides():
        if hardware.on_gpu or not scale or not grad.is_floating_point():
            return grad * mask * scale
        return grad * (mask.to(grad.dtype) / (1 / scale))
