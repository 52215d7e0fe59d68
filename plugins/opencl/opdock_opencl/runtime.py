"""Buffers, programs and fences on one in-order queue."""

import itertools
import time
import weakref
from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from opdock import DeviceError, DeviceTimeoutError, OutOfMemoryError, format_bytes
from opdock.backend import (
    Buffer,
    Bytes,
    DeviceInfo,
    Fence,
    Finished,
    Program,
    Purpose,
    TimedProgram,
    Timing,
)
from opdock_opencl.adapters import Adapter
from opdock_opencl.errors import translated
from opdock_simt.runtime import Argument, Launch, Limits, Runtime
from opdock_simt.source import THREADS

_MAX_THREADS = 1 << 30
"""The most threads in one launch. Drivers count work-items in 32 bits."""
_POLL_SECONDS = 2e-4

_Bound = tuple[cl.Kernel, tuple[int]]
"""A kernel whose arguments are set, and its number of threads."""


class OpenclRuntime(Runtime):
    def __init__(self, adapter: Adapter) -> None:
        self._adapter, self._compiler = adapter, adapter.compiler
        self.limits = Limits(
            warp=self._compiler.warp,
            max_blocks=_MAX_THREADS // THREADS,
            processors=adapter.device.max_compute_units,
        )
        with translated("make a queue"):
            self._queue = cl.CommandQueue(self._compiler.context)
        self._profiling: cl.CommandQueue | None = None
        """A second queue for timed programs, since profiling may slow each launch."""

    def info(self) -> DeviceInfo:
        return self._adapter.info()

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        return _Memory(self._adapter, self._queue, size)

    def bind(self, work: Sequence[Launch]) -> Program:
        return _Launches(self._queue, *self._bound(work))

    def bind_timed(self, by_step: Sequence[Sequence[Launch]]) -> TimedProgram:
        if self._profiling is None:
            with translated("make a queue"):
                wish = cl.command_queue_properties.PROFILING_ENABLE
                self._profiling = cl.CommandQueue(self._compiler.context, properties=wish)
        bound, used = self._bound([launch for work in by_step for launch in work])
        return _TimedLaunches(self._profiling, bound, used, self._queue, [*map(len, by_step)])

    def self_check(self) -> dict[str, str]:
        return self._compiler.verdicts()

    def close(self) -> None:
        with translated("finish its queue", waits=True):
            self._queue.finish()

    def _bound(self, work: Sequence[Launch]) -> tuple[list[_Bound], set["_Memory"]]:
        """Each launch with its arguments set, and the buffers among those."""
        bound = []
        for launch in work:
            kernel = self._compiler.instance(launch.kernel)
            with translated(f"set the arguments of {launch.kernel}"):
                for index, argument in enumerate(launch.arguments):
                    kernel.set_arg(index, _value(argument))
            bound.append((kernel, (launch.blocks * THREADS,)))
        arguments = (x for launch in work for x in launch.arguments)
        return bound, {x for x in arguments if isinstance(x, _Memory)}


class _Memory(Buffer):
    def __init__(self, adapter: Adapter, queue: cl.CommandQueue, size: int) -> None:
        adapter.take(size)
        self._give_back = weakref.finalize(self, adapter.give_back, size)
        self._queue, self._size = queue, size
        self._memory: cl.Buffer | None = None
        try:
            with translated(f"allocate {format_bytes(size)}", OutOfMemoryError):
                self._memory = cl.Buffer(adapter.compiler.context, cl.mem_flags.READ_WRITE, size)
                # Drivers allocate at first use, and so must fail here and not in a run.
                cl.enqueue_copy(queue, self._memory, np.zeros(1, np.uint8))
        except DeviceError:
            self.close()
            raise

    @property
    def memory(self) -> cl.Buffer:
        if self._memory is None:
            raise DeviceError("a buffer was used after it was closed")
        return self._memory

    def write(self, offset: int, data: Bytes) -> None:
        self._check(offset, data.size)
        with translated("write to a buffer", waits=True):
            cl.enqueue_copy(self._queue, self.memory, np.ascontiguousarray(data), dst_offset=offset)

    def read(self, offset: int, size: int) -> Bytes:
        self._check(offset, size)
        data = np.empty(size, np.uint8)
        with translated("read a buffer", waits=True):
            cl.enqueue_copy(self._queue, data, self.memory, src_offset=offset)
        return data

    def close(self) -> None:
        self._memory = None  # The driver frees it once no program holds it.
        self._give_back()

    def _check(self, offset: int, size: int) -> None:
        if not 0 <= offset <= offset + size <= self._size:
            raise DeviceError(f"{size} bytes at {offset} are outside a buffer of {self._size}")


