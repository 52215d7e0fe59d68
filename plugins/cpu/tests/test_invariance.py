"""A row's result has the same bits whatever the batch, the layout and the number of threads."""

from itertools import pairwise

import numpy as np
import pytest

from opdock import Graph, Scheduler, State, Weight, dtypes, open_device, ops
from opdock.dtypes import f32, i32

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
    for rows in slice(0, 1), slice(5, 7), slice(8, 11), slice(30, 41), slice(-1, None):
        np.testing.assert_array_equal(run(function, x[rows], threads=1), whole[rows])
    return whole


def test_matmuls(isa, weight_type, random_weight):
    k = 2048 + max(32, weight_type.block)
    weight, x = random_weight(weight_type, 83, k), RNG.normal(size=(101, k))
    packed = assert_invariant(lambda x: ops.matmul(x, x.graph.tensor(weight)), x)
    unpacked = run(lambda x: ops.matmul(x, x.graph.tensor(weight)[3:]), x, threads=2)
    np.testing.assert_array_equal(unpacked, packed[:, 3:])


def test_matmuls_that_share_their_activations_equal_those_that_do_not(isa):
    weights = [Weight.from_array("w", RNG.normal(size=(40, 64)), dtypes.q4_0) for _ in range(3)]

    def total(operand):
        def function(x):
            q, k, v = (ops.matmul(operand(x), x.graph.tensor(weight)) for weight in weights)
            return q * k + v

        return function

    x = RNG.normal(size=(40, 64))
    shared = assert_invariant(total(lambda x: x), x)
    np.testing.assert_array_equal(shared, run(total(ops.copy), x, threads=2))


def test_an_expert_gives_the_bits_of_a_plain_matmul(isa, weight_type, random_weight):
    """Expert 0 has more rows than a band, expert 3 has none, and some ids are out of range."""
    whole, x = random_weight(weight_type, 5, 19, 1280), RNG.normal(size=(150, 1280))
    ids = RNG.choice([0, 1, 2, 4, 5, -1], (150, 3), p=[0.7, 0.2, 0.005, 0.055, 0.02, 0.02])
    parts = [
        Weight.from_bytes("w", weight_type, (stop - start, 19, 1280), whole.read(start, stop))
        for start, stop in [(0, 2), (2, 4), (4, 5)]
    ]
    plain = run(lambda x: ops.matmul(x, x.graph.tensor(whole).reshape(-1, 1280)), x, threads=1)
    plain = np.pad(plain.reshape(150, 5, 19), [(0, 0), (0, 1), (0, 0)])
    expected = plain[np.arange(150)[:, None], ids]

    def experts(weights, rows, threads, first=0):
        def function(x):
            table = [x.graph.tensor(weight)[:, first:] for weight in weights]
            return ops.matmul_experts(table, x[:, None], x.graph.constant(ids[rows], i32))

        np.testing.assert_array_equal(run(function, x[rows], threads), expected[rows, :, first:])

    experts([whole], slice(None), threads=3)
    experts(parts, slice(7, 8), threads=1)
    experts(parts, slice(20, 60), threads=2, first=2)


@pytest.mark.parametrize("counts", [(4, 4), (4, 2)], ids=["alike", "unlike"])
def test_experts_that_share_their_routes_equal_those_that_do_not(isa, counts, random_weight):
    gate = random_weight(dtypes.named("q4_k"), counts[0], 24, 256)
    up = random_weight(dtypes.q8_0, counts[1], 24, 256)

    def gated(operand):
        def function(x):
            a, ids = x[:, None], ops.top_k(x[:, :4], k=2)[1]
            both = (ops.matmul_experts(x.graph.tensor(w), operand(a), ids) for w in (gate, up))
            return ops.glu("silu", *both)

        return function

    x = RNG.normal(size=(40, 256))
    shared = assert_invariant(gated(lambda a: a), x)
    np.testing.assert_array_equal(shared, run(gated(ops.copy), x, threads=2))


@pytest.mark.parametrize(
    "function",
    [
        ops.softmax,
        lambda x: ops.rms_norm(x, eps=1e-5),
        lambda x: ops.layer_norm(x, eps=1e-5),
        lambda x: ops.glu("gelu", x, x),
        lambda x: ops.unary("erf", x),
    ],
    ids=["softmax", "rms_norm", "layer_norm", "glu", "erf"],
)
def test_rows(isa, function):
    assert_invariant(function, RNG.normal(size=(50, 1003)))


def convolve(states, x, slots):
    weight = x.graph.constant(np.sin(np.arange(x.shape[1] * 4)).reshape(-1, 4))
    return ops.causal_conv1d(states, x, weight, slots)


def delta(states, x, slots):
    heads = x.reshape(x.shape[0], 6, 100)
    q, k, v = heads[:, :2, :20], heads[:, 2:4, :20], heads[:, :, 20:90]
    return ops.gated_delta(states, q, k, v, heads[:, :, 90] - 0.2, heads[:, :, 91] + 0.5, slots)


