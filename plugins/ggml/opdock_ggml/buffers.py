"""Buffers: the host's memory lent to ggml, or a device's own."""

from __future__ import annotations

import mmap

import numpy as np

from opdock import DeviceError, OutOfMemoryError
from opdock.backend import Buffer, Bytes, Purpose, View
from opdock_ggml import prototypes
from opdock_ggml.adapters import Adapter
from opdock_ggml.library import Context, aligned_bytes

_LARGE_STATE = 4 << 20
_TRANSFER = 8 << 20
"""The most bytes in one transfer. Vulkan stages it whole, and ends the process if that fails."""


def allocate(adapter: Adapter, size: int, purpose: Purpose) -> GgmlBuffer:
    library, info = adapter.library, adapter.info()
    failure = OutOfMemoryError(f"{adapter.name} cannot allocate {size:,} bytes")
    if size > info.max_buffer:
        raise failure
    if adapter.on_host:
        try:
            return HostBuffer(adapter, _host_bytes(size, purpose))
        except (MemoryError, OSError):
            raise failure from None
    # A kernel may load whole vectors, and bind whole units of the alignment.
    padded = size + -size % adapter.alignment
    if not (handle := library.ggml_backend_buft_alloc_buffer(adapter.buffer_type, padded)):
        raise failure
    if purpose == "weight":
        library.ggml_backend_buffer_set_usage(handle, prototypes.USAGE_WEIGHTS)
    return GgmlBuffer(adapter, handle, size)


def _host_bytes(size: int, purpose: Purpose) -> Bytes:
    """NumPy asks for huge pages. Those suit weights, but would commit much of an empty cache."""
    if purpose == "state" and size >= _LARGE_STATE:
        return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8)
    return aligned_bytes(size)


class GgmlBuffer(Buffer):
    def __init__(self, adapter: Adapter, handle: int, size: int) -> None:
        self._adapter, library = adapter, adapter.library
        self._library, self._handle, self._context = library, handle, Context(library)
        self._base: int = library.ggml_backend_buffer_get_base(handle)
        self._whole = self.place(self._context.tensor(prototypes.BYTE_TYPE, (size,)), 0)
        self.weights: dict[int, int] = {}
        """The tensor of each weight that was stored whole, by its offset."""

    def place(self, tensor: int, offset: int) -> int:
        """Give a tensor the memory at `offset`."""
        status = self._library.ggml_backend_tensor_alloc(self._handle, tensor, self._base + offset)
        if status != prototypes.SUCCESS:
            raise DeviceError("ggml could not place a tensor in a buffer")
        return tensor

    def store_weight(self, data: Bytes, target: View) -> None:
        """Store it through a tensor of its own, in which a backend may note how it lays it out."""
        tensor = self._context.tensor(target.dtype.id, target.shape[::-1])
        self.weights[target.offset] = self.place(tensor, target.offset)
        data = np.ascontiguousarray(data)
        self._library.ggml_backend_tensor_set(tensor, data.ctypes.data, 0, data.nbytes)

    def write(self, offset: int, data: Bytes) -> None:
        for start in range(0, data.size, _TRANSFER):
            part = np.ascontiguousarray(data[start : start + _TRANSFER])
            self._library.ggml_backend_tensor_set(
                self._whole, part.ctypes.data, offset + start, part.size
            )

    def read(self, offset: int, size: int) -> Bytes:
        data = np.empty(size, np.uint8)
        for start in range(0, size, _TRANSFER):
            part = data[start : start + _TRANSFER]
            self._library.ggml_backend_tensor_get(
                self._whole, part.ctypes.data, offset + start, part.size
            )
        return data

    def close(self) -> None:
        if self._handle:
            self._library.ggml_backend_buffer_free(self._handle)
            self._context.close()
            self._handle = 0
            self._adapter.freed_buffers += 1


class HostBuffer(GgmlBuffer):
    def __init__(self, adapter: Adapter, memory: Bytes) -> None:
        handle = adapter.library.ggml_backend_cpu_buffer_from_ptr(memory.ctypes.data, memory.size)
        super().__init__(adapter, handle, memory.size)
        self._memory = memory

    def write(self, offset: int, data: Bytes) -> None:
        self._memory[offset : offset + data.size] = data

    def read(self, offset: int, size: int) -> Bytes:
        return self._memory[offset : offset + size].copy()

    def share(self) -> Bytes:
        return self._memory

    def close(self) -> None:
        super().close()
        self._memory = np.empty(0, np.uint8)
