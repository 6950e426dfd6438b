"""What Inductor's generated code takes from PyTorch at run time."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_lazy._torch.tensors import storage_use_count

_guards: Any = torch._C._dynamo.guards

DATA_POINTER_FUNCTION: int = _guards._torchinductor_pyobject_tensor_data_ptr
"""The address of a C function from a tensor's Python object to its data."""

empty_strided_cpu: Callable[..., torch.Tensor] = _guards._empty_strided_cpu


def has_onednn() -> bool:
    return bool(torch._C._has_mkldnn and torch._C._get_mkldnn_enabled())


def onednn_filter(weight: torch.Tensor, image_shape: Any, *options: Any) -> torch.Tensor:
    """In the blocks that oneDNN wants. `options` are the stride, padding, dilation and groups."""
    stride, padding, *rest = options
    pack = torch.ops.mkldnn._reorder_convolution_weight.default
    return pack(weight, padding, stride, *rest, image_shape)


def onednn_convolution(x: torch.Tensor, packed: Any, bias: Any, *options: Any) -> torch.Tensor:
    stride, padding, *rest = options
    convolve = torch.ops.mkldnn._convolution_pointwise.default
    bias = None if bias is None else bias.contiguous()
    return convolve(x, packed, bias, padding, stride, *rest, "none", [], "")


@functools.cache
def onednn_has_bfloat16() -> bool:
    """Ask only if `has_onednn`."""
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def onednn_matrix(weight: torch.Tensor) -> torch.Tensor:
    """A linear layer's weight, in the blocks that oneDNN wants."""
    return torch.ops.mkldnn._reorder_linear_weight.default(weight.contiguous(), None)


def onednn_linear(x: torch.Tensor, packed: Any, bias: Any) -> torch.Tensor:
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(x.contiguous(), packed, bias, "none", [], "")


def bytes_of(tensor: torch.Tensor) -> int:
    """With the padding that fills oneDNN's blocks."""
    return torch.ops.mkldnn._nbytes(tensor) if tensor.is_mkldnn else tensor.nbytes


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """On a GPU, one launch for each dtype. A call with several would launch one for each tensor."""
    for dtype in dict.fromkeys(each.dtype for each in targets):
        alike = [i for i, each in enumerate(targets) if each.dtype is dtype]
        torch._foreach_copy_([targets[i] for i in alike], [sources[i] for i in alike])


def is_shared(tensor: torch.Tensor) -> bool:
    """Whether another tensor is on its storage."""
    return bool(storage_use_count(tensor.untyped_storage()._cdata) > 2)


def is_sole_user(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().nbytes() == tensor.nbytes and not is_shared(tensor)
