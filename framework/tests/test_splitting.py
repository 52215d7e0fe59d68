"""Graphs written for one device, spread over several."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opdock import (
    DeviceError,
    Graph,
    GraphError,
    InputError,
    OutOfMemoryError,
    Pipeline,
    Scheduler,
    State,
    TensorParallel,
    Weight,
    dtypes,
    open_device,
    ops,
)
from opdock.backend import Fence
from opdock.dtypes import f32, i32
from opdock.simulated import Faulty, Lazy, Linked, Wrapper

RNG = np.random.default_rng(0)
WIDTH, CELLS = 32, 8


def weight(*shape, dtype=f32):
    return Weight.from_array("w", RNG.normal(0, shape[-1] ** -0.5, shape), dtype)


def linear(x, w):
    return ops.matmul(x, x.graph.tensor(w))


def over(count, split, name="reference+lazy"):
    return Scheduler(*[name] * count, split=split)


def outputs(scheduler, graph, inputs):
    with scheduler:
        return scheduler.compile(graph).run(inputs)


def ffn(inner, dtype=f32):
    graph = Graph()
    x = graph.input("x", f32, (2, WIDTH))
    gate, up = linear(x, weight(inner, WIDTH)), linear(x, weight(inner, WIDTH))
    graph.output("y", x + linear(ops.glu("silu", gate, up), weight(WIDTH, inner, dtype=dtype)))
    return graph, {"x": RNG.normal(size=(2, WIDTH))}


class Attending:
    """One layer's cache, with graphs that write it and graphs that only read it."""

    def __init__(self, groups, size=16):
        self.groups, self.size = groups, size
        self.keys, self.values = (State(name, f32, (groups, CELLS, size)) for name in "kv")

    def graph(self, heads, *, stores=True):
        graph, width = Graph(), heads * self.size
        x = graph.input("x", f32, (CELLS, WIDTH))
        tables = [graph.tensor(state).transpose(1, 0, 2) for state in (self.keys, self.values)]
        for table in tables if stores else ():
            rows = linear(x, weight(self.groups * self.size, WIDTH)).reshape(*table.shape)
            ops.scatter_rows(table, graph.arange(CELLS), rows)
        q = linear(x, weight(width, WIDTH)).reshape(CELLS, heads, -1)
        spans = graph.constant([(0, 0, at + 1) for at in range(CELLS)], i32)
        mixed = ops.attention(
            *tables, q, graph.constant([[0]], i32), spans, page_size=CELLS, scale=1
        )
        graph.output("y", linear(mixed.reshape(CELLS, width), weight(WIDTH, width)))
        return graph


def test_ffn_columns_follow_the_shares_with_one_sum():
    graph, inputs = ffn(256)
    with over(2, TensorParallel([3, 1])) as scheduler:
        plan = scheduler.compile(graph)
        assert [x["weight"] for x in plan.schedule.memory] == [n * 3 * WIDTH * 4 for n in (192, 64)]
        assert "all-reduces: 1," in plan.explain()
        assert "copies" not in plan.explain()
        got = plan.run(inputs)["y"]
    np.testing.assert_allclose(got, outputs(Scheduler("reference"), graph, inputs)["y"], atol=1e-5)


def test_shards_end_on_blocks_and_later_layers_make_up_for_the_rounding():
    with over(2, TensorParallel([1, 1])) as scheduler:
        held = [scheduler.schedule(ffn(96, dtypes.q8_0)[0]).memory for _ in range(2)]
    block = 2 * 32 * WIDTH * 4 + WIDTH * 34
    assert [[x["weight"] / block for x in memory] for memory in held] == [[2, 1], [1, 2]]


@pytest.mark.usefixtures("needs_cpu")
def test_sharding_changes_no_int8_activation():
    """So on equal inputs only the order of sums differs, which is far below the rounding."""
    graph, inputs = ffn(352, dtypes.q8_0)
    schedulers = over(3, TensorParallel([3, 1, 2]), "cpu"), Scheduler("cpu"), Scheduler("reference")
    sharded, whole, unrounded = (outputs(x, graph, inputs)["y"] for x in schedulers)
    assert abs(sharded - whole).max() < 1e-5 < 1e-3 < abs(whole - unrounded).max()


