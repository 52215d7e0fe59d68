"""Decides how weights and state are sharded, from how a graph uses them.

A column-parallel matmul opens a *region*, in which tensors are sharded as its weight's rows are. A
row-parallel matmul, which sums along the sharded axis, closes it. In between, each call ties
together the positions that one of its slices uses, and the closing weight ties those of each block.
What ends up tied is a *unit*, such as a KV head with its queries, or a block of FFN columns. Ranks
get whole units. A region is replicated if any call in it needs all of the sharded axis, as a norm
does.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, MutableMapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from opdock.dtypes import Array
from opdock.graph import Node
from opdock.ops.sharding import ShardAxis
from opdock.splitting.shards import (
    ShardSpec,
    apportion,
    axis_map,
    by_rows,
    mask_of,
    ranges_of,
    storage_axis,
)
from opdock.splitting.slicing import Slicing, column_parallel, operands, slicing_along, used_by
from opdock.storage import State, Storage, Weight
from opdock.tensor import Tensor


@dataclass(eq=False)
class _Axis:
    """The positions of a sharded axis, or the slices of a call."""

    extent: int
    region: _Region = field(init=False)
    holders: Array | None = None
    """`[extent, ranks]`: whether each rank holds each position. None until that is decided."""

    def __post_init__(self) -> None:
        self.region = _Region([self])


@dataclass(eq=False)
class _Region:
    """Axes that must be sharded alike."""

    axes: list[_Axis]
    ties: list[tuple[_Axis, _Axis, Array]] = field(default_factory=list)
    """In `(a, b, to)`, position `i` of `a` goes to the same rank as positions `to[i]` of `b`."""
    sums: list[_Axis] = field(default_factory=list)
    """The slices of the row-parallel calls that close it, in graph order, once all is merged."""
    limits: list[tuple[_Axis, Array]] = field(default_factory=list)
    """Slices that read state which is sharded already, with `[slices, ranks]` of who holds it."""
    readers: list[tuple[_Axis, _Axis, Array]] = field(default_factory=list)
    """Like `ties`, for slices of another region, whose ranks each get a copy of what they read."""
    kind: set[str] = field(default_factory=set)
    """The names of its ops that have tables. Regions of one kind are balanced together."""
    replicated: bool = False

    def merge(self, other: _Region) -> None:
        """The larger takes in the smaller, so that no axis moves more than log n times."""
        if other is self:
            return
        small, large = sorted((other, self), key=lambda region: len(region.axes))
        for axis in small.axes:
            axis.region = large
        large.axes += small.axes
        large.ties += small.ties
        large.limits += small.limits
        large.readers += small.readers
        large.kind |= small.kind
        large.replicated |= small.replicated

    def units(self) -> dict[_Axis, Array]:
        """The unit of each position, as a number that rises along the row-parallel slices."""
        order = list(dict.fromkeys([*self.sums, *self.axes]))
        edges = np.cumsum([0, *(axis.extent for axis in order)])
        start = dict(zip(order, edges.tolist(), strict=False))
        left = [start[a] + np.arange(a.extent).repeat(to.shape[1]) for a, _, to in self.ties]
        right = [start[b] + to.reshape(-1) for _, b, to in self.ties]
        labels = _components(int(edges[-1]), np.concatenate(left), np.concatenate(right))
        return {axis: labels[start[axis] :][: axis.extent] for axis in order}


class Balancer:
    """Assigns units to ranks. What a rank loses to rounding in one region, it gets in the next."""

    def __init__(self, shares: Sequence[float]) -> None:
        self.shares = np.array(shares) / sum(shares)
        self._owed: dict[Hashable, Array] = defaultdict(lambda: np.zeros(len(shares)))

    def assign(self, kind: Hashable, allowed: Array) -> Array:
        """A rank for each unit, given `[units, ranks]` of the ranks that can take it."""
        owed = self._owed[kind, len(allowed)]
        owed += self.shares * len(allowed)
        if allowed.all():
            counts = apportion(owed.tolist(), len(allowed))
            owed -= counts
            return np.arange(len(owed)).repeat(counts)
        owners = np.empty(len(allowed), int)
        for unit, able in enumerate(allowed):
            owners[unit] = np.where(able, owed, -np.inf).argmax()
            owed[owners[unit]] -= 1
        return owners


class ShardPlanner:
    """Adds to `specs` each weight and state of a graph that it lacks. None means replicated."""

    def __init__(
        self, specs: MutableMapping[Storage, ShardSpec | None], balancer: Balancer
    ) -> None:
        self._specs, self._balancer = specs, balancer
        self._open: dict[Storage, tuple[int, _Axis]] = {}
        """Each storage that is in a region, with the index of its sharded axis."""
        self._sums: list[_Axis] = []

    def decide(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self._visit(node)
        for slices in self._sums:
            slices.region.sums.append(slices)
        regions = dict.fromkeys(axis.region for _, axis in self._open.values())
        for region in sorted(regions, key=lambda region: not region.sums):
            if not region.replicated and (region.sums or region.readers):
                self._assign(region)
        for storage, (at, axis) in self._open.items():
            if isinstance(storage, Weight | State):
                self._specs[storage] = self._spec(storage, at, axis)

    def _visit(self, node: Node) -> None:
        views = [segments[0] for segments in operands(node)]
        maps = {
            at: axis_map(view, self._open[view.storage][0])
            for at, view in enumerate(views)
            if self._is_sharded(view.storage)
        }
        options = (slicing_along(node, along.axis) for along in maps.values() if along)
        slicing = next(filter(None, options), None)
        for at, along in maps.items():
            declared = slicing.operands[at] if slicing else None
            if not (declared and along and declared.axis == along.axis):
                self._open[views[at].storage][1].region.replicated = True
        for out in node.outputs:
            if out.storage in self._open:  # It is written twice.
                self._open[out.storage][1].region.replicated = True
        start = column_parallel(node)
        if slicing and any(self._is_sharded(view.storage) for view in views):
            self._follow(node, slicing)
        elif start and start.weight not in self._specs and start.slicing.total > 1:
            self._follow(node, start.slicing, start.weight)
        for storage in shardable(node):
            if storage not in self._open:
                self._specs.setdefault(storage, None)

    def _is_sharded(self, storage: Storage) -> bool:
        return storage in self._open and not self._open[storage][1].region.replicated

    def _follow(self, node: Node, slicing: Slicing, opening: Weight | None = None) -> None:
        """Add a call to its operands' region, or open one with the weight `opening`."""
        own, every = _Axis(slicing.total), np.arange(slicing.total)
        if node.tables:
            own.region.kind.add(node.op.name)
        for (view, *_), declared in zip(operands(node), slicing.operands, strict=True):
            if declared is None:
                continue
            storage = view.storage
            new = storage not in self._specs and storage not in self._open
            at = storage_axis(view, declared.axis)
            if new and at is not None and (_is_unpinned_state(storage) or storage is opening):
                self._open[storage] = at, _Axis(storage.shape[at])
            # With fewer KV heads than ranks, several ranks each hold a copy of one head.
            few = view.shape[declared.axis] < len(self._balancer.shares)
            self._link(own, view, declared, copies=declared.replicable and few)
        if slicing.output is None:
            self._sums.append(own)
            self._tie(own, own, (every // slicing.grain * slicing.grain)[:, None])
        else:
            self._open.update((out.storage, (slicing.output, own)) for out in node.outputs)

    def _link(self, own: _Axis, view: Tensor, declared: ShardAxis, *, copies: bool) -> None:
        """Note which positions of one operand the slices `own` use."""
        storage, used = view.storage, used_by(np.arange(own.extent), declared)
        spec = self._specs.get(storage) if isinstance(storage, State) else None
        if self._is_sharded(storage):
            at, axis = self._open[storage]
            along = axis_map(view, at)
            assert along
            positions = along.positions()[used].reshape(own.extent, -1)
            if copies and declared.group > 1:
                axis.region.readers.append((own, axis, positions))
            else:
                self._tie(own, axis, positions)
        elif spec and (along := axis_map(view, spec.axis)) and along.axis == declared.axis:
            held = np.stack([mask_of(ranges, along.extent) for ranges in spec.ranges], axis=1)
            own.region.limits.append((own, held[along.positions()[used]].min(axis=(1, 2))))
        elif (declared.group > 1 or declared.period) and not copies:
            self._tie(own, _Axis(view.shape[declared.axis]), used)

    def _tie(self, slices: _Axis, axis: _Axis, positions: Array) -> None:
        axis.region.merge(slices.region)
        axis.region.ties.append((slices, axis, positions))

    def _assign(self, region: _Region) -> None:
        """Decide which ranks hold each position of the region's axes."""
        units, count = region.units(), len(self._balancer.shares)
        holders = np.zeros((sum(axis.extent for axis in units), count), bool)
        if region.sums:
            allowed = ~holders
            for slices, able in region.limits:
                np.logical_and.at(allowed, units[slices], able)
            summed = np.unique(np.concatenate([units[slices] for slices in region.sums]))
            holders[summed, self._balancer.assign(frozenset(region.kind), allowed[summed])] = True
        for slices, axis, positions in region.readers:
            readers = True if slices.holders is None else slices.holders[:, None]
            np.logical_or.at(holders, units[axis][positions], readers)
        for axis, numbers in units.items():
            axis.holders = holders[numbers]
            axis.holders[~axis.holders.any(axis=1)] = True

    def _spec(self, storage: Storage, at: int, axis: _Axis) -> ShardSpec | None:
        if axis.holders is not None:
            return (
                None if axis.holders.all() else ShardSpec(at, tuple(map(ranges_of, axis.holders.T)))
            )
        if axis.region.replicated or isinstance(storage, State):
            return None
        # Nothing sums over it, so it ends in an output, as a model's head does.
        return by_rows(axis.extent, self._balancer.shares.tolist())._replace(axis=at)


def shardable(node: Node) -> list[Storage]:
    """The storage of a call that needs a decision: its state, and its column-parallel weight."""
    views = (segments[0] for segments in operands(node))
    found: list[Storage] = [
        x.storage for x in (*views, *node.outputs) if isinstance(x.storage, State)
    ]
    start = column_parallel(node)
    return [*found, start.weight] if start else found


def _is_unpinned_state(storage: Storage) -> bool:
    return isinstance(storage, State) and not storage.pinned


def _components(count: int, left: Array, right: Array) -> Array:
    """For each of `count` vertices, the lowest that these edges connect it to."""
    labels = np.arange(count)
    while (apart := labels[left] != labels[right]).any():
        left, right = left[apart], right[apart]
        ends = labels[left], labels[right]
        np.minimum.at(labels, np.maximum(*ends), np.minimum(*ends))
        while (labels != (above := labels[labels])).any():
            labels = above
    return labels
