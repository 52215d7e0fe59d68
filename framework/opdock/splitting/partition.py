"""The parts of weights and state that each device has under tensor parallelism, for all graphs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from opdock.graph import Node
from opdock.splitting.cuts import Cut, Runs, by_rows, part_shapes, weight_part
from opdock.splitting.regions import Dealer, Survey, subjects
from opdock.storage import State, Storage, Weight


class Partition:
    def __init__(self, shares: Sequence[float]) -> None:
        self.devices = [device for device, share in enumerate(shares) if share]
        """Those that take part. A *rank* is a place in this list."""
        self._dealer = Dealer([shares[device] for device in self.devices])
        self._cuts: WeakKeyDictionary[Storage, Cut | None] = WeakKeyDictionary()
        self._states: WeakKeyDictionary[State, list[State]] = WeakKeyDictionary()
        self._weights: dict[tuple[Weight, int, Runs], Weight] = {}

    def decide(self, nodes: Sequence[Node]) -> None:
        """Cut what these calls are the first to use. A table's segments follow its first."""
        if any(storage not in self._cuts for node in nodes for storage in subjects(node)):
            Survey(self._cuts, self._dealer).decide(nodes)
        for first, *rest in (table for node in nodes for table in node.tables):
            if isinstance(first.storage, State):
                for segment in rest:
                    self._cuts.setdefault(segment.storage, self.cut(first.storage))

    def cut(self, storage: Weight | State) -> Cut | None:
        """None if it is whole, as is whatever is asked about before a graph has used it."""
        return self._cuts.setdefault(storage, None)

    def rows(self, count: int) -> tuple[Runs, ...]:
        """Each rank's stretch of that many rows."""
        return by_rows(count, self._dealer.shares.tolist()).held

    def state_parts(self, state: State) -> list[State]:
        if state not in self._states:
            shapes = part_shapes(state.shape, self.cut(state), len(self.devices))
            pairs = zip(shapes, self.devices, strict=True)
            self._states[state] = [replace(state, shape=x, device=device) for x, device in pairs]
        return self._states[state]

    def weight_part(self, weight: Weight, axis: int, held: Runs) -> Weight:
        """The same object for each graph, so that a device loads it once."""
        if held == (range(weight.shape[axis]),):
            return weight
        if (key := (weight, axis, held)) not in self._weights:
            self._weights[key] = weight_part(*key)
        return self._weights[key]
