"""Steps that a device got wrong, as plain data, and as a list with one entry for each kind."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Self, TypeAlias

from opdock.backend import Step, View
from opdock.dtypes import f32, i32
from opdock_conformance.judge import Picture
from opdock_conformance.stepwise import op_and_kinds, signature

Joined: TypeAlias = Literal["alone", "fused", "program"]
"""Whether some steps are a single one, a fusion group, or a part of a program."""

PROGRAMS, FUSION = "whole programs", "fusion groups"

_LISTED = 6
"""A longer list, of steps or of weights, is cut to this many."""


@dataclass(frozen=True)
class Site:
    """Some steps of a model, without their buffers, so that they can go to another process."""

    subject: str
    """The op and the type of its weight or cache, or else `FUSION` or `PROGRAMS`."""
    kind: str = ""
    """Equal for the same steps in another layer, or in a batch of another size."""
    text: str = ""
    op: str = ""
    dtype: str = ""
    weights: tuple[str, ...] = ()
    rows: int = 0

    @classmethod
    def of(cls, steps: Sequence[Step], joined: Joined, where: str = "") -> Self:
        first, last = steps[0], steps[-1]
        ends = steps if len(steps) <= _LISTED else [*steps[: _LISTED // 2], *steps[-_LISTED // 2 :]]
        lines = [signature(x) + f", with {x.label}" * bool(x.label) for x in ends]
        if len(ends) < len(steps):
            lines.insert(_LISTED // 2, f"... and {len(steps) - len(ends):,} more ...")
        kind = f"{joined} {len(steps)} {[*map(_kind, ends)]}"
        weights = tuple(x.label for x in ends if x.label)
        rows, where = (*last.outputs, *last.inputs)[0].shape[0], f" ({where})" * bool(where)
        if joined == "alone":
            dtype = next((str(x) for x in first.types if x not in (f32, i32)), "f32")
            op = first.op.name
            return cls(f"{op} {dtype}", kind, lines[0] + where, op, dtype, weights, rows)
        how, subject = ("fused", FUSION) if joined == "fused" else ("as one program", PROGRAMS)
        text = "\n  | ".join([f"{_count(len(steps), 'step')} {how}{where}:", *lines])
        return cls(subject, kind, text, weights=weights, rows=rows)


LOADING = Site("loading", "loading", "planning the model or loading its weights")
INPUTS = Site("inputs", "inputs", "writing a batch's inputs")


@dataclass(frozen=True)
class Difference:
    site: Site
    message: str
    picture: Picture | None = None


def describe(differences: Iterable[Difference]) -> list[str]:
    """A paragraph for each kind: the first of them whole, and then where else it was seen."""
    kinds: dict[str, list[Difference]] = {}
    for difference in differences:
        kinds.setdefault(difference.site.kind, []).append(difference)
    return [_paragraph(*alike) for alike in kinds.values()]


def _paragraph(first: Difference, *others: Difference) -> str:
    lines = [first.message]
    if others:
        sites = [x.site for x in (first, *others)]
        rows = ", ".join(map(str, sorted({x.rows for x in sites})))
        batches = f"; the batches have {rows} rows" * bool(first.site.rows)
        lines.append(f"{len(others):,} more like it{batches}")
        named = dict.fromkeys(name for x in sites for name in x.weights)
        if weights := [name for name in named if name not in first.site.weights]:
            more = f" and {len(weights) - _LISTED} more" * (len(weights) > _LISTED)
            lines.append(f"also with {', '.join(weights[:_LISTED])}{more}")
    return "\n".join([first.site.text, textwrap.indent("\n".join(lines), "  ")])


def _kind(step: Step) -> str:
    def row(view: View) -> str:
        return f"{view.dtype}{view.shape[1:] if view.dtype is not i32 else ''}"

    views = (*(segments[0] for segments in step.operands), *step.outputs)
    return " ".join([op_and_kinds(step), *map(row, views)])


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
