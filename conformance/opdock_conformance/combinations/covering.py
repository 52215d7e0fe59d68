"""Covering arrays: rows in which every valid pair of levels, or every triple, occurs."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_, or_
from types import SimpleNamespace

import covertable

Level = tuple[str, str]
"""A dimension's name, and one of its levels."""
Levels = Mapping[str, str]
"""A level for each dimension."""
Relation = Callable[[Level, Level], bool]


@dataclass(frozen=True)
class Dimension:
    name: str
    levels: tuple[str, ...]
    """The first is the plain one, towards which a failure shrinks. A repeat raises the odds."""

    @property
    def plain(self) -> str:
        return self.levels[0]

    def padded(self, width: int) -> "Dimension":
        """With its plain level repeated, until it has `width` levels."""
        return Dimension(self.name, (*[self.plain] * (width - len(self.levels)), *self.levels))


class Space:
    """Dimensions, with the pairs of levels that no row may have and those that few rows should.

    The first dimension is always chosen first. The plain level of any other clashes with nothing.
    A relation is given its two levels in the order of the dimensions.
    """

    def __init__(self, dimensions: Sequence[Dimension], clash: Relation, costly: Relation) -> None:
        self.dimensions = {each.name: each for each in dimensions}
        self.levels = [(x.name, level) for x in dimensions for level in dict.fromkeys(x.levels)]
        # Sets of levels are bit masks, since an array takes millions of these tests.
        self._bit = {level: 1 << at for at, level in enumerate(self.levels)}
        self._clashes = self._masks(lambda a, b: a[0] == b[0] or clash(a, b))
        self._avoids = self._masks(lambda a, b: a[0] == b[0] or clash(a, b) or costly(a, b))
        self._first = dimensions[0]

    def plain(self, levels: Levels) -> Levels:
        """`levels`, with every other dimension at its plain level."""
        return {name: levels.get(name, each.plain) for name, each in self.dimensions.items()}

    def allows(self, levels: Iterable[Level]) -> bool:
        """Whether some row may have all of these levels."""
        levels = list(levels)
        banned = reduce(or_, (self._clashes[level] for level in levels))
        firsts = ((self._first.name, level) for level in self._first.levels)
        return not any(self._bit[level] & banned for level in levels) and any(
            not self._bit[level] & banned for level in firsts
        )

    def complete(
        self, given: Levels, pick: Callable[[Sequence[str]], str], wanted: Levels | None = None
    ) -> Levels:
        """A row with the `given` levels. It takes those `wanted` that fit, and picks the rest."""
        row, wanted = dict(given), wanted or {}
        avoided = reduce(or_, (self._avoids[level] for level in row.items()), 0)
        for name, dimension in self.dimensions.items():
            if name not in row:
                options = [x for x in dimension.levels if not self._bit[name, x] & avoided]
                row[name] = wanted[name] if wanted.get(name) in options else pick(options)
                avoided |= self._avoids[name, row[name]]
        return {name: row[name] for name in self.dimensions}

    def cover(self, strength: int, seed: str) -> list[Levels]:
        """Rows with every valid pair of levels, followed for a strength of 3 by every triple."""
        rng = random.Random(seed)
        rows = self._pairwise({}, rng)
        rows += self._top_up(rows, 2, rng)
        if strength > 2:
            # The library takes hours over triples. Pairs beside each level of the largest
            # dimension give all triples with that one, and nearly all others by chance.
            largest = max(self.dimensions.values(), key=lambda each: len(each.levels))
            for level in largest.levels:
                rows += self._pairwise({largest.name: level}, rng)
            rows += self._top_up(rows, 3, rng)
        return list({tuple(row.values()): row for row in rows}.values())

    def missing(self, rows: Sequence[Levels], strength: int) -> Iterator[tuple[Level, ...]]:
        """The valid combinations of `strength` levels that none of `rows` has."""
        found = dict.fromkeys(self.levels, 0)
        for at, row in enumerate(rows):
            for level in row.items():
                found[level] |= 1 << at
        by_dimension = [[*group] for _, group in itertools.groupby(self.levels, lambda x: x[0])]
        for dimensions in itertools.combinations(by_dimension, strength):
            for levels in itertools.product(*dimensions):
                if not reduce(and_, map(found.__getitem__, levels)) and self.allows(levels):
                    yield levels

    def _pairwise(self, given: Levels, rng: random.Random) -> list[Levels]:
        """The library's array, in which each level that its row does not allow is replaced.

        The library takes constraints too, but is then hundreds of times slower.
        """
        factors = {name: x.levels for name, x in self.dimensions.items() if name not in given}
        shuffler = SimpleNamespace(sort=lambda pairs, **_: rng.sample(pairs, len(pairs)))
        criterion = SimpleNamespace(extract=_pairs_that_fit)
        rows = covertable.make(factors, sorter=shuffler, criterion=criterion)
        return [self.complete(given, rng.choice, row) for row in rows]

    def _top_up(self, rows: Sequence[Levels], strength: int, rng: random.Random) -> list[Levels]:
        """Rows for the combinations that `rows` lack, each packed into the first that it fits."""
        missing = list(self.missing(rows, strength))
        partial: list[dict[str, str]] = []
        avoided: list[int] = []
        costly: list[Levels] = []
        for levels in rng.sample(missing, len(missing)):
            wants = reduce(or_, map(self._bit.__getitem__, levels))
            avoids = reduce(or_, map(self._avoids.__getitem__, levels))
            if wants & avoids:  # A costly row holds nothing else, which might double its cost.
                costly.append(self.plain(self._with_first(levels, rng)))
                continue
            at = next((at for at, mask in enumerate(avoided) if not mask & wants), len(partial))
            if at == len(partial):
                partial.append(self._with_first(levels, rng))
                avoided.append(reduce(or_, map(self._avoids.__getitem__, partial[at].items())))
            partial[at].update(levels)
            avoided[at] |= avoids
        return [*(self.complete(row, rng.choice) for row in partial), *costly]

    def _with_first(self, levels: Sequence[Level], rng: random.Random) -> dict[str, str]:
        """`levels`, with one of the first dimension that goes with them."""
        name = self._first.name
        options = [x for x in self._first.levels if self.allows([*levels, (name, x)])]
        return {name: rng.choice(options), **dict(levels)}

    def _masks(self, related: Relation) -> dict[Level, int]:
        masks = dict.fromkeys(self.levels, 0)
        for a, b in itertools.combinations(self.levels, 2):
            if related(a, b):
                masks[a] |= self._bit[b]
                masks[b] |= self._bit[a]
        return masks


def _pairs_that_fit(controller: covertable.main.Controller) -> Iterator[tuple[int, ...]]:
    """A criterion for the library, whose `simple` one gives the same rows many times more slowly.

    The library numbers the levels, and adds each pair to its row before it asks for the next.
    """
    fitting = set(controller.parents)
    for pair in filter(fitting.issuperset, list(controller.incomplete)):
        if controller.is_compatible(pair):
            yield pair
            if controller.is_filled():
                return
            for level in pair:
                fitting -= {*controller.serials[controller.parents[level]]} - {level}
