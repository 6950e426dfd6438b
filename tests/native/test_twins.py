"""The native path makes the same tapes and answers as Python's, and without running Python."""

import gc
import os
import random
import signal
import sys
import threading
import warnings

import pytest
import torch
from helpers import CPU, LAZY, assert_matches_eager, assert_same, count, counting_our_calls, ramp
from programs import PROGRAMS
from random_programs import program_for
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import torch_lazy
from torch_lazy import config
from torch_lazy.runtime import cuts
from torch_lazy.trace import source_lines
from torch_lazy.trace.device_state import states

pytestmark = pytest.mark.usefixtures("native_setting")


def tapes_and_answers(function, setting):
    """Of its second call, since the native path leaves each op's first to Python."""

    def observe(entry, run):
        sites = {position: line for position, (line, _) in run.tape.sites.items()}
        tapes.append((run.tape.code(), repr(run.numbers), sorted(run.live), sites, entry.lines))

    config.native = setting
    cuts.observers.append(observe)
    gc.disable()  # What is alive would depend on when it ran.
    try:
        for _ in range(2):
            tapes = []
            cuts.cache.clear()
            torch_lazy.metrics.reset()
            torch.manual_seed(0)
            answers = function(LAZY)
            torch_lazy.mark_step()
    finally:
        gc.enable()
        cuts.observers.remove(observe)
    return tapes, {name: count(name) for name in torch_lazy.metrics.counter_names()}, answers


def assert_twins(function):
    python, native = (tapes_and_answers(function, setting) for setting in ("off", "on"))
    for ours, theirs in zip(native[0], python[0], strict=True):
        for part, other in zip(ours, theirs, strict=True):
            assert part == other
    assert native[1] == python[1]
    assert_same(native[2], python[2], rtol=0, atol=0)
    return len(native[0])


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_random_programs(first):
    assert sum(assert_twins(program_for(seed).run) for seed in range(first, first + 50)) > 40


@pytest.mark.parametrize("name", [*PROGRAMS][::3])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_whole_programs(name):
    assert assert_twins(PROGRAMS[name])


def odd_calls(device):
    x, whole = ramp(2, 3).to(device), ramp(2, 3).long().to(device)
    small, turned = whole.to(torch.int8), ramp(3, dtype=torch.complex64).to(device)
    numbers = 2, 2.0, True, -0.0, float("nan"), 2j, -(2**63)
    results = [y * number for number in numbers for y in (x, whole)]
    results += [x + 2**63, x + torch.tensor(2.0), x.add(x, alpha=2), x.add(x, alpha=2.5)]
    results += [turned * turned.conj(), turned.conj().imag + 1, turned[None].conj() @ turned]
    results += [x.sum(0), x.sum(1), x.sum(1, True), x.div(2, rounding_mode="floor"), x.div(2)]
    results += [x.clamp(min=0), x.clamp(max=0), x.clamp(min=x[0]), x[:, whole[0] % 3], x[whole % 2]]
    results += [*torch.unbind_copy(x), torch.cat([x, x[:1]]), torch.cat([x[:0], x], 0)]
    results += [torch.add(x, 1, out=x.new_empty(size)) for size in ((0,), (2, 3), (0,))]
    results += [x.clone().add_(x), (y := x + 1).mul_(y), y[0].add_(y[1]), x.to(torch.float64)]
    results += [torch.empty_strided((2, 3), (6, 2), device=device).copy_(x)]
    for value in (1, 300, 1, float("-inf")):
        for y in (x, small):
            try:
                results.append(y.masked_fill(x > 0, value))
            except RuntimeError as error:
                results.append(str(error))
    for dtype in (torch.float64, torch.float32):
        torch.set_default_dtype(dtype)
        results.append(whole / 2)
    return results


def test_odd_calls():
    assert assert_twins(odd_calls)
    assert_matches_eager(odd_calls)


def mixed_precision(device):
    layer, x = nn.Linear(4, 4).to(device), ramp(3, 4).to(device)
    with torch.autocast(device.type, torch.bfloat16):
        y = layer(layer(x))
        results = [y, torch.cat([y, y]), torch.stack([y, x]), nn.functional.mse_loss(y, x)]
    results[-1].backward()
    return results, layer.weight.grad


def test_autocast():
    assert assert_twins(mixed_precision)
    assert_matches_eager(mixed_precision)


@pytest.mark.parametrize("mode", ["training", "autocast", "inference"])
def test_a_deeper_step_runs_no_more_of_our_python_to_record(mode):
    def calls_for(depth):
        layers = (x for _ in range(depth) for x in (nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(1)))
        model, x = nn.Sequential(*layers).to(LAZY), ramp(6, 4).to(LAZY)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(4):
            with counting_our_calls() as calls, torch.inference_mode(mode == "inference"):
                with torch.autocast("lazy", enabled=mode == "autocast"):
                    y = torch.cat(model(x).t().detach().chunk(2)).sum() + model(x).sum()
                if mode != "inference":
                    y.backward()
                    optimizer.step()
                    optimizer.zero_grad()
            torch_lazy.mark_step()
        return calls

    assert calls_for(2) == calls_for(5)
    config.native = "off"
    assert calls_for(2).total() < calls_for(5).total()


def test_a_new_length_calls_python_only_for_the_ops_that_have_it():
    x = ramp(3).to(LAZY)
    for length in (5, 6, 7):
        with counting_our_calls() as calls:
            y = torch.arange(length, device=LAZY).sum() + x
            for _ in range(30):
                y = y * x
        assert_same(y, (ramp(3) + sum(range(length))) * ramp(3) ** 30, rtol=1e-5, atol=0)
    assert calls["user_line"] == 2 and calls["record"] == 4


