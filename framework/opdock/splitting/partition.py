"""The shards of weights and state that each device holds under tensor parallelism."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from opdock.graph import Node
from opdock.splitting.regions import Balancer, ShardPlanner, shardable
from opdock.splitting.shards import Ranges, ShardSpec, by_rows, shard_shapes, weight_shard
from opdock.storage import State, Storage, Weight


class Partition:
    """How each weight and state is sharded. It is decided once, and holds for every graph."""

    def __init__(self, shares: Sequence[float], homes: Iterable[tuple[Weight, int]]) -> None:
        self.devices = [device for device, share in enumerate(shares) if share]
        """The devices whose share is not 0. A *rank* is an index into this list."""
        self._balancer = Balancer([shares[device] for device in self.devices])
        self._homes: WeakKeyDictionary[Storage, int] = WeakKeyDictionary(homes)
        self._specs: WeakKeyDictionary[Storage, ShardSpec | None] = WeakKeyDictionary()
        self._states: WeakKeyDictionary[State, list[State]] = WeakKeyDictionary()
        self._weights: dict[tuple[Weight, int, Ranges], Weight] = {}

    def decide(self, nodes: Sequence[Node]) -> None:
        """Shard what these calls are the first to use. A table's segments follow its first."""
        nodes = [node for node in nodes if self.home(node) is None]
        if any(storage not in self._specs for node in nodes for storage in shardable(node)):
            ShardPlanner(self._specs, self._balancer).decide(nodes)
        for first, *rest in (table for node in nodes for table in node.tables):
            if isinstance(first.storage, State):
                for segment in rest:
                    self._specs.setdefault(segment.storage, self.spec(first.storage))

    def home(self, node: Node) -> int | None:
        """The one device that runs a call, if it has a weight that stays whole and no state."""
        if not self._homes or any(isinstance(x.storage, State) for x in node.tensors()):
            return None
        return next(
            (self._homes[x.storage] for x in node.reads() if x.storage in self._homes), None
        )

    def spec(self, storage: Weight | State) -> ShardSpec | None:
        """How `storage` is sharded, or None if it is replicated.

        Asking before any graph has used it makes it replicated for good.
        """
        return self._specs.setdefault(storage, None)

    def rows(self, count: int) -> tuple[Ranges, ...]:
        """Each rank's share of that many rows."""
        return by_rows(count, self._balancer.shares.tolist()).ranges

    def state_shards(self, state: State) -> list[State]:
        if state not in self._states:
            shapes = shard_shapes(state.shape, self.spec(state), len(self.devices))
            pairs = zip(shapes, self.devices, strict=True)
            self._states[state] = [replace(state, shape=x, device=device) for x, device in pairs]
        return self._states[state]

    def weight_shard(self, weight: Weight, axis: int, held: Ranges) -> Weight:
        """A shard of `weight`. Every graph gets the same object, so that a device loads it once."""
        if held == (range(weight.shape[axis]),):
            return weight
        if (key := (weight, axis, held)) not in self._weights:
            self._weights[key] = weight_shard(*key)
        return self._weights[key]
