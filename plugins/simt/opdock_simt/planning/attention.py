"""`attention`: a launch for each window of the tables, and then `join_splits`.

Shapes do not say how long the contexts are, so the kernels split them. Planning gives them spare
blocks and places for that, as `kernels/splits.h` describes.
"""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from opdock.backend import Precision, Step, Supported, View
from opdock.dtypes import f16, f32
from opdock_simt.planning import activations
from opdock_simt.planning.arguments import aligned, ceil_div, grid, threads, windows
from opdock_simt.runtime import Launch, Limits
from opdock_simt.source import THREADS, Kernel

_DECODE_ROWS, _F32_ROWS, _FLASH_ROWS = (4, 8), 32, 64
_DECODE_QUERIES = 2048
"""The elements of queries that `attention_decode.c` has room for."""
_OCTET = 8
_SMALLEST_FLASH = 33
_FEWEST_SPLITS, _MOST_SPLITS = 4, 128
"""The range of the number of splits that a lone long context gets."""
_PAIR_BYTES = 8
"""The size of a bundle's `Division`, and of a split's two totals."""


def _defines(rows: int, shortest_split: int, **more: int) -> tuple[tuple[str, int], ...]:
    return ("ROWS", rows), ("SHORTEST_SPLIT", shortest_split), *more.items()


DECODE = {
    (rows, halves): Kernel(
        "attention_decode", _defines(rows, 64, F16=int(halves)), 3 + halves - (rows > 4)
    )
    for rows in _DECODE_ROWS
    for halves in (True, False)
}
"""By the rows of a block, and whether both tables are f16."""
IN_F32 = {
    width: Kernel("attention_f32", _defines(_F32_ROWS, 128, WIDTH=width))
    for width in (64, 128, 256)
}
"""By the columns of a slab."""
FLASH = {
    size: Kernel("attention_flash", _defines(_FLASH_ROWS, 256, SIZE=size), matrix_units=True)
    for size in (64, 80, 128, 256)
}
"""By the largest head that each takes."""
JOIN = Kernel("join_splits")

TILED = *DECODE.values(), *IN_F32.values(), *FLASH.values()
KERNELS = *TILED, JOIN


@dataclass(frozen=True)
class _Splits:
    """A step's kernel, and the fields of the kernels' struct of this name."""

    kernel: Kernel
    tokens: int
    heads: int
    width: int
    slabs: int
    bundle: int
    spare: int
    split_blocks: int
    """The blocks that one split of one bundle takes."""

    @classmethod
    def of(cls, step: Step, limits: Limits) -> "_Splits":
        (tokens, heads, width), kernel = step.outputs[0].shape, _kernel(step, limits)
        defines, group = dict(kernel.defines), _group(step)
        rows, slabs = int(defines["ROWS"]), ceil_div(width, int(defines.get("WIDTH", width)))
        bundle = 1 if _is_decode(step, limits) else max(1, min(tokens, rows // group))
        blocks = heads // group * ceil_div(group, rows) * slabs
        filling = kernel.resident * limits.processors // blocks
        positions = step.inputs[1].shape[1] * step.attrs["page_size"]
        possible = tokens * ceil_div(max(positions, 1), int(defines["SHORTEST_SPLIT"]))
        splits = min(max(filling, _FEWEST_SPLITS), _MOST_SPLITS, possible)
        spare = (splits - 1) // ceil_div(tokens, bundle * THREADS)
        return cls(kernel, tokens, heads, width, slabs, bundle, spare, blocks)

    @property
    def bundles(self) -> int:
        return ceil_div(self.tokens, self.bundle)

    @property
    def all_spare(self) -> int:
        return self.spare * ceil_div(self.bundles, THREADS)

    @property
    def offsets(self) -> tuple[int, int, int]:
        """Where the workspace has its totals, its sums and its end."""
        spare_rows = self.all_spare * self.bundle * self.heads
        totals = _PAIR_BYTES * self.bundles
        sums = totals + _PAIR_BYTES * (self.tokens * self.heads + spare_rows) * self.slabs
        return totals, sums, sums + f32.nbytes(spare_rows * self.width)

    def packed(self) -> bytes:
        sizes = self.tokens, self.heads, self.width, self.slabs, self.bundle, self.spare
        return struct.pack("=2q6i", *self.offsets[:2], *sizes)


def terms(step: Step, limits: Limits) -> Supported:
    splits = _Splits.of(step, limits)
    precision = Precision("f16" if splits.kernel.matrix_units else "f32")
    return Supported(precision=precision, workspace=splits.offsets[-1])


def attention(step: Step, limits: Limits, matmul: Step | None = None) -> Iterator[Launch]:
    """Given a `matmul` of its result, it also makes that one's int8 activations."""
    splits, (q, pages, spans, *sinks), (out,) = _Splits.of(step, limits), step.inputs, step.outputs
    space, layout = step.workspace, splits.packed()
    assert space
    blocks = (splits.bundles + splits.all_spare) * splits.split_blocks
    sizes = _group(step), q.shape[2], *pages.shape, step.attrs["page_size"]
    for at, tables in enumerate(windows(*step.tables)):
        settings = struct.pack("=6i2f", *sizes, at > 0, step.attrs["scale"], step.attrs["softcap"])
        yield grid(splits.kernel, blocks, *tables, q, pages, spans, out, space, layout, settings)
    given = sinks[0] if sinks else space  # Without sinks, that is unread.
    quantized, depth = activations.target(matmul, out)
    views = space, given, out, quantized
    yield threads(JOIN, math.prod(out.shape), *views, layout, depth, bool(sinks))


def _group(step: Step) -> int:
    return step.outputs[0].shape[1] // step.tables[0][0].shape[1]


def _is_decode(step: Step, limits: Limits) -> bool:
    """Whether a block takes one token. With a token for each sequence, a second gains nothing."""
    tokens, sequences = step.outputs[0].shape[0], step.inputs[1].shape[0]
    return tokens <= (sequences if limits.matrix_unit else 2 * sequences)


def _in_octets(view: View) -> bool:
    """Whether `kernels/octets.h` can read its rows."""
    return view.dtype.block > 1 or (aligned(view) and view.shape[2] % _OCTET == 0)


def _kernel(step: Step, limits: Limits) -> Kernel:
    (few, many), q, (out,) = _DECODE_ROWS, step.inputs[0], step.outputs
    group, size, decode = _group(step), max(q.shape[2], out.shape[2]), _is_decode(step, limits)
    segments = [segment for table in step.tables for segment in table]
    if all(map(_in_octets, segments)):
        suits_flash = _SMALLEST_FLASH <= size <= max(FLASH) and aligned(q) and out.strides[2] == 1
        # A large group is too much arithmetic for plain cores to keep up with memory.
        if limits.matrix_unit and suits_flash and (group > many or not decode):
            return FLASH[min(each for each in FLASH if each >= size)]
        if decode and few * size <= _DECODE_QUERIES:
            rows = many if group > few and many * size <= _DECODE_QUERIES else few
            return DECODE[rows, all(segment.dtype is f16 for segment in segments)]
    return IN_F32[min((each for each in IN_F32 if each >= out.shape[2]), default=max(IN_F32))]
