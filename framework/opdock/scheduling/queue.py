"""The core's only way to a device's memory and programs, and so the one place that tracks hazards.

A pending run keeps its program and buffers alive, so nothing that it uses can be freed. A write or
read first waits for the last pending run that it would race with. A run of a joint program is
pending in the queue of each of its devices.

An interrupt may come at any line, so nothing is forgotten until the work that it asks for is done.
"""

from __future__ import annotations

import time
import traceback
import weakref
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

from opdock.backend import Buffer, Device, Fence, Finished, Program, Purpose, Region
from opdock.dataflow import Dataflow
from opdock.dtypes import Bytes
from opdock.errors import DeviceError, DeviceTimeoutError, OpdockError
from opdock.scheduling.stored_programs import StoredPrograms
from opdock.steps import Step

MAX_PENDING = 64


@dataclass(frozen=True, eq=False)
class Allocation:
    """Owns a buffer, which is closed once nothing refers to this."""

    buffer: Buffer
    size: int


@dataclass(frozen=True, eq=False)
class Executable:
    """Owns a program, and keeps the buffers that it uses."""

    program: Program
    uses: frozenset[Allocation]
    writes: frozenset[Allocation]


@dataclass(eq=False)
class Ticket:
    """The status of one launch. It keeps any error, since another caller may wait for it first."""

    queue: Queue
    done: bool = False
    error: DeviceError | None = None


@dataclass(frozen=True)
class Span:
    """Some bytes of an allocation."""

    queue: Queue
    allocation: Allocation
    offset: int
    size: int

    @property
    def region(self) -> Region:
        return Region(self.queue.device, self.allocation.buffer, self.offset, self.size)

    def read(self) -> Bytes:
        return self.queue.read(self.allocation, self.offset, self.size)

    def write(self, data: Bytes) -> None:
        self.queue.write(self.allocation, self.offset, data)


class Joint:
    """Owns a program that runs on several devices at once, and keeps the buffers that it uses."""

    def __init__(self, program: Program, reads: Sequence[Span], writes: Sequence[Span]) -> None:
        self._queues = [span.queue for span in (*reads, *writes)]
        written = frozenset(span.allocation for span in writes)
        uses = written | {span.allocation for span in reads}
        self._executable = Executable(_ClosedOnce(program), uses, written)
        for queue in self._queues:  # The first queue to collect it closes it, before any buffers.
            queue._own(self._executable, self._executable.program)

    def launch(self) -> list[Ticket]:
        return _Launch(self._executable, self._queues).start()


@dataclass(eq=False)
class _Launch:
    """A launch in progress, whose fence an interrupt may lose.

    The device may then be running it, and only a later fence can tell when that is over. So the
    next use of the queue first runs it again. What it writes is undefined in any case.
    """

    executable: Executable
    queues: Sequence[Queue]
    settled: bool = False
    """Whether the queues have its fence, or it has failed."""

    def start(self) -> list[Ticket]:
        for queue in self.queues:
            queue._make_room()
        for queue in self.queues:
            if queue._fence_types != {Finished}:  # A synchronous device has no fence to lose.
                queue._launching = self
        return self.run()

    def run(self) -> list[Ticket]:
        try:
            fence = self.executable.program.run()
        except Exception:
            self._settle()
            raise
        tickets = [queue._track(fence, self.executable) for queue in self.queues]
        self._settle()
        return tickets

    def _settle(self) -> None:
        self.settled = True
        for queue in self.queues:
            queue._launching = None


