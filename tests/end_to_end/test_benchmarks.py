"""The benchmark's workloads agree with eager, and its harness reports what happened."""

import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch
from helpers import ROOT, SUPPORT, assert_same, fallbacks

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


CASES = """
import os, warnings, pytest

ended = []

@pytest.fixture(autouse=True, scope="module")
def once():
    ended.append("start")

@pytest.fixture(params=["odd", "even"])
def number(request, tmp_path):
    yield 1 + (request.param == "even")
    assert request.param == "odd" or not (tmp_path / "left").exists()

@pytest.mark.parametrize(("factor", "product"), [(2, 4), (3, 6)])
def test_product(number, factor, product):
    assert number * factor == product and ended == ["start"]

def test_tear_down(number, tmp_path):
    (tmp_path / "left").touch()

@pytest.mark.parametrize("text", ["this", "that", ""])
def test_error(text):
    with pytest.raises(ValueError, match="this"):
        text and int(text)

@pytest.mark.parametrize("text", ["this", "that"])
def test_warning(text):
    with pytest.warns(UserWarning, match="this"):
        warnings.warn(text)

def test_filtered():
    warnings.warn("fatal", BytesWarning)

@pytest.mark.parametrize("turn", [0, 1])
def test_patch(turn, monkeypatch):
    assert "PATCHED" not in os.environ and os.devnull
    monkeypatch.setenv("PATCHED", "1")
    monkeypatch.setattr("os.devnull", None)

@pytest.mark.skipif(True, reason="it would fail")
def test_skipped():
    pytest.fail("it ran")
"""


@pytest.mark.parametrize("selection", ["", "even- or patch", "not (error or odd)"])
def test_the_stand_in_for_pytest_gives_its_outcomes(selection, tmp_path):
    (tmp_path / "conftest.py").write_text(
        "def pytest_configure(config):\n"
        "    config.addinivalue_line('filterwarnings', 'error::builtins.BytesWarning')\n"
    )
    (tmp_path / "cases").mkdir()
    (tmp_path / "cases/some.py").write_text(CASES)
    shutil.copy(SUPPORT / "small_pytest.py", tmp_path / "cases/pytest.py")

    def outcomes(folder):
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            tmp_path / "cases/some.py",
            "-k",
            selection,
        ]
        environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        summary = done.stdout.splitlines()[-1]
        counts = {word: int(count) for count, word in re.findall(r"(\d+) (\w+)", summary)}
        bad = counts.get("failed", 0) + counts.get("error", 0)
        return done.returncode, bad, counts.get("skipped")

    assert outcomes(tmp_path / "cases") == outcomes(tmp_path)
