"""Outputs that stay on their device until they are read."""

import numpy as np
import pytest

from opdock import DeviceError, Graph, InputError, Scheduler, open_device, ops
from opdock.dtypes import f32
from opdock.simulated import Faulty, Lazy
from opdock_testing.reads import Reads

X = np.arange(4 * 256, dtype=np.float32).reshape(4, 256)


def doubling():
    """Its lazy output is dead to the graph before the last temporaries are made."""
    graph = Graph()
    graph.output("doubled", doubled := graph.input("x", f32, X.shape) * 2, lazy=True)
    shifted = doubled + 1
    graph.output("peaks", ops.reduce("max", ops.softmax(shifted) * 0 + shifted))
    return graph


@pytest.fixture
def scheduler():
    with Reads(Lazy(open_device("reference"))) as device, Scheduler(device) as scheduler:
        yield scheduler


def test_only_the_rows_that_are_asked_for_reach_the_host(scheduler):
    (device,), plan = scheduler.devices, scheduler.compile(doubling())
    run = plan.submit({"x": X})
    assert list(run.result()) == ["peaks"]
    assert device.bytes_read == plan.memory[0]["output"] == 16
    np.testing.assert_array_equal(run.read("doubled", 1, 3), 2 * X[1:3])
    assert device.bytes_read == 16 + X[1:3].nbytes
    assert run.read("doubled", 3, 1).shape == (0, 256)
    np.testing.assert_array_equal(run.read("peaks", 3), [[2 * X.max() + 1]])
    with pytest.raises(InputError, match="no output named 'halved'"):
        run.read("halved")


def test_a_later_run_costs_a_copy_only_while_the_earlier_one_is_held(scheduler):
    (device,), (plan, other) = scheduler.devices, [scheduler.compile(doubling()) for _ in "ab"]
    plan.run({"x": X})
    held = plan.submit({"x": X})
    assert device.bytes_read == 16
    other.run({"x": -X})
    plan.run({"x": X + 1})
    np.testing.assert_array_equal(held.read("doubled"), 2 * X)


def test_small_outputs_take_one_read_and_share_no_memory(scheduler):
    (device,), graph = scheduler.devices, Graph()
    for name, x in ("once", doubled := graph.input("x", f32, X.shape) * 2), ("again", doubled):
        graph.output(name, x)
    graph.output("shifted", doubled + 1)
    outputs = scheduler.compile(graph).run({"x": X})
    assert device.reads == 1
    outputs["once"] += 7
    np.testing.assert_array_equal([*outputs.values()], [2 * X + 7, 2 * X, 2 * X + 1])


def test_a_run_that_failed_gives_no_rows_and_spares_the_next():
    with Faulty(open_device("reference"), run=1) as device, Scheduler(device) as scheduler:
        plan = scheduler.compile(doubling())
        failed, later = plan.submit({"x": X}), plan.submit({"x": X})
        np.testing.assert_array_equal(later.read("doubled"), 2 * X)
        with pytest.raises(DeviceError):
            failed.read("doubled")
