"""Each fusion takes the dispatches that it should, and gives what the reference does."""

import numpy as np
import pytest

from opdock import Graph, Profile, Scheduler, State, Weight, dtypes, ops
from opdock.dtypes import f16, f32, i32, q4_0, q8_0
from opdock_testing.weight_types import moderate_blocks
from opdock_vulkan import planning

Q4_K, Q6_K = dtypes.named("q4_k"), dtypes.named("q6_k")
slow = pytest.mark.slow


class Builder:
    """Makes a graph's operands. With `odd`, each has gaps between its elements and its rows."""

    def __init__(self, odd):
        self.graph, self.states = Graph(), []
        self.rng, self._odd = np.random.default_rng(0), odd

    def normal(self, *shape):
        if not self._odd:
            return self.graph.constant(self.rng.normal(size=shape))
        return self.graph.constant(self.rng.normal(size=(*shape[:-1], 3 * shape[-1] + 1)))[
            ..., 1::3
        ]

    def ids(self, ids):
        return self.graph.constant(np.stack([ids, ids], -1), i32)[..., 1]

    def weight(self, dtype, *shape):
        if dtype.block == 1:
            data = dtype.encode(self.rng.normal(size=shape))
        else:
            data = moderate_blocks(self.rng, dtype, np.prod(shape) // dtype.block)
        return self.graph.tensor(Weight.from_bytes("weight", dtype, shape, data.reshape(-1)))

    def table(self, dtype, *shape):
        """In two segments."""
        self.states += [State(f"cache {len(self.states) + at}", dtype, shape) for at in range(2)]
        return [self.graph.tensor(state) for state in self.states[-2:]]

    def keep(self, *tensors):
        for tensor in tensors:
            self.graph.output(str(len(self.graph.outputs)), tensor)


@pytest.fixture
def dispatched(open_vulkan, monkeypatch):
    """Compares the outputs and the state with the reference's, and names the shaders that ran."""
    names, plan_units = [], planning.units

    def units(*arguments):
        for unit in plan_units(*arguments):
            names.extend(dispatch.kernel.name for dispatch in unit.dispatches)
            yield unit

    def results(device, build, odd):
        build(b := Builder(odd))
        with Scheduler(device) as scheduler:
            for state in b.states:
                scheduler.write(state, np.ones(state.shape))
            return [*scheduler.compile(b.graph).run().values(), *map(scheduler.read, b.states)]

    def compare(build, *, odd=False, error=0.02, **device):
        """Rounding to int8 moves a result by under 1% of its length."""
        got, expected = (results(x, build, odd) for x in (open_vulkan(**device), "reference"))
        for x, y in zip(got, expected, strict=True):
            assert np.linalg.norm(x.astype(float) - y) <= error * np.linalg.norm(y.astype(float))
        return names

    monkeypatch.setattr(planning, "units", units)
    return compare


def projections(tokens, width, types):
    def build(b):
        total = b.normal(tokens, width) + b.normal(tokens, width)
        x = ops.rms_norm(total, b.normal(width), eps=0.5)
        b.keep(total, x)
        for at, (dtype, columns) in enumerate(zip(types, [37, 8, 21, 3], strict=False)):
            b.keep(y := ops.matmul(x, b.weight(dtype, columns, width)))
            if at != 1:
                b.keep(y + b.normal(columns))

    return build


@pytest.mark.parametrize(
    ("tokens", "width", "types", "odd"),
    [
        (1, 4352, [Q4_K, Q4_K, Q6_K], False),
        (7, 96, [q8_0, q4_0, q8_0, q4_0], True),
        pytest.param(2, 768, [Q6_K, Q4_K], True, marks=slow),
        pytest.param(1, 32800, [q4_0, q4_0], False, marks=slow),
    ],
)
def test_a_residual_a_norm_and_their_projections(dispatched, tokens, width, types, odd):
    names = dispatched(projections(tokens, width, types), odd=odd)
    assert names == ["norm", *["matvec_int8"] * (1 + width // 2**15)]


@slow
@pytest.mark.parametrize(
    ("types", "without", "names"),
    [
        ([f16, dtypes.bf16, f16], "", ["matvec_f32"]),
        ([Q4_K, Q6_K, f16], "integer-dot", ["matvec_f32"] * 2),
        ([f32, Q4_K, q8_0, Q6_K], "", ["matvec_f32", "matvec_int8", "matvec_int8"]),
        ([q8_0, *map(dtypes.named, ["tq2_0", "iq3_s"])], "subgroups", ["matvec_int8"] * 2),
    ],
)
def test_siblings_that_differ_too_much_take_a_dispatch_each(dispatched, types, without, names):
    assert dispatched(projections(3, 512, types), without=without) == ["norm", *names]


@slow
def test_prefill_has_a_dispatch_for_each_matmul_and_rounds_their_operand_once(dispatched):
    assert dispatched(projections(70, 256, [Q4_K, q8_0])) in (
        ["norm", "matmul_int8", "binary", "matmul_int8"],
        ["norm", "to_f16", "matmul_f16", "binary", "matmul_f16"],
    )


def test_a_norm_of_rows_that_are_not_whole_blocks_leaves_quantizing_to_the_matmul(dispatched):
    def build(b):
        x = ops.rms_norm(b.normal(2, 4, 24), eps=1e-5).reshape(2, 96)
        b.keep(ops.matmul(x, b.weight(q8_0, 9, 96)))

    assert dispatched(build) == ["norm", "quantize", "matvec_int8"]


@pytest.mark.parametrize("work", [10**9, pytest.param(1, marks=slow)])
def test_experts(dispatched, work):
    def build(b):
        ids = b.ids([[0, 2], [-1, 1], [3, 1]])
        x = ops.rms_norm(b.normal(3, 64), eps=1e-5)[:, None]
        gate, up = (ops.matmul_experts(b.weight(q8_0, 3, 96, 64), x, ids) for _ in range(2))
        hidden = ops.glu("relu", gate, up)
        b.keep(gate, up, ops.matmul_experts(b.weight(q8_0, 3, 10, 96), hidden, ids))

    names = dispatched(build, odd=True, error=0.04, submission_work=work)
    assert names == ["norm", "matvec_int8", "glu", "matvec_int8"]


@slow
@pytest.mark.parametrize("passes", [1, 3])
def test_the_merge_of_attention_quantizes(dispatched, monkeypatch, passes):
    def build(b):
        keys, values, q = b.normal(320, 1, 48), b.normal(320, 1, 48), b.normal(3, 2, 48)
        pages = b.graph.constant([[4, 0, 1, 3, 2]] * 3, i32)
        spans = b.graph.constant([(0, 0, 300), (-1, 0, 0), (2, 10, 70)], i32)
        mixed = ops.attention(keys, values, q, pages, spans, page_size=64, scale=0.3)
        b.keep(mixed, ops.matmul(mixed.reshape(3, 96), b.weight(q8_0, 9, 96)))

    if passes > 1:
        monkeypatch.setattr("opdock_vulkan.planning.attention._PARTIALS_BYTES", 1)
    assert dispatched(build) == [*["attention", "attention_merge"] * passes, "matvec_int8"]


@pytest.mark.parametrize(
    ("dtype", "size", "pairs", "odd"),
    [
        (f16, 80, "halves", False),
        (q8_0, 128, "adjacent", True),
        (q4_0, 1024, "halves", True),
        (dtypes.bf16, 7, "adjacent", False),
        (f32, 64, "halves", True),
    ],
)
def test_heads(dispatched, dtype, size, pairs, odd):
    def build(b):
        q, k, v = (b.normal(5, heads, size) for heads in (4, 2, 2))
        cos, sin, ids = b.normal(5, size // 3), b.normal(5, size // 3), b.ids([4, -1, 0, 6, 3])
        for x in q, k:
            b.keep(normed := ops.rms_norm(x, b.normal(size), eps=0.5))
            b.keep(turned := ops.rope(normed, cos, sin, pairs=pairs))
        for rows in turned, v:
            ops.scatter_rows(b.table(dtype, 3, 2, size), ids, rows)

    # A few values may round the other way as they are stored.
    assert dispatched(build, odd=odd, error=1e-3) == ["heads"]


@slow
def test_heads_too_wide_for_shared_memory_run_unfused(dispatched):
    def build(b):
        x = ops.rope(b.normal(2, 1, 1026), b.normal(2, 4), b.normal(2, 4), pairs="halves")
        ops.scatter_rows(b.table(f32, 3, 1, 1026), b.ids([5, 1]), x)

    assert dispatched(build, error=1e-5) == ["rope", "scatter_rows"]


def test_a_profile_times_a_producer_apart_from_its_matmuls(open_vulkan):
    projections(7, 96, [q8_0, q4_0])(b := Builder(odd=True))
    with Scheduler(open_vulkan()) as scheduler, Profile(scheduler) as profile:
        scheduler.compile(b.graph).run()
    assert [len(span.calls) for span in profile.spans if span.calls] == [2, 3]
