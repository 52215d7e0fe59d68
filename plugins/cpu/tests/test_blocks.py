"""Block types against their definition, the gguf package, on bytes that the suite does not draw."""

import numpy as np
import pytest

from opdock import Graph, Scheduler, State, Weight, dtypes, open_device, ops
from opdock.backend import Step, View
from opdock.dtypes import f32

RNG = np.random.default_rng(0)


def run(graph, **inputs):
    with Scheduler("cpu") as scheduler:
        return scheduler.compile(graph).run(inputs)


def test_any_bytes_decode_as_gguf_has_them(isa, block_type):
    """Subnormal, infinite and NaN scales too, from a plain view and from panels."""
    data = RNG.integers(256, size=(37, block_type.nbytes(2048)), dtype=np.uint8)
    graph = Graph()
    weight = graph.tensor(Weight.from_bytes("w", block_type, (37, 2048), data))
    graph.output("plain", ops.copy(weight, f32))
    graph.output("packed", ops.gather_rows(weight, graph.arange(37)))
    with np.errstate(all="ignore"):
        expected = block_type.decode(data)
    for values in run(graph).values():
        np.testing.assert_array_equal(values, expected)


@pytest.mark.parametrize("tokens", [2, 16])
def test_the_largest_codes_by_the_largest_activations_do_not_overflow(
    isa, block_type, tokens, random_weight
):
    """A row has one byte throughout, but for its first or last few, where the f16 fields are."""
    size = block_type.block_bytes
    edges = [(count, size) for count in (1, 2, 4)] + [(0, size - count) for count in (2, 4)]
    blocks = random_weight(block_type, 256 * len(edges), block_type.block).read().copy()
    for rows, (start, stop) in zip(blocks.reshape(len(edges), 256, size), edges, strict=True):
        rows[:, start:stop] = np.arange(256)[:, None]
    with np.errstate(all="ignore"):
        blocks = blocks[abs(block_type.decode(blocks)).max(axis=1) < 1e6]
    values = block_type.decode(blocks).astype(np.float64)
    x = np.resize([127.0, -127.0], tokens)[:, None].repeat(block_type.block, axis=1)
    graph = Graph()
    weight = graph.tensor(Weight.from_bytes("w", block_type, values.shape, blocks))
    graph.output("y", ops.matmul(graph.input("x", f32, x.shape), weight))
    error = abs(run(graph, x=x)["y"] - x @ values.T)
    assert (error <= 1e-4 * (abs(x) @ abs(values.T))).all()


def test_every_exponent_scales_a_matmul(isa):
    mxfp4, blocks = dtypes.named("mxfp4"), np.full((240, 17), 0x11, np.uint8)
    blocks[:, 0] = np.arange(240)
    graph, x = Graph(), np.full((1, 32), 127.0)
    weight = graph.tensor(Weight.from_bytes("w", mxfp4, (240, 32), blocks))
    graph.output("y", ops.matmul(graph.input("x", f32, x.shape), weight))
    np.testing.assert_array_equal(run(graph, x=x)["y"], x @ mxfp4.decode(blocks).T)


def test_panels_take_about_the_bytes_of_the_file(needs_cpu, weight_type):
    with open_device("cpu") as device:
        buffer = device.allocate(64, "state")
        experts = View(buffer, 0, weight_type, (3, 32, 512), (32 * 512, 512, 1))
        packing = device.packing(Step(ops.matmul_experts, ((experts,),), (), (), {}), experts)
    most = {"tq1_0": 1.23, "nvfp4": 1.06, "iq1_s": 1.08, "iq1_m": 1.04, "iq2_xxs": 1.07}
    most |= {"iq2_xs": 1.06, "iq3_xxs": 1.05}
    assert 1 <= packing.size / weight_type.nbytes(3 * 32 * 512) <= most.get(weight_type.name, 1)


def scattered(dtype, rows):
    """`rows` after a trip through a cache."""
    graph = Graph()
    cache, ids = graph.tensor(State("cache", dtype, rows.shape)), graph.arange(len(rows))
    ops.scatter_rows(cache, ids, graph.input("x", f32, rows.shape))
    graph.output("y", ops.gather_rows(cache, ids))
    return run(graph, x=rows)["y"]


@pytest.mark.parametrize("dtype", [dtypes.q8_0, dtypes.q4_0], ids=str)
class TestCache:
    def test_it_quantizes_as_gguf_does_and_only_once(self, isa, dtype):
        any_size = RNG.normal(size=(300, 64)) * 10 ** RNG.uniform(-3, 4, (300, 1))
        ties = RNG.integers(-254, 255, (100, 64)) / 2
        ties[:, ::32] = 127
        opposites = RNG.integers(-16, 17, (100, 64)) / 2
        rows = np.concatenate([any_size, ties, opposites, np.zeros((1, 64))]).astype(np.float32)
        once = scattered(dtype, rows)
        np.testing.assert_array_equal(once, dtype.decode(dtype.encode(rows)))
        np.testing.assert_array_equal(scattered(dtype, once), once)

    def test_a_value_that_is_not_finite_spoils_only_its_own_block(self, isa, dtype):
        rows = np.ones((3, 64))
        rows[:, 9] = np.nan, np.inf, -np.inf
        spoilt, rest = np.split(scattered(dtype, rows), 2, axis=1)
        assert not np.isfinite(spoilt).any()
        np.testing.assert_allclose(rest, 1, rtol=1e-3)

    def test_values_too_small_for_a_scale_become_zeros(self, isa, dtype):
        rows = np.outer(10.0 ** np.arange(-45, -30), np.arange(32) % 3 - 1)
        assert not scattered(dtype, rows).any()
