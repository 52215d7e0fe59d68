"""A graph's tensors as the devices of a tensor split have them, and the calls that move them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from opdock import ops
from opdock.graph import Graph, Node
from opdock.ops.base import loaded
from opdock.splitting import cuts
from opdock.splitting.base import AllReduce
from opdock.splitting.cuts import Cut, Runs, narrow, put, size_of
from opdock.splitting.partition import Partition
from opdock.storage import Constant, Input, State, Storage, Weight
from opdock.tensor import Tensor


@dataclass(frozen=True)
class Held:
    """A storage as the devices have it: whole on each, cut, or as terms yet to be added."""

    parts: Sequence[Storage]
    cut: Cut | None = None
    partial: bool = False


class Ranks:
    """Collects each device's calls, and gives it any operand, after the exchanges that takes."""

    def __init__(self, partition: Partition) -> None:
        self.partition, self.graph = partition, Graph()
        self.ranks = range(len(partition.devices))
        self.held: dict[Storage, Held] = {}
        self._calls: list[Node | AllReduce] = []
        self._waiting: list[list[Node]] = [[] for _ in self.ranks]

    def holding(self, storage: Storage) -> Held:
        if storage not in self.held:
            if isinstance(storage, State) and not storage.pinned:
                held = Held(self.partition.state_parts(storage), self.partition.cut(storage))
            elif isinstance(storage, Input | Weight | State):
                held = Held([storage] * len(self.ranks))
            else:
                held = Held(self.temporary(storage, None))
            self.held[storage] = held
        return self.held[storage]

    def temporary(self, storage: Storage, cut: Cut | None) -> list[Storage]:
        shapes = cuts.part_shapes(storage.shape, cut, len(self.ranks))
        return [Storage(storage.name, storage.dtype, shape) for shape in shapes]

    def whole(self, view: Tensor, rank: int) -> Tensor:
        held = self.holding(view.storage)
        if held.partial:
            if len(self.ranks) > 1:
                parts = map(self.graph.tensor, held.parts)
                self.flush().append(
                    AllReduce(dict(zip(self.partition.devices, parts, strict=True)))
                )
            held = self.held[view.storage] = Held(held.parts)
        elif held.cut:
            held = self._gather(view.storage, held.parts, held.cut)
            if not isinstance(view.storage, State):
                self.held[view.storage] = held
        return Tensor(self.graph, held.parts[rank], view.shape, view.strides, view.offset)

    def part(self, view: Tensor, axis: int, wanted: Runs, rank: int) -> Tensor:
        """The `wanted` indices along `axis` of `view`, on one device."""
        if local := self._own_part(view, axis, wanted, rank):
            return local
        view = self.whole(view, rank)
        if len(wanted) < 2 or not view.strides[axis]:
            start = wanted[0].start if len(wanted) == 1 else 0
            return narrow(view, axis, range(start, start + size_of(wanted)))
        shape = put(view.shape, axis, size_of(wanted))
        joined = self.graph.tensor(
            Storage(f"part of {view.storage.name}", loaded(view.dtype), shape)
        )
        for run, packed in _packed(wanted):
            self.copy(narrow(view, axis, run), narrow(joined, axis, packed), rank)
        return joined

    def copy(self, source: Tensor, target: Tensor, rank: int) -> None:
        self.emit(Node(ops.copy, (), (source,), (target,), {}), rank)

    def emit(self, node: Node, rank: int) -> None:
        self._waiting[rank].append(replace(node, device=self.partition.devices[rank]))

    def flush(self) -> list[Node | AllReduce]:
        """All calls so far. Between two exchanges, those of one device are together."""
        for calls in self._waiting:
            self._calls += calls
            calls.clear()
        return self._calls

    def _own_part(self, view: Tensor, axis: int, wanted: Runs, rank: int) -> Tensor | None:
        """The same, where the device needs no more of the storage than its part."""
        storage, held = view.storage, self.holding(view.storage)
        divisible = isinstance(storage, Weight) and not isinstance(storage, Constant)
        at = held.cut.axis if held.cut else cuts.storage_axis(view, axis) if divisible else None
        if at is None or not (along := cuts.trace(view, at)) or along.axis != axis:
            return None
        if isinstance(storage, Weight):
            part = self.partition.weight_part(storage, at, wanted)
            return cuts.localize(view, along, wanted, part, wanted)
        return held.cut and cuts.localize(
            view, along, held.cut.held[rank], held.parts[rank], wanted
        )

    def _gather(self, storage: Storage, parts: Sequence[Storage], cut: Cut) -> Held:
        self.flush()
        wholes = [Storage(storage.name, loaded(storage.dtype), storage.shape) for _ in self.ranks]
        for rank, whole in enumerate(map(self.graph.tensor, wholes)):
            for part, held in zip(map(self.graph.tensor, parts), cut.held, strict=True):
                for run, packed in _packed(held):
                    self.copy(narrow(part, cut.axis, packed), narrow(whole, cut.axis, run), rank)
        return Held(wholes)


def _packed(runs: Runs) -> Iterator[tuple[range, range]]:
    """Each run, and where it lies once the gaps are closed."""
    done = 0
    for run in runs:
        yield run, range(done, done := done + len(run))
