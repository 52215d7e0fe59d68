"""Attention: tiles of queries over splits of the positions, and then a merge of the splits."""

from typing import NamedTuple

from opdock.dtypes import f32
from opdock_vulkan.planning.dispatch import (
    MOST_TURNS,
    STRIP,
    Kernel,
    Plan,
    Table,
    UnsupportedError,
    ceil_div,
    cut,
    pieces,
    power_of_two,
    type_id,
    wide,
)

WIDEST_HEAD = 1024

_CELLS = 64
"""The number of cache cells that a workgroup visits at once, one for each thread."""
_QUAD, _MOST_QUADS = 4, 4
_STAGED_QUERIES = 4096
"""The most query elements in shared memory, so that a workgroup needs at most 32 KiB in all."""
_BUSY_GROUPS = 512
"""The number of workgroups that fills a large GPU."""
_MOST_VISITS = 64
_PARTIALS_BYTES = 32 << 20
_SLOWNESS = 4
"""The cost of a multiply-add here, relative to one in a tiled matmul, which shares more loads."""


class _Tile(NamedTuple):
    """The queries of one workgroup."""

    tokens: int
    heads: int

    @property
    def quads(self) -> int:
        return power_of_two(ceil_div(self.tokens * self.heads, _QUAD))


def attention(plan: Plan) -> None:
    step = plan.step
    (keys, values), (q, pages, spans, *sinks), (out,) = step.tables, step.inputs, step.outputs
    (tokens, heads, key_width), value_width = q.shape, out.shape[2]
    (sequences, columns), page_size = pages.shape, step.attrs["page_size"]
    kv_heads, positions, loads_wide = keys[0].shape[1], columns * page_size, wide(*keys, *values)
    if max(key_width, value_width) > WIDEST_HEAD:
        raise UnsupportedError(f"its kernel takes heads of up to {WIDEST_HEAD:,} elements")

    key_strips = max(8, power_of_two(ceil_div(key_width, STRIP)))
    value_strips, group_heads = ceil_div(value_width, STRIP), heads // kv_heads
    # While decoding, each token is of another sequence, and so shares no cell with the next.
    tile = _tile(tokens if tokens > sequences else 1, group_heads, key_strips, value_strips)
    head_tiles = ceil_div(group_heads, tile.heads)

    # A split is short enough to keep the GPU busy, and for the threads of a tile that visits each
    # of its sequences in turn. A workgroup must also fit one compute unit's part of a submission.
    tiles = ceil_div(tokens, tile.tokens) * kv_heads * head_tiles
    busy_visits = ceil_div(positions * tiles, _CELLS * _BUSY_GROUPS)
    shares = _CELLS // (value_strips * tile.quads)
    loads = key_strips + ceil_div(_CELLS, shares)
    visit_turns = loads * (1 if loads_wide else STRIP) + _CELLS // 2
    tile_sequences = max(1, min(tile.tokens, sequences))
    short_visits = MOST_TURNS // (visit_turns * tile_sequences)
    visit_work = _SLOWNESS * tile.quads * _QUAD * _CELLS * (key_width + value_width)
    unit_work = plan.abilities.submission_work // plan.abilities.compute_units
    fitting_visits = unit_work // (visit_work * tile_sequences)
    visits = max(1, min(busy_visits, short_visits, fitting_visits, _MOST_VISITS))
    split = _CELLS * visits
    if (splits := max(1, ceil_div(positions, split))) > MOST_TURNS // 2:
        raise UnsupportedError(f"its kernel takes up to {split * MOST_TURNS // 2:,} positions here")

    token_bytes = f32.nbytes(heads * splits * (value_width + 2))
    fitting = min(_PARTIALS_BYTES, plan.abilities.max_buffer) // token_bytes
    pass_tokens = min(tokens, max(1, fitting - fitting % tile.tokens or fitting))
    space = plan.scratch(f32, pass_tokens, heads, splits, value_width + 2)

    kernel = Kernel.of(
        "attention",
        KEY_TYPE=type_id(keys[0]),
        VALUE_TYPE=type_id(values[0]),
        WIDE=loads_wide,
        QUADS=tile.quads,
        MOST_KEY_STRIPS=key_strips,
    )
    for some in pieces(tokens, pass_tokens):
        token_tiles, partials = ceil_div(len(some), tile.tokens), cut(space, 0, range(len(some)))
        plan.add(
            kernel,
            token_tiles * kv_heads * head_tiles * splits,
            tile_sequences * visits * visit_work,
            keys=Table(keys),
            values=Table(values),
            q=cut(q, 0, some),
            pages=pages,
            spans=cut(spans, 0, some),
            partials=partials,
            grid=(token_tiles, kv_heads, head_tiles, splits),
            tokens=len(some),
            tile_tokens=tile.tokens,
            group_heads=group_heads,
            tile_heads=tile.heads,
            key_width=key_width,
            value_width=value_width,
            sequences=sequences,
            positions=positions,
            split_positions=split,
            page_size=page_size,
            page_count=sum(segment.shape[0] for segment in keys) // page_size,
            scale=float(step.attrs["scale"]),
            softcap=float(step.attrs["softcap"]),
        )
        result = cut(out, 0, some)
        plan.each(
            Kernel.of("attention_merge", HAS_SINKS=bool(sinks)),
            result.shape,
            splits,
            partials=partials,
            sinks=sinks[0] if sinks else partials,  # An unused binding still needs a buffer.
            result=result,
            splits=splits,
        )


def _tile(tokens: int, heads: int, key_strips: int, value_strips: int) -> _Tile:
    """The largest tile that fits shared memory, with a thread for each quad and strip of values."""
    staged = _STAGED_QUERIES // (key_strips * STRIP * _QUAD)
    rows = _QUAD * min(_MOST_QUADS, staged, _CELLS // power_of_two(value_strips))
    return _Tile(min(tokens, max(1, rows // heads)), min(heads, rows))
