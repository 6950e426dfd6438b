"""A seeded slice of PyTorch's own suites, and tests of the kit that runs them."""

import concurrent.futures
import json
import multiprocessing
import re

import pytest
import torch
from kit_process import run_kit

from torch_lazy.testing.case import CPU, Case, place
from torch_lazy.testing.check import check
from torch_lazy.testing.compare import difference
from torch_lazy.testing.results import Result

FAULTY = ("--backend", "kit_process:Faulty", "--samples", 1)


@pytest.fixture(scope="module")
def kit():
    """Runs the kit in another process, since PyTorch's databases change global settings."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        yield lambda *arguments: pool.submit(run_kit, *arguments).result()


def saved(path):
    results = map(json.loads, path.read_text().splitlines()[1:])
    return {each["name"]: each for each in results}


@pytest.mark.parametrize(
    "options",
    [
        "--backend interpreter --suites ops --slice 40 --cases 12",
        pytest.param(
            "--backend interpreter --suites ops --slice 80 --cases 12", marks=pytest.mark.slow
        ),
        "--backend interpreter --suites modules optimizers --slice 6 --cases 4",
        "--backend helpers:CheckingBackend --suites ops --slice 30 --cases 8 --seed 1",
        "--backend interpreter --meta-shapes --suites ops --slice 30 --cases 8 --seed 2",
        "--backend inductor --only index_select linalg.cholesky_ex --samples 1 --cases 6",
        "--backend inductor --once --suites ops --slice 12 --cases 2",
    ],
)
def test_slice_matches_eager(kit, options):
    status, output = kit(*options.split())
    assert status == 0, output


def test_every_form_dtype_and_error_sample_is_run(kit, tmp_path):
    file = tmp_path / "results.jsonl"
    kit("--backend", "interpreter", "--only", "neg", "--samples", 1, "--results", file)
    # Five forms in five dtypes, gradients in four of them, and one error sample.
    assert saved(file)["neg"]["cases"] == 5 * 5 + 4 + 1


def test_planted_faults_are_caught_and_crashes_survived(kit, tmp_path):
    file = tmp_path / "results.jsonl"
    names = "abs", "cos", "asin", "exp", "floor", "sin", "tanh"
    options = "--dtypes", "float32", "float64", "--results", file, "--jobs", 2
    status, output = kit(*FAULTY, *options, "--only", *names)
    failures = {name: " ".join(result["failures"]) for name, result in saved(file).items()}
    assert status == 1
    assert re.search(r"float32 plain #\d+: result: .* not close", failures["exp"])
    assert re.fullmatch(r"(float\d+ gradient #\d+: result.grad\[0\]: [^#]*)+", failures["tanh"])
    assert re.match(r"float64 .*no float64 here", failures["asin"])
    assert failures["floor"] == "crashed: Killed"
    assert failures["abs"] == failures["cos"] == failures["sin"] == ""
    assert saved(file)["abs"]["fallbacks"] == ["aten::abs"]
    assert saved(file)["abs"]["float32_fallbacks"] == []
    assert re.search(r"ops +\d+ +3/7 +42.9% +2/7 +28.6% +3/6", output)


def test_a_graph_that_was_interpreted_does_not_count(kit):
    status, output = kit(*FAULTY, "--only", "trunc", "--cases", 1)
    assert status == 1 and "interpreted instead" in output


def test_a_hang_is_survived(kit):
    status, output = kit(*FAULTY, "--only", "ceil", "cos", "--cases", 1, "--timeout", 3)
    assert status == 1
    assert "hung: no result in 3 s" in output
    assert "cos: ok" in output


def test_a_run_resumes(kit, tmp_path):
    file = tmp_path / "results.jsonl"
    options = (*FAULTY, "--cases", 1, "--results", file)
    kit(*options, "--only", "cos", "exp")
    file.write_text(file.read_text() + '{"suite": "ops", "na')

    status, output = kit(*options, "--only", "cos", "exp", "sin")
    assert re.findall(r"\] (\w+):", output) == ["sin"]
    assert status == 1 and "FAILED exp" in output and "2/3" in output

    _, output = kit(*options, "--only", "cos", "exp", "sin", "--retry")
    assert re.findall(r"\] (\w+):", output) == ["exp"]

    before = file.read_text()
    status, output = kit(*options, "--only", "cos", "--seed", 1)
    assert status == 2 and "not from a run with these settings" in output
    assert file.read_text() == before


def test_shared_graphs_blame_the_subject_at_fault(kit, tmp_path):
    file = tmp_path / "results.jsonl"
    options = "--once", "--dtypes", "float64", "--results", file, "--only"
    status, _ = kit(*FAULTY, *options, "asin", "cos", "exp", "sin", "tanh")
    assert status == 1
    kit(*FAULTY, *options, "floor", "neg")
    failures = {name: " ".join(result["failures"]) for name, result in saved(file).items()}
    assert "no float64 here" in failures["asin"]
    assert re.search(r"result.output: .* not close", failures["exp"])
    assert "result.grad[0]" in failures["tanh"]
    assert failures["floor"] == "crashed: Killed"
    assert failures["cos"] == failures["sin"] == failures["neg"] == ""


def test_every_sample_runs_once_and_a_subject_resumes_part_way(kit, tmp_path):
    file, tenth = tmp_path / "results.jsonl", tmp_path / "tenth.jsonl"
    options = "--backend", "interpreter", "--once", "--only", "diff", "--results"
    kit(*options, file)
    lines = file.read_text().splitlines(keepends=True)
    assert [json.loads(line)["cases"] for line in lines[1:]] == [24, 48, 64]
    file.write_text("".join(lines[:2]))
    assert kit(*options, file)[0] == 0
    assert file.read_text() == "".join(lines)
    kit(*options, tenth, "--share", 0.1)
    assert saved(tenth)["diff"]["cases"] == 7


def test_an_exception_excuses_a_failure_until_it_is_stale(kit, tmp_path):
    listed = tmp_path / "exceptions.toml"
    listed.write_text(
        '["kit_process:Faulty"]\nexp = "imprecise"\nasin = "no float64"\ncos = "mended since"\n'
        '[another]\ntanh = "not this backend"\n'
    )
    options = (*FAULTY, "--dtypes", "float32", "--exceptions", listed, "--only")
    # `asin` matches in float32, but that does not make its exception stale.
    status, output = kit(*options, "exp", "asin")
    assert status == 0 and "known  exp: imprecise" in output and "0/2" in output
    status, output = kit(*options, "cos")
    assert status == 1 and "STALE  cos" in output
    status, output = kit(*options, "tanh")
    assert status == 1 and "FAILED tanh" in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--backend inducter", "'inductor'"),
        ("--backend no_such_module:Backend", "No module named 'no_such_module'"),
        ("--backend interpreter --only sine", "is named 'sine'"),
        ("--samples 0", "not a positive integer"),
        ("--share 10", "not a number above 0 and at most 1"),
        ("--backend interpreter --exceptions no_such_file.toml", "no_such_file.toml"),
    ],
)
def test_bad_options_are_refused(kit, options, message):
    status, output = kit(*options.split())
    assert status == 2 and message in output


def test_an_exception_needs_a_reason(kit, tmp_path):
    listed = tmp_path / "exceptions.toml"
    listed.write_text('[all]\ncos = ""\n')
    status, output = kit("--backend", "interpreter", "--exceptions", listed)
    assert status == 2 and "the reason" in output


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda x: x.t().contiguous().double(), "dtype"),
        (lambda x: x.t().contiguous()[None], "shape"),
        (lambda x: x.t().clone(), "strides"),
        (lambda x: x.t().contiguous().cpu(), "is on cpu"),
        (lambda x: x.t().contiguous() + 1e-3, "not close"),
        (lambda x: x.t().contiguous() * torch.nan, "not close"),
        (lambda x: (x.t().contiguous(), x.zero_())[0], "input"),
    ],
)
def test_each_kind_of_difference_is_seen(wrong, message):
    def program(x, device):
        return x.t().contiguous() if device == CPU else wrong(x)

    case = Case("", torch.float32, torch.randn(3, 3), program)
    assert message in difference(case, case.run(torch.device("lazy")), case.run(CPU))


def test_a_copy_where_eager_gives_a_view_is_seen():
    case = Case("", torch.float32, torch.randn(3), lambda x, d: x[:] if d == CPU else x.clone())
    assert "share memory" in difference(case, case.run(torch.device("lazy")), case.run(CPU))


@pytest.mark.parametrize("lazy", [lambda x: x, lambda x: x.view(7)])
def test_a_missing_or_different_error_is_seen(lazy):
    case = Case("", None, torch.randn(3), lambda x, d: x[5] if d == CPU else lazy(x), error="")
    result = Result("ops", "index")
    check(result, [case])
    assert "eager raises IndexError" in result.failures[0]


def test_inputs_keep_their_layouts_and_aliasing_on_the_device():
    base = torch.arange(12.0)
    first, second = place([base[1:7:2], base.view(3, 4).t()], torch.device("lazy"))
    assert (first.stride(), first.storage_offset(), second.stride()) == ((2,), 1, (1, 4))
    first.zero_()
    assert second[1, 0] == 0 and base[1] == 1
