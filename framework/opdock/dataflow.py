"""A program as a graph of values, for a device that compiles it whole."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, overload

from opdock.steps import Step, View
from opdock.tensor import span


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
    with no word of what outlives them. Each is then a graph of its own, which stores its results.
    """
    return [steps] if isinstance(steps, Dataflow) else list(map(_alone, steps))


def _alone(step: Step) -> Dataflow:
    step = step.map(
        lambda view: View(**vars(view))
    )  # An output may be the same object as an input.
    written = {id(view) for view in step.writes if view is not step.workspace}

    def value(view: View) -> Value:
        elements = span(view.shape, view.strides)
        whole = (
            view if view.packing else View.dense(view.buffer, view.offset, view.dtype, [elements])
        )
        return Value(whole, live_in=True, live_out=id(view) in written)

    return Dataflow([step], [(view, value(view)) for view in step.views])
