"""The types of a node's results, from PyTorch's meta kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_lazy._torch.dispatch import Op
from torch_lazy._torch.modes import fake_tensors
from torch_lazy.graph.node import Value, map_values, values_in
from torch_lazy.graph.sizes import NotPolynomial, Size, map_sizes, sizes_at

device = torch.device("cpu")
"""The hardware. A norm's statistics, for one, have other types on a GPU."""


def fake_results(
    op: Op, args: tuple[Any, ...], kwargs: Mapping[str, Any], sizes: Sequence[int] = ()
) -> Any:
    """What the op returns for tensors of the operands' types, as tensors without data."""

    def fake(value: Value) -> torch.Tensor:
        return torch.empty(sizes_at(value.shape, sizes), dtype=value.dtype, device=device)

    with fake_tensors():
        args, keywords = map_values(fake, sizes_at((args, [*kwargs.values()]), sizes))
        return op(*args, **dict(zip(kwargs, keywords, strict=True)))


def result_types(
    op: Op, args: tuple[Any, ...], kwargs: Mapping[str, Any], examples: Sequence[int]
) -> Any:
    """Nested things with the results' dtypes and shapes.

    A symbolic dimension must be one of the operands'; two trials with other values tell which.
    """
    arguments = (args, [*kwargs.values()])
    known: list[Size] = []
    map_sizes(known.append, (arguments, [value.shape for value in values_in(arguments)]))
    if not known:
        return fake_results(op, args, kwargs)
    trials = examples, [value + 101 + 42 * i * i for i, value in enumerate(examples)]
    sizes = {tuple(size.at(values) for values in trials): size for size in known}

    def dimension(first: int, second: int) -> Any:
        if first != second and (first, second) not in sizes:
            raise NotPolynomial(f"a size of the result of {op} is none of its operands'")
        return first if first == second else sizes[first, second]

    def merge(first: Any, second: Any) -> Any:
        if isinstance(first, (tuple, list)):
            return tuple(map(merge, first, second))
        if first is None:
            return None
        return Value(-1, first.dtype, tuple(map(dimension, first.shape, second.shape)))

    return merge(*(fake_results(op, args, kwargs, values) for values in trials))
