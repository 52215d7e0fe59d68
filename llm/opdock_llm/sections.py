"""A model as a row of sections that devices can share: its embedding, each layer and its head."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

from opdock import Graph, Pipeline, State, Weight

_LAYER = re.compile(r"(?:^|\.)(?:blk|layers)\.(\d{1,9})\.")
"""In the name of a weight, as GGUF and Hugging Face have it."""
_AMPLE = 0.5
"""A room that is less full than this is not short of space."""

_Filling: TypeAlias = tuple[list[float], list[int]]


@dataclass(frozen=True)
class Sections:
    storages: Sequence[Sequence[Weight | State]]
    """What each uses. A tied embedding is in two, and so is a cache that two layers read."""

    @classmethod
    def of(cls, graph: Graph, layers: int) -> Self:
        """A section lasts from the first use of one of its weights to that of the next one's."""
        used: list[dict[Weight | State, None]] = [{} for _ in range(layers + 2)]
        at = 0
        for node in graph.nodes:
            kept = [t.storage for t in node.tensors() if isinstance(t.storage, Weight | State)]
            kept = [storage for storage in kept if storage.shared]
            for weight in (storage for storage in kept if isinstance(storage, Weight)):
                found = _LAYER.search(weight.name)
                at = max(at, min(int(found[1]) + 1, layers)) if found else at + (at == layers)
            used[at].update(dict.fromkeys(kept))
        return cls([tuple(each) for each in used])

    def pipeline(self, owners: Sequence[int]) -> Pipeline:
        """Given each layer's device. The embedding goes with the first, the head with the last."""
        homes: dict[Weight | State, dict[int, None]] = {}
        for storages, device in zip(self.storages, [owners[0], *owners, owners[-1]], strict=True):
            for storage in storages:
                homes.setdefault(storage, {})[device] = None
        return Pipeline(list(dict.fromkeys(owners)), homes.items())

    def sizer(self, size: Callable[[Weight | State], int], head: int) -> Callable[[int, int], int]:
        """The bytes of the layers `[start:stop]`, with the ends that go with them."""
        first, *layers, last = self.storages
        seen: set[Weight | State] = set()
        totals = [0]
        for storages in layers:
            totals.append(totals[-1] + sum(size(x) for x in storages if x not in seen))
            seen.update(storages)
        opening, closing = sum(map(size, first)), sum(map(size, last)) + head
        tied = sum(size(storage) for storage in first if storage in last)

        def between(start: int, stop: int) -> int:
            opens, closes = start == 0, stop == len(layers)
            ends = opens * opening + closes * closing - (opens and closes) * tied
            return totals[stop] - totals[start] + ends if stop > start else 0

        return between


def balanced(
    size: Callable[[int, int], int], layers: int, rooms: Sequence[float]
) -> list[tuple[float, list[int]]]:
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
