"""What a device is asked to run: steps, whose operands are resolved to places in buffers."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from opdock.dtypes import Array, Bytes, DType, f16, f32, i32
from opdock.tensor import dense_strides, span

if TYPE_CHECKING:
    from opdock.backend import Buffer
    from opdock.ops import Op

MANDATORY_TYPES = (f32, f16, i32)

Bound = TypeVar("Bound")


@dataclass(frozen=True)
class Packing:
    """A device's private layout for one weight, and its size in bytes."""

    name: str
    size: int


@dataclass(frozen=True)
class View:
    """A strided array in a buffer. `offset` counts bytes, and `strides` count elements.

    Strides are never negative, and zero ones broadcast. With a block type the last stride is 1,
    and the view holds whole blocks. With a `packing`, only `shape` and `dtype` describe the values.
    """

    buffer: Buffer
    offset: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    _: KW_ONLY
    packing: Packing | None = None

    @classmethod
    def dense(cls, buffer: Buffer, offset: int, dtype: DType, shape: Sequence[int]) -> View:
        """An array in row-major order with no gaps, such as a part of a workspace."""
        return cls(buffer, offset, dtype, tuple(shape), dense_strides(shape))

    @property
    def byte_strides(self) -> tuple[int, ...]:
        """The strides in bytes. With a block type, the last is from one block to the next."""
        outer = (self.dtype.nbytes(stride) for stride in self.strides[:-1])
        return (*outer, self.strides[-1] * self.dtype.block_bytes)

    @property
    def end(self) -> int:
        """The offset just past its last byte."""
        if self.packing:
            return self.offset + self.packing.size
        return self.offset + self.dtype.nbytes(span(self.shape, self.strides))

    def meets(self, other: View) -> bool:
        """Whether their ranges of bytes overlap, though their elements may interleave."""
        return self.buffer is other.buffer and self.offset < other.end and other.offset < self.end

    def raw(self, memory: Bytes) -> Bytes:
        """Its bytes within `memory`, which holds its buffer, as `[..., blocks, block bytes]`."""
        shape = (*self.shape[:-1], self.shape[-1] // self.dtype.block, self.dtype.block_bytes)
        if 0 in shape:
            return np.empty(shape, np.uint8)
        return np.ndarray(shape, np.uint8, memory, self.offset, (*self.byte_strides, 1))

    def load(self, memory: Bytes) -> Array:
        """Its values within `memory`, as float32 if NumPy lacks the type."""
        row = self.dtype.nbytes(self.shape[-1])
        return self.dtype.decode(self.raw(memory).reshape(*self.shape[:-1], row))

    def store(self, memory: Bytes, values: Array) -> None:
        """Round `values` to its type, and put them in their places within `memory`."""
        raw = self.raw(memory)
        raw[...] = self.dtype.encode(values).reshape(raw.shape)


@dataclass(frozen=True)
class Step:
    """One call of an op. It always has something to write, though an input may be empty."""

    op: Op
    """One of `opdock.ops`, or another package's. `op.name` is its name."""
    tables: tuple[tuple[View, ...], ...]
    """Each table is a tuple of equal segments, of which the last may have fewer rows."""
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    attrs: Mapping[str, Any]
    """Its attributes: numbers, and kinds by name."""
    _: KW_ONLY
    workspace: View | None = None
    """At least the bytes that `supports` asked for, undefined at the start of the step."""
    group: int | None = None
    """A number that is equal for the steps of one group from `Device.fuse`."""
    label: str = ""
    """The weights and state that it touches, by name, for messages and profiles."""

    @property
    def operands(self) -> tuple[tuple[View, ...], ...]:
        """Its tables and then its inputs, each as segments."""
        return (*self.tables, *((view,) for view in self.inputs))

    @property
    def types(self) -> tuple[DType, ...]:
        """The types of its tables and inputs."""
        return tuple(segments[0].dtype for segments in self.operands)

    @property
    def mandatory(self) -> bool:
        """Whether every device but an accelerator must accept it, if its interface has the call."""
        if not self.op.primitive:
            return False
        views = (*self._segments, *self.inputs, *self.outputs)
        return {view.dtype for view in views}.issubset(MANDATORY_TYPES)

    @property
    def reads(self) -> tuple[View, ...]:
        """Its inputs, after the segments of its tables unless it only writes those."""
        return (*self._segments, *self.inputs) if self.op.reads_tables else self.inputs

    @property
    def writes(self) -> tuple[View, ...]:
        """Its outputs, the tables that it updates and its workspace."""
        tables = self._segments if self.op.writes_tables else ()
        return (*tables, *self.outputs, *([self.workspace] if self.workspace else []))

    @property
    def views(self) -> tuple[View, ...]:
        """Since 1.1. Each segment of its tables, its inputs, its outputs and its workspace."""
        workspace = [self.workspace] if self.workspace else []
        return (*self._segments, *self.inputs, *self.outputs, *workspace)

    @property
    def results(self) -> tuple[tuple[View, ...], ...]:
        """Where each result of the op's reference goes, as segments."""
        return (*(self.tables if self.op.writes_tables else ()), *((out,) for out in self.outputs))

    def arguments(self, bind: Callable[[View], Bound]) -> list[list[Bound] | Bound]:
        """A kernel's arguments, with `bind` applied to each view: tables, inputs, outputs."""
        tables = ([bind(segment) for segment in table] for table in self.tables)
        return [*tables, *map(bind, (*self.inputs, *self.outputs))]

    def load(self, memory: Callable[[Buffer], Bytes]) -> list[Array]:
        """The operands as the op's reference takes them, given each buffer's bytes on the host."""
        return [
            np.concatenate([x.load(memory(x.buffer)) for x in views]) for views in self.operands
        ]

    def store(self, memory: Callable[[Buffer], Bytes], results: Sequence[Array]) -> None:
        """Put the results of the op's reference in their places."""
        for segments, rows in zip(self.results, results, strict=True):
            for view in segments:
                view.store(memory(view.buffer), rows[: view.shape[0]])
                rows = rows[view.shape[0] :]

    def map(self, change: Callable[[View], View]) -> Step:
        """The same step with its tables, inputs and outputs changed."""
        tables = tuple(tuple(map(change, table)) for table in self.tables)
        inputs, outputs = tuple(map(change, self.inputs)), tuple(map(change, self.outputs))
        return replace(self, tables=tables, inputs=inputs, outputs=outputs)

    @property
    def _segments(self) -> tuple[View, ...]:
        return tuple(chain.from_iterable(self.tables)) if self.tables else ()


def barriers(steps: Sequence[Step]) -> list[bool]:
    """For each step, whether it must wait for all before it. The rest may run in any order."""
    needed: list[bool] = []
    read, written = _Footprint(), _Footprint()
    for step in steps:
        reads, writes = step.reads, step.writes
        needed.append(any(map(written.meets, reads + writes)) or any(map(read.meets, writes)))
        if needed[-1]:
            read, written = _Footprint(), _Footprint()
        for views, footprint in (reads, read), (writes, written):
            for view in views:
                footprint.add(view)
    return needed


class _Footprint:
    """The bytes that some views span.

    Each buffer has a sorted list of edges, in which starts and stops alternate. So an offset is
    covered if an odd number of edges lie at or before it.
    """

    def __init__(self) -> None:
        self._edges: dict[int, list[int]] = {}

    def add(self, view: View) -> None:
        if (start := view.offset) < (stop := view.end):
            edges = self._edges.setdefault(id(view.buffer), [])
            low, high = bisect_left(edges, start), bisect_right(edges, stop)
            edges[low:high] = [start] * (low % 2 == 0) + [stop] * (high % 2 == 0)

    def meets(self, view: View) -> bool:
        edges = self._edges.get(id(view.buffer), ())
        low = bisect_right(edges, view.offset)
        return low % 2 == 1 or (low < len(edges) and edges[low] < view.end)
