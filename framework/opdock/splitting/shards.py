"""Storage that is sharded along one axis, and how its views map to the shards.

A shard holds some positions of that axis, in order and with the gaps closed. They need not be
neighbours: a fused projection gives each device a range of its queries, and one of its keys.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from opdock.dtypes import Array, Bytes
from opdock.storage import Storage, Weight
from opdock.tensor import Tensor, dense_strides

Ranges: TypeAlias = tuple[range, ...]
"""Positions along an axis, in rising order."""

GRAIN = 16
"""Kernels like their extents in multiples of this, so shards end there if they can."""

_READ_AT_ONCE = 16 << 20

T = TypeVar("T")


class ShardSpec(NamedTuple):
    """How a storage is sharded."""

    axis: int
    ranges: tuple[Ranges, ...]
    """The positions along `axis` that each rank holds. Two ranks may hold the same position."""


def indices(ranges: Ranges) -> Array:
    return np.concatenate([np.arange(0), *(np.arange(part.start, part.stop) for part in ranges)])


def ranges_of(chosen: ArrayLike) -> Ranges:
    """The positions at which an array of booleans is true."""
    edges = np.flatnonzero(np.diff(chosen, prepend=False, append=False)).tolist()
    return tuple(map(range, edges[::2], edges[1::2]))


def mask_of(ranges: Ranges, extent: int) -> Array:
    chosen = np.zeros(extent, bool)
    chosen[indices(ranges)] = True
    return chosen


def size_of(ranges: Ranges) -> int:
    return sum(map(len, ranges))


def put(values: tuple[T, ...], at: int, value: T) -> tuple[T, ...]:
    """`values`, with the one at index `at` replaced."""
    return (*values[:at], value, *values[at + 1 :])


def shard_shapes(
    shape: tuple[int, ...], spec: ShardSpec | None, count: int
) -> list[tuple[int, ...]]:
    return (
        [put(shape, spec.axis, size_of(held)) for held in spec.ranges] if spec else [shape] * count
    )


def apportion(owed: Sequence[float], count: int) -> list[int]:
    """Round `owed` to whole numbers that add up to `count`, by the largest remainders."""
    given = [max(0, math.floor(each)) for each in owed]
    while (short := count - sum(given)) != 0:
        able = [at for at, n in enumerate(given) if n or short > 0]
        given[max(able, key=lambda at: short * (owed[at] - given[at]))] += 1 if short > 0 else -1
    return given


def by_rows(rows: int, shares: Sequence[float]) -> ShardSpec:
    """One range of the first axis for each rank, in proportion to `shares`."""
    grains = -(-rows // GRAIN)
    counts = apportion([share * grains for share in shares], grains)
    edges = [min(rows, GRAIN * edge) for edge in itertools.accumulate(counts, initial=0)]
    return ShardSpec(
        0, tuple((range(*x),) if x[0] < x[1] else () for x in itertools.pairwise(edges))
    )


class AxisMap(NamedTuple):
    """How one axis of a view moves along the sharded axis of its storage, in elements."""

    axis: int
    """The view's axis. It has `length` indices, which are `stride` apart from `start` on."""
    length: int
    start: int
    stride: int
    span: int
    """The distance from the first element under one index of the view to the last."""
    step: int
    """The distance from one position of the sharded axis to the next."""
    extent: int
    """The number of positions of the sharded axis."""

    def positions(self) -> Array:
        """`[length, any]`: the positions under each index of the view, padded with repeats."""
        starts = self.start + self.stride * np.arange(self.length)
        first, last = starts // self.step, (starts + self.span) // self.step
        return np.minimum(first[:, None] + np.arange((last - first).max() + 1), last[:, None])


