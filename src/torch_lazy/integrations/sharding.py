"""FSDP2 and DTensor on a mesh of lazy devices."""

import functools
from typing import Any

import torch

from torch_lazy._torch import distributed, distributed_sharding, storages
from torch_lazy._torch.dispatch import kernel_for, op_named
from torch_lazy.backends import topology
from torch_lazy.device.storage import resize_buffer
from torch_lazy.memory import hardware
from torch_lazy.trace.storage.buffer import buffer_of


def install() -> None:
    for name in distributed_sharding.PACKING_OPS:
        distributed.register_lazy_kernel(name, functools.partial(_record_body, name))
    distributed_sharding.default_to_lazy_mesh()
    distributed_sharding.draw_as_on_the_cpu(unless=lambda: topology.gpu_index() is not None)
    distributed_sharding.broadcast_state_through(lambda: hardware.device)
    distributed_sharding.download_for_checkpoints()
    if not storages.CAN_RESIZE:
        distributed_sharding.resize_parameters_with(_resize_behind_storage)


def _record_body(name: str, *args: Any, **kwargs: Any) -> Any:
    return kernel_for(op_named(name), "CPU")(*args, **kwargs)


def _resize_behind_storage(tensor: torch.Tensor, nbytes: int) -> None:
    if buffer_of(tensor).layout.nbytes != nbytes:
        resize_buffer(tensor.untyped_storage(), nbytes, tensor.dtype)
