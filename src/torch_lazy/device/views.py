"""Views. They share their base's storage, and with it its buffer, so they record nothing."""

from typing import Any

import torch

from torch_lazy._torch.dispatch import Kernel, aten, composite_kernel, kernel_for
from torch_lazy._torch.tensors import unchecked_view
from torch_lazy.device.kernels import hand_written, twins

VIEWS_PER_OP = 4096

# These CPU kernels touch only metadata. PyTorch builds the other views on them.
_views = {
    op.name(): kernel_for(op, "CPU")
    for op in (
        aten._reshape_alias.default,
        aten.as_strided.default,
        aten.as_strided_.default,
        aten.is_set_to.default,
        aten.unfold.default,
        aten.view.default,
        aten.view_as_complex.default,
        aten.view_as_real.default,
    )
}

_in_inference_mode = torch.is_inference_mode_enabled


def _remembering(stock: Kernel, takes_list: bool = False) -> Kernel:
    """A kernel that asks the stock one once for each geometry, and then makes views directly.

    The stock definitions come back to Python through `as_strided`, which costs far more.
    """
    views: dict[tuple[Any, ...], Any] = {}

    def kernel(base: torch.Tensor, *args: Any, implicit: bool = False) -> Any:
        key = base.shape, base.stride(), (tuple(args[0]), *args[1:]) if takes_list else args
        known = views.get(key)
        # A tensor made directly would be an inference tensor or not by the mode, not by its base.
        if known is not None and base.is_inference() is _in_inference_mode():
            if known.__class__ is tuple:
                return unchecked_view(base, *known)
            return [unchecked_view(base, *each) for each in known]
        made = stock(base, *args)
        if known is None:
            if len(views) >= VIEWS_PER_OP:
                views.clear()
            is_list = isinstance(made, list)
            views[key] = [_view(x, base) for x in made] if is_list else _view(made, base)
        return made

    return kernel


_checked_t = composite_kernel(aten.t.default)


def _t(tensor: torch.Tensor) -> torch.Tensor:
    """The commonest view, five for each linear layer's step, needs no table."""
    shape = tensor.shape
    if len(shape) != 2 or tensor.is_inference() is not _in_inference_mode():
        return _checked_t(tensor)
    return unchecked_view(tensor, (shape[1], shape[0]), tensor.stride()[::-1])


def _view(view: torch.Tensor, base: torch.Tensor) -> tuple[Any, ...]:
    return tuple(view.shape), view.stride(), view.storage_offset() - base.storage_offset()


_views["aten::t"] = _t
_views.update({
    op.name(): _remembering(composite_kernel(op), takes_list=True)
    for op in (aten.expand.default, aten.permute.default, aten.split_with_sizes.default)
})  # fmt: skip
_views.update({
    op.name(): _remembering(composite_kernel(op))
    for op in (
        aten.select.int, aten.slice.Tensor, aten.split.Tensor, aten.squeeze.dim,
        aten.transpose.int, aten.unbind.int, aten.unsqueeze.default,
    )
})  # fmt: skip
hand_written |= _views
twins |= dict.fromkeys(_views, "view")
