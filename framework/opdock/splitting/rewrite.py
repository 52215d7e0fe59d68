"""Turns each call of a graph into a call for each rank of a tensor split."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from opdock import ops
from opdock.dtypes import f32, i32
from opdock.errors import GraphError
from opdock.graph import Node
from opdock.splitting import shards
from opdock.splitting.partition import Partition
from opdock.splitting.ranks import Distributed, Ranks
from opdock.splitting.shards import Ranges, ShardSpec, narrow, size_of
from opdock.splitting.slicing import (
    Slicing,
    calls_for,
    column_parallel,
    embedding_of,
    keeps_groups_whole,
    needed_by,
    operands,
    served_by,
    slicing_along,
)
from opdock.storage import State, Storage
from opdock.tensor import Tensor


class Rewrite(Ranks):
    """Shards each call as its operands are sharded, or else replicates it.

    The results are right under any partition, since an operand whose sharding does not suit a call
    is gathered first.
    """

    def __init__(self, partition: Partition) -> None:
        super().__init__(partition)
        self._made_on: dict[Storage, int] = {}
        """The results of the calls that ran at a weight's home, and that device."""

    def add(self, node: Node) -> None:
        self.scope = node.scope
        pinned = [
            x.storage for x in node.reads() if isinstance(x.storage, State) and x.storage.pinned
        ]
        if pinned:
            self._run_once(node, pinned[0].device)
        elif (home := self._home(node)) is not None:
            self._run_once(node, home)
            self._made_on |= {out.storage: home for out in node.outputs}
        elif assignment := self._assignment(node):
            self._run_sharded(node, *assignment)
        elif not (self._run_vocab_parallel(node) or self._run_on_partial_sums(node)):
            for tensor in node.writes():
                if isinstance(tensor.storage, State) and self.distributed(tensor.storage).spec:
                    raise GraphError(f"{node} cannot write {tensor.storage.name} as it is sharded")
            for rank in self.ranks:
                self.emit(node._map(functools.partial(self.replicated, rank=rank)), rank)

    def _home(self, node: Node) -> int | None:
        """That of its weight, or for a call on temporaries, the one that has most of its bytes."""
        if not self._made_on or any(x.storage.shared for x in node.tensors()):
            return self.partition.home(node)
        sizes = Counter[int | None]({None: 0})  # The ranks come first, so they win a tie.
        for x in node.reads():
            sizes[self._made_on.get(x.storage)] += x.storage.nbytes
        return max(sizes, key=sizes.__getitem__)

    def _assignment(self, node: Node) -> tuple[Slicing, Sequence[Ranges]] | None:
        """The call's slices, and those that each rank runs. None if it cannot be sharded."""
        for slicing, slices in self._candidates(node):
            if all(keeps_groups_whole(slicing, own) for own in slices):
                return slicing, slices
        return None

    def _candidates(self, node: Node) -> Iterator[tuple[Slicing, Sequence[Ranges]]]:
        """The assignments that follow a sharded activation, then a state, then a weight."""
        views = [segments[0] for segments in operands(node)]
        leaders = sorted(range(len(views)), key=lambda at: isinstance(views[at].storage, State))
        if node.op.writes_tables:
            leaders = [0] if isinstance(views[0].storage, State) else []
        elif any(out.storage in self.storages for out in node.outputs):
            return
        for at in leaders:
            spec = self.distributed(views[at].storage).spec
            along = spec and shards.axis_map(views[at], spec.axis)
            slicing = along and slicing_along(node, along.axis)
            if slicing and (slices := self._local_slices(views[at], slicing, at)):
                if slicing.output is None:
                    slices = _each_once(slices, slicing)
                if slices and self._state_is_local(views, slicing, slices):
                    yield slicing, slices
        if (start := column_parallel(node)) and (spec := self.partition.spec(start.weight)):
            total = start.slicing.total
            if spec.axis == start.axis.axis:
                slices = [served_by(held, start.axis, total) for held in spec.ranges]
                if _cover_all(slices, total):
                    yield start.slicing, slices

    def _local_slices(self, view: Tensor, slicing: Slicing, at: int) -> list[Ranges] | None:
        """The slices that each rank can run on its shard of operand `at`. None if any is left."""
        spec, axis = self.distributed(view.storage).spec, slicing.operands[at]
        along = spec and shards.axis_map(view, spec.axis)
        if not (spec and axis and along) or along.axis != axis.axis:
            return None
        slices = [served_by(shards.visible(along, x), axis, slicing.total) for x in spec.ranges]
        return slices if _cover_all(slices, slicing.total) else None

    def _state_is_local(
        self, views: Sequence[Tensor], slicing: Slicing, slices: Sequence[Ranges]
    ) -> bool:
        """Whether each rank holds all of the sharded state that its slices use."""
        for at, view in enumerate(views):
            if isinstance(view.storage, State) and self.distributed(view.storage).spec:
                if (local := self._local_slices(view, slicing, at)) is None:
                    return False
                for own, able in zip(slices, local, strict=True):
                    if not shards.mask_of(able, slicing.total)[shards.indices(own)].all():
                        return False
        return True

    def _run_sharded(self, node: Node, slicing: Slicing, slices: Sequence[Ranges]) -> None:
        spec = None if slicing.output is None else ShardSpec(slicing.output, tuple(slices))
        results = [self.temporaries(out.storage, spec) for out in node.outputs]
        for rank in self.ranks:
            done = 0
            for some in calls_for(slicing, slices[rank]):
                given = [
                    tuple(
                        self.shard(x, axis.axis, needed_by(some, axis), rank)
                        if axis
                        else self.replicated(x, rank)
                        for x in segments
                    )
                    for segments, axis in zip(operands(node), slicing.operands, strict=True)
                ]
                outputs = [self.graph.tensor(parts[rank]) for parts in results]
                if spec and some != slices[rank]:
                    span = range(done, done := done + size_of(some))
                    outputs = [narrow(out, spec.axis, span) for out in outputs]
                tables, inputs = given[: len(node.tables)], given[len(node.tables) :]
                call = Node(node.op, tuple(tables), sum(inputs, ()), tuple(outputs), node.attrs)
                if node.op.writes_tables:
                    self._check_writes_shards(node, call)
                self.emit(call, rank)
        for out, parts in zip(node.outputs, results, strict=True):
            self.storages[out.storage] = Distributed(parts, spec, partial=spec is None)

    def _check_writes_shards(self, node: Node, call: Node) -> None:
        """Refuse a rank's call that would write to a gathered copy, or to one replica only."""
        sharded = all(self.distributed(first.storage).spec for first, *_ in node.tables)
        if not (sharded and all(isinstance(x.storage, State) for x in call._segments())):
            raise GraphError(f"{node} cannot write its table as it is sharded")

    def _run_once(self, node: Node, device: int) -> None:
        """Run a call on one device only, and broadcast its results."""
        call = replace(node._map(functools.partial(self.replicated, rank=0)), device=device)
        self.flush().append(call)
        for out in node.outputs:
            first, *others = map(self.graph.tensor, self.storages[out.storage].parts)
            for rank, other in enumerate(others, 1):
                self.copy(first, other, rank)

    def _run_vocab_parallel(self, node: Node) -> bool:
        """Give each rank some rows of an embedding. It gathers zeros for the ids of the others."""
        if not (weight := embedding_of(node)) or (out := node.outputs[0].storage) in self.storages:
            return False
        parts = self.temporaries(out, None)
        for rank, held in enumerate(self.partition.rows(weight.shape[0])):
            ids, *others = (self.replicated(x, rank) for x in node.inputs)
            if held and held[0].start:
                start = self.graph.constant(held[0].start, i32).broadcast_to(*ids.shape)
                shifted = self.graph.tensor(Storage("the ids within a shard", i32, ids.shape))
                self.emit(Node(ops.binary, (), (ids, start), (shifted,), {"kind": "sub"}), rank)
                ids = shifted
            table = self.graph.tensor(self.partition.weight_shard(weight, 0, held))
            result = self.graph.tensor(parts[rank])
            self.emit(Node(node.op, ((table,),), (ids, *others), (result,), node.attrs), rank)
        self.storages[out] = Distributed(parts, partial=True)
        return True

    def _run_on_partial_sums(self, node: Node) -> bool:
        """Run a linear call before the all-reduce, so that all of a layer's experts need one."""
        if node.tables or len(node.outputs) != 1:
            return False
        out, partial = node.outputs[0], [self.distributed(x.storage).partial for x in node.inputs]
        if type(out.storage) is not Storage or out.storage in self.storages or out.dtype is not f32:
            return False
        if not (any(partial) and out._is_storage and node.op.is_linear(partial, **node.attrs)):
            return False
        terms = [
            self.storages[x.storage].parts if term else None
            for x, term in zip(node.inputs, partial, strict=True)
        ]
        parts = self.temporaries(out.storage, None)
        for rank in self.ranks:
            inputs = tuple(
                replace(x, storage=term[rank]) if term else self.replicated(x, rank)
                for x, term in zip(node.inputs, terms, strict=True)
            )
            self.emit(
                replace(node, inputs=inputs, outputs=(replace(out, storage=parts[rank]),)), rank
            )
        self.storages[out.storage] = Distributed(parts, partial=True)
        return True


def _cover_all(slices: Sequence[Ranges], total: int) -> bool:
    return bool(shards.mask_of(sum(slices, ()), total).all())


def _each_once(slices: Sequence[Ranges], slicing: Slicing) -> list[Ranges] | None:
    """The slices of a partial sum with none on two ranks, unless that splits a weight's blocks."""
    masks = np.stack([shards.mask_of(own, slicing.total) for own in slices])
    masks &= masks.cumsum(axis=0) == 1
    once = [shards.ranges_of(mask) for mask in masks]
    aligned = all(part.start % slicing.block == 0 for own in once for part in own)
    return once if aligned else None
