"""Lazy tensors for stock PyTorch: `import torch_lazy`, then `model.to("lazy")`."""

from torch_lazy import device as _device
from torch_lazy import integrations as _integrations
from torch_lazy import metrics
from torch_lazy.backends.base import Backend
from torch_lazy.backends.registry import get_backend, register_backend
from torch_lazy.config import config
from torch_lazy.device.loader import DeviceLoader
from torch_lazy.device.module import add_step_closure, mark_step, wait_compiles, wait_device_ops
from torch_lazy.device.shape_functions import register_shape_function
from torch_lazy.device.sharding import Mesh, mark_sharding
from torch_lazy.diagnostics.report import explain
from torch_lazy.diagnostics.strict import StrictError, strict
from torch_lazy.exporting import export
from torch_lazy.graph import Device, Graph, Node, Value
from torch_lazy.graph.sharding import Sharding
from torch_lazy.integrations import bridge as _bridge
from torch_lazy.runtime.executor import GraphExecutor, TensorInfo, register_executor
from torch_lazy.runtime.faults import MismatchError, MismatchWarning, UncompiledOpWarning

__all__ = [
    "Backend",
    "Device",
    "DeviceLoader",
    "Graph",
    "GraphExecutor",
    "Mesh",
    "MismatchError",
    "MismatchWarning",
    "Node",
    "Sharding",
    "StrictError",
    "TensorInfo",
    "UncompiledOpWarning",
    "Value",
    "add_step_closure",
    "config",
    "explain",
    "export",
    "get_backend",
    "mark_sharding",
    "mark_step",
    "metrics",
    "register_backend",
    "register_executor",
    "register_shape_function",
    "strict",
    "wait_compiles",
    "wait_device_ops",
]

_device.install()
_bridge.install()
_integrations.install()