@pytest.mark.parametrize(("op", "slot"), [(convolve, (3, 600)), (delta, (120, 70))])
def test_a_recurrence_in_chunks_equals_the_whole(isa, op, slot):
    x = RNG.normal(size=(30, 600)) / 10

    def scan(stops, threads):
        """Each chunk leaves its state in the next slot, and each slot is a segment."""
        table = [State(f"slot {at}", f32, (1, *slot)) for at in range(len(stops))]

        def function(x):
            graph, out = x.graph, None
            for at, (start, stop) in enumerate(pairwise([0, *stops])):
                slots = np.full((stop - start, 2), -1)
                slots[0, 0], slots[-1, 1] = at - 1, at
                y = op([*map(graph.tensor, table)], x[start:stop], graph.constant(slots, i32))
                if out is None:
                    out = graph.empty(f32, (x.shape[0], *y.shape[1:]))
                ops.copy(y, out=out[start:stop])
            return out

        return run(function, x, threads)

    np.testing.assert_array_equal(scan([1, 2, 13, 30], threads=1), scan([30], threads=3))


@pytest.mark.parametrize(("name", "width"), [("f16", 24), ("q8_0", 64), ("q4_0", 64)])
@pytest.mark.parametrize(("page_size", "window"), [(32, 1000), (32, 70), (20, 50), (100, 170)])
def test_attention(isa, name, width, page_size, window):
    dtype, length = dtypes.named(name), 7 * page_size
    q, k, v = (RNG.normal(size=(length, heads, width)) for heads in (6, 2, 2))
    sinks = RNG.normal(2, size=6) if window < page_size * 3 else None

    def attend(queries, pages, threads, dropped=0):
        """The page table starts `dropped` pages in, as a sliding layer's does."""
        cells = (np.array(pages[:7])[:, None] * page_size + np.arange(page_size)).ravel()
        state = {
            name: (State(name, dtype, k.shape), x[cells.argsort()])
            for name, x in {"k": k, "v": v}.items()
        }

        def function(x):
            stops = [at + 1 - dropped * page_size for at in queries]
            graph, spans = x.graph, [(0, stop - window, stop) for stop in stops]
            tables = (graph.tensor(state[name][0]) for name in "kv")
            indices = graph.constant([pages[dropped:]], i32), graph.constant(spans, i32)
            own = None if sinks is None else graph.constant(sinks)
            return ops.attention(*tables, x, *indices, sinks=own, page_size=page_size, scale=0.3)

        return run(function, q[queries], threads, **state)

    whole = attend(list(range(length)), list(range(7)), threads=3)
    for queries in [0], [length - 1], [100, 3, 101], list(range(length - 75, length)):
        dropped = max(0, min(queries) + 1 - window) // page_size
        for threads in 1, 3:  # Several threads share out the tiles of a few queries.
            pages = [3, 6, 0, 5, 1, 4, 2, *[-1] * 8]
            np.testing.assert_array_equal(attend(queries, pages, threads, dropped), whole[queries])


@pytest.mark.parametrize(("page_size", "softcap"), [(3, 0), (64, 5), (130, 0)])
def test_attention_whose_tiles_are_shared_out_in_rounds(isa, page_size, softcap):
    """The tokens are of several sequences, and some pages are out of range."""
    columns, group, width = 70, 8, 64
    k, v = RNG.normal(size=(2, 12 * page_size, 2, width))
    state = {name: (State(name, dtypes.f16, k.shape), x) for name, x in {"k": k, "v": v}.items()}
    pages, end = RNG.integers(-1, 13, (3, columns)), columns * page_size
    spans = [(0, 0, end), (0, end // 3, end - 1), (2, end - 9, end + 9), (1, 5, 7), (3, 0, end)]

    def function(x):
        graph = x.graph
        tables = (graph.tensor(state[name][0]) for name in "kv")
        indices = graph.constant(pages, i32), graph.constant(spans, i32)
        return ops.attention(*tables, x, *indices, page_size=page_size, scale=0.3, softcap=softcap)

    q = RNG.normal(size=(len(spans), 2 * group, width))
    alone = run(function, q, threads=1, **state)
    np.testing.assert_array_equal(run(function, q, threads=3, **state), alone)
    operands = k.astype(np.float16), v.astype(np.float16), q, pages, np.array(spans)
    exact = ops.attention.reference(*operands, page_size=page_size, scale=0.3, softcap=softcap)
    np.testing.assert_allclose(alone, exact, atol=1e-4)


def test_keys_of_no_width_give_the_mean_of_the_values(isa):
    values = RNG.normal(size=(64, 1, 16)).astype(np.float32)
    graph = Graph()
    keys = graph.tensor(State("k", dtypes.f32, (64, 1, 0)))
    state = State("v", dtypes.f32, values.shape)
    indices = graph.constant([[0]], i32), graph.constant([(0, 0, 64)], i32)
    q = graph.input("q", dtypes.f32, (1, 1, 0))
    graph.output("y", ops.attention(keys, graph.tensor(state), q, *indices, page_size=64, scale=1))
    with Scheduler("cpu") as scheduler:
        scheduler.write(state, values)
        y = scheduler.compile(graph).run({"q": np.zeros((1, 1, 0))})["y"]
    np.testing.assert_allclose(y[0], values.mean(axis=0), atol=1e-5)
