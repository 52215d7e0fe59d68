"""Finds the fewest consecutive steps that are wrong together, though each is right alone."""

import bisect
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from opdock.backend import Bytes, View
from opdock_conformance.cases import ViolationError
from opdock_conformance.real_models.memory import Snapshot
from opdock_conformance.real_models.replaying import Replayer
from opdock_conformance.stepwise import overlap, writes
from opdock_conformance.workloads.judging import decoded

_TRIES = 2
"""How often each span runs, as a race or a stale cache need not show the first time."""
_F32_SLACK, _SLACK = 2.0**-16, 2.0**-10
"""A compiler may round a value that it passes on otherwise than the one that it stores. So a step
is not blamed for a result within this share of its row's largest value from what it gives alone.
The first is for steps that all declare f32, and the second is the rounding of an f16."""


def caught(action: Callable[[], object]) -> ViolationError | None:
    """The violation that `action` raises, if any. One that loses the device is raised on."""
    try:
        action()
    except ViolationError as violation:
        if violation.lost:
            raise
        return violation
    return None


def narrow_group(
    replayer: Replayer, group: range, before: Snapshot, violation: ViolationError
) -> tuple[range, ViolationError]:
    """The smallest part of a wrong fusion group that is still wrong, and how it is wrong."""

    @functools.cache
    def wrong(span: range) -> ViolationError | None:
        before.restore()
        for at in range(group.start, span.start):
            replayer.run(range(at, at + 1))
        return caught(lambda: replayer.check(span))

    after = replayer.snapshot(group)
    span = _smallest(range(group.start, group.stop + 1), wrong)
    found = wrong(span) if span != group else None
    after.restore()
    return span, found or violation


def wrong_spans(
    replayer: Replayer, before: Snapshot, after: Snapshot
) -> Iterator[tuple[range, ViolationError]]:
    """Each smallest span of a program that is wrong as a program of its own, in order.

    The units, one at a time, took the memory from `before` to `after`, and were all right. Most
    devices give the same bits for the whole program. Where they do not, the search finds the first
    span with other bits, judges that, and goes on after it. It leaves the memory undefined.
    """
    edges = [0, *(unit.stop for unit in replayer.units)]
    whole = range(edges[-1])
    if not (first := _departure(replayer, whole, before, after)):
        return
    before.restore()
    while len(edges) > 2:
        probe = functools.cache(functools.partial(_probe, replayer, edges[0]))
        span = _smallest(edges, probe)
        if not (departure := first if span == whole else probe(span)):
            break
        if violation := _advance_and_judge(replayer, edges[0], span, departure):
            yield span, violation
        edges = edges[edges.index(span.stop) :]


@dataclass(frozen=True)
class _Departure:
    """What a span left as one program, and what its units leave one at a time."""

    together: Snapshot
    apart: Snapshot
    differing: list[tuple[int, View]]
    """Each result with other bits, after the index of its step."""


def _smallest(edges: Sequence[int], fails: Callable[[range], object]) -> range:
    """The failing span between two edges that ends first and starts last, or else the whole."""
    last = _least(len(edges) - 1, lambda n: fails(range(edges[0], edges[n])))
    count = _least(last, lambda n: fails(range(edges[last - n], edges[last])))
    return range(edges[last - count], edges[last])


def _least(most: int, holds: Callable[[int], object]) -> int:
    """The least count from 1 that `holds`, or else `most`. Small ones are cheap, and come first."""
    count = 1
    while count < most and not holds(count):
        count *= 2
    low, high = count // 2 + 1, min(count, most)
    return bisect.bisect_left(range(most), True, low, high, key=lambda n: bool(holds(n)))


def _probe(replayer: Replayer, position: int, span: range) -> _Departure | ViolationError | None:
    """Try a span. The device's memory is as the step at `position` finds it, and is left so."""
    origin = replayer.snapshot(range(position, span.stop))
    _advance(replayer, position, span.start)
    before = replayer.snapshot(span)
    _advance(replayer, span.start, span.stop)
    departure = _departure(replayer, span, before, replayer.snapshot(span))
    origin.restore()
    return departure


def _advance(replayer: Replayer, start: int, stop: int) -> None:
    for unit in replayer.units:
        if start <= unit.start < stop:
            replayer.run(unit)


def _departure(
    replayer: Replayer, span: range, before: Snapshot, apart: Snapshot
) -> _Departure | ViolationError | None:
    lasting = _lasting(replayer, span)
    for _ in range(_TRIES):
        before.restore()
        if violation := caught(lambda: replayer.run(span)):
            return violation
        together = replayer.snapshot(span, reads=True)
        if differing := [x for x in lasting if not _same(together.raw(x[1]), apart.raw(x[1]))]:
            return _Departure(together, apart, differing)
    return None


def _lasting(replayer: Replayer, span: range) -> list[tuple[int, View]]:
    """The results that no later step of the span writes over, each after the index of its step."""
    lasting: list[tuple[int, View]] = []
    later: dict[int, dict[tuple[int, int], View]] = {}
    for at in reversed(span):
        step = replayer.steps[at]
        for view in (view for segments in step.results for view in segments):
            if not any(map(view.meets, later.get(id(view.buffer), {}).values())):
                lasting.append((at, view))
        for view in step.writes:
            later.setdefault(id(view.buffer), {})[view.offset, view.end] = view
    return lasting[::-1]


def _advance_and_judge(
    replayer: Replayer, position: int, span: range, departure: _Departure | ViolationError
) -> ViolationError | None:
    """Run the units up to the end of a span, and judge the first step that it set far off."""
    if isinstance(departure, ViolationError):
        _advance(replayer, position, span.stop)
        return departure
    exact = all(replayer.precision(step).kind == "f32" for step in replayer[span])
    slack = _F32_SLACK if exact else _SLACK
    at = next((at for at, view in departure.differing if _far(view, departure, slack)), None)
    if at is None:
        _advance(replayer, position, span.stop)
        return None
    unit = next(unit for unit in replayer.units if at in unit)
    _advance(replayer, position, unit.start)
    sources = replayer.observe(unit)[0].get(at)
    _advance(replayer, unit.stop, span.stop)
    if sources is None:
        return None
    earlier, later = writes(replayer[range(span.start, at)]), writes(replayer[range(at, span.stop)])
    for view in sources:
        if overlap([view], earlier) and not overlap([view], later):
            sources[view] = departure.together
    return caught(lambda: replayer.judge(replayer.steps[at], sources, departure.together))


def _same(a: Bytes, b: Bytes) -> bool:
    return a.tobytes() == b.tobytes()


def _far(view: View, departure: _Departure, slack: float) -> bool:
    got, alone = (
        decoded(view.dtype, x.raw(view)).astype(np.float64)
        for x in (departure.together, departure.apart)
    )
    near = abs(got - alone) <= slack * abs(alone).max(axis=-1, keepdims=True)
    return not (near | (got == alone) | np.isnan(alone)).all()
