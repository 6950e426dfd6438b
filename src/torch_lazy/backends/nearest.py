"""Which elements nearest resizing takes. Eager finds them with floats, so rounding decides some."""

import torch


def sources(
    before: int, after: int, scale: float | None, offset: float, real: torch.dtype = torch.float32
) -> list[int]:
    """For each position along a resized axis, the one that it is taken from."""
    step = torch.tensor(1 / scale if scale else before / after, dtype=real, device="cpu")
    places = (torch.arange(after, dtype=real, device="cpu") + offset) * step
    return places.float().long().clamp(max=before - 1).tolist()


def needs_float64(before: int, after: int, scale: float | None, offset: float) -> bool:
    """Whether it matters that one of eager's kernels has float64 positions for float64 pixels."""
    axis = before, after, scale, offset
    return sources(*axis) != sources(*axis, torch.float64)
