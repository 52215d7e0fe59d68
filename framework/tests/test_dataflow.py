"""What a graph compiler is told of a program's values, and what it may say of its memory."""

import dataclasses
import pickle

import numpy as np
import pytest

from opdock import (
    Graph,
    OutOfMemoryError,
    Pipeline,
    Scheduler,
    State,
    TensorParallel,
    Weight,
    open_device,
    ops,
)
from opdock.backend import CallList, Dataflow, Declined, NumpyBuffer, Step, View, dataflows
from opdock.dtypes import f32, i32
from opdock.simulated import Capped, Wrapper
from opdock.workload import Placeholder

pytestmark = pytest.mark.filterwarnings("ignore::opdock.FallbackWarning")

RNG = np.random.default_rng(0)
UP, DOWN = (Weight.from_array(name, RNG.normal(size=(32, 32))) for name in ("up", "down"))
X = RNG.normal(size=(3, 32))


class Forgetful(Wrapper):
    """Takes a dataflow at its word: it keeps no value that is not `live_in` or `live_out`."""

    def __init__(self, declines=()):
        super().__init__(open_device("reference"))
        self.declines, self.flows = declines, []

    def supports(self, step):
        return Declined("no") if step.op.name in self.declines else super().supports(step)

    def compile(self, steps):
        (flow,) = dataflows(steps)
        self.flows.append(flow)
        return CallList([lambda: self.run(flow)])

    def run(self, flow):
        own = {x: NumpyBuffer(x.whole.end) for x in flow.values}
        for value, buffer in own.items():
            buffer.bytes[:] = 0xFF
            if value.live_in:
                whole = value.whole
                buffer.write(
                    whole.offset, whole.buffer.read(whole.offset, whole.end - whole.offset)
                )
        for step in flow:
            step = step.map(lambda view: dataclasses.replace(view, buffer=own[flow.value(view)]))
            results = step.op.evaluate(step.load(NumpyBuffer.bytes_of), step.attrs)
            step.store(NumpyBuffer.bytes_of, results)
        for value, buffer in own.items():
            if value.live_out:
                value.whole.buffer.write(value.whole.offset, buffer.bytes[value.whole.offset :])


def block(state=None):
    """A residual block, whose result is put together in two halves around a softmax."""
    graph = Graph()
    x = graph.input("x", f32, X.shape) * 0.5
    hidden = ops.unary("tanh", ops.matmul(x, graph.tensor(UP)))
    y, out = x + ops.matmul(hidden, graph.tensor(DOWN)), graph.empty(f32, X.shape)
    ops.unary("neg", y[:, :16], out=out[:, :16])
    ops.unary("abs", ops.softmax(y)[:, 16:], out=out[:, 16:])
    if state:
        ops.binary("add", graph.tensor(state), out, out=graph.tensor(state))
    graph.output("out", out + 1)
    return graph


def run_twice(*devices, split=None):
    state = State("total", f32, X.shape)
    with Scheduler(*devices, split=split) as scheduler:
        scheduler.write(state, np.zeros(X.shape))
        plan = scheduler.compile(block(state))
        return [plan.run({"x": X * n})["out"] for n in (1, 2)] + [scheduler.read(state)]


def test_only_state_and_outputs_outlive_a_whole_graph():
    np.testing.assert_array_equal(run_twice(device := Forgetful()), run_twice("reference"))
    (flow,) = device.flows
    assert [x.whole.shape for x in flow.values if x.live_out] == [X.shape] * 2
    assert sum(x.live_in and not x.constant for x in flow.values) == 2
    assert sum(x.constant and x.whole.shape == UP.shape for x in flow.values) == 2
    assert sum(not (x.live_in or x.live_out) for x in flow.values) == 7


@pytest.mark.parametrize("declined", ["matmul", "unary", "binary"])
def test_what_crosses_to_another_device_or_a_later_program_is_live(declined):
    first, second = Forgetful([declined]), Forgetful()
    np.testing.assert_array_equal(run_twice(first, second), run_twice("reference"))
    assert len(first.flows) > 1 < len(second.flows)


