"""The types of a node's results, from PyTorch's meta kernels."""

from collections.abc import Mapping
from typing import Any

import torch

from torch_lazy._torch.dispatch import Op
from torch_lazy._torch.modes import fake_tensors
from torch_lazy.graph.node import Value, map_values


def fake_results(op: Op, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """What the op returns for tensors of the operands' types, as tensors without data."""

    def fake(value: Value) -> torch.Tensor:
        return torch.empty(value.shape, dtype=value.dtype)

    with fake_tensors():
        return op(*map_values(fake, args), **{k: map_values(fake, v) for k, v in kwargs.items()})
