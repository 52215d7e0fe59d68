"""Fills in a row: draws the extents, operands and values that its levels leave open."""

import math
from collections.abc import Callable

from opdock import DType
from opdock.backend import Array, Bytes
from opdock_conformance import values
from opdock_conformance.combinations import dimensions
from opdock_conformance.combinations.dimensions import Family, Row, buffer_of, layout_of, offset_of
from opdock_conformance.combinations.signatures import BATCH, OUTER, Choice
from opdock_conformance.combinations.sizer import Extents
from opdock_conformance.drawing import DENSE, OFFSETS, PADDED, PERMUTED, TRANSPOSED, Drawer
from opdock_conformance.operands import WEIGHT, Operand
from opdock_conformance.references import LARGE
from opdock_conformance.values import Shape

SEGMENTS, MANY = "the segments", "more than 16"

_SEGMENT_COUNTS = {"one": 1, "two": 2, "a few": 7, MANY: 18}
_DISTINCT_ROWS = 251
_ANY_EXTENT = range(1 << 31)
_NEEDED = {DENSE: (), PADDED: (-2,), TRANSPOSED: (-2, -1), PERMUTED: (-3, -2)}
"""The axes on which a layout shows. For the others it is the last that has a stride."""
_FLAVOURS = {"sparse": ["sparse", "patchy"], "normal": ["normal", "integers"]}
"""The levels that stand for more than one kind. Exact cases show what a long sum's bound hides."""


def segmented(axis: str = "") -> dict[str, Choice]:
    """The dimension of an op that has tables. `axis` is that of their rows, if they have one."""
    limits = {level: {axis: _ANY_EXTENT[n:]} for level, n in _SEGMENT_COUNTS.items() if n > 1}
    return {SEGMENTS: Choice(("one", "one", *_SEGMENT_COUNTS), 4, limits if axis else {})}


