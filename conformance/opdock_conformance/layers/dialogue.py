"""A state machine over a device's raw interface, compared with the same actions on byte arrays.

Its programs are of i32 steps, which are exact on any bytes. It waits for a run only where the
contract says that it must, so several are often pending.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import get_args

import numpy as np

from opdock import DeviceTimeoutError, Placeholder, ops
from opdock.backend import Buffer, Bytes, Device, Fence, Program, Purpose, Step, View
from opdock.dtypes import i32
from opdock_conformance.accelerators.assisted import assisted
from opdock_conformance.audit import with_workspace
from opdock_conformance.cases import Case, NotRunError, Outcome, Part, ViolationError, blame
from opdock_conformance.drawing import Drawer
from opdock_conformance.interpreter import Interpreter
from opdock_conformance.judge import demand_same

_SLOTS = 4
"""How many operands fit in each buffer."""
_WRITABLE = ("state", "scratch", "output")
_ACTION_KINDS = (*["run"] * 3, "compile", "rebuild", "write", "read", "wait", "allocate", "close")


@dataclass(frozen=True)
class Allocate(Part):
    """Allocate a buffer, and write all of it."""

    buffer: int
    size: int
    purpose: Purpose


@dataclass(frozen=True)
class Write(Part):
    buffer: int
    offset: int
    size: int


@dataclass(frozen=True)
class Read(Part):
    buffer: int
    offset: int
    size: int


@dataclass(frozen=True)
class Free(Part):
    """Read all of a buffer, and close it."""

    buffer: int


@dataclass(frozen=True)
class Sum(Part):
    """`out = kind(a, b)` on `length` words. Each operand is a buffer and an offset in bytes."""

    kind: str
    length: int
    a: tuple[int, int]
    b: tuple[int, int]
    out: tuple[int, int]

    @property
    def buffers(self) -> set[int]:
        return {self.a[0], self.b[0], self.out[0]}

    def step(self, buffer_of: Callable[[int], Buffer]) -> Step:
        places = self.a, self.b, self.out
        a, b, out = (View.dense(buffer_of(x), offset, i32, [self.length]) for x, offset in places)
        return Step(ops.binary, (), (a, b), (out,), {"kind": self.kind})


@dataclass(frozen=True)
class Compile(Part):
    program: int
    steps: tuple[Sum, ...]


@dataclass(frozen=True)
class Run(Part):
    program: int


@dataclass(frozen=True)
class Wait(Part):
    """Wait for the run that is `back` before the newest. With `poll`, try a timeout of 0 first."""

    back: int
    poll: bool


@dataclass(frozen=True)
class Close(Part):
    program: int


Action = Allocate | Write | Read | Free | Compile | Run | Wait | Close


@dataclass(frozen=True)
class Dialogue(Case):
    actions: tuple[Action, ...]

    def check(self, device: Device) -> Outcome:
        sizes = [action.size for action in self.actions if isinstance(action, Allocate)]
        if max(sizes) > device.info.max_buffer or sum(sizes) > device.info.free_memory:
            raise NotRunError("too large")
        sums = (x for each in self.actions if isinstance(each, Compile) for x in each.steps)
        device = assisted(device, (x.step(partial(Placeholder, "state")) for x in sums))
        with closing(_Executor(Interpreter())) as model, closing(_Executor(device)) as executor:
            reads = []
            for at, action in enumerate(self.actions):
                with blame(f"action {at}, {action},"):
                    reads.append((executor.execute(action, at), model.execute(action, at)))
            # Compare last, to check that later actions leave the arrays that were read unchanged.
            for at, (got, expected) in enumerate(reads):
                if expected is None:
                    continue
                form = expected.dtype, expected.shape
                if not isinstance(got, np.ndarray) or (got.dtype, got.shape) != form:
                    raise ViolationError(
                        f"action {at} must give {expected.size} flat uint8, not {got!r}"
                    )
                demand_same(
                    "byte", got, expected, f"action {at}, {self.actions[at]}, read wrong bytes"
                )
        return Outcome()

    def __str__(self) -> str:
        lines = []
        for at, action in enumerate(self.actions):
            if isinstance(action, Compile):
                lines += [
                    f"{at}: Compile(program={action.program})",
                    *(f"     {x}" for x in action.steps),
                ]
            else:
                lines.append(f"{at}: {action}")
        return "\n".join(["these actions", *lines])


class _Executor:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._buffers: dict[int, tuple[Buffer, int]] = {}
        self._programs: dict[int, tuple[Program, tuple[Sum, ...], ExitStack]] = {}
        self._runs: list[tuple[Fence, int]] = []
        self._over = 0
        """The number of runs known to have ended."""

    def execute(self, action: Action, seed: int) -> Bytes | None:
        match action:
            case Allocate(buffer, size, purpose):
                self._buffers[buffer] = self._device.allocate(size, purpose), size
                self.execute(Write(buffer, 0, size), seed)
            case Write(buffer, offset, size):
                self._wait_for(
                    [p for p, steps in self._steps() if any(buffer in x.buffers for x in steps)]
                )
                data = np.random.default_rng(seed).integers(256, size=size, dtype=np.uint8)
                self._buffers[buffer][0].write(offset, data)
                data[...] = 0
            case Read(buffer, offset, size):
                self._wait_for(
                    [p for p, steps in self._steps() if any(buffer == x.out[0] for x in steps)]
                )
                return self._buffers[buffer][0].read(offset, size)
            case Free(buffer):
                data = self._buffers[buffer][0].read(0, self._buffers[buffer][1])
                self._buffers.pop(buffer)[0].close()
                return data
            case Compile(program, sums):
                stack = ExitStack()
                steps = [x.step(lambda buffer: self._buffers[buffer][0]) for x in sums]
                steps = [with_workspace(self._device, step, stack) for step in steps]
                compiled = stack.enter_context(closing(self._device.compile(steps)))
                self._programs[program] = compiled, sums, stack
            case Run(program):
                self._runs.append((self._programs[program][0].run(), program))
            case Wait(back, poll):
                self._wait(len(self._runs) - 1 - back, poll)
            case Close(program):
                self._wait_for([program])
                self._programs.pop(program)[2].close()
        return None

    def close(self) -> None:
        for program in list(self._programs):
            self.execute(Close(program), 0)
        for buffer, _ in self._buffers.values():
            buffer.close()

    def _steps(self) -> list[tuple[int, tuple[Sum, ...]]]:
        return [(program, steps) for program, (_, steps, _) in self._programs.items()]

    def _wait_for(self, programs: list[int]) -> None:
        """Wait for the last run of `programs` alone. Runs are in order, so it covers the rest."""
        runs = [at for at, (_, program) in enumerate(self._runs) if program in programs]
        if runs and runs[-1] >= self._over:
            self._wait(runs[-1])

    def _wait(self, run: int, poll: bool = False) -> None:
        fence, program = self._runs[run]
        if program not in self._programs:
            return  # A fence need not outlive its program.
        try:
            fence.wait(0 if poll else None)
        except DeviceTimeoutError:
            if not poll:
                raise
            fence.wait()
        self._over = max(self._over, run + 1)


class _ActionDrawer:
    """Draws actions that the contract allows in the state so far."""

    def __init__(self, d: Drawer) -> None:
        self._d, self._names = d, count()
        self._words = d.pick([4, 4, 61, 1024, 1 << 16])
        self._buffers: dict[int, Allocate] = {}
        self._programs: dict[int, Compile] = {}
        self._runs = 0
        self.actions: list[Action] = []
        self._allocate("state")

    def act(self) -> None:
        d = self._d
        match d.pick(_ACTION_KINDS):
            case "run" | "rebuild" | "compile" if not self._programs:
                self._compile(tuple(d.several(self._sum, 6)))
            case "run":
                self._run(d.pick(list(self._programs)))
            case "compile":
                self._compile(tuple(d.several(self._sum, 6)))
            case "rebuild":
                self._rebuild(self._programs[d.pick(list(self._programs))])
            case "write":
                self.actions.append(Write(*self._range()))
            case "read":
                self.actions.append(Read(*self._range()))
            case "wait" if self._runs:
                self.actions.append(Wait(d.integer(0, min(self._runs - 1, 3)), d.chance(2)))
            case "allocate":
                self._allocate(d.pick(get_args(Purpose)))
            case "close" if self._programs and not d.chance(3):
                self._close(d.pick(list(self._programs)))
            case "close" if len(self._buffers) > 1:
                self._free(d.pick(list(self._buffers)[1:]))

    def finish(self) -> Dialogue:
        self.actions += (Read(x.buffer, 0, x.size) for x in self._buffers.values())
        return Dialogue(tuple(self.actions))

    def _free(self, buffer: int) -> None:
        for program in list(self._programs.values()):
            if any(buffer in step.buffers for step in program.steps):
                self._close(program.program)
        self.actions.append(Free(self._buffers.pop(buffer).buffer))

    def _allocate(self, purpose: Purpose) -> None:
        size = i32.nbytes(_SLOTS * self._words) + self._d.pick([0, 1, 2, 7])
        self.actions.append(action := Allocate(next(self._names), size, purpose))
        self._buffers[action.buffer] = action

    def _range(self) -> tuple[int, int, int]:
        target = self._buffers[self._d.pick(list(self._buffers))]
        offset = self._d.integer(0, target.size - 1) if self._d.chance(2) else 0
        return target.buffer, offset, self._d.integer(1, target.size - offset)

    def _place(self, *, written: bool = False) -> tuple[int, int]:
        able = [x.buffer for x in self._buffers.values() if not written or x.purpose in _WRITABLE]
        return self._d.pick(able), i32.nbytes(self._words * self._d.integer(0, _SLOTS - 1))

    def _sum(self) -> Sum:
        kind, length = self._d.pick(["add", "sub", "mul"]), self._words - self._d.integer(0, 1)
        return Sum(kind, length, self._place(), self._place(), self._place(written=True))

    def _compile(self, steps: tuple[Sum, ...]) -> None:
        self.actions.append(action := Compile(next(self._names), steps))
        self._programs[action.program] = action
        if not self._d.chance(4):
            self._run(action.program)

    def _rebuild(self, old: Compile) -> None:
        """Compile the same steps again, with one property of one step changed."""
        steps, other = list(old.steps), self._sum()
        at, name = self._d.integer(0, len(steps) - 1), self._d.pick(["kind", "length", "a", "out"])
        steps[at] = replace(steps[at], **{name: getattr(other, name)})
        self._compile(tuple(steps))

    def _run(self, program: int) -> None:
        self._runs += 1
        self.actions.append(Run(program))

    def _close(self, program: int) -> None:
        self.actions.append(Close(self._programs.pop(program).program))


def dialogue(d: Drawer) -> Dialogue:
    drawer = _ActionDrawer(d)
    d.several(lambda: d.several(drawer.act, 8), 12)
    return drawer.finish()
