"""Paged attention, as ggml's attention over gathered cells, with a mask that the graph builds."""

import math
from functools import partial

from opdock.backend import Step
from opdock.dtypes import f16, f32
from opdock_ggml import arithmetic
from opdock_ggml.arithmetic import (
    affine,
    arange,
    as_floats,
    as_ids,
    binary,
    positive,
    select,
    unary,
    within,
)
from opdock_ggml.arrays import Array
from opdock_ggml.builder import Builder, UnsupportedError
from opdock_ggml.indexing import Ids, gather, segments
from opdock_ggml.rowwise import matmul_arrays, softmax_array

_TILE = 1 << 21
"""The elements of one temporary, unless one query and one KV head need more."""
_FEW_QUERIES = 16
"""Up to this many, reading the cache in place beats gathering it for ggml's tiled kernel."""
_LARGEST_SUM = 1e30
_PAST_F16 = 65505


def attention(g: Builder, step: Step) -> None:
    if len(step.inputs) > 3:
        raise UnsupportedError("the plugin's attention has no sinks")
    paged = _Paged(g, step)
    tokens = paged.q.shape[0]
    in_place = paged.can_read_in_place and tokens <= max(paged.sequences, _FEW_QUERIES)
    apart = in_place or tokens <= paged.sequences
    cells = paged.positions * (1 if apart else paged.sequences)
    gathered = paged.width if apart and not in_place else 0
    each = max(1, _TILE // (cells * max(gathered, paged.scores)))
    for start in range(0, tokens, each):
        with g.scope():
            queries = range(start, min(start + each, tokens))
            if in_place:
                paged.attend_in_place(queries)
            else:
                paged.attend_gathered(queries, apart)


class _Paged:
    """One step's operands. `queries` is always a tile of its tokens."""

    def __init__(self, g: Builder, step: Step) -> None:
        self._g, self._sources, self._attrs = g, step.inputs[1:], step.attrs
        self._keys, self._values = (segments(g, table) for table in step.tables)
        self.q, self._pages, self._spans = map(Array.of, step.inputs)
        self._out = Array.of(step.outputs[0])
        self._page_size: int = step.attrs["page_size"]
        self._cells = sum(segment.shape[1] for segment in self._keys)
        self.sequences, columns = self._pages.shape
        self.positions = columns * self._page_size
        self.width = max(self.q.shape[2], self._out.shape[2])
        self._fused = g.adapter.backend == "CPU"
        """Vulkan's fused kernel sums its output in f16 whatever is asked, so a GPU gets matmuls."""
        self._group = self.q.shape[1] // self._keys[0].shape[0]
        self.scores = 1 if self._fused else self._group
        """How many values are stored for one query, one cell and one KV head."""
        arithmetic.check_exact(self._cells, self.positions, self.sequences)

    @property
    def can_read_in_place(self) -> bool:
        """ggml 1.0's CPU attention takes a list of cells, and reads none that is masked."""
        adapter, tables = self._g.adapter, [*self._keys, *self._values]
        has_rows = self._fused and adapter.library.version >= (1, 0)
        return has_rows and len(tables) == 2 and all(x.dtype in (f32, f16) for x in tables)

    def attend_in_place(self, queries: range) -> None:
        g = self._g

        def indices() -> list[Array]:
            cells = self._own_cells(queries)
            return [as_ids(g, cells), _mask(g, positive(g, affine(g, cells, 1, 1)))]

        cells, mask = g.shared(self._name("in place", queries), self._sources, indices)
        q, out = (x.part(0, queries.start, queries.stop) for x in (self.q, self._out))
        operands = g.dense(q).expand(2), self._keys[0], self._values[0], mask.expand(1).expand(1)
        parameters = self._attrs["scale"], 0, self._attrs["softcap"]
        g.op("flash_attn_ext_rows", out.shape, *operands, cells, *parameters, out=out)

    def attend_gathered(self, queries: range, apart: bool) -> None:
        """Gather the cells of each query `apart`, or else those of every sequence, once for all."""
        g, name = self._g, self._name("apart" if apart else "together", queries)
        find = partial(self._apart if apart else self._together, queries)
        cells, mask = g.shared(name, self._sources, find)
        ids = Ids(g, name, self._sources, lambda: cells.reshape(cells.size))
        q, out = (x.part(0, queries.start, queries.stop) for x in (self.q, self._out))
        groups, slices = self._keys[0].shape[0], len(queries) if apart else 1
        each = max(1, _TILE // max(cells.size * self.width, mask.size * self.scores))
        if not all(g.is_aligned(x.part(0, each, groups)) for x in (*self._keys, *self._values)):
            each += -each % g.adapter.alignment
        for start in range(0, groups, each):
            with g.scope():
                k, v = (
                    self._gathered([x.part(0, start, start + each) for x in table], ids, cells.size)
                    for table in (self._keys, self._values)
                )
                unsafe = [] if apart else [_clear_unsafe(g, x) for x in (k, v)]
                heads = start * self._group, (start + each) * self._group
                self._attend(
                    g.dense(q.part(1, *heads)).split(0, slices).transpose(0, 2, 1, 3),
                    k.split(1, slices).transpose(1, 0, 2, 3),
                    v.split(1, slices).transpose(1, 0, 2, 3),
                    mask.split(0, slices).expand(1),
                    out.part(1, *heads).split(0, slices),
                )
                if unsafe:
                    _spoil(g, out.part(1, *heads), mask, binary(g, "add", *unsafe))

    def _gathered(self, table: list[Array], ids: Ids, count: int) -> Array:
        out = self._g.empty(f32, table[0].shape[0], count, table[0].shape[2])
        with self._g.scope():
            return gather(self._g, table, ids, out)

    def _attend(self, q: Array, k: Array, v: Array, mask: Array, out: Array) -> None:
        """q [B, H, T, D], k [B, G, N, D], v [B, G, N, E], mask [B, 1, T, N], out [B, T, H, E]."""
        g, scale, softcap = self._g, self._attrs["scale"], self._attrs["softcap"]
        if self._fused:
            g.op("flash_attn_ext", out.shape, q, k, v, mask, scale, 0, softcap, out=out)
            return
        scores = matmul_arrays(g, q, k)
        if softcap:
            scores = affine(g, scores, scale / softcap)
            scores, scale = unary(g, "tanh", scores, out=scores), softcap
        weights = softmax_array(g, scores, mask, scale, out=scores)
        matmul_arrays(g, weights, v.transpose(0, 1, 3, 2), out.transpose(0, 2, 1, 3))

    def _name(self, method: str, queries: range) -> object:
        return method, queries, self._page_size, self._cells

    def _apart(self, queries: range) -> list[Array]:
        """The cells and the mask, both [T, L]."""
        g, cells = self._g, self._own_cells(queries)
        return [cells, _mask(g, positive(g, affine(g, cells, 1, 1)))]

    def _together(self, queries: range) -> list[Array]:
        """The cells [S, L] that any query sees, with -1 for the rest, and the mask [T, S * L]."""
        g, (sequence, in_span) = self._g, self._read_spans(queries)
        cells, known = self._cells_of(as_floats(g, self._pages))
        own = within(g, binary(g, "sub", sequence, arange(g, self.sequences)), 0, 1)
        seen = binary(g, "mul", own.expand(2), in_span.expand(1))
        seen = binary(g, "mul", seen, known, out=seen).reshape(len(queries), cells.size)
        with g.scope():
            viewers = g.op("sum_rows", cells.shape, g.dense(seen.transpose(1, 0)))
            g.copy(select(g, positive(g, viewers), cells, -1), cells)
        return [cells, _mask(g, seen)]

    def _own_cells(self, queries: range) -> Array:
        """[T, L]: the cell at each position of a query's sequence, or -1 if it is masked."""
        g, (sequence, in_span) = self._g, self._read_spans(queries)
        exists = within(g, sequence, 0, self.sequences)
        rows = as_ids(g, select(g, exists, sequence, 0)).reshape(len(queries))
        shape = len(queries), self._pages.shape[1]
        cells, known = self._cells_of(g.op("get_rows", shape, as_floats(g, self._pages), rows))
        seen = binary(g, "mul", binary(g, "mul", known, exists, out=known), in_span, out=known)
        return select(g, seen, cells, -1)

    def _read_spans(self, queries: range) -> tuple[Array, Array]:
        """Each query's sequence [T, 1], and which positions [T, L] are within its span."""
        g, spans = self._g, self._spans.part(0, queries.start, queries.stop)
        sequence, start, stop = (as_floats(g, spans.part(1, at, at + 1)) for at in range(3))
        middles = affine(g, arange(g, self.positions), 1, 0.5)
        after = binary(g, "sub", middles, start)
        after = unary(g, "step", after, out=after)
        with g.scope():
            before = binary(g, "sub", stop, middles)
            return sequence, binary(g, "mul", after, unary(g, "step", before, out=before), after)

    def _cells_of(self, pages: Array) -> tuple[Array, Array]:
        """For rows of the page table, each position's cell, and whether its page is in range."""
        g, size, shape = self._g, self._page_size, (pages.shape[0], self.positions)
        known = within(g, pages, 0, self._cells // size).expand(2)
        firsts = affine(g, select(g, known, pages.expand(2), 0), size)
        cells = binary(g, "add", firsts, arange(g, size))
        return cells.reshape(*shape), g.dense(known.broadcast(*cells.shape)).reshape(*shape)


def _mask(g: Builder, seen: Array) -> Array:
    """ggml's mask: an f16 zero where `seen` is 1, and -inf where it is 0."""
    mask = g.empty(f16, *seen.shape)
    with g.scope():
        less = affine(g, seen, 1, -1)
        return g.copy(binary(g, "div", less, seen, out=less), mask)


def _clear_unsafe(g: Builder, x: Array) -> Array:
    """Zero each row of [G, N, D] that a mask would not hide, and give [G, N] with 1 for those.

    Zero times infinity is NaN, and a GPU's matmul makes infinity of any value past f16's range.
    """
    rows, width = math.prod(x.shape[:2]), x.shape[2]
    flat, unsafe = x.reshape(rows, width), g.empty(f32, *x.shape[:2])
    with g.scope():
        if g.adapter.on_host:
            sums = unary(g, "abs", g.op("sum_rows", (rows,), flat))
            safe = unary(g, "step", affine(g, sums, -1, _LARGEST_SUM))
        else:
            fits = unary(g, "step", affine(g, unary(g, "abs", flat), -1, _PAST_F16))
            safe = within(g, g.op("sum_rows", (rows,), fits), width, width + 1)
        picks = as_ids(g, select(g, safe, arange(g, rows), rows))
        stage = g.empty(f32, rows + 1, width)
        g.copy(flat, stage.part(0, 0, rows))
        arithmetic.full(g, 0, stage.part(0, rows, rows + 1))
        g.op("get_rows", x.shape, stage, picks, out=x)
        return unary(g, "scale_bias", safe.reshape(*unsafe.shape), -1, 1, out=unsafe)


def _spoil(g: Builder, out: Array, mask: Array, unsafe: Array) -> None:
    """Make NaN of each head of [T, H, E] that sees a cleared row, or it would look plausible."""
    seen = g.cast(mask, f32)
    clean = within(g, matmul_arrays(g, unary(g, "exp", seen, out=seen), unsafe), 0, 1)
    one_or_nan = binary(g, "div", clean, clean).expand(2).expand(2)
    by_group = out.split(1, unsafe.shape[0])
    binary(g, "mul", by_group, one_or_nan, by_group)
