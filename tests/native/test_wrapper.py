"""Inductor's `call`, run from its steps, does what its Python does."""

import ast
import marshal

import pytest
import torch
import torch.nn.functional as F
from helpers import LAZY, assert_same, count, counting_our_calls, ramp, use

from torch_lazy import config, mark_step
from torch_lazy._torch.inductor.runtime import _guards
from torch_lazy.backends.inductor.cpu.executable import Built, InductorExecutable
from torch_lazy.backends.inductor.cpu.steps import steps_of
from torch_lazy.memory import allocator

pytestmark = pytest.mark.usefixtures("native_setting")

NAMES = {
    "torch": torch,
    "reinterpret_tensor": _guards._reinterpret_tensor,
    "assert_size_stride": _guards.assert_size_stride,
    "assert_alignment": _guards.assert_alignment,
    "constant": ramp(3),
}


def executable_of(body, symbols=0):
    source = "\n    ".join(["def call(args):", *map(str.strip, body.strip().splitlines())])
    steps = steps_of(ast.parse(source).body[0], symbols, {})
    bytecode = marshal.dumps(compile(source, "<test>", "exec"))
    return InductorExecutable(Built(bytecode, steps, None, {}, NAMES, "True", {}, None, {}))


def on_both_paths(executable, *inputs):
    results = []
    for setting in ("off", "on"):
        config.native = setting
        results.append([(x, x is not None and x.stride()) for x in executable(*inputs)])
    assert_same(*results)


def test_views_ops_and_what_only_python_can_do():
    executable = executable_of(
        """
        arg0, arg1, arg2 = args
        args.clear()
        s0 = arg2
        ps0 = 3 * s0 // 2
        assert_size_stride(arg0, (s0, 3), (3, 1), 'input')
        scratch = arena(4096)
        scratch_float32 = scratch.view(torch.float32)
        buf0 = reinterpret_tensor(scratch_float32, (s0, 3), (3, 1), 16)
        extern_kernels.addmm(constant, arg0, reinterpret_tensor(arg1, (3, 3), (1, 3), 1), out=buf0)
        buf1 = empty_strided_cpu((s0, 3), (1, s0), torch.float32)
        extern_kernels.addmm(constant, buf0, reinterpret_tensor(arg1, (3, 3), (3, 1), 0), alpha=2, out=buf1)
        buf2 = torch.ops.aten.sort.stable(reinterpret_tensor(buf0, (ps0,), (2,), 0), stable=True)
        del buf0
        buf3 = buf2[1]
        assert_alignment(buf3, 16, 'sort')
        buf4 = torch.ops.aten.topk.default(buf1, s0 // 2, 0)
        buf5 = buf4[0]
        buf6 = torch.ops.aten.cat.default([buf5, arg0])
        buf7 = torch.ops.aten.add.Tensor(buf6, 2)
        buf8 = buf7
        del buf7
        return (buf1, buf3, reinterpret_tensor(buf8, (2,), (3,), 1), constant, None)
        """.replace("(constant,", "(reinterpret_tensor(constant, (3,), (1,), 0),"),  # noqa: E501
        symbols=1,
    )
    kinds = [each[0] for each in executable.built.steps.steps]
    assert (kinds.count("op"), kinds.count("lambda")) == (3, 8)
    for rows in (2, 6, 6, 4):
        on_both_paths(executable, ramp(rows, 3), ramp(12)[1:], rows)


def test_a_statement_that_has_no_step_leaves_the_call_to_python():
    executable = executable_of("arg0, = args\nif len(arg0): buf0 = arg0 + 1\nreturn (buf0,)")
    assert executable.built.steps is None
    on_both_paths(executable, ramp(2))


@pytest.mark.parametrize(
    ("check", "good", "bad"),
    [
        ("assert_size_stride(arg0, (2, 2), (2, 1))", ramp(2, 2), ramp(2, 2).t()),
        ("assert_size_stride(arg0, (1, 2), (7, 1))", ramp(1, 2), ramp(2, 2)),
        ("assert_size_stride(arg0, (2,), (1,))", ramp(2), ramp(2, 1)),
        ("assert_alignment(arg0, 16)", ramp(8)[4:], ramp(8)[1:]),
    ],
)
def test_a_wrong_layout_is_refused(check, good, bad, both_paths):
    executable = executable_of(f"arg0, = args\n{check}\nreturn (arg0,)")
    assert executable(good)[0] is good
    with pytest.raises((AssertionError, RuntimeError), match=r"(?i)expect|wrong number"):
        executable(bad)


def test_a_large_buffer_comes_from_the_allocator_and_goes_back_at_its_del():
    made = "empty_strided_cpu((1 << 20,), (1,), torch.float32)"
    executable = executable_of(f"buf0 = {made}\ndel buf0\nbuf1 = {made}\nreturn (buf1,)")
    allocator.release()
    before = len(allocator._buffers)
    (result,) = executable()
    assert len(allocator._buffers) == before + 1
    assert result.data_ptr() == allocator._buffers[-1].data_ptr()


def block(x, weight, bias):
    y = F.linear(x, weight, bias).relu() @ weight + F.linear(x, weight)[:, :1]
    heads = y.view(1, -1, 4, 32).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads).sum(-1)


def test_our_kernels_run_without_python_and_give_the_same_bits_on_both_paths():
    use("inductor")
    data = ramp(40, 128), ramp(128, 128) / 20, ramp(128)
    on_device, results = [each.to(LAZY) for each in data], []
    for setting in ("off", "on") * 2:  # The last two have packed weights.
        config.native = setting
        result = block(*on_device)
        with counting_our_calls() as calls:
            mark_step()
        results.append(result.cpu())
    assert_same(result, block(*data), rtol=1e-3, atol=1e-3)
    assert all(torch.equal(each, results[0]) for each in results)
    assert count("BackendCompile") == 1 and calls["execute"] == 1
    assert not calls["_described"] + calls["empty"]
