"""Devices that wrap any other and behave like awkward hardware, so that tests need no GPU."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opdock.backend import (
    Buffer,
    Declined,
    Device,
    DeviceInfo,
    Fence,
    Finished,
    Program,
    Purpose,
    Region,
    Supported,
    TimedProgram,
    Timing,
)
from opdock.dataflow import Dataflow
from opdock.dtypes import Bytes
from opdock.errors import DeviceError, DeviceTimeoutError, OutOfMemoryError
from opdock.steps import Packing, Step, View

__all__ = ["Capped", "Cramped", "Faulty", "Lazy", "Linked", "Minimal", "Wrapper"]


class Wrapper(Device):
    """Passes calls on to `inner`, which it owns. Subclasses override some of them.

    It offers none of the inner device's joint or stored programs, whose runs would get round
    `launch`.
    """

    suffix: str = ""
    """What it adds to the inner device's name."""

    def __init__(self, inner: Device) -> None:
        self.inner: Device = inner
        self.interface = inner.interface

    @property
    def info(self) -> DeviceInfo:
        info = self.inner.info
        return replace(info, name=info.name + self.suffix)

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        return self.inner.allocate(size, purpose)

    def supports(self, step: Step) -> Supported | Declined:
        return self.inner.supports(step)

    def compile(self, steps: Sequence[Step]) -> Program:
        return self.relay(self.inner.compile(self._for_inner(steps)), steps)

    def compile_timed(self, steps: Sequence[Step]) -> TimedProgram | None:
        """The inner device's, unless that would get round a subclass's own `compile`."""
        if type(self).compile is not Wrapper.compile or self.inner.interface < (1, 1):
            return None
        timed = self.inner.compile_timed(self._for_inner(steps))
        return timed and _TimedRelay(self.relay(timed, steps), timed)

    def relay(self, program: Program, steps: Sequence[Step]) -> Program:
        """The inner device's `program` as one of this device's, whose runs go through `launch`."""
        return _Relay(program, steps, self.launch)

    def launch(self, program: Program, steps: Sequence[Step]) -> Fence:
        """Run the inner device's `program`, which was compiled from `steps`."""
        return program.run()

    def packing(self, step: Step, weight: View) -> Packing | None:
        return self.inner.packing(step, weight)

    def pack(self, data: Bytes, target: View) -> None:
        self.inner.pack(data, target)

    def fuse(self, steps: Sequence[Step]) -> Iterable[range]:
        return self.inner.fuse(steps)

    def program_memory(self, steps: Sequence[Step]) -> int:
        return self.inner.program_memory(self._for_inner(steps))

    def close(self) -> None:
        self.inner.close()

    def _for_inner(self, steps: Sequence[Step]) -> Sequence[Step]:
        """The steps without the groups of a subclass's `fuse`, since a device trusts its groups."""
        if type(self).fuse is Wrapper.fuse or all(step.group is None for step in steps):
            return steps
        apart = [replace(step, group=None) for step in steps]
        if isinstance(steps, Dataflow):
            return Dataflow(apart, ((x, steps.value(x)) for step in steps for x in step.views))
        return apart


class Lazy(Wrapper):
    """Runs nothing until a fence is waited on, and then reads its buffers as they are by then."""

    suffix = "+lazy"

    def __init__(self, inner: Device) -> None:
        super().__init__(inner)
        self._backlog: deque[_Deferred] = deque()

    def launch(self, program: Program, steps: Sequence[Step]) -> Fence:
        return _Deferred(program, [self._backlog])


class Linked(Lazy):
    """A lazy device that has copies and all-reduces with every other such device."""

    suffix = "+linked"

    def compile_copy(self, source: Region, target: Region) -> Program | None:
        return self._joint([source, target], _Exchange([source], [target]))

    def compile_all_reduce(self, regions: Sequence[Region]) -> Program | None:
        return self._joint(regions, _Exchange(regions, regions))

    def _joint(self, regions: Sequence[Region], exchange: Program) -> Program | None:
        backlogs = [x.device._backlog for x in regions if isinstance(x.device, Linked)]
        if len(backlogs) < len(regions):
            return None
        return _Relay(exchange, (), lambda program, _: _Deferred(program, backlogs))


class Cramped(Wrapper):
    """Has a tiny largest buffer and an odd alignment."""

    suffix = "+cramped"

    def __init__(self, inner: Device, max_buffer: int = 64 << 10) -> None:
        super().__init__(inner)
        self._max_buffer = max_buffer

    @property
    def info(self) -> DeviceInfo:
        info = super().info
        limit = min(self._max_buffer, info.max_buffer)
        # An op whose workspace outgrows a buffer is decomposed, but only in a large batch.
        return replace(info, max_buffer=limit, alignment=3 * info.alignment, batch_invariant=False)

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        if size > self._max_buffer:
            raise OutOfMemoryError(
                f"{size:,} bytes exceed the largest buffer, {self._max_buffer:,}"
            )
        return super().allocate(size, purpose)