def test_the_interpreter_runs_no_python_for_an_op():
    x = ramp(3, 3).to(LAZY)
    for _ in range(2):
        y = x
        for _ in range(50):
            y = torch.cat([y.t()[1:] * 0.5, x[:1]]).max(0, True)[0].expand(3, 3).add(x, alpha=2)
        with counting_our_calls() as calls:
            torch_lazy.mark_step()
    assert calls["interpret"] and max(calls.values()) < 50


def test_a_kernels_warning_reaches_python(both_paths):
    x = ramp(1).to(LAZY)
    for _ in range(2):
        with warnings.catch_warnings(action="ignore"):
            y = x.var()
        with pytest.warns(UserWarning, match="degrees of freedom"):
            y.cpu()


@torch.library.custom_op("twins::interrupting", mutates_args=())
def interrupting(x: torch.Tensor) -> torch.Tensor:
    if x.numel() and x[0] == 42:  # Not for shape inference.
        signal.raise_signal(signal.SIGINT)
    return x + 1


def test_an_interrupt_stops_the_interpreter_between_two_ops(both_paths):
    torch_lazy.register_shape_function(interrupting, torch.empty_like)
    y = interrupting(torch.full((2,), 42.0, device=LAZY)) * 2
    with pytest.raises(KeyboardInterrupt):
        torch_lazy.mark_step()
    assert states[0].unfinished.done == 2
    assert y.tolist() == [86, 86]


def test_the_path_may_change_between_any_two_ops():
    def program(device):
        rng, tensors = random.Random(0), [ramp(4).to(device) + i for i in range(5)]
        for _ in range(600):
            config.native = rng.choice(["on", "on", "off"])
            i, j = rng.sample(range(5), 2)
            tensors[i] = tensors[i].mul_(0.5) + tensors[j].sin()
            if rng.random() < 0.02:
                torch_lazy.mark_step()
        return tensors

    assert_matches_eager(program)


def test_a_result_has_a_buffer_for_whoever_holds_only_its_storage():
    x = ramp(3).to(LAZY)
    for _ in range(3):
        storage, weak = (x + 1).untyped_storage(), StorageWeakRef((x + 1).untyped_storage())
        other = (x + 1).untyped_storage()
        assert abs(storage.data_ptr() - other.data_ptr()) >= 12 == storage.nbytes()
        torch_lazy.mark_step()
        assert weak.expired() or count("MarkStep") == 1  # The first result was Python's.
        assert_same(x.new_empty(0).set_(storage), ramp(3) + 1)


def chain(device, turns, seed=0):
    x = y = (ramp(4) + seed).to(device)
    for i in range(turns):
        y = (y * x).tanh_() + i % 3
        if i % 97 == 0:
            y.tolist()
    return y.cpu()


def test_threads_record_and_cut_while_the_path_changes():
    results, interval = {}, sys.getswitchinterval()
    threads = [
        threading.Thread(target=lambda i=i: results.update({i: chain(LAZY, 1500, i)}))
        for i in range(3)
    ]
    sys.setswitchinterval(1e-5)
    try:
        for each in threads:
            each.start()
        while any(each.is_alive() for each in threads):
            config.native = "off"
            config.native = "on"
            threads[0].join(0.005)
    finally:
        sys.setswitchinterval(interval)
    assert_same([results[i] for i in range(3)], [chain(CPU, 1500, i) for i in range(3)])


def test_a_handler_may_record_and_cut_wherever_a_signal_lands(monkeypatch):
    monkeypatch.setattr(source_lines, "MAX_BRANCHES", 0)  # So that each op calls back into Python.
    total, handled, is_busy = torch.zeros(2, device=LAZY), [], []

    def handler(*_):
        if not is_busy:
            is_busy.append(True)
            total.add_(1)
            handled.append(len(handled) % 2 and torch_lazy.mark_step())
            is_busy.clear()

    previous = signal.signal(signal.SIGPROF, handler)
    signal.setitimer(signal.ITIMER_PROF, 1e-3, 1e-3)
    try:
        turns = 0
        while len(handled) < 40:
            turns += 300
            result = chain(LAZY, turns)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
    assert_same((result, total.tolist()), (chain(CPU, turns), [len(handled)] * 2))


def test_a_forked_child_finishes_what_its_parent_recorded():
    chain(LAZY, 3)
    y = ramp(4).to(LAZY) * ramp(4).to(LAZY)
    if not (child := os.fork()):
        os._exit(not torch.equal((y * y).cpu(), ramp(4).square().square()))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("seed", range(4))
def test_masks_drawn_in_bulk_are_eagers_and_leave_the_generator_where_it_does(seed):
    def program(device):
        draw, results = random.Random(seed), []
        for p in (0.1, 0.5, 0.9, 1e-3, 1 / 3, 0.0, 1.0):
            x = torch.ones(draw.choice([26, 39, 41]), draw.choice([48, 31, 624]), device=device)
            x = x.t() if draw.random() < 0.5 else x
            results += torch.native_dropout(x, p, True)[1], torch.rand(draw.randrange(4))
        return results, torch.get_rng_state()

    assert_matches_eager(program)


def test_views_that_are_several_out_arguments_outlive_their_call(both_paths):
    def program(device):
        results = []
        for bins in range(2, 40):
            counts, edges = (torch.zeros(2 * n + 1, device=device) for n in (bins, bins + 1))
            torch.histogram(ramp(50).to(device), bins, out=(counts[1::2], edges[1::2]))
            results += counts, edges
        return results

    assert_matches_eager(program)
