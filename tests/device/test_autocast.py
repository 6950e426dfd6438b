"""`torch.autocast("lazy")` gives the dtypes and values of `torch.autocast("cpu")`."""

import threading

import pytest
import torch
from helpers import LAZY, assert_matches_eager, assert_same, count, fallbacks, ramp
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torch_lazy
from torch_lazy._torch import dispatch
from torch_lazy.device import autocast

low_precision = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@low_precision
def test_training_step_matches_eager(backend, dtype):
    def program(device):
        layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.Flatten(), nn.Linear(16, 3)
        model = nn.Sequential(*layers).to(device)
        with torch.autocast(device.type, dtype):
            logits = model(ramp(4, 2, 4, 4).to(device))
            loss = F.cross_entropy(logits, torch.tensor([0, 2, 1, 1], device=device))
        loss.backward()
        assert (logits.dtype, loss.dtype) == (dtype, torch.float32)
        return logits, loss, [p.grad for p in model.parameters()]

    assert_matches_eager(program)
    assert not fallbacks()


@low_precision
def test_each_policy(backend, dtype):
    def program(device):
        x = ramp(1, 2, 4, 4).to(device)
        low = x.to(dtype)
        with torch.autocast(device.type, dtype):
            return [
                x @ low, x.double() @ x.double(), x.long() @ x.long(), F.mse_loss(low, low * 2),
                torch.cat([low, low]), torch.stack([low, x]), low.softmax(-1), low.prod(),
                F.scaled_dot_product_attention(x, low, x, attn_mask=x), torch.fft.rfft(low),
                torch.einsum("abij,abjk->abik", x, x), torch.mm(x[0, 0], x[0, 1], out=x[0, 0] * 0),
            ]  # fmt: skip

    assert_matches_eager(program)


class FirstCast(TorchDispatchMode):
    """Stops at the first op that reaches a kernel, which for an autocast op is its cast."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        raise LookupError(kwargs["dtype"] if op is torch.ops.aten._to_copy.default else None)


def first_cast(op, dtype):
    x = torch.ones(1, 1, dtype=dtype)
    fillers = {"Tensor": x, "List[Tensor]": [x], "List[int]": [1], "str": "N", "bool": False}
    arguments = {
        each.name: None if "Optional" in str(each.type) else fillers.get(str(each.type), 1)
        for each in op._schema.arguments
        if not each.has_default_value()
    }
    with pytest.raises(Exception) as raised, torch.autocast("cpu"), FirstCast():
        op(**arguments)
    return raised.value.args[0] if raised.type is LookupError else None


@pytest.mark.filterwarnings("ignore")
def test_tables_agree_with_the_cpu():
    for name in dispatch.names_with_kernel("AutocastCPU"):
        if "dimname" in name.lower():  # Torch 2.11 has these; the probe cannot make up a name.
            continue
        op = dispatch.op_named(name)
        base = op.overloadpacket.__name__
        lowers = first_cast(op, torch.float32) is torch.bfloat16
        widens = first_cast(op, torch.bfloat16) is torch.float32
        assert lowers == (base in autocast._LOW_PRECISION), name
        assert (lowers or widens) == (base not in autocast._WIDEST_OPERAND), name


def test_state_nests_and_belongs_to_one_device_and_thread():
    x, on_cpu, seen = torch.ones(2, 2, device=LAZY), torch.ones(2, 2), []
    assert torch.amp.is_autocast_available("lazy")
    with torch.autocast("lazy"):
        assert torch.is_autocast_enabled("lazy") and not torch.is_autocast_enabled("cpu")
        assert (on_cpu @ on_cpu).dtype is torch.float32
        with torch.autocast("lazy", enabled=False):
            assert (x @ x).dtype is torch.float32
        with torch.autocast("lazy", torch.float16):
            assert (x @ x).dtype is torch.get_autocast_dtype("lazy") is torch.float16
        thread = threading.Thread(target=lambda: seen.append((x @ x).dtype))
        thread.start()
        thread.join()
        assert [(x @ x).dtype, *seen] == [torch.bfloat16, torch.float32]
    assert not torch.is_autocast_enabled(device_type="lazy")
    with torch.autocast("cpu"):
        assert (x @ x).dtype is torch.float32


def test_cut_under_autocast_does_not_cast_earlier_ops(backend):
    x = ramp(4, 4).to(LAZY)
    product = x @ x
    with torch.autocast("lazy"), torch.autocast("cpu"):
        torch_lazy.mark_step()
        assert torch.is_autocast_enabled("lazy")
    assert_same(product, ramp(4, 4) @ ramp(4, 4))


def test_weight_is_cast_once_for_each_block():
    weight, x = ramp(2, 2).to(LAZY).requires_grad_(), torch.ones(2, 2, device=LAZY).bfloat16()
    for _ in range(2):
        torch_lazy.metrics.reset()
        with torch.autocast("lazy"):
            y = x @ weight @ weight
        assert count("lazy::_to_copy") == 1
        weight.data.zero_()
    assert not y.any()


def test_cast_without_gradients_is_not_reused_with_them():
    weight = torch.ones(2, 2, device=LAZY, requires_grad=True)
    with torch.autocast("lazy"):
        with torch.no_grad():
            weight @ weight
        assert (weight @ weight).requires_grad


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_recomputes_under_autocast(backend, reentrant):
    def program(device):
        block = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Linear(4, 4)).to(device)
        x = ramp(3, 4).to(device).requires_grad_()
        with torch.autocast(device.type):
            y = checkpoint(block, x, use_reentrant=reentrant)
        torch_lazy.mark_step()
        y.float().square().sum().backward()
        return y, x.grad, [p.grad for p in block.parameters()]

    assert_matches_eager(program)


def test_custom_function_decorators(backend):
    def program(device):
        class Square(torch.autograd.Function):
            @staticmethod
            @torch.amp.custom_fwd(device_type=device.type, cast_inputs=torch.float32)
            def forward(context, x):
                context.save_for_backward(x)
                return x @ x

            @staticmethod
            @torch.amp.custom_bwd(device_type=device.type)
            def backward(context, grad):
                (x,) = context.saved_tensors
                return grad @ x.T + x.T @ grad

        x = ramp(3, 3).clone().to(device).requires_grad_()
        with torch.autocast(device.type):
            y = Square.apply(x @ x)
        return y, torch.autograd.grad(y.sum(), x)

    assert_matches_eager(program)
