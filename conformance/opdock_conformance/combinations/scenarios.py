"""A call with all that goes on around it: in its program, before it, and on other threads."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from typing import TypeVar

from opdock.backend import Device
from opdock_conformance import handles
from opdock_conformance.audit import Audited
from opdock_conformance.calls import Call, CallRunner, Results
from opdock_conformance.cases import Case, NotRunError, Outcome, ViolationError
from opdock_conformance.combinations.decoys import twins
from opdock_conformance.combinations.following import FollowerError, judge_followers
from opdock_conformance.combinations.padding import Padded

T = TypeVar("T")

FIRST, DEEP = "first in a long program", "deep in a long program"
RERUN, ELSEWHERE, FREED, OTHER_SHAPES, SAME_BUFFERS = HISTORIES = (
    "a run with other values",
    "the same shapes at other addresses",
    "the same shapes in memory that was then freed",
    "other shapes",
    "another program on the same buffers",
)
SECOND_HANDLE, RACED = HANDLES = (
    f"a second one ({handles.THREADS} threads)",
    "raced by a second one",
)

_RACED_RUNS = 3
_RACE_SECONDS = 5
"""On a slow device with one queue, each of the audit's reads would wait for a run of the rival."""
_SWITCH_SECONDS = 1e-4
_SHOWN_STEPS = 8


