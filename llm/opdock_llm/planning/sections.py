"""A model as a row of sections that devices can share: its embedding, each layer and its head."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from opdock import Graph, Pipeline, State, Weight
from opdock_llm.planning.balancing import Sizer

_LAYER = re.compile(r"(?:^|\.)(?:blk|layers?)\.(\d{1,9})\.")
"""Finds the layer's index in the name of a weight, as GGUF and Hugging Face write it."""


@dataclass(frozen=True)
class Sections:
    storages: Sequence[Sequence[Weight | State]]
    """What each section uses. A tied embedding is in two, as is a cache that two layers read."""
    movable: Sequence[Weight]
    """The weights that may leave their layer: all but those that a call uses along with state."""

    @classmethod
    def of(cls, graph: Graph, layers: int) -> Self:
        """A section lasts from the first use of one of its weights to that of the next one's."""
        used: list[dict[Weight | State, None]] = [{} for _ in range(layers + 2)]
        at, beside_state = 0, set[Weight | State]()
        for node in graph.nodes:
            kept = [t.storage for t in node.tensors() if isinstance(t.storage, Weight | State)]
            kept = [storage for storage in kept if storage.shared]
            for weight in (storage for storage in kept if isinstance(storage, Weight)):
                found = _LAYER.search(weight.name)
                at = max(at, min(int(found[1]) + 1, layers)) if found else at + (at == layers)
            used[at].update(dict.fromkeys(kept))
            if any(isinstance(storage, State) for storage in kept):
                beside_state.update(kept)
        weights = dict.fromkeys(x for each in used for x in each if isinstance(x, Weight))
        return cls([tuple(each) for each in used], [x for x in weights if x not in beside_state])

    def pipeline(
        self,
        owners: Sequence[int],
        keeper: Callable[[State, int], int],
        overridden: Mapping[Weight, int],
    ) -> Pipeline:
        """The split for each layer's device. The embedding and the head go with the ends.

        `keeper` gives the device of a state, from that of its layer. `overridden` has the
        weights whose device is not decided by their layer.
        """
        homes: dict[Weight | State, dict[int, None]] = {}
        for storages, device in zip(self.storages, [owners[0], *owners, owners[-1]], strict=True):
            for storage in storages:
                if isinstance(storage, State):
                    home = keeper(storage, device)
                else:
                    home = overridden.get(storage, device)
                homes.setdefault(storage, {})[home] = None
        order = dict.fromkeys([*owners, *(at for devices in homes.values() for at in devices)])
        return Pipeline(list(order), homes.items())

    def sizer(self, size: Callable[[Weight | State], int], head: int) -> Sizer:
        """Counts the ends with their layers, and `head` more bytes with the last."""
        first, *layers, last = map(set, self.storages)
        layers[0] |= first
        layers[-1] |= last
        sizes = {storage: size(storage) for storages in layers for storage in storages}
        totals = {}
        for start in range(len(layers)):
            total, held = 0, set[Weight | State]()
            for stop, storages in enumerate(layers[start:], start + 1):
                total += sum(sizes[storage] for storage in storages - held)
                held |= storages
                totals[start, stop] = total + head * (stop == len(layers))
        return lambda start, stop: totals.get((start, stop), 0)
