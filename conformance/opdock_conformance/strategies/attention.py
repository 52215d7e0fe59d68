"""Cases of attention: ragged batches over scattered pages, with poison in all that is masked."""

from dataclasses import replace

import numpy as np

from opdock import DType, ops
from opdock.backend import Array
from opdock.dtypes import CACHE_TYPES, i32
from opdock_conformance.calls import Call, Operands
from opdock_conformance.combinations.dimensions import OTHER_AXES
from opdock_conformance.combinations.filling import MANY, SEGMENTS, Filler, segmented
from opdock_conformance.combinations.signatures import (
    HEAD_SIZE,
    PAST_THE_GRID,
    TOKENS,
    VAST,
    Axis,
    Choice,
    Signature,
    Slot,
    output,
    type_of,
)
from opdock_conformance.combinations.sizes import DECODE
from opdock_conformance.strategies.base import strategy

_REAL_QUERIES = 140
"""The reference takes the queries one by one, so any more than these are padding."""
_CELLS = Slot("sequences*context heads width", type_of, "state", repeats=False)
_QUERIES = "queries heads*group width"
_PAGE_SIZES = ("16", "64", "64", "1", "3", "32", "100", "256")
_WITH_LARGE_PAGES = {"queries": range(8400), "heads": range(64), "sequences": range(64)}
"""A cache has at least a page, and the op's decomposition gathers one for each query."""

_SIGNATURE = Signature(
    {
        "queries": TOKENS,
        "context": Axis((64, 128, 512, 2048, 4096), alone=VAST, may_be_empty=True, padded=16),
        "sequences": Axis((1, 1, 2, 4, 8), most=270),
        "heads": Axis((1, 2, 8), most=140, alone=PAST_THE_GRID),
        "group": Axis((1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 32), most=140, alone=PAST_THE_GRID),
        "width": replace(HEAD_SIZE, most=1100, alone=PAST_THE_GRID),
    },
    {
        "keys": _CELLS,
        "values": _CELLS,
        "q": Slot(_QUERIES),
        "pages": Slot("sequences _", i32, repeats=False),
        "spans": Slot("queries _", i32, repeats=False),
        "out": output(_QUERIES),
    },
    {
        "the page size": Choice(
            _PAGE_SIZES,
            in_models=3,
            limits={size: _WITH_LARGE_PAGES for size in _PAGE_SIZES if int(size) > 16},
        ),
        "the pages": Choice(("in order", "shuffled", "shared", "partly missing")),
        "the mask": Choice(("causal", "causal", "a window", "bidirectional", "any spans"), 4),
        "the queries": Choice(("in order", "in order", "shuffled", "partly out of range"), 2),
        "the softcap": Choice(("0", "0", "2", "50")),
        "the cache of values": Choice(
            ("like the keys'", "like the keys'", "of another width", "of another type"), 2
        ),
        SEGMENTS: replace(segmented()[SEGMENTS], limits={MANY: {"heads": range(64)}}),
    },
    work="queries context heads group width",
    effort=4,
    wide=True,
)


