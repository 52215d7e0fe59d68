"""`attention`. A workspace holds the totals of each split, and then their sums."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from opdock.backend import Step, Supported
from opdock.dtypes import f32
from opdock_simt.planning.arguments import Long, Value, ceil_div, dense, grid, threads, windows
from opdock_simt.runtime import Launch, Limits
from opdock_simt.source import Kernel

JOIN = Kernel("join_splits")

_DECODE_ROWS, _PREFILL_ROWS = 8, 32
_WIDTHS = (64, 128, 256)
_BLOCKS_PER_PROCESSOR = 6
_SHORTEST_SPLIT, _MOST_SPLITS = 128, 64
_MIXED_SPLITS, _MIXED_BYTES = 8, 128 << 20
"""The splits of a prefill of several sequences, and the most that their sums may take."""


def _kernel(rows: int, width: int) -> Kernel:
    resident = 3 if rows == _DECODE_ROWS else 2
    return Kernel("attention", (("ROWS", rows), ("WIDTH", width)), resident)


TILED = tuple(_kernel(rows, width) for rows in (_DECODE_ROWS, _PREFILL_ROWS) for width in _WIDTHS)
KERNELS = *TILED, JOIN


@dataclass(frozen=True)
class _Tiling:
    kernel: Kernel
    group: int
    bundle: int
    blocks: int
    sums: tuple[int, ...]
    totals: tuple[int, ...]
    """The shapes of what the splits leave."""
    joins: bool
    """Whether `join_splits` finishes the step, as it does for several splits or for sinks."""

    @classmethod
    def of(cls, step: Step, limits: Limits) -> "_Tiling":
        tokens, heads, width = step.outputs[0].shape
        kv_heads, (sequences, columns) = step.tables[0][0].shape[1], step.inputs[1].shape
        group = heads // kv_heads
        # With about a token for each sequence, a block gains nothing from a second token.
        decode = tokens <= 2 * sequences
        rows, bundle = (_DECODE_ROWS, group) if decode else (_PREFILL_ROWS, tokens * group)
        slab = next((each for each in _WIDTHS if each >= width), _WIDTHS[-1])
        slabs = ceil_div(width, slab)
        blocks = tokens * group // bundle * ceil_div(bundle, rows) * kv_heads * slabs
        room = columns * step.attrs["page_size"] // _SHORTEST_SPLIT
        wanted = _BLOCKS_PER_PROCESSOR * limits.processors // blocks
        if not decode and sequences > 1:
            # A block of decoding tokens walks each one's context in turn, and holds up the launch.
            affordable = _MIXED_BYTES // f32.nbytes(tokens * heads * width)
            wanted = max(wanted, min(_MIXED_SPLITS, affordable))
        splits = max(1, min(wanted, room, _MOST_SPLITS))
        sums, totals = ((splits, tokens, heads, last) for last in (width, 2 * slabs))
        joins = splits > 1 or len(step.inputs) > 3
        return cls(_kernel(rows, slab), group, bundle, blocks * splits, sums, totals, joins)

    @property
    def split(self) -> bool:
        return self.sums[0] > 1


def terms(step: Step, limits: Limits) -> Supported:
    tiling = _Tiling.of(step, limits)
    if not tiling.joins and len(step.tables[0]) == 1:
        return Supported()
    floats = math.prod(tiling.totals) + tiling.split * math.prod(tiling.sums)
    return Supported(workspace=f32.nbytes(floats))


def attention(step: Step, limits: Limits) -> Iterator[Launch]:
    tiling, (q, pages, spans, *sinks), (out,) = _Tiling.of(step, limits), step.inputs, step.outputs
    sums = totals = out  # A lone launch that finishes keeps no totals.
    if step.workspace:
        totals = dense(step.workspace, 0, f32, tiling.totals)
        if tiling.split:
            sums = dense(totals, f32.nbytes(math.prod(tiling.totals)), f32, tiling.sums)
    sizes = Long(tiling.bundle), q.shape[2], tiling.group, *pages.shape, step.attrs["page_size"]
    scaling = float(step.attrs["scale"]), float(step.attrs["softcap"])
    cut = windows(*step.tables)
    for at, tables in enumerate(cut):
        views: tuple[Value, ...] = *tables, q, pages, spans, sums, totals
        stage = at > 0, at == len(cut) - 1 and not tiling.joins
        yield grid(tiling.kernel, tiling.blocks, *views, tiling.sums, *sizes, *scaling, *stage)
    if tiling.joins:
        views = sums, totals, sinks[0] if sinks else totals, out  # Without sinks, that is unread.
        yield threads(JOIN, math.prod(out.shape), *views, tiling.sums, bool(sinks))
