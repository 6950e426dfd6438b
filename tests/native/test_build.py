"""Building the native path: once, safely, and with Python to serve where that fails."""

import subprocess
import sys
import time

import psutil
import pytest
from helpers import run_script

from torch_lazy.runtime.cache import disk

SCRIPT = """
import torch, torch_lazy
from torch_lazy import native
torch_lazy.config.backend = "interpreter"
x = torch.ones(3, device="lazy")
before = (x + 1) * 2
torch_lazy.wait_compiles()
assert ((x + 1) * 2 + before).tolist() == [8.0] * 3
print(native.is_on)
"""
LINE = "torch_lazy: building its native path"


class Machine:
    """An empty cache, and a compiler that runs a shell command and hands over a finished build."""

    def __init__(self, folder, library):
        self.folder = folder
        (folder / "library").write_bytes(library.read_bytes()[disk._DIGEST_BYTES :])
        self.variables = {"TORCH_LAZY_CACHE_DIR": f"{folder}/cache", "CXX": f"{folder}/compiler"}
        self.compiler_does("true")

    def compiler_does(self, command):
        compiler = self.folder / "compiler"
        compiler.write_text(
            f"#!/bin/sh\ncd {self.folder}; echo $$ >> calls; for output; do :; done\n"
            f'{command}\ncp library "$output"\n'
        )
        compiler.chmod(0o700)

    def compilers(self):
        calls = self.folder / "calls"
        return [*map(int, calls.read_text().split())] if calls.exists() else []

    def run(self, script=SCRIPT, **options):
        return run_script(script, **self.variables | options)


@pytest.fixture
def machine(tmp_path, native_setting, native_library):
    return Machine(tmp_path, native_library)


def test_it_is_built_once_with_one_line(machine):
    first, second = machine.run(), machine.run(CXX="missing")
    assert first.stdout == second.stdout == "True\n"
    assert first.stderr.startswith(LINE) and first.stderr.count("\n") == 1 and not second.stderr


def test_nothing_is_built_before_the_first_use_or_when_it_is_off(machine):
    assert not machine.run("import torch_lazy; torch_lazy.wait_compiles()").stderr
    done = machine.run(TORCH_LAZY_NATIVE="off")
    assert (done.stdout, done.stderr, machine.compilers()) == ("False\n", "", [])


def test_a_damaged_library_is_built_again(machine):
    machine.run()
    (stored,) = (machine.folder / "cache").glob("*.native")
    stored.write_bytes(stored.read_bytes()[:50_000])
    assert machine.run().stdout == "True\n" and len(machine.compilers()) == 2


@pytest.mark.parametrize(
    ("command", "variables", "cause"),
    [
        ("true", {"CXX": "missing"}, "no C++ compiler 'missing'"),
        ("echo 'fatal error: no Python.h'; exit 1", {}, "no Python.h"),
        ('echo half > "$output"; kill -9 $$', {}, "status -9"),
        ('echo nonsense > "$output"; exit', {}, "cannot be built or loaded"),
    ],
)
def test_where_it_cannot_be_built_one_warning_says_why(machine, command, variables, cause):
    machine.compiler_does(command)
    done = machine.run(**variables)
    assert done.stdout == "False\n" and done.stderr.count("Warning") == 1 and cause in done.stderr
    done = machine.run(TORCH_LAZY_NATIVE="on", check=False, **variables)
    assert "RuntimeError: config.native is 'on'" in done.stderr and cause in done.stderr
    machine.compiler_does("true")
    assert machine.run().stdout == "True\n"


def test_a_program_does_not_wait_for_the_build_and_exit_ends_it(machine):
    machine.compiler_does("sleep 500")
    wait = f"import os\nwhile not os.path.exists('{machine.folder}/calls'): pass"
    done = machine.run(SCRIPT.replace("torch_lazy.wait_compiles()", wait))
    assert done.stdout == "False\n" and "Warning" not in done.stderr
    assert not any(map(psutil.pid_exists, machine.compilers()))


def test_a_child_that_is_forked_during_the_build_does_not_spoil_it(machine):
    machine.compiler_does("while [ ! -e go ]; do sleep 0.05; done")
    fork = f"""import os, sys
while not os.path.exists('{machine.folder}/calls'): pass
if not os.fork(): torch_lazy.wait_compiles(); sys.exit()
os.wait(); open('{machine.folder}/go', 'w'); torch_lazy.wait_compiles()"""
    assert machine.run(SCRIPT.replace("torch_lazy.wait_compiles()", fork)).stdout == "True\n"


def test_ranks_that_start_together_share_one_build_even_if_the_first_is_killed(machine):
    machine.compiler_does("while [ ! -e go ]; do sleep 0.05; done")
    environment = psutil.Process().environ() | machine.variables | {"TMPDIR": str(machine.folder)}

    def start():
        command = [sys.executable, "-c", SCRIPT.replace("before =", "print(flush=True); before =")]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    ranks = [start() for _ in range(3)]
    for each in ranks:
        each.stdout.readline()
    while not machine.compilers():
        time.sleep(0.01)
    (first,) = (x for x in ranks if x.pid == psutil.Process(machine.compilers()[0]).ppid())
    first.kill()
    (machine.folder / "go").touch()
    assert sorted(each.communicate()[0] for each in ranks) == ["", "True\n", "True\n"]
    assert len(machine.compilers()) == 2
