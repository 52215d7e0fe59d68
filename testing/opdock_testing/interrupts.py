"""Stops a scenario at a chosen line: with KeyboardInterrupt as Ctrl-C may, or for a while."""

import contextlib
import contextvars
import gc
import itertools
import multiprocessing
import os
import random
import sys
import threading
from collections import Counter
from concurrent.futures import Future
from pathlib import Path

EVERY_LINE = bool(os.environ.get("OPDOCK_TEST_EVERY_LINE"))
"""Try all the lines of each scenario in place of a sample, which is slow."""

PATIENCE = 60
"""The seconds after which a thread or a child counts as hung."""

_TESTS = str(Path(__file__).parent)


def lines_of(scenario):
    """How often `scenario` runs each line outside the tests, the standard library's too."""
    visits = Counter()
    _trace(scenario, lambda line: visits.update([line]))
    return visits


def points(visits, *, always=(), sample=0, seed=0):
    """Pairs of a line and a visit to it: all lines of the files `always`, and a few others."""
    rng, lines = random.Random(seed), sorted(visits)
    chosen = [line for line in lines if EVERY_LINE or Path(line[0]).name in always]
    others = sorted(set(lines) - set(chosen))
    chosen += rng.sample(others, min(sample, len(others)))
    return [(line, rng.randint(1, visits[line])) for line in chosen]


def interrupt(scenario, point):
    """Run `scenario` up to that point, and say whether it came to it."""
    reached = []

    def press_ctrl_c():
        reached.append(point)
        raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        _trace(scenario, _at(point, press_ctrl_c))
    return bool(reached)


@contextlib.contextmanager
def paused_at(scenario, point):
    """A future of `scenario`, whose thread waits at that point until the block ends."""
    paused, resumed = threading.Event(), threading.Event()

    def pause():
        paused.set()
        resumed.wait()

    future = in_thread(lambda: _trace(scenario, _at(point, pause)))
    future.add_done_callback(lambda _: paused.set())
    paused.wait()
    try:
        yield future
    finally:
        resumed.set()


def in_thread(work):
    """A future of `work`, in a thread that may hang without keeping the tests from ending."""
    future = Future()

    def run():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def in_child(work):
    """Whether `work` returned, in a forked child that then ended."""
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(PATIENCE)
    child.kill()
    return child.exitcode == 0


def _at(point, act):
    target, visits = point[0], itertools.count(1)
    return lambda line: line == target and next(visits) == point[1] and act()


def _trace(scenario, visit):
    def tracer(frame, event, argument):
        if frame.f_code.co_filename.startswith(_TESTS):
            return None
        if event == "line":
            visit((frame.f_code.co_filename, frame.f_lineno))
        return tracer

    usual = sys.gettrace()
    gc.disable()  # Or the finalizers of other tests' garbage would be among the lines.
    sys.settrace(tracer)
    try:
        # In a context of its own, because an interrupt can leave `np.errstate` in force.
        return contextvars.copy_context().run(scenario)
    finally:
        sys.settrace(usual)
        gc.enable()
