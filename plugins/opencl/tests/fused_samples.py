"""Small graphs for each fusion, with the launches that each should take."""

from collections import Counter
from functools import partial
from unittest import mock

import numpy as np

from opdock import Graph, Scheduler, State, Weight, dtypes, ops
from opdock.dtypes import f32, i32

_INT8_ERROR, _ROUNDING = 2e-2, 1e-5
_CACHE_ROUNDING = 2e-3
"""A few values may lie so near the middle of two that a cache can hold that they go either way."""


class Sample:
    """A graph with the values of its inputs and its state."""

    def __init__(self):
        self.graph, self.inputs, self.states = Graph(), {}, {}
        self.rng = np.random.default_rng(0)

    def given(self, values, dtype=f32):
        name = f"input{len(self.inputs)}"
        self.inputs[name] = np.asarray(values, dtype.numpy)
        return self.graph.input(name, dtype, self.inputs[name].shape)

    def floats(self, *shape, odd=False):
        """If `odd`, its rows start at odd places and have gaps."""
        if odd:
            return self.floats(*shape[:-1], 2 * shape[-1] + 1)[..., 1::2]
        return self.given(self.rng.standard_normal(shape))

    def weight(self, name, *shape):
        dtype = dtypes.named(name)
        if dtype.block == 1:
            return self.graph.tensor(Weight.from_array(name, self.rng.normal(size=shape), dtype))
        # With these bits set and clear, a block's scales are small and finite.
        size = dtype.nbytes(int(np.prod(shape)))
        data = self.rng.integers(256, size=size, dtype=np.uint8) & 0b10111101 | 0b00100000
        return self.graph.tensor(Weight.from_bytes(name, dtype, shape, data))

    def cache(self, name, *shape):
        state = State(f"cache{len(self.states)}", dtypes.named(name), shape)
        self.states[state] = self.rng.standard_normal(shape)
        return self.graph.tensor(state)

    def output(self, *tensors):
        for at, tensor in enumerate(tensors):
            self.graph.output(f"output{at}", tensor)

    def run(self, device):
        with Scheduler(device) as scheduler:
            plan = scheduler.compile(self.graph)
            for state, values in self.states.items():
                scheduler.write(state, values)
            return plan.run(self.inputs) | {x.name: scheduler.read(x) for x in self.states}


def projections(s, types, launches, rows=1, depth=1056, odd=False, keep=False):
    """A residual, its norm and matmuls, of which all but the second have biases."""
    total = s.floats(rows, depth, odd=odd) + s.floats(rows, depth)
    normed, results = ops.rms_norm(total, s.floats(depth, odd=odd), eps=1e-5), []
    for at, name in enumerate(types):
        features = 21 - 5 * at
        product = ops.matmul(normed, s.weight(name, features, depth))
        results.append(product if at == 1 else product + s.floats(features, odd=odd))
    s.output(total, *results, *([normed, product] if keep else []))
    return {"normalize_rows": 1, **launches}


def norms_of_heads(s, width):
    """The matmul's rows are several of the norm's."""
    normed = ops.rms_norm(s.floats(3, 4, width), eps=1e-5).reshape(3, 4 * width)
    s.output(ops.matmul(normed, s.weight("q8_0", 5, 4 * width)))
    return {"normalize_rows": 1, "matvec": 1} | ({"quantize": 1} if width % 32 else {})


def gate(s, odd=False, keep=False):
    gated = ops.glu("silu", s.floats(3, 224, odd=odd), s.floats(3, 224))
    s.output(ops.matmul(gated, s.weight("q8_0", 7, 224)), *([gated] if keep else []))
    return {"quantize": 1, "matvec": 1}


def experts(s):
    ids, x = s.given([[2, -1], [3, 0], [2, 2]], i32), s.floats(3, 64)
    x = ops.rms_norm(x, eps=1e-5).reshape(3, 1, 64)
    gate, up = (ops.matmul_experts(s.weight("q8_0", 3, 32, 64), x, ids) for _ in range(2))
    s.output(ops.matmul_experts(s.weight("q8_0", 3, 5, 32), ops.glu("gelu", gate, up), ids))
    return {"normalize_rows": 1, "quantize": 1, "matvec": 2}


