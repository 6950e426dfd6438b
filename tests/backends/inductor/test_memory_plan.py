"""Temporaries in the arena."""

import ast
import random

import pytest
import torch
from helpers import LAZY, assert_matches_eager, assert_same, ramp, use
from torch.utils.checkpoint import checkpoint

import torch_lazy
from torch_lazy._torch.tensors import unchecked_view
from torch_lazy.backends.inductor.cpu import memory_plan
from torch_lazy.backends.inductor.cpu.executable import SUPPLIED
from torch_lazy.memory import allocator

NEW = "empty_strided_cpu((4, 4), (4, 1), torch.float32)"


def planned(*lines, **names):
    module = ast.parse("\n    ".join(["def call(args):", *lines]))
    memory_plan.plan_memory(module.body[0])
    namespace = {**SUPPLIED, "torch": torch, "reinterpret_tensor": unchecked_view, **names}
    exec(ast.unparse(module), namespace)
    return namespace["call"], ast.unparse(module)


@pytest.mark.parametrize("limit", [memory_plan.MAX_BYTES, 1024])
@pytest.mark.parametrize("seed", range(10))
def test_a_temporary_keeps_its_values_while_any_of_its_names_is_used(seed, limit, monkeypatch):
    monkeypatch.setattr(memory_plan, "MAX_BYTES", limit)
    r, lines, live, wrong = random.Random(seed), [], {}, []
    for i in range(100):
        name, choice = f"buf{i}", r.random()
        if choice < 0.4 or not live:
            dtype, step = r.choice(["bool", "int16", "float32", "float64"]), r.randint(1, 3)
            lines += [
                f"{name} = empty_strided_cpu(({r.randint(1, 70)},), ({step},), torch.{dtype})"
            ]
            lines += [f"cpp_fused_fill({name}, {i})"]
            live[name] = i
        elif choice < 0.6:
            base = r.choice(list(live))
            lines += [f"{name} = " + r.choice([base, f"reinterpret_tensor({base}, (1,), (1,), 0)"])]
            live[name] = live[base]
        else:
            last = r.choice(list(live))
            lines += [f"cpp_fused_check({last}, {live.pop(last)})", f"del {last}"]
    call, source = planned(
        *lines,
        cpp_fused_fill=torch.Tensor.fill_,
        cpp_fused_check=lambda x, value: wrong.append((x != torch.full_like(x, value)).any()),
    )
    call([])
    assert "scratch" in source and wrong and not any(wrong)


@pytest.mark.parametrize(
    "ending",
    [
        "return (a,)",
        "return (reinterpret_tensor(a, (4,), (1,), 4),)",
        "b = reinterpret_tensor(a, (4,), (1,), 4); c = b; return (c,)",
        "b = torch.ops.aten.view.dtype(a, torch.int32)",
        "b = torch.ops.aten._unsafe_view.default(a, [16])",
        "b = torch.ops.aten.as_strided_copy.default(a, [2], [1], 0)",
        "b = torch.ops.mine.keep.default(a)",
        "b = [a]",
    ],
)
def test_what_may_outlive_its_last_mention_gets_memory_of_its_own(ending):
    assert "scratch" not in planned(f"a = {NEW}", ending)[1]
    assert "scratch" in planned(f"a = {NEW}", "b = torch.ops.aten.sort.default(a)")[1]


def test_temporaries_that_are_never_alive_together_share_a_place():
    lines = [f"a = {NEW}", f"b = {NEW}", "cpp_fused(a, b)", f"c = {NEW}", "cpp_fused(b, c)"]
    assert "arena(128)" in planned(*lines)[1]


def test_the_arena_is_kept_for_later_runs_but_never_lent_twice():
    allocator.release()
    first = allocator.arena(8 << 20)
    second = allocator.arena(8 << 20)
    address = second.data_ptr()
    assert address != first.data_ptr()
    del second
    allocator.release(4 << 20)
    assert allocator.arena(64).data_ptr() == address
    torch.lazy.empty_cache()
    assert not allocator._arena


def test_results_outlast_the_next_run_in_the_arena():
    use("inductor")

    def step(x):
        return (x.sin() @ x).cos() @ x

    results = []
    for i in range(3):
        results.append(step((ramp(8, 8) + i).to(LAZY)))
        torch_lazy.mark_step()
    assert allocator._arena
    assert_same(results, [step(ramp(8, 8) + i) for i in range(3)], atol=1e-4, rtol=1e-4)


def test_a_checkpointed_step_holds_two_wide_activations_at_a_time():
    """Eager holds three: the activation's operand, and the gradients before and after it."""
    use("inductor")
    rows, narrow, wide = 4096, 32, 512

    def block():
        layers = torch.nn.Linear(narrow, wide), torch.nn.GELU(), torch.nn.Linear(wide, narrow)
        return torch.nn.Sequential(torch.nn.LayerNorm(narrow), *layers)

    def step(device):
        torch.manual_seed(0)
        model, x = torch.nn.Sequential(block(), block()).to(device), torch.randn(rows, narrow)
        x = x.to(device)
        for each in model:
            x = x + checkpoint(each, x, use_reentrant=False)
        x.square().mean().backward()
        del x
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        model.zero_grad()
        torch_lazy.mark_step()
        return list(model.parameters())

    torch.lazy.empty_cache()
    assert_matches_eager(step, atol=1e-4, rtol=1e-4)
    (arena,) = allocator._arena
    assert 2 < arena.nbytes / (4 * rows * wide) < 2.5