class Queue:
    """One device's pending runs, and the buffers and programs that are open on it."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._pending: deque[tuple[Ticket, Fence, Executable]] = deque()
        self._launching: _Launch | None = None
        self._fence_types: set[type[Fence]] = set()
        # An owner can be garbage collected during any call, so `collect` does the closing later.
        self._open: dict[weakref.ref[object], Program | Buffer] = {}
        self._unowned: list[weakref.ref[object]] = []
        self._closed = False
        self._stored = StoredPrograms(device) if StoredPrograms.suit(device) else None

    def allocate(self, size: int, purpose: Purpose) -> Allocation:
        self._check_open()
        allocation = Allocation(self.device.allocate(size, purpose), size)
        self._own(allocation, allocation.buffer)
        return allocation

    def compile(self, steps: Sequence[Step], allocations: Collection[Allocation]) -> Executable:
        self._check_open()
        accesses = _accesses(steps, allocations)
        if self._stored and isinstance(steps, Dataflow):
            program = self._stored.compile(steps)
        else:
            program = self.device.compile(steps)
        self._own(executable := Executable(program, *accesses), program)
        return executable

    def compile_timed(
        self, steps: Sequence[Step], allocations: Collection[Allocation]
    ) -> Executable | None:
        """One whose program is a `TimedProgram`, if the device has those."""
        self._check_open()
        accesses = _accesses(steps, allocations)
        if self.device.interface < (1, 1) or (program := self.device.compile_timed(steps)) is None:
            return None
        self._own(executable := Executable(program, *accesses), program)
        return executable

    def launch(self, executable: Executable) -> Ticket:
        return _Launch(executable, [self]).start()[0]

    def write(self, allocation: Allocation, offset: int, data: Bytes) -> None:
        self._settle(allocation, writing=True)
        if data.size:
            allocation.buffer.write(offset, data)

    def read(self, allocation: Allocation, offset: int, size: int) -> Bytes:
        self._settle(allocation, writing=False)
        return allocation.buffer.read(offset, size)

    def share(self, allocation: Allocation) -> Bytes | None:
        """The allocation's own memory, if the host can have that. No pending run still uses it."""
        self._settle(allocation, writing=True)
        return allocation.buffer.share() if self.device.interface >= (1, 1) else None

    def wait(self, ticket: Ticket, timeout: float | None = None) -> None:
        """Wait for `ticket` and all before it. Their errors are stored, not raised."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while not ticket.done:
            self._retire(None if deadline is None else max(0.0, deadline - time.monotonic()))

    def drain(self) -> None:
        self._recover_fence()
        while self._pending:
            self._retire()

    def collect(self) -> None:
        """Close what nothing refers to any more, programs before the buffers that they bind."""
        unowned = self._unowned.copy()
        for key in sorted(unowned, key=lambda key: isinstance(self._open.get(key), Buffer)):
            if key in self._open:
                self._open.pop(key).close()
        del self._unowned[: len(unowned)]

    def close(self) -> None:
        self._closed = True
        self.drain()
        self._unowned += self._open
        self.collect()

    def _retire(self, timeout: float | None = None) -> None:
        """Wait for the oldest pending run, and let go of what it uses."""
        ticket, fence, _ = self._pending[0]
        try:
            if not ticket.done:
                fence.wait(timeout)
        except DeviceTimeoutError:
            raise
        except DeviceError as error:
            ticket.error = without_frames(error)
        ticket.done = True
        self._pending.popleft()

    def _recover_fence(self) -> None:
        if self._launching and not self._launching.settled:
            with suppress(DeviceError):  # Nobody is waiting for that run.
                self._launching.run()
        self._launching = None

    def _make_room(self) -> None:
        self._check_open()
        self._recover_fence()
        if self._unowned:
            self.collect()
        if len(self._pending) >= MAX_PENDING:
            self._retire()

    def _track(self, fence: Fence, executable: Executable) -> Ticket:
        ticket = Ticket(self)
        self._pending.append((ticket, fence, executable))
        self._fence_types.add(type(fence))
        return ticket

    def _settle(self, allocation: Allocation, *, writing: bool) -> None:
        """Wait for the last pending run that a write or a read of `allocation` would race with."""
        self._check_open()
        self._recover_fence()
        for ticket, _, executable in reversed(self._pending):
            if allocation in (executable.uses if writing else executable.writes):
                self.wait(ticket)
                return

    def _own(self, owner: object, resource: Program | Buffer) -> None:
        self._open[weakref.ref(owner, self._unowned.append)] = resource

    def _check_open(self) -> None:
        if self._closed:
            raise OpdockError("the scheduler is closed")


def _accesses(
    steps: Sequence[Step], allocations: Collection[Allocation]
) -> tuple[frozenset[Allocation], frozenset[Allocation]]:
    """The allocations that `steps` use, and those that they write."""
    owners = {id(allocation.buffer): allocation for allocation in allocations}
    writes = frozenset(owners[id(view.buffer)] for step in steps for view in step.writes)
    reads = frozenset(owners[id(view.buffer)] for step in steps for view in step.reads)
    return reads | writes, writes


class _ClosedOnce(Program):
    def __init__(self, program: Program) -> None:
        self._program, self._closed = program, False

    def run(self) -> Fence:
        return self._program.run()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._program.close()


def without_frames(error: DeviceError) -> DeviceError:
    """`error` with its traceback turned into a note, since frames would keep the run's memory."""
    if error.__traceback__:
        error.add_note("".join(["First raised as:\n", *traceback.format_exception(error)]))
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)
