"""A large graph is compiled region by region, and gives eager's answers at every stage of that."""

import itertools
import random
import signal
import warnings
from types import SimpleNamespace

import pytest
import torch
from helpers import CPU, LAZY, CheckingBackend, assert_same, count, ramp, use
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_lazy
from torch_lazy import config, explain, wait_compiles
from torch_lazy.lowering.regions import regrouping, repeats
from torch_lazy.runtime import cuts, regions
from torch_lazy.runtime.compile import policy, queue, selection
from torch_lazy.runtime.execute import interpreter, speed_check

aten = torch.ops.aten
KINDS = ["plain", "alternating", "tied", "checkpointed", "autocast", "clipped", "bridge"]


class Regional(CheckingBackend):
    """It is stored on disk, and compiled on a thread, since its factory is a lambda."""

    accepts_regions = True

    def compile(self, graph):
        return self.altered(graph, super().compile(graph))

    def altered(self, graph, executable):
        return executable

    def serialize(self, executable):
        return b""

    def deserialize(self, payload, graph):
        return self.compile(graph)


def install(backend=Regional):
    torch_lazy.register_backend("regional", lambda: backend())
    use("regional", compile="background")


@pytest.fixture(autouse=True)
def small_models_have_regions(monkeypatch):
    for name, ops in {"MIN_OPS": 2, "MAX_OPS": 40, "MIN_SAVED": 8}.items():
        monkeypatch.setattr(repeats, name, ops)
    monkeypatch.setattr(policy, "MANY_OPS", 0)
    install()


class Block(nn.Module):
    def __init__(self, activation=torch.tanh):
        super().__init__()
        self.norm, self.linear, self.activation = nn.LayerNorm(6), nn.Linear(6, 6), activation

    def forward(self, x):
        return x + self.activation(self.linear(self.norm(x))) * 0.5


class Model(nn.Module):
    def __init__(self, depth, kind="plain"):
        super().__init__()
        self.kind = kind
        activations = itertools.cycle([torch.tanh, torch.sin][: 1 + (kind == "alternating")])
        self.embedding, self.head = nn.Embedding(10, 6), nn.Linear(6, 10)
        self.blocks = nn.ModuleList(Block(next(activations)) for _ in range(depth))
        if kind == "tied":
            self.head.weight = self.embedding.weight
            self.blocks = nn.ModuleList([self.blocks[0]] * depth)

    def forward(self, tokens, labels):
        x = self.embedding(tokens)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.kind == "autocast"):
            for block in self.blocks:
                is_checkpointed = self.kind == "checkpointed"
                x = checkpoint(block, x, use_reentrant=False) if is_checkpointed else block(x)
        if self.kind == "regression":
            return (self.head(x).mean(1) - labels).square().mean()
        return nn.functional.cross_entropy(self.head(x), labels)


class Training:
    """The same steps in eager and on the lazy device, with their losses compared."""

    def __init__(self, depth=6, kind="plain"):
        rtol, atol = (2e-2, 2e-2) if kind == "autocast" else (1e-4, 1e-5)
        self.sides, self.tolerances = {}, {"rtol": rtol, "atol": atol}
        for device in (CPU, LAZY):
            torch.manual_seed(0)
            model = Model(depth, kind).to(device)
            optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)
            call = torch.compile(model, backend="lazy") if kind == "bridge" else model
            self.sides[device] = model, optimizer, call if device == LAZY else model

    def step(self, device, tokens, labels):
        model, optimizer, call = self.sides[device]
        loss = call(tokens.to(device), labels.to(device))
        loss.backward()
        if model.kind == "clipped":
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    def steps(self, times, batch=4):
        for _ in range(times):
            data = torch.randint(10, (2, batch))
            wanted = self.step(CPU, *data.clone())
            assert_same(self.step(LAZY, *map(torch.clone, data)), wanted, **self.tolerances)
        return self

    def compiled(self):
        self.steps(3)
        wait_compiles()
        return self

    def assert_same_weights(self):
        lazy, eager = ([*self.sides[device][0].parameters()] for device in (LAZY, CPU))
        assert_same(lazy, eager, **self.tolerances)


def runs():
    return [count(f"Execute{how}") for how in ("Compiled", "Mixed", "Interpreted")]


def latest_graph():
    return max(cuts.cache.entries(), key=lambda each: each.last_used)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "backend", ["regional", *(pytest.param(x, marks=pytest.mark.slow) for x in ("inductor", "xla"))]
)
def test_a_models_layers_are_compiled_once(backend, kind):
    config.check = "first"
    use(backend, compile="background")
    training = Training(12, kind).compiled()
    torch_lazy.metrics.reset()
    training.steps(2).assert_same_weights()
    assert runs() == [2, 0, 0]
    assert latest_graph().schedule.distinct_ops < 0.6 * len(latest_graph().lines)


