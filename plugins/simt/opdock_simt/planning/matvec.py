"""Matmuls with few rows, of which one launch takes up to three that have the same operand."""

import math
from collections.abc import Iterator, Sequence

from opdock import DType, dtypes
from opdock.backend import Projection, Step, View
from opdock_simt.packing import packable
from opdock_simt.planning import activations
from opdock_simt.planning.arguments import Long, Value, aligned, ceil_div, grid
from opdock_simt.runtime import Launch, Limits
from opdock_simt.source import THREADS, Kernel, readable_types

_MEMBERS, _FEATURES, _HEIGHT = 3, 4, 8
_FLOAT_SHARE, _PIECE = 8, 16
_LEAST_TEAM, _USUAL_TEAM = 4, 32
_BYTES_IN_FLIGHT = 64 << 10
"""What each processor should be loading at once. An H100's share of 3 TB/s, for the microsecond
that a load may take, is 23 KB, and a thread waits for loads only part of the time."""

_ONE_ROW = (
    *("f16", "bf16", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl", "mxfp4"),
    *("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs"),
)
"""The types that have a variant for a lone row. The others gain too little to be worth one."""
_PAIRS = ("q4_k", "q6_k"), ("q5_k", "q6_k"), ("q3_k", "q4_k"), ("iq4_xs", "q5_k")
"""The types of Q and K, and of V, in llama.cpp's Q4_K_M, Q5_K_M, Q3_K_M and IQ4_XS."""


def _kernel(height: int, *types: DType) -> Kernel:
    """One for aligned weights of these types. A thread's `SHARE` is of each of `FEATURES` rows."""
    block = types[0].block
    share = _FLOAT_SHARE if block == 1 else _PIECE * (4 if height == 1 and block > 32 else 2)
    names = [(x, f"OD_{dtype}") for x, dtype in zip(("TYPE", "OTHER_TYPE"), types, strict=False)]
    sizes = ("HEIGHT", height), ("FEATURES", _FEATURES), ("SHARE", share)
    # These are the most that leave registers for every type's loop.
    heavy = block > 1 and (height == _HEIGHT or types[0] is dtypes.named("iq2_s"))
    resident = 6 if height == 1 and block <= 32 else 3 if heavy else 4
    return Kernel("matvec", (*names, ("INT8", int(block > 1)), *sizes), resident)


def _batch_kernel(dtype: DType) -> Kernel:
    """Arithmetic bounds weights of under a byte, so they take fewer rows and registers."""
    return _kernel(_HEIGHT if dtype.block_bytes >= dtype.block else _HEIGHT // 2, dtype)


def _plain_kernel(dtype: DType) -> Kernel:
    """One for any layout. It serves all the floats, or all the block types without a grid."""
    int8 = dtype.block > 1
    sizes = ("HEIGHT", _HEIGHT), ("FEATURES", 1), ("SHARE", _PIECE if int8 else _FLOAT_SHARE)
    return Kernel("matvec", (("INT8", int(int8)), *sizes)).reading(dtype)


_ONE_ROW_KERNELS = {
    frozenset(names): _kernel(1, *map(dtypes.named, names)) for names in (*zip(_ONE_ROW), *_PAIRS)
}
ALIGNED = (
    *_ONE_ROW_KERNELS.values(),
    *(_batch_kernel(dtype) for dtype in readable_types() if dtype is not dtypes.i32),
)
_MAY_BE_PLAIN = *dtypes.FLOATS, *filter(packable, readable_types())
KERNELS = *ALIGNED, *dict.fromkeys(map(_plain_kernel, _MAY_BE_PLAIN))


def together(members: Sequence[Projection], a: View) -> list[list[Projection]]:
    """Siblings that read `a`, as the groups that can each be one launch."""
    groups: list[list[Projection]] = []
    for member in members:
        for group in groups:
            if len(group) < _MEMBERS and _choose([x.matmul for x in (*group, member)], a):
                group.append(member)
                break
        else:
            groups.append([member])
    return groups


def launches(members: Sequence[Projection], a: View, limits: Limits) -> Iterator[Launch]:
    """A group from `together`, with a launch for each segment of its experts.

    A member with a bias stores just the sum, and not the matmul's own result.
    """
    steps = [member.matmul for member in members]
    first, kernel = steps[0], _choose(steps, a)
    assert kernel
    sizes, depth = dict(kernel.defines), first.inputs[0].shape[-1]
    features, share = int(sizes["FEATURES"]), int(sizes["SHARE"])
    *batch, rows, _ = first.outputs[0].shape
    height = 1 if first.tables else int(sizes["HEIGHT"])
    jobs = *batch, ceil_div(rows, height)
    widths = [step.outputs[0].shape[-1] for step in steps]

    dtype, teams = activations.weights(first)[0].dtype, math.prod(jobs) * sum(widths) // features
    loaded = teams * features * share * dtype.block_bytes // dtype.block
    team = _team(ceil_div(depth, share), loaded, limits)
    tile = THREADS // team * features
    blocks = math.prod(jobs) * sum(ceil_div(width, tile) for width in widths)
    geometry = (*jobs, math.prod(jobs)), Long(rows), Long(depth), height, _log2(team), _log2(tile)

    start, lengths = 0, _segment_lengths(first)
    for at, length in enumerate(lengths):
        operands = [value for member in members for value in _operands(member, at)]
        absent: list[Value] = [a, a, a, Long(0), False] * (_MEMBERS - len(members))
        experts = bool(first.tables), Long(start), Long(start + length), Long(sum(lengths))
        ids = first.inputs[-1]  # Only experts read them.
        yield grid(kernel, blocks, *operands, *absent, a, ids, *geometry, *experts)
        start += length


def _choose(steps: Sequence[Step], a: View) -> Kernel | None:
    """The variant that takes all of these. There is always one for a lone step."""
    first, types = steps[0], {activations.weights(step)[0].dtype for step in steps}
    if any(_segment_lengths(step) != _segment_lengths(first) for step in steps):
        return None
    if not any(alignments := [_is_aligned(step, a) for step in steps]):
        plain, *others = {_plain_kernel(dtype) for dtype in types}
        return None if others else plain
    if not all(alignments):
        return None
    lone_row = bool(first.tables) or first.outputs[0].shape[-2] == 1
    if lone_row and (kernel := _ONE_ROW_KERNELS.get(frozenset(x.name for x in types))):
        return kernel
    return _batch_kernel(*types) if len(types) == 1 else None


def _is_aligned(step: Step, a: View) -> bool:
    weights = activations.weights(step)
    if activations.int8(step):
        return all(view.packing or not packable(view.dtype) for view in weights)
    return a.shape[-1] % _FLOAT_SHARE == 0 and all(map(aligned, (a, *weights)))


def _team(shares: int, loaded: int, limits: Limits) -> int:
    """The threads that share a row, given the bytes that teams of one would load at once."""
    team = _LEAST_TEAM
    while team < min(shares, THREADS) and (
        team < _USUAL_TEAM or team * loaded < _BYTES_IN_FLIGHT * limits.processors
    ):
        team *= 2
    return team


def _operands(member: Projection, segment: int) -> tuple[Value, ...]:
    matmul, bias = member
    weights, (out,) = activations.weights(matmul)[segment], (bias or matmul).outputs
    return weights, bias.inputs[1] if bias else out, out, Long(out.shape[-1]), bool(bias)


def _segment_lengths(step: Step) -> list[int]:
    return [segment.shape[0] for segment in step.tables[0]] if step.tables else [0]


def _log2(power: int) -> int:
    return power.bit_length() - 1
