"""Views that bypass PyTorch's own definitions, and foreach ops, agree with eager."""

import pytest
import torch
from helpers import CPU, LAZY, assert_matches_eager, count, ramp

import torch_lazy
from torch_lazy._torch.dispatch import op_named, schema_of

VIEWS = [
    lambda x: x.view(2, 3, 2, -1),
    lambda x: x.view(x.shape),
    lambda x: x[:, :1].expand(5, -1, 7, -1),
    lambda x: x.permute(2, 0, 1),
    lambda x: x.transpose(0, -1),
    lambda x: x[1, -1, 2],
    lambda x: x[:, 1:, ::3],
    lambda x: x[:, 3:],
    lambda x: x[:, None].squeeze(1).squeeze(0),
    lambda x: x.chunk(3, 2),
    lambda x: x.split([1, 2], 1),
    lambda x: x.unbind(1),
]


@pytest.mark.parametrize("view", VIEWS)
def test_a_remembered_view_fits_any_base_of_that_geometry(view, both_paths):
    def program(device):
        data = ramp(3, 2, 3, 4, dtype=torch.complex64).to(device)
        bases = [data[1], data[0], data.conj()[2], data.real.clone()[1], data.imag[1]]
        with torch.inference_mode():
            bases.append(data[0] + 1)
        seen = []
        for mode in (False, True):
            for base in bases:
                with torch.inference_mode(mode):
                    made = view(base)
                for x in made if isinstance(made, tuple) else [made]:
                    seen.append((x, x.stride(), x.storage_offset(), x.is_conj(), x.is_inference()))
        return seen

    assert_matches_eager(program)


def foreach_arguments(op, device):
    def argument(i, kind):
        if kind == "List[Tensor]":
            return [(ramp(n, 2).abs() + i + 1).to(device) for n in (1, 3)]
        return [0.25, 3] if kind.startswith("List") else 0.75

    arguments = enumerate(schema_of(op).arguments)
    return {each.name: argument(i, str(each.type)) for i, each in arguments}


FOREACH_OPS = [
    f"aten::_foreach_{name}{suffix}.{overload}"
    for name, overloads in {
        **dict.fromkeys(["add", "div", "mul"], ("Scalar", "ScalarList", "List")),
        **dict.fromkeys(["addcdiv", "addcmul"], ("Scalar", "ScalarList")),
        "lerp": ["Scalar"],
        "sqrt": ["default"],
    }.items()
    for overload in overloads
    for suffix in ("", "_")
]


@pytest.mark.parametrize("name", FOREACH_OPS)
def test_foreach_ops(name):
    op = op_named(name)

    def program(device):
        arguments = foreach_arguments(op, device)
        return op(**arguments), arguments

    assert_matches_eager(program)


def test_irregular_foreach_lists_act_as_in_eager():
    on_host, on_device = ramp(2), ramp(2).to(LAZY)
    torch._foreach_mul_([on_host, on_device], 2.0)
    assert (
        on_host.device == CPU and on_host.tolist() == on_device.tolist() == (ramp(2) * 2).tolist()
    )
    with pytest.raises(RuntimeError, match="same number of tensors"):
        torch._foreach_add_([on_device], [on_device, on_device])


@pytest.mark.parametrize("device", [CPU, LAZY])
def test_a_foreach_write_is_seen_by_autograd_and_refused_for_an_inference_tensor(device):
    weight = ramp(3).to(device).requires_grad_()
    loss = weight.square().sum()
    with torch.no_grad():
        torch._foreach_mul_([weight], 2.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        made = ramp(3).to(device) + 1
    with pytest.raises(RuntimeError, match="inference tensor"):
        torch._foreach_add_([made], 1.0)


@pytest.mark.parametrize(
    "lists",
    [
        lambda x, y: (list(x), list(y)),
        lambda x, y: ([x[0], y[0]], [y[1], x[1]]),
        lambda x, y: ([x, x], [y, y]),
        lambda x, y: ([x, y], [y, x]),
        lambda x, y: ([x[1:], y.t().clone()], [y[0], y.t()]),
        lambda x, y: ([x.double(), x.long()], [y, y.int()]),
    ],
)
def test_foreach_ops_on_shared_and_moving_windows_are_applied_in_order(lists, backend):
    def program(device):
        data, seen = ramp(6, 2, 3).mul(5).to(device), []
        for step in range(3):
            first, second = lists(data[step], data[step + 3].clone())
            torch._foreach_add_(first, second, alpha=step + 2)
            torch._foreach_mul_(first, [2, 3])
            seen.append(torch._foreach_div(first, [0.5, step + 1]))
            torch_lazy.mark_step()
        return data, seen

    assert_matches_eager(program)


def test_a_foreach_op_counts_each_tensor_and_is_the_same_graph_from_its_first_call():
    tensors = [ramp(n).to(LAZY) for n in (2, 3, 4)]
    for _ in range(3):
        torch._foreach_mul_(tensors, 0.5)
        torch_lazy.mark_step()
    assert (count("lazy::mul"), count("UncachedCompile")) == (9, 1)