def test_another_depth_needs_no_compile_here_or_in_a_later_process():
    Training(6).compiled()
    for depth, forget in ((9, False), (14, True)):
        if forget:
            cuts.cache.clear()
        training = Training(depth).steps(1)
        torch_lazy.metrics.reset()
        training.steps(2).assert_same_weights()
        wait_compiles()
        assert (runs(), count("BackendCompile")) == ([2, 0, 0], 0)


def test_another_loss_finds_the_layers_compiled():
    Training().compiled()
    cuts.cache.clear()
    torch_lazy.metrics.reset()
    Training(kind="regression").steps(3).assert_same_weights()
    layers = [x for x, calls in latest_graph().schedule.regions.items() if len(calls) > 2]
    assert len(layers) >= 3 and all(each.executables() for each in layers)
    assert (runs(), count("BackendCompile")) == ([0, 3, 0], 0)


def unrolled(device, length):
    rows, weight = ramp(40, 5).to(device), ramp(5, 5).to(device) / 4
    states, state = torch.zeros(40, 5, device=device), torch.zeros(5, device=device)
    for t in range(length):
        state = (weight @ state + rows[t]).tanh() * (0.9 + t / 1000)
        states[t] = state
    return states.cpu()


def test_a_loops_turns_share_a_region_whatever_their_number():
    for _ in range(2):
        unrolled(LAZY, 30)
    wait_compiles()
    torch_lazy.metrics.reset()
    for length in (30, 37):
        assert_same(unrolled(LAZY, length), unrolled(CPU, length))
    assert runs() == [2, 0, 0]


def test_regions_take_symbolic_sizes():
    install(type("Sized", (Regional,), {"accepts_sizes": True}))
    training = Training()
    for batch in (3, 3, 4, 7):
        training.steps(1, batch)
    wait_compiles()
    torch_lazy.metrics.reset()
    training.steps(1, 9).steps(1, 13).assert_same_weights()
    assert runs() == [2, 0, 0]


