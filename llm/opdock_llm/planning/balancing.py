"""Counts out consecutive layers to rooms of unlike sizes."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

Sizer: TypeAlias = Callable[[int, int], int]
"""The bytes of the layers `[start:stop]`."""

_AMPLE = 0.5
"""A room that is less full than this is not short of space."""

_Filling: TypeAlias = tuple[list[float], list[int]]


def balanced(size: Sizer, layers: int, rooms: Sequence[float]) -> list[tuple[float, list[int]]]:
    """For each first layer, how to count out the rest so that the fullest room is least full.

    Each entry has that fullness, and the layers in each room. Unless space is short, none is empty.
    """
    # By first layer, for the last few rooms: how full each is, fullest first, and their layers.
    best: dict[int, _Filling] = {layers: ([], [])}
    for room in reversed(rooms):
        options: dict[int, list[_Filling]] = {start: [] for start in range(layers + 1)}
        for stop, (fills, counts) in best.items():
            for start in range(stop + 1):
                fuller = sorted([size(start, stop) / max(room, 1), *fills], reverse=True)
                options[start].append((fuller, [stop - start, *counts]))
        best = {start: min(each, key=_badness) for start, each in options.items()}
    return [(fills[0], counts) for fills, counts in best.values()]


def _badness(filling: _Filling) -> tuple[float, int, list[float]]:
    fills, counts = filling
    return max(fills[0], _AMPLE), counts.count(0), fills