@strategy(ops.attention, _SIGNATURE, 1.1, CACHE_TYPES, batched=("q", "spans"))
def attention(f: Filler, dtype: DType) -> Call:
    d, page_size = f.d, int(f.levels["the page size"])
    size = f.size(context=page_size, sequences=-(-f.segment_count // 2))
    heads, width, unlike = size["heads"], size["width"], f.levels["the cache of values"]
    value_type = dtype
    if unlike == "of another type":
        value_type = d.pick([x for x in CACHE_TYPES if x is not dtype and width % x.block == 0])
    value_width = width
    if unlike == "of another width":
        most = max(2 * dtype.block, min(2 * width, 160)) // dtype.block
        value_width = dtype.block * d.pick(
            [n for n in range(1, most + 1) if n * dtype.block != width]
        )

    d.restart("spans")
    shorter = d.rng().integers(1, size["context"] + 2, size["sequences"]) - d.chance(4)
    lengths = np.minimum(shorter, size["context"])
    lengths[d.pick([-1, 0])] = size["context"]
    pages, page_count = _page_table(f, lengths, page_size)
    spans, cells = _spans(f, lengths), page_count * page_size

    # With flat scores every term counts, and with sparse values a lost one shows.
    wild = f.flavour in ("outliers", "any size", "sparse", "patchy")
    flavour = d.pick(["normal", "small"]) if wild else f.flavour
    q = f.values("q", flavour)
    keys = f.values("keys", d.pick([flavour, "normal"]), (cells, heads, width))
    of_values = f.flavour if wild else d.pick([f.other_flavour(), "sparse", "one sign"])
    values = d.values((cells, heads, value_width), value_type, of_values)
    viewers = _viewers(pages, spans, page_size, cells)
    keys[viewers == 0] = values[viewers == 0] = d.pick([np.nan, np.inf])
    # A NaN that one query sees must not reach the queries that mask it.
    if len(spans) > 1 and d.chance(4):
        values[np.flatnonzero(viewers == 1)[-1:]] = np.nan

    scale = d.pick([1.0, width**-0.5, width**-0.5])
    operands: Operands = {
        "keys": f.table("keys", keys, unit=page_size),
        "values": f.table("values", values, value_type, page_size),
        "q": f.operand("q", q),
        "pages": f.operand("pages", pages),
        "spans": f.operand("spans", spans),
    }
    attrs = {"page_size": page_size, "scale": scale, "softcap": float(f.levels["the softcap"])}
    out = f.output("out", (*q.shape[:2], value_width))
    return Call(ops.attention, operands, (out,), attrs, free_nans=True)


def _page_table(f: Filler, lengths: Array, page_size: int) -> tuple[Array, int]:
    """Pages in any order, with spare ones, shared ones, and holes where they were released."""
    d, rng, level = f.d, f.d.rng(), f.levels["the pages"]
    needs = -(-lengths // page_size)
    count = max(int(needs.sum()) + d.integer(0, 2), f.segment_count)
    order = (
        np.arange(count)[count - needs.sum() :] if level == "in order" else rng.permutation(count)
    )
    table = np.full((len(needs), needs.max() + d.integer(0, 2)), -1)
    for row, need, end in zip(table, needs, np.cumsum(needs), strict=True):
        row[:need] = order[end - need : end]
    if level == "shared":
        shared = d.integer(min(1, int(needs.min())), int(needs.min()))
        table[:, :shared] = table[0, :shared]
    elif level == "partly missing":
        holes = rng.choice([-1, count, 2**31 - 1, -(2**31)], table.shape)
        table = np.where(rng.random(table.shape) < 0.3, holes, table)
    return table, count


def _spans(f: Filler, lengths: Array) -> Array:
    """Each query's span. The queries of a sequence are its last positions."""
    d, rng, total = f.d, f.d.rng(), f.extents["queries"]
    count = total if total <= 2 * _REAL_QUERIES else _REAL_QUERIES
    # The longest sequence and the last one get a query first. In a decode step each gets one.
    firsts = list(dict.fromkeys([int(lengths.argmax()), *range(len(lengths))[::-1]]))
    is_decode = f.levels[OTHER_AXES.name] == DECODE
    rest = np.resize(firsts, count) if is_decode else rng.choice(firsts[: d.pick([1, 2, 9])], count)
    sequence = np.sort(np.concatenate([firsts, rest])[:count])
    from_last = np.searchsorted(sequence, sequence, side="right") - 1 - np.arange(count)
    length = lengths[sequence]
    start, stop = np.zeros_like(length), length - from_last % np.maximum(length, 1)
    match f.levels["the mask"]:
        case "a window":
            start = np.maximum(stop - d.extent(int(lengths.max())), 0)
        case "bidirectional":
            stop = np.where(from_last < d.integer(2, count), length, stop)
        case "any spans":
            start, stop = np.sort(rng.integers(length + 1, size=(2, count)), axis=0)
    spans = np.stack([sequence, start, stop], axis=1)
    if f.levels["the queries"] == "shuffled":
        spans = rng.permutation(spans)
    elif f.levels["the queries"] == "partly out of range":
        strays = [[0, 0, 0], [0, 5, 2], [-1, 0, 9], [len(lengths), 0, 9], [0, -(2**31), 2**31 - 1]]
        spans[rng.integers(count, size=1 + count // 8)] = rng.choice(strays, 1 + count // 8)
    whole = np.full((total, 3), -1)
    scattered = np.sort(rng.permutation(total - count // 2)[: count - count // 2])
    whole[np.concatenate([scattered, np.arange(total - count // 2, total)])] = spans
    return whole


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
