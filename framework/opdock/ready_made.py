"""Parts that most backends would otherwise write alike."""

import mmap
import sys
import time
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import ClassVar

import numpy as np

from opdock.dtypes import Array, Bytes
from opdock.errors import DeviceError, OutOfMemoryError, describe
from opdock.host import host_memory
from opdock.interface import (
    Backend,
    Buffer,
    Device,
    DeviceInfo,
    Fence,
    Finished,
    Options,
    Program,
    Purpose,
    TimedProgram,
    Timing,
)
from opdock.steps import View
from opdock.units import format_bytes


class SingleDeviceBackend(Backend):
    """Since 1.1. A backend with one device. A subclass gives `name`, `interface` and `device`.

    Listing the device opens a handle for a moment. Override `devices` if that is slow, or if the
    hardware allows only one handle.
    """

    @abstractmethod
    def device(self, options: Options) -> Device:
        """A new handle, or an `UnavailableError` that says why there is no device."""

    def devices(self) -> Sequence[DeviceInfo]:
        with self.device(Options()) as device:
            return [device.info]

    def open(self, index: int, options: Options) -> Device:
        return self.device(options)


class CallList(Program):
    """Since 1.1. A program that calls functions in order. Their errors become `DeviceError`s."""

    def __init__(
        self,
        calls: Iterable[Callable[[], object]],
        within: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """Each run enters a new `within()`, such as a library's inference mode."""
        self._calls, self._within = list(calls), within

    def run(self) -> Fence:
        try:
            with self._within():
                for call in self._calls:
                    call()
        except DeviceError:
            raise
        except MemoryError as error:
            raise OutOfMemoryError(describe(error)) from error
        except Exception as error:
            raise DeviceError(describe(error)) from error
        return Finished()

    def close(self) -> None:
        self._calls.clear()


class TimedCallList(CallList, TimedProgram):
    """Since 1.1. A `CallList` with one call for each step, which returns when the step is over."""

    def __init__(
        self,
        calls: Iterable[Callable[[], object]],
        within: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._timings: dict[int, Timing] = {}
        super().__init__((partial(self._time, *each) for each in enumerate(calls)), within)

    def timings(self) -> Sequence[Timing]:
        return list(self._timings.values())

    def _time(self, index: int, call: Callable[[], object]) -> None:
        start = time.perf_counter()
        call()
        self._timings[index] = Timing((index,), start, time.perf_counter())


class NumpyBuffer(Buffer):
    """Since 1.1. A buffer in the host's memory."""

    bytes: Bytes
    """All of it, as a flat array."""

    def __init__(self, size: int) -> None:
        try:
            self.bytes = np.zeros(size, np.uint8)
        except (MemoryError, ValueError):
            raise OutOfMemoryError(f"cannot allocate {size:,} bytes") from None

    @staticmethod
    def bytes_of(buffer: Buffer) -> Bytes:
        """The `bytes` of such a buffer, as `Step.load` and `Step.store` ask for them."""
        assert isinstance(buffer, NumpyBuffer)
        return buffer.bytes

    @staticmethod
    def array(view: View) -> Array:
        """The memory of an f32, f16 or i32 view of such a buffer, as an array with no copy."""
        assert view.dtype.numpy is not None, f"NumPy has no {view.dtype}: use view.load or view.raw"
        memory = NumpyBuffer.bytes_of(view.buffer)
        return np.ndarray(view.shape, view.dtype.numpy, memory, view.offset, view.byte_strides)

    def write(self, offset: int, data: Bytes) -> None:
        check_range(offset, data.size, self.bytes.size)
        self.bytes[offset : offset + data.size] = data

    def read(self, offset: int, size: int) -> Bytes:
        check_range(offset, size, self.bytes.size)
        return self.bytes[offset : offset + size].copy()

    def share(self) -> Bytes:
        return self.bytes

    def close(self) -> None:
        self.bytes = np.empty(0, np.uint8)


class MappedBuffer(NumpyBuffer):
    """Since 1.1. One of whole pages, which the system gives on first touch and takes back at once.

    Those of weights and scratch are huge pages, where the system has them.
    """

    _sizes: ClassVar[dict[weakref.ref[mmap.mmap], int]] = {}

    def __init__(self, size: int, purpose: Purpose) -> None:
        try:
            pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        except (OSError, OverflowError) as error:
            raise OutOfMemoryError(f"cannot allocate {format_bytes(size)}: {error}") from None
        if sys.platform == "linux" and purpose in ("weight", "scratch"):
            with suppress(OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
        self.bytes = np.frombuffer(pages, np.uint8)
        self.address: int = self.bytes.ctypes.data
        # A callback written in Python would swallow any interrupt that came while it ran.
        self._sizes[weakref.ref(pages, self._sizes.pop)] = size

    @classmethod
    def host_memory(cls) -> tuple[int, int]:
        """As the function of that name, less the pages of these buffers that are yet untouched."""
        import psutil  # Many commands never need it.

        total, free = host_memory()
        untouched = max(0, sum(list(cls._sizes.values())) - psutil.Process().memory_info().rss)
        return total, max(0, free - untouched)


def check_range(offset: int, size: int, room: int) -> None:
    if not 0 <= offset <= offset + size <= room:
        buffer = f"a buffer of {room}" if room else "a closed buffer"
        raise DeviceError(f"{size} bytes at {offset} are outside {buffer}")
