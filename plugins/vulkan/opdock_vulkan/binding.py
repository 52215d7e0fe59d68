"""A program's dispatches as the device takes them: bytes of arguments, and ranges of memory."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from opdock import DeviceError
from opdock.backend import BodiesFirst, View
from opdock_vulkan.buffers import Store, VulkanBuffer
from opdock_vulkan.hardware import QUAD, Hardware
from opdock_vulkan.memory import Block
from opdock_vulkan.planning.dispatch import Address, Argument, Dispatch, Table
from opdock_vulkan.spirv import shader

# These mirror the structures of kernel.glsl and table.glsl.
_TENSOR, _SEGMENT, _TABLE = struct.Struct("<5I"), struct.Struct("<5I4xQ"), struct.Struct("<QII")
_WORD = 4
_WIDEST_ARGUMENT = 32


class Range(NamedTuple):
    block: Block
    start: int
    stop: int


@dataclass
class Bound:
    dispatch: Dispatch
    arguments: range
    """Where its arguments lie within the program's."""
    descriptors: dict[int, Range | None] = field(default_factory=dict)
    """Each binding's memory. None stands for an operand that is empty or unused."""
    reads: list[Range] = field(default_factory=list)
    writes: list[Range] = field(default_factory=list)


class Binder:
    def __init__(self, store: Store, hardware: Hardware) -> None:
        self._store, self._granule, self._alignment = store, hardware.granule, hardware.alignment
        self._data = bytearray()
        self._tables: list[tuple[int, int, Sequence[View]]] = []

    @property
    def size(self) -> int:
        return len(self._data)

    def bind(self, dispatch: Dispatch) -> Bound:
        source = shader(dispatch.kernel.name)
        listed = sum(len(x) for x in dispatch.arguments.values() if isinstance(x, list))
        size = max(source.arguments.values()) + (listed * source.element.size or _WIDEST_ARGUMENT)
        start = self._reserve(size)
        bound = Bound(dispatch, range(start, start + size))
        bound.descriptors = {operand.binding: None for operand in source.operands.values()}
        if reader := source.operands.get("grids"):
            grids = self._store.grids
            bound.descriptors[reader.binding] = Range(
                grids.block, grids.start, grids.start + grids.size
            )

        def put(name: str, value: Argument, at: int) -> None:
            if isinstance(value, View):
                operand = source.operands[name]
                if memory := self._tensor(value, at):
                    bound.descriptors[operand.binding] = memory
                    (bound.writes if operand.written else bound.reads).append(memory)
            elif isinstance(value, Address):
                ranges = self._segment(value.view, at)
                (bound.writes if value.written else bound.reads).extend(ranges)
            elif isinstance(value, Table):
                (bound.writes if value.written else bound.reads).extend(self._table(value, at))
            elif isinstance(value, list):
                for index, fields in enumerate(value):
                    for key, each in fields.items():
                        put(
                            key, each, at + index * source.element.size + source.element.fields[key]
                        )
            elif isinstance(value, tuple):
                struct.pack_into("<4I", self._data, at, *_padded(value, 1))
            else:
                struct.pack_into("<f" if type(value) is float else "<I", self._data, at, value)

        try:
            for name, value in dispatch.arguments.items():
                put(name, value, start + source.arguments[name])
        except struct.error:
            raise DeviceError(f"{dispatch.kernel}: an extent does not fit in 32 bits") from None
        return bound

    def arguments(self, address: int) -> bytearray:
        """The arguments of all the dispatches, for a buffer at this address."""
        for at, listing, segments in self._tables:
            rows = [segment.shape[0] for segment in segments]
            _TABLE.pack_into(self._data, at, address + listing, max(rows[0], 1), sum(rows))
        return self._data

    def _tensor(self, view: View, at: int) -> Range | None:
        if found := self._locate(view, self._granule):
            memory, offset = found
            _TENSOR.pack_into(self._data, at, *_strides(view), offset)
            return memory
        return None

    def _table(self, table: Table, at: int) -> list[Range]:
        listing = self._reserve(len(table.segments) * _SEGMENT.size)
        self._tables.append((at, listing, table.segments))
        ranges = []
        for index, view in enumerate(table.segments):
            ranges += self._segment(view, listing + index * _SEGMENT.size)
        return ranges

    def _segment(self, view: View, at: int) -> list[Range]:
        if found := self._locate(view, QUAD):
            memory, offset = found
            address = memory.block.address + memory.start
            _SEGMENT.pack_into(self._data, at, *_strides(view), offset, address)
            return [memory]
        return []

    def _locate(self, view: View, granule: int) -> tuple[Range, int] | None:
        """The whole words around a view, from a multiple of `granule`, and its offset in them."""
        if 0 in view.shape:
            return None
        buffer, end = view.buffer, view.end
        if not isinstance(buffer, VulkanBuffer) or buffer.store is not self._store:
            raise DeviceError("a step uses another device's buffer")
        if not 0 <= view.offset <= end <= buffer.size:
            raise DeviceError("a step reaches outside its buffer")
        region, offset = buffer.region, view.offset % granule
        start = region.start + view.offset - offset
        return Range(region.block, start, region.start + end + -end % _WORD), offset

    def _reserve(self, size: int) -> int:
        start = len(self._data)
        self._data += bytes(size + -size % self._alignment)
        return start


def _strides(view: View) -> tuple[int, ...]:
    """The byte strides, with 0 for an axis of one element, whose own may not fit in 32 bits.

    In a packed view the last is from the start of a row to its rests.
    """
    *outer, last = BodiesFirst.byte_strides(view)
    if view.packing:
        last *= view.shape[-1] // view.dtype.block
    strides = zip((*outer, last), view.shape, strict=True)
    return _padded(tuple(stride * (extent > 1) for stride, extent in strides), 0)


def _padded(axes: tuple[int, ...], filler: int) -> tuple[int, ...]:
    return (filler,) * (4 - len(axes)) + axes
