"""Turns each call of a graph into a call for each device of a tensor split."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from opdock import ops
from opdock.dtypes import f32, i32
from opdock.errors import GraphError
from opdock.graph import Node
from opdock.splitting import cuts
from opdock.splitting.cuts import Cut, Runs, narrow, size_of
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
from opdock.splitting.ranks import Held, Ranks
from opdock.storage import State, Storage
from opdock.tensor import Tensor


class Rewrite(Ranks):
    """It is right whatever the cuts are: an operand that is no use as it lies is made whole."""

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
                if isinstance(tensor.storage, State) and self.holding(tensor.storage).cut:
                    raise GraphError(f"{node} cannot write {tensor.storage.name} as it is cut")
            for rank in self.ranks:
                self.emit(node._map(functools.partial(self.whole, rank=rank)), rank)

    def _divisions(self, node: Node) -> Iterator[tuple[Lanes, Sequence[Runs]]]:
        """Each way to give the devices their lanes of `node` that its operands suggest."""
        views = [segments[0] for segments in operands(node)]
        leaders = sorted(range(len(views)), key=lambda at: isinstance(views[at].storage, State))
        if node.op.writes_tables:
            leaders = [0] if isinstance(views[0].storage, State) else []
        elif any(out.storage in self.held for out in node.outputs):
            return
        for at in leaders:
            cut = self.holding(views[at].storage).cut
            along = cut and cuts.trace(views[at], cut.axis)
            lanes = along and lanes_of(node, along.axis)
            if lanes and (own := self._served(views[at], lanes, at)):
                if lanes.axis is None:
                    own = _each_once(own, lanes)
                if own and self._state_suffices(views, lanes, own):
                    yield lanes, own
        if (weight := weight_of(node)) and (cut := self.partition.cut(weight)):
            yield rows_of(node, weight), cut.held

    def _served(self, view: Tensor, lanes: Lanes, at: int) -> list[Runs] | None:
        """The lanes that each device can run from its part of operand `at`, if those are all."""
        cut, reach = self.holding(view.storage).cut, lanes.reaches[at]
        if (
            not (cut and reach and (along := cuts.trace(view, cut.axis)))
            or along.axis != reach.axis
        ):
            return None
        own = [served_by(cuts.visible(along, held), reach, lanes.total) for held in cut.held]
        return own if cuts.mask_of(sum(own, ()), lanes.total).all() else None

    def _state_suffices(self, views: Sequence[Tensor], lanes: Lanes, own: Sequence[Runs]) -> bool:
        for at, view in enumerate(views):
            if isinstance(view.storage, State) and self.holding(view.storage).cut:
                if (served := self._served(view, lanes, at)) is None:
                    return False
                for mine, able in zip(own, served, strict=True):
                    if not cuts.mask_of(able, lanes.total)[cuts.indices(mine)].all():
                        return False
        return True

    def _divide(self, node: Node, lanes: Lanes, own: Sequence[Runs]) -> None:
        cut = None if lanes.axis is None else Cut(lanes.axis, tuple(own))
        results = [self.temporary(out.storage, cut) for out in node.outputs]
        for rank in self.ranks:
            done = 0
            for some in calls_for(node, lanes, own[rank]):
                given = [
                    tuple(
                        self.part(x, reach.axis, needed_by(some, reach), rank)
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
                outputs = [self.graph.tensor(parts[rank]) for parts in results]
                if cut and some != own[rank]:
                    span = range(done, done := done + size_of(some))
                    outputs = [narrow(out, cut.axis, span) for out in outputs]
                tables, inputs = given[: len(node.tables)], given[len(node.tables) :]
                call = Node(node.op, tuple(tables), sum(inputs, ()), tuple(outputs), node.attrs)
                self.emit(call, rank)
        for out, parts in zip(node.outputs, results, strict=True):
            self.held[out.storage] = Held(parts, cut, partial=cut is None)

    def _run_once(self, node: Node, device: int) -> None:
        """Run a call on one device only, and give its results to all."""
        call = replace(node._map(functools.partial(self.whole, rank=0)), device=device)
        self.flush().append(call)
        for out in node.outputs:
            first, *others = map(self.graph.tensor, self.held[out.storage].parts)
            for rank, other in enumerate(others, 1):
                self.copy(first, other, rank)

    def _look_up(self, node: Node) -> bool:
        """Each device has some rows of an embedding, and gathers zeros for the ids of the rest."""
        if not (weight := embedding_of(node)) or (out := node.outputs[0].storage) in self.held:
            return False
        parts = self.temporary(out, None)
        for rank, held in enumerate(self.partition.rows(weight.shape[0])):
            ids = self.whole(node.inputs[0], rank)
            if held and held[0].start:
                start = self.graph.constant(held[0].start, i32).broadcast_to(*ids.shape)
                shifted = self.graph.tensor(Storage("the ids within a part", i32, ids.shape))
                self.emit(Node(ops.binary, (), (ids, start), (shifted,), {"kind": "sub"}), rank)
                ids = shifted
            table, result = map(
                self.graph.tensor, (self.partition.weight_part(weight, 0, held), parts[rank])
            )
            self.emit(Node(node.op, ((table,),), (ids,), (result,), {}), rank)
        self.held[out] = Held(parts, partial=True)
        return True

    def _keep_partial(self, node: Node) -> bool:
        """A linear call can act on the terms of a sum. So all of a layer's experts need one sum."""
        if node.op is not ops.binary or not is_all(out := node.outputs[0]) or out.dtype is not f32:
            return False
        if type(out.storage) is not Storage or out.storage in self.held:
            return False
        partial = [self.holding(x.storage).partial for x in node.inputs]
        linear = {"add": all(partial), "sub": all(partial), "mul": sum(partial) == 1}
        if not linear.get(node.attrs["kind"]):
            return False
        terms = [
            self.held[x.storage].parts if term else None
            for x, term in zip(node.inputs, partial, strict=True)
        ]
        parts = self.temporary(out.storage, None)
        for rank in self.ranks:
            inputs = tuple(
                replace(x, storage=term[rank]) if term else self.whole(x, rank)
                for x, term in zip(node.inputs, terms, strict=True)
            )
            self.emit(
                replace(node, inputs=inputs, outputs=(replace(out, storage=parts[rank]),)), rank
            )
        self.held[out.storage] = Held(parts, partial=True)
        return True


def _each_once(own: Sequence[Runs], lanes: Lanes) -> list[Runs] | None:
    """The lanes of a sum with none on two devices, unless that cuts through a weight's blocks."""
    masks = np.stack([cuts.mask_of(runs, lanes.total) for runs in own])
    masks &= masks.cumsum(axis=0) == 1
    once = [cuts.runs_of(mask) for mask in masks]
    aligned = all(run.start % lanes.block == 0 for runs in once for run in runs)
    return once if aligned else None
