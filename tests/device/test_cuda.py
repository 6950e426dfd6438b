"""`device_type="cuda"`. The hardware is fixed for a process, so each test starts its own."""

import os
import shutil
import sys
import textwrap
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from helpers import ROOT, SUPPORT, run_python, run_script

needs_gpu = pytest.mark.skipif(not torch.cuda.device_count(), reason="there is no GPU")
simulated = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="there is a real GPU")


def run_cases(*options, file="cuda_cases.py", **environment):
    paths = os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")]))
    environment |= {"TORCH_LAZY_DEVICE_TYPE": "cuda", "PYTHONPATH": paths}
    cases = Path(__file__).parent / file
    return run_python("-m", "pytest", "-q", cases, *options, **environment).stdout


@needs_gpu
@pytest.mark.parametrize(
    "file", ["cuda_cases.py", "triton_cases.py", "../integrations/nccl_cases.py"]
)
def test_on_a_gpu(file):
    run_cases(file=file)


@simulated
def test_on_a_simulated_gpu_of_the_second_rank():
    """`make test-simulated-gpu` runs the slower cases too."""
    slow = "training or inductors or custom or bridge or torchscript or (checking and bad_index)"
    run_cases("-p", "simulated_gpu", "-k", f"not ({slow})", LOCAL_RANK="1")


@simulated
def test_the_cases_need_no_pytest(tmp_path, monkeypatch):
    shutil.copy(SUPPORT / "small_pytest.py", tmp_path / "pytest.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    options = "-p", "simulated_gpu", "-k", "interpreter- and bad_index"
    assert "passed test_a_bad_index" in run_cases(*options, TORCH_LAZY_NATIVE="off")


def test_asking_for_a_gpu_where_there_is_none():
    run_script(
        """
        import pytest, torch, torch_lazy

        reason = "'cuda' is not a valid device_type.*(built without CUDA|finds no GPU)"
        with pytest.raises(ValueError, match=reason):
            torch.ones(1).to("lazy")
        with pytest.raises(ValueError, match=reason):
            torch_lazy.config.device_type = "cuda"
        torch_lazy.config.device_type = "cpu"
        assert torch.ones(1).to("lazy").item() == 1
        """,
        TORCH_LAZY_DEVICE_TYPE="cuda",
        CUDA_VISIBLE_DEVICES="",
    )


@simulated
def test_ranks_share_an_executable_and_each_runs_it_on_its_own_gpu(monkeypatch, tmp_path):
    monkeypatch.chdir(SUPPORT)
    script = """
        import os, simulated_gpu, torch, torch_lazy
        from torch_lazy._torch.inductor.codegen import Code
        from torch_lazy.backends.inductor import backend

        source = "import torch\\ndef call(args): return [torch.ones(2, device='cuda:{}') * 2]"
        backend._generate = lambda graph: Code(source.format(graph.device.ordinal), {}, "True")
        torch_lazy.config.compile, torch_lazy.config.device_type = "blocking", "cuda"
        x, rank = torch.ones(2, device="lazy") * 2, int(os.environ["LOCAL_RANK"])
        torch_lazy.mark_step()
        assert torch_lazy.metrics.counter_value(["BackendCompile", "DiskCacheHit"][rank]) == 1
        torch_lazy.config.backend = "interpreter"
        assert (x + torch.ones(2).to("lazy")).tolist() == [3, 3]
        """
    for rank in "01":
        options = {"TORCH_LAZY_CACHE_DIR": str(tmp_path), "TORCH_LAZY_CHECK": "off"}
        run_script(script, LOCAL_RANK=rank, TORCH_LAZY_BACKEND="inductor", **options)


@simulated
def test_a_compile_in_the_background_knows_the_gpu(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import simulated_gpu")
    (tmp_path / "reporting.py").write_text(
        textwrap.dedent(
            """
            import torch_lazy
            from torch_lazy._torch import flags
            from torch_lazy.memory import hardware

            class Reporting(torch_lazy.Backend):
                def devices(self):
                    return hardware.devices()

                def compile(self, graph):
                    return graph.to_fx()

                def serialize(self, executable):
                    return f"{hardware.device} {flags.current.digest}".encode()

                def deserialize(self, payload, graph):
                    print(payload.decode() == f"cuda:1 {flags.current.digest}")
                    return graph.to_fx()
            """
        )
    )
    done = run_script(
        """
        import simulated_gpu, reporting, torch, torch_lazy

        torch_lazy.register_backend("reporting", reporting.Reporting)
        torch_lazy.config.backend, torch_lazy.config.device_type = "reporting", "cuda"
        for _ in range(3):
            torch.ones(2, device="lazy").sum().item()
        torch_lazy.wait_compiles()
        """,
        LOCAL_RANK="1",
        PYTHONPATH=os.pathsep.join(map(str, (tmp_path, SUPPORT, *sys.path))),
    )
    assert done.stdout.split() == ["True"]


@simulated
def test_the_gpu_that_the_script_chose_comes_before_its_rank(monkeypatch):
    monkeypatch.chdir(SUPPORT)
    run_script(
        """
        import simulated_gpu, torch, torch_lazy

        torch_lazy.config.backend = "torchscript"
        assert torch.lazy.current_device() == 0 and not torch.cuda.is_initialized()
        torch_lazy.config.device_type = "cuda"
        assert torch.lazy.current_device() == 1 and not torch.cuda.is_initialized()
        torch.cuda.set_device(0)
        assert (torch.ones(1).to("lazy:0") + 1).to("cuda:0").item() == 2
        torch.cuda.set_device(1)
        assert (torch.lazy.current_device(), torch.lazy.device_count()) == (0, 1)
        """,
        LOCAL_RANK="1",
    )


@pytest.mark.parametrize(("rank", "ordinal"), [("", 0), ("1", 1)])
def test_xla_offers_jaxs_gpus_as_cuda(rank, ordinal, monkeypatch):
    jax = pytest.importorskip("jax")
    from torch_lazy.backends.xla import XlaBackend

    gpus, cpus = [Mock(platform="gpu"), Mock(platform="gpu")], [Mock(platform="cpu")]
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: cpus if backend else gpus)
    monkeypatch.setenv("LOCAL_RANK", rank)
    backend = XlaBackend()
    assert backend.devices() == [("cuda", 0), ("cuda", 1), ("cpu", 0)]
    assert backend.default_device() == ("cuda", ordinal)


@simulated
def test_the_report_goes_on_after_a_job_that_does_not_pass(tmp_path):
    jobs = "--jobs", "device, training", "one-rank NCCL"
    options = "--simulated", "--minutes", "0.001", "--workloads", "--output", tmp_path / "report.md"
    done = run_python(
        ROOT / "benchmarks/gpu_report.py", *jobs, *options, check=False, preloaded=None
    )
    assert done.returncode == 1, done.stderr
    assert (tmp_path / "report.md").read_text().count("| out of time |") == 2
