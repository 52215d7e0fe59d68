"""What an op's strategy declares: its axes, its operands and its own choices."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from opdock import DType
from opdock.dtypes import f32

Variant = tuple[Any, ...]
"""A combination of an op's kinds and types."""

LONGEST, PAST_THE_GRID = 70_000, (1 << 16) + 1
VAST = (1 << 21) + 1
"""An extent at which even the count of an axis's tiles is past 16 bits."""
BATCH, OUTER = "batch", "outer"
"""The axes that `...` stands for. A call has neither, the first, or both."""


def type_of(variant: Variant) -> DType:
    return next((part for part in variant if isinstance(part, DType)), f32)


@dataclass(frozen=True)
class Axis:
    real: tuple[int, ...]
    """Its extents in models, in rising order."""
    most: int = LONGEST
    alone: int = 0
    """A greater extent, which it has only in the plainest call."""
    blocked: bool = False
    """Whether it is in whole blocks of the variant's type."""
    tokens: bool = False
    """Whether it counts a batch's tokens, and so is short in a decode step."""
    may_be_empty: bool = False
    """Whether the call still has something to write when it is 0."""
    padded: int = 1
    """It takes the memory of at least this many."""
    within: str = ""
    """An axis that is at least as long."""


TOKENS = Axis((16, 32, 37, 64, 100, 128, 256, 512), tokens=True)
WIDTH = Axis((64, 128, 256, 576, 1024, 2048, 4096), blocked=True, alone=VAST)
HEAD_SIZE = Axis((64, 64, 72, 80, 96, 128, 128, 128, 256, 512), blocked=True)
HEADS = Axis((1, 2, 3, 4, 8, 32))


@dataclass(frozen=True)
class Slot:
    """An operand or an output."""

    shape: str
    """Its axes, as names or numbers. `*` joins two in one, and `_` is any short axis."""
    dtype: DType | Callable[[Variant], DType] = f32
    role: Literal["input", "weight", "table", "state", "output"] = "input"
    """A `weight` may be one. So may a `table`, which has segments. `state` is never one."""
    repeats: bool = True
    """Whether it may be broadcast, if it is only read."""
    in_place_of: tuple[str, ...] = ()

    @cached_property
    def axes(self) -> list[str]:
        names = self.shape.replace("...", f"{OUTER} {BATCH}").replace("*", " ").split()
        return [name for name in names if name != "_" and not name.isdigit()]

    @property
    def has_batch(self) -> bool:
        return self.shape.startswith("...")

    @property
    def rank(self) -> int:
        """Its number of axes, without those of the batch."""
        return len(self.shape.split()) - self.has_batch

    def type_in(self, variant: Variant) -> DType:
        return self.dtype if isinstance(self.dtype, DType) else self.dtype(variant)


def output(
    shape: str, dtype: DType | Callable[[Variant], DType] = f32, in_place_of: str = ""
) -> Slot:
    return Slot(shape, dtype, "output", repeats=False, in_place_of=tuple(in_place_of.split()))


@dataclass(frozen=True)
class Choice:
    """A dimension that only some ops have."""

    levels: tuple[str, ...]
    in_models: int | None = None
    """How many of the first levels occur in models, if not all."""
    limits: Mapping[str, Mapping[str, range]] = field(default_factory=dict)
    """For a level, the extents that it needs some axes to have."""


@dataclass(frozen=True, eq=False)
class Signature:
    axes: Mapping[str, Axis]
    """`...` in a shape adds those of the batch."""
    slots: Mapping[str, Slot]
    choices: Mapping[str, Choice] = field(default_factory=dict)
    work: str = ""
    """The axes whose product is the reference's work, if that is more than its operands' size."""
    effort: int = 1
    """How many times slower the reference is than a matmul's, for the same work."""
    wide: bool = False
    """Whether it has a kernel for each width of row, so that every case like a model's has room."""

    @cached_property
    def has_batch(self) -> bool:
        return any(slot.has_batch for slot in self.slots.values())

    @cached_property
    def all_axes(self) -> Mapping[str, Axis]:
        return {**self.axes, **({BATCH: HEADS, OUTER: HEADS} if self.has_batch else {})}
