"""Importing torch_lazy changes nothing for code that does not use the device."""

import pytest
from helpers import INDUCTOR, run_python, run_script


def test_import_is_light_and_loaders_and_forks_work():
    run_script("""
        import multiprocessing, os, sys, threading
        import torch

        state, threads = torch.get_rng_state(), threading.active_count()
        import torch_lazy

        assert not {"torch._dynamo", "torch._inductor", "sympy"} & set(sys.modules)
        assert torch.equal(torch.get_rng_state(), state) and threading.active_count() == threads
        assert torch.accelerator.current_accelerator() != torch.device("lazy")

        def load():
            loader = torch.utils.data.DataLoader(
                torch.arange(8.0), batch_size=4, num_workers=2, multiprocessing_context="fork"
            )
            return [batch.sum().item() for batch in loader]

        def train_in_child(shared):
            x = torch.ones(2, requires_grad=True)
            (x * 3).sum().backward()
            shared += x.grad

        assert load() == [6, 22]
        pending = torch.ones(2, device="lazy", requires_grad=True)
        (pending * 2).sum().backward()
        assert load() == [6, 22]
        shared = torch.zeros(2).share_memory_()
        child = multiprocessing.get_context("fork").Process(target=train_in_child, args=(shared,))
        child.start()
        child.join()
        assert shared.tolist() == [3, 3] and pending.grad.tolist() == [2, 2]
    """)


COMPILED = """
import torch
{first}
import torch_lazy

def scripted(x):
    return x + 1 if torch.is_autocast_enabled() else x - 1

assert torch.jit.script(scripted)(torch.ones(1)).item() == 0

traces_availability = torch.__version__ >= (2, 13)

def f(x):
    if traces_availability:
        assert torch.amp.is_autocast_available("cpu")
    with torch.autocast("cpu"):
        y = x @ x
        if torch.is_autocast_enabled("cpu"):
            y = y.to(torch.get_autocast_dtype("cpu")) + 1
    with torch.autocast("cpu", enabled=False):
        return torch.utils.checkpoint.checkpoint(torch.mul, x, y, use_reentrant=False), y

x = torch.rand(3, 3, requires_grad=True)
compiled = torch.compile(f, backend="aot_eager", fullgraph=True)
torch.testing.assert_close(compiled(x), f(x))
assert compiled(x)[1].dtype is torch.bfloat16

assert torch.compile(lambda x: x + 1, backend="lazy")(torch.ones(1, device="lazy")).item() == 2
assert torch_lazy.metrics.counter_value("BridgeEntry") == 1
"""


@pytest.mark.parametrize(
    ("preloaded", "first"),
    [
        ("torch", ""),
        (INDUCTOR, "torch.compile(lambda x: x.sin(), backend='eager')(torch.ones(1))"),
    ],
)
def test_compile_and_torchscript_still_know_the_autocast_functions(preloaded, first, tmp_path):
    # TorchScript reads its functions' source from a file.
    script = tmp_path / "script.py"
    script.write_text(COMPILED.format(first=first))
    run_python(script, preloaded=preloaded)
