"""The pure IR: its text, its checker, what lowering produces, and donation."""

import dataclasses
import math

import pytest
import torch
from helpers import LAZY, CheckingBackend, assert_matches_eager, assert_same, count, ramp, use

from torch_lazy import Node, Value, mark_step
from torch_lazy.trace.ops import shape_inference
from torch_lazy.trace.storage.buffer import buffer_of

aten = torch.ops.aten


def graph_of(step, *inputs):
    use("checking")
    tensors = [each.to(LAZY) for each in inputs]
    kept = step(*tensors)
    mark_step()
    del kept
    return CheckingBackend.graphs[-1]


def test_text_form():
    graph = graph_of(lambda x, y: x.add_(y.t()[1] * 0.5), ramp(2), ramp(2, 3))
    assert str(graph) == (
        "graph(%0: float32[2, 3], %1: float32[2], %5: float32[1]):\n"
        "  %3: float32[2, 1] = aten.slice.Tensor(%0, 1, 1, 2, 1)\n"
        "  %4: float32[2] = aten.reshape.default(%3, [2])\n"
        "  %6: float32[] = aten.select.int(%5, 0, 0)\n"
        "  %7: float32[2] = aten.mul.Tensor(%4, %6)\n"
        "  %8: float32[2] = aten.add.Tensor(%1, %7)\n"
        "  return %8 over %1"
    )


def test_to_fx_is_a_function_of_the_inputs():
    graph = graph_of(lambda x, y: tuple((x @ y).max(1)), ramp(2, 3), ramp(3, 4))
    x, y = torch.randn(2, 3), torch.randn(3, 4)
    assert_same(graph.to_fx()(x, y), tuple((x @ y).max(1)))


def test_a_graph_is_immutable():
    graph = graph_of(lambda x: x.sum(0, dtype=torch.float64), ramp(2, 3))
    with pytest.raises(dataclasses.FrozenInstanceError):
        graph.nodes[0].op = aten.neg.default
    with pytest.raises(TypeError):
        graph.nodes[0].kwargs["dtype"] = None


def test_windows_become_slices_and_dead_ops_vanish():
    def step(x):
        x.exp()
        x[1:, ::2] = x.t()[:3, :2].t() * 2

    ops = {node.op for node in graph_of(step, ramp(3, 5)).nodes}
    assert aten.slice_scatter.default in ops
    assert ops <= {
        aten.copy.default,
        aten.mul.Tensor,
        aten.reshape.default,
        aten.slice.Tensor,
        aten.slice_scatter.default,
    }


X, Y, Z = (Value(i, torch.float32, (2,)) for i in range(3))
WIDE = Value(1, torch.float64, (2,))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes": (Node(aten.neg.default, (Z,), {}, Y),)}, "used before it is defined"),
        ({"nodes": (Node(aten.neg.default, (X,), {}, X),)}, "defined twice"),
        ({"nodes": (Node(aten.neg_.default, (X,), {}, Y),)}, "writes to an argument"),
        ({"nodes": (Node(aten.mm.default, (X, X), {}, Y),)}, "rejects these arguments"),
        ({"nodes": (Node(aten.neg.default, (X,), {}, WIDE),), "outputs": (WIDE,)}, "gives float32"),
        ({"outputs": (Z,)}, "not defined"),
        ({"outputs": (X,), "donations": {0: 0}}, "aliases an input"),
        ({"input_strides": ()}, "one set of strides each"),
    ],
)
def test_the_checker_names_the_fault(changes, message):
    sound = dataclasses.replace(
        graph_of(torch.neg, ramp(2)),
        inputs=(X,),
        nodes=(Node(aten.neg.default, (X,), {}, Y),),
        outputs=(Y,),
    )
    sound.check()
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(sound, **changes).check()


def address(tensor):
    return buffer_of(tensor).data.data_ptr()


def test_parameters_and_their_state_update_in_place(every_backend):
    weight = ramp(4, 4).to(LAZY).requires_grad_()
    optimizer = torch.optim.AdamW([weight])
    labels = torch.arange(4).to(LAZY)
    addresses = set()
    for _ in range(4):
        torch.nn.functional.cross_entropy(weight, labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        mark_step()
        addresses.add((address(weight), address(optimizer.state[weight]["exp_avg"])))
    assert len(addresses) == 1


@pytest.mark.parametrize("name", ["checking", "inductor"])
def test_a_dead_input_is_donated_and_a_live_one_spared(name):
    use(name)
    x = ramp(4).to(LAZY)
    before = address(x)
    x = x.sin()
    mark_step()
    assert address(x) == before
    y = x.sin()
    mark_step()
    assert_same([x, y], [ramp(4).sin(), ramp(4).sin().sin()])
    assert count("BackendCompile") == 1


@pytest.mark.parametrize("name", ["checking", "xla", "inductor"])
def test_norms_of_16_bit_inputs_keep_float32_statistics(name):
    use(name)

    def program(device):
        norms = [torch.nn.BatchNorm1d(4), torch.nn.BatchNorm1d(4).eval()]
        norms += [torch.nn.GroupNorm(2, 4), torch.nn.LayerNorm(5)]
        results = []
        for norm in norms:
            x = ramp(3, 4, 5, dtype=torch.bfloat16).to(device).requires_grad_()
            y = norm.to(device)(x)
            results += [
                y,
                torch.autograd.grad(y, [x, norm.weight], y.detach().cos(), retain_graph=True),
            ]
        return results

    assert_matches_eager(program, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_large_norms_in_mixed_precision(backend, dtype):
    def program(device):
        norms = [
            torch.nn.BatchNorm1d(4, affine=False).eval(),
            torch.nn.BatchNorm1d(4, track_running_stats=False),
            torch.nn.InstanceNorm1d(4, affine=True),
            torch.nn.GroupNorm(2, 4),
            torch.nn.LayerNorm(64),
        ]
        x = (
            ramp(shape_inference.REAL_KERNEL_LIMIT // 128, 4, 64, dtype=dtype)
            .to(device)
            .requires_grad_()
        )
        results = [norm.to(device)(x) for norm in norms]
        return results, [torch.autograd.grad(y, x, y.detach().cos()) for y in results]

    assert_matches_eager(program, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("name", ["checking", "xla", "inductor"])
def test_a_determinants_gradient_does_not_depend_on_strides(name):
    use(name)

    def program(device):
        base = (ramp(3, 6) + torch.eye(3, 6) * 4).to(device)
        matrices = base[:, :3], base[:, :3].contiguous(), base[:, :3].contiguous().t()
        matrices = [x.detach().requires_grad_() for x in matrices]
        return torch.autograd.grad(sum(x.det() + x.slogdet()[1] for x in matrices), matrices)

    assert_matches_eager(program, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["checking", "inductor", "torchscript", "xla"])
def test_complex_constants_keep_their_infinities_and_signed_zeros(name):
    use(name)
    parts = [(1, math.inf), (-math.inf, math.nan), (-1, -0.0), (0, -1), (-0.0, 1)]

    def program(device):
        z = torch.zeros(2, dtype=torch.complex64).to(device)
        filled = [torch.view_as_real(torch.full_like(z, complex(*each))) for each in parts]
        return filled, [x[:, :1].signbit() for x in filled], filled[2].signbit()

    assert_matches_eager(program)
    assert count("ExecuteCompiled") == 1
