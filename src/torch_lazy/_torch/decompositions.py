"""PyTorch's definitions of ops in terms of simpler ones."""

from collections.abc import Callable
from typing import Any

import torch._refs  # noqa: F401  Importing it fills the table.
from torch._decomp import decomposition_table

from torch_lazy._torch.dispatch import Op, schema_of


def functional_decompositions() -> dict[Op, Callable[..., Any]]:
    """Every one for a pure ATen op. `torch.export`'s public table stops at the Core ATen set."""
    return {
        op: function
        for op, function in decomposition_table.items()
        if isinstance(op, Op) and op.namespace == "aten" and not schema_of(op).is_mutable
    }
