"""Real models train on the device with eager's losses, on a few graphs that repeat."""

import itertools

import pytest
from helpers import CPU, LAZY, count, fallbacks, use
from models import MODELS, llama, training_losses

import torch_lazy

STEPS = 20


def waiting_for_compiles(losses):
    """Each loss, with a wait for the compiler once the step has repeated."""
    for step, loss in enumerate(losses):
        if step == 2:
            torch_lazy.wait_compiles()
        yield loss


@pytest.mark.parametrize(
    ("backend_name", "name"),
    [
        *itertools.product(["interpreter", "checking", "torchscript"], MODELS),
        *(("inductor", name) for name in ("conv_net", "shallow_llama")),
        *(pytest.param("inductor", name, marks=pytest.mark.slow) for name in ("bert", "llama")),
    ],
)
def test_model_matches_eager(name, backend_name):
    build = (MODELS | {"shallow_llama": lambda: llama(layers=1)})[name]
    expected = list(training_losses(build, CPU, STEPS))
    use(backend_name, compile="background")
    losses, graphs, compiles, interpreted = [], [], [], []
    for loss in waiting_for_compiles(training_losses(build, LAZY, STEPS)):
        losses.append(loss)
        graphs.append(count("UncachedCompile"))
        compiles.append(count("BackendCompile"))
        interpreted.append(count("ExecuteInterpreted"))

    assert losses == pytest.approx(expected, abs=1e-3)
    assert fallbacks() == []
    assert graphs[2] == graphs[-1] <= 6
    if backend_name != "interpreter":
        assert 1 <= compiles[2] == compiles[-1] <= graphs[-1]
        assert interpreted[2] == interpreted[-1]


def test_a_step_without_reads_is_one_graph_compiled_once():
    use("checking", compile="background")
    list(waiting_for_compiles(training_losses(MODELS["conv_net"], LAZY, STEPS)))
    # The first step differs: it makes the optimizer's state.
    assert (count("UncachedCompile"), count("CachedCompile")) == (2, STEPS - 2)
    assert (count("BackendCompile"), count("ExecuteCompiled")) == (1, STEPS - 3)
