"""The draws that cases are made of. Each shrinks to small, dense and plain."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np

from opdock import DType, dtypes
from opdock.backend import Array, Bytes
from opdock_conformance import values
from opdock_conformance.operands import Layout, Operand
from opdock_conformance.values import Shape

if TYPE_CHECKING:
    from opdock_conformance.accelerators.menus import Fitting

T = TypeVar("T")

DENSE = "dense"
PADDED, TRANSPOSED, PERMUTED, STEPPED, BROADCAST = LAYOUTS = (
    "padded",
    "transposed",  # The last axis is not the innermost.
    "permuted",  # The other axes are out of order.
    "stepped",
    "broadcast",
)
OFFSETS = "none", "aligned", "unaligned"

# Kernels switch code paths at powers of two, so draw both sides of each.
EDGES: list[int] = sorted({2**power + step for power in range(3, 14) for step in (-1, 0, 1)})

_LARGEST_EXTENT = 8200
_CEILINGS = (100, 700, 2100, _LARGEST_EXTENT)
_STARTS = dict(zip(OFFSETS, [(0,), (64, 16, 256), (1, 2, 3, 5, 67)], strict=True))


class Choices(Protocol):
    """Where the choices of a case come from."""

    def integer(self, low: int, high: int) -> int: ...

    def several(self, draw_one: Callable[[], T], most: int) -> list[T]: ...


class Drawer:
    """Draws the parts of one case."""

    def __init__(
        self, choices: Choices, restart: Callable[[str], None], fitting: Fitting | None = None
    ) -> None:
        self._choices, self._tags = choices, 0
        self.fitting = fitting
        """If the case is for an accelerator, this keeps its calls to those that it accepts."""
        self.restart = restart
        """Makes the next draws depend on this name, and not on how many came before them."""

    def apart(self, prefix: str) -> Drawer:
        """A drawer for a second call, whose draws do not repeat those of the same names here."""
        return Drawer(self._choices, lambda name: self.restart(f"{prefix} {name}"), self.fitting)

    def pick(self, options: Sequence[T]) -> T:
        return options[self.integer(0, len(options) - 1)]

    def integer(self, low: int, high: int) -> int:
        return self._choices.integer(low, high) if low < high else low

    def chance(self, one_in: int) -> bool:
        return self.integer(1, one_in) == one_in

    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.integer(0, 2**16))

    def shuffled(self, items: Sequence[T]) -> list[T]:
        left = list(items)
        return [left.pop(self.integer(0, len(left) - 1)) for _ in items]

    def several(self, draw_one: Callable[[], T], most: int) -> list[T]:
        """One or more of something, any of which a shrink may drop."""
        return self._choices.several(draw_one, most)

    def tokens(self, usual: Sequence[int]) -> int:
        """A number of rows, which is one that an accelerator asks for if it does."""
        return self.pick((self.fitting and self.fitting.menus.batch_sizes) or usual)

    def extent(self, most: int = _LARGEST_EXTENT) -> int:
        most = max(1, min(most, _LARGEST_EXTENT))
        kind = self.pick(["small", "edge", "any"])
        if kind == "edge" and most >= EDGES[0]:
            return self.pick([edge for edge in EDGES if edge <= most])
        return self.integer(1, min(most, 9 if kind == "small" else self.pick(_CEILINGS)))

    def values(self, shape: Shape, dtype: DType = dtypes.f32, flavour: str = "normal") -> Array:
        rng = self.rng()
        if dtype is dtypes.i32:
            return values.whole_numbers(rng, shape, flavour)
        return values.in_range(values.FLAVOURS[flavour](rng, shape), dtype)

    def encode(self, dtype: DType, x: Array) -> Bytes:
        with np.errstate(all="ignore"):
            return dtype.encode(x)

    def layout(
        self,
        shape: Shape,
        kind: str = DENSE,
        offset: str = OFFSETS[0],
        block: int = 1,
        *,
        whole_rows: bool = False,
    ) -> Layout:
        """With `whole_rows`, a broadcast leaves each row's values as they are."""
        rank, last = len(shape), len(shape) - 1
        order, gaps, steps = list(range(rank)), [0] * rank, [1] * rank
        # An axis of one element would hide its stride. The last axis of a block type has none.
        fixed = block > 1 or (whole_rows and kind == BROADCAST)
        movable = [axis for axis in range(rank - fixed) if shape[axis] > 1]
        outer = [axis for axis in movable if axis != last]
        if kind != DENSE and (kind == PADDED or self.chance(3)):
            gaps = [self.pick([1, 0, 0]) if n < 16 else self.pick([1, 3, 0, 16]) for n in shape]
            gaps[last] = gaps[last] or int(not any(gaps[1:]))
        if kind == TRANSPOSED and outer and block == 1:
            order.append(order.pop(self.pick(outer[::-1])))
        elif kind == PERMUTED and rank > 2:
            a, b = self.shuffled(outer if len(outer) > 1 else order[:last])[:2]
            order[a], order[b] = b, a
        elif kind == STEPPED and movable:
            steps[self.pick(movable[::-1])] = self.pick([2, 3])
        elif kind == BROADCAST and movable:
            for axis in self.pick([movable[:1], outer or movable, movable, [self.pick(movable)]]):
                steps[axis] = 0
        strides, size = [0] * rank, 1
        for axis in reversed(order):
            strides[axis] = size * steps[axis]
            unit = block if axis == last else 1
            size *= max(unit, shape[axis] * steps[axis]) + gaps[axis] * unit
        size = size if all(shape) or kind != DENSE else 0
        start = self.pick(_STARTS[offset]) * block
        tail = 64 * block if start or kind != DENSE else 0
        return Layout(shape, tuple(strides), start, start + size + tail)

    def place(
        self, dtype: DType, layout: Layout, data: Bytes | None = None, *, weight: bool = False
    ) -> Operand:
        """An operand that holds `data`, or else poison."""
        self._tags += 1
        return Operand.holding(dtype, layout, data, self._tags, weight)


class Seeded(Drawer):
    """Makes all of its choices from one, for a case with more of them than Hypothesis allows."""

    def __init__(self, outer: Drawer) -> None:
        super().__init__(outer._choices, outer.restart, outer.fitting)
        self._rng = outer.rng()

    def integer(self, low: int, high: int) -> int:
        return int(self._rng.integers(low, high + 1))


class Plainest(Drawer):
    """Makes the first of every choice, with no help from Hypothesis. `seed` gives its values."""

    def __init__(self, seed: int = 0) -> None:
        self._tags, self._seed, self.fitting = 0, seed, None
        self.restart = lambda name: None

    def integer(self, low: int, high: int) -> int:
        return low

    def rng(self) -> np.random.Generator:
        return np.random.default_rng([self._seed, self._tags])
