"""Placement, memory planning and the plan cache."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opdock import (
    DeviceError,
    FallbackWarning,
    Graph,
    GraphError,
    InputError,
    OutOfMemoryError,
    Scheduler,
    State,
    Weight,
    dtypes,
    open_device,
    ops,
)
from opdock.backend import Declined, Precision, Supported, barriers
from opdock.dtypes import f32, i32
from opdock.simulated import Cramped, Lazy, Minimal, Wrapper

RNG = np.random.default_rng(0)


class Picky(Wrapper):
    """Declines the ops and types that it is given by name, and records what it compiles."""

    suffix = "+picky"

    def __init__(self, *declined):
        super().__init__(open_device("reference"))
        self.declined, self.programs = set(declined), []

    def supports(self, step):
        names = self.declined & {step.op.name, *(dtype.name for dtype in step.types)}
        return Declined(f"no {min(names)}") if names else Supported()

    def compile(self, steps):
        self.programs.append(steps)
        return super().compile(steps)


def graph_of(function, shape=(4, 32)):
    graph = Graph()
    graph.output("y", function(graph.input("x", f32, shape)))
    return graph


def test_a_fallback_is_explained_and_warned_of_once():
    x, graph = RNG.normal(size=(4, 32)), graph_of(lambda x: ops.unary("abs", x + 1) * 2)
    with Scheduler(Picky("unary"), "reference") as scheduler:
        with pytest.warns(
            FallbackWarning, match="unary falls back to reference .*no unary"
        ) as seen:
            plan, _ = scheduler.compile(graph), scheduler.compile(graph)
        np.testing.assert_allclose(plan.run({"x": x})["y"], abs(x + 1) * 2, atol=1e-6)
    assert len(seen) == 1
    assert str(seen[0].message) in plan.explain()
    assert "copies between devices: 2" in plan.explain()


def test_a_fused_op_is_decomposed_before_it_falls_back():
    device = Picky("softmax")
    with Scheduler(device, "reference") as scheduler:
        plan = scheduler.compile(graph_of(ops.softmax))
    assert all(step.op.primitive for step in device.programs[0])
    assert "softmax is decomposed on reference+picky: no softmax" in plan.explain()
    assert "no fallback" in plan.explain()


def test_an_op_that_nothing_runs_is_named():
    with (
        Scheduler(Picky("reduce")) as scheduler,
        pytest.raises(GraphError, match=r"reduce.*no reduce"),
    ):
        scheduler.compile(graph_of(lambda x: ops.reduce("sum", x)))


def test_a_weight_type_that_a_device_lacks_is_converted():
    weight = Weight.from_array("w", RNG.normal(size=(8, 32)), dtypes.q4_0)
    x, graph = RNG.normal(size=(4, 32)), graph_of(lambda x: ops.matmul(x, x.graph.tensor(weight)))
    with (
        Scheduler(Picky("q4_0")) as scheduler,
        pytest.warns(FallbackWarning, match="q4_0.* to f32"),
    ):
        y = scheduler.compile(graph).run({"x": x})["y"]
    np.testing.assert_allclose(y, x @ dtypes.q4_0.decode(weight.read()).T, atol=1e-5)


class Cube(ops.Op):
    name = "tests.cube"

    def __call__(self, x):
        return self.emit([x], f32, x.shape)

    def reference(self, x):
        return x**3

    def decompose(self, x, *, out, tile_bytes):
        ops.binary("mul", x * x, x, out=out)


@pytest.mark.parametrize("device", ["reference", "reference+minimal", "cpu"])
def test_an_op_from_another_package_runs_everywhere(device, needs_cpu):
    with Scheduler(device) as scheduler:
        assert scheduler.compile(graph_of(Cube(), (2,))).run({"x": [2, 3]})["y"].tolist() == [8, 27]


def test_a_plugin_is_never_asked_about_what_is_newer_than_it():
    class NewCube(Cube):
        since = (1, 1)

    device = Picky()
    device.interface = (1, 0)
    with Scheduler(device) as scheduler:
        assert "predates interface 1.1" in scheduler.compile(graph_of(NewCube())).explain()
    assert {step.op for step in device.programs[0]} == {ops.binary}


class Power(ops.Op):
    """A primitive to which 1.1 added a kind and an attribute."""

    name, primitive = "test.power", True
    additions = {("kind", "cube"): (1, 1), "gain": (1, 1)}  # noqa: RUF012

    def __call__(self, x, kind, gain=1.0):
        return self.emit([x], f32, x.shape, kind=kind, gain=gain)

    def reference(self, x, *, kind, gain=1.0):
        return gain * x ** {"square": 2, "cube": 3}[kind]

    def decompose(self, x, *, kind, gain=1.0, out, tile_bytes):
        ops.binary("mul", self(x, "square"), gain * (x if kind == "cube" else 1), out=out)


@pytest.mark.parametrize(
    ("attrs", "expected"),
    [({"kind": "square"}, 4), ({"kind": "cube"}, 8), ({"kind": "square", "gain": 3.0}, 12)],
)
@pytest.mark.parametrize("interface", [(1, 0), (1, 1)])
def test_a_later_kind_or_attribute_reaches_only_plugins_that_know_it(attrs, expected, interface):
    graph, device, power = Graph(), Picky(), Power()
    graph.output("y", power(graph.constant(2.0), **attrs))
    device.interface = interface
    with Scheduler(device) as scheduler:
        assert scheduler.compile(graph).run()["y"] == expected
    (seen,) = (step.attrs for step in device.programs[0] if step.op is power)
    assert seen == (attrs if interface == (1, 1) else {"kind": "square"})


def test_a_weight_of_a_later_type_is_converted_before_a_plugin_sees_it():
    later = dataclasses.replace(dtypes.f16, since=(1, 1))
    graph, device = Graph(), Picky()
    device.interface = (1, 0)
    graph.output("y", ops.copy(graph.tensor(Weight.from_array("w", [3.0], later)), f32))
    with Scheduler(device) as scheduler, pytest.warns(FallbackWarning, match="interface 1.1"):
        assert scheduler.compile(graph).run()["y"] == 3
    assert [step.types for step in device.programs[0]] == [(f32,)]


def test_explain_tells_a_stored_type_from_a_precision():
    class Half(Wrapper):
        def supports(self, step):
            return Supported(precision=Precision("f16" if step.op is ops.matmul else "f32"))

    graph = Graph()
    weight = graph.tensor(Weight.from_array("w", np.eye(32), dtypes.q8_0))
    graph.output("y", ops.matmul(ops.copy(weight, f32), weight))
    with Half(open_device("reference")) as device, Scheduler(device) as scheduler:
        shown = scheduler.schedule(graph).explain()
    assert "1 x copy on q8_0\n" in shown
    assert "1 x matmul on q8_0 (precision f16)\n" in shown


def test_a_decomposition_that_never_ends_is_refused():
    class Endless(Cube):
        def decompose(self, x, *, out, tile_bytes):
            ops.copy(self(x), out=out)

    with (
        Scheduler("reference+minimal") as scheduler,
        pytest.raises(GraphError, match="never reaches"),
    ):
        scheduler.schedule(graph_of(Endless()))


def test_scratch_is_reused_and_dead_or_empty_calls_are_dropped():
    def chain(x):
        ops.softmax(x)
        x.graph.output("nothing", x[:0] + 1)
        for _ in range(20):
            x = ops.copy(ops.unary("tanh", x))
        return x

    device = Picky()
    with Scheduler(device) as scheduler:
        plan = scheduler.compile(graph_of(chain))
        assert plan.run({"x": np.ones((4, 32))})["nothing"].shape == (0, 32)
    assert plan.schedule.memory[0]["scratch"] == 2 * 4 * 32 * 4
    assert len(device.programs[0]) == 40


def test_a_group_keeps_its_inputs_until_it_ends():
    class Fusing(Picky):
        def fuse(self, steps):
            return [range(1, 4)]

    device = Fusing()
    with Scheduler(device) as scheduler:
        scheduler.compile(graph_of(lambda x: ((x + 1) * 2 + 3) * 4 + 5))
    steps = device.programs[0]
    assert [step.group for step in steps] == [None, 1, 1, 1, None]
    assert len({step.outputs[0].offset for step in steps[:4]}) == 4


def test_a_group_that_is_no_range_is_named():
    class Fusing(Picky):
        def fuse(self, steps):
            return [(range(2), None)]

    with Scheduler(Fusing()) as scheduler, pytest.raises(DeviceError, match="gave a tuple"):
        scheduler.compile(graph_of(lambda x: (x + 1) * 2))


def test_barriers_stand_just_between_steps_that_depend():
    def fork(x):
        a, b = ops.copy(x), ops.copy(x)
        return a + b

    device = Picky()
    with Scheduler(device) as scheduler:
        scheduler.compile(graph_of(fork))
    first, second, both = device.programs[0]
    assert barriers([first, second, both]) == [False, False, True]
    assert barriers([both, first]) == [False, True]
    assert barriers([first, first]) == [False, True]


def test_weights_and_scratch_are_split_to_fit_the_largest_buffer():
    table = RNG.normal(size=(100, 32)).astype(np.float32)
    graph, ids = Graph(), [99, 0, 17, 100]
    tied = graph.tensor(Weight.from_array("tied", table))
    x = ops.gather_rows(tied, graph.input("ids", i32, (4,)))
    graph.output("y", ops.matmul(x, tied) + ops.matmul(x + 0, tied))
    with Scheduler(Cramped(open_device("reference"), max_buffer=2048)) as scheduler:
        plan = scheduler.compile(graph)
        y = plan.run({"ids": ids})["y"]
    np.testing.assert_allclose(y[:3], 2 * table[ids[:3]] @ table.T, atol=1e-4)
    assert not y[3].any()
    assert plan.schedule.memory[0]["weight"] < 1.1 * table.nbytes


def test_what_cannot_fit_is_refused_with_the_numbers_before_any_allocation():
    class Small(Picky):
        @property
        def info(self):
            return dataclasses.replace(super().info, free_memory=4096, max_buffer=8192)

        def allocate(self, size, purpose):
            raise AssertionError

    with Scheduler(Small()) as scheduler:
        with pytest.raises(OutOfMemoryError, match=r"needs 8.0 KiB .*but 4.0 KiB is free"):
            scheduler.compile(graph_of(ops.softmax, (1024,)))
        with pytest.raises(OutOfMemoryError, match=r"16,384 bytes.*largest buffer.* 8,192"):
            scheduler.compile(graph_of(ops.softmax, (4096,)))


def test_the_cache_is_bounded_and_keeps_the_recently_used():
    built = []
    with Scheduler("reference", max_plans=2) as scheduler:
        for key in "abacab":
            scheduler.plan(key, lambda key=key: built.append(key) or graph_of(ops.softmax))
    assert built == list("abcb")


def test_cached_plans_make_way_for_one_that_would_not_fit_beside_them():
    with Scheduler("reference+capped=1") as scheduler:
        for key in range(3):
            scheduler.plan(key, lambda: graph_of(ops.softmax, (100_000,)))
        assert scheduler.devices[0].info.free_memory == 2**20 - 800_000


def test_a_schedule_binds_only_to_its_own_devices():
    with Scheduler("reference") as one, Scheduler("reference") as other:
        schedule = one.schedule(graph_of(ops.softmax, (2,)))
        assert one.compile(schedule).run({"x": [0, 0]})["y"].tolist() == [0.5, 0.5]
        with pytest.raises(InputError, match="other devices"):
            other.compile(schedule)


# Each move is given as a graph's and as NumPy's. Those that write do so into part of an operand.
MOVES = {
    "add": (lambda a, b: a + b, lambda a, b: a + b),
    "turned": (lambda a, b: a.transpose() - b, lambda a, b: a.T - b),
    "tanh": (lambda a, b: ops.unary("tanh", a), lambda a, b: np.tanh(a)),
    "matmul": (lambda a, b: ops.matmul(a, b) / 16, lambda a, b: a @ b.T / 16),
    "softmax": (lambda a, b: ops.softmax(a), lambda a, b: ops.softmax.reference(a)),
    "write": (
        lambda a, b: (ops.copy(b[1:3] * 0.5, out=a[:2]), a)[1],
        lambda a, b: (np.copyto(a[:2], b[1:3] * 0.5), a)[1],
    ),
    "negate": (lambda a, b: ops.unary("neg", a, out=a), lambda a, b: np.negative(a, out=a)),
}


@pytest.mark.filterwarnings("ignore::opdock.FallbackWarning")
@settings(max_examples=150)
@given(
    moves=st.lists(
        st.tuples(st.sampled_from(list(MOVES)), st.integers(0, 99), st.integers(0, 99)), max_size=12
    ),
    declined=st.sets(st.sampled_from(["binary", "unary", "matmul", "softmax", "copy", "reduce"])),
    home=st.integers(0, 1),
    shown=st.lists(st.integers(0, 99), min_size=1, max_size=3),
)
def test_any_graph_over_any_mix_of_devices_equals_numpy(moves, declined, home, shown):
    graph, state = Graph(), State("s", f32, (4, 4), device=home)

    def play(values, side):
        for name, a, b in moves:
            values.append(MOVES[name][side](values[a % len(values)], values[b % len(values)]))
        return [values[index % len(values)] for index in shown]

    for at, y in enumerate(play([graph.input("x", f32, (4, 4)) * 1, graph.tensor(state)], 0)):
        graph.output(str(at), y)
    first, second = Cramped(Lazy(Picky(*declined)), 400), Minimal(Lazy(open_device("reference")))
    rng = np.random.default_rng(0)
    with Scheduler(first, second) as scheduler:
        plan, held = scheduler.compile(graph), rng.uniform(-1, 1, (4, 4))
        scheduler.write(state, held)
        inputs = rng.uniform(-1, 1, (2, 4, 4))
        runs = [plan.submit({"x": x}) for x in inputs]
        for x, run in zip(inputs, runs, strict=True):
            for at, y in enumerate(play([x.copy(), held], 1)):
                np.testing.assert_allclose(run.result()[str(at)], y, rtol=1e-4, atol=1e-4)
        np.testing.assert_allclose(scheduler.read(state), held, rtol=1e-4, atol=1e-4)


def test_no_device_sees_an_empty_allocation_copy_or_step():
    sizes = []

    class Measuring(Picky):
        def allocate(self, size, purpose):
            buffer = super().allocate(size, purpose)
            write, read = buffer.write, buffer.read
            buffer.write = lambda at, data: (sizes.append(data.size), write(at, data))
            buffer.read = lambda at, count: (sizes.append(count), read(at, count))[1]
            sizes.append(size)
            return buffer

    graph, state, devices = Graph(), State("s", f32, (0, 3)), [Measuring("matmul"), Measuring()]
    x = ops.unary("neg", graph.input("x", f32, (2, 0)))
    graph.output("empty", x)
    graph.output("zeros", ops.matmul(x, graph.tensor(Weight.from_array("w", np.ones((3, 0))))))
    ops.copy(graph.constant(1.0), out=graph.tensor(state))
    with Scheduler(*devices) as scheduler:
        with pytest.warns(FallbackWarning):
            outputs = scheduler.compile(graph).run({"x": np.ones((2, 0))})
        scheduler.write(state, scheduler.read(state))
    assert (outputs["empty"].shape, outputs["zeros"].tolist()) == ((2, 0), [[0] * 3] * 2)
    assert min(sizes) > 0
    assert [step.op for device in devices for p in device.programs for step in p] == [ops.matmul]


def test_a_weight_is_split_whatever_the_rank_of_its_activations():
    w, x = RNG.normal(size=(600, 32)), RNG.normal(size=(2, 3, 32))
    weight = Weight.from_array("w", w)
    graph = graph_of(lambda x: ops.matmul(x, x.graph.tensor(weight)), x.shape)
    with Scheduler("reference+cramped") as scheduler:
        np.testing.assert_allclose(scheduler.compile(graph).run({"x": x})["y"], x @ w.T, atol=1e-4)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda s, x: s.write(State("s", i32, (1,)), [1.5]),
        lambda s, x: s.write(State("s", i32, (1,)), [2**31]),
        lambda s, x: s.compile(x.graph).run([1.0]),
        lambda s, x: s.compile(x.graph).run({"x": [[1], [2, 3]]}),
        lambda s, x: x[0.5:2],
        lambda s, x: x.reshape((4,)),
        lambda s, x: x.graph.input("y", f32, 3),
        lambda s, x: x.graph.constant("a"),
        lambda s, x: ops.copy(x, "f16"),
        lambda s, x: Weight.from_array("w", [1.0], "f16"),
        lambda s, x: Scheduler(["reference"]),
        lambda s, x: open_device("reference", threads=2.0),
    ],
)
def test_a_wrong_argument_is_one_of_our_errors(misuse):
    with Scheduler("reference") as scheduler, pytest.raises((GraphError, InputError)):
        misuse(scheduler, Graph().input("x", f32, (4,)))
