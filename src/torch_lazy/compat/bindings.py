"""`torch._C._lazy` and `torch._C._lazy_ts_backend`, with their own parameter names."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from torch_lazy import metrics
from torch_lazy._torch import lazy_core
from torch_lazy.backends import topology
from torch_lazy.compat import dumps, extraction
from torch_lazy.config import config
from torch_lazy.device import module
from torch_lazy.runtime import closures, events, executor
from torch_lazy.trace import recorder
from torch_lazy.trace.device_state import states
from torch_lazy.trace.storage.buffer import is_lazy

_settings: dict[str, Any] = {"force_fallback": "", "symbolic_shapes": False}


def _mark_step(device: str = "", devices: Sequence[str] = (), wait: bool = True) -> None:
    executor.current_executor().mark_step(module.named_device(device), wait)


def _sync_multi(
    tensors: Sequence[Any], devices: Sequence[str], wait: bool = True, sync_ltc_data: bool = True
) -> None:
    chosen = [states[i] for i in {each.device.index for each in tensors if is_lazy(each)}]
    for state in chosen:
        executor.cut(state, events.SYNCHRONIZE)
    if wait:
        executor.wait_for(chosen)


def set_force_fallback(newval: str) -> None:
    _settings["force_fallback"] = newval
    recorder.force_fallback({newval.removeprefix("aten::")} if newval else set())


def _init() -> None:
    config.backend = "torchscript"
    if "LTC_TS_CUDA" in os.environ:
        try:
            config.device_type = "cuda"
        except ValueError as error:
            raise RuntimeError(f"LTC_TS_CUDA is set, but CUDA cannot be used: {error}") from None


def add_step_closure(
    closure: Callable[..., object], args: Sequence[Any] = (), run_async: bool = False
) -> None:
    closures.add_step_closure(closure, args, run_async)


def run_step_closures() -> Any:
    closures.run_step_closures()
    return lazy_core.device_context()


def async_queue_limit() -> int:
    text = os.environ.get("LTC_MAX_ASYNC_QUEUE", "100")
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"LTC_MAX_ASYNC_QUEUE must be a whole number, not {text!r}") from None


CORE: dict[str, Callable[..., Any]] = {
    "_mark_step": _mark_step,
    "_wait_device_ops": module.wait_device_ops,
    "_sync_multi": _sync_multi,
    "_reset_metrics": metrics.reset,
    "_counter_names": metrics.counter_names,
    "_counter_value": metrics.counter_value,
    "_metrics_report": metrics.metrics_report,
    "_get_tensor_id": extraction.tensor_id,
    "_get_graph_hash": extraction.graph_hash,
    "_get_tensors_text": lambda tensors: dumps.of_tensors(tensors, "text"),
    "_get_tensors_dot": lambda tensors: dumps.of_tensors(tensors, "dot"),
    "_get_tensors_backend": lambda tensors: dumps.of_tensors(tensors, "backend"),
    "_get_force_fallback": lambda: _settings["force_fallback"],
    "_set_force_fallback": set_force_fallback,
    "_clear_ir_cache": recorder.forget_signatures,
    "_dump_ir_cache": dumps.write_record_cache,
    # Signatures are always reused: that changes nothing but the speed.
    "_set_reuse_ir": lambda val: None,
    "_get_symbolic_shape_mode": lambda: _settings["symbolic_shapes"],
    "_set_symbolic_shape_mode": lambda val: _settings.update(symbolic_shapes=val),
    "_get_default_device_type": lambda: topology.default_device().type.upper(),
}

TORCHSCRIPT: dict[str, Callable[..., Any]] = {
    "_init": _init,
    "_get_tensors_ts_device_data_node": extraction.graph_inputs,
    "_run_cached_graph": extraction.run_cached_graph,
    "_get_latest_computation_graph": dumps.of_latest_cut,
}