def _value(argument: Argument) -> cl.Buffer | bytes:
    if isinstance(argument, _Memory):
        return argument.memory
    if isinstance(argument, Buffer):
        raise DeviceError("a step uses another device's buffer")
    return argument


class _Launches(Program):
    """A program of kernel launches. It keeps their buffers alive, as OpenCL's kernels do not."""

    def __init__(self, queue: cl.CommandQueue, bound: list[_Bound], used: set[_Memory]) -> None:
        self._queue, self._used = queue, [buffer.memory for buffer in used]
        self._bound: list[_Bound] | None = bound

    def run(self) -> Fence:
        if self._bound is None:
            raise DeviceError("a program was run after it was closed")
        queue, enqueue, block = self._queue, cl.enqueue_nd_range_kernel, (THREADS,)
        with translated("start a program"):
            for kernel, threads in self._bound:
                enqueue(queue, kernel, threads, block)
            done = cl.enqueue_marker(queue)
            queue.flush()
        return _Marker(done)

    def close(self) -> None:
        self._bound, self._used = None, []


class _TimedLaunches(_Launches, TimedProgram):
    """Runs on a profiling queue while the `main` one is idle. Step `i` has `counts[i]` launches."""

    def __init__(
        self,
        queue: cl.CommandQueue,
        bound: list[_Bound],
        used: set[_Memory],
        main: cl.CommandQueue,
        counts: Sequence[int],
    ) -> None:
        super().__init__(queue, bound, used)
        self._main, self._counts = main, counts
        self._events: list[cl.Event] = []

    def run(self) -> Fence:
        if self._bound is None:
            raise DeviceError("a program was run after it was closed")
        queue, enqueue, block = self._queue, cl.enqueue_nd_range_kernel, (THREADS,)
        with translated("run a program", waits=True):
            self._main.finish()
            try:
                self._events = [enqueue(queue, *each, block) for each in self._bound]
            finally:
                queue.finish()
        return Finished()

    def timings(self) -> Sequence[Timing]:
        with translated("read the times of a run"):
            ends = [(event.profile.start, event.profile.end) for event in self._events]
        timings, launches, origin = [], iter(ends), ends[0][0] if ends else 0
        stop = origin
        for step, count in enumerate(self._counts):
            own = list(itertools.islice(launches, count)) or [(stop, stop)]
            start = max(stop, own[0][0])  # A kernel may start while the one before it drains.
            stop = max(start, own[-1][1])
            timings.append(Timing((step,), (start - origin) * 1e-9, (stop - origin) * 1e-9))
        return timings

    def close(self) -> None:
        super().close()
        self._events = []


class _Marker(Fence):
    def __init__(self, event: cl.Event) -> None:
        self._event = event

    def wait(self, timeout: float | None = None) -> None:
        with translated("finish a run", waits=True):
            if timeout is not None:
                deadline = time.monotonic() + timeout
                # A status counts down to COMPLETE, and an error is negative.
                while self._event.command_execution_status > cl.command_execution_status.COMPLETE:
                    if time.monotonic() >= deadline:
                        raise DeviceTimeoutError(f"a run is not over after {timeout} s")
                    time.sleep(_POLL_SECONDS)
            self._event.wait()
