"""A device's memory as the host sees it: copies of what steps touch, and the model's weights."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from opdock.backend import Array, Buffer, Bytes, View
from opdock_conformance.cases import ViolationError, blame


def extents(views: Iterable[View]) -> list[tuple[Buffer, int, int]]:
    """The buffer, start and end of each stretch of bytes that these views span."""
    merged: list[tuple[Buffer, int, int]] = []
    for view in sorted(views, key=lambda view: (id(view.buffer), view.offset)):
        if merged and merged[-1][0] is view.buffer and view.offset < merged[-1][2]:
            merged[-1] = view.buffer, merged[-1][1], max(merged[-1][2], view.end)
        elif view.end > view.offset:
            merged.append((view.buffer, view.offset, view.end))
    return merged


class Snapshot:
    """The bytes that some views spanned at one moment."""

    def __init__(self, views: Iterable[View]) -> None:
        self._parts: defaultdict[int, list[tuple[Buffer, int, Bytes]]] = defaultdict(list)
        with blame("`read`"):
            for buffer, start, end in extents(views):
                self._parts[id(buffer)].append((buffer, start, buffer.read(start, end - start)))

    def raw(self, view: View) -> Bytes:
        """The `View.raw` of one of those views."""
        for _, start, data in self._parts[id(view.buffer)]:
            if start <= view.offset and view.end <= start + len(data):
                return replace(view, offset=view.offset - start).raw(data)
        assert 0 in view.shape
        return view.raw(np.empty(0, np.uint8))

    def restore(self) -> None:
        with blame("`write`"):
            for parts in self._parts.values():
                for buffer, start, data in parts:
                    buffer.write(start, data)


def store(view: View, values: Array) -> None:
    """Put values in a view on the device, and leave the bytes between them as they are."""
    snapshot = Snapshot([view])
    raw = snapshot.raw(view)
    raw[...] = view.dtype.encode(values).reshape(raw.shape)
    snapshot.restore()


def after_each_write(buffer: Buffer, action: Callable[[int, Bytes], None]) -> None:
    """Have a buffer call `action` with the offset and the data of each write."""
    write = buffer.write

    def write_and_act(offset: int, data: Bytes) -> None:
        write(offset, data)
        action(offset, data)

    # The device knows its buffers by their class, so they cannot be wrapped. They may be frozen.
    vars(buffer)["write"] = write_and_act


class Weights:
    """The weights on a device. A packed one cannot be read back, so its plain bytes are kept."""

    def __init__(self) -> None:
        self._buffers: dict[int, Buffer] = {}
        self._plain: dict[tuple[int, int], Bytes] = {}
        self._checksums: dict[tuple[int, int, int], int] = {}

    def __contains__(self, view: View) -> bool:
        return id(view.buffer) in self._buffers

    def add(self, buffer: Buffer) -> None:
        """Note what is written to a new buffer, to tell later whether it arrived."""
        self._buffers[id(buffer)] = buffer

        def note(offset: int, data: Bytes) -> None:
            checksum = zlib.crc32(np.ascontiguousarray(data).data)
            self._checksums[id(buffer), offset, offset + data.size] = checksum

        after_each_write(buffer, note)

    def keep(self, plain: Bytes, packed: View) -> None:
        self._plain[id(packed.buffer), packed.offset] = plain.copy()

    def raw(self, view: View) -> Bytes:
        """A weight's `View.raw`. The first time, it raises unless that is what was written."""
        if view.packing:
            plain = self._plain[id(view.buffer), view.offset]
            return plain.reshape(*view.shape[:-1], -1, view.dtype.block_bytes)
        with blame("`read`"):
            size = view.end - view.offset
            data = view.buffer.read(view.offset, size) if size else np.empty(0, np.uint8)
        checksum = self._checksums.pop((id(view.buffer), view.offset, view.end), None)
        if checksum is not None and checksum != zlib.crc32(np.ascontiguousarray(data).data):
            raise ViolationError("the weight that `read` gives is not the one that was written")
        return replace(view, offset=0).raw(data)
