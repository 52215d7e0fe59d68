"""Attention: tiles of queries over splits of the positions, and then a merge of the splits.

Shapes give only the most splits. Each tile's real span is divided among as many as it needs.
"""

from dataclasses import dataclass
from typing import NamedTuple

from opdock.backend import Precision, View
from opdock.dtypes import f32, i32
from opdock_vulkan.planning.dispatch import (
    MOST_TURNS,
    OCTET,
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

_PARTIALS_BYTES = 32 << 20
_MOST_BUSY_SPLITS = 64
"""More would cost the merge as much as they save."""
_FEW_TOKENS = 4

# attention.comp
_CELLS = 64
"""The number of cache cells that a workgroup visits at once, one for each thread."""
_QUAD, _MOST_QUADS = 4, 4
_STAGED_QUERIES = 4096
"""The most query elements in shared memory, so that a workgroup needs at most 32 KiB in all."""
_BUSY_GROUPS = 1024
"""The number of workgroups that fills a large GPU."""
_SLOWNESS = 4
"""The cost of a multiply-add here, relative to one in a tiled matmul, which shares more loads."""

# attention_f16.comp
_FLASH_ROWS = 64
_FLASH_WIDTHS = 64, 80, 96, 128, 192, 256
"""Heads are padded to one of these, so that there are few pipelines."""
_NARROWEST_FLASH_KEY = 40
_WIDEST_PART = 128
"""Wider values would not fit in registers, so several workgroups each mix a part of them."""
_FLASH_BUSY_GROUPS = 256
_SHORTEST_FLASH_SPLIT = 256
"""A shorter one would spend most of its time on loading its queries and storing its mixes."""


class _Tile(NamedTuple):
    """The queries of one workgroup."""

    tokens: int
    heads: int

    @classmethod
    def of(cls, rows: int, tokens: int, heads: int) -> "_Tile":
        return cls(min(tokens, max(1, rows // heads)), min(heads, rows))


@dataclass(frozen=True, kw_only=True)
class _Method:
    """A kernel of attending.glsl, and how its work is shared out."""

    kernel: Kernel
    tile: _Tile
    part_width: int
    busy_groups: int
    shortest_split: int
    longest_split: int
    position_work: int
    """What a position of its split costs a workgroup that is not idle."""


def attention(plan: Plan) -> None:
    step = plan.step
    (keys, values), (q, pages, spans, *sinks), (out,) = step.tables, step.inputs, step.outputs
    (tokens, heads, key_width), value_width = q.shape, out.shape[2]
    (sequences, columns), page_size = pages.shape, step.attrs["page_size"]
    kv_heads, positions = keys[0].shape[1], columns * page_size
    if max(key_width, value_width) > WIDEST_HEAD:
        raise UnsupportedError(f"its kernel takes heads of up to {WIDEST_HEAD:,} elements")

    # While decoding, each token is of another sequence, and so shares no cell with the next.
    sharing = tokens if tokens > max(sequences, _FEW_TOKENS) else 1
    group_heads = heads // kv_heads
    method = _flash(plan, sharing, group_heads) or _plain(plan, sharing, group_heads)
    tile, parts = method.tile, ceil_div(value_width, method.part_width)
    head_tiles = ceil_div(group_heads, tile.heads)
    head_groups, turns = kv_heads * head_tiles * parts, _turns(plan, tile)

    busy = ceil_div(method.busy_groups, ceil_div(tokens, tile.tokens) * head_groups)
    wanted = min(busy, _MOST_BUSY_SPLITS, ceil_div(positions, method.shortest_split))
    splits = max(1, wanted, ceil_div(positions, method.longest_split))
    if splits > MOST_TURNS // 2:
        most = method.longest_split * MOST_TURNS // 2
        raise UnsupportedError(f"its kernel takes up to {most:,} positions here")
    split = max(ceil_div(positions, splits), method.shortest_split)

    token_bytes = f32.nbytes(heads * splits * (value_width + 2 * parts) + 1)
    fitting = min(_PARTIALS_BYTES, plan.abilities.max_buffer // 2) // token_bytes
    pass_tokens = min(tokens, max(1, fitting - fitting % tile.tokens or fitting))
    spaces = {
        "mixes": plan.scratch(f32, pass_tokens, heads, splits, value_width),
        "softmaxes": plan.scratch(f32, pass_tokens, heads, splits, 2 * parts),
        "used_splits": plan.scratch(i32, pass_tokens),
    }
    int8 = plan.take_int8_output(token_size := heads * value_width)

    for some in pieces(tokens, pass_tokens):
        token_tiles = ceil_div(len(some), tile.tokens)
        # A sequence's tokens are adjacent in a model's batch, so few tiles have a second sequence.
        active = min(token_tiles * turns, token_tiles + max(0, sequences - 1))
        partials = {name: cut(view, 0, range(len(some))) for name, view in spaces.items()}
        plan.add(
            method.kernel,
            splits * head_groups * turns * token_tiles,
            ceil_div(split * method.position_work * active, token_tiles * turns),
            keys=Table(keys),
            values=Table(values),
            q=cut(q, 0, some),
            pages=pages,
            spans=cut(spans, 0, some),
            **partials,
            grid=(splits, head_groups, turns, token_tiles),
            head_grid=(kv_heads, head_tiles, parts),
            tokens=len(some),
            tile_tokens=tile.tokens,
            group_heads=group_heads,
            tile_heads=tile.heads,
            key_width=key_width,
            value_width=value_width,
            sequences=sequences,
            positions=positions,
            page_size=page_size,
            page_count=sum(segment.shape[0] for segment in keys) // page_size,
            shortest_split=method.shortest_split,
            scale=float(step.attrs["scale"]),
            softcap=float(step.attrs["softcap"]),
        )
        result, elements = cut(out, 0, some), range(some.start * token_size, some.stop * token_size)
        plan.each(
            Kernel.of("attention_merge", HAS_SINKS=bool(sinks), QUANTIZES=bool(int8)),
            result.shape,
            splits,
            **partials,
            sinks=sinks[0] if sinks else q,  # An unused binding still needs a buffer.
            result=result,
            **(int8.cut(-1, elements).arguments if int8 else {}),
            part_width=method.part_width,
        )


def _plain(plan: Plan, tokens: int, heads: int) -> _Method:
    keys, values = plan.step.tables
    key_width, value_width, loads_wide = keys[0].shape[2], values[0].shape[2], wide(*keys, *values)
    key_strips = max(8, power_of_two(ceil_div(key_width, STRIP)))
    part_width = min(value_width, _CELLS * OCTET)
    value_octets = ceil_div(part_width, OCTET)
    # The tile must fit shared memory, and have a thread for each quad and octet of values.
    staged = _STAGED_QUERIES // (key_strips * STRIP * _QUAD)
    most_quads = min(_MOST_QUADS, staged, _CELLS // power_of_two(value_octets))
    tile = _Tile.of(_QUAD * most_quads, tokens, heads)
    quads = power_of_two(ceil_div(tile.tokens * tile.heads, _QUAD))

    value_loads = ceil_div(_CELLS, _CELLS // (value_octets * quads))
    visit_turns = key_strips * (1 if loads_wide else STRIP) + value_loads + _CELLS * quads
    work = _SLOWNESS * quads * _QUAD * (key_width + part_width)
    # Most turns are idle, but any may not be. A submission should fill the device all the same.
    fitting = _unit_work(plan) // (work * _CELLS * _turns(plan, tile))
    return _Method(
        kernel=Kernel.of(
            "attention",
            **_types(keys, values),
            WIDE=loads_wide,
            QUADS=quads,
            MOST_KEY_STRIPS=key_strips,
        ),
        tile=tile,
        part_width=part_width,
        busy_groups=_BUSY_GROUPS,
        shortest_split=_CELLS,
        longest_split=_CELLS * max(1, min(fitting, MOST_TURNS // visit_turns)),
        position_work=work,
    )


def _flash(plan: Plan, tokens: int, heads: int) -> _Method | None:
    """The kernel on cooperative matrices, if it suits the step. That sets the plan's precision."""
    (keys, values), abilities = plan.step.tables, plan.abilities
    key_width, value_width = keys[0].shape[2], values[0].shape[2]
    if not (
        abilities.matrix_shape
        and tokens > 1
        and key_width >= _NARROWEST_FLASH_KEY
        and max(key_width, value_width) <= _FLASH_WIDTHS[-1]
        and wide(*keys, *values, plan.step.inputs[0], unit=OCTET)
    ):
        return None
    plan.precision = Precision("f16")
    parts = ceil_div(value_width, _WIDEST_PART)
    padded_key, part_width = _padded(key_width), _padded(ceil_div(value_width, parts))
    cells = 32 if padded_key <= _WIDEST_PART else 16  # For 32 KiB of shared memory.
    kernel = Kernel.of(
        "attention_f16",
        **_types(keys, values),
        **dict(zip("MNK", abilities.matrix_shape, strict=True)),
        THREADS=_FLASH_ROWS // abilities.matrix_shape[0] * abilities.subgroup_size,
        KEY_WIDTH=padded_key,
        PART_WIDTH=part_width,
        CELLS=cells,
    )
    tile, work = _Tile.of(_FLASH_ROWS, tokens, heads), _FLASH_ROWS * (padded_key + part_width)
    return _Method(
        kernel=kernel,
        tile=tile,
        part_width=part_width,
        busy_groups=_FLASH_BUSY_GROUPS,
        shortest_split=_SHORTEST_FLASH_SPLIT,
        # A compute unit runs two workgroups at once.
        longest_split=max(_SHORTEST_FLASH_SPLIT, _unit_work(plan) // (2 * work)),
        position_work=work,
    )


def _turns(plan: Plan, tile: _Tile) -> int:
    """The most sequences in a tile. Each has a workgroup of its own."""
    return max(1, min(tile.tokens, plan.step.inputs[1].shape[0]))


def _unit_work(plan: Plan) -> int:
    """One compute unit's part of a submission, within which a workgroup must fit."""
    return plan.abilities.submission_work // plan.abilities.compute_units


def _types(keys: tuple[View, ...], values: tuple[View, ...]) -> dict[str, int]:
    return {"KEY_TYPE": type_id(keys[0]), "VALUE_TYPE": type_id(values[0])}


def _padded(width: int) -> int:
    return next(size for size in _FLASH_WIDTHS if size >= width)
