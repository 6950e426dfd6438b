"""One small program, and giving it the same inputs on either device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torch_lazy.memory import hardware

CPU = torch.device("cpu")


@dataclass(frozen=True, slots=True)
class Case:
    label: str
    dtype: torch.dtype | None
    """None for an error sample, which chooses its own."""
    inputs: Any
    """Nested lists, tuples and dicts, with CPU tensors among the leaves."""
    program: Callable[[Any, torch.device], Any]
    """From the inputs, placed on a device, to whatever is to be compared."""
    has_values: bool = True
    """False where results are uninitialised, so that only their layouts can be compared."""
    on_device: bool = True
    """False where some results belong on the CPU."""
    error: str | None = None
    """For an error sample, a pattern in the message."""

    def run_in_eager(self, inputs: Any = None) -> Any:
        return self.run(hardware.device, inputs)

    def run(self, device: torch.device, inputs: Any = None) -> Any:
        """The program's results, and its inputs afterwards."""
        placed = place(self.inputs if inputs is None else inputs, device)
        torch.default_generator.manual_seed(0)
        if hardware.on_gpu:
            torch.cuda.manual_seed_all(0)
        return {"result": self.program(placed, device), "input": placed}


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(function, item) for item in tree)
    if type(tree) is dict:
        return {key: map_leaves(function, item) for key, item in tree.items()}
    return function(tree)


def leaves(tree: Any, path: str = "") -> dict[str, Any]:
    """Each leaf by its path, such as "result[0]"."""
    if isinstance(tree, (list, tuple)):
        parts = [leaves(item, f"{path}[{i}]") for i, item in enumerate(tree)]
    elif isinstance(tree, dict):
        parts = [leaves(item, f"{path}.{key}".lstrip(".")) for key, item in tree.items()]
    else:
        return {path: tree}
    return {key: leaf for part in parts for key, leaf in part.items()}


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(tree).values() if isinstance(leaf, torch.Tensor)]


def place(tree: Any, device: torch.device) -> Any:
    """A copy on `device` that keeps strides, offsets, identity and shared storage."""
    storages: dict[tuple[int, torch.dtype], torch.Tensor] = {}
    copies: dict[int, torch.Tensor] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout is not torch.strided or not tensor.numel():
            return tensor.detach().to(device, copy=True)
        key = tensor.untyped_storage().data_ptr(), tensor.dtype
        if key not in storages:
            whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
            if tensor.is_contiguous() and tensor.numel() == whole.numel():
                whole = whole.view(tensor.shape)
            storages[key] = whole.to(device, copy=True)
        window = storages[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return (window.conj() if tensor.is_conj() else window).detach()

    def move(leaf: Any) -> Any:
        if isinstance(leaf, (str, torch.device)) and str(leaf) == "cpu":
            return device
        if not isinstance(leaf, torch.Tensor) or not leaf.is_cpu:
            return leaf
        if id(leaf) not in copies:
            copies[id(leaf)] = copy(leaf).requires_grad_(leaf.requires_grad)
        return copies[id(leaf)]

    return map_leaves(move, tree)


def fixed_like(tensor: torch.Tensor, seed: int = 0) -> torch.Tensor:
    """Values that depend on nothing but the shape and seed, and are exact in every float type."""
    generator = torch.Generator().manual_seed(seed)
    real, imag = torch.randint(-32, 33, (2, *tensor.shape), generator=generator) / 32
    values = torch.complex(real, imag) if tensor.is_complex() else real
    return values.to(tensor.dtype, copy=True).to(tensor.device)


def gradients(outputs: Any, inputs: Any) -> Any:
    """The inputs' gradients for fixed gradients of the outputs."""
    ends = [each for each in tensors_in(outputs) if each.requires_grad]
    starts = [each for each in tensors_in(inputs) if each.requires_grad]
    if not ends or not starts:
        return ()
    weights = [fixed_like(end, seed) for seed, end in enumerate(ends)]
    return torch.autograd.grad(ends, starts, weights, allow_unused=True)
