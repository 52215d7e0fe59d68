"""The driver's side: a device whose buffers and programs are on a worker.

A run takes one round trip. Its inputs travel with it, and its reply brings back whatever was read
after that program's last run.
"""

from __future__ import annotations

import contextlib
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from opdock import DeviceError, DeviceLostError, ops
from opdock.backend import (
    Buffer,
    Bytes,
    Declined,
    Device,
    DeviceInfo,
    Fence,
    Packing,
    Program,
    Purpose,
    Step,
    Supported,
    TimedProgram,
    Timing,
    View,
)
from opdock_ray.cluster import Node
from opdock_ray.link import Link, Reply
from opdock_ray.wire import PART_BYTES, Compiled, Extent, Handle, rebind, rebind_all


class RemoteDevice(Device):
    """The device `name` of `node`, or that node's default."""

    def __init__(self, node: Node, name: str | None, threads: int | None) -> None:
        self._node, self._link = node, Link(node)
        try:
            info, self.interface, self._has_program_memory = self._link.call("open", name, threads)
        except BaseException:
            self._link.close()
            raise
        self._link.name = f"{node.name}/{info.name}"

    @property
    def info(self) -> DeviceInfo:
        info: DeviceInfo = self._link.call("info")
        return replace(
            info,
            name=self._link.name,
            description=f"{info.description}, on {self._node.host}",
            shares_host_memory=info.shares_host_memory and self._node.local,
        )

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        return RemoteBuffer(self._link, self._link.call("allocate", size, purpose), purpose)

    def supports(self, step: Step) -> Supported | Declined:
        if (problem := self._import_error(step.op)) is not None:
            return Declined(f"its worker cannot import the op ({problem})")
        answer: Supported | Declined = self._link.cached_call(
            "supports", _anonymized(step, _numbering())
        )
        return answer

    def packing(self, step: Step, weight: View) -> Packing | None:
        if self._import_error(step.op) is not None:
            return None
        number = _numbering()
        arguments = _anonymized(step, number), replace(weight, buffer=number(weight.buffer))
        answer: Packing | None = self._link.cached_call("packing", *arguments)
        return answer

    def fuse(self, steps: Sequence[Step]) -> Iterable[range]:
        number = _numbering()
        answer: tuple[range, ...] = self._link.cached_call(
            "fuse", [_anonymized(x, number) for x in steps]
        )
        return answer

    def program_memory(self, steps: Sequence[Step]) -> int:
        if not self._has_program_memory:
            return 0
        number = _numbering()
        answer: int = self._link.cached_call(
            "program_memory", [_anonymized(x, number) for x in steps]
        )
        return answer

    def pack(self, data: Bytes, target: View) -> None:
        buffer = self._own(target.buffer)
        buffer.last_run = None
        for start, size in _parts(data.size):
            self._link.defer("stage", data.size, start, data[start : start + size])
        self._link.call("pack", replace(target, buffer=buffer.handle))

    def compile(self, steps: Sequence[Step]) -> Program:
        compiled: Compiled = self._link.call("compile", self._to_send(steps))
        return RemoteProgram(self._link, compiled, self._written(steps))

    def compile_timed(self, steps: Sequence[Step]) -> TimedProgram | None:
        compiled: Compiled | None = self._link.call("compile_timed", self._to_send(steps))
        return RemoteTimedProgram(self._link, compiled, self._written(steps)) if compiled else None

    def close(self) -> None:
        with contextlib.closing(self._link), contextlib.suppress(DeviceLostError):
            self._link.call("close")

    def _import_error(self, op: ops.Op) -> str | None:
        """Why the worker cannot load an op of another package, or None if it can."""
        if op in ops.ALL:
            return None
        try:
            pickled = pickle.dumps(op)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            return str(error)
        problem: str | None = self._link.cached_call("import_error", pickled)
        return problem

    def _to_send(self, steps: Sequence[Step]) -> Sequence[Step]:
        return rebind_all(steps, lambda buffer: self._own(buffer).handle)

    def _written(self, steps: Sequence[Step]) -> set[RemoteBuffer]:
        return {self._own(view.buffer) for step in steps for view in step.writes}

    def _own(self, buffer: Buffer) -> RemoteBuffer:
        if not isinstance(buffer, RemoteBuffer) or buffer.link is not self._link:
            raise DeviceError("a step uses another device's buffer")
        return buffer


class RemoteBuffer(Buffer):
    def __init__(self, link: Link, handle: Handle, purpose: Purpose) -> None:
        self.link, self.handle = link, handle
        self.last_run: RemoteRun | None = None
        """The run that last wrote to the buffer, unless the host has written to it since."""
        # The core keeps a weight or a state once its write returns, so it must hear of a failure.
        self._send = link.call if purpose in ("weight", "state") else link.defer
        self._closed = False

    def write(self, offset: int, data: Bytes) -> None:
        self.last_run = None
        for start, size in _parts(data.size):
            self._send("write", self.handle, offset + start, data[start : start + size])

    def read(self, offset: int, size: int) -> Bytes:
        if self.last_run and size <= PART_BYTES:
            fetched = self.last_run.take(Extent(self.handle, offset, size))
            if fetched is not None:
                return fetched
        data = np.empty(size, np.uint8)
        for start, part in _parts(size):
            data[start : start + part] = self.link.call("read", self.handle, offset + start, part)
        return data

    def close(self) -> None:
        if not self._closed:
            self._closed, self.last_run = True, None
            with contextlib.suppress(DeviceLostError):
                self.link.defer("free", self.handle)
                self.link.flush()  # Another process may be waiting for the memory.


class RemoteProgram(Program):
    def __init__(self, link: Link, compiled: Compiled, written: set[RemoteBuffer]) -> None:
        self._link, self._written = link, written
        self._number, self._memory_used = compiled
        self._reads: set[Extent] = set()
        """The ranges that were read after the last run, which the next run's reply will carry."""
        self._closed = False

    def run(self) -> Fence:
        reply = self._link.start("run", self._number, list(self._reads))
        self._reads = set()
        run = RemoteRun(self._link, reply, self._reads)
        for buffer in self._written:
            buffer.last_run = run
        return run

    def memory_used(self) -> int:
        return self._memory_used

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            with contextlib.suppress(DeviceLostError):
                self._link.defer("discard", self._number)


class RemoteTimedProgram(RemoteProgram, TimedProgram):
    def timings(self) -> Sequence[Timing]:
        timings: list[Timing] = self._link.call("timings", self._number)
        return timings


class RemoteRun(Fence):
    def __init__(self, link: Link, reply: Reply, reads: set[Extent]) -> None:
        self._link, self._reply, self._reads = link, reply, reads

    def wait(self, timeout: float | None = None) -> None:
        self._link.result(self._reply, timeout)

    def take(self, extent: Extent) -> Bytes | None:
        """The bytes of this range, if the run's reply carried them. The next reply will."""
        self._reads.add(extent)
        fetched = self._reply.outcome
        return (
            np.array(fetched.pop(extent)) if type(fetched) is dict and extent in fetched else None
        )


def _numbering() -> Callable[[Buffer], Handle]:
    """Numbers placeholder buffers as they appear, so that all layers share one cached call."""
    handles: dict[Buffer, Handle] = defaultdict(lambda: Handle(len(handles)))
    return handles.__getitem__


def _anonymized(step: Step, number: Callable[[Buffer], Handle]) -> Step:
    return rebind(replace(step, label=""), number)


def _parts(size: int) -> Iterator[tuple[int, int]]:
    """The start and size of each transfer."""
    return ((start, min(PART_BYTES, size - start)) for start in range(0, size, PART_BYTES))
