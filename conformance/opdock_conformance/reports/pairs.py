"""Which pairs of levels a device ran natively, and which it declined."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opdock_conformance.cases import Outcome
from opdock_conformance.combinations.covering import Level
from opdock_conformance.results import Result


@dataclass(frozen=True)
class Pairs:
    op: str
    covered: int
    """How many pairs were in a case that ran natively, and passed."""
    declined: list[list[str]]
    """The pairs that were only in cases which did not run natively.

    A level that was in no native case at all stands alone, for all of its pairs.
    """


def pairs_of(results: Sequence[Result]) -> Iterator[Pairs]:
    """The pairs of each op. Cases that a failure kept from running count for neither side."""
    ops = dict.fromkeys(result.subject.op for result in results if result.rows)
    return (_pairs(op, [result for result in results if result.subject.op == op]) for op in ops)


def _pairs(op: str, results: Sequence[Result]) -> Pairs:
    # The cases that have a level are the bits of an integer.
    cases, native, number = defaultdict[Level, int](int), 0, 0
    for result in results:
        for at, row in enumerate(result.rows):
            # A clean subject stops early only if the device runs none of it natively.
            outcome = result.outcomes.get(at, Outcome("declined" if result.clean else "empty"))
            if outcome.route != "empty":
                for level in row.items():
                    unmet = level[1] == outcome.declined or level[0] in outcome.unmet
                    cases[level] |= 1 << (number + unmet)
                native |= (outcome.route == "native") << number
                number += 2  # The second bit is for a level that the case ran without.
    declined = [[level] for level, mask in cases.items() if not mask & native]
    covered = 0
    for a, b in itertools.combinations(sorted(x for x in cases if cases[x] & native), 2):
        if (both := cases[a] & cases[b]) & native:
            covered += 1
        elif both:
            declined.append([a, b])
    return Pairs(op, covered, [[f"{name}: {level}" for name, level in x] for x in sorted(declined)])
