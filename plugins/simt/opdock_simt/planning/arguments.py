"""Operands as the structs of `kernels/views.h` and `kernels/tables.h`."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from opdock import DType
from opdock.backend import View
from opdock_simt.packing import byte_strides
from opdock_simt.runtime import Argument, Launch
from opdock_simt.source import THREADS, Kernel

SEGMENTS = 16
"""The most segments of one table that a launch can take."""

_RANK, _WIDE = 4, 16


@dataclass(frozen=True)
class Window:
    """The neighbouring segments of a table that one launch sees. They have the same strides."""

    segments: tuple[View, ...]
    first: int
    """The row of the table at which it starts."""
    total: int
    """The rows in the whole table."""


Value: TypeAlias = View | Window | tuple[int, ...] | int | float | bytes
"""A VIEW, a TABLE, a Shape, an i32, a float or a packed struct. A `Long` is an i64."""


class Long(int):
    """An i64 parameter."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def grid(kernel: Kernel, blocks: int, *values: Value) -> Launch:
    """A launch of any length, which still lacks its first argument."""
    return Launch(kernel, blocks, tuple(x for value in values for x in _arguments(value)))


def threads(kernel: Kernel, count: int, *values: Value) -> Launch:
    """A grid of at least `count` threads."""
    return grid(kernel, ceil_div(count, THREADS), *values)


def pieces(launch: Launch, max_blocks: int) -> Iterator[Launch]:
    """A `grid` as launches within the device's limit, each told where it starts."""
    for first in range(0, launch.blocks, max_blocks):
        blocks = min(max_blocks, launch.blocks - first)
        yield Launch(launch.kernel, blocks, (struct.pack("=q", first), *launch.arguments))


def windows(*tables: Sequence[View]) -> list[tuple[Window, ...]]:
    """Tables that are segmented alike, cut at the same rows into as few windows as may be."""
    runs: list[list[tuple[View, ...]]] = []
    for segments in zip(*tables, strict=True):
        if runs and len(runs[-1]) < SEGMENTS and _alike(runs[-1][0], segments):
            runs[-1].append(segments)
        else:
            runs.append([segments])
    cut, first, total = [], 0, sum(segment.shape[0] for segment in tables[0])
    for run in runs:
        cut.append(tuple(Window(segments, first, total) for segments in zip(*run, strict=True)))
        first += sum(segments[0].shape[0] for segments in run)
    return cut


def dense(space: View, offset: int, dtype: DType, shape: tuple[int, ...]) -> View:
    """A dense array, `offset` bytes into a workspace."""
    return View.dense(space.buffer, space.offset + offset, dtype, shape)


def with_heads(view: View) -> View:
    """`[R, C]` as `[R, 1, C]`."""
    if len(view.shape) == 3:
        return view
    (rows, width), (stride, step) = view.shape, view.strides
    return replace(view, shape=(rows, 1, width), strides=(stride, 0, step))


def merged(*views: View) -> list[View]:
    """Views of one shape, with their axes joined wherever all allow it, so that rows are long."""
    if any(view.packing for view in views):
        return list(views)
    shape, strides = [views[0].shape[-1]], [[view.strides[-1]] for view in views]
    for axis in reversed(range(len(views[0].shape) - 1)):
        extent, pairs = views[0].shape[axis], list(zip(views, strides, strict=True))
        if extent == 1 or all(view.strides[axis] == own[0] * shape[0] for view, own in pairs):
            shape[0] *= extent
        else:
            shape.insert(0, extent)
            for view, own in pairs:
                own.insert(0, view.strides[axis])
    return [
        replace(view, shape=tuple(shape), strides=tuple(own))
        for view, own in zip(views, strides, strict=True)
    ]


def _alike(first: Sequence[View], second: Sequence[View]) -> bool:
    return all(byte_strides(a) == byte_strides(b) for a, b in zip(first, second, strict=True))


def _padded(values: Sequence[int], filler: int) -> tuple[int, ...]:
    return (*[filler] * (_RANK - len(values)), *values)


def aligned(view: View) -> bool:
    """Whether every row is dense and starts at a multiple of 16 bytes."""
    outer = zip(view.shape[:-1], byte_strides(view), strict=False)
    starts = view.offset, *(stride for extent, stride in outer if extent > 1)
    return view.strides[-1] == 1 and not any(start % _WIDE for start in starts)


def _arguments(value: Value) -> tuple[Argument, ...]:
    match value:
        case View():
            strides, code = _padded(byte_strides(value), 0), value.dtype.id
            return value.buffer, struct.pack("=5q2i", value.offset, *strides, code, aligned(value))
        case Window(segments=(head, *_) as segments):
            slots = [*segments, *[head] * (SEGMENTS - len(segments))]
            layout = struct.pack(
                f"={SEGMENTS + 8}q2i",
                *(segment.offset for segment in slots),
                *_padded(byte_strides(head), 0),
                max(1, head.shape[0]),
                value.first,
                value.first + sum(segment.shape[0] for segment in segments),
                value.total,
                head.dtype.id,
                all(map(aligned, segments)),
            )
            return *(segment.buffer for segment in slots), layout
        case tuple():
            return (struct.pack("=4q", *_padded(value, 1)),)
        case bytes():
            return (value,)
        case Long():
            return (struct.pack("=q", value),)
    return (struct.pack("=f" if isinstance(value, float) else "=i", value),)
