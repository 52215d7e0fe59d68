"""A row's result has the same bits whatever the batch, the layout and the number of threads."""

import numpy as np
import pytest

from opdock import Graph, Scheduler, State, Weight, dtypes, open_device, ops
from opdock.dtypes import f16, f32, i32

RNG = np.random.default_rng(0)


def run(function, x, threads, **state):
    graph = Graph()
    graph.output("y", function(graph.input("x", f32, x.shape)))
    with open_device("cpu", threads=threads) as device, Scheduler(device) as scheduler:
        for target, values in state.values():
            scheduler.write(target, values)
        return scheduler.compile(graph).run({"x": x})["y"]


def assert_invariant(function, x):
    whole = run(function, x, threads=3)
    for rows in slice(0, 1), slice(5, 7), slice(30, 37), slice(-1, None):
        np.testing.assert_array_equal(run(function, x[rows], threads=1), whole[rows])
    return whole


@pytest.mark.parametrize("name", ["f32", "f16", "bf16", "q8_0", "q4_0"])
def test_products(isa, name):
    weight = Weight.from_array("w", RNG.normal(size=(83, 2080)), dtypes.named(name))
    x = RNG.normal(size=(101, 2080))
    packed = assert_invariant(lambda x: ops.matmul(x, x.graph.tensor(weight)), x)
    unpacked = run(lambda x: ops.matmul(x, x.graph.tensor(weight)[3:]), x, threads=2)
    np.testing.assert_array_equal(unpacked, packed[:, 3:])


def test_products_that_share_their_activations_equal_those_that_do_not(isa):
    weights = [Weight.from_array("w", RNG.normal(size=(40, 64)), dtypes.q4_0) for _ in range(3)]

    def total(operand):
        def function(x):
            q, k, v = (ops.matmul(operand(x), x.graph.tensor(weight)) for weight in weights)
            return q * k + v

        return function

    x = RNG.normal(size=(40, 64))
    shared = assert_invariant(total(lambda x: x), x)
    np.testing.assert_array_equal(shared, run(total(ops.copy), x, threads=2))


@pytest.mark.parametrize(
    "function",
    [ops.softmax, lambda x: ops.rms_norm(x, eps=1e-5), lambda x: ops.glu("gelu", x, x)],
    ids=["softmax", "rms_norm", "glu"],
)
def test_rows(isa, function):
    assert_invariant(function, RNG.normal(size=(50, 1003)))


@pytest.mark.parametrize("window", [1000, 70])
def test_attention(isa, window):
    page_size, length = 32, 224
    q, k, v = (RNG.normal(size=(length, heads, 24)) for heads in (6, 2, 2))

    def attend(queries, pages, threads):
        cells = (np.array(pages)[:, None] * page_size + np.arange(page_size)).ravel()
        state = {
            name: (State(name, f16, k.shape), x[cells.argsort()])
            for name, x in {"k": k, "v": v}.items()
        }

        def function(x):
            graph, spans = x.graph, [(0, at + 1 - window, at + 1) for at in queries]
            tables = (graph.tensor(state[name][0]) for name in "kv")
            indices = graph.constant([pages], i32), graph.constant(spans, i32)
            return ops.attention(*tables, x, *indices, page_size=page_size, scale=0.3)

        return run(function, q[queries], threads, **state)

    whole = attend(list(range(length)), list(range(7)), threads=3)
    for queries in [0], [223], [100, 3, 101], list(range(60, 135)):
        np.testing.assert_array_equal(attend(queries, [3, 6, 0, 5, 1, 4, 2], 1), whole[queries])
