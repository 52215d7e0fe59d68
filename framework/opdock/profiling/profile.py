"""`Profile`, which times all that a scheduler runs."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, Self
from weakref import WeakKeyDictionary

from opdock.errors import InputError
from opdock.profiling.record import Launched, Record
from opdock.profiling.spans import ProfileSpan, Section
from opdock.profiling.timed_plan import TimedPlan
from opdock.profiling.trace import chrome_trace
from opdock.scheduling.plan import Plan
from opdock.scheduling.runs import Run
from opdock.scheduling.scheduler import Scheduler


class Profile:
    """Within its `with` block, times each step and copy of every plan that `scheduler` runs.

    Such a run is over when `submit` returns, and its devices take turns. A plan's first one also
    compiles programs, which last until the block ends and are in no plan's total of memory.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self.devices: tuple[str, ...] = tuple(device.info.name for device in scheduler.devices)
        """The names of the scheduler's devices."""
        self.stepwise: set[int] = set()
        """The devices that cannot time their steps. Each step was a program of its own there, so
        its time includes a launch and a wait, and nothing was fused."""
        self.sections: list[Section] = []
        """The host's time: each `section`, and each plan's `compile`, `run` and `launch`es."""
        self._backlog = scheduler._backlog
        self._plans: WeakKeyDictionary[Plan, TimedPlan] = WeakKeyDictionary()
        self._records: deque[Record] = deque()
        self._spans: list[ProfileSpan] = []

    def __enter__(self) -> Self:
        if self._backlog.profiler:
            raise InputError("this scheduler is being profiled already")
        self._backlog.profiler = self._run
        return self

    def __exit__(self, *_: object) -> None:
        self._backlog.profiler = None
        self._plans.clear()

    @property
    def spans(self) -> list[ProfileSpan]:
        """The steps and copies so far, in the order in which they ran."""
        while self._records:
            self._spans += self._records.popleft().spans()
        return self._spans

    @contextmanager
    def section(self, name: str) -> Iterator[None]:
        """Add the block's time to `sections`."""
        start = perf_counter()
        try:
            yield
        finally:
            self.sections.append(Section(name, start, perf_counter()))

    def clear(self) -> None:
        """Forget the spans and sections so far, such as those of a run that only warms up."""
        self.sections, self._records, self._spans = [], deque(), []

    def trace(self) -> dict[str, Any]:
        """A Chrome trace, ready for `json.dump`."""
        return chrome_trace(self.devices, self.spans, self.sections)

    def _run(self, plan: Plan) -> Run:
        self._backlog.flush()
        for queue in plan._queues:
            queue.drain()
        if (timed := self._plans.get(plan)) is None:
            with self.section("compile"):
                timed = self._plans[plan] = TimedPlan(plan)
            self.stepwise |= timed.stepwise
        with self.section("run"):
            run, record = timed.run(plan)
        launches = (entry for entry in record.entries if isinstance(entry, Launched))
        self.sections += (Section("launch", each.start, each.stop) for each in launches)
        self._records.append(record)
        return run
