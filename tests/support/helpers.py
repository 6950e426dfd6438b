"""What the tests share. Eager PyTorch on the CPU is the oracle."""

import collections
import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import ClassVar

import fork_server
import torch
from torch.utils._pytree import tree_flatten

import torch_lazy
from torch_lazy.config import PACKAGE_DIR
from torch_lazy.memory import hardware

SUPPORT = Path(__file__).parent
ROOT = next(each for each in SUPPORT.parents if (each / "pyproject.toml").exists())
CPU = torch.device("cpu")
LAZY = torch.device("lazy")
INDUCTOR = "torch._inductor.compile_fx"
"""For a script to preload, if it would import Dynamo anyway and does not care when."""


class CheckingBackend(torch_lazy.Backend):
    """Checks each graph, runs it through FX, and really overwrites the inputs that are donated."""

    accepts_donations = True
    graphs: ClassVar[list[torch_lazy.Graph]] = []

    def devices(self):
        return hardware.devices()

    def compile(self, graph):
        graph.check()
        self.graphs.append(graph)
        module = graph.to_fx()

        def run(*inputs):
            outputs = list(module(*inputs))
            for output, donor in graph.donations.items():
                outputs[output] = inputs[donor].copy_(outputs[output])
            return outputs

        return run


def use(backend, compile="blocking"):
    torch_lazy.config.backend = backend
    torch_lazy.config.compile = compile


def count(name):
    return torch_lazy.metrics.counter_value(name) or 0


def fallbacks():
    return [name for name in torch_lazy.metrics.counter_names() if name.startswith("aten::")]


def recorded_ops():
    return sum(count(x) for x in torch_lazy.metrics.counter_names() if x.startswith("lazy::"))


@contextlib.contextmanager
def counting_our_calls():
    calls = collections.Counter()

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(str(PACKAGE_DIR)):
            calls[frame.f_code.co_name] += 1

    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(None)


def ramp(*shape, dtype=torch.float32):
    """Fixed CPU data with no pattern that could hide a wrong index. Draws no random numbers."""
    steps = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return (steps * 1.37 + 0.4).cos().mul(2).to(dtype).reshape(shape)


def assert_same(actual, expected, **tolerances):
    """Compare nested results, with any lazy tensors read back first."""
    (actual, actual_tree), (expected, expected_tree) = tree_flatten(actual), tree_flatten(expected)
    assert actual_tree == expected_tree
    for got, wanted in zip(actual, expected, strict=True):
        if isinstance(wanted, torch.Tensor):
            got, wanted = got.detach().cpu(), wanted.detach().cpu()
        if isinstance(wanted, (torch.Tensor, float)):
            torch.testing.assert_close(got, wanted, equal_nan=True, **tolerances)
        else:
            assert got == wanted


def assert_matches_eager(program, **tolerances):
    """Run `program(device)` on both devices from one seed. It may call `mark_step` on either."""
    torch.manual_seed(0)
    expected = program(CPU)
    torch_lazy.metrics.reset()
    torch.manual_seed(0)
    assert_same(program(LAZY), expected, **tolerances)


def run_python(*arguments, check=True, preloaded="torch", **environment):
    """Run Python in a new process, which starts with that module imported, or with none."""
    if preloaded:
        done = fork_server.run(arguments, os.environ | environment, preloaded)
    else:
        options = {"capture_output": True, "text": True, "timeout": fork_server.TIMEOUT_SECONDS}
        done = subprocess.run([sys.executable, *arguments], env=os.environ | environment, **options)
    assert done.returncode == 0 or not check, done.stdout[-8000:] + done.stderr[-8000:]
    return done


def run_script(source, **options):
    return run_python("-c", textwrap.dedent(source), **options)
