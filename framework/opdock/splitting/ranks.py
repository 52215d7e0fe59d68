"""A graph's tensors as the ranks of a tensor split hold them, and the calls that move them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from opdock import ops
from opdock.graph import Graph, Node
from opdock.ops.base import loaded
from opdock.splitting import shards
from opdock.splitting.base import AllReduce
from opdock.splitting.partition import Partition
from opdock.splitting.shards import Ranges, ShardSpec, narrow, put, size_of
from opdock.storage import Constant, Input, State, Storage, Weight
from opdock.tensor import Tensor


@dataclass(frozen=True)
class Distributed:
    """A storage across the ranks: replicated, sharded by `spec`, or as `partial` sums."""

    parts: Sequence[Storage]
    """What each rank holds."""
    spec: ShardSpec | None = None
    partial: bool = False


class Ranks:
    """Collects each rank's calls, and adds the all-reduces and copies that their operands need."""

    def __init__(self, partition: Partition) -> None:
        self.partition, self.graph = partition, Graph()
        self.ranks = range(len(partition.devices))
        self.storages: dict[Storage, Distributed] = {}
        self.scope = ""
        """That of the graph's call for which calls are being emitted."""
        self._calls: list[Node | AllReduce] = []
        self._waiting: list[list[Node]] = [[] for _ in self.ranks]

    def distributed(self, storage: Storage) -> Distributed:
        """How the ranks hold `storage` at this point of the graph."""
        if storage not in self.storages:
            if isinstance(storage, State) and not storage.pinned:
                parts = self.partition.state_shards(storage)
                held = Distributed(parts, self.partition.spec(storage))
            elif isinstance(storage, Input | Weight | State):
                held = Distributed([storage] * len(self.ranks))
            else:
                held = Distributed(self.temporaries(storage, None))
            self.storages[storage] = held
        return self.storages[storage]

    def temporaries(self, storage: Storage, spec: ShardSpec | None) -> list[Storage]:
        """A new temporary for each rank's part of `storage`."""
        shapes = shards.shard_shapes(storage.shape, spec, len(self.ranks))
        return [Storage(storage.name, storage.dtype, shape) for shape in shapes]

    def replicated(self, view: Tensor, rank: int) -> Tensor:
        """All of `view` on one rank, after an all-reduce or an all-gather if that takes one."""
        held = self.distributed(view.storage)
        if held.partial:
            if len(self.ranks) > 1:
                parts = map(self.graph.tensor, held.parts)
                self.flush().append(
                    AllReduce(dict(zip(self.partition.devices, parts, strict=True)))
                )
            held = self.storages[view.storage] = Distributed(held.parts)
        elif held.spec:
            held = self._all_gather(view.storage, held.parts, held.spec)
            if not isinstance(view.storage, State):
                self.storages[view.storage] = held
        return Tensor(self.graph, held.parts[rank], view.shape, view.strides, view.offset)

    def shard(self, view: Tensor, axis: int, wanted: Ranges, rank: int) -> Tensor:
        """The `wanted` indices along `axis` of `view`, on one rank."""
        if (local := self._local_shard(view, axis, wanted, rank)) is not None:
            return local
        view = self.replicated(view, rank)
        if len(wanted) < 2 or not view.strides[axis]:
            start = wanted[0].start if len(wanted) == 1 else 0
            return narrow(view, axis, range(start, start + size_of(wanted)))
        shape = put(view.shape, axis, size_of(wanted))
        joined = self.graph.tensor(
            Storage(f"a shard of {view.storage.name}", loaded(view.dtype), shape)
        )
        for part, packed in _packed(wanted):
            self.copy(narrow(view, axis, part), narrow(joined, axis, packed), rank)
        return joined

    def copy(self, source: Tensor, target: Tensor, rank: int) -> None:
        self.emit(Node(ops.copy, (), (source,), (target,), {}), rank)

    def emit(self, node: Node, rank: int) -> None:
        device = self.partition.devices[rank]
        self._waiting[rank].append(replace(node, device=device, scope=self.scope))

    def flush(self) -> list[Node | AllReduce]:
        """All calls so far. Between two exchanges, the calls of one rank are consecutive."""
        for calls in self._waiting:
            self._calls += calls
            calls.clear()
        return self._calls

    def _local_shard(self, view: Tensor, axis: int, wanted: Ranges, rank: int) -> Tensor | None:
        """`shard` as a view of the rank's own shard of the storage, if that is enough."""
        storage, held = view.storage, self.distributed(view.storage)
        divisible = isinstance(storage, Weight) and not isinstance(storage, Constant)
        at = held.spec.axis if held.spec else shards.storage_axis(view, axis) if divisible else None
        if at is None or not (along := shards.axis_map(view, at)) or along.axis != axis:
            return None
        if isinstance(storage, Weight):
            part = self.partition.weight_shard(storage, at, wanted)
            return shards.localize(view, along, wanted, part, wanted)
        return held.spec and shards.localize(
            view, along, held.spec.ranges[rank], held.parts[rank], wanted
        )

    def _all_gather(
        self, storage: Storage, parts: Sequence[Storage], spec: ShardSpec
    ) -> Distributed:
        self.flush()
        wholes = [Storage(storage.name, loaded(storage.dtype), storage.shape) for _ in self.ranks]
        for rank, whole in enumerate(map(self.graph.tensor, wholes)):
            for shard, held in zip(map(self.graph.tensor, parts), spec.ranges, strict=True):
                for part, packed in _packed(held):
                    source = narrow(shard, spec.axis, packed)
                    self.copy(source, narrow(whole, spec.axis, part), rank)
        return Distributed(wholes)


def _packed(ranges: Ranges) -> Iterator[tuple[range, range]]:
    """Each range, and where it lies once the gaps between them are closed."""
    done = 0
    for part in ranges:
        yield part, range(done, done := done + len(part))
