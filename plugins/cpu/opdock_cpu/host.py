"""The host's memory and cores, which both devices use."""

import contextlib
import mmap
import os
import sys
import weakref
from pathlib import Path

import numpy as np
import psutil

from opdock import DeviceError, OutOfMemoryError, format_bytes
from opdock.backend import Buffer, Bytes, Purpose, View, host_cpus, host_memory

ALIGNMENT = 64

_PROCESSORS = Path("/sys/devices/system/cpu")

_mapped: dict[weakref.ref[mmap.mmap], int] = {}
"""The size of each live buffer."""


class HostBuffer(Buffer):
    """Anonymous mapped pages: the system gives memory on first touch, and takes it back at once."""

    def __init__(self, size: int, purpose: Purpose) -> None:
        try:
            pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        except (OSError, OverflowError) as error:
            raise OutOfMemoryError(f"cannot allocate {format_bytes(size)}: {error}") from None
        if sys.platform == "linux" and purpose in ("weight", "scratch"):
            with contextlib.suppress(OSError):  # Not every kernel has huge pages.
                pages.madvise(mmap.MADV_HUGEPAGE)
        self._memory: Bytes | None = np.frombuffer(pages, np.uint8)
        self.address: int = self._memory.ctypes.data
        # A callback written in Python would swallow any interrupt that came while it ran.
        _mapped[weakref.ref(pages, _mapped.pop)] = size

    @property
    def memory(self) -> Bytes:
        if self._memory is None:
            raise DeviceError("a buffer was used after it was closed")
        return self._memory

    def write(self, offset: int, data: Bytes) -> None:
        self._range(offset, data.size)[:] = data

    def read(self, offset: int, size: int) -> Bytes:
        return self._range(offset, size).copy()

    def share(self) -> Bytes:
        return self.memory

    def close(self) -> None:
        self._memory = None

    def _range(self, offset: int, size: int) -> Bytes:
        memory = self.memory
        if not 0 <= offset <= offset + size <= memory.size:
            raise DeviceError(f"{size} bytes at {offset} are outside a buffer of {memory.size}")
        return memory[offset : offset + size]


def memory_of(buffer: Buffer) -> Bytes:
    if not isinstance(buffer, HostBuffer):
        raise DeviceError("a step uses another device's buffer")
    return buffer.memory


def check_bounds(view: View) -> None:
    if not 0 <= view.offset <= view.end <= memory_of(view.buffer).size:
        raise DeviceError("a step reaches outside its buffer")


def memory() -> tuple[int, int]:
    """Total and available bytes."""
    total, free = host_memory()
    # The system counts a page only once it is touched, but each buffer has been promised.
    untouched = max(0, sum(list(_mapped.values())) - psutil.Process().memory_info().rss)
    return total, max(0, free - untouched)


def cores() -> int:
    """The physical cores that this process may use, within the container's share of their time."""
    physical = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if sys.platform != "linux":
        return physical
    allowed = os.sched_getaffinity(0)
    limits = [physical, host_cpus()]
    with contextlib.suppress(OSError):
        siblings = (_PROCESSORS / f"cpu{n}/topology/thread_siblings_list" for n in allowed)
        limits.append(len({path.read_text() for path in siblings}))
    return min(limits)
