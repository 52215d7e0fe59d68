"""A program as a graph of values, for a device that compiles it whole."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, overload

from opdock.steps import Step, View


@dataclass(frozen=True, eq=False)
class Value:
    """Since 1.1. One tensor of a program. Steps may read and write any views of it, in order.

    A value may take the bytes of one that is dead by then, so read all that are `live_in` before
    storing any that is `live_out`, or else store in the order of the steps.
    """

    whole: View
    """All of it, as a dense array. Each view of it has the same type and packing."""
    _: KW_ONLY
    live_in: bool
    """Whether its memory holds data when a run starts."""
    live_out: bool
    """Whether it outlives the program: the elements that steps write must then be in its memory
    when a run ends. Any other value need never be stored, though its memory may be used."""
    constant: bool = False
    """Whether it is a weight, which is loaded already and never changes."""


class Dataflow(Sequence[Step]):
    """Since 1.1. Steps, and the values that pass between them. `dataflows` makes these."""

    def __init__(self, steps: Iterable[Step], values: Iterable[tuple[View, Value]]) -> None:
        self._steps = tuple(steps)
        # Views of two values are equal if one takes the other's bytes, so they go by identity.
        self._values = {id(view): value for view, value in values}

    @property
    def values(self) -> list[Value]:
        """Every value, in the order of first use."""
        return list(dict.fromkeys(self._values.values()))

    def value(self, view: View) -> Value:
        """The value of one of the steps' own views. A copy of such a view has none."""
        return self._values[id(view)]

    @overload
    def __getitem__(self, index: int) -> Step: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Step]: ...
    def __getitem__(self, index: int | slice) -> Step | Sequence[Step]:
        return self._steps[index]

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[Step]:
        return iter(self._steps)

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataflow, (self._steps, [(x, self.value(x)) for each in self for x in each.views])


def dataflows(steps: Sequence[Step]) -> list[Dataflow]:
    """Since 1.1. The `steps` that `compile` was given, as graphs to run one after another.

    A plan's program is one graph. Steps from anywhere else, such as a part of that program, come
    with no word of what outlives them, so all that they write does. Their views are one value
    where they overlap, and a new graph starts where they reuse bytes as another type.
    """
    if isinstance(steps, Dataflow):
        return [steps]
    written = {id(view) for step in steps for view in step.writes}
    results = {id(view) for step in steps for views in step.results for view in views}
    values: dict[int, Value] = {}
    for views in _overlapping(view for step in steps for view in step.views):
        first, groups = views[0], [views]
        if not all(_alike(first, view) for view in views):
            if len(steps) > 1 and not written.isdisjoint(map(id, views)):
                half = len(steps) // 2
                return [*dataflows(steps[:half]), *dataflows(steps[half:])]
            groups = [[view] for view in views]
        for group in groups:
            live_out = not results.isdisjoint(map(id, group))
            value = Value(_whole(group), live_in=True, live_out=live_out)
            values.update((id(view), value) for view in group)
    pairs = ((view, values[id(view)]) for step in steps for view in step.views)
    return [Dataflow(steps, pairs)] if steps else []


def _overlapping(views: Iterable[View]) -> Iterator[list[View]]:
    """Groups of views whose ranges of bytes overlap, each in the order of their offsets."""
    group: list[View] = []
    end = 0
    for view in sorted({id(x): x for x in views}.values(), key=lambda x: (id(x.buffer), x.offset)):
        if view.end == view.offset:
            yield [view]
        elif group and view.buffer is group[0].buffer and view.offset < end:
            group.append(view)
            end = max(end, view.end)
        else:
            yield from [group] if group else []
            group, end = [view], view.end
    yield from [group] if group else []


def _alike(first: View, other: View) -> bool:
    """Whether both can be views of one array."""
    if first.packing or other.packing:
        return first == other
    apart = other.offset - first.offset
    return first.dtype is other.dtype and apart % first.dtype.block_bytes == 0


def _whole(views: Sequence[View]) -> View:
    first, size = views[0], max(view.end for view in views) - views[0].offset
    elements = size // first.dtype.block_bytes * first.dtype.block
    return (
        first if first.packing else View.dense(first.buffer, first.offset, first.dtype, [elements])
    )
