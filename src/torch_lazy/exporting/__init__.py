"""`export`: one call, as a program that runs where torch_lazy is not installed.

Imports `device` and the packages that it imports.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch_lazy.backends.registry import get_backend
from torch_lazy.exporting import recording, to_torch

_FORMATS = "torch", "stablehlo"


def export(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    format: str = "torch",
) -> Any:
    """Record one call of a function or a module on the lazy device, and change none of its tensors.

    Gives a `torch.export.ExportedProgram` on the CPU, or for "stablehlo" a `jax.export.Exported`.
    Other tensors that the call reads become the program's state, and its writes to them mutations.
    """
    if format not in _FORMATS:
        raise ValueError(f"{format!r} is not a format; choose from 'torch', 'stablehlo'")
    if not isinstance(args, (tuple, list)):
        raise TypeError(
            f"args must be a tuple of the call's arguments, not a {type(args).__name__}"
        )
    if format == "torch":
        return to_torch.convert(recording.record(fn, tuple(args), dict(kwargs or {}), False))
    backend = get_backend("xla")
    from torch_lazy.exporting import to_stablehlo

    return to_stablehlo.convert(
        recording.record(fn, tuple(args), dict(kwargs or {}), True), backend
    )
