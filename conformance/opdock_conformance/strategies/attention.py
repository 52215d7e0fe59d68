"""Cases of attention: ragged batches over scattered pages, with poison in all that is masked."""

import numpy as np

from opdock import DType, ops
from opdock.backend import Array
from opdock.dtypes import CACHE_TYPES, f16, f32, i32
from opdock_conformance.calls import Call, Operands
from opdock_conformance.drawing import Drawer
from opdock_conformance.strategies.base import strategy

_HEAD_SIZES = (64, 72, 80, 128, 256, 512)
_PAGE_SIZES = (1, 2, 3, 16, 32, 64, 100, 256)
_RUNTIME_PAGE = 64
_DECODE_ELEMENTS = 640 << 10
_GROUPS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 32)


@strategy(ops.attention, 1.1, (*CACHE_TYPES, (f16, "decode")), batched=("q", "spans"))
def attention(d: Drawer, dtype: DType, phase: str = "") -> Call:
    """A call of attention. Decoding has its own subject, as its kernels split a long context."""
    if decode := phase == "decode" and not d.thin:
        d.like_a_model()
    width = d.pick(_HEAD_SIZES) if d.real or (not d.thin and d.chance(2)) else d.extent(40)
    value_width = d.extent(96) if not d.real and d.chance(4) else width
    value_type = d.pick(CACHE_TYPES) if not d.real and d.chance(6) else dtype
    width, value_width = (
        -(-n // t.block) * t.block for n, t in ((width, dtype), (value_width, value_type))
    )
    kv_heads = d.pick([1, 2] if d.thin else [1, 2, 3, 1, 2, 8])
    group, page_size = (d.pick(sizes[: 2 if d.thin else None]) for sizes in (_GROUPS, _PAGE_SIZES))
    page_size = _RUNTIME_PAGE if d.real else page_size
    sequences = d.pick([1, 2] if d.thin else [1, 2, 3, 9])
    cell = kv_heads * max(width, value_width, 8)
    if decode:
        kv_heads, sequences = d.pick([1, 1, 2]), d.pick([1, 1, 1, 2])
        longest = _DECODE_ELEMENTS // (kv_heads * width * sequences)
        lengths = [d.integer(1, min(longest, 8200)) for _ in range(sequences)]
    else:
        lengths = [d.axis(2 * d.room // cell // sequences)]
        lengths += [d.extent(2 * d.room // cell // sequences) for _ in range(sequences - 1)]
    # The reference takes time in proportion to queries * positions * elements of a cell.
    most_queries = max(1, 64 * d.room // (sequences * group * cell * max(*lengths, 1)))
    most_queries = 1 if decode else most_queries

    pages, page_count = _page_table(d, lengths, page_size)
    spans = np.concatenate([_spans(d, s, n, most_queries) for s, n in enumerate(lengths)])
    if d.chance(4):
        spans = d.rng().permutation(spans)
    if d.chance(4) and not decode:
        strays = [[0, 0, 0], [0, 5, 2], [-1, 0, 9], [sequences, 0, 9], [0, -(2**31), 2**31 - 1]]
        spans = np.insert(spans, d.integer(0, len(spans)), d.pick(strays), axis=0)
    if d.thin and max(lengths) < 9:  # Many queries cost little if nearly all are padding.
        spans = np.concatenate([np.full((d.axis(), 3), -1), spans])

    cells = page_count * page_size
    # With flat scores every term counts, and with sparse values a lost one shows.
    flavour = d.pick(["integers", "normal", "normal", "small", "hundreds", "one sign"])
    q = d.values((len(spans), kv_heads * group, width), f32, flavour)
    keys = d.values((cells, kv_heads, width), dtype, d.pick([flavour, "normal"]))
    values = d.values(
        (cells, kv_heads, value_width), value_type, d.pick([None, "sparse", "one sign"])
    )
    viewers = _viewers(pages, spans, page_size, cells)
    keys[viewers == 0] = values[viewers == 0] = d.pick([np.nan, np.inf])
    if d.chance(4):  # A NaN that one query sees must not reach the queries that mask it.
        values[np.flatnonzero(viewers == 1)[-1:]] = np.nan

    cuts = d.segments(cells, page_size)
    operands: Operands = {
        "keys": tuple(d.operand(keys[cut], dtype, repeats=False) for cut in cuts),
        "values": tuple(d.operand(values[cut], value_type, repeats=False) for cut in cuts),
        "q": d.operand(q),
        "pages": d.operand(pages, i32, repeats=False),
        "spans": d.operand(spans, i32, repeats=False),
    }
    attrs = {
        "page_size": page_size,
        "scale": d.pick([1.0, max(width, 1) ** -0.5, max(width, 1) ** -0.5]),
        "softcap": d.pick([0.0, 0.0, 2.0, 50.0]),
    }
    out = d.output((*q.shape[:2], value_width))
    return Call(ops.attention, operands, (out,), attrs, free_nans=True)


def _page_table(d: Drawer, lengths: list[int], page_size: int) -> tuple[Array, int]:
    """Pages in any order, with spare ones, shared ones, and holes where they were released."""
    needs = [-(-length // page_size) for length in lengths]
    count = sum(needs) + d.integer(0, 2)
    order = d.rng().permutation(count) if d.chance(2) else np.arange(count)
    table = np.full((len(needs), max(needs) + d.integer(0, 2)), -1)
    for row, need, end in zip(table, needs, np.cumsum(needs), strict=True):
        row[:need] = order[end - need : end]
    if d.chance(5):
        shared = d.integer(0, min(needs))
        table[:, :shared] = table[0, :shared]
    if d.chance(4):
        rng = d.rng()
        holes = rng.choice([-1, count, 2**31 - 1, -(2**31)], table.shape)
        table = np.where(rng.random(table.shape) < 0.3, holes, table)
    return table, count


def _spans(d: Drawer, sequence: int, length: int, most: int) -> Array:
    """The spans of the last few positions of one sequence."""
    stop = np.arange(length - min(length, d.extent(min(most, 140))), length) + 1
    start = np.zeros_like(stop)
    match d.pick(["causal", "window", "bidirectional", "any", *["causal"] * 4 * d.real]):
        case "window":
            start = np.maximum(stop - max(1, d.extent(length)), 0)
        case "bidirectional":
            stop[d.integer(0, len(stop)) :] = length
        case "any":
            start, stop = np.sort(d.rng().integers(length + 1, size=(2, len(stop))), axis=0)
    return np.stack([np.full_like(stop, sequence), start, stop], axis=1)


def _viewers(pages: Array, spans: Array, page_size: int, cells: int) -> Array:
    """How many queries see each cell."""
    positions = np.arange(pages.shape[1] * page_size)
    viewers = np.zeros(cells, int)
    for sequence, row in enumerate(pages):
        _, start, stop = spans[spans[:, 0] == sequence].T
        seen = ((start[:, None] <= positions) & (positions < stop[:, None])).sum(axis=0)
        cell = row[positions // page_size] * page_size + positions % page_size
        valid = (cell >= 0) & (cell < cells)
        np.add.at(viewers, cell[valid], seen[valid])
    return viewers
