"""A library's open device."""

import functools
import itertools
import math
import os
import sys
import weakref
from collections.abc import Iterable, Sequence
from ctypes import addressof, c_bool, c_int64
from typing import TypeVar

import numpy as np

from opdock.c_interface import abi, answers
from opdock.c_interface.handles import DeviceHandle
from opdock.c_interface.library import Library, check_accepted, text
from opdock.c_interface.marshalling import Place, Structs, has_plain_attrs
from opdock.c_interface.resources import LibraryBuffer, LibraryProgram, Owner, TimedLibraryProgram
from opdock.dtypes import Bytes
from opdock.errors import DeviceError, OutOfMemoryError
from opdock.interface import (
    Buffer,
    Declined,
    DeviceInfo,
    Program,
    Purpose,
    Region,
    Supported,
    TimedProgram,
)
from opdock.ready_made import MappedBuffer, check_range
from opdock.steps import Packing, Step, View

P = TypeVar("P", bound=LibraryProgram)


class LibraryDevice(Owner):
    def __init__(self, library: Library, name: str, index: int | None) -> None:
        """Its `handle` is yet to be opened. One from `connect` has no `index`."""
        self.library, self.handle = library, DeviceHandle(library)
        self.interface = library.interface
        self._name, self._index, self._functions = name, index, library.functions
        closer = weakref.finalize(self, _close_in_process, self.handle, os.getpid())
        closer.atexit = False  # Another thread may still be running a program then.

    @property
    def info(self) -> DeviceInfo:
        self.handle.collect()
        struct = abi.DeviceInfo.of()
        if "device_info" in self._functions:
            self.handle.call("device_info", struct)
        else:
            self.library.lock(self.library.call, "describe", self._index, struct)
        return answers.device_info(self._name, struct, self.library.digest)

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        self.handle.check_open()
        self.handle.collect()
        if "allocate" not in self._functions:
            return MappedBuffer(size, purpose)
        if size > sys.maxsize:  # ctypes would let it wrap around.
            raise OutOfMemoryError(f"cannot allocate {size:,} bytes")
        buffer = LibraryBuffer(self, size)
        check_accepted(
            "allocate", buffer.handle.open("allocate", size, abi.PURPOSES.index(purpose))
        )
        return buffer

    def supports(self, step: Step) -> Supported | Declined:
        if not has_plain_attrs(step):
            return Declined("a library takes only numbers and strings as attributes")
        structs, precision = Structs(), abi.Precision.of()
        support = abi.Support.of(0, addressof(precision))
        if declined := self.handle.ask("supports", structs.step(step), support):
            return declined
        if support.workspace < 0:
            raise DeviceError(f"`supports` asked for a workspace of {support.workspace} bytes")
        return Supported(precision=answers.precision(bytes(precision)), workspace=support.workspace)

    def packing(self, step: Step, weight: View) -> Packing | None:
        if "packing" not in self._functions or not has_plain_attrs(step):
            return None
        structs, packing = Structs(), abi.Packing.of()
        if self.handle.ask("packing", *structs.step_and_view(step, weight), packing):
            return None
        if packing.size <= 0:
            raise DeviceError(f"`packing` gave a size of {packing.size} bytes")
        return Packing(text(packing.name), packing.size)

    def pack(self, data: Bytes, target: View) -> None:
        if data.size != target.dtype.nbytes(math.prod(target.shape)):
            raise DeviceError(f"{data.size} bytes are not a {target.dtype}{list(target.shape)}")
        structs, data = Structs(self._locate), np.ascontiguousarray(data)
        self.handle.call("pack", data.ctypes.data, structs.view(target))

    def fuse(self, steps: Sequence[Step]) -> Iterable[range]:
        if "fuse" not in self._functions:
            return ()
        structs, joined = Structs(), (c_bool * len(steps))()
        self.handle.call("fuse", structs.steps(steps), len(steps), joined)
        starts = [at for at in range(len(steps)) if not (at and joined[at])]
        runs = itertools.starmap(range, itertools.pairwise([*starts, len(steps)]))
        return [run for run in runs if len(run) > 1]

    def compile(self, steps: Sequence[Step]) -> Program:
        return _required(self._compile(LibraryProgram, "compile", steps))

    def compile_timed(self, steps: Sequence[Step]) -> TimedProgram | None:
        if "compile_timed" not in self._functions:
            return None
        answer = self._compile(TimedLibraryProgram, "compile_timed", steps)
        return None if isinstance(answer, Declined) else answer

    def compile_copy(self, source: Region, target: Region) -> Program | None:
        if not self._can_join("compile_copy", regions := [source, target]):
            return None
        return self._compile_joint("compile_copy", regions, *map(_region, regions))

    def compile_all_reduce(self, regions: Sequence[Region]) -> Program | None:
        if not self._can_join("compile_all_reduce", regions):
            return None
        structs = Structs()
        array = structs.array([structs.keep(_region(each)) for each in regions])
        return self._compile_joint("compile_all_reduce", regions, array, len(regions))

    def close(self) -> None:
        self.handle.close()

    def _compile(
        self, kind: type[P], function: str, steps: Sequence[Step], *arguments: object
    ) -> P | Declined:
        self.handle.collect()
        structs = Structs(self._locate)
        array = structs.steps(steps, with_values=self.library.wants_values)
        memory = structs.memory, _pages_of(structs.buffers)
        program = kind(self, structs.buffers, memory, len(steps))
        return program.handle.open(function, array, len(steps), *arguments) or program

    def _can_join(self, function: str, regions: Sequence[Region]) -> bool:
        return function in self._functions and all(
            isinstance(each.device, LibraryDevice) and each.device.library is self.library
            for each in regions
        )

    def _compile_joint(
        self, function: str, regions: Sequence[Region], *arguments: object
    ) -> Program | None:
        buffers = [each.buffer for each in regions]
        # Closing another device closes this program, under this device's lock. The garbage
        # collector may run while that is held, so it must not close those devices first.
        others = [each.device for each in regions if each.device is not self]
        program = LibraryProgram(self, [*buffers, *others], (_pages_of(buffers), others))
        return None if program.handle.open(function, *arguments) else program

    def _locate(self, buffer: Buffer) -> Place:
        if isinstance(buffer, MappedBuffer) and "allocate" not in self._functions:
            return None, buffer.address, buffer.bytes.size
        if not isinstance(buffer, LibraryBuffer) or buffer.device is not self:
            raise DeviceError("a step uses another device's buffer")
        return buffer.handle.pointers[-1], None, buffer.size


