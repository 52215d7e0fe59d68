"""Orders a program's dispatches so as to need the fewest barriers, and cuts it for the watchdog."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

from opdock_vulkan.planning.dispatch import pieces

MOST_DISPATCHES = 1024
"""The most dispatches in one submission. Each takes some microseconds, however small it is."""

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
    """Group items into waves, within which none races with another.

    Each item joins the first wave after all those with which it would race.
    So there are as many waves as the longest chain of hazards has items.
    """
    edges: defaultdict[Hashable, set[int]] = defaultdict(set)
    written = {memory for item in items for memory, _, _ in item.writes}
    for item in items:
        for memory, start, stop in (*item.reads, *item.writes):
            if memory in written:
                edges[memory].update((start, stop))
    # Between two edges lies a cell. Each has the first wave that may read it, and may write it.
    cells = {memory: {x: at for at, x in enumerate(sorted(xs))} for memory, xs in edges.items()}
    readable = {memory: _RangeMax(len(xs)) for memory, xs in edges.items()}
    writable = {memory: _RangeMax(len(xs)) for memory, xs in edges.items()}

    def located(spans: Sequence[Span]) -> list[tuple[Hashable, range]]:
        return [(x, range(cells[x][a], cells[x][b])) for x, a, b in spans if x in written]

    result: list[list[Item]] = []
    for item in items:
        reads, writes = located(item.reads), located(item.writes)
        waits = [readable[x].highest(at) for x, at in reads]
        wave = max([0, *waits, *(writable[x].highest(at) for x, at in writes)])
        for x, at in reads + writes:
            writable[x].raise_to(at, wave + 1)
        for x, at in writes:
            readable[x].raise_to(at, wave + 1)
        if wave == len(result):
            result.append([])
        result[wave].append(item)
    return result


class _RangeMax:
    """Numbers that start at 0 and only rise, in a segment tree: any range takes logarithmic time.

    Node `n` has the children `2n` and `2n + 1`, and the cells are the leaves.
    """

    def __init__(self, cells: int) -> None:
        self._leaves = 1 << (cells - 1).bit_length()
        self._floor = [0] * (2 * self._leaves)  # Every cell under the node has at least this.
        self._peak = [0] * (2 * self._leaves)  # Some cell under the node has at least this.

    def highest(self, cells: range) -> int:
        inside, above = self._nodes(cells)
        return max([*(self._peak[n] for n in inside), *(self._floor[n] for n in above)])

    def raise_to(self, cells: range, value: int) -> None:
        inside, above = self._nodes(cells)
        for numbers, nodes in (self._floor, inside), (self._peak, inside + above):
            for node in nodes:
                if numbers[node] < value:
                    numbers[node] = value

    def _nodes(self, cells: range) -> tuple[list[int], list[int]]:
        """The fewest nodes that make up `cells`, and those above its first and its last cell."""
        low, high = self._leaves + cells.start, self._leaves + cells.stop
        above = [leaf >> up for leaf in {low, high - 1} for up in range(1, leaf.bit_length())]
        inside = []
        while low < high:
            inside += [low] * (low % 2) + [high - 1] * (high % 2)
            low, high = (low + 1) // 2, high // 2
        return inside, above


def submissions(
    dispatches: Sequence[tuple[int, int]], most_work: int, most_groups: int, compute_units: int = 1
) -> Iterator[list[Part]]:
    """Packs dispatches, each a count of workgroups and the work of one, into lots of `most_work`.

    A dispatch is cut only if it is too large for a submission of its own. So the work of one that
    fits need only be right on average, as that of a recurrence is.
    """
    parts: list[Part] = []
    left = most_work
    for index, (groups, work) in enumerate(dispatches):
        for some in pieces(groups, min(most_groups, max(1, most_work // work))):
            # Too few workgroups to fill the device take as long as if they did.
            cost = max(len(some), compute_units) * work
            if parts and (cost > left or len(parts) == MOST_DISPATCHES):
                yield parts
                parts, left = [], most_work
            parts.append(Part(index, some))
            left -= cost
    if parts:
        yield parts
