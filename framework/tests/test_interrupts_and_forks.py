"""A scheduler's lock and queues after Ctrl-C at any of their lines, and in a forked child."""

import contextlib
import dataclasses
import functools
import os
import threading

import pytest

from opdock import DeviceLostError, DeviceTimeoutError, Graph, Scheduler, State, open_device, ops
from opdock.backend import Fence
from opdock.dtypes import f32
from opdock.simulated import Lazy, Wrapper
from opdock_testing.interrupts import (
    PATIENCE,
    in_child,
    in_thread,
    interrupt,
    lines_of,
    paused_at,
    points,
)

forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")


def increment():
    graph = Graph()
    graph.output("y", graph.input("x", f32, (1,)) + 1)
    return graph


class Slow(Wrapper, Fence):
    """Its runs outlast any timeout."""

    def launch(self, program, steps):
        program.run()
        return self

    def wait(self, timeout=None):
        if timeout is not None:
            raise DeviceTimeoutError("not yet")


def test_an_interrupt_at_any_line_of_a_run_leaves_the_scheduler_to_other_threads():
    with Scheduler(Slow(open_device("reference"))) as scheduler:
        plan = scheduler.compile(increment())

        def wait_twice():
            run = plan.submit({"x": [1]})
            with contextlib.suppress(DeviceTimeoutError):
                run.result(timeout=1)
            run.result()

        always = ["lock.py", "plan.py", "queue.py", "runs.py"]
        for point in points(lines_of(wait_twice), always=always):
            interrupt(wait_twice, point)
            assert in_thread(lambda: plan.run({"x": [5]})).result(PATIENCE)["y"] == 6, point


def test_a_run_whose_fence_an_interrupt_lost_comes_before_the_next_write():
    class Interrupted(Lazy):
        def launch(self, program, steps):
            fences.append(super().launch(program, steps))
            if len(fences) == 1:
                raise KeyboardInterrupt
            return fences[-1]

    fences, state, graph = [], State("total", f32, (1,)), Graph()
    total = graph.tensor(state)
    ops.binary("add", total, graph.input("x", f32, (1,)), out=total)
    with Scheduler(Interrupted(open_device("reference"))) as scheduler:
        plan = scheduler.compile(graph)
        with pytest.raises(KeyboardInterrupt):
            plan.submit({"x": [1]})
        scheduler.write(state, [50])
        plan.submit({"x": [2]})
        assert scheduler.read(state) == 52


@forks
@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_child_runs_and_closes_a_scheduler_that_another_thread_was_using(device, needs_cpu):
    with Scheduler(device) as scheduler:
        plan = scheduler.compile(increment())
        run = functools.partial(plan.run, {"x": [1]})

        def run_and_close():
            assert plan.run({"x": [5]})["y"] == scheduler.compile(increment()).run({"x": [5]})["y"]
            assert plan.run({"x": [7]})["y"] == 8
            scheduler.close()

        run()
        for point in points(lines_of(run), always=["device.py", "reference.py"], sample=5):
            with paused_at(run, point) as other:
                assert in_child(run_and_close), point
            assert other.result(PATIENCE)["y"] == 2


@forks
@pytest.mark.parametrize("kind", ["gpu", "integrated", "software"])
def test_a_child_is_refused_a_device_with_a_driver_and_never_calls_it(kind):
    class Driven(Wrapper):
        """Hangs in any process but its own, as a driver may."""

        process = os.getpid()

        def __getattribute__(self, name):
            if name == "inner" and Driven.process != os.getpid():
                threading.Event().wait()
            return super().__getattribute__(name)

        @property
        def info(self):
            return dataclasses.replace(super().info, kind=kind)

    def open_anew():
        Driven.process = os.getpid()
        with pytest.raises(DeviceLostError, match="before this process was forked"):
            Scheduler(Driven(open_device("reference"))).compile(increment())

    def use_and_close():
        for use in run.result, lambda: plan.run({"x": [1]}), lambda: scheduler.compile(increment()):
            with pytest.raises(DeviceLostError, match="before this process was forked"):
                use()
        scheduler.close()
        device.close()

    with Driven(Lazy(open_device("reference"))) as device, Scheduler(device) as scheduler:
        plan = scheduler.compile(increment())
        run = plan.submit({"x": [1]})
        assert in_child(use_and_close)
        assert in_child(open_anew)
        assert run.result()["y"] == 2
