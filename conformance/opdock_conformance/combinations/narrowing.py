"""Finds which levels and extents a failure needs, by running its row with one change at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from opdock_conformance.combinations.dimensions import (
    BATCH_AXES,
    OTHER_AXES,
    PLACE,
    SIZE,
    VARIANT,
    Row,
)
from opdock_conformance.combinations.signatures import BATCH, OUTER
from opdock_conformance.drawing import EDGES, Drawer
from opdock_conformance.keys import SIMPLEST
from opdock_conformance.search import RowDraw, drawn

_FILLS = 3
"""How many cases of a row must pass before the change that made it is taken to matter."""
_LADDER = sorted({*range(1, 7), *EDGES, 48, 96, 192, 2**15, 2**15 + 1, 2**16, 2**16 + 1})
_OF_SIZE = SIZE, PLACE.name, OTHER_AXES.name, BATCH_AXES.name


class Narrower:
    """Holds the smallest draw that is known to fail. `fails` runs one."""

    def __init__(self, failing: RowDraw, fails: Callable[[RowDraw], bool]) -> None:
        self.draw, self._fails = failing, fails
        self._family = failing.family
        self._sizer = self._family.sizers[failing.row.levels[VARIANT]]

    def narrow(self) -> bool:
        """Make the draw as plain and small as it can be. False if it does not fail again."""
        space, original = self._family.space, self.draw

        def extents_of(d: Drawer) -> Mapping[str, int]:
            filler = original.strategy.filler(d, original.row)
            original.strategy.build(filler, *filler.variant)
            return filler.extents

        levels = {name: x for name, x in original.row.levels.items() if name not in _OF_SIZE}
        if not self._adopt(Row(space.plain(levels), drawn(extents_of, original.key))):
            return False
        self._adopt(self._with(space.plain({VARIANT: levels[VARIANT]})))
        # One change may open the way for another, so this goes on until none is possible.
        before = None
        while before != self.draw.row:
            before = self.draw.row
            for name, _ in self._unusual_levels():
                self._adopt(self._with({name: space.dimensions[name].plain}))
            for axis in OUTER, BATCH:
                if axis in self._extents and (axis == OUTER or OUTER not in self._extents):
                    extents = {name: n for name, n in self._extents.items() if name != axis}
                    self._adopt(replace(self.draw.row, extents=extents))
            for axis in sorted(self._extents, key=self._extents.__getitem__):
                self._shorten(axis)
        self._adopt(self.draw.row, [SIMPLEST])
        return True

    def level_conditions(self) -> list[str]:
        """The levels that the narrowed draw needs in order to fail, each as a clause."""
        return [
            f"{name} {'are' if name.endswith('s') and ' of ' not in name else 'is'} {level}"
            for name, level in self._unusual_levels()
        ]

    def size_conditions(self) -> list[str]:
        """The same for its axes."""
        batch = [name for name in (BATCH, OUTER) if name in self._extents]
        ranks = [f"there {'is a batch axis' if len(batch) == 1 else 'are two batch axes'}"]
        return [*ranks * bool(batch), *filter(None, map(self._condition, self._extents))]

    @property
    def _extents(self) -> Mapping[str, int]:
        return self.draw.row.extents or {}

    def _unusual_levels(self) -> Iterator[tuple[str, str]]:
        for name, dimension in self._family.space.dimensions.items():
            level = self.draw.row.levels[name]
            if name != VARIANT and level != dimension.plain:
                yield name, level

    def _with(self, levels: Mapping[str, str]) -> Row:
        return replace(self.draw.row, levels={**self.draw.row.levels, **levels})

    def _sized(self, axis: str, extent: int) -> Row:
        return replace(self.draw.row, extents={**self._extents, axis: extent})

    def _failing(self, row: Row, keys: list[str]) -> RowDraw | None:
        return next(filter(self._fails, (RowDraw(self.draw.op, row, key) for key in keys)), None)

    def _keys(self, count: int = _FILLS) -> list[str]:
        return [self.draw.key, *(f"another {at}" for at in range(1, count))]

    def _adopt(self, row: Row, keys: list[str] | None = None) -> bool:
        found = self._failing(row, keys or self._keys())
        self.draw = found or self.draw
        return bool(found)

    def _shorten(self, axis: str) -> None:
        """Climb the usual limits to the first that fails, and bisect below that."""
        unit, passes = self._sizer.unit(axis), 0
        for extent in sorted({-(-n // unit) * unit for n in _LADDER}):
            if extent >= self._extents[axis] or self._adopt(
                self._sized(axis, extent), self._keys(_FILLS if extent <= 2 * unit else 1)
            ):
                break
            passes = extent
        while self._extents[axis] - passes > unit:
            middle = (passes + self._extents[axis]) // (2 * unit) * unit
            if not self._adopt(self._sized(axis, middle), self._keys(1)):
                passes = middle

    def _condition(self, axis: str) -> str:
        """Tries a few longer extents, which tell a threshold from a tail or from one size alone."""
        least, unit = self._extents[axis], self._sizer.unit(axis)
        tile = max(64, unit)
        probes = {least + unit, 2 * least + unit, (least // tile + 1) * tile}
        tried = [n for n in sorted(probes) if self._sizer.fits({**self._extents, axis: n})]
        keys = self._keys(3 * _FILLS)
        passing = [n for n in tried if not self._failing(self._sized(axis, n), keys)]
        if not passing:
            return f"{axis} > {least - unit:,}" if least > unit else ""
        failing = [least, *(n for n in tried if n not in passing)]
        return f"{axis} is {_either(failing)} (not {_either(passing)})"


def _either(extents: list[int]) -> str:
    return " or ".join(f"{extent:,}" for extent in extents)
