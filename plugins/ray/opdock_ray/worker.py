"""The worker's side: one real device, and the thread that runs the driver's calls on it."""

import itertools
import pickle
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace

import numpy as np

from opdock import DeviceError, OpdockError, installed
from opdock.backend import (
    Buffer,
    Bytes,
    Declined,
    Device,
    DeviceInfo,
    Packing,
    Program,
    Purpose,
    Step,
    Supported,
    TimedProgram,
    Timing,
    View,
)
from opdock_ray.wire import Compiled, Extent, Failure, Handle, Message, rebind_all


class Mailbox:
    """Queues calls, and replies within `heartbeat` seconds, so that silence means a dead worker."""

    def __init__(self, heartbeat: float) -> None:
        self._heartbeat, self._worker, self._thread = heartbeat, Worker(), ThreadPoolExecutor(1)
        self._pending: deque[Future[object]] = deque()
        self._failure: Failure | None = None

    def exchange(self, pieces: Sequence[bytes]) -> list[object]:
        """Take a message, if any, and give the outcomes that are ready, oldest first."""
        if pieces:
            self._pending.append(self._thread.submit(self._serve, Message.joined(pieces)))
        wait(list(itertools.islice(self._pending, 1)), self._heartbeat)
        outcomes = []
        while self._pending and self._pending[0].done():
            outcomes.append(self._pending.popleft().result())
        return outcomes

    def _serve(self, message: Message) -> object:
        """Run a message. A deferred call's error goes to the next call, which may depend on it."""
        for deferred in message.deferred:
            if isinstance(outcome := self._attempt(deferred), Failure):
                self._failure = self._failure or outcome
        if message.call is None:
            return None
        failure, self._failure = self._failure, None
        return failure or self._attempt(message.call)

    def _attempt(self, call: bytes) -> object:
        try:
            name, arguments = pickle.loads(call)
            return getattr(self._worker, name)(*arguments)
        except (Exception, SystemExit) as error:
            return Failure.of(error)


class Worker:
    """The device's interface, with numbers in place of buffers and programs."""

    _device: Device

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._buffers: dict[Buffer, Buffer] = {}
        self._programs: dict[int, Program] = {}
        self._staged = np.empty(0, np.uint8)

    def devices(self) -> list[DeviceInfo]:
        return [info for listing in installed().listings() for info in listing.devices]

    def open(
        self, name: str | None, threads: int | None
    ) -> tuple[DeviceInfo, tuple[int, int], bool]:
        """Its description, its interface, and whether `program_memory` is worth asking."""
        self._device = installed().open(name, threads=threads, vet=False)  # The driver vets it.
        answers = type(self._device).program_memory is not Device.program_memory
        return self._device.info, self._device.interface, answers

    def info(self) -> DeviceInfo:
        return self._device.info

    def import_error(self, op: bytes) -> str | None:
        """Why this pickled op cannot be imported here, or None if it can."""
        try:
            pickle.loads(op)
        except Exception as error:
            return str(error)
        return None

    def supports(self, step: Step) -> Supported | Declined:
        return self._device.supports(step)

    def packing(self, step: Step, weight: View) -> Packing | None:
        return self._device.packing(step, weight)

    def fuse(self, steps: Sequence[Step]) -> tuple[range, ...]:
        return tuple(self._device.fuse(steps))

    def program_memory(self, steps: Sequence[Step]) -> int:
        return self._device.program_memory(steps)

    def allocate(self, size: int, purpose: Purpose) -> Handle:
        handle = Handle(next(self._numbers))
        self._buffers[handle] = self._device.allocate(size, purpose)
        return handle

    def write(self, buffer: Handle, offset: int, data: Bytes) -> None:
        self._buffers[buffer].write(offset, data)

    def read(self, buffer: Handle, offset: int, size: int) -> Bytes:
        return self._buffers[buffer].read(offset, size)

    def free(self, buffer: Handle) -> None:
        self._buffers.pop(buffer).close()

    def stage(self, total: int, offset: int, data: Bytes) -> None:
        """Receive a part of the weight that the next `pack` stores."""
        if not offset:
            self._staged = np.empty(total, np.uint8)
        self._staged[offset : offset + data.size] = data

    def pack(self, target: View) -> None:
        data, self._staged = self._staged, np.empty(0, np.uint8)
        self._device.pack(data, replace(target, buffer=self._buffers[target.buffer]))

    def compile(self, steps: Sequence[Step]) -> Compiled:
        return self._keep(self._device.compile(rebind_all(steps, self._buffers.__getitem__)))

    def compile_timed(self, steps: Sequence[Step]) -> Compiled | None:
        program = self._device.compile_timed(rebind_all(steps, self._buffers.__getitem__))
        return self._keep(program) if program else None

    def timings(self, program: int) -> list[Timing]:
        timed = self._programs[program]
        assert isinstance(timed, TimedProgram)
        return list(timed.timings())

    def run(self, program: int, wanted: Sequence[Extent]) -> dict[Extent, Bytes]:
        try:
            self._programs[program].run().wait()
        except DeviceError:
            raise
        except OpdockError as error:  # A fence raises nothing else.
            raise DeviceError(str(error)) from error
        return {extent: self.read(*extent) for extent in wanted}

    def discard(self, program: int) -> None:
        self._programs.pop(program).close()

    def close(self) -> None:
        self._device.close()

    def _keep(self, program: Program) -> Compiled:
        self._programs[number := next(self._numbers)] = program
        return Compiled(number, program.memory_used() if self._device.interface >= (1, 1) else 0)
