import numpy as np
import pytest

from opdock import Graph, GraphError, InputError, Scheduler, State, ops
from opdock.dtypes import f16, f32, i32


def attend(g, cells=8, heads=4, **attrs):
    cache = g.tensor(State("cache", f16, (cells, 2, 8)))
    q, pages = g.input("q", f32, (1, heads, 8)), g.input("p", i32, (1, 2))
    attrs = {"page_size": 4, "scale": 1.0} | attrs
    return ops.attention(cache, cache, q, pages, g.input("s", i32, (1, 3)), **attrs)


def shifted_in_place(g, x):
    y = x + 1
    ops.unary("neg", y[:, :3], out=y[:, 1:])


def product_in_place(g, x):
    y = (x + 1)[:, :3]
    ops.matmul(y, x[:, :3], out=y)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, x: ops.matmul(x, x[:, :2]), "matmul: .*last axes"),
        (lambda g, x: ops.matmul(x, np.ones((3, 4))), "matmul: b must be a tensor"),
        (lambda g, x: ops.unary("cosh", x), "unary: kind must be one of"),
        (lambda g, x: ops.unary("neg", g.arange(3)), "unary: x must be f32"),
        (lambda g, x: x + x[:2], "binary: shapes .* do not broadcast"),
        (lambda g, x: x + g.arange(4), "binary: .* must be f32"),
        (lambda g, x: g.arange(4) * 0.5, "binary: .* must be an int"),
        (lambda g, x: g.arange(4) / 2, "binary: div takes f32"),
        (lambda g, x: x + Graph().input("y", f32, (4,)), "binary: .* another graph"),
        (lambda g, x: g.empty(f32, (4,)) + 1, "binary: .* before anything writes"),
        (lambda g, x: ops.copy(x, i32), "copy: there is no cast"),
        (lambda g, x: ops.copy(x + 1, out=x), "copy: .* read-only"),
        (lambda g, x: ops.copy(x, out=g.empty(f32, (4,)).broadcast_to(3, 4)), "copy: .* repeat"),
        (lambda g, x: ops.softmax(x, out=g.empty(f32, (4, 3))), "softmax: out must be"),
        (lambda g, x: ops.top_k(x, k=5), "top_k: k must be"),
        (lambda g, x: ops.rms_norm(x, eps=float("nan")), "rms_norm: eps must be"),
        (lambda g, x: ops.rope(x[:, None], x, x, pairs="halves"), "rope: angles"),
        (lambda g, x: ops.gather_rows([x[:1], x], g.arange(1)), "gather_rows: the segments"),
        (lambda g, x: ops.scatter_rows(x + 1, g.arange(2), x), "scatter_rows: rows"),
        (lambda g, x: attend(g, cells=6), "attention: .* whole pages"),
        (lambda g, x: attend(g, heads=3), "attention: .* multiple of their heads"),
        (lambda g, x: attend(g, softcap=-1), "attention: softcap"),
        (shifted_in_place, "unary: .* partly overlaps"),
        (product_in_place, "matmul: .* may not overlap"),
        (lambda g, x: g.input("x", f32, (1,)), "already has an input"),
        (lambda g, x: g.input("y", f32, (1,) * 5), "1 to 4 axes"),
        (lambda g, x: g.input("y", f32, (-1,)), "non-negative"),
        (lambda g, x: g.output("y", None), "expected a tensor"),
    ],
)
def test_a_malformed_call_fails_as_it_is_built(build, message):
    graph = Graph()
    with pytest.raises(GraphError, match=message):
        build(graph, graph.input("x", f32, (3, 4)))


@pytest.mark.parametrize(
    "inputs", [{}, {"n": [1], "m": [1]}, {"n": [1, 2]}, {"n": [0.5]}, {"n": [2**31]}, {"n": ["1"]}]
)
def test_a_run_refuses_inputs_that_do_not_fit(inputs):
    graph = Graph()
    graph.output("y", graph.input("n", i32, (1,)) + 1)
    with Scheduler("reference") as scheduler, pytest.raises(InputError, match="input"):
        scheduler.compile(graph).run(inputs)


def test_an_op_from_another_package_needs_a_dotted_name():
    with pytest.raises(GraphError, match="dotted name"):
        type("Mine", (ops.Op,), {"name": "softmax", "__module__": __name__})
