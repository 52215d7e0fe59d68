"""Another package's op is sharded by what it declares."""

import numpy as np
import pytest

from opdock import Graph, GraphError, Scheduler, TensorParallel, Weight, dtypes, open_device, ops
from opdock.backend import Supported
from opdock.dtypes import f32
from opdock.ops import ShardAxis, Sharding
from opdock.simulated import Wrapper

WIDTH, INNER = 32, 128


class Square(ops.Op):
    """It declares no sharding. Its attribute has the name of the first argument of `sharding`."""

    name = "test.square"

    def __call__(self, x):
        return self.emit([x], f32, x.shape, axis=0)

    def reference(self, x, *, axis):
        return x * x

    def decompose(self, x, *, out, **_):
        ops.binary("mul", x, x, out=out)


def square(declare):
    class Declared(Square):
        def sharding(self, axis, /, x, **attrs):
            return declare(axis)

    return Declared()


class Linear(ops.Op):
    name = "test.linear"

    def __call__(self, x, weight):
        return self.emit([x, weight], f32, (x.shape[0], weight.shape[0]))

    def reference(self, x, weight):
        return x @ weight.T

    def decompose(self, x, weight, *, out, **_):
        ops.matmul(x, weight, out=out)

    def column_parallel(self, x, weight):
        return Sharding([None, 0], 1)

    def sharding(self, axis, x, weight):
        return Sharding([1, 1], None)


class Negate(ops.Op):
    name = "test.negate"

    def __call__(self, x):
        return self.emit([x], f32, x.shape)

    def reference(self, x):
        return -x

    def decompose(self, x, *, out, **_):
        ops.unary("neg", x, out=out)

    def is_linear(self, partial):
        return True


class GroupGate(ops.Op):
    """Multiplies each run of columns of `x` by one column of `gate`."""

    name = "test.group_gate"

    def __call__(self, x, gate):
        return self.emit([x, gate], f32, x.shape)

    def reference(self, x, gate):
        return x * gate.repeat(x.shape[1] // gate.shape[1], axis=1)

    def decompose(self, x, gate, *, out, **_):
        shape = (*gate.shape, -1)
        ops.binary("mul", x.reshape(*shape), gate[..., None], out=out.reshape(*shape))

    def sharding(self, axis, x, gate):
        return Sharding([1, ShardAxis(1, group=x.shape[1] // gate.shape[1])], 1)


class Recording(Wrapper):
    """Notes the shape of the first output of each custom op that it is offered."""

    def __init__(self, name="reference"):
        super().__init__(open_device(name))
        self.shapes = []

    def supports(self, step):
        if "." in step.op.name:
            self.shapes.append(step.outputs[0].shape)
        return super().supports(step)


def build(forward):
    """The graph of `forward(x, weight)`, where `weight(*shape)` gives a new weight."""
    graph, rng = Graph(), np.random.default_rng(0)

    def weight(*shape, dtype=f32):
        return graph.tensor(Weight.from_array("w", rng.normal(0, shape[1] ** -0.5, shape), dtype))

    graph.output("y", forward(graph.input("x", f32, (2, WIDTH)), weight))
    return graph


def run_split(forward, shares=(3, 1)):
    """The plan, and each device's shapes of custom calls, once the result is checked."""
    graph, inputs = build(forward), {"x": np.random.default_rng(1).normal(size=(2, WIDTH))}
    with (
        Recording() as first,
        Recording() as second,
        Scheduler(first, second, split=TensorParallel(shares)) as split,
        Scheduler("reference") as one,
    ):
        plan = split.compile(graph)
        expected = one.compile(graph).run(inputs)["y"]
        np.testing.assert_allclose(plan.run(inputs)["y"], expected, atol=1e-5)
    return plan, [set(first.shapes), set(second.shapes)]


def ffn(activation):
    return lambda x, weight: ops.matmul(
        activation(ops.matmul(x, weight(INNER, WIDTH))), weight(WIDTH, INNER)
    )


def weight_bytes(plan):
    return [memory["weight"] for memory in plan.schedule.memory]


def test_a_declared_op_keeps_the_weights_around_it_sharded():
    plan, shapes = run_split(ffn(square(lambda axis: Sharding([axis], axis))))
    assert shapes == [{(2, 96)}, {(2, 32)}]
    assert weight_bytes(plan) == [2 * n * WIDTH * 4 for n in (96, 32)]
    assert "all-reduces: 1," in plan.explain()
    assert "copies" not in plan.explain()


def test_an_op_that_declares_nothing_is_replicated():
    plan, shapes = run_split(ffn(Square()))
    assert shapes[0] == {(2, INNER)}
    assert weight_bytes(plan)[0] == 2 * INNER * WIDTH * 4


def test_a_custom_matmul_is_column_parallel_and_then_row_parallel_on_whole_blocks():
    def forward(x, weight):
        hidden = Linear()(x, weight(96, WIDTH))
        return Linear()(hidden, weight(WIDTH + 1, 96, dtype=dtypes.q8_0))

    plan, shapes = run_split(forward, [1, 1])
    assert shapes == [{(2, 64), (2, WIDTH + 1)}, {(2, 32), (2, WIDTH + 1)}]
    assert "all-reduces: 1," in plan.explain()


def test_a_linear_op_runs_before_the_all_reduce():
    def forward(x, weight):
        return Negate()(ffn(ops.copy)(x, weight)) + ffn(ops.copy)(x, weight)

    assert "all-reduces: 1," in run_split(forward)[0].explain()


def gated(x, weight):
    return GroupGate()(ops.matmul(x, weight(96, WIDTH)), ops.matmul(x, weight(4, WIDTH)))


def test_a_group_stays_on_one_device():
    _, shapes = run_split(lambda x, weight: ops.matmul(gated(x, weight), weight(8, 96)), [1, 1])
    assert shapes == [{(2, 48)}, {(2, 48)}]


def test_an_operand_whose_shards_split_a_group_is_gathered():
    _, shapes = run_split(gated, [5, 1])
    assert shapes[0] == {(2, 96)}


def test_a_custom_matmul_takes_a_large_weight_in_pieces():
    class Native(Recording):
        def supports(self, step):
            super().supports(step)
            return Supported()

    graph = build(lambda x, weight: Linear()(x, weight(600, WIDTH)))
    with Native("reference+cramped") as device, Scheduler(device) as scheduler:
        assert [note.kind for note in scheduler.schedule(graph).notes] == ["split"]
        assert device.shapes == [(2, 512), (2, 88)]


@pytest.mark.parametrize(
    ("sharding", "message"),
    [
        (Sharding([1, 1], 1), "has 2 operands"),
        (Sharding([None], 1), "replicates every operand"),
        (Sharding([2], 1), "names axis 2"),
        (Sharding([1], -1), "names axis -1"),
        (Sharding([1], 0), r"128 slices.*axis 0 of f32\[2, 128\]"),
        (Sharding([ShardAxis(1, size=2)], 1), r"128 slices.*axis 1"),
    ],
)
def test_a_sharding_that_does_not_match_its_call_names_the_op(sharding, message):
    with pytest.raises(GraphError, match=rf"test\.square: .*{message}"):
        run_split(ffn(square(lambda axis: sharding)))
