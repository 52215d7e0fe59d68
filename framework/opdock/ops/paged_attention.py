"""Attention over a paged cache, for a ragged batch."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from opdock.dtypes import CACHE_TYPES, Array, f32, i32
from opdock.graph import Node
from opdock.ops.base import Known, Op, Table, rows_of
from opdock.ops.elementwise import DIVISION_ULPS, TANH_ULPS, binary, unary, where
from opdock.ops.movement import gather_rows
from opdock.ops.reductions import matmul, reduce
from opdock.ops.rowwise import softmax_range, softmax_shift, softmax_weights
from opdock.ops.sharding import ShardAxis, Sharding
from opdock.precision import TINY, Precision
from opdock.tensor import Tensor


class Attention(Op):
    """`out[t, h] = softmax(scale * K q[t, h]) V`, over the positions that query `t` sees.

    keys: table [cells, G, D]; values: table [cells, G, E], segmented alike, in whole pages,
        each of a float type, q8_0 or q4_0
    q: f32 [T, H, D], where head `h` reads KV head `h // (H / G)`; out: f32 [T, H, E]
    pages: i32 [S, P]. Position `p` of sequence `s` is cell `p % page_size` of page
        `pages[s, p // page_size]`, and page `n` starts at cell `n * page_size`.
    spans: i32 [T, 3], as `(s, start, stop)`. The query sees positions `start <= p < stop` of `s`.
    sinks: f32 [H], which a step has only if the call gives it

    Spans are the whole mask: causal attention stops after the query's own position, a sliding
    window raises `start`, and a bidirectional run shares one `stop`. A sequence, position or page
    out of range is masked, and a query that sees no cell gives zeros. A cell that is masked for a
    query may hold anything, even if another query of the step sees it. So a zero weight does not
    mask it, since zero times NaN is NaN.

    With a `softcap` c other than 0, each scaled score x becomes `c * tanh(x / c)`.

    A head's sink is one more score in the softmax of each of its queries. It is neither scaled nor
    capped, and its value is zeros. A device that lacks sinks must decline a step with four inputs.
    """

    name = "attention"
    additions: ClassVar = {"sinks": (1, 1)}
    optional_inputs: ClassVar = {"sinks": 3}
    narrow_since = (1, 0)
    compute_bound = True

    def __call__(
        self,
        keys: Table,
        values: Table,
        q: Tensor,
        pages: Tensor,
        spans: Tensor,
        sinks: Tensor | None = None,
        *,
        page_size: int,
        scale: float,
        softcap: float = 0.0,
        out: Tensor | None = None,
    ) -> Tensor:
        keys = self.table("keys", keys, *CACHE_TYPES, ranks=(3,))
        values = self.table("values", values, *CACHE_TYPES, ranks=(3,))
        tokens, heads, width = self.operand("q", q, f32, ranks=(3,)).shape
        self.operand("pages", pages, i32, ranks=(2,))
        page_size = self.count("page_size", page_size, 1, 2**20)
        _, groups, key_width = keys[0].shape
        if self.operand("spans", spans, i32).shape != (tokens, 3):
            self.fail(f"spans must be i32[{tokens}, 3], not {spans}")
        if [x.shape[:2] for x in keys] != [x.shape[:2] for x in values]:
            self.fail(f"keys {keys} and values {values} must have the same cells and heads")
        if key_width != width or (heads % groups if groups else heads):
            self.fail(f"q {q} needs the keys' width and a multiple of their heads, {keys[0]}")
        if any(segment.shape[0] % page_size for segment in keys):
            self.fail(f"the segments {keys} are not whole pages of {page_size} cells")
        if max(sum(x.shape[0] for x in keys), pages.shape[1] * page_size) >= 2**31:
            self.fail("cells and positions must fit in i32")
        if sinks is not None and self.operand("sinks", sinks, f32).shape != (heads,):
            self.fail(f"sinks must be f32[{heads}], one for each head of q, not {sinks}")
        return self.emit(
            [q, pages, spans] if sinks is None else [q, pages, spans, sinks],
            f32,
            (tokens, heads, values[0].shape[2]),
            out,
            tables=[keys, values],
            page_size=page_size,
            scale=self.number("scale", scale, 1e-30),
            softcap=self.number("softcap", softcap, 1e-30) if softcap else 0.0,
        )

    def reference(self, *operands: Array, page_size: int, scale: float, softcap: float) -> Array:
        out = _zeros(*operands)
        for token, q, k, v, sinks in _queries(*operands, page_size=page_size):
            weights = softmax_weights(_joined(_capped(scale * q @ k.mT, softcap), sinks))
            out[token] = (weights[..., : k.shape[1]] @ v).reshape(out.shape[1:])
        return out

    def bound(
        self, precision: Precision, *operands: Array, page_size: int, scale: float, softcap: float
    ) -> Array:
        out, reciprocal = _zeros(*operands), precision.approximation("reciprocal").relative
        of_tanh = (TANH_ULPS + 4) * precision.ulp + precision.function_error("tanh", np.ones(()))
        for token, q, k, v, sinks in _queries(*operands, page_size=page_size):
            raw = scale * q @ k.mT
            scores = _joined(_capped(raw, softcap), sinks)
            # A kernel may scale q, or the scores, and may fold log2(e) into the scale.
            error = np.maximum(
                scale * precision.product_error(q, k), precision.product_error(scale * q, k)
            )
            error += (4 * precision.ulp + reciprocal) * abs(raw) + softcap * of_tanh
            error = _joined(error, 4 * precision.ulp * abs(sinks) + precision.operand_error(sinks))
            every = *softmax_range(precision, scores, error), softmax_weights(scores)
            low, high, weights = (each[..., : k.shape[1]] for each in every)
            shift = np.maximum(high - weights, weights - low) + TINY
            rescalings = 2 * scores.shape[2] + DIVISION_ULPS
            of_rescaling = (precision.roundings(rescalings) + reciprocal) * high
            total = (shift + of_rescaling) @ abs(v) + precision.product_error(high, v.mT)
            out[token] = total.reshape(out.shape[1:])
        return out

    def decompose(
        self,
        keys: Sequence[Tensor],
        values: Sequence[Tensor],
        q: Tensor,
        pages: Tensor,
        spans: Tensor,
        sinks: Tensor | None = None,
        *,
        out: Tensor,
        tile_bytes: int,
        page_size: int,
        **attrs: Any,
    ) -> None:
        """Each query gathers its own cells, with masked ones out of range, so that none can leak.

        Temporaries stay within `tile_bytes`, down to a tile of one query and one page.
        """
        tokens, heads, width = q.shape
        page_bytes = 4 * page_size * max(heads, keys[0].shape[1] * max(width, out.shape[2]))
        tile_pages = max(1, min(pages.shape[1], tile_bytes // page_bytes))
        tile_tokens = max(1, tile_bytes // (page_bytes * tile_pages))
        page_count = sum(segment.shape[0] for segment in keys) // page_size
        for first in range(0, tokens, tile_tokens):
            rows = slice(first, first + tile_tokens)
            tiles = (
                _cells(pages, spans[rows], slice(at, at + tile_pages), page_size, page_count)
                for at in range(0, max(1, pages.shape[1]), tile_pages)
            )
            _attend(keys, values, q[rows], sinks, tiles, out[rows], **attrs)

    def flops(self, call: Node, known: Known) -> int:
        """Those of its two matmuls, over the positions that each query sees."""
        (_, heads, width), spans = call.inputs[0].shape, _spans(call, known)
        seen = int((spans[:, 2] - spans[:, 1]).sum())
        return 2 * seen * heads * (width + call.outputs[0].shape[2])

    def table_rows(self, call: Node, known: Known) -> int:
        """A position counts once, however many queries of its sequence see it."""
        rows, reached = 0, dict[int, int]()
        for sequence, start, stop in sorted(_spans(call, known).tolist()):
            before = max(start, reached.get(sequence, 0))
            reached[sequence] = max(before, stop)
            rows += reached[sequence] - before
        return min(rows, rows_of(call.tables[0]))

    def sharding(
        self, axis: int, /, keys: Sequence[Tensor], values: object, *inputs: Tensor, **_: Any
    ) -> Sharding:
        """Shard by query heads. Devices that split a KV head's queries each hold a copy of it."""
        kv = ShardAxis(1, group=inputs[0].shape[1] // keys[0].shape[1], replicable=True)
        return Sharding([kv, kv, *(1, None, None, 0)[: len(inputs)]], 1)


def _spans(call: Node, known: Known) -> Array:
    """Those that see a position, cut to the page table. An unknown span is a whole row of it."""
    pages, given = call.inputs[1:3]
    sequences, positions = pages.shape[0], pages.shape[1] * call.attrs["page_size"]
    if (values := known(given)) is None:
        values = np.array([(at % max(1, sequences), 0, positions) for at in range(given.shape[0])])
    spans = values.reshape(-1, 3).astype(np.int64)
    spans[:, 1:] = spans[:, 1:].clip(0, positions)
    seeing: Array = spans[
        (spans[:, 0] >= 0) & (spans[:, 0] < sequences) & (spans[:, 1] < spans[:, 2])
    ]
    return seeing


def _zeros(keys: Array, values: Array, q: Array, *_: Array) -> Array:
    return np.zeros((*q.shape[:2], values.shape[2]))


def _capped(scores: Array, softcap: float) -> Array:
    return softcap * np.tanh(scores / softcap) if softcap else scores


def _joined(of_cells: Array, of_sinks: Array) -> Array:
    return np.concatenate([of_cells, of_sinks], axis=-1) if of_sinks.size else of_cells


def _queries(
    keys: Array, values: Array, q: Array, pages: Array, spans: Array, *sinks: Array, page_size: int
) -> Iterator[tuple[int, Array, Array, Array, Array]]:
    """For each query that sees N > 0 cells: its index, q [G, H/G, D], k [G, N, D], v [G, N, E].

    The last item is the sinks, as [G, H/G, 1], or as [G, H/G, 0] if there are none.
    """
    groups = keys.shape[1]
    for token in np.flatnonzero((spans[:, 0] >= 0) & (spans[:, 0] < len(pages)) & (groups > 0)):
        sequence, start, stop = spans[token]
        positions = np.arange(max(start, 0), min(stop, pages.shape[1] * page_size))
        cells = pages[sequence, positions // page_size] * page_size + positions % page_size
        cells = cells[(cells >= 0) & (cells < len(keys))]
        if len(cells):
            grouped = q[token].reshape(groups, q.shape[1] // groups, q.shape[2])
            k, v = keys[cells].swapaxes(0, 1), values[cells].swapaxes(0, 1)
            yield int(token), grouped, k, v, np.reshape(sinks, (*grouped.shape[:2], len(sinks)))


def _cells(pages: Tensor, spans: Tensor, columns: slice, page_size: int, page_count: int) -> Tensor:
    """i32 [T, N]: the cell at each position of these columns of the page table, or -1 if masked."""
    graph = pages.graph
    # An unknown sequence gathers zeros, which the shift turns into pages out of range.
    page = (gather_rows(pages[:, columns] + 1, spans[:, 0]) - 1)[:, :, None]
    tokens, count, _ = page.shape
    position = (graph.arange(count * page_size) + columns.start * page_size).reshape(
        count, page_size
    )
    seen = binary("le", spans[:, 1:2, None], position) * binary("lt", position, spans[:, 2:, None])
    seen = seen * (binary("le", 0, page) * binary("lt", page, page_count))
    cells = where(seen, page * page_size + graph.arange(page_size), -1)
    return cells.reshape(tokens, count * page_size)


def _attend(
    keys: Sequence[Tensor],
    values: Sequence[Tensor],
    q: Tensor,
    sinks: Tensor | None,
    tiles: Iterator[Tensor],
    out: Tensor,
    *,
    scale: float,
    softcap: float,
) -> None:
    """An online softmax over tiles of cells."""
    tokens, heads, width = q.shape
    groups = keys[0].shape[1]
    q = q.reshape(tokens, groups, heads // groups, width)
    top, total, mixed = (q.graph.constant(start) for start in (-np.inf, 0.0, 0.0))
    if sinks is not None:
        top, total = sinks.reshape(groups, heads // groups, 1), q.graph.constant(1.0)
    for cells in tiles:
        k, v = (
            gather_rows(table, cells.reshape(cells.size)).reshape(*cells.shape, *table[0].shape[1:])
            for table in (keys, values)
        )
        scores = matmul(q, k.transpose(0, 2, 1, 3)) * scale  # [T, G, H/G, N]
        if softcap:
            scores = unary("tanh", scores / softcap) * softcap
        scores = where(binary("le", 0, cells)[:, None, None], scores, -np.inf)
        before, top = top, binary("max", top, reduce("max", scores))
        shift = softmax_shift(top)
        powers, decay = unary("exp", scores - shift), unary("exp", before - shift)
        total = total * decay + reduce("sum", powers)
        mixed = mixed * decay + matmul(powers, v.transpose(0, 2, 3, 1))
    binary("div", mixed, binary("max", total, 0.5), out=out.reshape(*mixed.shape))


attention = Attention()
