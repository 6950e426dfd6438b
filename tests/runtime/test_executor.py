"""Each method of `GraphExecutor` that a vendor can override, and shape functions."""

import pytest
import torch
from helpers import (
    LAZY,
    CheckingBackend,
    assert_matches_eager,
    assert_same,
    count,
    fallbacks,
    ramp,
    run_python,
    use,
)

import torch_lazy
from torch_lazy import (
    GraphExecutor,
    TensorInfo,
    mark_step,
    register_executor,
    register_shape_function,
)


@pytest.fixture(autouse=True)
def default_executor_afterwards():
    use("checking")
    yield
    register_executor(GraphExecutor())


def test_tensors_are_registered_and_unregistered():
    live, registered = set(), []

    class Accountant(GraphExecutor):
        def register_tensor(self, info):
            registered.append(info.shape)
            live.add(info)

        def unregister_tensor(self, info):
            live.remove(info)

    x = ramp(3).to(LAZY)
    (x + 1).sum()
    mark_step()  # This leaves shells behind, which must not be reused unseen.
    register_executor(Accountant())
    for _ in range(2):
        total = (x + 1).sum()
        view = total[None]
        mark_step()
    upload = ramp(2).to(LAZY)
    assert registered == [(3,), (), (3,), (), (2,)]
    assert live == {TensorInfo.of(view), TensorInfo.of(upload)}


def test_a_tensor_left_out_of_steps_is_still_right_when_read():
    class OnlyScalars(GraphExecutor):
        def should_sync_tensor(self, info):
            return info.shape == ()

    register_executor(OnlyScalars())

    def program(device):
        weight = ramp(4).to(device)
        logits = (weight * 2).exp_()
        loss = logits.sum()
        weight.add_(1)
        mark_step()
        if device is LAZY:
            assert [value.shape for value in CheckingBackend.graphs[0].outputs] == [(4,), ()]
        weight.add_(1)
        mark_step()
        return loss, logits, weight

    assert_matches_eager(program)


def test_postponing_neither_grows_the_tape_nor_repeats_an_error():
    class Never(GraphExecutor):
        def should_sync_tensor(self, info):
            return False

    register_executor(Never())
    x = torch.zeros(2).to(LAZY)
    for _ in range(20):
        x = x + 1
        mark_step()
    assert count("UncachedCompile") == 2
    _bad = x[torch.tensor([9])]
    with pytest.raises(IndexError, match=r"test_executor\.py"):
        mark_step(wait=True)
    mark_step(wait=True)
    assert x.tolist() == [20, 20]


def test_mark_step_and_syncing_can_be_overridden():
    events = []

    class EveryOtherStep(GraphExecutor):
        def mark_step(self, device=None, wait=False):
            events.append((device, wait))
            super().mark_step(device, wait)

        def sync_live_tensors(self, device):
            if len(events) % 2 == 0:
                super().sync_live_tensors(device)

    previous = register_executor(EveryOtherStep())
    x = ramp(2).to(LAZY)
    for _ in range(4):
        x += 1
        torch.lazy.mark_step("lazy", wait=True)
    assert events == [(torch.device("lazy:0"), True)] * 4
    assert (count("MarkStep"), count("ExecuteCompiled")) == (4, 2)
    assert type(previous) is GraphExecutor
    assert_same(x, ramp(2) + 4)


def test_the_seed_can_be_derived(monkeypatch):
    class PerRank(GraphExecutor):
        def set_seed(self, seed):
            super().set_seed(seed + 100)

    seeds = []
    monkeypatch.setattr(CheckingBackend, "set_seed", lambda self, seed: seeds.append(seed))
    register_executor(PerRank())
    torch.manual_seed(7)
    (ramp(2).to(LAZY) + 1).cpu()
    assert seeds == [107]


def test_the_key_compile_and_execute_can_be_overridden():
    events = []

    class Tuned(GraphExecutor):
        level = "O1"

        def graph_key(self, device):
            return self.level

        def compile(self, graph, backend):
            events.append(self.level)
            return super().compile(graph, backend)

        def execute(self, executable, inputs):
            events.append(len(inputs))
            return super().execute(executable, inputs)

    register_executor(executor := Tuned())
    for executor.level in ("O1", "O1", "O2", "O1"):
        assert_same(ramp(2).to(LAZY).neg(), -ramp(2))
    assert events == ["O1", 1, 1, "O2", 1, 1]


def test_an_executor_must_be_an_instance():
    with pytest.raises(TypeError, match="expected an instance"):
        register_executor(GraphExecutor)


def test_a_shape_function_lets_a_custom_op_be_recorded(every_backend):
    calls = []

    # Named like an ATen op, whose rules must not be applied to it.
    @torch.library.custom_op(f"shapes_{every_backend}::add", mutates_args=(), device_types="cpu")
    def padded(x: torch.Tensor, extra: int) -> torch.Tensor:
        calls.append(extra)
        return torch.from_numpy(x.numpy().repeat(extra))

    def program(device):
        return padded(ramp(3).to(device) * 2, 2) + 1

    assert_matches_eager(program)
    assert fallbacks() == ["aten::add"]

    register_shape_function(padded, lambda x, extra: torch.empty(len(x) * extra, device="meta"))
    use(every_backend)
    calls.clear()
    assert_matches_eager(program)
    assert (fallbacks(), calls, count("UncachedCompile") + count("CachedCompile")) == (
        [],
        [2, 2],
        1,
    )


def test_a_wrong_shape_function_is_reported():
    @torch.library.custom_op("shapes::wrong", mutates_args=())
    def wrong(x: torch.Tensor) -> torch.Tensor:
        return x.repeat(2)

    use("interpreter")
    register_shape_function("shapes::wrong", torch.empty_like)
    with pytest.raises(RuntimeError, match=r"gave torch.float32\[6\].*promised torch.float32\[3\]"):
        wrong(ramp(3).to(LAZY)).cpu()


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (torch.ops.aten.add.Tensor, "has a meta kernel already"),
        (torch.ops.aten.histogram.bin_ct_out, "cannot be recorded"),
        ("nowhere::nothing", "does not name one overload"),
    ],
)
def test_unsuitable_ops_take_no_shape_function(op, message):
    with pytest.raises(ValueError, match=message):
        torch_lazy.register_shape_function(op, torch.empty_like)


def test_the_op_listing():
    ops = ["add_.Tensor", "nonzero", "view", "linear", "uniform_", "addr", "linalg_ldl_solve"]
    lines = run_python("-m", "torch_lazy", "ops", *ops).stdout.splitlines()
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in lines}
    assert rows["op"] == "recorded shapes inductor interpreter torchscript xla"
    assert rows["add_.Tensor"] == "yes meta kernel compiled interpreted compiled compiled"
    assert rows["addr"].endswith("decomposed")
    assert rows["linalg_ldl_solve"].endswith("fallback")
    assert rows["nonzero"].startswith("fallback running it")
    assert [rows[name].split(" -")[0] for name in ("view", "linear", "uniform_")] == [
        "view",
        "as other ops",
        "draw",
    ]
