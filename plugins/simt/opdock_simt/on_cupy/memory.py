"""Buffers in a GPU's memory or mapped from the host's, and the pinned memory between the two."""

import ctypes
from contextlib import suppress

import numpy as np
from cupy.cuda import runtime

from opdock import DeviceError, DeviceLostError, OutOfMemoryError, format_bytes
from opdock.backend import Buffer, Bytes, Purpose
from opdock_simt.on_cupy.stream import Marks, Stream

_PORTABLE, _MAPPED = 1, 2
_COHERENT = 0x4000_0000 if runtime.is_hip else 0
"""The flag without which HIP need not show the host a kernel's writes after an event's wait."""
_HALF_BYTES = 4 << 20
_COPY_ALIGNMENT = 256


class Memory:
    """Allocates for one stream, and stages its copies.

    Writes fill the two halves of the pinned memory in turn, so the host prepares one while the GPU
    takes the other, and a run's inputs are sent with no wait.
    """

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        with stream.active("allocate pinned memory"):
            self._address: int = runtime.hostAlloc(2 * _HALF_BYTES, _PORTABLE)
        self._pinned = _bytes_at(self._address, 2 * _HALF_BYTES)
        self._half, self._used = 0, 0
        self._other_half = Marks(())

    def allocate(self, size: int, purpose: Purpose, *, mapped: bool = False) -> "GpuBuffer":
        hardware = self.stream.hardware
        if size > hardware.total_memory:
            total = format_bytes(hardware.total_memory)
            raise OutOfMemoryError(f"{size:,} bytes are more than {hardware.name} has, {total}")
        with self.stream.active(f"allocate {format_bytes(size)} of {purpose}"):
            return MappedBuffer(self, size) if mapped else DeviceBuffer(self, size)

    def upload(self, address: int, data: Bytes) -> None:
        with self.stream.active("write to a buffer"):
            for start in range(0, data.size, _HALF_BYTES):
                part = data[start : start + _HALF_BYTES]
                at = self._reserve(part.size)
                self._pinned[at : at + part.size] = part
                self._copy(
                    address + start, self._address + at, part.size, runtime.memcpyHostToDevice
                )

    def download(self, address: int, size: int) -> Bytes:
        data = np.empty(size, np.uint8)
        with self.stream.active("read a buffer"):
            for start in range(0, size, self._pinned.size):
                # The stream does earlier writes first, which frees both halves.
                part = data[start : start + self._pinned.size]
                self._copy(self._address, address + start, part.size, runtime.memcpyDeviceToHost)
                self.stream.cupy.synchronize()
                part[:] = self._pinned[: part.size]
        self._used = 0
        return data

    def close(self) -> None:
        with suppress(DeviceLostError):
            self.stream.finish()
        with suppress(DeviceLostError), self.stream.active("free pinned memory"):
            runtime.freeHost(self._address)

    def _reserve(self, size: int) -> int:
        if self._used + size > _HALF_BYTES:
            filled = Marks([self.stream])
            self._other_half.wait()
            self._half, self._used, self._other_half = 1 - self._half, 0, filled
        at = self._half * _HALF_BYTES + self._used
        self._used += size + -size % _COPY_ALIGNMENT
        return at

    def _copy(self, target: int, source: int, size: int, direction: int) -> None:
        runtime.memcpyAsync(target, source, size, direction, self.stream.handle)


class GpuBuffer(Buffer):
    def __init__(self, memory: Memory, address: int, size: int) -> None:
        self.memory, self._address, self._size = memory, address, size

    def address(self, offset: int = 0, size: int = 0) -> int:
        """The address of a range, which is checked here because a GPU would not."""
        if not self._address:
            raise DeviceError("a buffer was used after it was closed")
        if not 0 <= offset <= offset + size <= self._size:
            raise DeviceError(f"{size} bytes at {offset} are outside a buffer of {self._size}")
        return self._address + offset

    def close(self) -> None:
        address, self._address = self._address, 0
        if address:
            with suppress(DeviceLostError), self.memory.stream.active("free a buffer"):
                self.memory.stream.finish()  # A write may still be on its way.
                (runtime.freeHost if isinstance(self, MappedBuffer) else runtime.free)(address)


class DeviceBuffer(GpuBuffer):
    def __init__(self, memory: Memory, size: int) -> None:
        super().__init__(memory, runtime.malloc(size), size)

    def write(self, offset: int, data: Bytes) -> None:
        self.memory.upload(self.address(offset, data.size), data)

    def read(self, offset: int, size: int) -> Bytes:
        return self.memory.download(self.address(offset, size), size)


class MappedBuffer(GpuBuffer):
    """Host memory that kernels use in place, at the same address. The core's waits guard it."""

    def __init__(self, memory: Memory, size: int) -> None:
        super().__init__(memory, runtime.hostAlloc(size, _PORTABLE | _MAPPED | _COHERENT), size)

    def write(self, offset: int, data: Bytes) -> None:
        _bytes_at(self.address(offset, data.size), data.size)[:] = data

    def read(self, offset: int, size: int) -> Bytes:
        return _bytes_at(self.address(offset, size), size).copy()


def own(buffer: Buffer, stream: Stream) -> GpuBuffer:
    if not isinstance(buffer, GpuBuffer) or buffer.memory.stream is not stream:
        raise DeviceError(f"{stream.hardware.name} was given another device's buffer")
    return buffer


def _bytes_at(address: int, size: int) -> Bytes:
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), np.uint8)
