"""Copies between devices that take their turn on both, with no wait on the host."""

import numpy as np
import pytest

from opdock import DeviceError, Graph, Scheduler, State, open_device, ops
from opdock.backend import Program
from opdock.dtypes import f32
from opdock.simulated import Faulty, Linked, Wrapper


class Logged(Linked):
    """Notes each read and close of its buffers, and each close of a copy."""

    def __init__(self, log, inner=None):
        super().__init__(inner or open_device("reference"))
        self.log = log

    def allocate(self, size, purpose):
        buffer = super().allocate(size, purpose)
        read, close = buffer.read, buffer.close
        buffer.read = lambda *where: (self.log.append("read"), read(*where))[1]
        buffer.close = lambda: (self.log.append(f"{purpose} closed"), close())
        return buffer

    def compile_copy(self, source, target):
        program = super().compile_copy(source, target)
        return program and LoggedCopy(program, self.log)


class LoggedCopy(Program):
    def __init__(self, inner, log):
        self.inner, self.log = inner, log

    def run(self):
        return self.inner.run()

    def close(self):
        self.log.append("copy closed")


NEAR, FAR = State("near", f32, (1,)), State("far", f32, (1,), device=1)


def adding(target, source):
    graph = Graph()
    total = graph.tensor(target)
    ops.binary("add", total, graph.tensor(source), out=total)
    return graph


def relay():
    """`near += 1` on the first device, and `far += 10 near` on the second."""
    graph = Graph()
    near, far = graph.tensor(NEAR), graph.tensor(FAR)
    ops.binary("add", near, graph.constant([1.0]), out=near)
    ops.binary("add", far, near * 10, out=far)
    return graph


@pytest.fixture
def log():
    return []


@pytest.fixture
def scheduler(log):
    with Scheduler(Logged(log), Logged(log)) as scheduler:
        scheduler.write(NEAR, [1])
        scheduler.write(FAR, [0])
        yield scheduler


def test_runs_cross_devices_without_the_host_and_keep_their_order(scheduler, log):
    plan = scheduler.compile(relay())
    for _ in range(3):
        plan.submit()
    assert not log
    assert (scheduler.read(NEAR), scheduler.read(FAR)) == (4, 20 + 30 + 40)


def test_a_write_to_the_source_waits_for_a_pending_copy(scheduler):
    scheduler.compile(adding(FAR, NEAR)).submit()
    scheduler.write(NEAR, [50])
    assert scheduler.read(FAR) == 1


def test_a_read_of_the_target_waits_for_a_pending_copy(scheduler):
    graph = Graph()  # It runs where `far` lives, and its result is then copied to `near`.
    ops.binary("add", graph.tensor(FAR), graph.constant([7.0]), out=graph.tensor(NEAR))
    scheduler.compile(graph).submit()
    assert scheduler.read(NEAR) == 7


def test_a_pending_copy_keeps_its_source_and_closes_once_before_it(scheduler, log):
    scheduler.compile(adding(FAR, NEAR)).submit()
    scheduler.release(NEAR)
    assert "state closed" not in log
    assert scheduler.read(FAR) == 1
    scheduler.close()
    closes = [entry for entry in log if entry != "read"]
    assert closes[0] == "copy closed"
    assert closes.count("copy closed") == 1


def test_a_long_backlog_of_copies_stays_right(scheduler):
    plan = scheduler.compile(adding(FAR, NEAR))
    for _ in range(500):
        plan.submit()
    assert scheduler.read(FAR) == 500


def test_a_failed_run_on_the_source_fails_the_plan(log):
    source = Logged(log, Faulty(open_device("reference"), run=1))
    with Scheduler(source, Logged(log)) as scheduler:
        plan = scheduler.compile(relay())
        with pytest.raises(DeviceError, match="simulated"):
            plan.run()
        scheduler.write(NEAR, [1])
        scheduler.write(FAR, [0])
        plan.run()
        assert scheduler.read(FAR) == 20


@pytest.mark.parametrize("wrap", [lambda device: device.inner, Wrapper])
def test_the_host_copies_where_the_devices_cannot(log, wrap):
    with Scheduler(wrap(Logged(log)), Logged(log)) as scheduler:
        scheduler.write(NEAR, [1])
        scheduler.write(FAR, [0])
        scheduler.compile(relay()).run()
        np.testing.assert_array_equal(scheduler.read(FAR), [20])
    assert "copy closed" not in log