@pytest.mark.parametrize(
    ("groups", "heads", "shares", "held"),
    [
        (4, 8, [3, 1], [3, 1]),
        (1, 4, [1, 1], [1, 1]),
        (2, 6, [1, 1, 1], [1, 2, 1]),
        (2, 8, [6, 1, 1], [2, 1, 1]),
        (2, 2, [1, 1, 1], [1, 1, 0]),
        (2, 4, [0, 1, 1], [1, 1]),
    ],
)
def test_every_graph_finds_the_kv_heads_where_the_first_put_them(groups, heads, shares, held):
    layer, inputs = Attending(groups), {"x": RNG.normal(size=(CELLS, WIDTH))}
    graphs = layer.graph(heads), layer.graph(3 * groups, stores=False)
    with over(len(shares), TensorParallel(shares)) as split, Scheduler("reference") as one:
        for graph in graphs:
            plan = split.compile(graph)
            assert "copies" not in plan.explain()
            np.testing.assert_allclose(
                plan.run(inputs)["y"], one.compile(graph).run(inputs)["y"], atol=1e-5
            )
        assert [
            n * groups / layer.keys.nbytes for n in split.split.memory(layer.keys).values()
        ] == held
        np.testing.assert_array_equal(split.read(layer.keys), one.read(layer.keys))
        values = RNG.normal(size=layer.values.shape)
        for scheduler in split, one:
            scheduler.write(layer.values, values)
        np.testing.assert_allclose(
            plan.run(inputs)["y"], one.compile(graph).run(inputs)["y"], atol=1e-5
        )


def test_releasing_a_sharded_state_frees_it_on_every_device():
    layer = Attending(2)
    with over(2, TensorParallel([1, 1]), "reference+capped=1") as scheduler:
        graph = layer.graph(2)
        scheduler.plan("step", lambda: graph)
        before = [device.info.free_memory for device in scheduler.devices]
        scheduler.release(layer.keys)
        for device, free in zip(scheduler.devices, before, strict=True):
            assert device.info.free_memory - free >= layer.keys.nbytes // 2


def test_a_sharded_state_refuses_a_write_that_ignores_its_shards():
    layer, graph = Attending(2), Graph()
    ops.copy(graph.constant(0.0), out=graph.tensor(layer.keys).reshape(-1))
    with over(2, TensorParallel([1, 1])) as scheduler:
        scheduler.schedule(layer.graph(2))
        with pytest.raises(GraphError, match="as it is sharded"):
            scheduler.schedule(graph)


def _in_place(x):
    y = ops.copy(x)
    ops.unary("neg", y[:, :1], out=y[:, :1])
    return y


