"""A profile in Chrome's Trace Event Format, which Perfetto opens."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from opdock.profiling.spans import ProfileSpan, Section

_VERSION = 1
_PROCESS, _HOST = 1, 1
_TICKS = 8
"""Times are in eighths of a microsecond. Those are exact both as floats and as nanoseconds, so no
reader's rounding can make one event overlap the next."""

Event = dict[str, Any]


def chrome_trace(
    devices: Sequence[str], spans: Sequence[ProfileSpan], sections: Sequence[Section]
) -> dict[str, Any]:
    """Each device is a thread with a complete event for each span. The host's has the sections."""
    origin = min([*(x.start for x in spans), *(x.start for x in sections)], default=0.0)

    def microseconds(seconds: float) -> float:
        return round((seconds - origin) * 1e6 * _TICKS) / _TICKS

    tracks = {_HOST: "host"} | {_track(at): devices[at] for at in {x.device for x in spans}}
    events = [
        _event("M", "process_name", _HOST, args={"name": "opdock"}),
        *(_event("M", "thread_name", track, args={"name": x}) for track, x in tracks.items()),
        *_sections(sections, microseconds),
        *_spans(spans, microseconds),
    ]
    about = {"format": "opdock-trace", "version": _VERSION}
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": about}


def _spans(spans: Sequence[ProfileSpan], clock: Callable[[float], float]) -> Iterator[Event]:
    ends: dict[int, float] = {}
    for span in spans:
        # A device's clock may run fast, but the events of a thread must not overlap.
        start = max(clock(span.start), ends.get(span.device, 0.0))
        stop = ends[span.device] = max(clock(span.stop), start)
        about = {
            "scope": span.scope,
            "calls": "; ".join(map(str, span.calls)),
            "flops": span.flops,
            "bytes": span.bytes,
            "missing": span.missing and str(span.missing.note),
        }
        yield _event(
            "X",
            span.name,
            _track(span.device),
            cat="op" if span.calls else "copy",
            ts=start,
            dur=stop - start,
            args={name: value for name, value in about.items() if value},
        )


def _sections(sections: Sequence[Section], clock: Callable[[float], float]) -> Iterator[Event]:
    """Each is a begin and an end, so that adding the complete events counts none twice."""
    begun: list[tuple[str, float]] = []

    def end_by(moment: float) -> Iterator[Event]:
        while begun and begun[-1][1] <= moment:
            name, stop = begun.pop()
            yield _event("E", name, _HOST, cat="host", ts=clock(stop))

    for section in sorted(sections, key=lambda each: (each.start, -each.stop)):
        yield from end_by(section.start)
        yield _event("B", section.name, _HOST, cat="host", ts=clock(section.start))
        # Another thread's section may outlast the one in which it began.
        begun.append((section.name, min(section.stop, begun[-1][1]) if begun else section.stop))
    yield from end_by(float("inf"))


def _track(device: int) -> int:
    return _HOST + 1 + device


def _event(phase: str, name: str, track: int, **fields: object) -> Event:
    return {"ph": phase, "name": name, "pid": _PROCESS, "tid": track, **fields}
