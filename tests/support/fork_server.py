"""New Python processes that have PyTorch imported already, which takes most of a short test's time.

A child is a fork that leaves by the interpreter's usual exit, so it runs `atexit` handlers.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

TIMEOUT_SECONDS = 600


def run(arguments, environment, preloaded):
    """As `subprocess.run` of `python -c SOURCE`, `python -m MODULE ...` or `python FILE ...`."""
    server = _server(preloaded)
    with tempfile.TemporaryDirectory() as folder:
        outputs = [os.path.join(folder, name) for name in ("stdout", "stderr")]
        request = [*map(str, arguments)], environment, os.getcwd(), outputs
        print(json.dumps(request), file=server.stdin, flush=True)
        status = int(server.stdout.readline())
        texts = [Path(each).read_text() for each in outputs]
    return subprocess.CompletedProcess(arguments, status, *texts)


@functools.cache
def _server(preloaded):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    server = subprocess.Popen([sys.executable, "-P", __file__, preloaded], **pipes)
    atexit.register(lambda: (server.kill(), server.communicate()))
    return server


def _next_request():
    """Returns only in a child."""
    for line in sys.stdin:
        if not (child := os.fork()):
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    sys.exit()


def _become(arguments, environment, folder, outputs):
    signal.alarm(TIMEOUT_SECONDS)
    for number, path in enumerate([os.devnull, *outputs]):
        os.dup2(os.open(path, os.O_RDWR | os.O_CREAT), number)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = ["", *environment.get("PYTHONPATH", "").split(os.pathsep)]
    match arguments:
        case ["-c", source]:
            sys.argv = ["-c"]
            sys.modules["__main__"] = main = type(sys)("__main__")
            exec(compile(source, "<string>", "exec"), vars(main))
        case ["-m", module, *_]:
            sys.argv = arguments[1:]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_]:
            sys.argv = arguments
            runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    gc.set_threshold(100_000)
    importlib.import_module(sys.argv[1])
    gc.freeze()
    _become(*_next_request())
