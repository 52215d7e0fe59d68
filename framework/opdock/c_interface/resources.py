"""A library's buffers, programs and fences."""

from collections.abc import Iterable, Sequence
from ctypes import c_char, c_double, c_int64, c_size_t, c_uint64, c_void_p

import numpy as np

from opdock.c_interface import answers
from opdock.c_interface.handles import FOREVER, DeviceHandle, Handle
from opdock.c_interface.library import Library
from opdock.dtypes import Bytes
from opdock.interface import Buffer, Device, Fence, Finished, Program, TimedProgram, Timing
from opdock.ready_made import check_range


class Owner(Device):
    """A device, as its buffers and programs know it. It stays open for as long as they live."""

    library: Library
    handle: DeviceHandle


class LibraryBuffer(Buffer):
    def __init__(self, device: Owner, size: int) -> None:
        self.device, self.size = device, size
        self.handle = device.handle.child(self, "buffer")

    def write(self, offset: int, data: Bytes) -> None:
        check_range(offset, data.size, self.size)
        data = np.ascontiguousarray(data)
        self.handle.call("write", offset, data.ctypes.data, data.size)

    def read(self, offset: int, size: int) -> Bytes:
        check_range(offset, size, self.size)
        data = np.empty(size, np.uint8)
        self.handle.call("read", offset, data.ctypes.data, size)
        return data

    def close(self) -> None:
        self.handle.close()


class LibraryProgram(Program):
    def __init__(
        self,
        device: Owner,
        uses: Sequence[object],
        memory: object,
        step_count: int = 0,
    ) -> None:
        """It `uses` some buffers and other devices, and the library may point into `memory`."""
        self._device, self._uses, self._step_count = device, uses, step_count
        self._functions = device.library.functions
        self.handle = device.handle.child(self, "program", _handles(uses), memory)

    def run(self) -> Fence:
        self.handle.call("run", number := c_uint64())
        if "wait" not in self._functions:
            return Finished()
        self.handle.last_fence = number.value
        return _LibraryFence(self._device, number.value)

    def memory_used(self) -> int:
        size = c_int64()
        if "memory_used" in self._functions:
            self.handle.call("memory_used", size)
        return size.value

    def serialize(self) -> bytes | None:
        data, size = c_void_p(), c_size_t()
        if "serialize" not in self._functions or self.handle.ask("serialize", data, size):
            return None
        return (c_char * size.value).from_address(data.value).raw if data.value else None

    def close(self) -> None:
        self.handle.close()
        self._uses = ()


class TimedLibraryProgram(LibraryProgram, TimedProgram):
    def timings(self) -> Sequence[Timing]:
        starts, stops = ((c_double * self._step_count)() for _ in range(2))
        self.handle.call("timings", starts, stops)
        return answers.Timings(starts[:], stops[:])


class _LibraryFence(Fence):
    def __init__(self, device: Owner, number: int) -> None:
        self._device, self._number = device, number

    def wait(self, timeout: float | None = None) -> None:
        seconds = FOREVER if timeout is None else max(0, timeout)
        self._device.handle.call("wait", self._number, seconds)


def _handles(resources: Iterable[object]) -> list[Handle]:
    return [each.handle for each in resources if isinstance(each, LibraryBuffer | Owner)]
