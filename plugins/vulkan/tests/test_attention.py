"""What the suite's cases of attention are too small or too tame to reach."""

import numpy as np
import pytest

from opdock import Graph, Scheduler, State, dtypes, ops
from opdock.backend import Precision
from opdock.dtypes import f16, f32, i32

PAGE = 16


def check(device, dtype, keys, values, q, pages, spans, sinks=None, softcap=0.0):
    """Holds the device to the op's bound, wherever the reference is finite."""
    graph, attrs = Graph(), {"page_size": PAGE, "scale": q.shape[2] ** -0.5, "softcap": softcap}
    states = [State(name, dtype, x.shape) for name, x in (("keys", keys), ("values", values))]
    q, extra = q.astype(np.float32), [] if sinks is None else [sinks.astype(np.float32)]
    inputs = graph.constant(q), graph.constant(pages, i32), graph.constant(spans, i32)
    tables = map(graph.tensor, states)
    graph.output("y", ops.attention(*tables, *inputs, *map(graph.constant, extra), **attrs))
    declared, supports = [], device.supports
    device.supports = lambda step: declared.append(supports(step)) or declared[-1]
    with Scheduler(device) as scheduler:
        for state, x in zip(states, (keys, values), strict=True):
            scheduler.write(state, x)
        stored = [scheduler.read(state).astype(float) for state in states]
        y = scheduler.compile(graph).run()["y"]
    operands = [*stored, q.astype(float), np.array(pages), np.array(spans), *extra]
    with np.errstate(invalid="ignore"):
        expected = ops.attention.reference(*operands, **attrs)
        (bound,) = ops.attention.tolerance(operands, attrs, declared[-1].precision)
    finite = np.isfinite(expected)
    assert finite.mean() > 0.5
    wrong = finite & ~(abs(y - np.where(finite, expected, 0)) <= bound)
    assert not wrong.any(), np.argwhere(wrong.any(2)).tolist()
    return declared[-1].precision


def ragged(width, heads, sequences):
    """A prompt's chunk with a window, then single tokens and padding. One page is missing."""
    rng = np.random.default_rng(0)
    keys, values = rng.normal(size=(2, 40 * PAGE, 2, width))
    pages = np.full((sequences, 320), -1)
    pages[:, :40] = [rng.permutation(40) for _ in pages]
    pages[0, 30] = -1
    spans = [(0, stop - 400, stop) for stop in range(580, 600)]
    spans += [(1, 0, 600), (2, 0, 3), (-1, 0, 0), (1, 7, 7), (2, 1, 4), (-1, 0, 0)]
    return keys, values, rng.normal(size=(len(spans), 2 * heads, width)), pages, spans


@pytest.fixture
def with_matrices(open_vulkan):
    if "float16" not in (device := open_vulkan()).info.driver:
        pytest.skip("test_conformance.py runs this on a driver with cooperative matrices")
    return device


def test_decoding_splits_a_span_that_is_far_shorter_than_its_table(open_vulkan):
    keys, values, q, pages, spans = ragged(128, 4, 6)
    check(open_vulkan(), f16, keys, values, q[-6:], pages, spans[-6:], np.linspace(-3, 9, 8))


def test_a_ragged_batch_in_f32(open_vulkan):
    assert check(open_vulkan("float16"), f16, *ragged(32, 4, 6)) == Precision()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "width", "heads"),
    [("bf16", 96, 7), ("q8_0", 576, 5), ("f32", 523, 1), ("f16", 512, 16), ("q4_0", 256, 2)],
)
def test_other_heads_in_f32(open_vulkan, name, width, heads):
    """Past 512 elements, two workgroups each mix a part of the values."""
    keys, values, q, pages, spans = ragged(width, heads, 3)
    check(open_vulkan("float16"), dtypes.named(name), keys, values, q[-9:], pages, spans[-9:])


@pytest.mark.parametrize(
    ("name", "width", "heads", "sequences"),
    [
        ("f16", 128, 4, 3),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("bf16", 80, 1, 3), ("q8_0", 64, 7, 12), ("q4_0", 192, 33, 3)]
        ),
    ],
)
def test_a_ragged_batch_on_matrices(with_matrices, name, width, heads, sequences):
    case, sinks = ragged(width, heads, sequences), np.linspace(-3, 9, 2 * heads)
    assert check(with_matrices, dtypes.named(name), *case, sinks, 2.0) == Precision("f16")


@pytest.mark.parametrize("width", [72, pytest.param(256, marks=pytest.mark.slow)])
def test_what_f16_cannot_hold_on_matrices(with_matrices, width):
    keys, values, q, pages, spans = ragged(width, 2, 3)

    def cell(position):
        return pages[0, position // PAGE] * PAGE + position % PAGE

    values[cell(598), 0], keys[cell(597), 1] = np.nan, np.inf  # The last few queries see these.
    values[cell(182), 0, -1] = 1e8  # The first few see these.
    keys[cell(183), 1, 0], q[:, 2:, 0] = 1e6, 1e-5
    q[9, 0, 3], keys[:, 0, 3] = 1e6, keys[:, 0, 3] * 1e-6
    assert check(with_matrices, f32, keys, values, q, pages, spans) == Precision("f16")
