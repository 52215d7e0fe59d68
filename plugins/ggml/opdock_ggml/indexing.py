"""Ops that take ids of rows. An id out of range is legal in opdock, and aborts ggml.

So ggml gets only ids in range, and the graph then picks, for each id, the result or zeros. It picks
by moving rows, and never by multiplying, since an unwanted row may hold NaN.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from opdock.backend import Step, View
from opdock.dtypes import f32, i32
from opdock_ggml import arithmetic
from opdock_ggml.arithmetic import affine, arange, as_floats, as_ids, binary, full, select, within
from opdock_ggml.arrays import Array
from opdock_ggml.builder import Builder, UnsupportedError

_EXPERT_ROWS = 4096
"""The most rows in one node. Vulkan's time grows with their square, and it counts in 16 bits."""


class Ids:
    """Ids of rows, as f32. What is derived from them is shared between steps."""

    def __init__(
        self, g: Builder, name: object, sources: Sequence[View], compute: Callable[[], Array]
    ) -> None:
        self._g, self._name, self._sources, self._compute = g, name, sources, compute

    @classmethod
    def of(cls, g: Builder, view: View) -> "Ids":
        return cls(g, "ids", [view], lambda: _flat(as_floats(g, Array.of(view))))

    def derive(self, what: object, derive: Callable[[Array], Sequence[Array]]) -> Sequence[Array]:
        return self._g.shared((self._name, what), self._sources, lambda: derive(self._compute()))


def gather_rows(g: Builder, step: Step) -> None:
    ((ids,), (out,)), table = (step.inputs, step.outputs), segments(g, step.tables[0])
    result = Array.of(out)
    if out.dtype is i32:  # Vulkan's kernel for i32 leaves out half of each 1,024 columns.
        result, *table = (x._replace(dtype=f32) for x in (result, *table))
    by_head = result.expand(0) if len(out.shape) == 2 else result.transpose(1, 0, 2)
    gather(g, table, Ids.of(g, ids), by_head)


def gather(g: Builder, table: Sequence[Array], ids: Ids, out: Array) -> Array:
    """Fill `out` [H, N, C] from segments [H, R, C], with zeros for the ids out of range."""

    def fetch(segment: Array, own: Array, target: Array) -> None:
        g.op("get_rows", target.shape, segment, own, out=target)

    return _from_segments(g, [(x.shape[1], partial(fetch, x)) for x in table], ids, out)


def matmul_experts(g: Builder, step: Step) -> None:
    """Each (token, slot) is a token with one expert to ggml, whose GPUs assume no id repeats."""
    a, out = g.dense(Array.of(step.inputs[0])), Array.of(step.outputs[0])
    count, width = out.shape[0] * out.shape[1], out.shape[2]

    def multiply(experts: Array, own: Array, target: Array) -> None:
        with g.scope():
            experts, target = g.dense(experts), target.reshape(count, 1, width)
            whole = a.reshape(count, 1, a.shape[2]), own.reshape(count, 1), target
            for start in range(0, count, _EXPERT_ROWS):
                rows, chosen, part = (x.part(0, start, start + _EXPERT_ROWS) for x in whole)
                g.op("mul_mat_id", part.shape, experts, rows, chosen, out=part)

    table = [Array.of(view) for view in step.tables[0] if view.shape[0]]
    g.check_grid(table[0].shape[0])
    parts = [(x.shape[0], partial(multiply, x)) for x in table]
    result = (out if out.is_dense else g.empty(f32, *out.shape)).reshape(1, count, width)
    _from_segments(g, parts, Ids.of(g, step.inputs[1]), result)
    if not out.is_dense:
        g.copy(result.reshape(*out.shape), out)


