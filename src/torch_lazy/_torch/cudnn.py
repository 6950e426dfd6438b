"""cuDNN's batch norm and recurrent layers, which eager picks only for CUDA tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_lazy._torch.dispatch import aten
from torch_lazy._torch.modes import bare_kernels
from torch_lazy._torch.tensors import format_of

_C: Any = torch._C
_RNN_MODES = {"rnn_relu": 0, "rnn_tanh": 1, "lstm": 2, "gru": 3}


def is_picked_for_batch_norm(operands: Sequence[Any], is_training: bool, eps: float) -> bool:
    """By eager, for these CUDA tensors: the input, the weights and the running statistics."""
    x, weight, bias, mean, var = operands
    if is_training and mean is None and var is None:
        mean = var = weight  # PyTorch's binding takes no None, and the choice is the same.
    vectors = weight, bias, mean, var
    if any(each is None for each in vectors):
        return False
    backend = _C._select_batch_norm_backend(x, *vectors, is_training, eps)
    return bool(backend == _C._BatchNormBackend.Cudnn)


def suits_batch_norm(operands: Sequence[Any], is_training: bool, eps: float) -> bool:
    """A graph has no place for the reserve that a few of its kernels want in training."""
    x, *vectors = (each for each in operands if each is not None)
    return (
        is_picked_for_batch_norm(operands, is_training, eps)
        and x.is_contiguous(memory_format=format_of(x))
        and all(each.is_contiguous() and each.dtype is vectors[0].dtype for each in vectors)
        and not (is_training and _C._get_cudnn_batch_norm_reserve_space_size(x, True))
    )


def batch_norm(*arguments: Any) -> Any:
    """As CUDA's `native_batch_norm`, whose backward pass reads the saved statistics in any mode."""
    *_, mean, var, is_training, _, eps = arguments
    y, *saved, _ = aten.cudnn_batch_norm.default(*arguments)
    return (y, *saved) if is_training else (y, mean.clone(), (var + eps).rsqrt_())


def batch_norm_backward(grad: Tensor, x: Tensor, *statistics: Any) -> Any:
    """`statistics` are the weight, the running and the saved ones, and `eps`."""
    grad, reserve = grad.contiguous(memory_format=format_of(x)), x.new_empty(0, dtype=torch.uint8)
    return aten.cudnn_batch_norm_backward.default(x, grad, *statistics, reserve)


def suits_rnn(x: Tensor, gpu: torch.device) -> bool:
    """Whether eager would give cuDNN a recurrent layer with this input, were that on the GPU."""
    if not (torch.backends.cudnn.is_available() and torch.backends.cudnn.enabled and x.numel()):
        return False
    if x.dtype is not torch.bfloat16:
        return x.dtype in torch.backends.cudnn.CUDNN_TENSOR_DTYPES
    return (
        _C._cudnn.getCompileVersion() >= (9, 13) and torch.cuda.get_device_capability(gpu)[0] >= 8
    )


def _run_rnn(x: Tensor, states: Any, weights: Any, options: Any, train: bool) -> Any:
    """The arguments that both passes start and end with, and the forward pass's results."""
    kind, is_bidirectional, batch_sizes = options
    h, c = states[0].contiguous(), states[1].contiguous() if kind == "lstm" else None
    width, count = states[-1].shape[2], len(weights) // len(h)
    sizes = width, h.shape[2] % width, len(h) // (1 + is_bidirectional)  # Unprojected is zero.
    cell = _RNN_MODES[kind], *sizes, False
    with bare_kernels():  # Flattening points the tensors that it is given at its buffer.
        weights = [each.contiguous().detach() for each in weights]
        flat = aten._cudnn_rnn_flatten_weight(weights, count, x.shape[-1], *cell, is_bidirectional)
    first = x.contiguous(), weights, count, flat, h, c
    last: Any = *cell, 0.0, train, is_bidirectional, batch_sizes, None
    return first, last, aten._cudnn_rnn.default(*first, *last)


def rnn(x: Tensor, states: Sequence[Tensor], weights: Any, *options: Any) -> list[Tensor]:
    """The output and the last states. `options` are the kind, `bidirectional` and `batch_sizes`."""
    return list(_run_rnn(x, states, weights, options, False)[2][: 1 + len(states)])


def rnn_backward(grads: Any, x: Tensor, states: Any, weights: Any, *options: Any) -> list[Tensor]:
    """For the input, the states and the weights. It repeats the forward pass, for the reserve."""
    first, last, (y, _, _, reserve, _) = _run_rnn(x, states, weights, options, True)
    given, wanted = [*grads, None][:3], [True, True, len(states) == 2, True]
    *for_inputs, for_weights = aten._cudnn_rnn_backward(*first, y, *given, *last, reserve, wanted)
    # The weights' gradients share one buffer.
    return [*for_inputs[: 1 + len(states)], *(each.clone() for each in for_weights)]
