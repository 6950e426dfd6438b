"""Recurrent layers, their cells, and packed sequences."""

import pytest
import torch
from helpers import LAZY, assert_matches_eager, count, fallbacks, ramp
from torch import nn
from torch.nn.utils import rnn
from torch.utils._pytree import tree_leaves


def with_gradients(module, outputs):
    sum(each.square().sum() for each in tree_leaves(outputs)).backward()
    return outputs, [p.grad for p in module.parameters()]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True}),
        (nn.LSTM, {"proj_size": 2, "bias": False}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True, "dropout": 0.5}),
        (nn.RNN, {"nonlinearity": "relu", "num_layers": 2, "dropout": 0.5}),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_layer_matches_eager(backend, kind, options, packed):
    def program(device):
        layer = kind(3, 4, batch_first=True, **options).to(device)
        x = ramp(3, 4, 3).to(device).requires_grad_()
        if packed:
            inputs = rnn.pack_padded_sequence(x, [2, 4, 1], batch_first=True, enforce_sorted=False)
            assert inputs.batch_sizes.is_cpu
            y, state = layer(inputs)
            y, _ = rnn.pad_packed_sequence(y, batch_first=True, padding_value=-1.0)
        else:
            y, state = layer(x)
        return with_gradients(layer, (y, state)), x.grad

    assert_matches_eager(program, atol=1e-5, rtol=1e-4)
    assert not fallbacks()


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cell_matches_eager(backend, kind):
    def program(device):
        cell, state = kind(3, 4).to(device), None
        for x in ramp(3, 2, 3).to(device):
            state = cell(x, state)
        return with_gradients(cell, state)

    assert_matches_eager(program)
    assert not fallbacks()


def test_packing_does_not_cut():
    x = torch.ones(4, 3, 2, device=LAZY) * 2
    rnn.pack_padded_sequence(x, [4, 2, 1])
    assert count("ExecuteInterpreted") == 0


def test_lengths_on_the_device_are_refused_as_on_any_accelerator():
    with pytest.raises(RuntimeError, match="1D CPU int64 tensor"):
        rnn.pack_padded_sequence(torch.ones(2, 2, device=LAZY), torch.tensor([2, 1], device=LAZY))
