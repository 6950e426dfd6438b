"""cuDNN's batch norm and LSTM, which eager picks only for tensors that it sees on a GPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_lazy._torch.dispatch import aten

_C: Any = torch._C
_LSTM = 2
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def suits_batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, eps: float) -> bool:
    """In training. A graph has no place for the reserve that a few of its kernels want."""
    if any(each is None for each in (weight, bias, mean, var)):  # PyTorch's binding takes no None.
        return False
    backend = _C._select_batch_norm_backend(x, weight, bias, mean, var, True, eps)
    return (
        backend == _C._BatchNormBackend.Cudnn
        and x.is_contiguous(memory_format=_format_of(x))
        and all(each.is_contiguous() for each in (weight, bias, mean, var))
        and not _C._get_cudnn_batch_norm_reserve_space_size(x, True)
    )


def _format_of(x: Tensor) -> torch.memory_format:
    usual = torch.contiguous_format
    return usual if x.is_contiguous() else _FORMATS.get(x.dim(), usual)


def batch_norm(*arguments: Any) -> Any:
    """As `native_batch_norm`, whose saved statistics are the same."""
    return aten.cudnn_batch_norm.default(*arguments)[:3]


def batch_norm_backward(grad: Tensor, x: Tensor, *statistics: Any) -> Any:
    """`statistics` are the weight, the running and the saved ones, and `eps`."""
    grad, reserve = grad.contiguous(memory_format=_format_of(x)), x.new_empty(0, dtype=torch.uint8)
    return aten.cudnn_batch_norm_backward.default(x, grad, *statistics, reserve)


def _run_lstm(operands: Sequence[Tensor], reverse: bool, has_biases: bool, train: bool) -> Any:
    """The arguments that both passes start with, their options, and the forward pass's results."""
    x, *weights, h, c = (each.contiguous() for each in operands)
    # Flattening points the tensors that it is given at its buffer.
    weights = [each.detach() for each in weights[: 4 if has_biases else 2]]
    options = _LSTM, h.shape[-1], 0, 1, False
    flat = aten._cudnn_rnn_flatten_weight(weights, len(weights), x.shape[-1], *options, False)
    inputs = x.flip(0) if reverse else x, weights, len(weights), flat, h[None], c[None]
    rest: Any = *options, 0.0, train, False, [], None
    return inputs, rest, aten._cudnn_rnn.default(*inputs, *rest)


def lstm_layer(operands: Sequence[Tensor], reverse: bool, has_biases: bool) -> tuple[Tensor, ...]:
    """One layer in one direction, of the input, four weights, and the two states."""
    y, h, c, *_ = _run_lstm(operands, reverse, has_biases, False)[2]
    return y.flip(0) if reverse else y, h[0], c[0]


def lstm_layer_backward(
    operands: Sequence[Tensor], grads: Sequence[Any], reverse: bool, has_biases: bool
) -> tuple[Tensor, ...]:
    """For the operands but the second bias. It repeats the forward pass, for cuDNN's reserve."""
    inputs, rest, (y, _, _, reserve, _) = _run_lstm(operands, reverse, has_biases, True)
    for_y, *for_states = grads
    given = [None if for_y is None else for_y.flip(0) if reverse else for_y]
    given += [None if each is None else each[None] for each in for_states]
    x, h, c, weights = aten._cudnn_rnn_backward(*inputs, y, *given, *rest, reserve, [True] * 4)
    bias = weights[2] if has_biases else y.new_zeros(len(weights[1]))
    for_weights = (each.clone() for each in (*weights[:2], bias))  # They share one buffer.
    return x.flip(0) if reverse else x, *for_weights, h[0], c[0]
