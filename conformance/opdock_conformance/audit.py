"""Device wrappers that check the rules which no output shows, such as stray writes."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TypeVar

import numpy as np

from opdock import Graph, GraphError, OutOfMemoryError, Plan, Scheduler, ops
from opdock.backend import (
    Buffer,
    Bytes,
    Declined,
    Device,
    DeviceInfo,
    Fence,
    Finished,
    Packing,
    Program,
    Purpose,
    Step,
    Supported,
    View,
)
from opdock.dtypes import i32
from opdock.simulated import Wrapper
from opdock_conformance.cases import NotRunError, Outcome, Route, ViolationError, blame
from opdock_conformance.interpreter import Companion
from opdock_conformance.numerics import Declaration
from opdock_conformance.operands import poison

T = TypeVar("T")

GUARD_BYTES = 4096

_FIRST_TAG = 40  # Operands take the lower tags of `poison`.


class Audited(Wrapper):
    """Checks the device's answers, poisons new memory and ends each buffer with a guard.

    It turns the device's errors into violations, so any other error is the core's refusal.
    """

    def __init__(self, inner: Device) -> None:
        super().__init__(inner)
        self.declared: set[Declaration] = set()
        """Every precision that the device has declared, with the op and types that it was for."""
        self.programs = 0
        """How many it has compiled."""
        self.buffers: dict[int, tuple[Buffer, int, Purpose]] = {}
        self._info = inner.info

    @property
    def info(self) -> DeviceInfo:
        """The info from the start. Asking for the free memory takes longer than most cases."""
        return self._info

    def supports(self, step: Step) -> Supported | Declined:
        with blame("`supports`"):
            answer = super().supports(step)
        call = f"{step.op} of {', '.join(map(str, step.types))}"
        if isinstance(answer, Declined):
            if step.mandatory and not self._info.accelerator:
                raise ViolationError(f"it declines {call}, which is mandatory: {answer.reason}")
        elif not isinstance(answer, Supported):
            raise ViolationError(f"`supports` gave {answer!r}, not a Supported or a Declined")
        elif not step.op.admits(answer.precision, step.types):
            raise ViolationError(f"it declares {answer.precision} for {call}, which is not allowed")
        elif answer.precision.narrow and (since := step.op.narrow_since or (1, 0)) > self.interface:
            raise ViolationError(
                f"it declares {answer.precision} for {call}, which is not allowed "
                "before interface {}.{}".format(*since)
            )
        else:
            self.declared.add(Declaration(step.op, step.types, answer.precision))
        return answer

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        padded = min(size + GUARD_BYTES, self._info.max_buffer)
        with blame("`allocate`"):
            try:
                buffer = _check_type(super().allocate(padded, purpose), Buffer, "allocate")
            except OutOfMemoryError:
                # The core knows nothing of the guards, nor of what other programs have taken since.
                if padded + self._info.alignment > self.inner.info.free_memory:
                    raise NotRunError("too large") from None
                raise
        with blame("`write`"):
            buffer.write(0, poison(padded, _FIRST_TAG + len(self.buffers)))
        self.buffers[id(buffer)] = buffer, padded, purpose
        return buffer

    def packing(self, step: Step, weight: View) -> Packing | None:
        with blame("`packing`"):
            return super().packing(step, weight)

    def pack(self, data: Bytes, target: View) -> None:
        buffer, size, _ = self.buffers[id(target.buffer)]
        around = (0, target.offset), (target.end, size)
        before, source = [_read(buffer, *each) for each in around], data.copy()
        with blame("`pack`"):
            super().pack(source, target)
        if not np.array_equal(source, data):
            raise ViolationError("`pack` changed the weight that it was given")
        source[...] = 0xFF
        after = [_read(buffer, *each) for each in around]
        if changed := sum(np.count_nonzero(x != y) for x, y in zip(before, after, strict=True)):
            raise ViolationError(
                f"`pack` wrote {changed} bytes outside the {target.end - target.offset} "
                "that `packing` stated"
            )

    def fuse(self, steps: Sequence[Step]) -> Iterable[range]:
        with blame("`fuse`"):
            return list(super().fuse(steps))

    def compile(self, steps: Sequence[Step]) -> Program:
        with blame("`compile`"):
            program = _check_type(self.inner.compile(steps), Program, "compile")
        self.programs += 1
        if self.interface >= (1, 1):
            with blame("`memory_used`"):
                used = _check_type(program.memory_used(), int, "memory_used")
            if used and not 0 < used <= (foreseen := self.program_memory(steps)):
                raise ViolationError(
                    f"a program holds {used:,} bytes, where `program_memory` gave {foreseen:,}"
                )
        return self.relay(program, steps)

    def program_memory(self, steps: Sequence[Step]) -> int:
        with blame("`program_memory`"):
            return _check_type(self.inner.program_memory(steps), int, "program_memory")

    def launch(self, program: Program, steps: Sequence[Step]) -> Fence:
        return _check_type(program.run(), Fence, "run")

    def outcome(self, route: Route, worst: float) -> Outcome:
        """That of a graph, unless an accelerator ran none of it."""
        precisions = tuple({str(each.precision) for each in self.declared})
        is_idle = self._info.accelerator and not self.programs
        return Outcome("declined") if is_idle else Outcome(route, precisions, worst)

    def close(self) -> None:
        """Leave the inner device open, since later cases use it."""


class Watched(Audited):
    """An audited device that also checks that each run changes only its outputs.

    It reads every buffer around each run, so none may be closed before the last.
    """

    def launch(self, program: Program, steps: Sequence[Step]) -> Fence:
        before = [_read(buffer, 0, size) for buffer, size, _ in self.buffers.values()]
        with blame("the run"):
            super().launch(program, steps).wait()
        for (buffer, size, purpose), old in zip(self.buffers.values(), before, strict=True):
            if (changed := _read(buffer, 0, size) != old).any():
                check_changes(changed.view(np.uint8), buffer, purpose, steps)
        return Finished()


def _check_type(answer: T, kind: type, method: str) -> T:
    if not isinstance(answer, kind):
        raise ViolationError(f"`{method}` gave {answer!r:.80}, not a {kind.__name__}")
    return answer


def _read(buffer: Buffer, start: int, stop: int) -> Bytes:
    if not (size := stop - start):
        return np.empty(0, np.uint8)
    data = buffer.read(start, size)
    if not isinstance(data, np.ndarray) or data.dtype != np.uint8 or data.shape != (size,):
        raise ViolationError(f"`read` gave {data!r:.80}, not a flat array of {size} uint8")
    return data


def check_changes(changed: Bytes, buffer: Buffer, purpose: Purpose, steps: Sequence[Step]) -> None:
    """Raise if a byte that is marked in `changed` is not one that `steps` may write."""
    targets = [view for step in steps for view in step.writes if view.buffer is buffer]
    for view in targets:
        view.raw(changed)[...] = 0
    if not np.count_nonzero(changed):
        return
    stray = np.flatnonzero(changed)
    if not targets:
        raise ViolationError(f"it changed {stray.size} bytes of an input, the first at {stray[0]}")
    what = "a workspace or temporary" if purpose == "scratch" else "its output"
    start, end = min(view.offset for view in targets), max(view.end for view in targets)
    raise ViolationError(
        f"it wrote {stray.size} bytes outside {what}, the first at byte {stray[0]} of the buffer; "
        f"it may write only to its elements within bytes {start} to {end}"
    )


def companions(device: Device) -> list[Device]:
    """What must be beside a device for any graph to run."""
    return [Companion()] if device.info.accelerator else []


def plan_for(scheduler: Scheduler, graph: Graph) -> Plan:
    """A plan on audited devices, unless the core finds that they cannot take the graph."""
    try:
        return scheduler.compile(graph)
    except GraphError:
        raise NotRunError("declined") from None
    except OutOfMemoryError:
        raise NotRunError("too large") from None


def route_of(plan: Plan, op: ops.Op | None = None) -> Route:
    """How the plan runs `op`, or else the furthest from native of all its ops."""
    kinds = {note.kind for note in plan.schedule.notes if not op or note.op == op.name}
    return (
        "decomposed" if "decomposed" in kinds else "converted" if "converted" in kinds else "native"
    )


def declines(device: Device, step: Step) -> bool:
    """Whether the device declines a mandatory step, as only an accelerator may."""
    return isinstance(device.supports(step), Declined) and device.info.accelerator


def with_workspace(device: Device, step: Step, stack: ExitStack) -> Step:
    """A mandatory step, ready to compile. `stack` closes its workspace."""
    answer = device.supports(step)
    if isinstance(answer, Declined):
        if device.info.accelerator:
            raise NotRunError("declined")
        raise ViolationError(f"it declines {step.op} of i32, which is mandatory: {answer.reason}")
    if not (words := -(-answer.workspace // i32.block_bytes)):
        return step
    buffer = stack.enter_context(closing(device.allocate(i32.nbytes(words), "scratch")))
    return replace(step, workspace=View(buffer, 0, i32, (words,), (1,)))
