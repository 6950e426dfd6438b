"""A backend that a worker can import. The file named in PORTABLE_ORDERS says how it behaves."""

import os
import signal
import subprocess
import time
from pathlib import Path

import torch_lazy


class Portable(torch_lazy.Backend):
    def compile(self, graph):
        orders = Path(os.environ["PORTABLE_ORDERS"])
        order = orders.read_text()
        pids = [os.getpid()]
        if order == "hang":
            pids.append(subprocess.Popen(["sleep", "600"]).pid)
        with orders.with_suffix(".log").open("a") as log:
            print(os.nice(0), *pids, file=log)
        if order == "raise":
            raise ValueError("no such instruction")
        if order == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep({"hang": 600, "dawdle": 2}.get(order, 0))
        return graph.to_fx()

    def serialize(self, executable):
        return None if Path(os.environ["PORTABLE_ORDERS"]).read_text() == "keep" else b"fx"

    def deserialize(self, payload, graph):
        return graph.to_fx()
