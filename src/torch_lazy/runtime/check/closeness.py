"""How far a result is from the interpreter's."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from torch_lazy.runtime.execute.stash import PIECE, on_host, pieces_of, same_bytes

_RELATIVE = {64: 1e-10, 32: 1e-4, 16: 1e-2, 8: 0.0}
"""By a float's bits: what sums in another order and other approximations commonly change."""

_SAMPLES = 1024


class Distance(NamedTuple):
    """In tolerances, so that an element whose error is above 1 is suspect."""

    worst: float = 0.0
    total: float = 0.0


def distance(
    got: Iterable[torch.Tensor], wanted: torch.Tensor, before: Iterable[torch.Tensor] | None
) -> Distance:
    """`got` is in pieces, as is what the buffer held `before` if it was updated in place."""
    worst = total = 0.0
    for _, _, errors in _errors(got, wanted, before):
        worst, total = max(worst, float(errors.max())), total + float(errors.sum())
    return Distance(worst, total)


def describe(
    got: Iterable[torch.Tensor], wanted: torch.Tensor, before: Iterable[torch.Tensor] | None
) -> str:
    count, worst, example = 0, 0.0, ""
    for first, piece, errors in _errors(got, wanted, before):
        count += int((errors > 1).sum())
        if float(errors.max()) > worst:
            worst, place = float(errors.max()), int(errors.argmax())
            axes = zip(wanted.shape, wanted.stride(), strict=True)
            index = [(first + place) // max(stride, 1) % size for size, stride in axes]
            example = (
                f"at {index} the backend gives {piece[place].item()} "
                f"and the interpreter {wanted[tuple(index)].item()}"
            )
    return f"{count} of {wanted.numel()} elements differ; {example}"


def tolerances(wanted: torch.Tensor, before: torch.Tensor | None) -> tuple[float, float]:
    """About the same measure, as `torch.testing.assert_close` takes it."""
    if not (wanted.is_floating_point() or wanted.is_complex()) or not wanted.numel():
        return 0, 0
    kind, values = torch.finfo(wanted.dtype), _widened(wanted.flatten())
    change = values if before is None else values - _widened(before.flatten())
    relative = _RELATIVE[kind.bits]
    typical = min(_typical(values), _typical(change))
    return _rounding(kind) + (relative if before is None else 0), relative * typical


def _errors(
    got: Iterable[torch.Tensor], wanted: torch.Tensor, before: Iterable[torch.Tensor] | None
) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    """For each piece that differs at all: where it starts, the piece, and each element's error."""
    olds = itertools.repeat(None) if before is None else before
    pieces = zip(on_host(got), on_host(pieces_of(wanted)), olds, strict=False)
    for i, (piece, right, old) in enumerate(pieces):
        if not same_bytes(piece, right):
            yield i * PIECE, piece, _errors_in(piece, right, old)


def _errors_in(got: torch.Tensor, wanted: torch.Tensor, old: torch.Tensor | None) -> torch.Tensor:
    if not (wanted.is_floating_point() or wanted.is_complex()):
        return (got != wanted) * 2.0
    kind = torch.finfo(wanted.dtype)
    got, wanted = _widened(got), _widened(wanted)
    size = wanted.abs()
    # A sum's error goes with its terms, which the other elements hint at.
    scale, typical = size, _typical(size)
    if old is not None:  # A wrong update must not hide behind a large weight.
        change = (wanted - _widened(old)).abs().nan_to_num_(0, 0)
        if (typical_change := _typical(change)) < typical:
            scale, typical = change, typical_change
    allowed = (scale + typical).mul_(_RELATIVE[kind.bits]).add_(size, alpha=_rounding(kind))
    errors = (got - wanted).abs().div_(allowed.add_(kind.smallest_normal))
    if not math.isfinite(errors.sum()):
        same = (got == wanted) | (got.isnan() & wanted.isnan())
        errors = errors.nan_to_num_(math.inf, math.inf).masked_fill_(same, 0)
    return errors


def _rounding(kind: torch.finfo) -> float:
    """Two steps of an 8-bit float would be up to half of its value."""
    return kind.eps * (1 if kind.bits == 8 else 2)


def _widened(piece: torch.Tensor) -> torch.Tensor:
    if piece.is_complex():
        return piece.to(torch.promote_types(piece.dtype, torch.complex64))
    return piece.float() if piece.itemsize < 4 else piece


def _typical(piece: torch.Tensor) -> float:
    """A size that nine tenths exceed, so a mask's huge values do not count. Nor do zeros."""
    sample = piece[:: len(piece) // _SAMPLES | 1].abs()
    sample = sample[(sample > 0) & (sample < math.inf)]
    return float(sample.kthvalue(len(sample) // 10 + 1).values) if len(sample) else 0.0
