"""Executables kept between processes."""

import errno
import os
import pickle
import sys
import types

import pytest
import torch
from helpers import LAZY, assert_same, count, ramp, run_python, run_script, use

import torch_lazy
from torch_lazy import config
from torch_lazy._torch.pickling import dumps
from torch_lazy.runtime import cuts
from torch_lazy.runtime.cache import disk


class Storing(torch_lazy.Backend):
    version = "1"

    def compile(self, graph):
        return graph.to_fx()

    def serialize(self, executable):
        return executable.code.encode()

    def deserialize(self, payload, graph):
        assert payload == graph.to_fx().code.encode()
        return graph.to_fx()

    def cache_key(self):
        return self.version


@pytest.fixture(autouse=True)
def storing():
    torch_lazy.register_backend("storing", Storing)
    use("storing")
    return torch_lazy.get_backend("storing")


def entries():
    return list(config.cache_dir.glob("*.executable"))


def compiles_and_hits(program=lambda x: x.cos() * 2.5):
    """As a new process would see them."""
    cuts.cache.clear()
    torch_lazy.metrics.reset()
    assert_same(program(ramp(4).to(LAZY)), program(ramp(4)))
    return count("BackendCompile"), count("DiskCacheHit")


def test_it_serves_the_same_backend_and_rebuilds_damage(storing):
    config.cache_dir /= "new"
    assert [compiles_and_hits(), compiles_and_hits()] == [(1, 0), (0, 1)]
    (entry,) = entries()
    assert (config.cache_dir.stat().st_mode | entry.stat().st_mode) & 0o077 == 0
    entry.write_bytes(entry.read_bytes()[:-3])
    assert [compiles_and_hits(), compiles_and_hits()] == [(1, 0), (0, 1)]
    storing.version = "2"
    assert compiles_and_hits() == (1, 0)


def test_an_entry_with_other_constants_is_generalised_once():
    counts = [compiles_and_hits(lambda x, i=i: x[i] + 1)[0] for i in (0, 1, 2, 0)]
    assert counts == [1, 1, 0, 0]


def test_a_shared_folder_is_refused():
    compiles_and_hits()
    config.cache_dir.chmod(0o777)
    with pytest.warns(UserWarning, match="others can write"):
        assert compiles_and_hits() == (1, 0)


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_costs_a_warning_and_leaves_nothing(monkeypatch, number):
    def refuse(*args):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "replace", refuse)
    with pytest.warns(UserWarning, match=os.strerror(number)):
        assert compiles_and_hits() == (1, 0)
    assert [x.name for x in config.cache_dir.iterdir() if not x.is_symlink()] == ["lock"]


def test_what_has_gone_unused_longest_is_evicted(monkeypatch):
    compiles_and_hits(torch.sin)
    (first,) = entries()
    monkeypatch.setattr(config, "cache_bytes", first.stat().st_size * 2.5)
    compiles_and_hits(torch.cos)
    for entry in entries():
        os.utime(entry, (0, 0))
    assert [compiles_and_hits(x)[0] for x in (torch.sin, torch.tan, torch.sin)] == [0, 1, 0]
    assert len(entries()) == 2


def test_the_commands_show_it_and_clear_only_its_entries():
    def command(action):
        return run_python("-m", "torch_lazy", "cache", action).stdout

    compiles_and_hits()
    (config.cache_dir / "notes.txt").touch()
    assert f"{config.cache_dir}\nHolds: 1 executable," in command("info")
    assert "Removed 1 executable" in command("clear")
    assert not entries() and (config.cache_dir / "notes.txt").exists()


def test_a_second_process_runs_inductors_code_from_its_first_step_without_a_compiler(tmp_path):
    script = """
        import sys, torch, torch_lazy

        for _ in range(3):
            x = (torch.ones(4, 4).to("lazy") * 2).mm(torch.ones(4, 4).to("lazy")).relu()
            assert x.sum().item() == 128
            del x
            torch_lazy.wait_compiles()
        names = "BackendCompile", "DiskCacheHit", "ExecuteCompiled"
        print(*map(torch_lazy.metrics.counter_value, names), "torch._inductor.graph" in sys.modules)
    """
    assert run_script(script).stdout == "1 None 1 False\n"
    second = run_script(script, TORCHINDUCTOR_CACHE_DIR=str(tmp_path), CXX="missing")
    assert second.stdout == "None 1 3 False\n"


def test_deterministic_mode_has_entries_of_its_own():
    compiles_and_hits()
    torch.use_deterministic_algorithms(True)
    try:
        assert compiles_and_hits() == (1, 0)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_constant_that_differs_between_processes_is_still_compiled():
    use("storing", compile="background")
    for slope in (0.1, 0.2, 0.3, 0.1):
        cuts.cache.clear()
        for _ in range(3):
            torch_lazy.metrics.reset()
            torch.nn.functional.leaky_relu(ramp(4).to(LAZY), slope).cpu()
            torch_lazy.wait_compiles()
        assert count("ExecuteCompiled") == 1


def test_models_of_many_widths_each_get_symbolic_sizes(storing):
    storing.accepts_sizes = True
    for width in range(20, 31):
        cuts.cache.clear()
        torch_lazy.metrics.reset()
        for length in range(2, 8):
            ramp(length, width).to(LAZY).tanh().cpu()
        assert count("BackendCompile") == 3


def test_an_entry_that_is_too_large_evicts_no_other(monkeypatch):
    monkeypatch.setattr(config, "cache_bytes", 1000)
    disk.store("small", b"1")
    disk.store("large", bytes(2000))
    assert [each.stem for each in entries()] == ["small"]


def test_what_is_stored_names_no_module_of_the_users(monkeypatch):
    script = types.ModuleType("script")
    script.torch = torch
    constants = [torch.channels_last, torch.strided, torch.float16, torch.device("cpu")]
    with monkeypatch.context() as patch:
        patch.setattr(sys, "modules", {"script": script, **sys.modules})
        data = dumps(constants)
    assert b"script" not in data and pickle.loads(data) == constants
