"""Taking over `torch._lazy`, whose Python modules are thin wrappers round two sets of bindings."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch._lazy.closure
import torch._lazy.device_context
import torch._lazy.extract_compiled_graph

_C: Any = torch._C

device_context = torch._lazy.device_context.get_device_context


def replace_bindings(core: Mapping[str, Any], torchscript: Mapping[str, Any]) -> None:
    vars(_C._lazy).update(core)
    vars(_C._lazy_ts_backend).update(torchscript)


def replace_functions(
    add_step_closure: Callable[..., Any],
    run_step_closures: Callable[..., Any],
    extract_compiled_graph: Callable[..., Any],
) -> None:
    _redirect(torch._lazy.closure.add_step_closure, add_step_closure)
    _redirect(torch._lazy.closure.run_step_closures, run_step_closures)
    _redirect(torch._lazy.extract_compiled_graph.extract_compiled_graph, extract_compiled_graph)


def _redirect(function: Any, target: Callable[..., Any]) -> None:
    """Change the function itself, so that a script that imported it by name earlier follows."""
    function.__code__ = _forward.__code__
    function.__defaults__ = None
    function.__kwdefaults__ = {"_target": target}
    function.__wrapped__ = target


def _forward(*args: Any, _target: Callable[..., Any], **kwargs: Any) -> Any:
    return _target(*args, **kwargs)