class Capped(Wrapper):
    """Has `memory` bytes of its own, as a small GPU would, and refuses to allocate past them."""

    def __init__(self, inner: Device, memory: int) -> None:
        super().__init__(inner)
        self.suffix = f"+capped={memory / 2**20:.6g}"
        self._memory, self._free = memory, memory

    @property
    def info(self) -> DeviceInfo:
        return replace(
            super().info,
            total_memory=self._memory,
            free_memory=self._free,
            shares_host_memory=False,
        )

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        if size > self._free:
            raise OutOfMemoryError(f"{size:,} bytes exceed the {self._free:,} that are free")
        buffer = super().allocate(size, purpose)
        close = buffer.close

        def refund() -> None:
            del buffer.close
            self._free += size
            close()

        # The inner device knows its buffers by their class, so they cannot be wrapped.
        buffer.close = refund  # type: ignore[method-assign]
        self._free -= size
        return buffer


class Minimal(Wrapper):
    """Has the primitives and nothing else: no fused op, packing or fusion."""

    suffix = "+minimal"

    @property
    def info(self) -> DeviceInfo:
        # Decompositions tile by the shape of the batch, and the tiling sets the order of sums.
        return replace(super().info, batch_invariant=False)

    def supports(self, step: Step) -> Supported | Declined:
        return super().supports(step) if step.op.primitive else Declined("it has only primitives")

    def packing(self, step: Step, weight: View) -> None:
        return None

    def fuse(self, steps: Sequence[Step]) -> Iterable[range]:
        return ()


class Faulty(Wrapper):
    """Fails one `allocation` or one `run`, counted from 1, and works before and after."""

    suffix = "+faulty"

    def __init__(self, inner: Device, *, allocation: int = 0, run: int = 0) -> None:
        super().__init__(inner)
        self._allocations_left, self._runs_left = allocation, run

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        self._allocations_left -= 1
        if self._allocations_left == 0:
            raise OutOfMemoryError(f"simulated failure to allocate {size:,} bytes of {purpose}")
        return super().allocate(size, purpose)

    def launch(self, program: Program, steps: Sequence[Step]) -> Fence:
        self._runs_left -= 1
        return _Failed() if self._runs_left == 0 else program.run()


@dataclass(frozen=True, eq=False)
class _Relay(Program):
    inner: Program
    steps: Sequence[Step]
    launch: Callable[[Program, Sequence[Step]], Fence]

    def run(self) -> Fence:
        return self.launch(self.inner, self.steps)

    def memory_used(self) -> int:
        return self.inner.memory_used()

    def close(self) -> None:
        self.inner.close()


@dataclass(frozen=True, eq=False)
class _TimedRelay(TimedProgram):
    relay: Program
    timed: TimedProgram

    def run(self) -> Fence:
        return self.relay.run()

    def timings(self) -> Sequence[Timing]:
        return self.timed.timings()

    def close(self) -> None:
        self.relay.close()


class _Failed(Fence):
    def wait(self, timeout: float | None = None) -> None:
        raise DeviceError("simulated failure of a run")


@dataclass(frozen=True, eq=False)
class _Exchange(Program):
    """Gives each target the bytes of the one source, or the f32 sum of several."""

    sources: Sequence[Region]
    targets: Sequence[Region]

    def run(self) -> Fence:
        first, *others = (x.buffer.read(x.offset, x.size) for x in self.sources)
        with np.errstate(all="ignore"):
            for other in others:
                first.view(np.float32)[...] += other.view(np.float32)
        for target in self.targets:
            target.buffer.write(target.offset, first)
        return Finished()


class _Deferred(Fence):
    """The fence of a run that has not started, and is queued last in each of `backlogs`."""

    def __init__(self, program: Program, backlogs: Sequence[deque[_Deferred]]) -> None:
        self._program, self._backlogs = program, backlogs
        self._started: Fence | None = None
        self._error: DeviceError | None = None
        for backlog in backlogs:
            backlog.append(self)

    def wait(self, timeout: float | None = None) -> None:
        self._finish(timeout)
        if self._error:
            raise self._error

    def _finish(self, timeout: float | None) -> None:
        if self not in self._backlogs[0]:
            return
        for backlog in self._backlogs:
            while backlog[0] is not self:
                backlog[0]._finish(timeout)
        try:
            self._started = self._started or self._program.run()
            self._started.wait(timeout)
        except DeviceTimeoutError:
            raise
        except DeviceError as error:
            self._error = error
        for backlog in self._backlogs:
            backlog.popleft()
