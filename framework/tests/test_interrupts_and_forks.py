"""A scheduler's lock and queues after Ctrl-C at any of their lines, and in a forked child."""

import contextlib
import dataclasses
import functools
import os

import pytest

from opdock import (
    DeviceLostError,
    DeviceTimeoutError,
    Graph,
    Registry,
    Scheduler,
    State,
    UnavailableError,
    hookimpl,
    open_device,
    ops,
)
from opdock.backend import Backend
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
from opdock_testing.timeouts import Slow

forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")

FORKED = "before this process was forked"


def increment():
    graph = Graph()
    graph.output("y", graph.input("x", f32, (1,)) + 1)
    return graph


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


class Driven(Wrapper):
    """A device with a driver, whose memory and `close` fail in any process but its own."""

    def __init__(self, name, kind="gpu"):
        super().__init__(open_device("reference"))
        self.name, self.kind, self.process = name, kind, os.getpid()

    @property
    def info(self):
        return dataclasses.replace(super().info, name=self.name, kind=self.kind)

    def allocate(self, size, purpose):
        assert self.process == os.getpid()
        return super().allocate(size, purpose)

    def close(self):
        assert self.process == os.getpid()


def registry_with_driver(backend_name, kind="gpu", listed=True):
    """A registry of one new backend, which fails if it is called in a forked child."""
    parent = os.getpid()

    class Driver(Backend):
        name, interface = backend_name, (1, 1)

        def devices(self):
            assert parent == os.getpid()
            return [Driven(self.name, kind).info] if listed else []

        def open(self, index, options):
            assert parent == os.getpid()
            return Driven(self.name, kind)

        def connect(self, address, options):
            return None if listed else self.open(0, options)

    class Plugin:
        @hookimpl
        def opdock_backends(self):
            return [Driver()]

    return Registry({backend_name: Plugin()})


@forks
@pytest.mark.parametrize("kind", ["gpu", "integrated", "software"])
def test_a_child_is_refused_a_device_with_a_driver_and_never_calls_it(kind):
    class Guarded(Wrapper):
        """Fails at any call from a child."""

        def __getattribute__(self, name):
            assert name != "inner" or parent == os.getpid()
            return super().__getattribute__(name)

    def use_and_close():
        for use in run.result, lambda: plan.run({"x": [1]}), lambda: scheduler.compile(increment()):
            with pytest.raises(DeviceLostError, match=FORKED):
                use()
        scheduler.close()
        assert "close" not in vars(device)

    def open_anew():
        with pytest.raises(DeviceLostError, match=FORKED):
            Scheduler(Driven(kind, kind)).compile(increment())

    parent = os.getpid()
    with Guarded(Lazy(Driven(kind, kind))) as device, Scheduler(device) as scheduler:
        plan = scheduler.compile(increment())
        run = plan.submit({"x": [1]})
        assert in_child(use_and_close)
        assert in_child(open_anew)
        assert run.result()["y"] == 2


@forks
@pytest.mark.parametrize("name", ["listed", "connected"])
def test_a_child_is_refused_a_device_that_its_parent_opened_and_never_scheduled(name):
    def use_and_close():
        with pytest.raises(DeviceLostError, match=FORKED), Scheduler(device) as scheduler:
            scheduler.compile(increment())
        with pytest.raises(UnavailableError, match=FORKED):
            registry.open(name)
        device.close()

    registry = registry_with_driver(name, listed=name == "listed")
    with registry.open(f"{name}+lazy") as device:
        assert in_child(use_and_close)


@forks
def test_a_child_is_refused_a_backend_that_its_parent_only_listed():
    def list_and_open():
        assert FORKED in registry.listings()[0].problem
        with pytest.raises(UnavailableError, match=FORKED):
            registry.open("card")

    registry = registry_with_driver("card")
    assert registry.listings()[0].devices
    assert in_child(list_and_open)
    registry.open("card").close()


@forks
def test_a_child_opens_a_device_that_its_parent_only_passed_off_as_a_gpu():
    Scheduler(Driven("reference")).close()
    assert in_child(lambda: Scheduler("reference").compile(increment()))
