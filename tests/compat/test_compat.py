"""`torch._lazy` on torch_lazy. Importing the layer is for good, so it gets a process of its own."""

from pathlib import Path

from helpers import run_python, run_script


def test_the_api_with_torch_lazy_imported_first():
    run_python("-m", "pytest", "-q", Path(__file__).with_name("compat_cases.py"))


def test_the_environment_variables_with_the_layer_imported_first(tmp_path):
    run_script(
        """
        import os, pytest, torch
        import torch_lazy.compat
        import torch._lazy.config, torch._lazy.metrics, torch._lazy.ts_backend

        os.environ["LTC_TS_CUDA"] = "1"
        with pytest.raises(RuntimeError, match="LTC_TS_CUDA is set, but CUDA cannot be used"):
            torch._lazy.ts_backend.init()
        del os.environ["LTC_TS_CUDA"]
        torch._lazy.ts_backend.init()

        assert torch._lazy.config.get_force_fallback() == "aten::neg"
        assert torch.ones(1, device="lazy").neg().item() == -1
        assert torch._lazy.metrics.counter_value("aten::neg") == 1
        assert torch_lazy.runtime.closures.queue_limit() == 3
        """,
        LTC_FORCE_FALLBACK="aten::neg",
        LTC_MAX_ASYNC_QUEUE="3",
        LTC_SAVE_TENSORS_FILE=str(tmp_path / "graphs.txt"),
        LTC_SAVE_TENSORS_FMT="dot",
    )
    assert "## BEGIN_GRAPH\ndigraph G {" in (tmp_path / "graphs.txt").read_text()
