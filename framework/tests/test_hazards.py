"""Plans stay valid and nothing races with a device, whatever the caller does."""

import threading

import numpy as np
import pytest

from opdock import (
    DeviceError,
    DeviceTimeoutError,
    Graph,
    OpdockError,
    OutOfMemoryError,
    Scheduler,
    State,
    Weight,
    open_device,
    ops,
)
from opdock.dtypes import f32
from opdock.simulated import Faulty, Lazy, Wrapper
from opdock_testing.timeouts import Slow


class Counting(Wrapper):
    def __init__(self):
        super().__init__(Lazy(open_device("reference")))
        self.live = {}

    def allocate(self, size, purpose):
        buffer = super().allocate(size, purpose)
        self.live[id(buffer)] = purpose
        close = buffer.close
        buffer.close = lambda: (self.live.pop(id(buffer)), close())
        return buffer


def accumulator(state, *, show=False):
    """`state += x`, with a temporary on the way."""
    graph = Graph()
    total = graph.tensor(state)
    ops.binary("add", total, graph.input("x", f32, state.shape) * 1, out=total)
    if show:
        graph.output("total", total)
    return graph


@pytest.fixture
def state():
    return State("total", f32, (1,))


@pytest.fixture
def device():
    return Counting()


@pytest.fixture
def scheduler(device, state):
    with Scheduler(device, max_plans=2) as scheduler:
        scheduler.write(state, [0])
        yield scheduler
    assert not device.live


def test_the_next_inputs_do_not_overtake_a_pending_run(scheduler, state):
    plan, x = scheduler.compile(accumulator(state)), np.zeros(1, np.float32)
    for value in 1, 10, 100:
        x[0] = value
        plan.submit({"x": x})
    assert scheduler.read(state) == 111


def test_each_run_keeps_its_own_outputs(scheduler, state):
    plan = scheduler.compile(accumulator(state, show=True))
    runs = [plan.submit({"x": [1]}) for _ in range(3)]
    assert [run.result()["total"][0] for run in reversed(runs)] == [3, 2, 1]


def test_a_write_to_state_waits_for_the_runs_that_use_it(scheduler, state):
    run = scheduler.compile(accumulator(state, show=True)).submit({"x": [1]})
    scheduler.write(state, [50])
    assert (run.result()["total"], scheduler.read(state)) == (1, 50)


def test_a_pending_run_keeps_the_memory_of_a_dropped_plan(scheduler, state):
    other = scheduler.compile(accumulator(state))
    scheduler.compile(accumulator(state)).submit({"x": [5]})
    other.submit({"x": [2]})
    assert scheduler.read(state) == 7


def test_a_held_plan_outlives_the_cache_and_other_plans_on_its_state(scheduler, state):
    held = scheduler.plan("held", lambda: accumulator(state, show=True))
    for key in range(6):
        scheduler.plan(key, lambda: accumulator(state)).submit({"x": [10]})
        assert held.run({"x": [1]})["total"] == 11 * (key + 1)
    scheduler.release(state)
    assert held.run({"x": [1]})["total"] == 67


def test_memory_levels_off_and_released_state_is_freed(scheduler, device, state):
    counts = []
    for key in range(12):
        scheduler.plan(key, lambda: accumulator(state)).run({"x": [1]})
        counts.append(len(device.live))
    assert counts[3:] == [counts[3]] * 9
    assert list(device.live.values()).count("scratch") == 1
    scheduler.release(state)
    assert not device.live


def test_plans_share_one_copy_of_a_weight(scheduler, device):
    weight, plans = Weight.from_array("w", [3.0]), []
    for _ in range(2):
        graph = Graph()
        graph.output("y", ops.unary("neg", graph.tensor(weight)))
        plans.append(scheduler.compile(graph))
    assert [plan.run()["y"] for plan in plans] == [-3, -3]
    assert list(device.live.values()).count("weight") == 1


def test_threads_may_share_a_plan(scheduler, state):
    plan, seen = scheduler.compile(accumulator(state, show=True)), []

    def work():
        seen.extend(plan.run({"x": [1]})["total"][0] for _ in range(50))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(seen) == list(range(1, 201))


def test_a_failed_run_fails_alone(state):
    with Scheduler(Lazy(Faulty(open_device("reference"), run=2))) as scheduler:
        scheduler.write(state, [0])
        plan = scheduler.compile(accumulator(state, show=True))
        first, second, third = (plan.submit({"x": [x]}) for x in (1, 10, 100))
        assert (third.result()["total"], first.result()["total"]) == (101, 1)
        with pytest.raises(DeviceError, match="simulated"):
            second.result()


@pytest.mark.parametrize("nth", range(1, 6))
def test_a_failed_allocation_leaks_nothing_and_the_next_try_works(nth, device, state):
    with Scheduler(Faulty(device, allocation=nth)) as scheduler:
        with pytest.raises(OutOfMemoryError):
            scheduler.compile(accumulator(state, show=True))
        plan = scheduler.compile(accumulator(state, show=True))
        scheduler.write(state, [1])
        assert plan.run({"x": [2]})["total"] == 3
        assert len(device.live) == 5


def test_a_run_that_timed_out_can_be_waited_for_again(state):
    with Scheduler(Slow(open_device("reference"))) as scheduler:
        scheduler.write(state, [0])
        run = scheduler.compile(accumulator(state, show=True)).submit({"x": [4]})
        with pytest.raises(DeviceTimeoutError):
            run.result(timeout=0)
        assert run.result()["total"] == 4


def test_a_plan_of_a_closed_scheduler_refuses_to_run(scheduler, state):
    plan = scheduler.compile(accumulator(state))
    scheduler.close()
    with pytest.raises(OpdockError, match="closed"):
        plan.run({"x": [1]})


def test_released_state_that_a_plan_still_binds_stays_one_state(scheduler, state):
    plan = scheduler.compile(accumulator(state))
    scheduler.release(state)
    plan.run({"x": [5]})
    assert scheduler.read(state) == [5]


def test_a_timeout_holds_while_another_thread_has_the_devices(scheduler, state):
    run, building, done = (
        scheduler.compile(accumulator(state)).submit({"x": [1]}),
        threading.Event(),
        threading.Event(),
    )

    def build():
        building.set()
        done.wait()
        return accumulator(state)

    threading.Thread(target=scheduler.plan, args=("key", build), daemon=True).start()
    building.wait()
    try:
        with pytest.raises(DeviceTimeoutError):
            run.result(0.01)
    finally:
        done.set()
