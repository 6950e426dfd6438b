"""Recurrent layers, their cells, and packed sequences."""

import pytest
import torch
from helpers import LAZY, assert_matches_eager, assert_same, count, fallbacks, ramp, use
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


@pytest.mark.parametrize(
    "options", [{}, {"bias": False, "num_layers": 2, "bidirectional": True, "dropout": 0.5}]
)
def test_an_lstm_is_one_op_a_layer_with_eagers_bits_and_second_gradients(options):
    def program(device):
        layer, x = nn.LSTM(3, 4, **options).to(device), ramp(5, 2, 3).to(device).requires_grad_()
        with torch.no_grad():
            inferred = layer(x)
        (slope,) = torch.autograd.grad(layer(x)[0].sin().sum(), x, create_graph=True)
        return inferred, with_gradients(layer, layer(x)), torch.autograd.grad(slope.norm(), x)

    assert_matches_eager(program, atol=0, rtol=0)
    assert count("lazy::lstm_layer") == 3 * (4 if options else 1) and not fallbacks()


def test_an_lstm_goes_step_by_step_for_forward_mode_and_raises_eagers_errors():
    layer, x = nn.LSTM(3, 4).double(), ramp(5, 2, 3).double()
    wanted = torch.func.jvp(layer, (x,), (x,))
    layer, x = layer.to(LAZY, torch.float32), x.to(LAZY, torch.float32)
    assert_same(torch.func.jvp(layer, (x,), (x,)), wanted, check_dtype=False)
    with pytest.raises(RuntimeError, match="Expected hidden"):
        layer(x, (x, x))


def test_one_compile_serves_an_lstm_of_any_length():
    use("inductor", compile="background")

    def program(device):
        layer = nn.LSTM(3, 4).to(device)
        for length in (2, 90, 50, 12, 31, 7):
            loss = layer(ramp(length, 2, 3).to(device))[0].sin().sum()
            grads = torch.autograd.grad(loss, [*layer.parameters()])
            yield [each.cpu() for each in (loss, *grads)]
            torch.lazy.wait_compiles()

    assert_matches_eager(lambda device: [*program(device)])
    assert (count("BackendCompile"), count("ExecuteCompiled")) == (1, 3)


def test_an_lstm_too_large_for_placeholders_matches_eager():
    def program(device):
        layer = nn.LSTM(128, 128).to(device)
        return with_gradients(layer, layer(torch.randn(24, 16, 128).to(device)))

    assert_matches_eager(program)
