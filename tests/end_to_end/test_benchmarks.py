"""The benchmark's workloads agree with eager, and its harness reports what happened."""

import sys
from xml.etree import ElementTree

import pytest
import torch
from helpers import ROOT, assert_same, fallbacks

import torch_lazy

BENCHMARKS = ROOT / "benchmarks"
sys.path.append(str(BENCHMARKS))

import speed_chart  # noqa: E402
import speed_report  # noqa: E402
from systems import System  # noqa: E402
from turns import Worker  # noqa: E402
from workloads import ELEMENTWISE, SMALL_NETWORKS, TOWERS  # noqa: E402

WORKLOADS = SMALL_NETWORKS | ELEMENTWISE | TOWERS


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_gives_eagers_results_without_fallbacks(name):
    def results(system):
        torch.manual_seed(0)
        workload = WORKLOADS[name](0)
        step = system.step_function(workload)
        return [step(*workload.next_batch()) for _ in range(2)]

    expected = results(System("cpu"))
    assert not torch.equal(*expected)
    assert_same(results(System("lazy", end_step=torch_lazy.mark_step)), expected)
    assert not fallbacks()


@pytest.mark.parametrize(
    ("then", "limit", "failure"), [("1 / 0", 60, "failed"), ("time.sleep(60)", 0.1, "over 0.1 s")]
)
def test_a_worker_that_dies_or_hangs_keeps_its_figures(then, limit, failure):
    source = f"import time, turns; turns.serve({{'n': n and {then}}} for n in range(3))"
    with Worker([sys.executable, "-c", source], cwd=BENCHMARKS) as worker:
        for seconds in (60, limit, 60):
            worker.take_turn(seconds)
    assert (worker.figures, worker.failure) == ([{"n": 0}], failure)


def test_only_systems_that_ran_and_agree_are_ranked():
    def took(ms, difference=0.0):
        rest = {"first_seconds": 1, "warm_up_seconds": 1, "megabytes": 1, "counters": {}}
        return {"bursts_ms": [[ms], [2 * ms]], "difference": difference, "tolerance": 2e-3, **rest}

    workloads = {
        "mlp": {"eager": took(8), "torch_lazy": took(1), "compile": took(1, difference=0.5)}
        | {"eager:tuned": took(4)},
        "lstm": {"eager": took(1), "torch_lazy": took(2), "compile": {"failure": "over 9 s"}},
    }
    setting = {"device_type": "cpu", "hardware": "<any>", "scale": 1, "caches": "empty"}
    setting["dtype"] = "float32"
    results = {"setting": setting, "workloads": workloads}
    text = speed_report.markdown(results)
    assert "| Geometric mean | 2.00 | none ran | 2.00 (1 of 2) |" in text
    assert "| small | eager | 2.00 (2 of 6) | 0.50 (lstm) |" in text
    assert "| small | the best of PyTorch's | 1.41 (2 of 6) | 0.50 (lstm) |" in text
    labels = {each.text for each in ElementTree.fromstring(speed_chart.svg(results))}
    assert {"8.00", "0.50", "2.00", "differs by 5e-01", "over 9 s"} <= labels
