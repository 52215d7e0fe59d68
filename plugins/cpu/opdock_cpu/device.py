"""The `cpu` device: a program is an array of tasks, which one native call runs on a thread pool."""

import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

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
        self._pool.run((native.Task * 1)(task))

    def fuse(self, steps: Sequence[Step]) -> Iterable[range]:
        return shared_activations(steps)

    def compile(self, steps: Sequence[Step]) -> Program:
        views = [view for step in steps for view in (*step.reads, *step.writes)]
        for view in views:
            host.check_bounds(view)
        tasks = self._encoder.program(steps)
        array = (native.Task * len(tasks))(*tasks)
        return _Tasks(self._pool, array, [*map(host.memory_of, {view.buffer for view in views})])

    def close(self) -> None:
        self._pool.close()


class _Pool:
    """The native threads, which start with the first run. A forked child starts its own."""

    def __init__(self, library: native.Library, threads: int) -> None:
        self._library, self._threads = library, threads
        self._locks: dict[int, threading.Lock] = {}
        """A lock for each process id, because a child lacks the thread that held its parent's."""
        self._handle, self._process = 0, 0
        self._stop: weakref.finalize[[native.Library, int, int], _Pool] | None = None
        self._closed = False

    def run(self, tasks: native.Tasks) -> None:
        self._locked(lambda: self._run(tasks))

    def close(self) -> None:
        self._closed = True
        self._locked(lambda: self._stop and self._stop())

    def _locked(self, work: Callable[[], object]) -> None:
        lock = self._locks.setdefault(os.getpid(), threading.Lock())
        # On one line, so that not even a tracer can raise between the work and the release.
        with lock: work()  # fmt: skip  # noqa: E701

    def _run(self, tasks: native.Tasks) -> None:
        if self._closed:
            raise DeviceError("the cpu device is closed")
        if self._process != os.getpid():
            self._handle = self._library.open_pool(self._threads)
            if not self._handle:
                raise DeviceError(f"cannot start {self._threads} threads")
            self._stop = weakref.finalize(self, _join, self._library, self._handle, os.getpid())
            self._stop.atexit = False  # Another thread may still be running a program then.
            self._process = os.getpid()
        self._library.run(self._handle, tasks, len(tasks))


def _join(library: native.Library, handle: int, process: int) -> None:
    if process == os.getpid():
        library.close_pool(handle)


class _Tasks(Program):
    """A program. It keeps alive the memory that its tasks point into, even after a misuse."""

    def __init__(self, pool: _Pool, tasks: native.Tasks, memory: list[Bytes]) -> None:
        self._pool = pool
        self._bound: tuple[native.Tasks, list[Bytes]] | None = tasks, memory

    def run(self) -> Fence:
        if (bound := self._bound) is None:
            raise DeviceError("a program was run after it was closed")
        self._pool.run(bound[0])
        return Finished()

    def close(self) -> None:
        self._bound = None
