"""For a run of every sample: which cases share a graph, and in what order the graphs go."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

CASES_PER_PIECE = 24
CASES_PER_PACK = 96


class Piece(NamedTuple):
    """Some consecutive cases of one subject."""

    subject: int
    start: int
    stop: int


Pack: TypeAlias = tuple[Piece, ...]


def starts_of(cases: int) -> list[int]:
    return list(range(0, cases or 1, CASES_PER_PIECE))


def packed(cases: Mapping[int, int], starts: Mapping[int, Sequence[int]]) -> list[Pack]:
    """The pieces with those starts, given each subject's number of cases.

    A run may be stopped early, so every subject's first piece goes first. Then the subjects are
    finished from the smallest up: a few have over a thousand cases, all much alike.
    """
    pieces = [
        Piece(subject, start, min(start + CASES_PER_PIECE, cases[subject]))
        for subject, own in starts.items()
        for start in own
    ]
    packs: list[list[Piece]] = []
    room = -1
    for piece in sorted(pieces, key=lambda x: cases[x.subject] if x.start else 0):
        size = piece.stop - piece.start
        if size > room:
            packs.append([])
            room = CASES_PER_PACK
        packs[-1].append(piece)
        room -= size
    return list(map(tuple, packs))
