"""A call as independent slices, worked out from the `Sharding` that its op declares."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opdock.dtypes import Array, f32, i32
from opdock.graph import Node
from opdock.ops.sharding import ShardAxis, Sharding, whole_weight
from opdock.splitting.shards import GRAIN, Ranges, indices, mask_of, ranges_of
from opdock.storage import Storage, Weight
from opdock.tensor import Tensor


class Slicing(NamedTuple):
    """A `Sharding` that has been checked against its call."""

    total: int
    """The number of slices."""
    operands: tuple[ShardAxis | None, ...]
    output: int | None
    block: int
    """How many slices one block of a quantized operand spans. A shard takes whole blocks."""

    @property
    def grain(self) -> int:
        """How many neighbouring slices of a partial sum should go to one device."""
        return max(self.block, math.gcd(self.total, GRAIN))

    @property
    def sharded(self) -> list[tuple[int, ShardAxis]]:
        """Each sharded operand's index and axis."""
        return [(at, axis) for at, axis in enumerate(self.operands) if axis]


class ColumnParallel(NamedTuple):
    """A call that can be sharded by `axis` of its `weight`, with its activations replicated."""

    slicing: Slicing
    weight: Weight
    axis: ShardAxis


def operands(node: Node) -> list[tuple[Tensor, ...]]:
    """The call's tables and then its inputs, each as segments."""
    return [*node.tables, *((tensor,) for tensor in node.inputs)]


def slicing_along(node: Node, axis: int) -> Slicing | None:
    """The slices of a call that has an operand sharded along `axis`, or None if it is replicated.

    The op may answer with another axis for that operand, which the caller must check.
    """
    if not _fills_temporaries(node):
        return None
    return _checked(node, node.op.sharding(axis, *node.tables, *node.inputs, **node.attrs))


def slicing_by_weight(node: Node) -> Slicing | None:
    """The slices that the call's op declares as column-parallel, whatever its operands are."""
    slicing = _checked(node, node.op.column_parallel(*node.tables, *node.inputs, **node.attrs))
    if slicing and (slicing.output is None or node.op.writes_tables):
        node.op.fail("a column-parallel call must have an output axis, and write no table")
    return slicing


def column_parallel(node: Node) -> ColumnParallel | None:
    """How the call starts a sharding, if the first operand that it would shard is a weight."""
    if not (slicing := slicing_by_weight(node)) or not _fills_temporaries(node):
        return None
    at, axis = slicing.sharded[0]
    weight = whole_weight(operands(node)[at])
    return ColumnParallel(slicing, weight, axis) if weight else None


def embedding_of(node: Node) -> Weight | None:
    """The weight that a vocab-parallel call looks up, if sharding it is worth an all-reduce."""
    if not node.op.vocab_parallel or not _fills_temporaries(node):
        return None
    weight = whole_weight(node.tables[0])
    return weight if weight and weight.dtype is not i32 and min(weight.shape) >= GRAIN else None


def used_by(slices: Array, axis: ShardAxis) -> Array:
    """`[slices, size]`: the indices along an operand's `axis` that each of these slices uses."""
    first = slices % axis.period if axis.period else slices // axis.group
    used: Array = first[:, None] * axis.size + np.arange(axis.size)
    return used


@functools.lru_cache(4096)
def needed_by(slices: Ranges, axis: ShardAxis) -> Ranges:
    """The indices of an operand that any of these slices uses."""
    return ranges_of(np.bincount(used_by(indices(slices), axis).reshape(-1)).astype(bool))


@functools.lru_cache(4096)
def served_by(present: Ranges, axis: ShardAxis, total: int) -> Ranges:
    """The slices that use only the `present` indices of an operand."""
    used = used_by(np.arange(total), axis)
    return ranges_of(mask_of(present, used.max() + 1)[used].all(axis=1))


def keeps_groups_whole(slicing: Slicing, slices: Ranges) -> bool:
    """Whether these slices include all that share an operand's indices with them, if they must."""
    return all(
        served_by(needed_by(slices, axis), axis, slicing.total) == slices
        for _, axis in slicing.sharded
        if axis.period or (axis.group > 1 and not axis.replicable)
    )


def calls_for(slicing: Slicing, slices: Ranges) -> Iterator[Ranges]:
    """A device's slices, divided into calls so that the groups within each call are of one size.

    Only a replicable group can be partial. A device with two query heads of one KV head and one of
    the next makes two calls of attention.
    """
    if not (shared := next((axis for _, axis in slicing.sharded if axis.replicable), None)):
        yield slices
        return
    members = indices(slices)
    groups = members // shared.group
    counts = enumerate(zip(*np.unique(groups, return_counts=True), strict=True))
    for _, alike in itertools.groupby(counts, lambda x: (x[1][0] - x[0], x[1][1])):
        chosen = members[np.isin(groups, [group for _, (group, _) in alike])]
        yield ranges_of(np.bincount(chosen).astype(bool))


def _fills_temporaries(node: Node) -> bool:
    """Whether each output is all of a temporary, whose layout a split is free to choose."""
    return all(type(out.storage) is Storage and out._is_storage for out in node.outputs)


def _checked(node: Node, sharding: Sharding | None) -> Slicing | None:
    """None if there is no sharding, or it would split the blocks of a quantized operand."""
    if sharding is None:
        return None
    axes = tuple(ShardAxis(x) if isinstance(x, int) else x for x in sharding.operands)
    views = [segments[0] for segments in operands(node)]
    if len(axes) != len(views):
        node.op.fail(f"its sharding has {len(axes)} operands, but {node} has {len(views)}")
    total, block = _count_slices(node, views, axes, sharding.output), 1
    for view, axis in zip(views, axes, strict=True):
        if axis and view.dtype.block > 1 and axis.axis == len(view.shape) - 1:
            if sharding.output is not None or axis != ShardAxis(axis.axis):
                return None
            block = math.lcm(block, view.dtype.block)
    return Slicing(total, axes, sharding.output, block)


def _count_slices(
    node: Node, views: list[Tensor], axes: tuple[ShardAxis | None, ...], output: int | None
) -> int:
    """The number of slices, or a `GraphError` if the declared axes do not agree on one."""
    op, tables = node.op, axes[: len(node.tables)]
    if any(axis and not axis.axis for axis in tables):
        op.fail("a table cannot be sharded along its first axis")
    if op.writes_tables and not all(tables):
        op.fail("a sharded call cannot write a replicated table")
    if output is None and (op.writes_tables or any(x.dtype is not f32 for x in node.outputs)):
        op.fail("only a call with f32 outputs that writes no table can give partial sums")
    sharded = [(view, axis) for view, axis in zip(views, axes, strict=True) if axis]
    if not sharded:
        op.fail("its sharding replicates every operand; return None instead")
    if output is not None:
        sharded += [(out, ShardAxis(output)) for out in node.outputs]
    for view, axis in sharded:
        if not 0 <= axis.axis < len(view.shape):
            op.fail(f"its sharding names axis {axis.axis} of {view}")
    counts = (x.shape[a.axis] * a.group // max(a.size, 1) for x, a in sharded if not a.period)
    total = max(counts, default=0)
    for view, axis in sharded:
        if view.shape[axis.axis] * axis.group != (axis.period or total) * axis.size:
            op.fail(f"its sharding has {total} slices, which do not fit axis {axis.axis} of {view}")
    return total
