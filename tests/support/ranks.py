"""Two real processes on loopback, which run the functions that tests send them."""

import datetime
import faulthandler
import importlib
import multiprocessing.connection
import os
import traceback

import torch
import torch.distributed as dist
from helpers import CheckingBackend, use

import torch_lazy
from torch_lazy.device import native_path
from torch_lazy.runtime import cuts
from torch_lazy.runtime.compile import policy

TIMEOUT = datetime.timedelta(minutes=5)
"""Long enough for a rank to wait while the other compiles, on a busy machine."""


class Owning(torch_lazy.Backend):
    """Keeps its data in lists, so that PyTorch cannot use it by mistake."""

    def upload(self, tensor, device):
        return [tensor]

    def download(self, data):
        return data[0].clone()

    def compile(self, graph):
        module = graph.to_fx()
        return lambda *inputs: [[each] for each in module(*(data[0] for data in inputs))]


class Ranks:
    """Forked from a server that has imported PyTorch, so that a new pair is cheap."""

    def __init__(self, folder):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(
            ["torch_lazy", "torch.distributed.fsdp", "torch.distributed.checkpoint.state_dict"]
        )
        self.pipes, self.processes = [], []
        for rank in range(2):
            ours, theirs = context.Pipe()
            # Not a daemon, which could not start a compiler's worker.
            self.processes.append(context.Process(target=_serve, args=(rank, folder, theirs)))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()
        self.is_sound = True

    def run(self, function, *args, backend="interpreter", may_die=False):
        """Call `function(rank, *args)` in both. Gives their results; a dead rank's is None."""
        self.is_sound = False
        for pipe in self.pipes:
            pipe.send((function.__module__, function.__name__, args, backend))
        results, errors, died = [None, None], [], False
        waiting = list(self.pipes)
        while waiting and not errors:
            ready = multiprocessing.connection.wait(waiting, TIMEOUT.seconds + 10)
            assert ready, "a rank hangs"
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    results[self.pipes.index(pipe)], error = pipe.recv()
                    errors += filter(None, [error])
                except EOFError:
                    assert may_die, "a rank died"
                    died = True
        assert not errors, "\n".join(errors)
        self.is_sound = not died
        return results

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


def _serve(rank, folder, pipe):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    (folder / "cache").mkdir(0o700, exist_ok=True)
    native_path.copy_library_to(folder / "cache")
    torch_lazy.config.cache_dir = os.environ["TORCH_LAZY_CACHE_DIR"] = str(folder / "cache")
    torch_lazy.register_backend("checking", CheckingBackend)
    torch_lazy.register_backend("owning", Owning)
    policy.SECONDS_PER_GRAPH = 1e9  # Only `wait_compiles` starts a background compile.
    transports = "gloo"
    if torch_lazy.config.device_type == "cuda":
        # Eager stays on the CPU. NCCL lets ranks share a GPU if it takes them for two hosts.
        transports = "cpu:gloo,cuda:nccl"
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    dist.init_process_group(transports, f"file://{folder}/store", TIMEOUT, 2, rank)
    while True:
        module, name, args, backend = pipe.recv()
        faulthandler.dump_traceback_later(TIMEOUT.seconds)  # Shows where a rank hangs.
        try:
            function = getattr(importlib.import_module(module), name)
            use(backend)
            cuts.cache.clear()
            torch_lazy.metrics.reset()
            torch.manual_seed(0)
            result = function(rank, *args)
            torch_lazy.mark_step(wait=True)
            pipe.send((result, None))
        except BaseException:
            pipe.send((None, f"rank {rank}: {traceback.format_exc()}"))
        faulthandler.cancel_dump_traceback_later()
