"""Where FSDP2, DTensor and checkpoints assume that a device is the CPU or PyTorch's accelerator.

Each patch waits until its module is imported, since they take a second to import.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from torch_lazy._torch.imports import rebind, when_imported

_FSDP = "torch.distributed.fsdp._fully_shard"

# Their CPU kernels are Python functions made of ATen ops, so they serve any device.
PACKING_OPS = ("fsdp::all_gather_copy_in", "fsdp::chunk_cat", "fsdp::split_with_sizes_copy")


def default_to_lazy_mesh() -> None:
    """Given no mesh, `fully_shard` would move lazy parameters to the accelerator or the CPU."""
    call = threading.local()

    def patch(module: Any) -> None:
        validate, default_mesh = module._validate_module, module._init_default_mesh

        # The function that makes the mesh is not given the model; the one called before it is.
        def note_device(model: torch.nn.Module | list[torch.nn.Module], *args: Any) -> Any:
            result = validate(model, *args)
            models = model if isinstance(model, list) else [model]
            call.is_lazy = any(p.device.type == "lazy" for x in models for p in x.parameters())
            return result

        def mesh_for_model() -> Any:
            if not call.is_lazy:
                return default_mesh()
            if not dist.is_initialized():
                dist.init_process_group()
            return dist.device_mesh.init_device_mesh("lazy", (dist.get_world_size(),))

        module._validate_module, module._init_default_mesh = note_device, mesh_for_model

    when_imported(f"{_FSDP}._fully_shard", patch)


def resize_parameters_with(resize: Callable[[torch.Tensor, int], None]) -> None:
    """FSDP2 frees a gathered parameter by resizing its storage, which torch 2.11 cannot do."""

    def patch(module: Any) -> None:
        alloc, free = module.alloc_storage, module.free_storage
        rebind(alloc, lambda x: resize(x, x.nbytes) if x.device.type == "lazy" else alloc(x))
        rebind(free, lambda x: resize(x, 0) if x.device.type == "lazy" else free(x))

    when_imported(f"{_FSDP}._fsdp_param", patch)


def draw_as_on_the_cpu(unless: Callable[[], bool]) -> None:
    """DTensor takes the generator of any device but the CPU for Philox, and edits its state."""

    def patch(module: Any) -> None:
        original = module.is_rng_supported_mesh

        def is_supported(device_mesh: Any) -> bool:
            if device_mesh.device_type == "lazy" and not unless():
                return False
            return bool(original(device_mesh))

        module.is_rng_supported_mesh = is_supported

    when_imported("torch.distributed.tensor._random", patch)


def broadcast_state_through(hardware: Callable[[], torch.device]) -> None:
    """A full state dict for a device that the group does not list would be sent from a GPU."""

    def patch(module: Any) -> None:
        broadcast, distribute = module._broadcast_tensors, module._distribute_tensors
        call = threading.local()

        def from_hardware(full: Any, local: Any, keys: Any, device: Any, pg: Any = None) -> None:
            call.lazy = device if device.type == "lazy" else None
            try:
                broadcast(full, local, keys, hardware() if call.lazy else device, pg)
            finally:
                call.lazy = None

        # The last thing that `broadcast` does.
        def to_lazy(local: Any, keys: Any, device: Any, pg: Any = None) -> None:
            if lazy := getattr(call, "lazy", None):
                for key in filter(local.__contains__, keys):
                    state = local[key]
                    is_pair = isinstance(state, tuple)
                    local[key] = (state[0], state[1].to(lazy)) if is_pair else state.to(lazy)
            distribute(local, keys, lazy or device, pg)

        module._broadcast_tensors, module._distribute_tensors = from_hardware, to_lazy

    when_imported("torch.distributed._state_dict_utils", patch)


def download_for_checkpoints() -> None:
    """On a machine with a GPU, `dcp.save` picks a loader that moves only CUDA tensors."""

    def patch(module: Any) -> None:
        original = module._OverlappingCpuLoader.__init__

        def init(loader: Any, resolve_fun: Any, *args: Any, **kwargs: Any) -> None:
            def resolve(item: Any) -> torch.Tensor:
                tensor = resolve_fun(item)
                return tensor.cpu() if tensor.device.type == "lazy" else tensor

            original(loader, resolve, *args, **kwargs)

        module._OverlappingCpuLoader.__init__ = init

    when_imported("torch.distributed.checkpoint.filesystem", patch)
