"""The ways to run a workload. Each is set up in a process of its own, from the device type."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass

import torch


def unchanged(function):
    return function


def nothing():
    pass


@dataclass
class System:
    device: str | torch.device
    wrap_model: Callable = unchanged
    wrap_update: Callable = unchanged
    end_step: Callable[[], None] = nothing
    wait_compiles: Callable[[], None] = nothing

    def step_function(self, workload) -> Callable[..., torch.Tensor]:
        """A whole step, from inputs on the host to a result on the host."""
        module = workload.model.to(self.device).train(workload.optimizer is not None)
        model = self.wrap_model(module)
        optimizer = workload.optimizer and workload.optimizer(module.parameters())
        update = optimizer and self.wrap_update(optimizer.step)

        def step(*batch):
            inputs = [each.to(self.device) for each in batch]
            with torch.set_grad_enabled(optimizer is not None):
                for _ in range(workload.calls):
                    result = model(*inputs)
            if optimizer:
                result.backward()
                update()
                optimizer.zero_grad()
            self.end_step()
            return result.detach().cpu()

        return step


def compiled(device_type, optimizer=False, mode=None):
    wrap = functools.partial(torch.compile, mode=mode)
    end_step = torch.compiler.cudagraph_mark_step_begin if mode else nothing
    return System(device_type, wrap, wrap if optimizer else unchanged, end_step)


def ours(device_type, backend=None, bridge=False):
    import torch_lazy

    if backend:
        torch_lazy.config.backend = backend
    torch_lazy.config.device_type = device_type
    wrap = functools.partial(torch.compile, backend="lazy") if bridge else unchanged
    return System("lazy", wrap, unchanged, torch_lazy.mark_step, torch_lazy.wait_compiles)


def lazy_tensor_core(device_type):
    if device_type == "cuda":
        os.environ["LTC_TS_CUDA"] = "1"
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    return System("lazy", end_step=torch._lazy.mark_step)


def pytorch_xla(device_type):
    os.environ["PJRT_DEVICE"] = device_type.upper()
    import torch_xla

    return System(torch_xla.device(), end_step=torch_xla.sync)


SYSTEMS = {
    "eager": System,
    "compile": compiled,
    "compile+optimizer": functools.partial(compiled, optimizer=True),
    "reduce-overhead": functools.partial(compiled, mode="reduce-overhead"),
    "torch_lazy": ours,
    "bridge": functools.partial(ours, bridge=True),
    **{
        f"torch_lazy:{backend}": functools.partial(ours, backend=backend)
        for backend in ("interpreter", "torchscript", "xla")
    },
    "torch._lazy": lazy_tensor_core,
    "torch_xla": pytorch_xla,
}
