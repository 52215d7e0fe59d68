"""A program as its steps: their names, what they write, and their groups."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from opdock.backend import Step, View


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
