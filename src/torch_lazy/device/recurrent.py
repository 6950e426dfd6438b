"""An LSTM a layer at a time, by oneDNN, as in eager on the CPU. One graph fits all lengths.

PyTorch's own two ops hide the size of the workspace that passes between them, so ours wrap them.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_lazy._torch import library
from torch_lazy._torch.dispatch import aten, composite_kernel
from torch_lazy._torch.modes import bare_kernels, is_transforming, no_overrides, no_user_modes
from torch_lazy.backends.registry import current_backend
from torch_lazy.device.kernels import recorder_for, serves

_LSTM = 2
"""oneDNN's number for this kind of cell."""
_OPERANDS = "Tensor x, Tensor w_ih, Tensor w_hh, Tensor b_ih, Tensor b_hh, Tensor h, Tensor c"

_step_by_step = composite_kernel(aten.lstm.input)


def _layer(operands: Sequence[Tensor], reverse: bool, has_biases: bool, train: bool) -> Any:
    width = operands[-1].shape[-1]
    options: Any = reverse, [], _LSTM, width, 1, has_biases, False, False, train
    return aten.mkldnn_rnn_layer.default(*operands, *options)


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    *operands, reverse, has_biases, workspace_bytes = arguments
    # Only with gradients on does the kernel keep its workspace.
    with bare_kernels(), torch.set_grad_enabled(workspace_bytes > 0):
        *results, workspace = _layer([x.contiguous() for x in operands], reverse, has_biases, True)
    return *results, workspace if workspace_bytes else torch.empty(0, dtype=torch.uint8)


def _forward_like(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *_, h, c, _, _, workspace_bytes = arguments
    shapes = (*x.shape[:2], h.shape[-1]), h.shape, c.shape
    return *map(x.new_empty, shapes), x.new_empty(workspace_bytes, dtype=torch.uint8)


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    """Both biases have the same gradient, which is given once."""
    *operands, workspace, reverse, has_biases = arguments
    operands = [x if x is None else x.contiguous() for x in operands]
    options: Any = reverse, _LSTM, operands[5].shape[-1], 1, has_biases, True, False, [], False
    grads = aten.mkldnn_rnn_layer_backward.default(*operands, *options, workspace)
    return *grads[:4], *grads[5:]


def _backward_like(*operands: Any) -> tuple[Tensor, ...]:
    x, w_ih, w_hh, _, _, h, c = operands[:7]
    return tuple(
        map(x.new_empty, (x.shape, w_ih.shape, w_hh.shape, w_hh.shape[:1], h.shape, c.shape))
    )


_FORWARD = library.define(
    f"lstm_layer({_OPERANDS}, bool reverse, bool has_biases, SymInt workspace_bytes)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _forward,
    _forward_like,
)
_BACKWARD = library.define(
    f"lstm_layer_backward({_OPERANDS}, Tensor y, Tensor hy, Tensor cy, Tensor? grad_y,"
    " Tensor? grad_hy, Tensor? grad_cy, Tensor workspace, bool reverse, bool has_biases)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _backward_like,
)
_record_forward, _record_backward = recorder_for(_FORWARD), recorder_for(_BACKWARD)
library.set_kernel(_FORWARD, "Lazy", _record_forward)
library.set_kernel(_BACKWARD, "Lazy", _record_backward)


@functools.lru_cache(maxsize=4096)
def _workspace_bytes(shapes: tuple[torch.Size, ...], has_biases: bool) -> int:
    with no_user_modes(), torch.enable_grad():
        operands = [torch.zeros(each, dtype=torch.float32) for each in shapes]
        return int(_layer(operands, False, has_biases, True)[-1].numel())


@serves(aten.mkldnn_rnn_layer.default)
def _record_layer(*arguments: Any) -> Any:
    operands, reverse, has_biases = arguments[:7], arguments[7], arguments[12]
    with bare_kernels(), no_overrides():
        is_saved = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
        shapes = tuple(x.shape for x in operands)
        nbytes = _workspace_bytes(shapes, has_biases) if is_saved else 0
        return _record_forward(*operands, reverse, has_biases, nbytes)


@serves(aten.mkldnn_rnn_layer_backward.default)
def _record_layer_backward(*arguments: Any) -> Any:
    reverse, has_biases, workspace = arguments[13], arguments[17], arguments[-1]
    with bare_kernels(), no_overrides():
        grads = _record_backward(*arguments[:13], workspace, reverse, has_biases)
        return *grads[:4], grads[3].clone(), *grads[4:]


def may_use_own_ops(x: Tensor) -> bool:
    """They mean nothing to most backends, to a transform, or in an exported program."""
    backend = current_backend()
    if not (backend is None or backend._takes_recurrent_ops):
        return False
    is_real = type(x) in (Tensor, torch.nn.Parameter)
    return is_real and not (is_transforming() or torch.compiler.is_exporting())


def _goes_by_layer(x: Tensor, hidden: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
    """The other way also raises eager's errors."""
    kernels: Any = torch.backends.mkldnn
    if not (kernels.is_available() and kernels.enabled and may_use_own_ops(x)):
        return False
    if torch.is_autocast_enabled("lazy"):
        return False
    is_plain = len(hidden) == 2 and hidden[0].shape == hidden[1].shape and x.dim() == 3
    tensors = x, *hidden, *weights
    return is_plain and all(
        each.dtype is torch.float32 and each.numel() and each.device == x.device for each in tensors
    )


def lstm_on_cpu(
    x: Tensor, hidden: Sequence[Tensor], weights: Sequence[Tensor], *options: Any
) -> Any:
    has_biases, layers, dropout, train, is_bidirectional, batch_first = options
    directions, each = 1 + is_bidirectional, 4 if has_biases else 2
    count = layers * directions
    if len(weights) != count * each or not _goes_by_layer(x, hidden, weights):
        return _step_by_step(x, hidden, weights, *options)
    y, states = (x.transpose(0, 1) if batch_first else x).contiguous(), []
    if hidden[0].shape != (count, y.shape[1], weights[1].shape[1]):
        return _step_by_step(x, hidden, weights, *options)
    for layer in range(layers):
        outputs = []
        for i in range(layer * directions, (layer + 1) * directions):
            own = list(weights[i * each : (i + 1) * each])
            own += [] if has_biases else [torch.zeros_like(x) for x in own]
            operands = y, *own, hidden[0][i], hidden[1][i]
            output, h, c, _ = _layer(operands, bool(i % directions), has_biases, train)
            outputs.append(output)
            states.append((h, c))
        y = torch.cat(outputs, -1) if is_bidirectional else outputs[0]
        if dropout and train and layer < layers - 1:
            y = torch.dropout(y, dropout, True)
    return y.transpose(0, 1) if batch_first else y, *map(torch.stack, zip(*states, strict=True))