@dataclass(frozen=True, eq=False)
class Scenario(Case):
    call: Call
    buffers: Mapping[str, str] = field(default_factory=dict)
    """The kind of buffer of each operand or result that is not state or a weight."""
    followers: tuple[Call, ...] = ()
    """The later steps of its program. Their operands may be the results of earlier ones."""
    padding: tuple[int, int] = (0, 0)
    """How many other steps its program has before and after these."""
    history: str = ""
    decoy: Call | None = None
    """The call that ran before it, for the histories in which that is no copy of this one."""
    compiled_first: bool = False
    """Whether its own program had run once before the history."""
    handle: str = ""
    changes_threads: bool = False
    """Whether its history, its compiling and each of its runs have a thread of their own."""

    @property
    def patience(self) -> int:  # type: ignore[override]
        return 1 + len(self.followers) // 100 + sum(self.padding) // 1000

    def check(self, device: Device) -> Outcome:
        if self.handle and not handles.second(device):
            return replace(replace(self, handle="").check(device), declined=self.handle)
        try:
            return self._play(device)
        except NotRunError as skip:
            if skip.route == "declined" and any(self.padding) and device.info.accelerator:
                position = DEEP if self.padding[0] else FIRST  # It may lack the steps that pad it.
                return replace(replace(self, padding=(0, 0)).check(device), declined=position)
            # A store to a cache of an optional type cannot be converted, and nothing reads it.
            kept = tuple(x for x in self.followers if not x.op.writes_tables or x.types[0].numpy)
            if skip.route == "declined" and len(kept) < len(self.followers):
                return replace(self, followers=kept).check(device)
            raise
        except FollowerError as error:
            is_long = len(self.followers) > _SHOWN_STEPS
            for first, *later in error.excerpts if is_long else ():
                excerpt = Scenario(first, followers=tuple(later))
                try:
                    with suppress(ViolationError, NotRunError):
                        excerpt._play(device)
                except FollowerError as again:
                    again.violation.also, again.violation.smaller = "graphs/chains", excerpt
                    raise again.violation from None
            error.violation.also = self._other_subject(device)
            raise error.violation from None
        except ViolationError as violation:
            if not violation.lost and not violation.culprit:
                with suppress(NotRunError):
                    self.call.check(device)  # If it is wrong by itself, say just that.
                violation.also = self._other_subject(device)
            raise

    def _other_subject(self, device: Device) -> str:
        """The subject for faults of history or of fusion, if the failure needs one of those."""
        calm = replace(self, handle="") if self.handle == RACED else self  # A race may just pass.
        if calm is not self and calm._passes(device):
            return ""
        forgetful = replace(calm, history="", decoy=None, compiled_first=False)
        if self.history and forgetful._passes(device):
            return f"protocol/rebuilt {self.call.op}"
        is_fusion = self.followers and replace(calm, followers=())._passes(device)
        return "graphs/chains" if is_fusion else ""

    def _passes(self, device: Device) -> bool:
        with suppress(ViolationError, FollowerError, NotRunError):
            return bool(self._play(device))
        return False

    def _play(self, first_handle: Device) -> Outcome:
        device = (self.handle == SECOND_HANDLE and handles.second(first_handle)) or first_handle
        perform = _on_a_new_thread if self.changes_threads else lambda work: work()
        with ExitStack() as stack:
            if self.history == FREED:
                with CallRunner(device) as earlier:
                    self._run_twins(earlier)
            if any(self.padding):
                device = Padded(device, *self.padding, stack)
            runner = stack.enter_context(CallRunner(device))
            if self.compiled_first or self.history == RERUN:
                runner.compile(self.call, self.followers, self.buffers)
                runner.run(self.call, blank=True)
            perform(lambda: self._run_history(runner))
            rival = stack.enter_context(self._rival(first_handle))
            if not self.compiled_first and self.history != RERUN:
                perform(lambda: runner.compile(self.call, self.followers, self.buffers))
            rival.wait()
            outcome, judged = Outcome(), None
            for _ in range(_RACED_RUNS if self.handle == RACED else 1):
                results: Results = perform(lambda: runner.run(self.call))
                later = (x for call in self.followers for x in runner.results(call).values())
                raced = [*results.values(), *later] if self.handle == RACED else []
                if (data := [x.tobytes() for x in raced]) != judged:
                    expectations = self.call.expectations(runner.precision(self.call))
                    outcome, judged = runner.judge(self.call, results, expectations), data
                    judge_followers(runner, first_handle, self.call, expectations, self.followers)
            return outcome

    def _run_history(self, runner: CallRunner) -> None:
        if self.history == ELSEWHERE:
            self._run_twins(runner)
        elif self.decoy:
            with suppress(NotRunError):
                runner.compile(self.decoy, (), self.buffers if self.history == SAME_BUFFERS else {})
                runner.run(self.decoy)

    def _run_twins(self, runner: CallRunner) -> None:
        first, *later = twins([self.call, *self.followers])
        runner.compile(first, later, self.buffers)
        runner.run(first)

    @contextmanager
    def _rival(self, device: Device) -> Iterator[threading.Event]:
        """Keep a twin of the call running on a second handle. The event says that it has begun."""
        begun, over = threading.Event(), threading.Event()
        if self.handle != RACED or not (handle := handles.second(device)):
            begun.set()
            yield begun
            return
        (twin,) = twins([self.call])

        def run() -> None:
            with ExitStack() as stack:
                stack.callback(begun.set)
                runner = stack.enter_context(CallRunner(handle, Audited))
                plan = runner.compile(twin)
                runner.run(twin)
                begun.set()
                end = time.monotonic() + _RACE_SECONDS
                while not over.is_set() and time.monotonic() < end:
                    plan.run()

        with ThreadPoolExecutor(1) as thread, ExitStack() as stack:
            stack.callback(over.set)
            # A backend in Python would otherwise finish a whole step before the threads switch.
            stack.callback(sys.setswitchinterval, sys.getswitchinterval())
            sys.setswitchinterval(_SWITCH_SECONDS)
            rival = thread.submit(copy_context().run, run)
            yield begun
        rival.result()

    def __str__(self) -> str:
        lines = [str(self.call), *(f"{name} is {kind}" for name, kind in self.buffers.items())]
        for number, call in enumerate(self.followers[:_SHOWN_STEPS], 2):
            operands = "; ".join(f"{name}: {x}" for name, x in call.flat().items())
            lines.append(f"step {number} is {call.heading()}, of {operands}")
        if len(self.followers) > _SHOWN_STEPS:
            lines.append(f"and so on to step {len(self.followers) + 1}")
        if any(self.padding):
            lines.append("these steps come after {} others, and before {}".format(*self.padding))
        if self.history:
            lines.append(f"after {'a first run and then ' * self.compiled_first}{self.history}")
        if self.decoy:
            operands = "; ".join(f"{name}: {x}" for name, x in self.decoy.flat().items())
            lines.append(f"  {self.decoy.heading()}, of {operands}")
        lines += [f"its handle is {self.handle}"] * bool(self.handle)
        return "\n".join([*lines, *["each stage has a thread of its own"] * self.changes_threads])


def _on_a_new_thread(work: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(copy_context().run, work).result()
