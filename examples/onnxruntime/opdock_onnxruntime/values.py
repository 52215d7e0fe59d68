"""Turns reads and writes of strided views into ONNX tensors, which are dense and never change.

A write stores nothing: it is noted, so that later reads of its value can be answered from it.
"""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from opdock import dtypes
from opdock.backend import Dataflow, Value, View
from opdock_onnxruntime.builder import F32, I32, I64, TYPES, Builder, Name


class Held(NamedTuple):
    """A view's elements in their own type, with its axes in the `order` of its memory."""

    view: View
    tensor: Name
    order: list[int]


@dataclass(frozen=True)
class Table:
    """Segments, and the rows that have been scattered over them. No step copies a whole segment."""

    g: Builder
    segments: Sequence[Held]
    scattered: tuple[Name, Name] | None = None
    """Ids and their rows, the latest last."""

    @property
    def length(self) -> int:
        return sum(segment.view.shape[0] for segment in self.segments)

    def rows(self, ids: Name) -> Name:
        """The rows at i64 `ids`, as f32 or i32. An id out of range gives zeros."""
        g, first, start = self.g, self.segments[0].view, 0
        shape = g.Concat(g.Shape(ids), first.shape[1:], axis=0)
        out = g.full(shape, 0, I32 if first.dtype is dtypes.i32 else F32)
        for segment in self.segments:
            stop = start + segment.view.shape[0]
            here = g.positions(g.within(ids, start, stop))
            own = g.Sub(g.Gather(ids, here), start)
            rows = g.Gather(segment.tensor, own, axis=segment.order.index(0))
            out, start = g.put(out, here, _plain(g, segment._replace(tensor=rows))), stop
        if self.scattered:
            written, rows = self.scattered
            # Number the distinct ids, and note for each the last of the rows that had it.
            distinct, _, numbers = g.node("Unique", [g.Concat(written, ids, axis=0)], 3)
            of_written, of_ids = g.node(
                "Split", [numbers, g.Concat(g.Shape(written), g.Shape(ids), axis=0)], 2
            )
            none, order = g.full(g.Shape(distinct), -1, I64), g.Range(0, g.Size(written), 1)
            latest = g.Gather(g.ScatterElements(none, of_written, order, reduction="max"), of_ids)
            here = g.positions(g.And(g.LessOrEqual(0, latest), g.within(ids, 0, self.length)))
            out = g.put(out, here, _widened(g, first, g.Gather(rows, g.Gather(latest, here))))
        return out


