"""The paths of attention that only rare data or long contexts reach, held to the op's bound."""

from dataclasses import replace

import numpy as np
import pytest

from opdock import Graph, Scheduler, State, ops
from opdock.backend import Precision
from opdock.dtypes import bf16, f16, f32, i32, q4_0, q8_0

PAGE, COLUMNS, SEQUENCES = 16, 48, 3
PADDING = [-1, 0, 0]
DECODE = [[0, 0, 700], PADDING, [1, 30, 95]]
MIXED = [[1, 0, 600], *([0, 0, 40 + at] for at in range(21)), [0, 300, 400], PADDING, [2, 5, 9]]
WINDOWS = [[0, at, at + 600] for at in range(0, 60, 10)]


class Case:
    """Two KV heads over shuffled pages, of which some are missing."""

    def __init__(self, spans, depth, width, group, types=(f16, f16)):
        rng, cells = np.random.default_rng(0), SEQUENCES * COLUMNS * PAGE
        self.types, self.spans = types, np.array(spans)
        self.keys, self.values = (rng.standard_normal((cells, 2, size)) for size in (depth, width))
        self.q = rng.standard_normal((len(spans), 2 * group, depth), np.float32)
        self.sinks = rng.standard_normal(2 * group, np.float32)
        self.pages = rng.permutation(SEQUENCES * COLUMNS).reshape(SEQUENCES, COLUMNS)
        self.pages[:, 9::11] = -1

    def check(self, device, kind, segments=1, softcap=0.0):
        device.runtime.limits = replace(device.runtime.limits, processors=132)  # For many splits.
        graph, tables, stored = Graph(), [], []
        attrs = {"page_size": PAGE, "scale": self.q.shape[2] ** -0.5, "softcap": softcap}
        inputs = (self.q, f32), (self.pages, i32), (self.spans, i32), (self.sinks, f32)
        with Scheduler(device) as scheduler:
            for dtype, table in zip(self.types, (self.keys, self.values), strict=True):
                stored.append(dtype.decode(dtype.encode(table)).astype(float))
                tables.append([])
                for segment in np.split(stored[-1], segments):
                    scheduler.write(state := State("segment", dtype, segment.shape), segment)
                    tables[-1].append(graph.tensor(state))
            constants = (graph.constant(*each) for each in inputs)
            graph.output("y", ops.attention(*tables, *constants, **attrs))
            got = scheduler.compile(graph).run()["y"]
        operands = *stored, self.q.astype(float), self.pages, self.spans, self.sinks.astype(float)
        expected = ops.attention.reference(*operands, **attrs)
        bound, finite = (
            ops.attention.bound(Precision(kind), *operands, **attrs),
            np.isfinite(expected),
        )
        assert finite.any()
        assert (abs(got - expected) <= bound)[finite].all()
        return got, expected


@pytest.mark.parametrize(
    ("depth", "width", "group", "types", "segments"),
    [
        (128, 128, 4, (f16, f16), 1),
        (64, 64, 7, (f16, f16), 18),
        (96, 64, 2, (q8_0, q4_0), 18),
        (24, 504, 3, (bf16, f32), 1),
        (20, 300, 3, (f16, f16), 18),
    ],
)
def test_decode(gpu, depth, width, group, types, segments):
    Case(DECODE, depth, width, group, types).check(gpu(), "f32", segments, softcap=20.0)


def test_the_bundles_past_a_block_of_threads_have_spare_places_of_their_own(gpu):
    case = Case([[0, 0, 700], *[PADDING] * 128, [1, 0, 600]], 64, 64, 2)
    case.pages = np.resize(case.pages, (130, COLUMNS))
    case.check(gpu(), "f32")


@pytest.mark.parametrize(
    ("depth", "width", "group", "types", "segments"),
    [
        (64, 64, 1, (f16, f16), 1),
        (72, 72, 2, (f16, f16), 1),
        (128, 128, 4, (f16, f16), 1),
        (96, 128, 3, (q8_0, q4_0), 18),
        (104, 88, 70, (f32, bf16), 1),
        (256, 256, 4, (f16, f16), 18),
    ],
)
def test_prefill(gpu, depth, width, group, types, segments):
    Case(MIXED, depth, width, group, types).check(gpu(), "f16", segments)


def test_cells_that_score_far_below_the_first_still_count(gpu):
    """Their weights are subnormal in f16. The bound lets those flush, but a long context is mostly
    such cells."""
    case = Case([[0, 0, 60]] * 10, 64, 64, 2)
    first = case.pages[0, 0] * PAGE
    case.q[:], case.keys[:], case.keys[first] = 1, 0, 10 / 8  # It scores 10, and the others 0.
    case.values[:], case.values[first] = 1, 0
    np.testing.assert_allclose(*case.check(gpu(), "f16"), rtol=0.01)


@pytest.mark.parametrize("trouble", ["query", "key", "value", "masked NaN"])
def test_what_f16_cannot_hold_is_taken_in_f32(gpu, trouble):
    """A cell is in just one split, which must still have its own positions and no others."""
    case = Case(WINDOWS, 128, 128, 12, (f32, f32))
    cell = case.pages[0, 2] * PAGE + 3  # The last two queries do not see it.
    match trouble:
        case "query":
            case.q[1, 0, 0], case.keys[..., 0] = 1e6, case.keys[..., 0] / 1e3
        case "key":  # As -inf, its score would look masked.
            case.keys[cell, :, 0], case.q[..., 0] = -7e4, 1e-4
            case.keys[cell, :, 1], case.q[..., 1] = 20, 4
        case "value":
            case.values[cell] = 1e6
        case "masked NaN":
            case.values[cell] = np.nan
    case.check(gpu(), "f16", segments=18)
