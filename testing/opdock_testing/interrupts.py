"""Interrupts a scenario at a chosen line, as Ctrl-C may, or pauses its thread there."""

import contextlib
import contextvars
import functools
import gc
import itertools
import multiprocessing
import os
import random
import sys
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
Line = tuple[str, int]
"""A file and a line number."""
Point = tuple[Line, int]
"""A line, and which visit to it, counted from 1."""

EVERY_LINE = bool(os.environ.get("OPDOCK_TEST_EVERY_LINE"))
"""Whether to try every line of each scenario, which is slow, and not only a sample."""

PATIENCE = 60
"""The seconds after which a thread or a child counts as hung."""


def lines_of(scenario: Callable[[], object]) -> Counter[Line]:
    """How often `scenario` runs each line outside the tests, the standard library included."""
    visits: Counter[Line] = Counter()
    _trace(scenario, lambda line: visits.update([line]))
    return visits


def points(
    visits: Counter[Line], *, always: Collection[str] = (), sample: int = 0, seed: int = 0
) -> list[Point]:
    """Where to stop: at every line of the files named in `always`, and at `sample` other lines."""
    rng, lines = random.Random(seed), sorted(visits)
    chosen = [line for line in lines if EVERY_LINE or Path(line[0]).name in always]
    others = sorted(set(lines) - set(chosen))
    chosen += rng.sample(others, min(sample, len(others)))
    return [(line, rng.randint(1, visits[line])) for line in chosen]


def interrupt(scenario: Callable[[], object], point: Point) -> bool:
    """Run `scenario`, raise KeyboardInterrupt at `point`, and say whether it got there."""
    reached = []

    def press_ctrl_c() -> None:
        reached.append(point)
        raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        _trace(scenario, _at(point, press_ctrl_c))
    return bool(reached)


@contextlib.contextmanager
def paused_at(scenario: Callable[[], T], point: Point) -> Iterator[Future[T]]:
    """A future of `scenario`, whose thread waits at that point until the block ends."""
    paused, resumed = threading.Event(), threading.Event()

    def pause() -> None:
        paused.set()
        resumed.wait()

    future = in_thread(lambda: _trace(scenario, _at(point, pause)))
    future.add_done_callback(lambda _: paused.set())
    paused.wait()
    try:
        yield future
    finally:
        resumed.set()


def in_thread(work: Callable[[], T]) -> Future[T]:
    """A future of `work`, in a thread that may hang without keeping the tests from ending."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def in_child(work: Callable[[], object]) -> bool:
    """Run `work` in a forked child, and say whether it returned and the child then exited."""
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(PATIENCE)
    child.kill()
    return child.exitcode == 0


def _at(point: Point, act: Callable[[], object]) -> Callable[[Line], object]:
    target, visits = point[0], itertools.count(1)
    return lambda line: line == target and next(visits) == point[1] and act()


@functools.cache
def _is_test_code(filename: str) -> bool:
    return Path(filename).parent.name in ("tests", "opdock_testing")


def _trace(scenario: Callable[[], T], visit: Callable[[Line], object]) -> T:
    def tracer(frame: FrameType, event: str, argument: object) -> Any:
        if _is_test_code(frame.f_code.co_filename):
            return None
        if event == "line":
            visit((frame.f_code.co_filename, frame.f_lineno))
        return tracer

    usual = sys.gettrace()
    gc.disable()  # Otherwise the finalizers of other tests' garbage would be among the lines.
    sys.settrace(tracer)
    try:
        # It runs in a context of its own, because an interrupt can leave `np.errstate` in force.
        return contextvars.copy_context().run(scenario)
    finally:
        sys.settrace(usual)
        gc.enable()
