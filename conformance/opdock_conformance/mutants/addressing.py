"""Mutants that read or write the wrong bytes."""

from dataclasses import replace

import numpy as np

from opdock import DeviceError, dtypes, ops
from opdock.backend import Array, Step
from opdock_conformance.interpreter import Interpreter, bytes_of, evaluate, execute, load, store
from opdock_conformance.mutants.base import STORED, kernel, mutant, offsets, packed, peek, poke

_GRID = 65535


def _round_up(extent: int, tile: int) -> int:
    return -(-extent // tile) * tile


@kernel("tails: a matvec stores a whole tile", ops.matmul, "ops/matmul *")
def whole_tile_stored(step: Step) -> None:
    *outer, rows, columns = (out := step.outputs[0]).shape
    if rows == 1:
        tile = replace(out, shape=(*outer, 1, _round_up(columns, 128)))
        poke(tile, offsets(tile), np.zeros(tile.shape))


@kernel("tails: a matmul reads a whole tile", ops.matmul, "ops/matmul *")
def whole_tile_read(step: Step) -> Array | None:
    if step.inputs[1].dtype.block > 1:
        return None
    tiles = (replace(x, shape=(*x.shape[:-1], _round_up(x.shape[-1], 32))) for x in step.inputs)
    return step.op.evaluate([peek(x, offsets(x)) for x in tiles], {})[0]


@kernel("tails: one type's path for large weights drops the last rows", ops.matmul, "*matmul q6_k")
def last_rows_dropped(step: Step) -> Array | None:
    b, out = step.inputs[1], step.outputs[0]
    if b.dtype is not dtypes.named("q6_k") or b.shape[-2] < 512:
        return None
    return np.where(np.arange(b.shape[-2]) < b.shape[-2] // 128 * 128, evaluate(step)[0], load(out))


@kernel("views: partial rotation copies the rest as if it were packed", ops.rope)
def rest_copied_packed(step: Step) -> Array:
    (x, cos, _), (result,) = step.inputs, evaluate(step)
    return np.where(np.arange(x.shape[-1]) < 2 * cos.shape[1], result, peek(x, packed(x)))


@kernel("views: rotation in place writes as if it were packed", ops.rope)
def written_packed(step: Step) -> Array | None:
    if (out := step.outputs[0]) != step.inputs[0]:
        return None
    poke(out, packed(out), evaluate(step)[0])
    return STORED


@kernel("alignment: a gather rounds its ids' offset down", ops.gather_rows, "ops/gather_rows *")
def offset_rounded(step: Step) -> Array:
    (ids,) = step.inputs
    return evaluate(replace(step, inputs=(replace(ids, offset=ids.offset // 64 * 64),)))[0]


@mutant("index width: element offsets wrap at 2^31", "limits/far *")
class NarrowElements(Interpreter):
    def execute(self, step: Step) -> None:
        operands = step.load(bytes_of)
        for at, x in enumerate(step.inputs, len(step.tables)):
            if x.dtype.block == 1 and x.end - x.offset >= x.dtype.nbytes(2**31):
                operands[at] = peek(x, offsets(x).astype(np.int32).astype(np.int64))
        step.store(bytes_of, step.op.evaluate(operands, step.attrs))


@kernel("index width: a copy's byte offsets wrap at 2^31", ops.copy, "limits/far copy")
def narrow_bytes(step: Step) -> Array | None:
    if (x := step.inputs[0]).dtype.block > 1 or x.end - x.offset < 2**31:
        return None
    return peek(x, offsets(x) % (2**31 // x.dtype.block_bytes))


@kernel("launch limits: a strided copy stops after 65,535 rows", ops.copy, "limits/long copy")
def rows_past_the_grid(step: Step) -> Array | None:
    (x,), (out,) = step.inputs, step.outputs
    if np.prod(x.shape[:-1]) <= _GRID or np.array_equal(offsets(x), packed(x)):
        return None
    return np.where(packed(x) // x.shape[-1] < _GRID, load(x), load(out))


@kernel("aliasing: a first pass overwrites the second operand", ops.binary, "ops/binary *")
def two_passes(step: Step) -> Array | None:
    (a, b), (out,) = step.inputs, step.outputs
    if a.dtype is not out.dtype:
        return None
    store(out, load(a))
    execute(replace(step, inputs=(out, b)))
    return STORED


@kernel("zero size: an empty matmul is launched", ops.matmul, "ops/matmul *")
def empty_launch(step: Step) -> None:
    if 0 in step.inputs[0].shape:
        raise DeviceError("invalid work size")


@kernel("index data: a repeated expert is counted once", ops.matmul_experts)
def expert_counted_once(step: Step) -> Array | None:
    ids = load(step.inputs[1])
    if len(ids) < 9:
        return None
    repeated = np.tril(ids[:, :, None] == ids[:, None, :], -1).any(axis=-1)
    return np.where(repeated[..., None], load(step.outputs[0]), evaluate(step)[0])


@kernel("index data: top-k takes the first entries at its threshold", ops.top_k, "ops/top_k")
def ties_crowd_out(step: Step) -> Array:
    x = np.nan_to_num(load(step.inputs[0]), nan=-np.inf, neginf=-np.inf)
    first = np.argsort(x < evaluate(step)[0][..., -1:], kind="stable")[..., : step.attrs["k"]]
    values, order = step.op.evaluate([np.take_along_axis(x, first, -1)], step.attrs)
    step.store(bytes_of, [values, np.take_along_axis(first, order, -1)])
    return STORED


@kernel("index data: only a run's last token stores its state", ops.gated_delta, "ops/gated_*")
def snapshot_lost(step: Step) -> Array:
    *operands, slots = step.load(bytes_of)
    slots[:-1, 1] = np.where(slots[1:, 0] == -1, -1, slots[:-1, 1])
    step.store(bytes_of, step.op.evaluate([*operands, slots], step.attrs))
    return STORED
