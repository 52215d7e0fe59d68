"""Finds the fewest consecutive steps that are wrong together, though each is right alone."""

import bisect
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from opdock.backend import Array, Bytes, Precision, View
from opdock.dtypes import f32, i32
from opdock_conformance.automatic import is_host_trouble
from opdock_conformance.cases import ViolationError
from opdock_conformance.judge import judge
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
_PERTURBED_RUNS = (1, 8)
"""How many perturbed runs set a graph's bound at first, and how many more before it fails."""
_MARGIN = 2
"""A graph's result may be this many times as far from the reference's as those runs are."""


def caught(action: Callable[[], object]) -> ViolationError | None:
    """The violation that `action` raises, if any.

    One that loses the device, or that comes of trouble on the host, is raised on.
    """
    try:
        action()
    except ViolationError as violation:
        if violation.lost or is_host_trouble(violation):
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
        if violation := _verdict(replayer, edges[0], span, departure):
            yield span, violation
        _advance(replayer, edges[0], span.stop)
        edges = edges[edges.index(span.stop) :]


@dataclass(frozen=True)
class _Departure:
    """What a span left as one program, and what its units leave one at a time."""

    together: Snapshot
    apart: Snapshot
    differing: list[tuple[int, View]]
    """Each result with other bits, after the index of its step."""
    as_graph: bool
    """Whether the device was free not to store the values that pass between the steps."""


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


@contextmanager
def _before(replayer: Replayer, position: int, span: range) -> Iterator[None]:
    """Take the memory from how the step at `position` finds it to how `span` does, and back."""
    origin = replayer.snapshot(range(position, span.stop))
    _advance(replayer, position, span.start)
    yield
    origin.restore()


def _probe(
    replayer: Replayer, position: int, span: range, *, as_graph: bool = True
) -> _Departure | ViolationError | None:
    with _before(replayer, position, span):
        before = replayer.snapshot(span)
        _advance(replayer, span.start, span.stop)
        departure = _departure(replayer, span, before, replayer.snapshot(span), as_graph=as_graph)
    replayer.forget(span)
    return departure


def _advance(replayer: Replayer, start: int, stop: int) -> None:
    for unit in replayer.units:
        if start <= unit.start < stop:
            replayer.run(unit)


def _departure(
    replayer: Replayer, span: range, before: Snapshot, apart: Snapshot, *, as_graph: bool = True
) -> _Departure | ViolationError | None:
    graph = replayer.graph(span) if as_graph else None
    lasting = [x for x in _lasting(replayer, span) if not graph or graph.value(x[1]).live_out]
    for _ in range(_TRIES):
        before.restore()
        if violation := caught(lambda: replayer.run(span, graph)):
            return violation
        together = replayer.snapshot(span, reads=True)
        if differing := [x for x in lasting if not _same(together.raw(x[1]), apart.raw(x[1]))]:
            return _Departure(together, apart, differing, graph is not None)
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


def _verdict(
    replayer: Replayer, position: int, span: range, departure: _Departure | ViolationError | None
) -> ViolationError | None:
    """How a span with other bits is wrong, if it is. The memory is left as it was."""
    if not isinstance(departure, _Departure):
        return departure
    slack = max(_slack(replayer.precision(step)) for step in replayer[span])
    if not (far := [x for x in departure.differing if _far(x[1], departure, slack)]):
        return None
    if not departure.as_graph:
        return _judge_step(replayer, position, span, far[0][0], departure.together)
    # A step's own bound is much the tighter, but needs the operands that the step really had.
    stored = _probe(replayer, position, span, as_graph=False)
    return _verdict(replayer, position, span, stored) or _judge_graph(
        replayer, position, span, [view for _, view in far], departure.together
    )


def _judge_step(
    replayer: Replayer, position: int, span: range, at: int, together: Snapshot
) -> ViolationError | None:
    """Hold one step of a span to its bound, on the operands that the earlier ones left for it."""
    unit = next(unit for unit in replayer.units if at in unit)
    with _before(replayer, position, unit):
        sources = replayer.observe(unit)[0].get(at)
    if sources is None:
        return None
    earlier, later = writes(replayer[range(span.start, at)]), writes(replayer[range(at, span.stop)])
    for view in sources:
        if overlap([view], earlier) and not overlap([view], later):
            sources[view] = together
    return caught(lambda: replayer.judge(replayer.steps[at], sources, together))


def _judge_graph(
    replayer: Replayer, position: int, span: range, views: Sequence[View], together: Snapshot
) -> ViolationError | None:
    """Hold a span's results to the reference, within what the bounds of all its steps add up to."""
    rng = np.random.default_rng(0)

    def results(*, perturbed: bool) -> list[Array]:
        before.restore()
        replayer.substitute(span, rng if perturbed else None)
        after = Snapshot(views)
        return [_values(view, after) for view in views]

    def hold(runs: int) -> None:
        for _ in range(runs):
            pairs = zip(results(perturbed=True), expected, strict=True)
            np.maximum(moved, [_largest(x - right).max() for x, right in pairs], out=moved)
        for view, right, bound in zip(views, expected, _MARGIN * moved, strict=True):
            judge("out", _values(view, together), right, np.array(bound), [f32], free_nans=True)

    with _before(replayer, position, span):
        before = replayer.snapshot(span)
        expected, moved = results(perturbed=False), np.zeros(len(views))
        first, more = _PERTURBED_RUNS
        violation = caught(lambda: hold(first)) and caught(lambda: hold(more))
    if violation:
        violation.add("it is wrong only as a graph, whose inner values need not be stored")
    return violation


def _same(a: Bytes, b: Bytes) -> bool:
    return a.tobytes() == b.tobytes()


def _slack(precision: Precision) -> float:
    result_ulp = Precision(precision.result, accumulator=precision.result).ulp
    return max(_F32_SLACK if precision.kind == "f32" else _SLACK, result_ulp)


def _far(view: View, departure: _Departure, slack: float) -> bool:
    got, alone = _values(view, departure.together), _values(view, departure.apart)
    near = abs(got - alone) <= (0 if view.dtype is i32 else slack * _largest(alone))
    return not (near | (got == alone) | np.isnan(alone)).all()


def _values(view: View, memory: Snapshot) -> Array:
    return decoded(view.dtype, memory.raw(view)).astype(np.float64)


def _largest(x: Array) -> Array:
    """The largest finite magnitude of each row. A masked score is infinite."""
    return np.asarray(abs(x).max(axis=-1, keepdims=True, initial=0, where=np.isfinite(x)))
