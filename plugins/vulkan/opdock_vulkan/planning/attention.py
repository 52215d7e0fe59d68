"""Attention: tiles of queries over splits of the positions, and then a merge of the splits."""

from opdock.dtypes import f32
from opdock_vulkan.planning.dispatch import (
    STRIP,
    Kernel,
    Plan,
    Table,
    UnsupportedError,
    ceil_div,
    cut,
    pieces,
    type_code,
    wide,
)

WIDEST_HEAD = 1024
LONGEST_SPLIT = 2048
MOST_SPLITS = 1 << 14

_THREADS = 64
_QUAD, _MOST_ROWS = 4, 16
_MOST_TILE_TOKENS = 8
"""Each may be of another sequence, which the workgroup then visits in turn."""
_STAGED_QUERIES = 4096
"""In elements. With all else, that is within 32 KiB of shared memory."""
_BUSY_GROUPS = 512
"""Enough to fill a large GPU."""
_PARTIALS_BYTES = 32 << 20


def attention(plan: Plan) -> None:
    step = plan.step
    (keys, values), (q, pages, spans), (out,) = step.tables, step.inputs, step.outputs
    (tokens, heads, key_width), value_width = q.shape, out.shape[2]
    (sequences, columns), page_size = pages.shape, step.attrs["page_size"]
    kv_heads, positions = keys[0].shape[1], columns * page_size
    if max(key_width, value_width) > WIDEST_HEAD:
        raise UnsupportedError(f"its kernel takes heads of up to {WIDEST_HEAD:,} elements")
    if positions > MOST_SPLITS * LONGEST_SPLIT:
        raise UnsupportedError(f"its kernel takes {MOST_SPLITS * LONGEST_SPLIT:,} positions")

    # Few sizes of shared memory, so that there are few pipelines.
    key_strips = max(8, 1 << (ceil_div(key_width, STRIP) - 1).bit_length())
    most_quads = min(
        _MOST_ROWS // _QUAD,
        _STAGED_QUERIES // (key_strips * STRIP * _QUAD),
        _THREADS // ceil_div(value_width, STRIP),
    )
    group_heads = heads // kv_heads
    tile_heads = min(group_heads, most_quads * _QUAD)
    # While decoding, each token is of another sequence, and so shares no cell with the next.
    together = min(tokens, _MOST_TILE_TOKENS) if tokens > sequences else 1
    tile_tokens = min(together, most_quads * _QUAD // tile_heads)
    quads = ceil_div(tile_tokens * tile_heads, _QUAD)
    head_tiles = kv_heads, ceil_div(group_heads, tile_heads)

    tiles = ceil_div(tokens, tile_tokens) * head_tiles[0] * head_tiles[1]
    split = min(LONGEST_SPLIT, _THREADS * ceil_div(positions * tiles + 1, _THREADS * _BUSY_GROUPS))
    splits = max(1, ceil_div(positions, split))

    token_bytes = f32.nbytes(heads * splits * (value_width + 2))
    fitting = min(_PARTIALS_BYTES, plan.abilities.max_buffer) // token_bytes
    pass_tokens = min(tokens, max(1, fitting - fitting % tile_tokens or fitting))
    space = plan.scratch(f32, pass_tokens, heads, splits, value_width + 2)

    kernel = Kernel.of(
        "attention",
        KEY_TYPE=type_code(keys[0]),
        VALUE_TYPE=type_code(values[0]),
        WIDE=wide(*keys, *values),
        QUADS=quads,
        MOST_KEY_STRIPS=key_strips,
    )
    for some in pieces(tokens, pass_tokens):
        token_tiles, partials = ceil_div(len(some), tile_tokens), cut(space, 0, range(len(some)))
        plan.add(
            kernel,
            token_tiles * head_tiles[0] * head_tiles[1] * splits,
            2 * quads * _QUAD * min(split, positions + _THREADS) * (key_width + value_width),
            keys=Table(keys),
            values=Table(values),
            q=cut(q, 0, some),
            pages=pages,
            spans=cut(spans, 0, some),
            partials=partials,
            grid=(token_tiles, *head_tiles, splits),
            tokens=len(some),
            tile_tokens=tile_tokens,
            group_heads=group_heads,
            tile_heads=tile_heads,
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
        merge = Kernel.of("attention_merge")
        plan.each(merge, result.shape, splits, partials=partials, result=result, splits=splits)
