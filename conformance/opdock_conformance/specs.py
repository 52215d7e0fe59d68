"""How another package describes its op's calls to the suite. Importing this loads nothing else."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from opdock import DType
    from opdock.backend import Array
    from opdock.ops import Op


@dataclass(frozen=True)
class OperandSpec:
    """An operand or an output. A plain string stands for one with that shape, in f32."""

    shape: str
    """Its axes, as in `... rows columns`. Each is a name, a number, or a product such as `2*half`.

    A leading `...` is up to two batch axes. `rows` counts a batch's tokens, whose results are
    independent, and `tokens` those whose results may not be.
    """
    _: KW_ONLY
    types: Sequence[DType] = ()
    """By default f32. Each type of several gets its own subjects."""
    weight: bool = False
    """Whether models give a weight for it."""
    table: bool = False
    """Whether it is a table, which comes in segments."""
    broadcasts: bool = True
    """Whether the suite may give it a zero stride, which repeats some of its values."""


@dataclass(frozen=True)
class OpStrategy:
    """An op of another package, and the calls on which it is tested."""

    op: Op
    operands: Mapping[str, OperandSpec | str]
    """By their names in the op's `__call__`, and in the order of its `reference`."""
    output: OperandSpec | str
    _: KW_ONLY
    attrs: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The values to try for each attribute. Each that is a string gets its own subjects."""
    axes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The extents that an axis has in models, if they are not those of a layer's width."""
    values: Callable[..., Mapping[str, Array]] | None = None
    """Given each operand's drawn values by keyword, gives others for any that the op cannot take.

    An operand of a block type is given as zeros, for its shape, and cannot be replaced.
    """
