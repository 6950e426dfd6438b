"""Views. They share their base's storage, and with it its buffer, so they record nothing."""

import torch

from torch_lazy._torch.dispatch import Kernel, aten, composite_kernel, kernel_for
from torch_lazy._torch.tensors import unchecked_view
from torch_lazy.device.kernels import kernel_in

# These CPU kernels touch only metadata. PyTorch builds the other views on them.
KERNELS: dict[str, Kernel] = {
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

_checked_t = composite_kernel(aten.t.default)


@kernel_in(KERNELS, aten.t.default)
def _t(tensor: torch.Tensor) -> torch.Tensor:
    """The commonest view, five for each linear layer's step, at half the cost of `as_strided`."""
    shape = tensor.shape
    # A tensor made directly would be an inference tensor or not by the mode, not by its base.
    if len(shape) != 2 or tensor.is_inference() is not torch.is_inference_mode_enabled():
        return _checked_t(tensor)
    return unchecked_view(tensor, (shape[1], shape[0]), tensor.stride()[::-1])
