"""Lazy tensors for stock PyTorch: `import torch_lazy`, then `model.to("lazy")`."""

from torch_lazy import device as _device
from torch_lazy import metrics
from torch_lazy.backends.base import Backend
from torch_lazy.backends.registry import register_backend
from torch_lazy.config import config
from torch_lazy.device.module import mark_step, wait_device_ops
from torch_lazy.graph import Device, Graph, Node, Value
from torch_lazy.runtime.executor import GraphExecutor, TensorInfo, register_executor

__all__ = [
    "Backend",
    "Device",
    "Graph",
    "GraphExecutor",
    "Node",
    "TensorInfo",
    "Value",
    "config",
    "mark_step",
    "metrics",
    "register_backend",
    "register_executor",
    "wait_device_ops",
]

_device.install()