class _WithProgramMemory(LibraryDevice):
    def program_memory(self, steps: Sequence[Step]) -> int:
        structs, size = Structs(), c_int64()
        array = structs.steps(steps, with_values=self.library.wants_values)
        self.handle.call("program_memory", array, len(steps), size)
        return size.value


class _WithStoredPrograms(LibraryDevice):
    def deserialize(self, steps: Sequence[Step], data: bytes) -> Program:
        return _required(self._compile(LibraryProgram, "deserialize", steps, data, len(data)))


@functools.cache
def device_class(library: Library) -> type[LibraryDevice]:
    """The core does extra work for a device that overrides these methods, so only some may."""
    optional = {"program_memory": _WithProgramMemory, "deserialize": _WithStoredPrograms}
    bases = [base for name, base in optional.items() if name in library.functions]
    return type(LibraryDevice.__name__, (*bases, LibraryDevice), {"__module__": __name__})


def _required(answer: Program | Declined) -> Program:
    if isinstance(answer, Declined):
        raise DeviceError(f"it declined to compile steps that it supports: {answer.reason}")
    return answer


def _region(region: Region) -> abi.Region:
    assert isinstance(region.device, LibraryDevice)
    buffer, address, room = region.device._locate(region.buffer)
    check_range(region.offset, region.size, room)
    data = address and address + region.offset
    return abi.Region.of(*region.device.handle.pointers, buffer, data, region.offset, region.size)


def _pages_of(buffers: Iterable[Buffer]) -> list[Bytes]:
    """A program keeps the host's memory that it points into, even if a buffer is closed first."""
    return [each.bytes for each in buffers if isinstance(each, MappedBuffer)]


def _close_in_process(handle: DeviceHandle, process: int) -> None:
    if process == os.getpid():  # A forked child has none of a driver's threads.
        handle.close()
