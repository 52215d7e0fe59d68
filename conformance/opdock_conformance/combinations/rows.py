"""The rows that a subject runs, and the case that each becomes."""

import functools
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from opdock_conformance.calls import Call
from opdock_conformance.combinations import chains, scenarios, sizes
from opdock_conformance.combinations.covering import Levels
from opdock_conformance.combinations.decoys import near_misses
from opdock_conformance.combinations.dimensions import (
    CIRCUMSTANCES,
    OTHER_AXES,
    VARIANT,
    Family,
    Row,
    buffer_of,
)
from opdock_conformance.combinations.scenarios import Scenario
from opdock_conformance.drawing import Drawer
from opdock_conformance.operands import INPUT, OUTPUT, TEMPORARY
from opdock_conformance.profiles import DEPTHS, Depth
from opdock_conformance.strategies.base import Strategy

_NEAR_A_MODEL = 24
"""About how many rows each operand adds to an array."""
_PROGRAM_LIMITS = (*(32, 64, 100, 128, 256) * 6, 512, 1024)
"""The numbers of steps after which a backend may start a new command buffer, or wrap a pool."""


@dataclass(frozen=True, eq=False)
class Rows:
    """A subject's part of an op's covering arrays."""

    strategy: Strategy
    variants: Sequence[str]
    long: bool | None = False
    """Whether it has the rows with a long axis, or the others. With None it has both."""
    given: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Levels to which its random rows are held. With these it has no part in the arrays."""
    optional: bool = False
    """Whether a device may take its type only as models use it, so that such rows come first."""

    def plan(self, depth: Depth, share: float, seed: int, name: str) -> list[Row]:
        """The plain row, random ones, and then those of the arrays."""
        rng = random.Random(f"{seed} {name}")
        rows = [self._random(depth, rng, at) for at in range(self._random_count(depth, share))]
        for family in self._families() if depth.strength and not self.given else ():
            rows += (
                row
                for row in _array(family, depth.strength, f"{seed} {self.strategy.op}")
                if row[VARIANT] in self.variants and self.long in (None, family.is_long(row))
            )
        return list(map(Row, rows))

    def estimate(self, depth: Depth, share: float) -> int:
        """About how many rows `plan` gives, which takes far longer."""
        count = float(self._random_count(depth, share))
        for family in self._families() if depth.strength and not self.given else ():
            own_sizes = sum(self.long in (None, size.long) for size in family.sizes.values())
            own_share = len(family.variants.keys() & {*self.variants}) / len(family.variants)
            widths = sorted(len(each.levels) for each in family.space.dimensions.values())
            rows = 1.25 * own_sizes * widths[-2] * (1.2 * widths[-3] if depth.strength > 2 else 1)
            count += (
                rows + _NEAR_A_MODEL * len(family.signature.slots) * (not self.long)
            ) * own_share
        return round(count)

    def _families(self) -> list[Family]:
        return list(dict.fromkeys(self.strategy.families[name] for name in self.variants))

    def _random_count(self, depth: Depth, share: float) -> int:
        covered = depth.strength and not self.given
        return (DEPTHS["quick"] if covered else depth).random_cases(share)

    def _random(self, depth: Depth, rng: random.Random, at: int) -> Levels:
        variant = rng.choice(self.variants)
        family = self.strategy.families[variant]
        given = {VARIANT: variant, **{name: rng.choice(x) for name, x in self.given.items()}}
        if self.optional and (at < 2 or rng.random() < 0.5):
            given[OTHER_AXES.name] = sizes.IN_MODELS[at % 2]
        if not at and not self.long:
            return family.space.plain(given)
        if not depth.circumstances:
            given |= {each.name: each.plain for each in CIRCUMSTANCES}
        return family.any_levels(given, rng.choice, long=bool(self.long))


@functools.cache
def _array(family: Family, strength: int, seed: str) -> list[Levels]:
    pairs = family.space.cover(2, seed)
    deeper = family.space.cover(strength, seed)[len(pairs) :] if strength > 2 else []
    return [*pairs, *family.near_a_model(random.Random(seed)), *deeper]


def fill(strategy: Strategy, row: Row, d: Drawer) -> Call | Scenario:
    """The case of a row: its call, within all that the row puts around it."""
    call, levels = strategy.call(d, row), row.levels
    consumer, position, history, handle, thread = (
        levels[each.name] if levels[each.name] != each.plain else "" for each in CIRCUMSTANCES
    )
    buffers = {name: levels[buffer_of(name)] for name in strategy.signature.slots}
    buffers = {name: kind for name, kind in buffers.items() if kind in (INPUT, TEMPORARY, OUTPUT)}
    if not (buffers or consumer or position or history or handle or thread):
        return call
    scenario = Scenario(call, buffers, history=history, handle=handle, changes_threads=bool(thread))
    if consumer and all(0 not in x.layout.shape for x in call.outputs or [call.flat()["ids"]]):
        d.restart("consumer")
        scenario = replace(scenario, followers=chains.followers(d, call, consumer))
    if position:
        d.restart("position")
        limit, near = d.pick(_PROGRAM_LIMITS), d.pick([0, -1, 1, -2, 37])
        padding = (
            (0, limit + near) if position == scenarios.FIRST else (limit + near, d.pick([0, 2]))
        )
        scenario = replace(scenario, padding=padding)
    if history:
        d.restart("history")
        first = history not in (scenarios.RERUN, scenarios.FREED) and d.chance(2)
        scenario = replace(
            scenario, compiled_first=first, decoy=_decoy(d, strategy, row, call, history)
        )
    return scenario


def _decoy(d: Drawer, strategy: Strategy, row: Row, call: Call, history: str) -> Call | None:
    if history == scenarios.SAME_BUFFERS:
        return d.pick([decoy for _, decoy in near_misses(call)] or [replace(call)])
    if history != scenarios.OTHER_SHAPES:
        return None
    variant = row.levels[VARIANT]
    levels = {VARIANT: variant, OTHER_AXES.name: d.pick(sizes.MEANWHILE)}
    return strategy.call(d.apart("decoy"), Row(strategy.families[variant].space.plain(levels)))