def attention(s, width):
    """Its result ends partway through a block of threads."""
    keys, values = (s.cache("f16", 16, 1, width) for _ in range(2))
    pages, spans = s.given([[3, 0], [1, -1], [2, 1]], i32), [[0, 0, 7], [1, 0, 2], [2, 1, 8]]
    q, spans = s.floats(3, 2, width), s.given(spans, i32)
    mixed = ops.attention(keys, values, q, pages, spans, page_size=4, scale=0.2)
    s.output(ops.matmul(mixed.reshape(3, 2 * width), s.weight("q8_0", 5, 2 * width)))
    return {"attention_decode": 1, "join_splits": 1, "matvec": 1}


def heads(s, cache, width, turned, pairs, norms=False, odd=False, keep=False, segments=1):
    ids, angles = s.given([5, -1, 0, 6], i32), s.floats(4, 2, turned, odd=odd)

    def positioned(x):
        x = ops.rms_norm(x, s.floats(width, odd=odd), eps=1e-5) if norms else x
        return ops.rope(x, angles[:, 0], angles[:, 1], pairs=pairs)

    q, k, v = (s.floats(4, count, width, odd=odd) for count in (5, 2, 2))
    q, k = positioned(q), positioned(k)
    for rows in k, v:
        table = [s.cache(cache, 6 // segments, 2, width) for _ in range(segments)]
        ops.scatter_rows(table, ids, rows)
    s.output(q, *([k] if keep else []))
    return {"heads": 1} | ({"scatter_rows": 2} if segments > 1 else {})


_THREE = ["q8_0"] * 3
QUICK = {
    "projections": partial(projections, types=_THREE, launches={"matvec": 1}),
    "projections, strided": partial(
        projections, types=_THREE, launches={"matvec": 1}, rows=11, odd=True
    ),
    "projections, all kept": partial(
        projections, types=_THREE, launches={"matvec": 1, "elementwise": 1}, keep=True
    ),
    "four projections": partial(projections, types=["q8_0"] * 4, launches={"matvec": 2}),
    "norms of heads": partial(norms_of_heads, width=64),
    "norms of narrow heads": partial(norms_of_heads, width=24),
    "gate": gate,
    "gate, strided and kept": partial(gate, odd=True, keep=True),
    "experts": experts,
    **{
        f"heads, {name}": partial(heads, cache=name, width=160, turned=80, pairs="halves")
        for name in ("f32", "f16", "bf16", "q8_0", "q4_0")
    },
    "heads, normed": partial(
        heads, cache="f16", width=37, turned=9, pairs="adjacent", norms=True, odd=True, keep=True
    ),
    "heads, in segments": partial(
        heads, cache="f16", width=32, turned=16, pairs="halves", segments=2
    ),
}
SLOW = {
    **{
        f"{first} with {last}": partial(
            projections, types=[first, first, last], launches={"matvec": 1}, depth=512
        )
        for first, last in (
            ("q4_k", "q6_k"),
            ("q5_k", "q6_k"),
            ("q3_k", "q4_k"),
            ("iq4_xs", "q5_k"),
        )
    },
    "attention": partial(attention, width=80),
    "floats among blocks": partial(
        projections, types=["q8_0", "f16", "q4_0"], launches={"matvec": 3}, rows=2
    ),
    "tiles": partial(
        projections, types=_THREE, launches={"matmul": 3, "elementwise": 2}, rows=64, depth=96
    ),
}
"""These compile kernels of their own."""


def check(device, build):
    """Holds a sample to `reference`, and closely to its unfused steps. Gives its kernels."""
    sample = Sample()
    launches = build(sample)
    with mock.patch.object(device.runtime, "bind", wraps=device.runtime.bind) as bind:
        fused = sample.run(device)
    with mock.patch.object(device, "fuse", return_value=()):
        unfused = sample.run(device)
    # A long grid is several launches, of which only the first starts at block 0.
    kernels = [x.kernel for x in bind.call_args.args[0] if not any(x.arguments[0])]
    assert Counter(kernel.name for kernel in kernels) == launches

    exact, rounded = sample.run("reference"), "matvec" in launches or "matmul" in launches
    for name, got in fused.items():
        got, size = got.astype(float), np.linalg.norm(exact[name].astype(float))
        close = _CACHE_ROUNDING if name.startswith("cache") else _ROUNDING
        assert np.linalg.norm(got - unfused[name]) <= close * size, name
        assert np.linalg.norm(got - exact[name]) <= (_INT8_ERROR if rounded else close) * size, name
    return set(kernels)
