"""Orders a program's dispatches so as to need the fewest barriers, and cuts it for the watchdog."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

Span = tuple[Hashable, int, int]
"""Some memory, and a start and a stop within it."""


class Accesses(Protocol):
    @property
    def reads(self) -> Sequence[Span]: ...

    @property
    def writes(self) -> Sequence[Span]: ...


Item = TypeVar("Item", bound=Accesses)


class Part(NamedTuple):
    """Some of the workgroups of one dispatch, which is given by its index."""

    dispatch: int
    groups: range


def waves(items: Sequence[Item]) -> list[list[Item]]:
    """Each item joins the first wave after all those with which it would race.

    So there are as many waves as the longest chain of hazards has items.
    """
    edges: defaultdict[Hashable, set[int]] = defaultdict(set)
    for item in items:
        for memory, start, stop in (*item.reads, *item.writes):
            edges[memory].update((start, stop))
    # Between two edges lies a cell. Each has the first wave that may read it, and may write it.
    cells = {memory: {x: at for at, x in enumerate(sorted(xs))} for memory, xs in edges.items()}
    readable = {memory: [0] * len(xs) for memory, xs in edges.items()}
    writable = {memory: [0] * len(xs) for memory, xs in edges.items()}

    def located(spans: Sequence[Span]) -> list[tuple[Hashable, slice]]:
        return [(x, slice(cells[x][start], cells[x][stop])) for x, start, stop in spans]

    result: list[list[Item]] = []
    for item in items:
        reads, writes = located(item.reads), located(item.writes)
        waits = [max(readable[x][at]) for x, at in reads]
        wave = max([0, *waits, *(max(writable[x][at]) for x, at in writes)])
        for x, at in reads:
            writable[x][at] = [max(first, wave + 1) for first in writable[x][at]]
        for x, at in writes:
            readable[x][at] = writable[x][at] = [wave + 1] * (at.stop - at.start)
        if wave == len(result):
            result.append([])
        result[wave].append(item)
    return result


def submissions(
    dispatches: Sequence[tuple[int, int]], most_work: int, most_groups: int
) -> Iterator[list[Part]]:
    """Cuts dispatches, each a count of workgroups and the work of one, into lots of `most_work`."""
    parts: list[Part] = []
    left = most_work
    for index, (groups, work) in enumerate(dispatches):
        done = 0
        while done < groups:
            count = min(groups - done, most_groups, max(left // work, not parts))
            if count > 0:
                parts.append(Part(index, range(done, done + count)))
                done, left = done + count, left - count * work
            if done < groups:
                yield parts
                parts, left = [], most_work
    if parts:
        yield parts
