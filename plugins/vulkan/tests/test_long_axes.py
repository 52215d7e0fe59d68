"""Axes that planning cuts into passes. They are longer than any that the suite draws."""

import numpy as np
import pytest

from opdock import Graph, Scheduler, State, ops
from opdock.dtypes import f16, f32, i32, q8_0

pytestmark = pytest.mark.usefixtures("needs_vulkan")

RNG = np.random.default_rng(0)


def integers(*shape):
    return RNG.integers(-3, 4, shape).astype(np.float32)


def agree(build, states=(), tolerance=0.0):
    """`build(graph, *states)` runs as it stands, and gives what the reference does."""
    results = []
    for device in "vulkan", "reference":
        graph, held = Graph(), [State("state", dtype, x.shape) for dtype, x in states]
        graph.output("y", build(graph, *map(graph.tensor, held)))
        with Scheduler(device) as scheduler:
            for state, (_, values) in zip(held, states, strict=True):
                scheduler.write(state, values)
            plan = scheduler.compile(graph)
            assert not plan.schedule.notes
            results.append([plan.run()["y"], *map(scheduler.read, held)])
    for got, expected in zip(*results, strict=True):
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sum", "max"])
def test_reduce(kind):
    x = integers(20_000_001)
    x[5] = 9
    agree(lambda graph: ops.reduce(kind, graph.constant(x)))


def test_the_longest_row_of_a_norm():
    x = integers(1 << 22) + 2
    agree(lambda graph: ops.layer_norm(graph.constant(x), eps=1e-5), tolerance=1e-2)


@pytest.mark.parametrize("rows", [1, 33])
def test_matmul(rows):
    a, b = integers(rows, 150_001), integers(3, 150_001)
    agree(lambda graph: ops.matmul(graph.constant(a), graph.constant(b)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [f16, q8_0])
def test_matmul_on_the_largest_tile(dtype):
    a, b = 127 * np.sign(integers(100, 1 << 16)), 127 * np.sign(integers(3, 1 << 16))
    agree(lambda graph, w: ops.matmul(graph.constant(a), w), [(dtype, b)])


def test_experts():
    experts, a, ids = integers(3, 2, 16), integers(9000, 1, 16), RNG.integers(-1, 4, (9000, 8))
    agree(lambda g: ops.matmul_experts(g.constant(experts), g.constant(a), g.constant(ids, i32)))


@pytest.mark.parametrize(("width", "k"), [(30_000, 700), (530_000, 128)])
def test_top_k(width, k):
    """In the second row's first span, the best elements all fall to `k` threads."""
    x = RNG.integers(5000, size=(2, width)).astype(np.float32)
    x[1, :4096] += 5000 * (np.arange(4096) % 256 < k)
    agree(lambda graph: ops.top_k(graph.constant(x), k=k)[1])


@pytest.mark.slow
def test_attention_over_many_sequences_with_heads_that_load_slowly(monkeypatch):
    """The tile of queries has eight sequences, which all repeat one page."""
    monkeypatch.setattr("opdock_vulkan.planning.attention._BUSY_GROUPS", 1)
    cache, q = [(f16, integers(64, 1, 24))] * 2, integers(16, 1, 24) / 8
    spans = [(at % 8, at, 4000 - at) for at in range(16)]

    def build(graph, keys, values):
        pages, seen = graph.constant(np.zeros((8, 64), int), i32), graph.constant(spans, i32)
        return ops.attention(keys, values, graph.constant(q), pages, seen, page_size=64, scale=1)

    agree(build, cache, tolerance=1e-4)


def test_gated_delta():
    """Runs end before, at and after the cuts, and one crosses two of them."""
    tokens, slots = 4200, np.full((4200, 2), -1)
    for slot, (start, stop) in enumerate([(0, 1024), (1024, 1030), (1030, 3500), (3500, 4200)]):
        slots[start, 0] = slots[stop - 1, 1] = slot
    q, k, v = (RNG.normal(0, 0.3, (tokens, 2, 8)) for _ in "qkv")
    decay, beta = -RNG.random((tokens, 2)) / 50, RNG.random((tokens, 2)) / 2

    def build(graph, states):
        inputs = map(graph.constant, (q, k, v, decay, beta))
        return ops.gated_delta(states, *inputs, graph.constant(slots, i32))

    agree(build, [(f32, integers(4, 16, 8))], tolerance=1e-4)
