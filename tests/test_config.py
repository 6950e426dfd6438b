"""Settings, and the list of public names."""

import re

import pytest
import torch
from helpers import ROOT, run_script

import torch_lazy
from torch_lazy import config


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("backend", "tvm", "choose from .*'inductor', .*'interpreter'.*'torchscript', .*'xla'"),
        ("backend", None, "not a valid backend"),
        ("compile", "never", "TORCH_LAZY_COMPILE.*'background', 'blocking'"),
        ("rng", 1, "choose from 'eager'"),
        ("device_type", "abacus", "'cpu'"),
        ("cache_dir", "", "path of a folder"),
    ],
)
def test_a_wrong_value_is_refused_and_changes_nothing(name, value, message):
    before = repr(config)
    with pytest.raises(ValueError, match=message):
        setattr(config, name, value)
    assert repr(config) == before


def test_a_misspelt_setting_is_refused():
    with pytest.raises(AttributeError, match=r"no setting 'backnd'.*'backend'"):
        config.backnd = "interpreter"


def test_the_environment_may_name_a_backend_that_is_registered_later():
    done = run_script(
        """
        import pytest, torch, torch_lazy
        with pytest.raises(ValueError, match="'late' is not a valid backend"):
            torch.ones(1, device="lazy")

        class Late(torch_lazy.Backend):
            def compile(self, graph):
                return graph.to_fx()

        torch_lazy.register_backend("late", Late)
        x = torch.ones(1, device="lazy")
        print(x.item(), torch_lazy.metrics.counter_value("BackendCompile"))
        """,
        TORCH_LAZY_BACKEND="late",
        TORCH_LAZY_COMPILE="blocking",
    )
    assert done.stdout == "1.0 1\n"


def test_a_wrong_environment_value_is_refused_at_import():
    done = run_script("import torch_lazy", check=False, TORCH_LAZY_COMPILE="sometimes")
    assert "'sometimes' is not a valid compile" in done.stderr


def test_every_public_name_is_documented():
    page = (ROOT / "docs" / "api.md").read_text()
    names = [*torch_lazy.__all__, *torch_lazy.metrics.__all__, *torch.lazy.__all__, *vars(config)]
    assert [name for name in names if not re.search(rf"[`.]{name}[`(]", page)] == []
