"""A program as its steps: their names, what they write, their groups, and the time of each."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opdock.backend import Device, Fence, Finished, Program, Step, View
from opdock.simulated import Wrapper


class Timed(Wrapper):
    """Logs the seconds from each step's launch to its fence. Nothing is fused."""

    def __init__(self, inner: Device) -> None:
        super().__init__(inner)
        self.log: list[tuple[Step, float]] = []

    def fuse(self, steps: Sequence[Step]) -> Iterable[range]:
        return ()

    def compile(self, steps: Sequence[Step]) -> Program:
        return _TimedSteps(self, [(step, self.inner.compile([step])) for step in steps])


@dataclass(frozen=True, eq=False)
class _TimedSteps(Program):
    device: Timed
    programs: Sequence[tuple[Step, Program]]

    def run(self) -> Fence:
        for step, program in self.programs:
            began = time.perf_counter()
            program.run().wait()
            self.device.log.append((step, time.perf_counter() - began))
        return Finished()

    def close(self) -> None:
        for _, program in self.programs:
            program.close()


def signature(step: Any) -> str:
    """The op, kinds and operand types of a step, or of a call in a graph, as text."""
    firsts = (*(table[0] for table in step.tables), *step.inputs)
    return f"{op_and_kinds(step)}({', '.join(f'{x.dtype}{list(x.shape)}' for x in firsts)})"


def op_and_kinds(step: Any) -> str:
    return " ".join([step.op.name, *(x for x in step.attrs.values() if isinstance(x, str))])


def units(steps: Sequence[Step]) -> list[range]:
    """Each fusion group, and each step that is in none."""

    def unit(at: int) -> object:
        return at if steps[at].group is None else (steps[at].group,)

    runs = ([*run] for _, run in itertools.groupby(range(len(steps)), unit))
    return [range(run[0], run[-1] + 1) for run in runs]


def grouped(steps: Sequence[Step], groups: Iterable[range]) -> list[Step]:
    """The steps in these fusion groups, and in no others."""
    numbers = {at: group.start for group in groups for at in group}
    return [replace(step, group=numbers.get(at)) for at, step in enumerate(steps)]


def writes(steps: Iterable[Step]) -> list[View]:
    return [view for step in steps for view in step.writes]


def overlap(views: Iterable[View], others: Sequence[View]) -> bool:
    return any(view.meets(other) for view in views for other in others)