class Values:
    """What each value of a graph holds, as of the step that is being lowered."""

    def __init__(self, g: Builder, flow: Dataflow) -> None:
        self._g, self._flow = g, flow
        self._numbers = {value: number for number, value in enumerate(flow.values)}
        self._writes: defaultdict[Value, list[tuple[View, Name]]] = defaultdict(list)
        self._tables: dict[Value, tuple[Sequence[View], Table]] = {}
        """The table of each value that rows have been scattered over."""

    def read(self, view: View) -> Name:
        """Its elements, as f32 or i32."""
        return _plain(self._g, self._held(view))

    def write(self, view: View, x: Name) -> Name:
        """Note that `view` now holds the f32 or i32 `x`. It gives `x` in the view's type."""
        self._settle(value := self._flow.value(view))
        self._writes[value].append((view, x := _narrowed(self._g, view, x)))
        return x

    def table(self, views: Sequence[View]) -> Table:
        views = [view for view in views if view.shape[0]]
        known, table = self._tables.get(self._flow.value(views[0]), ((), None))
        return table if table and known == views else Table(self._g, [*map(self._held, views)])

    def scatter(self, views: Sequence[View], ids: Name, rows: Name) -> Name:
        """Note that a table now has `rows` at i64 `ids`. It gives them in the table's type."""
        g, table = self._g, self.table(views)
        every = ids, (rows := _narrowed(g, views[0], rows))
        if table.scattered:
            every = (
                g.Concat(table.scattered[0], ids, axis=0),
                g.Concat(table.scattered[1], rows, axis=0),
            )
        entry = [segment.view for segment in table.segments], replace(table, scattered=every)
        self._tables.update({self._flow.value(view): entry for view in entry[0]})
        return rows

    def _settle(self, value: Value) -> None:
        """Turn a table's scattered rows into plain writes, for any other use of its values."""
        if value in self._tables:
            (views, table), start = self._tables[value], 0
            for view in views:
                self._tables.pop(self._flow.value(view), None)
            for view in views:
                self.write(
                    view, table.rows(self._g.Range(start, start := start + view.shape[0], 1))
                )

    def _held(self, view: View) -> Held:
        self._settle(value := self._flow.value(view))
        g, axes = self._g, list(range(len(view.shape)))
        if (last := self._last_write(value, view)) and last[0] == view:
            return Held(view, last[1], axes)
        # Take a broadcast axis once, and then try to read the rest as one run of memory.
        once = replace(
            view, shape=tuple(n if x else 1 for n, x in zip(view.shape, view.strides, strict=True))
        )
        order = axes if _is_dense(once, axes) else sorted(axes, key=lambda at: -view.strides[at])
        shape = [once.shape[axis] for axis in order]
        if _is_dense(once, order):
            tensor = self._run(value, view, shape)
        else:
            flat = self._run(value, view, [_elements(view, view.end - view.offset)])
            tensor, order = g.Gather(flat, self._indices(once, 0)), axes
        if once != view:
            tensor = g.Expand(tensor, [view.shape[axis] for axis in order])
        return Held(view, tensor, order)

    def _last_write(self, value: Value, view: View) -> tuple[View, Name] | None:
        return next(
            (write for write in reversed(self._writes[value]) if view.meets(write[0])), None
        )

    def _run(self, value: Value, view: View, shape: Sequence[int]) -> Name:
        """All the elements from the first of `view` to its last, in this shape."""
        if not (last := self._last_write(value, view)):
            return self._memory(value, view.offset, shape)
        source, tensor = last
        covers = source.offset <= view.offset and view.end <= source.end
        if not (covers and _is_dense(source, range(len(source.shape)))):
            source, tensor = self._merged(value)
        if (source.offset, source.end) != (view.offset, view.end):
            start, stop = (_elements(view, x - source.offset) for x in (view.offset, view.end))
            tensor = self._g.Slice(self._g.Reshape(tensor, [-1]), [start], [stop])
        return self._g.Reshape(tensor, shape)

    def _merged(self, value: Value) -> tuple[View, Name]:
        """All of a value, with each write applied in turn."""
        g, whole = self._g, value.whole
        flat = self._memory(value, whole.offset, [math.prod(whole.shape)])
        for view, tensor in self._writes[value]:
            indices = self._indices(view, _elements(view, view.offset - whole.offset))
            flat = g.ScatterElements(flat, g.Reshape(indices, [-1]), g.Reshape(tensor, [-1]))
        self._writes[value] = [(whole, g.Reshape(flat, whole.shape))]
        return self._writes[value][0]

    def _memory(self, value: Value, offset: int, shape: Sequence[int]) -> Name:
        name = json.dumps([self._numbers[value], offset - value.whole.offset, *shape])
        return self._g.input(name, value.whole.dtype, shape)

    def _indices(self, view: View, start: int) -> Name:
        """The index of each of its elements in a flat tensor, in which its first is at `start`."""
        g, indices = self._g, self._g.Identity(start)
        for length, stride in zip(view.shape, view.strides, strict=True):
            indices = g.Add(g.Unsqueeze(indices, [-1]), g.Mul(g.Range(0, length, 1), stride))
        return indices


def _plain(g: Builder, held: Held) -> Name:
    """As f32 or i32, with the axes in the view's order."""
    view, x, order = held
    if order != sorted(order):
        x = g.Transpose(x, perm=[order.index(axis) for axis in sorted(order)])
    return _widened(g, view, x)


def _widened(g: Builder, view: View, x: Name) -> Name:
    return g.Cast(x, to=F32) if view.dtype is dtypes.f16 else x


def _narrowed(g: Builder, view: View, x: Name) -> Name:
    return g.Cast(x, to=TYPES[dtypes.f16]) if view.dtype is dtypes.f16 else x


def _is_dense(view: View, order: Sequence[int]) -> bool:
    """Whether it is one run of memory, with its axes in this order."""
    shape = [view.shape[axis] for axis in order]
    dense = View.dense(view.buffer, 0, view.dtype, shape).strides
    return all(
        view.shape[at] == 1 or view.strides[at] == x for at, x in zip(order, dense, strict=True)
    )


def _elements(view: View, size: int) -> int:
    return size // view.dtype.block_bytes