@pytest.mark.parametrize(
    "split",
    [lambda: Pipeline([0, 1], [(UP, [0]), (DOWN, [1])]), lambda: TensorParallel([1, 1])],
    ids=["pipeline", "tensor"],
)
def test_so_is_what_a_split_hands_over_or_adds_up(split):
    devices = Forgetful(), Forgetful()
    got = run_twice(*devices, split=split())
    np.testing.assert_array_equal(got, run_twice("reference", "reference", split=split()))
    for device in devices:
        assert any(not (x.live_in or x.live_out) for flow in device.flows for x in flow.values)


def copy(buffer, source, target, dtype=f32):
    x, out = View.dense(buffer, source, dtype, [4]), View.dense(buffer, target, dtype, [4])
    return Step(ops.copy, (), (x,), (out,), {})


def test_loose_steps_are_one_graph_whose_overlapping_views_are_one_value():
    buffer = Placeholder("scratch", 1)
    steps = [copy(buffer, 0, 16), copy(buffer, 24, 64), copy(buffer, 0, 96, i32)]
    (flow,) = dataflows(steps)
    for each in flow, pickle.loads(pickle.dumps(flow)):
        places = [(x.whole.offset, x.whole.end, x.live_out) for x in each.values]
        assert places == [(0, 16, 0), (16, 40, 1), (64, 80, 1), (0, 16, 0), (96, 112, 1)]
        assert each.value(each[0].outputs[0]) is each.value(each[1].inputs[0])
    assert dataflows([]) == []


@pytest.mark.parametrize(("source", "dtype"), [(16, i32), (18, f32)])
def test_a_new_graph_starts_where_written_bytes_are_read_as_other_elements(source, dtype):
    buffer = NumpyBuffer(128)
    steps = [copy(buffer, 0, 16), copy(buffer, source, 64, dtype)]
    assert [list(flow) for flow in dataflows(steps)] == [steps[:1], steps[1:]]


class Hungry(Wrapper):
    """Has 1 MiB. It foresees some bytes for each program, which then holds `used`."""

    def __init__(self, foreseen, used):
        super().__init__(Capped(open_device("reference"), 1 << 20))
        self.foreseen, self.used, self.asked = foreseen, used, []

    def program_memory(self, steps):
        self.asked.append(steps)
        return self.foreseen

    def compile(self, steps):
        self.asked.append(steps)
        program = CallList([])
        program.memory_used = lambda: self.used
        return program


def test_a_schedule_has_the_foreseen_memory_of_programs_and_a_plan_the_real():
    with Scheduler(device := Hungry(5000, 3000)) as scheduler:
        plan = scheduler.compile(block())
    assert (plan.schedule.memory[0]["program"], plan.memory[0]["program"]) == (5000, 3000)
    assert "program 4.9 KiB" in plan.explain()
    planned, compiled = ([(x.live_in, x.live_out) for x in each.values] for each in device.asked)
    assert planned == compiled


@pytest.mark.parametrize(("foreseen", "calls"), [(2 << 20, 1), (0, 2)])
def test_a_program_that_does_not_fit_is_refused_with_the_numbers(foreseen, calls):
    with (
        Scheduler(device := Hungry(foreseen, 2 << 20)) as scheduler,
        pytest.raises(OutOfMemoryError, match=r"program 2.0 MiB\), but 1.0 MiB is free"),
    ):
        scheduler.compile(block())
    assert len(device.asked) == calls


def test_a_plugin_of_interface_1_0_is_asked_nothing_newer():
    class Old(Wrapper):
        program_memory = deserialize = None  # It may use those names for anything.

        def compile(self, steps):
            assert not isinstance(steps, Dataflow)
            program = self.inner.compile(steps)
            program.memory_used = program.serialize = None
            return program

    device = Old(open_device("reference"))
    device.interface = (1, 0)
    np.testing.assert_array_equal(run_twice(device), run_twice("reference"))