MOVES = {
    "matmul": lambda x, n: linear(x, weight(n, x.shape[1])),
    "blocks": lambda x, n: linear(
        linear(x, weight(96, x.shape[1])), weight(n, 96, dtype=dtypes.q8_0)
    ),
    "bias": lambda x, n: x + x.graph.tensor(weight(x.shape[1])),
    "constant": lambda x, n: x * x.graph.constant(np.linspace(1, 2, x.shape[1])),
    "twice": lambda x, n: x + x * 0.5,
    "square": lambda x, n: ops.unary("tanh", x * x),
    "residual": lambda x, n: x + linear(x, weight(x.shape[1], x.shape[1])),
    "norm": lambda x, n: ops.rms_norm(x, eps=1e-3),
    "halves": lambda x, n: ops.glu("silu", x[:, : x.shape[1] // 2], x[:, -(x.shape[1] // 2) :]),
    "pairs": lambda x, n: x[:, 0:-1:2] * x[:, 1::2],
    "shift": lambda x, n: x[:, 1:] - x[:, :-1],
    "heads": lambda x, n: ops.softmax(x[:, : x.shape[1] // 4 * 4].reshape(3, -1, 4)).reshape(3, -1),
    "column": lambda x, n: x * x[:, :1],
    "rows": lambda x, n: ops.gather_rows(x, x.graph.constant([2, 0, 7], i32)),
    "turned": lambda x, n: ops.copy(ops.unary("abs", x.transpose()).transpose()),
    "gram": lambda x, n: ops.matmul(ops.matmul(x, x), ops.copy(x.transpose())) / x.shape[1],
    "in place": lambda x, n: _in_place(x),
}


@pytest.mark.parametrize("examples", [60, pytest.param(300, marks=pytest.mark.slow)])
def test_any_graph_gives_what_one_device_gives(examples):
    move = st.tuples(st.sampled_from(sorted(MOVES)), st.sampled_from([16, 40, 64, 96]))

    @settings(max_examples=examples)
    @given(
        st.lists(move, max_size=7),
        st.lists(st.integers(0, 3), min_size=1, max_size=4).filter(any),
        st.sampled_from(["reference+lazy", "reference+linked"]),
    )
    def check(moves, shares, name):
        compare_with_one_device(moves, shares, name)

    check()


def compare_with_one_device(moves, shares, name):
    graph = Graph()
    x = ops.gather_rows(graph.tensor(weight(50, WIDTH)), graph.input("ids", i32, (3,)))
    x = first = linear(x * 4, weight(96, WIDTH))
    for move, width in moves:
        x = MOVES[move](x, width) if x.shape[1] >= 4 else x
    graph.output("y", x)
    if len(moves) % 3 == 0:
        graph.output("first", first)
    inputs = {"ids": [49, -1, 17]}
    got = outputs(over(len(shares), TensorParallel(shares), name), graph, inputs)
    for key, expected in outputs(Scheduler("reference"), graph, inputs).items():
        np.testing.assert_allclose(got[key], expected, atol=1e-4 * max(1, abs(expected).max()))


@pytest.mark.parametrize(("wrap", "reads"), [(Linked, 1), (Lazy, 3)])
def test_the_devices_own_all_reduce_spares_the_host(wrap, reads):
    log = []

    class Watched(wrap):
        def allocate(self, size, purpose):
            buffer = super().allocate(size, purpose)
            read = buffer.read
            buffer.read = lambda *where: (log.append(purpose), read(*where))[1]
            return buffer

    graph, inputs = ffn(64)
    with Scheduler(
        *(Watched(open_device("reference")) for _ in "ab"), split=TensorParallel([1, 1])
    ) as scheduler:
        run = scheduler.compile(graph).submit(inputs)
        assert len(log) == reads - 1
        assert np.isfinite(run.result()["y"]).all()


@pytest.mark.parametrize("shares", [[], [0, 0], [1, -1], [1, np.nan], [1, np.inf], [1e308] * 2])
def test_shares_are_checked(shares):
    with pytest.raises(InputError, match="shares must be"):
        TensorParallel(shares)


def test_a_split_over_more_devices_than_there_are_is_refused():
    with (
        over(2, TensorParallel([1, 1, 1])) as scheduler,
        pytest.raises(GraphError, match="number 2"),
    ):
        scheduler.schedule(ffn(96)[0])


class Timed(Wrapper):
    """A run takes one tick of a simulated clock, which only the host's waits move on."""

    def __init__(self, clock, inner=None):
        super().__init__(inner or open_device("reference"))
        self.clock, self.busy_until = clock, 0

    def launch(self, program, steps):
        fence, clock = program.run(), self.clock
        end = self.busy_until = max(self.busy_until, clock[0]) + 1

        class Later(Fence):
            def wait(self, timeout=None):
                clock[0] = max(clock[0], end)
                fence.wait(timeout)

        return Later()


def relay(count):
    """Each stage mixes its own input into what the last one gave, and keeps a running total."""
    graph, totals = Graph(), [State(f"total {at}", f32, (1,)) for at in range(count)]
    step = x = graph.input("x", f32, (1,))
    for total in map(graph.tensor, totals):
        x = ops.copy(ops.binary("add", total * 0.5 + x, step, out=total))
    return graph, totals, Pipeline(range(count), [(x, [at]) for at, x in enumerate(totals)])


def relayed(scheduler, graph, totals, count):
    for total in totals:
        scheduler.write(total, [0])
    plans = scheduler.compile(graph), scheduler.compile(graph)
    return [plans[at // 3 % 2].submit({"x": [at + 1]}) for at in range(count)]


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_consecutive_runs_keep_every_device_of_a_pipeline_busy(stages):
    clock, (graph, totals, split) = [0], relay(stages)
    with (
        Scheduler(*(Timed(clock) for _ in totals), split=split) as piped,
        Scheduler("reference") as one,
    ):
        for scheduler in piped, one:
            for run in relayed(scheduler, graph, totals, 12):
                run.result()
        assert clock[0] == 12 + stages - 1
        assert [piped.read(x) for x in totals] == [one.read(x) for x in totals]


@pytest.mark.parametrize("name", ["reference+lazy", "reference+linked"])
def test_a_read_sees_runs_that_have_legs_to_go(name):
    graph, totals, split = relay(3)
    with over(3, split, name) as piped, Scheduler("reference") as one:
        for scheduler in piped, one:
            relayed(scheduler, graph, totals, 7)
        assert piped.read(totals[2]) == one.read(totals[2])


@pytest.mark.parametrize("failing", range(3))
def test_a_failure_within_a_pipeline_is_its_own_runs_alone(failing):
    graph, totals, split = relay(3)
    devices = [Faulty(open_device("reference"), run=3 * (at == failing)) for at in range(3)]
    with Scheduler(*devices, split=split) as scheduler:
        failed = []
        for at, run in enumerate(relayed(scheduler, graph, totals, 6)):
            with contextlib.suppress(DeviceError):
                run.result(timeout=10)
                continue
            failed.append(at)
    assert failed == [2]


def test_a_state_with_two_homes_costs_no_trip_back():
    table, graph = State("table", f32, (4, WIDTH)), Graph()
    first, second, ids = weight(WIDTH, WIDTH), weight(WIDTH, WIDTH), graph.arange(2)
    ops.scatter_rows(graph.tensor(table), ids, linear(graph.input("x", f32, (2, WIDTH)), first))
    x = linear(ops.gather_rows(graph.tensor(table), ids), second)
    graph.output("y", x + ops.gather_rows(graph.tensor(table), ids))
    clock, inputs = [0], {"x": RNG.normal(size=(2, WIDTH))}
    split = Pipeline([0, 1], [(first, [0]), (second, [1]), (table, [0, 1])])
    got = outputs(Scheduler(Timed(clock), Timed(clock), split=split), graph, inputs)
    np.testing.assert_array_equal(got["y"], outputs(Scheduler("reference"), graph, inputs)["y"])
    assert clock == [2]


@pytest.mark.parametrize("split", [lambda: TensorParallel([1, 1]), lambda: Pipeline([1], [])])
def test_a_pinned_state_stays_whole_at_home(split):
    table, writer, reader = State("table", f32, (2, 64), pinned=True), Graph(), Graph()
    rows = linear(writer.input("x", f32, (2, WIDTH)), weight(64, WIDTH))
    ops.scatter_rows(writer.tensor(table), writer.arange(2), rows)
    reader.output(
        "y", linear(ops.gather_rows(reader.tensor(table), reader.arange(2)), weight(WIDTH, 64))
    )
    inputs = {"x": RNG.normal(size=(2, WIDTH))}
    with over(2, split()) as scheduler, Scheduler("reference") as one:
        plan = scheduler.compile(reader)
        assert not any(scheduler.schedule(writer).memory[1].values())
        assert [x["state"] for x in plan.schedule.memory] == [table.nbytes, 0]
        for each in scheduler, one:
            each.compile(writer).run(inputs)
        np.testing.assert_allclose(plan.run()["y"], one.compile(reader).run()["y"], atol=1e-5)


def test_a_capped_device_gives_no_more_than_it_has():
    with open_device("reference+capped=1") as device:
        buffer = device.allocate(3 << 18, "state")
        assert (device.info.name, device.info.free_memory) == ("reference+capped=1", 1 << 18)
        with pytest.raises(OutOfMemoryError, match="262,144 that are free"):
            device.allocate(1 << 19, "state")
        buffer.close()
        assert device.info.free_memory == 1 << 20