@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_compiled_and_interpreted_regions_gives_eagers_answers(seed):
    training = Training(kind="clipped").compiled()
    every = list(latest_graph().schedule.regions)
    for region in random.Random(seed).sample(every, len(every) // 2):
        region.compile_state.give_up()
    torch_lazy.metrics.reset()
    training.steps(2).assert_same_weights()
    assert runs() == [0, 2, 0]


def test_a_backend_that_does_not_ask_for_regions_gets_the_whole_graph():
    use("checking", compile="background")
    Training().compiled()
    assert count("BackendCompile") == 1


@pytest.mark.parametrize("bad", [0, 1], ids=["token", "label"])
def test_a_failed_step_leaves_the_weights_as_they_were(bad):
    training = Training().compiled().steps(1)
    data = [torch.randint(10, (4,)) for _ in range(2)]
    data[bad][2] = 10
    with pytest.raises(IndexError, match="test_regions"):
        training.step(LAZY, *data)
    training.assert_same_weights()


def with_tanh(change):
    class Altered(Regional):
        def altered(self, graph, executable):
            if all(node.op is not aten.tanh.default for node in graph.nodes):
                return executable
            return lambda *inputs: change(executable, inputs)

    return Altered


def test_a_miscompiled_region_is_caught_before_the_program_sees_it():
    config.check = "first"
    install(with_tanh(lambda run, inputs: [each + 1 for each in run(*inputs)]))
    training = Training().compiled()
    with pytest.warns(torch_lazy.MismatchWarning, match="aten::tanh"):
        training.steps(1)
        wait_compiles()
    torch_lazy.metrics.reset()
    training.steps(2).assert_same_weights()
    assert runs() == [2, 0, 0]


def test_a_region_is_checked_in_one_call_and_the_verdict_is_kept():
    config.check = "first"
    training = Training().compiled().steps(2)
    assert count("ExecuteChecked") == len(latest_graph().schedule.regions)
    cuts.cache.clear()
    torch_lazy.metrics.reset()
    training.steps(1)
    assert (runs(), count("ExecuteChecked")) == ([1, 0, 0], 0)


@pytest.mark.parametrize("error", [ValueError("broken"), MemoryError()], ids=["fault", "memory"])
def test_the_interpreter_takes_over_from_a_region_that_raises(error):
    calls = itertools.count()

    def third_raises(run, inputs):
        if next(calls) == 2:
            raise error
        return run(*inputs)

    install(with_tanh(third_raises))
    training = Training().compiled()
    with warnings.catch_warnings(record=True, action="always") as caught:
        training.steps(2).assert_same_weights()
    assert len(caught) == isinstance(error, ValueError)
    assert runs()[:2] == ([0, 2] if caught else [1, 1])


def test_a_step_that_is_interrupted_between_regions_is_finished_by_the_next_cut():
    calls = itertools.count()

    def first_interrupts(run, inputs):
        if next(calls) == 0:
            signal.raise_signal(signal.SIGINT)
        return run(*inputs)

    install(with_tanh(first_interrupts))
    training = Training().compiled()
    [*latest_graph().schedule.regions][2].compile_state.give_up()
    data = [torch.randint(10, (4,)) for _ in range(2)]
    training.step(CPU, *data)
    with pytest.raises(KeyboardInterrupt):
        training.step(LAZY, *data)
    assert torch_lazy.trace.device_state.states[0].unfinished
    training.assert_same_weights()


def in_rounds(device):
    tensors = [(ramp(3) + i).to(device) for i in range(40)]
    for turn in range(10):
        for each in tensors:
            each.mul_(0.5).add_(turn)
    return tensors


def test_a_run_that_stops_among_regrouped_ops_is_resumed_in_their_order(monkeypatch):
    calls, evict = itertools.count(), regions.evict

    def fifth_fails(*args, **kwargs):
        if next(calls) == 4:
            raise MemoryError
        evict(*args, **kwargs)

    monkeypatch.setattr(regions, "evict", fifth_fails)
    tensors = in_rounds(LAZY)
    with pytest.raises(MemoryError):
        torch_lazy.mark_step()
    assert_same(tensors, in_rounds(CPU))


@pytest.mark.usefixtures("python_interpreter")
def test_when_memory_is_short_no_weight_is_written_before_the_update_has_allocated(monkeypatch):
    training = Training(12)
    for _, optimizer, _ in training.sides.values():
        optimizer.param_groups[0]["weight_decay"] = 0
    training.steps(2)
    calls, call = itertools.count(), interpreter.call

    def a_late_root_fails(signature, operands):
        if signature.operator.name == "sqrt" and next(calls) == 25:
            raise MemoryError
        return call(signature, operands)

    monkeypatch.setattr(interpreter, "call", a_late_root_fails)
    monkeypatch.setattr(regions, "has_room_for", lambda nbytes: False)
    with pytest.raises(MemoryError):
        training.step(LAZY, *map(torch.clone, torch.randint(10, (2, 4))))
    training.assert_same_weights()


def test_a_graph_that_runs_once_is_not_compiled_for_its_repeats(monkeypatch):
    install(type("Sized", (Regional,), {"accepts_sizes": True}))
    monkeypatch.setattr(policy, "SECONDS_PER_GRAPH", -10)
    tensors = [ramp(width).to(LAZY) for width in (3, 4, 5, 7)]
    for each in tensors:
        for _ in range(20):
            each.copy_(each.cumsum(0).sin())
    torch_lazy.mark_step()
    queue.wait()
    assert latest_graph().schedule and count("BackendCompile") == 0


def test_a_long_run_earns_its_regions_and_then_the_whole_graph(monkeypatch):
    monkeypatch.setattr(policy, "SECONDS_PER_GRAPH", 0)
    monkeypatch.setattr(policy, "SECONDS_PER_OP", 1e-9)
    monkeypatch.setattr(policy, "MAX_WHOLE_OPS", 0)
    training = Training().steps(3)
    queue.wait()
    training.steps(1)
    compiles = count("BackendCompile")
    assert runs()[0] == 1 and compiles == len(latest_graph().schedule.regions)
    monkeypatch.setattr(policy, "MAX_WHOLE_OPS", 8000)
    training.steps(1)
    queue.wait()
    training.steps(2).assert_same_weights()
    assert count("BackendCompile") == compiles + 1 and latest_graph().executables()


def test_only_a_region_that_is_slower_than_the_interpreter_is_dropped(monkeypatch):
    """By this clock every call takes a second, and one of the slow executable ten more."""
    clock = itertools.count()
    monkeypatch.setattr(regions, "time", SimpleNamespace(perf_counter=clock.__next__))
    monkeypatch.setattr(speed_check, "SLACK_SECONDS", 0)
    install(with_tanh(lambda run, inputs: ([*itertools.islice(clock, 10)], run(*inputs))[1]))
    Training().compiled().steps(10).assert_same_weights()
    dropped = [x for x in latest_graph().schedule.regions if is_slow(x)]
    assert [aten.tanh.default in ops_of(x) for x in dropped] == [True]


def is_slow(region):
    return region.executables()[0].speed_check.is_too_slow


def ops_of(region):
    return [each.signature.operator.op for each in region.program.instructions]


def test_short_runs_add_up_to_a_compile(monkeypatch):
    """By this clock each run of the graph costs 0.3 s, and a compile is due after 1 s."""
    clock = itertools.count(step=0.3 / 2)
    monkeypatch.setattr(cuts, "time", SimpleNamespace(perf_counter=clock.__next__))
    monkeypatch.setattr(policy, "SECONDS_PER_GRAPH", 1)
    compiles = []
    for _ in range(4):
        cuts.cache.clear()
        for _ in range(3):
            ramp(3).to(LAZY).cos().cpu()
        queue.wait()
        compiles.append(count("BackendCompile"))
    assert compiles[0] == 0 and compiles[-1] == 1


def test_a_steps_small_graph_earns_its_compile_from_the_large_one(monkeypatch):
    """By this clock only the executable takes time: 1 s for each run."""
    now = [0.0]
    monkeypatch.setattr(cuts, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    install(with_tanh(lambda run, inputs: (now.append(now.pop() + 1), run(*inputs))[1]))
    x = ramp(3).to(LAZY)
    x.tanh().cpu(), x.tanh().cpu(), wait_compiles()
    monkeypatch.setattr(policy, "SECONDS_PER_GRAPH", 0.1)
    compiles = []
    for _ in range(12):
        x.tanh().cpu(), x.sin().cpu(), queue.wait()
        compiles.append(count("BackendCompile"))
    assert compiles == [1] * 10 + [2] * 2


def test_a_whole_graph_that_fails_to_compile_stays_in_its_regions(monkeypatch):
    training = Training().compiled().steps(1)
    monkeypatch.setattr(Regional, "compile", lambda *_: 1 / 0)
    monkeypatch.setattr(policy, "SECONDS_PER_GRAPH", -100)
    training.steps(1)
    queue.wait()
    torch_lazy.metrics.reset()
    with pytest.warns(UserWarning, match="stays in its regions"):
        training.steps(2)
    assert runs() == [2, 0, 0]


def test_deterministic_steps_are_compiled_from_the_same_step_whatever_the_disk_holds(monkeypatch):
    monkeypatch.setattr(policy, "SECONDS_PER_GRAPH", 0)
    monkeypatch.setattr(policy, "SECONDS_PER_OP", 1e-5)
    torch.use_deterministic_algorithms(True)
    try:
        outcomes = []
        for _ in range(2):
            cuts.cache.clear()
            torch_lazy.metrics.reset()
            Training().steps(16).assert_same_weights()
            outcomes.append((runs(), count("BackendCompile")))
    finally:
        torch.use_deterministic_algorithms(False)
    (cold, compiles), (warm, more_compiles) = outcomes
    assert cold == warm and 0 < cold[0] < 13 and compiles > more_compiles == 0


def test_explain_shows_each_regions_calls_and_state():
    training = Training().steps(3)
    assert "6 calls: not compiled" in str(explain())
    wait_compiles()
    training.steps(1)
    assert "6 calls: compiled in" in str(explain())
    assert "6 calls: compiled in" in explain().html()


def random_updates(device, rng):
    """Pointwise ops in place and not, on tensors that now and then meet."""
    tensors = [(ramp(4) + i).to(device) for i in range(12)]
    for _ in range(200):
        i = rng.randrange(12)
        other = tensors[rng.randrange(12) if rng.random() < 0.04 else i]
        match rng.randrange(4):
            case 0:
                tensors[i].mul_(0.75)
            case 1:
                tensors[i] = tensors[i].sin() + other
            case 2:
                tensors[i][1:3].sub_(other[:2].cos())
            case 3:
                tensors[i].copy_(other * 0.5 + rng.random())
    return [each.cpu() for each in tensors]


def test_regrouping_keeps_every_dependency(monkeypatch):
    monkeypatch.setattr(regrouping, "MIN_OPS", 4)
    moved = 0
    for seed in range(12):
        assert_same(*(random_updates(device, random.Random(seed)) for device in (LAZY, CPU)))
        moved += latest_graph().schedule.outline.unmoved < len(latest_graph().lines)
    assert moved > 8


def test_xla_keeps_data_between_regions_and_shares_it_with_the_interpreter(monkeypatch):
    monkeypatch.setattr(selection, "serializes", lambda backend: False)  # No worker to start.
    use("xla", compile="background")
    training = Training().compiled()
    torch_lazy.metrics.reset()
    training.steps(2)
    assert (runs(), count("BackendDownload")) == ([2, 0, 0], 2)
    [*latest_graph().schedule.regions][1].compile_state.give_up()
    training.steps(2)
    with pytest.raises(IndexError):
        training.step(LAZY, torch.tensor([1, 2, 3, 10]), torch.tensor([1, 2, 3, 4]))
    training.assert_same_weights()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["clipped", "autocast"])
def test_inductors_regions_pass_their_checks_and_take_any_batch_size(kind):
    config.check = "first"
    use("inductor", compile="background")
    training = Training(6, kind)
    for batch in (3, 3, 4, 7):
        training.steps(1, batch)
    wait_compiles()
    torch_lazy.metrics.reset()
    for batch in (9, 11, 13):
        training.steps(1, batch)
    training.assert_same_weights()
    assert runs() == [3, 0, 0]
