"""How near a backend's result must be to the interpreter's."""

import torch


def mismatch(
    got: torch.Tensor, wanted: torch.Tensor, refilled: torch.Tensor, before: torch.Tensor | None
) -> str | None:
    """How `got` differs, if it does.

    `refilled` had other garbage in its allocations: where it is not `wanted`, any value will do.
    """
    rtol, atol = tolerances(wanted, before)
    got, wanted, refilled = map(_comparable, (got, wanted, refilled))
    defined = torch.isclose(wanted, refilled, 0, 0, equal_nan=True)
    close = torch.isclose(got, wanted, rtol, atol, equal_nan=True) if atol else got == wanted
    wrong = (defined & ~close).nonzero()
    if not len(wrong):
        return None
    index = tuple(wrong[0].tolist())
    return (
        f"{len(wrong)} of {wanted.numel()} elements differ; at {list(index)} the backend "
        f"gives {got[index].item()} and the interpreter {wanted[index].item()}"
    )


def tolerances(expected: torch.Tensor, before: torch.Tensor | None) -> tuple[float, float]:
    """Loose enough for sums taken in another order, whose error goes with their largest terms.

    A tensor updated in place from `before` must also have got at least half of its update.
    """
    if not (expected.is_floating_point() or expected.is_complex()):
        return 0, 0
    kind, expected = torch.finfo(expected.dtype), _comparable(expected)
    relative = 1e-8 if kind.bits == 64 else 1e-3 if kind.bits == 32 else 5e-2
    allowed = relative * _largest(expected)
    if before is not None:
        allowed = min(allowed, _largest(expected - _comparable(before)) / 2)
    # Four steps of an 8-bit float would be half of its value, or all of it.
    return kind.eps * (1 if kind.bits == 8 else 4), allowed + relative / 10


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch has no arithmetic on 8-bit floats."""
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def _largest(tensor: torch.Tensor) -> float:
    return float(tensor.abs().nan_to_num(0, 0, 0).max()) if tensor.numel() else 0
