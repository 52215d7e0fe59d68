"""The `cpu` device: a program is an array of tasks, which one native call runs on a thread pool."""

import ctypes
import itertools
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from opdock import DeviceError, InputError, dtypes, ops
from opdock.backend import (
    Buffer,
    Bytes,
    Declined,
    Device,
    DeviceInfo,
    Fence,
    Finished,
    Packing,
    Precision,
    Program,
    Purpose,
    Step,
    Supported,
    TimedProgram,
    Timing,
    View,
)
from opdock_cpu import host, native
from opdock_cpu.encoding import INT8_BLOCK, Encoder, shared_activations, uses_int8, weights_of

MAX_THREADS = 1024


class CpuDevice(Device):
    def __init__(self, library: native.Library, threads: int | None = None) -> None:
        self._library, self._threads = library, threads or host.cores()
        if self._threads > MAX_THREADS:
            raise InputError(f"it takes at most {MAX_THREADS} threads, not {self._threads}")
        self._encoder = Encoder(library, self._threads)
        self._pool = _Pool(library, self._threads)

    @property
    def info(self) -> DeviceInfo:
        total, free = host.memory()
        return DeviceInfo(
            name="cpu",
            description="C kernels on a thread pool",
            driver=self._library.isa,
            kind="cpu",
            total_memory=total,
            free_memory=free,
            shares_host_memory=True,
            max_buffer=total,
            alignment=host.ALIGNMENT,
            deterministic=True,
            batch_invariant=True,
        )

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        return host.HostBuffer(size, purpose)

    def supports(self, step: Step) -> Supported | Declined:
        if step.op not in ops.ALL or not self._library.kernel(step.op.name):
            return Declined("it has no such kernel")
        kinds = [value for value in step.attrs.values() if isinstance(value, str)]
        for name in *kinds, *(dtype.name for dtype in step.types):
            if self._library.constant(name) < 0:
                return Declined(f"it has no kernel for {name}")
        precision = Precision("int8", INT8_BLOCK) if uses_int8(step) else Precision()
        return Supported(precision=precision, workspace=self._encoder.workspace(step))

    def packing(self, step: Step, weight: View) -> Packing | None:
        # Gathering from panels too lets tied embeddings be stored once.
        wanted = weight in weights_of(step) or step.op is ops.gather_rows
        if not wanted or len(weight.shape) != (3 if step.op is ops.matmul_experts else 2):
            return None
        code = self._library.constant(weight.dtype.name)
        if code < 0 or weight.dtype is dtypes.i32:
            return None
        *experts, rows, k = weight.shape
        return Packing("panels", math.prod(experts) * self._library.packed_bytes(code, rows, k))

    def pack(self, data: Bytes, target: View) -> None:
        host.check_bounds(target)
        if data.size != target.dtype.nbytes(math.prod(target.shape)):
            raise DeviceError(f"{data.size} bytes are not a {target.dtype}{list(target.shape)}")
        data = data if data.flags.c_contiguous else data.copy()
        task = self._encoder.task(
            "pack", Step(ops.copy, (), (replace(target, packing=None),), (target,), {})
        )
        task.inputs[0].data = data.ctypes.data
        self._pool.call(self._library.run, (native.Task * 1)(task), 1)

    def fuse(self, steps: Sequence[Step]) -> Iterable[range]:
        return shared_activations(steps)

    def compile(self, steps: Sequence[Step]) -> Program:
        memory, tasks = _memory_of(steps), _joined(self._encoder.program(steps))
        return _Tasks(self._pool, (self._library.run, tasks, len(tasks)), memory)

    def compile_timed(self, steps: Sequence[Step]) -> TimedProgram:
        memory, by_step = _memory_of(steps), list(self._encoder.program(steps))
        counts = (ctypes.c_int64 * len(steps))(*map(len, by_step))
        seconds = (ctypes.c_double * (len(steps) + 1))()
        call = self._library.run_timed, _joined(by_step), counts, len(steps), seconds
        return _TimedTasks(self._pool, call, memory, seconds)

    def close(self) -> None:
        self._pool.close()


def _memory_of(steps: Sequence[Step]) -> list[Bytes]:
    """The memory that they use, once it is known that they stay within it."""
    views = [view for step in steps for view in (*step.reads, *step.writes)]
    for view in views:
        host.check_bounds(view)
    return [*map(host.memory_of, {view.buffer for view in views})]


def _joined(by_step: Iterable[list[native.Task]]) -> native.Tasks:
    tasks = list(itertools.chain.from_iterable(by_step))
    return (native.Task * len(tasks))(*tasks)


class _Pool:
    """The native threads, which start with the first run. A forked child starts its own."""

    def __init__(self, library: native.Library, threads: int) -> None:
        self._library, self._threads = library, threads
        self._locks: dict[int, threading.Lock] = {}
        """A lock for each process id, because a child lacks the thread that held its parent's."""
        self._handle, self._process = 0, 0
        self._stop: weakref.finalize[[native.Library, int, int], _Pool] | None = None
        self._closed = False

    def call(self, runner: Callable[..., None], *arguments: object) -> None:
        """Call one of the library's runners, with the pool before its other arguments."""
        self._locked(lambda: runner(self._started(), *arguments))

    def close(self) -> None:
        self._closed = True
        self._locked(lambda: self._stop and self._stop())

    def _locked(self, work: Callable[[], object]) -> None:
        lock = self._locks.setdefault(os.getpid(), threading.Lock())
        # On one line, so that not even a tracer can raise between the work and the release.
        with lock: work()  # fmt: skip  # noqa: E701

    def _started(self) -> int:
        if self._closed:
            raise DeviceError("the cpu device is closed")
        if self._process != os.getpid():
            self._handle = self._library.open_pool(self._threads)
            if not self._handle:
                raise DeviceError(f"cannot start {self._threads} threads")
            self._stop = weakref.finalize(self, _join, self._library, self._handle, os.getpid())
            self._stop.atexit = False  # Another thread may still be running a program then.
            self._process = os.getpid()
        return self._handle


def _join(library: native.Library, handle: int, process: int) -> None:
    if process == os.getpid():
        library.close_pool(handle)


class _Tasks(Program):
    """A program. It keeps alive the memory that its tasks point into, even after a misuse."""

    def __init__(self, pool: _Pool, call: tuple[Any, ...], memory: list[Bytes]) -> None:
        self._pool = pool
        self._bound: tuple[tuple[Any, ...], list[Bytes]] | None = call, memory

    def run(self) -> Fence:
        if (bound := self._bound) is None:
            raise DeviceError("a program was run after it was closed")
        self._pool.call(*bound[0])
        return Finished()

    def close(self) -> None:
        self._bound = None


class _TimedTasks(_Tasks, TimedProgram):
    """Steps that would have shared a wave take turns, so that each has a time of its own."""

    def __init__(
        self,
        pool: _Pool,
        call: tuple[Any, ...],
        memory: list[Bytes],
        seconds: "ctypes.Array[ctypes.c_double]",
    ) -> None:
        super().__init__(pool, call, memory)
        self._seconds = seconds

    def timings(self) -> Sequence[Timing]:
        return _Timings(self._seconds[:])


class _Timings(Sequence[Timing]):
    """Makes each timing when it is read. Making all between two runs would slow a decode by 5%."""

    def __init__(self, seconds: Sequence[float]) -> None:
        self._seconds = seconds

    def __len__(self) -> int:
        return len(self._seconds) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(at := range(len(self))[index], range):
            return [self[each] for each in at]
        return Timing((at,), self._seconds[at], self._seconds[at + 1])
