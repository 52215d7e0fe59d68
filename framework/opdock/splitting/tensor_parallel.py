"""The split in which every device runs every part of a graph, each on its share of the tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from opdock import ops
from opdock.dtypes import f32, i32
from opdock.errors import GraphError, InputError
from opdock.graph import Graph, Node
from opdock.ops.base import loaded
from opdock.splitting import cuts
from opdock.splitting.base import AllReduce, Shard, Split, Spread
from opdock.splitting.cuts import Cut, Runs, narrow, put, size_of
from opdock.splitting.lanes import (
    Lanes,
    calls_for,
    embedding_of,
    is_all,
    lanes_of,
    needed_by,
    operands,
    rows_of,
    served_by,
    weight_of,
)
from opdock.splitting.regions import Dealer, Survey, subjects
from opdock.storage import Constant, Input, State, Storage, Weight
from opdock.tensor import Tensor


@dataclass(frozen=True)
class _Held:
    """A storage as the devices have it: whole on each, cut, or as terms yet to be added."""

    parts: Sequence[Storage]
    cut: Cut | None = None
    partial: bool = False


class TensorParallel(Split):
    """Cuts heads, channels and FFN columns in proportion to `shares`, one for each device.

    It finds them from the first graph that uses each weight and state, so that graph should be a
    whole pass. Whatever it cannot cut, every device holds and computes whole.
    """

    def __init__(self, shares: Sequence[float]) -> None:
        if not all(0 <= share < math.inf for share in shares) or not any(shares):
            raise InputError(f"shares must be finite, at least 0 and not all 0, not {shares!r:.60}")
        self._devices = [device for device, share in enumerate(shares) if share]
        self._dealer = Dealer([shares[device] for device in self._devices])
        self._cuts: WeakKeyDictionary[Storage, Cut | None] = WeakKeyDictionary()
        self._states: WeakKeyDictionary[State, list[State]] = WeakKeyDictionary()
        self._weights: dict[tuple[Weight, int, Runs], Weight] = {}

    def spread(self, nodes: Sequence[Node], outputs: Mapping[str, Tensor]) -> Spread:
        if any(storage not in self._cuts for node in nodes for storage in subjects(node)):
            Survey(self._cuts, self._dealer).decide(nodes)
        rewrite = _Rewrite(self)
        for node in nodes:
            for first, *rest in node.tables:
                if isinstance(first.storage, State):
                    for segment in rest:
                        self._cuts.setdefault(segment.storage, self._cuts[first.storage])
            rewrite.add(node)
        outputs = {name: rewrite.whole(tensor, 0) for name, tensor in outputs.items()}
        return rewrite.flush(), outputs

    def shards(self, state: State) -> Sequence[Shard]:
        if state.pinned:
            return [Shard(state)]
        parts = self._parts(state)
        if (cut := self._cuts[state]) is None:
            return [Shard(part) for part in parts]
        before = [slice(None)] * cut.axis
        return [
            Shard(x, (*before, cuts.indices(runs))) for x, runs in zip(parts, cut.held, strict=True)
        ]

    def _parts(self, state: State) -> list[State]:
        if state not in self._states:
            shapes = _shapes(state, self._cuts.setdefault(state, None), len(self._devices))
            pairs = zip(shapes, self._devices, strict=True)
            self._states[state] = [replace(state, shape=x, device=device) for x, device in pairs]
        return self._states[state]

    def _weight(self, weight: Weight, axis: int, held: Runs) -> Weight:
        if held == (range(weight.shape[axis]),):
            return weight
        if (key := (weight, axis, held)) not in self._weights:
            self._weights[key] = cuts.weight_part(*key)
        return self._weights[key]


class _Rewrite:
    """One graph's calls for each device. A `rank` numbers the devices that take part.

    It is right whatever the cuts are: an operand that a call cannot use as it lies is made whole.
    """

    def __init__(self, split: TensorParallel) -> None:
        self._split, self._graph = split, Graph()
        self._ranks = range(len(split._devices))
        self._held: dict[Storage, _Held] = {}
        self._calls: list[Node | AllReduce] = []
        self._waiting: list[list[Node]] = [[] for _ in self._ranks]

    def add(self, node: Node) -> None:
        pinned = [
            x.storage for x in node.reads() if isinstance(x.storage, State) and x.storage.pinned
        ]
        if pinned:
            self._run_once(node, pinned[0].device)
        elif division := next(self._divisions(node), None):
            self._divide(node, *division)
        elif not (self._look_up(node) or self._keep_partial(node)):
            for tensor in node.writes():
                if isinstance(tensor.storage, State) and self._holding(tensor.storage).cut:
                    raise GraphError(f"{node} cannot write {tensor.storage.name} as it is cut")
            for rank in self._ranks:
                self._emit(node.map(functools.partial(self.whole, rank=rank)), rank)

    def flush(self) -> list[Node | AllReduce]:
        """All calls so far. Between two exchanges, those of one device are together."""
        for calls in self._waiting:
            self._calls += calls
            calls.clear()
        return self._calls

    def whole(self, view: Tensor, rank: int) -> Tensor:
        held = self._holding(view.storage)
        if held.partial:
            if len(self._ranks) > 1:
                parts = map(self._graph.tensor, held.parts)
                self.flush().append(AllReduce(dict(zip(self._split._devices, parts, strict=True))))
            held = self._held[view.storage] = _Held(held.parts)
        elif held.cut:
            held = self._gather(view.storage, held.parts, held.cut)
            if not isinstance(view.storage, State):
                self._held[view.storage] = held
        return Tensor(self._graph, held.parts[rank], view.shape, view.strides, view.offset)

    def _divisions(self, node: Node) -> Iterator[tuple[Lanes, Sequence[Runs]]]:
        """Each way to give the devices their lanes of `node` that its operands suggest."""
        views = [segments[0] for segments in operands(node)]
        leaders = sorted(range(len(views)), key=lambda at: isinstance(views[at].storage, State))
        if node.op.writes_tables:
            leaders = [0] if isinstance(views[0].storage, State) else []
        elif any(out.storage in self._held for out in node.outputs):
            return
        for at in leaders:
            cut = self._holding(views[at].storage).cut
            along = cut and cuts.trace(views[at], cut.axis)
            lanes = along and lanes_of(node, along.axis)
            if lanes and (own := self._served(views[at], lanes, at)):
                if lanes.axis is None:
                    own = _each_once(own, lanes)
                if own and self._state_suffices(views, lanes, own):
                    yield lanes, own
        if (weight := weight_of(node)) and (cut := self._split._cuts[weight]):
            yield rows_of(node, weight), cut.held

    def _served(self, view: Tensor, lanes: Lanes, at: int) -> list[Runs] | None:
        """The lanes that each device can run from its part of operand `at`, if those are all."""
        cut, reach = self._holding(view.storage).cut, lanes.reaches[at]
        if (
            not (cut and reach and (along := cuts.trace(view, cut.axis)))
            or along.axis != reach.axis
        ):
            return None
        own = [served_by(cuts.visible(along, held), reach, lanes.total) for held in cut.held]
        return own if cuts.mask_of(sum(own, ()), lanes.total).all() else None

    def _state_suffices(self, views: Sequence[Tensor], lanes: Lanes, own: Sequence[Runs]) -> bool:
        for at, view in enumerate(views):
            if isinstance(view.storage, State) and self._holding(view.storage).cut:
                if (served := self._served(view, lanes, at)) is None:
                    return False
                for mine, able in zip(own, served, strict=True):
                    if not cuts.mask_of(able, lanes.total)[cuts.indices(mine)].all():
                        return False
        return True

    def _divide(self, node: Node, lanes: Lanes, own: Sequence[Runs]) -> None:
        cut = None if lanes.axis is None else Cut(lanes.axis, tuple(own))
        results = [self._temporary(out.storage, cut) for out in node.outputs]
        for rank in self._ranks:
            done = 0
            for some in calls_for(node, lanes, own[rank]):
                given = [
                    tuple(
                        self._part(x, reach.axis, needed_by(some, reach), rank)
                        if reach
                        else self.whole(x, rank)
                        for x in segments
                    )
                    for segments, reach in zip(operands(node), lanes.reaches, strict=True)
                ]
                if node.op.writes_tables and not all(
                    isinstance(x.storage, State) for x in given[0]
                ):
                    raise GraphError(f"{node} cannot write its table as it is cut")
                outputs = [self._graph.tensor(parts[rank]) for parts in results]
                if cut and some != own[rank]:
                    span = range(done, done := done + size_of(some))
                    outputs = [narrow(out, cut.axis, span) for out in outputs]
                tables, inputs = given[: len(node.tables)], given[len(node.tables) :]
                call = Node(node.op, tuple(tables), sum(inputs, ()), tuple(outputs), node.attrs)
                self._emit(call, rank)
        for out, parts in zip(node.outputs, results, strict=True):
            self._held[out.storage] = _Held(parts, cut, partial=cut is None)

    def _run_once(self, node: Node, device: int) -> None:
        """Run a call on one device only, and give its results to all."""
        call = replace(node.map(functools.partial(self.whole, rank=0)), device=device)
        self.flush().append(call)
        for out in node.outputs:
            first, *others = map(self._graph.tensor, self._held[out.storage].parts)
            for rank, other in enumerate(others, 1):
                self._copy(first, other, rank)

    def _look_up(self, node: Node) -> bool:
        """Each device has some rows of an embedding, and gathers zeros for the ids of the rest."""
        if not (weight := embedding_of(node)) or (out := node.outputs[0].storage) in self._held:
            return False
        parts = self._temporary(out, None)
        rows = cuts.by_rows(weight.shape[0], self._split._dealer.shares.tolist()).held
        for rank, held in enumerate(rows):
            ids = self.whole(node.inputs[0], rank)
            if held and held[0].start:
                start = self._graph.constant(held[0].start, i32).broadcast_to(*ids.shape)
                shifted = self._graph.tensor(Storage("the ids within a part", i32, ids.shape))
                self._emit(Node(ops.binary, (), (ids, start), (shifted,), {"kind": "sub"}), rank)
                ids = shifted
            table, result = map(
                self._graph.tensor, (self._split._weight(weight, 0, held), parts[rank])
            )
            self._emit(Node(node.op, ((table,),), (ids,), (result,), {}), rank)
        self._held[out] = _Held(parts, partial=True)
        return True

    def _keep_partial(self, node: Node) -> bool:
        """A linear call can act on the terms of a sum. So all of a layer's experts need one sum."""
        if node.op is not ops.binary or not is_all(out := node.outputs[0]) or out.dtype is not f32:
            return False
        if type(out.storage) is not Storage or out.storage in self._held:
            return False
        partial = [self._holding(x.storage).partial for x in node.inputs]
        linear = {"add": all(partial), "sub": all(partial), "mul": sum(partial) == 1}
        if not linear.get(node.attrs["kind"]):
            return False
        terms = [
            self._held[x.storage].parts if term else None
            for x, term in zip(node.inputs, partial, strict=True)
        ]
        parts = self._temporary(out.storage, None)
        for rank in self._ranks:
            inputs = tuple(
                replace(x, storage=term[rank]) if term else self.whole(x, rank)
                for x, term in zip(node.inputs, terms, strict=True)
            )
            self._emit(
                replace(node, inputs=inputs, outputs=(replace(out, storage=parts[rank]),)), rank
            )
        self._held[out.storage] = _Held(parts, partial=True)
        return True

    def _part(self, view: Tensor, axis: int, wanted: Runs, rank: int) -> Tensor:
        """The `wanted` indices along `axis` of `view`, on one device."""
        if local := self._own_part(view, axis, wanted, rank):
            return local
        view = self.whole(view, rank)
        if len(wanted) < 2 or not view.strides[axis]:
            start = wanted[0].start if len(wanted) == 1 else 0
            return narrow(view, axis, range(start, start + size_of(wanted)))
        shape = put(view.shape, axis, size_of(wanted))
        joined = self._graph.tensor(
            Storage(f"part of {view.storage.name}", loaded(view.dtype), shape)
        )
        for run, packed in _packed(wanted):
            self._copy(narrow(view, axis, run), narrow(joined, axis, packed), rank)
        return joined

    def _own_part(self, view: Tensor, axis: int, wanted: Runs, rank: int) -> Tensor | None:
        """The same, where the device needs no more of the storage than its part."""
        storage, held = view.storage, self._holding(view.storage)
        divisible = isinstance(storage, Weight) and not isinstance(storage, Constant)
        at = held.cut.axis if held.cut else cuts.storage_axis(view, axis) if divisible else None
        if at is None or not (along := cuts.trace(view, at)) or along.axis != axis:
            return None
        if isinstance(storage, Weight):
            part = self._split._weight(storage, at, wanted)
            return cuts.localize(view, along, wanted, part, wanted)
        return held.cut and cuts.localize(
            view, along, held.cut.held[rank], held.parts[rank], wanted
        )

    def _gather(self, storage: Storage, parts: Sequence[Storage], cut: Cut) -> _Held:
        self.flush()
        wholes = [Storage(storage.name, loaded(storage.dtype), storage.shape) for _ in self._ranks]
        for rank, whole in enumerate(map(self._graph.tensor, wholes)):
            for part, held in zip(map(self._graph.tensor, parts), cut.held, strict=True):
                for run, packed in _packed(held):
                    self._copy(narrow(part, cut.axis, packed), narrow(whole, cut.axis, run), rank)
        return _Held(wholes)

    def _holding(self, storage: Storage) -> _Held:
        if storage not in self._held:
            if isinstance(storage, State) and not storage.pinned:
                held = _Held(self._split._parts(storage), self._split._cuts[storage])
            elif isinstance(storage, Input | Weight | State):
                held = _Held([storage] * len(self._ranks))
            else:
                held = _Held(self._temporary(storage, None))
            self._held[storage] = held
        return self._held[storage]

    def _temporary(self, storage: Storage, cut: Cut | None) -> list[Storage]:
        shapes = _shapes(storage, cut, len(self._ranks))
        return [Storage(storage.name, storage.dtype, shape) for shape in shapes]

    def _copy(self, source: Tensor, target: Tensor, rank: int) -> None:
        self._emit(Node(ops.copy, (), (source,), (target,), {}), rank)

    def _emit(self, node: Node, rank: int) -> None:
        self._waiting[rank].append(replace(node, device=self._split._devices[rank]))


def _shapes(storage: Storage, cut: Cut | None, count: int) -> list[tuple[int, ...]]:
    if cut is None:
        return [storage.shape] * count
    return [put(storage.shape, cut.axis, size_of(held)) for held in cut.held]


def _packed(runs: Runs) -> Iterator[tuple[range, range]]:
    """Each run, and where it lies once the gaps are closed."""
    done = 0
    for run in runs:
        yield run, range(done, done := done + len(run))


def _each_once(own: Sequence[Runs], lanes: Lanes) -> list[Runs] | None:
    """The lanes of a sum with none on two devices, unless that cuts through a weight's blocks."""
    masks = np.stack([cuts.mask_of(runs, lanes.total) for runs in own])
    masks &= masks.cumsum(axis=0) == 1
    once = [cuts.runs_of(mask) for mask in masks]
    aligned = all(run.start % lanes.block == 0 for runs in once for run in runs)
    return once if aligned else None
