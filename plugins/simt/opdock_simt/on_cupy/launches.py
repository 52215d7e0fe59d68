"""Loads kernels, and binds launches so that each is one call."""

import ctypes
import os
import struct
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeAlias

from cupy.cuda import driver

from opdock import DeviceLostError
from opdock.backend import Fence, Program
from opdock_simt.on_cupy import compiler
from opdock_simt.on_cupy.memory import own
from opdock_simt.on_cupy.stream import Marks, Stream
from opdock_simt.runtime import Launch
from opdock_simt.source import Kernel

Work: TypeAlias = Launch | Callable[[], None]
"""A launch, or a call that enqueues something else."""

_WORD = 8


class Calls(Program):
    """A program that enqueues its work one call at a time."""

    def __init__(self, stream: Stream, calls: Sequence[Callable[[], None]]) -> None:
        self._stream, self._calls = stream, calls

    def enqueue(self) -> None:
        with self._stream.active("start a run"):
            for call in self._calls:
                call()

    def run(self) -> Fence:
        self.enqueue()
        return Marks([self._stream])

    def close(self) -> None:
        self._calls = ()


class Kernels:
    """The kernels that one open device has loaded."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._modules: list[int] = []
        self._functions: dict[Kernel, int] = {}

    def bind(self, work: Sequence[Work]) -> Calls:
        if new := list({x.kernel for x in work if isinstance(x, Launch)} - self._functions.keys()):
            self._load(new)
        return Calls(
            self._stream,
            [
                _Bound(x, self._functions[x.kernel], self._stream) if isinstance(x, Launch) else x
                for x in work
            ],
        )

    def close(self) -> None:
        self._functions.clear()
        with suppress(DeviceLostError), self._stream.active("unload its kernels"):
            while self._modules:
                driver.moduleUnload(self._modules.pop())

    def _load(self, kernels: Sequence[Kernel]) -> None:
        fetch = partial(compiler.image, target=self._stream.hardware.target)
        with ThreadPoolExecutor(os.cpu_count()) as pool:  # The compilers release the GIL.
            images = list(pool.map(fetch, kernels))
        for kernel, image in zip(kernels, images, strict=True):
            with self._stream.active(f"load `{kernel}`"):
                self._modules.append(driver.moduleLoadData(image))
                self._functions[kernel] = driver.moduleGetFunction(self._modules[-1], kernel.name)


class _Bound:
    """Owns the bytes of a launch's arguments, and the array of pointers to them."""

    def __init__(self, launch: Launch, function: int, stream: Stream) -> None:
        packed, offsets = bytearray(), []
        for x in launch.arguments:
            offsets.append(len(packed))
            packed += x if isinstance(x, bytes) else struct.pack("P", own(x, stream).address())
            packed += bytes(-len(packed) % _WORD)
        self._values = (ctypes.c_uint64 * (len(packed) // _WORD)).from_buffer_copy(packed)
        start = ctypes.addressof(self._values)
        self._pointers = (ctypes.c_void_p * len(offsets))(*(start + at for at in offsets))
        shape = launch.blocks, 1, 1, launch.kernel.threads, 1, 1
        self._arguments = function, *shape, 0, stream.handle, ctypes.addressof(self._pointers), 0

    def __call__(self) -> None:
        driver.launchKernel(*self._arguments)