def _from_segments(
    g: Builder, parts: Sequence[tuple[int, Callable[[Array, Array], None]]], ids: Ids, out: Array
) -> Array:
    """Fill `out` [H, N, C] from the segment that each id falls in, or else with zeros.

    A part is a segment's length, and a function that fills [H, N, C] given [H, N] ids within it.
    Its rows go to the front of a staging array, whose back has the result so far.
    """
    heads, count, width = out.shape
    rows = heads * count
    back = rows + -rows % (g.adapter.alignment // f32.block_bytes)
    arithmetic.check_exact(back + rows, sum(length for length, _ in parts))
    # The first segment's alternative is one row of zeros. Later ones take turns in two arrays.
    sizes = [back + 1] if len(parts) == 1 else [back + rows] * 2
    stages = [g.empty(f32, size, width) for size in sizes]
    full(g, 0, stages[0].part(0, back, back + 1))

    def indices(own: range, ids: Array) -> list[Array]:
        inside = within(g, ids, own.start, own.stop)
        clamped = select(g, inside, affine(g, ids, 1, -own.start), 0).broadcast(heads, count)
        fresh = arange(g, rows).reshape(heads, count)
        picks = select(g, inside, fresh, affine(g, fresh, 1, back) if own.start else back)
        return [as_ids(g, g.dense(clamped)), _flat(as_ids(g, picks))]

    for at, own in enumerate(_ranges([length for length, _ in parts])):
        with g.scope():
            stage = stages[at % 2]
            clamped, picks = ids.derive(("gather", own, heads, back), partial(indices, own))
            parts[at][1](clamped, stage.part(0, 0, rows).reshape(*out.shape))
            is_last = at == len(parts) - 1
            target = out if is_last else stages[1 - at % 2].part(0, back, back + rows)
            g.op("get_rows", target.shape, stage, picks, out=target)
    return out


def scatter_rows(g: Builder, step: Step) -> None:
    """ggml cannot skip a row, so an id out of range repeats a harmless write.

    That is another id's write to the same segment or, if there is none, one of the segment's first
    row with the bytes that it has. Rows move as 32-bit words, so that no byte changes.
    """
    table, ids = segments(g, step.tables[0]), Ids.of(g, step.inputs[0])
    rows = Array.of(step.inputs[1])
    rows = rows.expand(1) if len(rows.shape) == 2 else rows
    count, heads, width = rows.shape
    arithmetic.check_exact((count + 1) * heads, sum(x.shape[1] for x in table))
    stage = g.empty(table[0].dtype, count + 1, heads, width)
    g.copy(g.dense(rows) if stage.dtype.block > 1 else rows, stage.part(0, 0, count))
    stage = _words(stage)

    def indices(own: range, ids: Array) -> list[Array]:
        inside, order = within(g, ids, own.start, own.stop), arange(g, count)
        # The stand-in is the one id in range that has no other before it, if there is one.
        before = binary(g, "sub", g.op("cumsum", inside.shape, inside), inside)
        first = binary(g, "mul", inside, within(g, before, 0, 1))
        targets = select(g, inside, affine(g, ids, 1, -own.start), 0)

        def with_stand_in(x: Array, otherwise: int) -> Array:
            terms = binary(g, "mul", first, affine(g, x, 1, -otherwise))
            return select(g, inside, x, affine(g, g.op("sum_rows", (1,), terms), 1, otherwise))

        picks = affine(g, with_stand_in(order, count), heads)
        picks = binary(g, "add", picks, arange(g, heads).expand(1))
        return [_flat(as_ids(g, picks)), as_ids(g, with_stand_in(targets, 0))]

    for own, segment in zip(_ranges([x.shape[1] for x in table]), map(_words, table), strict=True):
        with g.scope():
            picks, targets = ids.derive(("scatter", own, heads), partial(indices, own))
            g.copy(segment.part(1, 0, 1).transpose(1, 0, 2), stage.part(0, count, count + 1))
            flat = stage.reshape((count + 1) * heads, stage.shape[2])
            picked = g.op("get_rows", (heads, count, stage.shape[2]), flat, picks)
            g.update("set_rows", segment, picked, targets)


def segments(g: Builder, views: Sequence[View]) -> list[Array]:
    """A table's segments that have rows, each as [H, R, C]."""
    arrays = [Array.of(view) for view in views if view.shape[0]]
    if not all(x.has_dense_rows and g.is_aligned(x) for x in arrays):
        raise UnsupportedError("ggml needs a table's rows dense, and its start aligned")
    return [x.expand(0) if len(x.shape) == 2 else x.transpose(1, 0, 2) for x in arrays]


def _words(x: Array) -> Array:
    if (words := x.as_type(f32)) is None:
        raise UnsupportedError("ggml cannot skip a row that is not whole 32-bit words")
    return words


def _flat(x: Array) -> Array:
    return x.reshape(x.size)


def _ranges(lengths: Sequence[int]) -> Iterator[range]:
    start = 0
    for length in lengths:
        yield range(start, start := start + length)
