"""Recurrent layers on a GPU: all of a module's layers in one call of cuDNN, as in eager.

cuDNN's own ops hide the size of the reserve that passes between them, so ours wrap them.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_lazy._torch import cudnn, library
from torch_lazy._torch.autocast import no_autocast
from torch_lazy._torch.dispatch import Op, aten, composite_kernel
from torch_lazy.device.autocast import cast, is_eligible
from torch_lazy.device.kernels import recorder_for, serves
from torch_lazy.device.recurrent import lstm_on_cpu, may_use_own_ops
from torch_lazy.memory import hardware

_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
_OPERANDS = (
    "Tensor x, Tensor[] states, Tensor[] weights, str kind, bool is_bidirectional,"
    " int[] batch_sizes"
)


def _forward_like(x: Tensor, states: list[Tensor], *rest: Any) -> list[Tensor]:
    width = states[0].shape[2] * (1 + rest[2])
    return [x.new_empty(shape) for shape in ((*x.shape[:-1], width), *(h.shape for h in states))]


def _backward_like(grads: Any, x: Tensor, states: Any, weights: Any, *_: Any) -> list[Tensor]:
    return [x.new_empty(each.shape) for each in (x, *states, *weights)]


_FORWARD = library.define(f"gpu_rnn({_OPERANDS}) -> Tensor[]", cudnn.rnn, _forward_like, "CUDA")
_BACKWARD = library.define(
    f"gpu_rnn_backward(Tensor[] grads, {_OPERANDS}) -> Tensor[]",
    cudnn.rnn_backward,
    _backward_like,
    "CUDA",
)
library.set_kernel(_FORWARD, "Lazy", recorder_for(_FORWARD))
library.set_kernel(_BACKWARD, "Lazy", recorder_for(_BACKWARD))


class _Stack(NamedTuple):
    """Layers, less their tensors. Those are the input, the first states and the weights."""

    kind: str
    has_biases: bool
    layers: int
    is_bidirectional: bool
    batch_sizes: list[int]
    """Of a packed sequence."""

    def split(self, tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        end = 2 + (self.kind == "lstm")
        return tensors[0], list(tensors[1:end]), list(tensors[end:])

    def arguments(self, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        return *self.split(tensors), self.kind, self.is_bidirectional, self.batch_sizes

    def fits(self, tensors: Sequence[Tensor]) -> bool:
        x, states, weights = self.split(tensors)
        sizes, directions = self.batch_sizes, 1 + self.is_bidirectional
        if x.dim() != 3 - bool(sizes) or any(each.dim() != 3 for each in states):
            return False
        if sizes and (sum(sizes) != len(x) or sizes != sorted(sizes)[::-1] or sizes[-1] < 1):
            return False
        projected, width = states[0].shape[2], states[-1].shape[2]
        rows, shapes = _GATES[self.kind] * width, list[tuple[int, ...]]()
        for i in range(self.layers * directions):
            shapes += (
                (rows, x.shape[-1] if i < directions else projected * directions),
                (rows, projected),
            )
            shapes += [(rows,)] * 2 * self.has_biases + [(projected, width)] * (projected < width)
        batch = sizes[0] if sizes else x.shape[1]
        return (
            projected <= width
            and [each.shape for each in weights] == shapes
            and all(each.shape[:2] == (self.layers * directions, batch) for each in states)
            and all(y.dtype is x.dtype and y.device == x.device and y.numel() for y in tensors)
        )

    def step_by_step(self, tensors: Sequence[Tensor]) -> Any:
        x, states, weights = self.split(tensors)
        rest = states if self.kind == "lstm" else states[0], weights, self.has_biases, self.layers
        packet, options = getattr(aten, self.kind), (0.0, False, self.is_bidirectional)
        if not self.batch_sizes:
            return composite_kernel(packet.input)(x, *rest, *options, False)
        sizes = torch.tensor(self.batch_sizes, device="cpu")
        return composite_kernel(packet.data)(x, sizes, *rest, *options)


class _ByCudnn(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, stack: _Stack, *tensors: Tensor) -> Any:
        context.stack = stack
        context.save_for_backward(*tensors)
        return tuple(_FORWARD(*stack.arguments(tensors)))

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Any:
        stack, tensors = context.stack, context.saved_tensors
        if not torch.is_grad_enabled():
            return None, *_BACKWARD(grads, *stack.arguments(tensors))
        # cuDNN has no second derivative. The views keep out paths from one operand to another.
        with no_autocast():
            own = [
                x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in tensors
            ]
            return None, *torch.autograd.grad(
                stack.step_by_step(own), own, grads, create_graph=True
            )


def _with_dropout(stack: _Stack, tensors: Sequence[Tensor], p: float) -> Any:
    """A layer at a time. cuDNN's own dropout has a state that a second pass could not restore."""
    x, states, weights = stack.split(tensors)
    directions, count = 1 + stack.is_bidirectional, len(weights) // stack.layers
    layer, last_states = stack._replace(layers=1), []
    for i, first in enumerate(zip(*(each.split(directions) for each in states), strict=True)):
        x = torch.dropout(x, p, True) if i else x
        x, *last = _ByCudnn.apply(layer, x, *first, *weights[i * count : (i + 1) * count])
        last_states.append(last)
    return x, *map(torch.cat, zip(*last_states, strict=True))


def _batch_sizes(given: Tensor) -> list[int]:
    return given.tolist() if given.is_cpu and given.dim() == 1 and given.dtype is torch.long else []


def _on_gpu(op: Op, kind: str, x: Tensor, *arguments: Any) -> Any:
    is_packed = op is getattr(aten, kind).data
    hidden, weights, has_biases, layers, p, train, is_bidirectional = arguments[is_packed:][:7]
    states, is_batch_first = hidden if kind == "lstm" else [hidden], not is_packed and arguments[-1]
    if may_use_own_ops(x) and len(states) == 1 + (kind == "lstm") and x.dim() > 1:
        sizes = _batch_sizes(arguments[0]) if is_packed else []
        stack = _Stack(kind, has_biases, layers, is_bidirectional, sizes)
        tensors = x.transpose(0, 1) if is_batch_first else x, *states, *weights
        if bool(sizes) is is_packed and stack.fits(tensors):
            drops = p and train and layers > 1
            y, *last = (
                _with_dropout(stack, tensors, p) if drops else _ByCudnn.apply(stack, *tensors)
            )
            return y.transpose(0, 1) if is_batch_first else y, *last
    # This also raises the errors of a bad call.
    return composite_kernel(op)(x, *arguments)


def _layers(op: Op, kind: str, x: Tensor, *arguments: Any) -> Any:
    if not hardware.on_gpu and op is aten.lstm.input:
        return lstm_on_cpu(x, *arguments)
    if not (hardware.on_gpu and cudnn.suits_rnn(x, hardware.device)):
        return composite_kernel(op)(x, *arguments)
    if not torch.is_autocast_enabled("lazy"):
        return _on_gpu(op, kind, x, *arguments)
    # Eager gives cuDNN float16, whichever dtype autocast has, and keeps no cast of its weights.
    at = 1 + (op is getattr(aten, kind).data)
    with no_autocast():
        inputs = cast([x, *arguments[:at]], torch.float16)
        weights = [each.half() if is_eligible(each) else each for each in arguments[at]]
        return _on_gpu(op, kind, *inputs, weights, *arguments[at + 1 :])


for _kind in _GATES:
    for _op in (getattr(aten, _kind).input, getattr(aten, _kind).data):
        serves(_op)(functools.partial(_layers, _op, _kind))
