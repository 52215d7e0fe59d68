"""Decides where weights and state are cut, from how a graph uses them.

A product of a whole activation with a weight opens a *region*, in which tensors are cut along the
weight's rows. A product that sums along the cut closes it. In between, each call ties together the
positions that one of its lanes touches, and the closing weight ties those of each block. What ends
up tied is a *unit*, such as a KV head with its queries, or a block of FFN columns. Devices get
whole units. A region stays whole if some call in it needs all of the cut axis, as a norm does.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, MutableMapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from opdock import ops
from opdock.dtypes import Array
from opdock.graph import Node
from opdock.splitting.cuts import Cut, apportion, by_rows, mask_of, runs_of, storage_axis, trace
from opdock.splitting.lanes import Lanes, Reach, lanes_of, operands, rows_of, weight_of
from opdock.storage import State, Storage, Weight
from opdock.tensor import Tensor


@dataclass(eq=False)
class _Axis:
    """The positions of a cut axis, or the lanes of a call."""

    extent: int
    region: _Region = field(init=False)
    holders: Array | None = None
    """`[extent, devices]` of booleans, once decided."""

    def __post_init__(self) -> None:
        self.region = _Region([self])


@dataclass(eq=False)
class _Region:
    axes: list[_Axis]
    ties: list[tuple[_Axis, _Axis, Array]] = field(default_factory=list)
    """Position `i` of the first goes with the positions `[i, :]` of the second."""
    sums: list[_Axis] = field(default_factory=list)
    """The lanes of the matmuls that close it, in graph order. It is filled after all merges."""
    limits: list[tuple[_Axis, Array]] = field(default_factory=list)
    """Lanes that read state which is cut already, and `[lanes, devices]` of who has it."""
    readers: list[tuple[_Axis, _Axis, Array]] = field(default_factory=list)
    """As `ties`, but from lanes elsewhere, whose devices each get a copy of what they read."""
    ops: set[str] = field(default_factory=set)
    whole: bool = False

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
        large.ops |= small.ops
        large.whole |= small.whole

    def units(self) -> dict[_Axis, Array]:
        """A number for each position, which is the same within a unit and rises along the sums."""
        order = list(dict.fromkeys([*self.sums, *self.axes]))
        edges = np.cumsum([0, *(axis.extent for axis in order)])
        start = dict(zip(order, edges.tolist(), strict=False))
        left = [start[a] + np.arange(a.extent).repeat(to.shape[1]) for a, _, to in self.ties]
        right = [start[b] + to.reshape(-1) for _, b, to in self.ties]
        labels = _components(int(edges[-1]), np.concatenate(left), np.concatenate(right))
        return {axis: labels[start[axis] :][: axis.extent] for axis in order}


class Dealer:
    """Deals units to devices. What rounding takes from one in a region, it gets in the next."""

    def __init__(self, shares: Sequence[float]) -> None:
        self.shares = np.array(shares) / sum(shares)
        self._owed: dict[Hashable, Array] = defaultdict(lambda: np.zeros(len(shares)))

    def deal(self, kind: Hashable, allowed: Array) -> Array:
        """A device for each unit, given `[units, devices]` of those that can take it."""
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


class Survey:
    """Adds to `cuts` each weight and state of a graph that it lacks. None there means whole."""

    def __init__(self, cuts: MutableMapping[Storage, Cut | None], dealer: Dealer) -> None:
        self._cuts, self._dealer = cuts, dealer
        self._open: dict[Storage, tuple[int, _Axis]] = {}
        self._sums: list[_Axis] = []

    def decide(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self._visit(node)
        for lanes in self._sums:
            lanes.region.sums.append(lanes)
        regions = dict.fromkeys(axis.region for _, axis in self._open.values())
        for region in sorted(regions, key=lambda region: not region.sums):
            if not region.whole and (region.sums or region.readers):
                self._settle(region)
        for storage, (at, axis) in self._open.items():
            if isinstance(storage, Weight | State):
                self._cuts[storage] = self._cut(storage, at, axis)

    def _visit(self, node: Node) -> None:
        views = [segments[0] for segments in operands(node)]
        traces = {
            at: trace(view, self._open[view.storage][0])
            for at, view in enumerate(views)
            if self._is_cut(view.storage)
        }
        options = (lanes_of(node, along.axis) for along in traces.values() if along)
        lanes = next(filter(None, options), None)
        for at, along in traces.items():
            if not (lanes and along and (reach := lanes.reaches[at]) and reach.axis == along.axis):
                self._open[views[at].storage][1].region.whole = True
        for out in node.outputs:
            if out.storage in self._open:  # It is written twice.
                self._open[out.storage][1].region.whole = True
        if lanes and any(self._is_cut(view.storage) for view in views):
            self._follow(node, lanes)
        elif (weight := weight_of(node)) and weight not in self._cuts and weight.shape[-2] > 1:
            self._follow(node, rows_of(node, weight))
        for storage in subjects(node):
            if storage not in self._open:
                self._cuts.setdefault(storage, None)

    def _is_cut(self, storage: Storage) -> bool:
        return storage in self._open and not self._open[storage][1].region.whole

    def _follow(self, node: Node, lanes: Lanes) -> None:
        own, every = _Axis(lanes.total), np.arange(lanes.total)
        if node.tables:
            own.region.ops.add(node.op.name)
        opening = None if lanes.axis is None else weight_of(node)
        for (view, *_), reach in zip(operands(node), lanes.reaches, strict=True):
            if reach is None:
                continue
            storage = view.storage
            new = storage not in self._cuts and storage not in self._open
            at = storage_axis(view, reach.axis)
            if new and at is not None and (_movable(storage) or storage is opening):
                self._open[storage] = at, _Axis(storage.shape[at])
            # Only attention can run part of a group, given a copy of the group's KV head.
            few = view.shape[reach.axis] < len(self._dealer.shares)
            self._link(own, view, reach, copies=node.op is ops.attention and few)
        if lanes.axis is None:
            self._sums.append(own)
            self._tie(own, own, (every // lanes.grain * lanes.grain)[:, None])
        else:
            self._open.update((out.storage, (lanes.axis, own)) for out in node.outputs)

    def _link(self, own: _Axis, view: Tensor, reach: Reach, *, copies: bool) -> None:
        """Note what the lanes `own` touch of one operand."""
        storage, touched = view.storage, reach.touched(np.arange(own.extent))
        cut = self._cuts.get(storage) if isinstance(storage, State) else None
        if self._is_cut(storage):
            at, axis = self._open[storage]
            along = trace(view, at)
            assert along
            positions = along.positions()[touched].reshape(own.extent, -1)
            if copies and reach.group > 1:
                axis.region.readers.append((own, axis, positions))
            else:
                self._tie(own, axis, positions)
        elif cut and (along := trace(view, cut.axis)) and along.axis == reach.axis:
            held = np.stack([mask_of(runs, along.extent) for runs in cut.held], axis=1)
            own.region.limits.append((own, held[along.positions()[touched]].min(axis=(1, 2))))
        elif (reach.group > 1 or reach.period) and not copies:
            self._tie(own, _Axis(view.shape[reach.axis]), touched)

    def _tie(self, lanes: _Axis, axis: _Axis, positions: Array) -> None:
        axis.region.merge(lanes.region)
        axis.region.ties.append((lanes, axis, positions))

    def _settle(self, region: _Region) -> None:
        units, count = region.units(), len(self._dealer.shares)
        holders = np.zeros((sum(axis.extent for axis in units), count), bool)
        if region.sums:
            allowed = ~holders
            for lanes, able in region.limits:
                np.logical_and.at(allowed, units[lanes], able)
            dealt = np.unique(np.concatenate([units[lanes] for lanes in region.sums]))
            holders[dealt, self._dealer.deal(frozenset(region.ops), allowed[dealt])] = True
        for lanes, axis, positions in region.readers:
            readers = True if lanes.holders is None else lanes.holders[:, None]
            np.logical_or.at(holders, units[axis][positions], readers)
        for axis, numbers in units.items():
            axis.holders = holders[numbers]
            axis.holders[~axis.holders.any(axis=1)] = True

    def _cut(self, storage: Storage, at: int, axis: _Axis) -> Cut | None:
        if axis.holders is not None:
            return None if axis.holders.all() else Cut(at, tuple(map(runs_of, axis.holders.T)))
        if axis.region.whole or isinstance(storage, State):
            return None
        # Nothing sums over it, so it ends in an output, as a model's head does.
        return by_rows(axis.extent, self._dealer.shares.tolist())._replace(axis=at)


def subjects(node: Node) -> list[Storage]:
    """The state that a call touches and the weight that it multiplies by, which need a decision."""
    views = (segments[0] for segments in operands(node))
    found: list[Storage] = [
        x.storage for x in (*views, *node.outputs) if isinstance(x.storage, State)
    ]
    weight = weight_of(node)
    return [*found, weight] if weight else found


def _movable(storage: Storage) -> bool:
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
