"""A tensor's operators mean what NumPy's do."""

import operator

import numpy as np
import pytest

from opdock import Graph, GraphError, Scheduler, State, Weight, dtypes, ops
from opdock.dtypes import f32, i32

RNG = np.random.default_rng(0)
BLOCKS = Weight.from_array("w", RNG.normal(size=(8, 64)), dtypes.q8_0)


def value(tensor):
    tensor.graph.output("y", tensor)
    with Scheduler("reference") as scheduler:
        return scheduler.compile(tensor.graph).run()["y"]


@pytest.mark.parametrize("left", [(3,), (1, 3), (4, 3), (2, 4, 3), (5, 1, 4, 3)])
@pytest.mark.parametrize("right", [(3,), (3, 1), (3, 6), (2, 3, 6), (1, 2, 3, 6)])
@pytest.mark.parametrize("types", [(f32, f32), (f32, dtypes.f16), (dtypes.f16, f32)], ids=str)
def test_matmul_is_numpys(left, right, types):
    graph, a, b = Graph(), RNG.integers(-9, 9, left), RNG.integers(-9, 9, right)
    got = value(graph.constant(a, types[0]) @ graph.constant(b, types[1]))
    np.testing.assert_array_equal(got, np.atleast_1d(a @ b).astype(np.float32), strict=True)


@pytest.mark.parametrize("dtype", [f32, dtypes.q8_0])
@pytest.mark.parametrize("product", [lambda x, w: x @ w.T, lambda x, w: x @ w.mT])
def test_a_transposed_weight_reaches_the_device_whole_and_packed(dtype, product, needs_cpu):
    weight, x = BLOCKS.astype(dtype), RNG.normal(size=(3, 64))
    results = []
    for function in product, ops.matmul:
        graph = Graph()
        graph.output("y", function(graph.constant(x), graph.tensor(weight)))
        with Scheduler("cpu") as scheduler:
            plan = scheduler.compile(graph)
            results.append(plan.run()["y"])
        (launch,) = plan.schedule._stages
        assert [call.node.inputs[1].storage.packing.name for call in launch.calls] == ["panels"]
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("shape", [(64,), (64, 3)])
def test_blocks_may_be_on_the_left(shape):
    graph, x = Graph(), RNG.normal(size=shape)
    expected = BLOCKS.dtype.decode(BLOCKS.read()) @ x
    got = value((graph.tensor(BLOCKS) @ graph.constant(x)).reshape(-1))
    np.testing.assert_allclose(got, expected.reshape(-1), atol=1e-5)


def test_transposes_are_numpys():
    x = RNG.integers(9, size=(2, 3, 4))
    np.testing.assert_array_equal(value(Graph().constant(x).T), x.T)
    np.testing.assert_array_equal(value(Graph().constant(x).mT), x.mT)


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
@pytest.mark.parametrize("dtype", [f32, i32])
def test_comparisons_give_each_elements_answer(name, dtype):
    compare = getattr(operator, name)
    a, b = np.array([[1], [2], [np.nan if dtype is f32 else 3]]), np.array([0, 2, 3])
    for function in compare, lambda a, b: compare(a, 2), lambda a, b: compare(np.int32(2), b):
        graph = Graph()
        got = value(function(graph.constant(a, dtype), graph.constant(b, dtype)))
        np.testing.assert_array_equal(got, function(a, b).astype(np.int32), strict=True)


@pytest.mark.parametrize("dtype", [f32, i32])
def test_minus_negates(dtype):
    assert value(-Graph().constant([-2, 3], dtype)).tolist() == [2, -3]


def test_tensors_and_nodes_are_told_apart_by_identity():
    graph = Graph()
    a, b = graph.constant([1.0]), graph.constant([1.0])
    assert {a: "a", b: "b"}[b] == "b"
    assert a not in (None, "a")
    assert not graph.nodes
    a + a, b + b
    assert graph.nodes.index(graph.nodes[1]) == 1
    assert len(graph.nodes) == 2


def blocks_state(x):
    return x.graph.tensor(State("cache", dtypes.q8_0, (32, 64)))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x, w: bool(x), "neither true nor false"),
        (lambda x, w: 0 < x < 1, "neither true nor false"),
        (lambda x, w: x == np.zeros(64), "must be a tensor, not ndarray"),
        (lambda x, w: np.zeros(64) != x, "must be a tensor, not ndarray"),
        (lambda x, w: x == [0] * 64, "must be a tensor, not list"),
        (lambda x, w: x == BLOCKS, "must be a tensor, not Weight"),
        (lambda x, w: x < None, "must be a tensor, not NoneType"),
        (lambda x, w: x @ 2, "each side of @ must be a tensor, not int"),
        (lambda x, w: np.ones((2, 3)) @ x, "each side of @ must be a tensor, not ndarray"),
        (lambda x, w: x @ w, r"f32\[3, 64\] @ q8_0\[8, 64\] has rows of 64 but columns of 8"),
        (lambda x, w: x[:, :8] @ w, "must sum along the blocks"),
        (lambda x, w: w.T @ x.T[:8], "must sum along the blocks"),
        (lambda x, w: w @ w.T, "needs f32 on one side"),
        (lambda x, w: x @ (x > 0).T, "needs f32 on one side"),
        (lambda x, w: ops.copy(w.T, f32), "only `@` can read"),
        (lambda x, w: ops.matmul(x[:, :8], w.T), "only `@` can read"),
        (
            lambda x, w: ops.scatter_rows(blocks_state(x).T, x.graph.arange(3), x[:, :32]),
            "only `@`",
        ),
        (lambda x, w: x[0].mT, "only one axis"),
    ],
)
def test_misuse_is_refused(misuse, message):
    graph = Graph()
    with pytest.raises(GraphError, match=message):
        misuse(graph.input("x", f32, (3, 64)), graph.tensor(BLOCKS))