def axis_map(view: Tensor, sharded: int) -> AxisMap | None:
    """The axis of `view` that moves along the `sharded` axis of its storage, if there is one."""
    extent, step = view.storage.shape[sharded], math.prod(view.storage.shape[sharded + 1 :])
    if not view.size:
        return None
    axes = enumerate(zip(view.shape, view.strides, strict=True))
    within = sorted(
        (stride, n, axis) for axis, (n, stride) in axes if n > 1 and stride % (extent * step)
    )
    if not within:
        return None
    *inner, (stride, count, axis) = within
    start, span = view.offset % (extent * step), sum(stride * (n - 1) for stride, n, _ in inner)
    if start + stride * (count - 1) + span >= extent * step:
        return None
    return AxisMap(axis, count, start, stride, span, step, extent)


def storage_axis(view: Tensor, axis: int) -> int | None:
    """The axis of its storage that `axis` of `view` is, position for position."""
    shape = view.storage.shape
    for at, along in enumerate(zip(shape, dense_strides(shape), strict=True)):
        if along == (view.shape[axis], view.strides[axis]):
            found = axis_map(view, at)
            return (
                at
                if found and found.axis == axis and found.start + found.span < found.step
                else None
            )
    return None


@functools.lru_cache(4096)
def visible(along: AxisMap, held: Ranges) -> Ranges:
    """The indices of a view that lie wholly in the `held` positions."""
    return ranges_of(mask_of(held, along.extent)[along.positions()].all(axis=1))


def localize(
    view: Tensor, along: AxisMap, held: Ranges, shard: Storage, wanted: Ranges
) -> Tensor | None:
    """The `wanted` indices of `view`, as a view of the `shard` that has the `held` positions."""
    shape = put(view.shape, along.axis, size_of(wanted))
    if not wanted:
        return Tensor(view.graph, shard, shape, dense_strides(shape))
    if (spacing := _spacing(along, held, wanted)) is None:
        return None
    before, after = along.extent * along.step, size_of(held) * along.step
    strides = tuple(x if x % before else x // before * after for x in view.strides)
    offset = view.offset // before * after + spacing[0]
    return Tensor(view.graph, shard, shape, put(strides, along.axis, spacing[1]), offset)


@functools.lru_cache(4096)
def _spacing(along: AxisMap, held: Ranges, wanted: Ranges) -> tuple[int, int] | None:
    """The start and stride of the wanted indices in a shard, if it has them all, evenly spaced."""
    present, chosen = mask_of(held, along.extent), indices(wanted)
    positions = along.positions()[chosen]
    if not present[positions].all():
        return None
    gaps = np.cumsum(~present)[positions[:, 0]]
    starts = along.start + along.stride * chosen - gaps * along.step
    strides = set(np.diff(starts).tolist()) or {along.stride}
    return (int(starts[0]), strides.pop()) if len(strides) == 1 else None


def narrow(view: Tensor, axis: int, part: range) -> Tensor:
    """`view`, with only that range of one axis."""
    return view[(*[slice(None)] * axis, slice(part.start, part.stop))]


def weight_shard(weight: Weight, axis: int, held: Ranges) -> Weight:
    """The `held` positions of `weight`, which are whole blocks. It reads them on demand."""
    shape, dtype = put(weight.shape, axis, size_of(held)), weight.dtype
    last = axis == len(shape) - 1

    def rows(start: int, stop: int) -> Bytes:
        parts = []
        for part in held:
            if taken := part[max(start, 0) : max(stop, 0)]:
                parts.append(weight.read(taken.start, taken.stop).reshape(-1))
            start, stop = start - len(part), stop - len(part)
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.uint8), *parts])

    def inner(start: int, stop: int) -> Bytes:
        spans = [
            slice(*(dtype.nbytes(x) if last else x for x in (part.start, part.stop)))
            for part in held
        ]
        data = np.empty((stop - start, *shape[1:-1], dtype.nbytes(shape[-1])), np.uint8)
        step = max(1, _READ_AT_ONCE * weight.shape[0] // max(1, weight.nbytes))
        for at in range(start, stop, step) if held else ():
            whole = weight.read(at, min(at + step, stop))
            parts = [whole[(*[slice(None)] * axis, span)] for span in spans]
            np.concatenate(parts, axis, out=data[at - start :][:step])
        return data

    return replace(weight, shape=shape, source=inner if axis else rows)