class Filler:
    """What a strategy builds its call with. Operands are named as in the op's signature."""

    def __init__(
        self, d: Drawer, family: Family, row: Row, fit: Callable[[Extents], Extents] = dict
    ) -> None:
        """`fit` gives the extents to use in place of those that are drawn."""
        self.d, self.levels, self._fit = d, row.levels, fit
        self._family, self._row, self._slots = family, row, family.signature.slots
        self.variant = family.variants[row.levels[dimensions.VARIANT]]
        d.restart("flavour")
        level = row.levels[dimensions.VALUES.name]
        self.flavour = d.pick(_FLAVOURS.get(level, [level]))
        self.exact = self.flavour == "integers"
        """Whether the call should be an exact one, if its op has those."""
        self.extents: Extents = {}
        self._made: dict[str, Operand] = {}
        self._batch: list[str] = []
        self._vector = False

    def size(self, **padded: int) -> Extents:
        """Draw the extents. An axis in `padded` takes memory for at least that many elements."""
        signature, size = self._family.signature, self._family.sizes[self.levels[dimensions.SIZE]]
        limits = {
            axis: extents
            for name, choice in signature.choices.items()
            for axis, extents in choice.limits.get(self.levels[name], {}).items()
        }
        for axis in self._axes_that_layouts_need() - {x for x, y in size.bands.items() if 0 in y}:
            allowed = limits.get(axis, _ANY_EXTENT)
            limits[axis] = range(max(2, allowed.start), allowed.stop)
        absent = [OUTER, BATCH][: 2 - self._batch_rank()] if signature.has_batch else []
        limits |= dict.fromkeys(absent, range(1, 2))
        self.d.restart("size")
        sizer = self._family.sizers[self.levels[dimensions.VARIANT]]
        place, meanwhile = (self.levels[x.name] for x in (dimensions.PLACE, dimensions.OTHER_AXES))
        extents = dict(
            self._row.extents or sizer.draw(self.d, size, place, meanwhile, limits, padded)
        )
        self.extents = self._fit({name: n for name, n in extents.items() if name not in absent})
        self.d.restart("axes")
        self._batch = [name for name in self.d.shuffled([OUTER, BATCH]) if name in self.extents]
        self._vector = not self._batch and self.extents.get("rows") == 1 and not self.d.chance(2)
        return self.extents

    def shape(self, name: str) -> Shape:
        """The shape of an operand that has only named axes. A single row may be a vector."""
        axes = self._slots[name].shape.split()
        if axes[0] == "...":
            axes = [*self._batch, *(x for x in axes[1:] if not (self._vector and x == "rows"))]
        factors = (axis.split("*") for axis in axes)
        return tuple(
            math.prod(int(x) if x.isdigit() else self.extents[x] for x in xs) for xs in factors
        )

    def dtype(self, name: str) -> DType:
        return self._slots[name].type_in(self.variant)

    def other_flavour(self) -> str:
        """For a second operand: often the row's own, and otherwise any."""
        return self.d.pick([self.flavour] * 5 + [*values.FLAVOURS])

    def values(self, name: str, flavour: str = "", shape: Shape | None = None) -> Array:
        self.d.restart(f"values of {name}")
        return self.d.values(shape or self.shape(name), self.dtype(name), flavour or self.flavour)

    def operand(self, name: str, x: Array, *, whole_rows: bool = False) -> Operand:
        """`x` in the operand's layout. With `whole_rows`, a broadcast changes no row's values."""
        dtype = self.dtype(name)
        return self._place(name, dtype, x.shape, self.d.encode(dtype, x), whole_rows)

    def any_operand(self, name: str, flavour: str = "", shape: Shape | None = None) -> Operand:
        shape = shape or self.shape(name)
        return self._place(name, self.dtype(name), shape, self._data(name, shape, flavour))

    def table(
        self, name: str, x: Array, dtype: DType | None = None, unit: int = 1
    ) -> tuple[Operand, ...]:
        """`x` in segments, each of which has a multiple of `unit` rows."""
        dtype = dtype or self.dtype(name)
        return self._segments(name, dtype, x.shape, self.d.encode(dtype, x), unit)

    def any_table(
        self, name: str, flavour: str = "", shape: Shape | None = None
    ) -> tuple[Operand, ...]:
        shape = shape or self.shape(name)
        return self._segments(name, self.dtype(name), shape, self._data(name, shape, flavour), 1)

    @property
    def segment_count(self) -> int:
        return _SEGMENT_COUNTS[self.levels[SEGMENTS]]

    def output(self, name: str = "out", shape: Shape | None = None) -> Operand:
        """A place for a result, or the operand that it replaces."""
        if (buffer := self.levels[buffer_of(name)]).startswith(dimensions.IN_PLACE):
            return self._made[buffer.removeprefix(dimensions.IN_PLACE)]
        return self._place(name, self.dtype(name), shape or self.shape(name), None)

    def is_plain(self, name: str) -> bool:
        """Whether the row asks nothing of this operand."""
        own = layout_of(name), offset_of(name), buffer_of(name)
        return all(self.levels[each] == self._family.plain[each] for each in own)

    def _axes_that_layouts_need(self) -> set[str]:
        """An axis of one element has no stride to speak of, so these must be longer."""
        needed = set()
        for name, slot in self._slots.items():
            kind, axes = self.levels[layout_of(name)], slot.shape.replace("...", BATCH).split()
            is_blocked = self.dtype(name).block > 1
            for at in _NEEDED.get(kind, (-2,) if is_blocked or axes[-1] == "_" else (-1,)):
                needed.add(axes[max(at, -len(axes))].partition("*")[0])
        return needed & self._family.signature.all_axes.keys()

    def _batch_rank(self) -> int:
        asked = {"one": 1, "two": 2}.get(self.levels[dimensions.BATCH_AXES.name], 0)
        if self._row.extents is not None:
            return len(self._row.extents.keys() & {BATCH, OUTER})
        at_limit = BATCH in self._family.sizes[self.levels[dimensions.SIZE]].bands
        return max(asked, at_limit or PERMUTED in self.levels.values())

    def _data(self, name: str, shape: Shape, flavour: str) -> Bytes:
        """Values of any type. A large weight repeats rows at random, to spare the reference."""
        dtype, flavour = self.dtype(name), flavour or self.flavour
        is_large = self._slots[name].role in ("weight", "table") and math.prod(shape) >= LARGE
        repeats = is_large and len(shape) > 1 and shape[-2] > _DISTINCT_ROWS
        drawn = (*shape[:-2], _DISTINCT_ROWS, shape[-1]) if repeats else shape
        if dtype.block > 1 and self.levels[buffer_of(name)] == WEIGHT:
            self.d.restart(f"values of {name}")
            data = values.blocks(self.d.rng(), drawn, dtype, flavour)
        else:
            data = self.d.encode(dtype, self.values(name, flavour, drawn))
        return data.take(self.d.rng().integers(drawn[-2], size=shape[-2]), -2) if repeats else data

    def _segments(
        self, name: str, dtype: DType, shape: Shape, data: Bytes, unit: int
    ) -> tuple[Operand, ...]:
        """Equal segments and a shorter last one, which are at least as many as the row asks."""
        rows, units, count = shape[0], shape[0] // unit, self.segment_count
        each = max(1, units // count if count > 2 else -(-units // count)) * unit
        parts = (data[at : at + each] for at in range(0, rows or 1, each))
        return tuple(
            self._place(name, dtype, (len(part), *shape[1:]), part, tag=str(at))
            for at, part in enumerate(parts)
        )

    def _place(
        self,
        name: str,
        dtype: DType,
        shape: Shape,
        data: Bytes | None,
        whole_rows: bool = False,
        tag: str = "0",
    ) -> Operand:
        self.d.restart(f"layout of {name} {tag}")
        kind, offset = self.levels[layout_of(name)], self.levels[offset_of(name)]
        if tag != "0" and self.d.chance(4):  # A table's segments need not be laid out alike.
            kind, offset = DENSE, OFFSETS[0]
        layout = self.d.layout(shape, kind, offset, dtype.block, whole_rows=whole_rows)
        weight = self.levels[buffer_of(name)] == WEIGHT
        self._made[name] = self.d.place(dtype, layout, data, weight=weight)
        return self._made[name]
