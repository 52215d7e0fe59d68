"""Joint programs between GPUs: peer copies, and all-reduces through NCCL or RCCL."""

import importlib
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from cupy.cuda import runtime

from opdock import DeviceTimeoutError
from opdock.backend import Fence, Program
from opdock.dtypes import f32
from opdock_simt.on_cupy.errors import PEER_ALREADY_ENABLED
from opdock_simt.on_cupy.memory import Memory, own
from opdock_simt.on_cupy.probation import (
    PATIENCE,
    SAMPLE,
    AbsentError,
    Probation,
    demand,
    finish,
    holding,
)
from opdock_simt.on_cupy.stream import Marks, Stream

COLLECTIVES = "RCCL" if runtime.is_hip else "NCCL"


@dataclass(frozen=True)
class _Joint(Program):
    start: Callable[[], Fence]

    def run(self) -> Fence:
        return self.start()


class Link:
    """Copies from one open device to another. Without peer access, the driver stages them."""

    def __init__(self, source: Memory, target: Memory) -> None:
        self._memories = source, target
        self._source, self._target = source.stream, target.stream
        path = f"copying from {self._source.hardware.name} to {self._target.hardware.name}"
        self.probation = Probation(path, "copies go through the host", self._check)

    def program(self, source: int, target: int, size: int) -> Program:
        return _Joint(partial(self._copy, source, target, size))

    def _copy(self, source: int, target: int, size: int) -> Fence:
        here, there = self._target.hardware.index, self._source.hardware.index
        self._target.follow(self._source.mark())
        with self._target.active(f"copy from {self._source.hardware.name}"):
            runtime.memcpyPeerAsync(target, here, source, there, size, self._target.handle)
        self._source.follow(self._target.mark())
        return Marks([self._target])

    def _check(self) -> None:
        """Try a peer copy, since some chipsets drop peer traffic and report no error."""
        here, there = self._target.hardware.index, self._source.hardware.index
        with self._target.active("enable peer access"):
            try:
                if here != there and runtime.deviceCanAccessPeer(here, there):
                    runtime.deviceEnablePeerAccess(there)
            except runtime.CUDARuntimeError as error:
                if error.status != PEER_ALREADY_ENABLED:
                    raise
        values = np.arange(SAMPLE, dtype=np.int32)
        with ExitStack() as stack:
            source = own(holding(values, self._memories[0], stack), self._source)
            target = own(holding(~values, self._memories[1], stack), self._target)
            fence = self._copy(source.address(), target.address(), values.nbytes)
            finish(fence, self._source, self._target)
            demand(target, values)


class Ring:
    """An all-reduce over open devices that are on different GPUs."""

    def __init__(self, memories: Sequence[Memory]) -> None:
        self._memories = memories
        self._streams: list[Stream] = [memory.stream for memory in memories]
        self._library: Any = None
        self._ranks: list[Any] = []
        names = ", ".join(stream.hardware.name for stream in self._streams)
        instead = "they offer no all-reduce"
        self.probation = Probation(f"{COLLECTIVES} on {names}", instead, self._check)

    def program(self, addresses: Sequence[int], size: int) -> Program:
        return _Joint(partial(self._add, addresses, size // f32.block_bytes))

    def close(self) -> None:
        while self._ranks:
            self._ranks.pop().destroy()

    def _add(self, addresses: Sequence[int], count: int) -> Fence:
        library = self._library
        with self._streams[0].active("start an all-reduce"):
            library.groupStart()  # One thread speaks for every rank, so none may block.
            try:
                for rank, stream, at in zip(self._ranks, self._streams, addresses, strict=True):
                    runtime.setDevice(stream.hardware.index)
                    rank.allReduce(
                        at, at, count, library.NCCL_FLOAT32, library.NCCL_SUM, stream.handle
                    )
            finally:
                library.groupEnd()
        return Marks(self._streams)

    def _check(self) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # CuPy warns of a library that is optional here.
            self._library = importlib.import_module("cupy.cuda.nccl")
        if not self._library.available:
            raise AbsentError(f"{COLLECTIVES} is not installed")
        with self._streams[0].active(f"open {COLLECTIVES}"):
            indices = [stream.hardware.index for stream in self._streams]
            self._ranks = self._ranks or self._library.NcclCommunicator.initAll(indices)
        shape = len(self._streams), SAMPLE
        terms = np.random.default_rng(0).integers(-999, 1000, shape).astype(np.float32)
        with ExitStack() as stack:
            pairs = zip(terms, self._memories, strict=True)
            buffers = [own(holding(row, memory, stack), memory.stream) for row, memory in pairs]
            try:
                self._add([buffer.address() for buffer in buffers], SAMPLE).wait(PATIENCE)
            except DeviceTimeoutError:
                for rank in self._ranks:  # Its kernels would otherwise block the streams for good.
                    rank.abort()
                raise
            for buffer in buffers:
                demand(buffer, terms.sum(axis=0))
