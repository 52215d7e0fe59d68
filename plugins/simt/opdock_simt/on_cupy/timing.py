"""Programs that time their steps with events."""

import itertools
from collections.abc import Sequence
from functools import partial

from cupy import cuda

from opdock.backend import Fence, TimedProgram, Timing
from opdock_simt.on_cupy.launches import Kernels, Work
from opdock_simt.on_cupy.stream import Stream


class TimedCalls(TimedProgram):
    """Records an event between each two steps.

    It is never captured, since an event that is recorded during a capture has no time.
    """

    def __init__(self, kernels: Kernels, stream: Stream, by_step: Sequence[Sequence[Work]]) -> None:
        self._stream = stream
        with stream.active("make events"):
            self._events = [cuda.Event() for _ in range(len(by_step) + 1)]
        work: list[Work] = []
        for own, event in zip([(), *by_step], self._events, strict=True):
            work += *own, partial(event.record, stream.cupy)
        self._calls = kernels.bind(work)

    def run(self) -> Fence:
        return self._calls.run()

    def timings(self) -> Sequence[Timing]:
        with self._stream.active("read its events"):
            pairs = itertools.pairwise(self._events)
            seconds = [cuda.get_elapsed_time(before, after) / 1000 for before, after in pairs]
        ends = itertools.pairwise(itertools.accumulate(seconds, initial=0.0))
        return [Timing((step,), start, stop) for step, (start, stop) in enumerate(ends)]

    def close(self) -> None:
        self._calls.close()
        self._events = []
