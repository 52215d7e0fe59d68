"""A model as a row of sections that devices can share: its embedding, each layer and its head."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from opdock import Graph, Pipeline, State, Weight
from opdock_llm.balancing import Sizer

_LAYER = re.compile(r"(?:^|\.)(?:blk|layers)\.(\d{1,9})\.")
"""In the name of a weight, as GGUF and Hugging Face have it."""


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

    def sizer(self, size: Callable[[Weight | State], int], head: int) -> Sizer:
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
