"""The part of `claims` that takes several devices: copies between them, and all-reduces."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np

from opdock import UnavailableError, installed, ops
from opdock.backend import Buffer, Bytes, Device, Fence, Program, Region, Step, View
from opdock.dtypes import f32, i32
from opdock_conformance.audit import with_workspace
from opdock_conformance.cases import Case, NotRunError, Outcome, Subject, ViolationError
from opdock_conformance.drawing import Drawer
from opdock_conformance.handles import open_another
from opdock_conformance.interpreter import Interpreter

_WORD = 4
_GUARD_WORDS = 64
_MOST_DEVICES = 4
_LARGEST_TERM = 1 << 20
"""Sums of such integers are exact in f32, in any order."""


@dataclass(frozen=True)
class Exchange(Case):
    """A joint program, run twice, between runs on each device that fill and then reuse its region.

    Nothing waits in between, so only the devices keep the order.
    """

    sums: bool
    size: int
    offsets: tuple[int, ...]
    """The offset of each device's region. The device under test has the first."""
    first_wait: int
    seed: int

    def check(self, device: Device) -> Outcome:
        method = "compile_all_reduce" if self.sums else "compile_copy"
        if getattr(type(device), method) is getattr(Device, method):
            raise NotRunError("declined")
        with ExitStack() as stack:
            devices = [device, *islice(_others(device, stack), len(self.offsets) - 1)]
            words = (max(self.offsets) + self.size) // _WORD + _GUARD_WORDS
            sides = [_Side(each, words, stack) for each in devices]
            regions = [
                Region(side.device, side.shared, offset, self.size)
                for side, offset in zip(sides, self.offsets, strict=False)
            ]
            joint = self._compile(regions)
            stack.callback(joint.close)
            rng = np.random.default_rng(self.seed)
            for reused in True, False:
                values = rng.integers(-_LARGEST_TERM, _LARGEST_TERM, (len(sides), words))
                self._run(joint, sides, values.astype(np.float32).view(np.uint8), reused)
        return Outcome()

    def _compile(self, regions: Sequence[Region]) -> Program:
        own, program = regions[0], None
        if len(regions) > 1 and self.sums:
            program = own.device.compile_all_reduce(regions)
        elif len(regions) > 1:
            program = own.device.compile_copy(regions[1], own)
        if program is None:
            raise NotRunError("declined")
        return program

    def _run(self, joint: Program, sides: Sequence[_Side], before: Bytes, reused: bool) -> None:
        for side, data in zip(sides, before, strict=True):
            side.given.write(0, data)
            side.fill.run()
        fences: list[Fence] = [joint.run()]
        if reused:
            fences = [side.reuse.run() for side in sides]
        for at in range(len(fences)):
            fences[(self.first_wait + at) % len(fences)].wait()
        for index, (side, expected) in enumerate(zip(sides, self._after(before), strict=True)):
            got = (side.kept if reused else side.shared).read(0, expected.size)
            if (wrong := np.flatnonzero(got != expected)).size:
                when = "in the next run" if reused else "after the joint program's own fence"
                raise ViolationError(
                    f"{wrong.size} bytes are wrong {when} on device {index} of {len(sides)}, "
                    f"from byte {wrong[0]} to byte {wrong[-1]} of its buffer"
                )

    def _after(self, before: Bytes) -> Bytes:
        after = before.copy()
        parts = [row[at : at + self.size] for row, at in zip(after, self.offsets, strict=False)]
        if self.sums:
            total = sum(part.view(np.float32) for part in parts)
            for part in parts:
                part.view(np.float32)[...] = total
        else:
            parts[0][...] = parts[1]
        return after

    def __str__(self) -> str:
        what = "an all-reduce" if self.sums else "a copy from device 1 to device 0"
        return f"{what} of {self.size} bytes, at the offsets {list(self.offsets)}"


class _Side:
    """One device's buffers and programs.

    `fill` copies `given` to `shared`. `reuse` copies that to `kept`, and then overwrites it.
    """

    def __init__(self, device: Device, words: int, stack: ExitStack) -> None:
        def allocate() -> Buffer:
            buffer = stack.enter_context(closing(device.allocate(f32.nbytes(words), "state")))
            buffer.write(0, np.full(f32.nbytes(words), 0xFF, np.uint8))
            return buffer

        def copies(*pairs: tuple[Buffer, Buffer]) -> Program:
            views = [[View(buffer, 0, i32, (words,), (1,)) for buffer in pair] for pair in pairs]
            steps = [Step(ops.copy, (), (x,), (out,), {}) for x, out in views]
            program = device.compile([with_workspace(device, step, stack) for step in steps])
            return stack.enter_context(closing(program))

        self.device = device
        self.given, self.shared, self.kept, junk = (allocate() for _ in range(4))
        self.fill = copies((self.given, self.shared))
        self.reuse = copies((self.shared, self.kept), (junk, self.shared))


def _others(device: Device, stack: ExitStack) -> Iterator[Device]:
    """Each other device of its backend that opens. With none, a second handle on itself."""
    if isinstance(device, Interpreter):
        yield from (open_another(device) for _ in range(_MOST_DEVICES))
        return
    own, plus, simulations = device.info.name.partition("+")
    listing = next(x for x in installed().listings() if x.backend == own.partition(":")[0])
    for name in [info.name for info in listing.devices if info.name != own] or [own]:
        with suppress(UnavailableError):
            yield stack.enter_context(installed().open(name + plus + simulations, vet=False))


def _exchange(d: Drawer, *, sums: bool) -> Exchange:
    unit, count = (_WORD, d.integer(2, _MOST_DEVICES)) if sums else (1, 2)
    offsets = tuple(unit * d.pick((0, 256, 1, 3)) for _ in range(count))
    size = unit * max(1, d.extent())
    return Exchange(sums, size, offsets, d.integer(0, count - 1), d.integer(0, 1 << 16))


SUBJECTS = [
    Subject("claims", "copy between devices", lambda d: _exchange(d, sums=False), 0.4),
    Subject("claims", "all-reduce", lambda d: _exchange(d, sums=True), 0.4),
]
