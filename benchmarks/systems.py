"""The ways to run a workload. Each is set up in a process of its own, from the device type."""

import contextlib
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
    is_tuned: bool = False
    """With a fused optimizer, inference mode, and images channels-last."""
    draws_as_eager: bool = True

    def prepared(self, workload) -> Callable[..., torch.Tensor]:
        return self.wrap_model(workload.model)

    def step_function(self, workload) -> Callable[..., torch.Tensor]:
        """A whole step, from inputs on the host to a result on the host."""
        trains, options = workload.optimizer is not None, {"fused": True} if self.is_tuned else {}
        module = workload.model.to(self.device).train(trains)
        if self.is_tuned:
            module.to(memory_format=torch.channels_last)
        model = self.prepared(workload)
        optimizer = workload.optimizer and workload.optimizer(module.parameters(), **options)
        update = optimizer and self.wrap_update(optimizer.step)
        inference = torch.inference_mode if self.is_tuned else torch.no_grad
        autocast = functools.partial(torch.autocast, torch.device(self.device).type, torch.bfloat16)

        def step(*batch):
            inputs = [each.to(self.device) for each in batch]
            with (
                contextlib.nullcontext() if trains else inference(),
                autocast() if workload.autocast else contextlib.nullcontext(),
            ):
                for _ in range(workload.calls):
                    result = model(*inputs)
            if optimizer:
                result.backward()
                update()
                optimizer.zero_grad()
            self.end_step()
            return result.detach().cpu()

        return step


class Compiled(System):
    """Tuned, it also has freezing, a static cache, and dynamic shapes where sizes change."""

    def prepared(self, workload):
        options = {}
        if self.is_tuned:
            torch._inductor.config.freezing = workload.optimizer is None
            options = {"dynamic": True} if workload.has_changing_sizes else {}
        if not workload.generates:
            return self.wrap_model(workload.model, **options)
        # `generate` itself is not compiled, but what it calls.
        model = workload.model.model
        for part in (model, *([model.get_encoder()] if model.config.is_encoder_decoder else [])):
            part.forward = self.wrap_model(part.forward)
        if self.is_tuned:
            workload.model.options["cache_implementation"] = "static"
        return workload.model


def compiled(device_type, optimizer=False, mode=None, is_tuned=False):
    wrap = functools.partial(torch.compile, mode=mode)
    has_graphs = mode == "reduce-overhead"
    end_step = torch.compiler.cudagraph_mark_step_begin if has_graphs else nothing
    wrap_update = wrap if optimizer else unchanged
    return Compiled(device_type, wrap, wrap_update, end_step, nothing, is_tuned, False)


class OpenVINO(System):
    def prepared(self, workload):
        import openvino

        precision = "bf16" if workload.autocast else "f32"
        options = {"INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "LATENCY"}
        options["INFERENCE_NUM_THREADS"] = torch.get_num_threads()

        compiled = []

        def call(*inputs):
            if not compiled:
                shapes = None if workload.has_changing_sizes else [x.shape for x in inputs]
                with torch.autocast("cpu", enabled=False):
                    model = openvino.convert_model(
                        workload.model, input=shapes, example_input=inputs
                    )
                compiled.append(openvino.compile_model(model, "CPU", options))
            return torch.from_numpy(compiled[0]([each.numpy() for each in inputs])[0])

        return call


def applies(system: str, workload) -> bool:
    trains = workload.optimizer is not None
    if system == "openvino":
        return not (trains or workload.generates or workload.bytes_per_call)
    return trains or system != "compile+optimizer"


def ours(device_type, backend=None, bridge=False):
    import torch_lazy

    if backend:
        torch_lazy.config.backend = backend
    torch_lazy.config.device_type = device_type
    kind = Compiled if bridge else System
    wrap = functools.partial(torch.compile, backend="lazy") if bridge else unchanged
    return kind("lazy", wrap, unchanged, torch_lazy.mark_step, torch_lazy.wait_compiles)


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
    "eager:tuned": functools.partial(System, is_tuned=True),
    "compile": compiled,
    "compile:tuned": functools.partial(compiled, is_tuned=True),
    "compile:autotuned": functools.partial(compiled, mode="max-autotune", is_tuned=True),
    "compile+optimizer": functools.partial(compiled, optimizer=True),
    "reduce-overhead": functools.partial(compiled, mode="reduce-overhead"),
    "reduce-overhead:tuned": functools.partial(compiled, mode="reduce-overhead", is_tuned=True),
    "openvino": OpenVINO,
    "torch_lazy": ours,
    "bridge": functools.partial(ours, bridge=True),
    **{
        f"torch_lazy:{backend}": functools.partial(ours, backend=backend)
        for backend in ("interpreter", "torchscript", "xla")
    },
    "torch._lazy": lazy_tensor_core,
    "torch_xla": pytorch_xla,
}
