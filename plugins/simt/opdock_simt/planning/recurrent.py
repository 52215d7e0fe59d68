"""`causal_conv1d` and `gated_delta`."""

import math
from collections.abc import Iterator

from opdock.backend import Declined, Step, Supported
from opdock_simt.planning.arguments import Value, Window, ceil_div, grid, threads, windows
from opdock_simt.runtime import Launch, Limits
from opdock_simt.source import THREADS, Kernel

_OWN_ROWS = 32
_BLOCKS_PER_PROCESSOR = 8

CONVOLUTION = Kernel("causal_conv1d")
DELTAS = {
    depth: Kernel("gated_delta", (("DEPTH", depth), ("OWN", _OWN_ROWS))) for depth in (32, 128, 256)
}
KERNELS = CONVOLUTION, *DELTAS.values()


def causal_conv1d(step: Step, limits: Limits) -> Iterator[Launch]:
    (out,), taps = step.outputs, step.inputs[1].shape[1]
    early = [(source, target, False) for source, target in _window_pairs(step)]
    late = [(source, target, True) for source, target, _ in early if source is target]
    for source, target, is_late in early + late:
        views: tuple[Value, ...] = source, target, *step.inputs, out
        yield threads(CONVOLUTION, math.prod(out.shape), *views, out.shape, taps, is_late)


def delta_terms(step: Step, limits: Limits) -> Supported | Declined:
    if step.inputs[0].shape[2] > max(DELTAS):
        return Declined(f"its registers hold a state for keys of at most {max(DELTAS)} elements")
    return Supported()


def gated_delta(step: Step, limits: Limits) -> Iterator[Launch]:
    (out,), (_, key_heads, depth) = step.outputs, step.inputs[0].shape
    tokens, heads, width = out.shape
    room, grouped = min(each for each in DELTAS if each >= depth), step.attrs["heads"] == "grouped"
    in_lane = ceil_div(heads * width, THREADS * _OWN_ROWS // room)
    # An odd number of lanes, so that runs of even length do not crowd into a few.
    lanes = min(tokens, ceil_div(_BLOCKS_PER_PROCESSOR * limits.processors, in_lane) | 1)
    blocks = lanes * in_lane
    for pair in _window_pairs(step):
        views: tuple[Value, ...] = *pair, *step.inputs, out
        yield grid(DELTAS[room], blocks, *views, (lanes, *out.shape), depth, key_heads, grouped)


def _window_pairs(step: Step) -> list[tuple[Window, Window]]:
    """Each window of sources with each of targets, its own last, since that may overwrite it."""
    cut = [window for (window,) in windows(step.tables[0])]
    pairs = [(source, target) for source in cut for target in cut]
    return sorted(pairs, key=lambda pair: pair[0] is pair[1])
