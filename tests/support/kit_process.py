"""What runs in the conformance kit's process: the kit itself, and backends with planted faults."""

import contextlib
import io
import os
import signal
import time

import torch

import torch_lazy
from torch_lazy.backends.base import BackendUnavailable
from torch_lazy.testing.__main__ import main

aten = torch.ops.aten


def run_kit(*arguments):
    """The exit status, and all that was printed."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            status = main([str(each) for each in arguments])
        except SystemExit as stop:
            status = stop.code
    return status, output.getvalue()


def _refuse_float64(x):
    if x.dtype is torch.float64:
        raise NotImplementedError("no float64 here")
    return x.asin()


class Faulty(torch_lazy.Backend):
    """Each op listed here goes wrong in its own way; `abs` falls back for float64 alone."""

    def compile(self, graph):
        planted = {
            aten.exp.default: lambda x: x.exp() * 1.0001,
            aten.tanh_backward.default: lambda grad, output: grad,
            aten.floor.default: lambda x: os.kill(os.getpid(), signal.SIGKILL),
            aten.ceil.default: lambda x: time.sleep(600),
            aten.asin.default: _refuse_float64,
        }
        if any(node.op is aten.trunc.default for node in graph.nodes):
            raise BackendUnavailable("no compiler today")
        module = graph.to_fx()

        class Runner(torch.fx.Interpreter):
            def call_function(self, target, args, kwargs):
                return planted.get(target, target)(*args, **kwargs)

        return Runner(module).run

    def supports(self, node):
        return node.op is not aten.abs.default or node.results.dtype is not torch.float64
