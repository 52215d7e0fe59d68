"""For each op, the ways in which a call is many lanes that need nothing from one another.

This is all that tensor parallelism knows of the ops. One that is missing here runs whole on every
device.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opdock import ops
from opdock.dtypes import Array, i32
from opdock.graph import Node
from opdock.splitting.cuts import GRAIN, Runs, indices, mask_of, runs_of
from opdock.storage import Constant, Storage, Weight
from opdock.tensor import Tensor

_ELEMENTWISE = (ops.copy, ops.unary, ops.binary, ops.where, ops.glu)
_ROWWISE = (ops.rms_norm, ops.layer_norm, ops.softmax, ops.reduce, ops.top_k)


class Reach(NamedTuple):
    """What a lane touches along `axis` of an operand: `size` indices, for each `group` of lanes.

    With a `period`, the lanes start again from the first index after that many.
    """

    axis: int
    group: int = 1
    period: int = 0
    size: int = 1

    def touched(self, lanes: Array) -> Array:
        """`[lanes, size]`."""
        first = lanes % self.period if self.period else lanes // self.group
        touched: Array = first[:, None] * self.size + np.arange(self.size)
        return touched


class Lanes(NamedTuple):
    total: int
    reaches: tuple[Reach | None, ...]
    """For each table and input. None is an operand that every lane needs whole."""
    axis: int | None
    """Of the outputs. None means that they are sums over the lanes."""
    block: int = 1
    """The lanes that a weight's block spans."""

    @property
    def grain(self) -> int:
        """The lanes of a sum that should stay together."""
        return max(self.block, math.gcd(self.total, GRAIN))


def operands(node: Node) -> list[tuple[Tensor, ...]]:
    """Its tables and then its inputs, each as segments."""
    return [*node.tables, *((tensor,) for tensor in node.inputs)]


def lanes_of(node: Node, axis: int) -> Lanes | None:
    """The lanes of a call that has an operand cut along `axis`. Its reach may yet differ."""
    op, shapes = node.op, [segments[0].shape for segments in operands(node)]
    if not all(type(out.storage) is Storage and is_all(out) for out in node.outputs):
        return None
    along, heads = Reach(axis), Reach(1)
    if op in _ELEMENTWISE:
        return Lanes(shapes[0][axis], (along,) * len(shapes), axis)
    if op in _ROWWISE and axis < len(shapes[0]) - 1:
        return Lanes(shapes[0][axis], (along, *[None] * (len(shapes) - 1)), axis)
    if op is ops.rope:
        return Lanes(shapes[0][1], (heads, None, None), 1)
    if op in (ops.gather_rows, ops.scatter_rows):
        if not axis or (axis == len(shapes[0]) - 1 and node.tables[0][0].dtype.block > 1):
            return None
        return Lanes(shapes[0][axis], (along, None, along)[: len(shapes)], axis)
    if op is ops.attention:
        shared = Reach(1, group=shapes[2][1] // shapes[0][1])
        return Lanes(shapes[2][1], (shared, shared, heads, None, None), 1)
    if op is ops.causal_conv1d:
        return Lanes(shapes[1][1], (Reach(2), Reach(1), Reach(0), None), 1)
    if op is ops.gated_delta:
        (_, groups, width), total = shapes[1], shapes[3][1]
        grouped = node.attrs["heads"] == "grouped"
        key = Reach(1, group=total // groups) if grouped else Reach(1, period=groups)
        return Lanes(total, (Reach(1, size=width), key, key, heads, heads, heads, None), 1)
    if weight := weight_of(node):
        width, block = weight.shape[-1], weight.dtype.block
        reaches = (Reach(1), Reach(1)) if op is ops.matmul else (Reach(2), Reach(2), None)
        return Lanes(width, reaches, None, block)
    return None


def rows_of(node: Node, weight: Weight) -> Lanes:
    """The lanes of a product with `weight` that each take one of its rows."""
    if node.op is ops.matmul:
        return Lanes(weight.shape[0], (None, Reach(0)), 1)
    return Lanes(weight.shape[1], (Reach(1), None, None), 2)


def weight_of(node: Node) -> Weight | None:
    """The one whole weight that a product multiplies by."""
    if node.op is ops.matmul and len(node.inputs[1].shape) == 2:
        return _sole_weight(node, node.inputs[1:])
    return _sole_weight(node, node.tables[0]) if node.op is ops.matmul_experts else None


def embedding_of(node: Node) -> Weight | None:
    """The one whole weight that a gather looks in, if it is worth a sum to cut its rows."""
    weight = _sole_weight(node, node.tables[0]) if node.op is ops.gather_rows else None
    return weight if weight and weight.dtype is not i32 and min(weight.shape) >= GRAIN else None


def _sole_weight(node: Node, views: tuple[Tensor, ...]) -> Weight | None:
    weight, out = views[0].storage, node.outputs[0]
    if not isinstance(weight, Weight) or isinstance(weight, Constant) or not weight.nbytes:
        return None
    plain = len(views) == 1 and is_all(views[0]) and type(out.storage) is Storage and is_all(out)
    return weight if plain else None


def is_all(view: Tensor) -> bool:
    return view.shape == view.storage.shape and view._whole


@functools.lru_cache(4096)
def needed_by(lanes: Runs, reach: Reach) -> Runs:
    """The indices of an operand that these lanes touch."""
    touched = reach.touched(indices(lanes)).reshape(-1)
    return runs_of(np.bincount(touched).astype(bool))


@functools.lru_cache(4096)
def served_by(present: Runs, reach: Reach, total: int) -> Runs:
    """The lanes that touch only the `present` indices of an operand."""
    touched = reach.touched(np.arange(total))
    return runs_of(mask_of(present, touched.max() + 1)[touched].all(axis=1))


def calls_for(node: Node, lanes: Lanes, own: Runs) -> Iterator[Runs]:
    """`own` lanes, as those of one call or more. In each, all KV heads have as many queries."""
    if node.op is not ops.attention:
        yield own
        return
    assert lanes.reaches[0]
    heads = indices(own)
    groups = heads // lanes.reaches[0].group
    counts = enumerate(zip(*np.unique(groups, return_counts=True), strict=True))
    for _, alike in itertools.groupby(counts, lambda x: (x[1][0] - x[0], x[1][1])):
        chosen = heads[np.isin(groups, [group for _, (group, _) in alike])]
        yield runs_of(np.bincount(chosen).astype(bool))
