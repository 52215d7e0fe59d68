"""Cases of the runs that GPU backends make one kernel of, as `opdock.backend.fusions` finds them.

Each step is held to its own bound, and every result is read back, so none may go unstored.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opdock import DType, dtypes, ops
from opdock.backend import Array
from opdock.dtypes import CACHE_TYPES, f16, f32, i32, q8_0
from opdock_conformance import values
from opdock_conformance.calls import Call
from opdock_conformance.cases import Subject
from opdock_conformance.combinations.scenarios import Scenario
from opdock_conformance.drawing import BROADCAST, DENSE, LAYOUTS, OFFSETS, Drawer
from opdock_conformance.layers.serving import attention_call
from opdock_conformance.operands import Layout, Operand
from opdock_conformance.strategies.base import WEIGHT_TYPES
from opdock_conformance.values import Shape

_TOKENS = (1, 1, 1, 2, 3, 4, 8, 9, 17, 33, 64, 70, 130)
_BATCHES = (1, 4, 12, 24, 48, 128)
"""One for each height of tile, since a GPU has a kernel for each of those and each type."""
_WIDTHS = (256, 256, 512, 768, 2304, 4096, 14336, 32, 96, 576, 40)
_HEIGHTS = (32, 64, 8, 33, 130, 256, 2)
_ROOM = 1 << 17
"""The most elements of a step's activations, and of one matrix."""
_IN_FILES = "q4_k q4_k q6_k", "q5_k q5_k q6_k", "q3_k q3_k q4_k", "iq4_xs iq4_xs q5_k"
"""The types of Q, K and V in the commonest quantized files that mix them."""
_MIXES = (
    *_IN_FILES,
    *("q4_k q6_k q5_k", "q6_k q4_k q8_0", "q2_k q3_k q4_k", "q4_0 q4_1 q5_0"),
    *("q4_k", "q8_0", "q4_0", "f16", "q8_0 f16 q4_0", "bf16 f32 q8_0"),
)
_OPERANDS = 16
"""About how many a case has."""


class _Steps:
    """Draws a program. Operands are dense, but in a third of the cases one of them is not."""

    def __init__(self, d: Drawer, *calls: Call, all_dense: bool = False) -> None:
        self.d, self._calls = d, list(calls)
        self._odd_one_in = d.integer(1, _OPERANDS) if not all_dense and d.chance(3) else 0

    def scenario(self) -> Scenario:
        return Scenario(self._calls[0], followers=tuple(self._calls[1:]))

    def call(self, op: ops.Op, shape: Shape | None, /, **arguments: Any) -> Operand:
        """Add a step, and give its result. With no `shape` it only writes a table."""
        operands = {name: x for name, x in arguments.items() if isinstance(x, Operand | tuple)}
        attrs = {name: x for name, x in arguments.items() if name not in operands}
        out = self.d.place(f32, self._layout(shape or (1,), written=True))
        self._calls.append(Call(op, operands, (out,) if shape else (), attrs))
        return out

    def holding(self, x: Array, dtype: DType = f32, *, weight: bool = False) -> Operand:
        return self.d.place(dtype, self._layout(x.shape), dtype.encode(x), weight=weight)

    def random(self, *shape: int, weight: bool = False) -> Operand:
        flavour = self.d.pick(["normal", "normal", "normal", "hundreds", "small", "patchy"])
        x = self.d.values(shape, f32, "normal" if weight else flavour)
        return self.holding(x, weight=weight)

    def ids(self, ids: Array, rows: int) -> Operand:
        """In half of the cases some are out of range, as those of padding are."""
        rng = self.d.rng()
        strays = rng.random(ids.shape) < self.d.pick([0, 0.3])
        return self.holding(np.where(strays, rng.choice([-1, -1, rows, 2**31 - 1]), ids), i32)

    def types(self, width: int, count: int, mix: str = "") -> list[DType]:
        """Those of neighbouring matrices. A type whose blocks do not fit gives way to another."""
        mix = mix or (self.d.pick(WEIGHT_TYPES).name if self.d.chance(5) else self.d.pick(_MIXES))
        wishes = map(dtypes.named, mix.split())
        fitting = [next(x for x in (wish, q8_0, f16) if width % x.block == 0) for wish in wishes]
        return (fitting * count)[:count]

    def matrix(self, dtype: DType, *shape: int) -> Operand:
        """A whole weight, which a device may pack."""
        rng, blocks = self.d.rng(), (*shape[:-1], shape[-1] // dtype.block)
        if dtype.block == 1:
            data = dtype.encode(self.d.values(shape, dtype))
        else:
            data = values.blocks(rng, shape, dtype, "normal")
        if dtype.block > 1 and self.d.chance(2):  # The bound of a long sum would hide a wrong term.
            data.reshape(*blocks, -1)[rng.random(blocks) * blocks[-1] > 2] = 0
        return self.d.place(dtype, self.d.layout(shape), data, weight=True)

    def norm(self, x: Operand) -> Operand:
        weight, eps = self.random(x.layout.shape[-1], weight=True), self.d.pick([1e-5, 0.5])
        return self.call(ops.rms_norm, x.layout.shape, x=x, weight=weight, eps=eps)

    def add(self, a: Operand, b: Operand) -> Operand:
        return self.call(ops.binary, a.layout.shape, a=a, b=b, kind="add")

    def glu(self, gate: Operand, up: Operand) -> Operand:
        kind = self.d.pick(["silu", *ops.glu.kinds])
        return self.call(ops.glu, gate.layout.shape, gate=gate, up=up, kind=kind)

    def biased(self, x: Operand, one_in: int) -> Operand:
        if not self.d.chance(one_in):
            return x
        return self.add(x, self.random(x.layout.shape[-1], weight=True))

    def matmuls(self, x: Operand, count: int, mix: str = "") -> None:
        (tokens, width), one_in = x.layout.shape, self.d.pick([8, 2, 1])
        for dtype in self.types(width, count, mix):
            height = self.d.pick([n for n in _HEIGHTS if n * width <= _ROOM])
            b = self.matrix(dtype, height, width)
            self.biased(self.call(ops.matmul, (tokens, height), a=x, b=b), one_in)

    def _layout(self, shape: Shape, *, written: bool = False) -> Layout:
        self._odd_one_in -= 1
        if self._odd_one_in:
            return self.d.layout(shape)
        kinds = [DENSE, *(kind for kind in LAYOUTS if kind != BROADCAST or not written)]
        kind = self.d.pick(kinds if written or len(shape) > 1 else kinds[:2])
        return self.d.layout(shape, kind, self.d.pick(OFFSETS[::-1]))


def _rows(d: Drawer) -> tuple[int, int]:
    tokens = d.tokens(_TOKENS)
    return tokens, d.pick([n for n in _WIDTHS if n * tokens <= _ROOM] or _WIDTHS[:1])


def _parts(x: Operand, widths: Sequence[int]) -> list[Operand]:
    """Neighbouring columns, as the parts of one matmul's result are."""
    stops = np.cumsum(widths).tolist()
    return [x.cut(1, stop - width, stop) for stop, width in zip(stops, widths, strict=True)]


def _after_a_norm(d: Drawer) -> Scenario:
    s, shape = _Steps(d), _rows(d)
    total = s.random(*shape) if d.chance(4) else s.add(s.random(*shape), s.random(*shape))
    x = s.norm(total)
    s.matmuls(x, d.pick([3, 2, 3, 1, 0, 4]))
    if d.chance(2):  # Later steps of the same program need both.
        s.call(ops.binary, shape, a=total, b=x, kind="mul")
    return s.scenario()


def _mixed_files(d: Drawer) -> Scenario:
    """A decode step of each common mix, for which a backend may have a kernel of its own."""
    s, shape = _Steps(d), (d.tokens([1]), d.pick([256, 768, 2304]))
    for mix in _IN_FILES:
        s.matmuls(s.norm(s.add(s.random(*shape), s.random(*shape))), 3, mix)
    return s.scenario()


def _after_a_gate(d: Drawer) -> Scenario:
    s, (tokens, width) = _Steps(d), _rows(d)
    if d.chance(3):
        gate, up = _parts(s.random(tokens, 2 * width), [width, width])
    else:
        gate, up = s.random(tokens, width), s.random(tokens, width)
    s.matmuls(s.glu(gate, up), d.pick([1, 1, 1, 2]))
    return s.scenario()


def _after_attention(d: Drawer) -> Scenario:
    """The longer contexts are those that a GPU splits, and so must join before it quantizes."""
    call = attention_call(d, d.tokens(_TOKENS[:-1]), d.pick([40, 300, 2100]))
    s, (out,) = _Steps(d, call), call.outputs
    tokens, heads, size = out.layout.shape
    rows = replace(out.layout, shape=(tokens, heads * size), strides=(heads * size, 1))
    s.matmuls(replace(out, layout=rows) if out.layout.plain else s.random(tokens, size), 1)
    return s.scenario()


def _experts(d: Drawer) -> Scenario:
    """The FFN of a mixture: gate and up share their activations and ids, and down follows a GLU."""
    s, tokens = _Steps(d), d.tokens(_TOKENS[:-1])
    count, slots = d.pick([(4, 2), (3, 1), (8, 4)])
    width, hidden = d.pick([256, 512, 96]), d.pick([32, 256, 256, 40])
    ids = s.ids(d.rng().integers(count, size=(tokens, slots)), count)

    def project(a: Operand, dtype: DType, height: int) -> Operand:
        segments = d.pick([[count], [count], [count - 1, 1]])
        experts = tuple(s.matrix(dtype, n, height, a.layout.shape[-1]) for n in segments)
        y = s.call(ops.matmul_experts, (tokens, slots, height), experts=experts, a=a, ids=ids)
        return s.biased(y, 6)

    x = s.random(tokens, 1, width)
    x = s.norm(x) if d.chance(3) else x
    gate, up = [project(x, dtype, hidden) for dtype in s.types(width, 2)]
    project(s.glu(gate, up), s.types(hidden, 3)[-1], d.pick(_HEIGHTS[:4]))
    return s.scenario()


def _heads(d: Drawer) -> Scenario:
    """From the projections of Q, K and V to the cache."""
    s, tokens, dtype = _Steps(d), d.tokens(_TOKENS[:-2]), d.pick([f16, *CACHE_TYPES])
    size = d.pick([n for n in (64, 128, 128, 256, 96, 80, 512) if n % dtype.block == 0])
    heads = d.pick([(2, 1, 1), (8, 2, 2), (3, 3, 3), (5, 1, 1)])
    if d.chance(3):
        q, k, v = _parts(s.random(tokens, sum(heads), size), heads)
    else:
        q, k, v = (s.random(tokens, n, size) for n in heads)
    angles = d.rng().uniform(-np.pi, np.pi, (tokens, size // d.pick([2, 2, 2, 4, 8])))
    cos, sin = (s.holding(part(angles)) for part in (np.cos, np.sin))
    normed, turned = d.pick([0, 2, 2, 3]), not d.chance(8)
    pairs = d.pick(ops.rope.pairings)

    def position(x: Operand) -> Operand:
        x = s.norm(x) if normed else x
        return s.call(ops.rope, x.layout.shape, x=x, cos=cos, sin=sin, pairs=pairs) if turned else x

    position(q)
    k, v = position(k), s.norm(v) if normed > 2 else v
    count = d.pick([1, 1, 2, 3, 18])
    each = tokens // count + 2
    ids = s.ids(d.rng().permutation(count * each)[:tokens], count * each)
    for rows, kept in (k, dtype), (v, f16 if d.chance(6) else dtype):
        layout = d.layout((each, *rows.layout.shape[1:]))
        old = kept.encode(d.values(layout.shape, kept))
        table = tuple(d.place(kept, layout, old) for _ in range(count))
        s.call(ops.scatter_rows, None, table=table, ids=ids, rows=rows)
    return s.scenario()


def _tied(d: Drawer, dtype: DType, batches: Sequence[int] = _BATCHES) -> Scenario:
    """One weight is a model's embedding and its head, so that one packing must serve both."""
    s, height = _Steps(d, all_dense=len(batches) > 1), d.pick([33, 64, 130])
    width = d.pick([256, 768, max(dtype.block, 32) * 9])
    weight = s.matrix(dtype, height, width)
    for tokens in batches:
        ids = s.ids(d.rng().integers(height, size=tokens), height)
        x = s.call(ops.gather_rows, (tokens, width), table=(weight,), ids=ids)
        s.call(ops.matmul, (tokens, height), a=s.norm(x), b=weight)
    return s.scenario()


def _any_tied(d: Drawer) -> Scenario:
    return _tied(d, d.pick(WEIGHT_TYPES[::-1]), [d.tokens(_BATCHES)])


_EACH_TIED = tuple(partial(_tied, dtype=dtype) for dtype in WEIGHT_TYPES)

SUBJECTS = [
    Subject("graphs", "fused norm and matmuls", _after_a_norm, 0.6, cost=2),
    Subject("graphs", "fused mixes of types", _mixed_files, 0.02, cost=4),
    Subject("graphs", "fused gate and matmuls", _after_a_gate, 0.25, cost=2),
    Subject("graphs", "fused attention and matmul", _after_attention, 0.2, cost=3),
    Subject("graphs", "fused experts", _experts, 0.25, cost=3),
    Subject("graphs", "fused heads and caches", _heads, 0.4, cost=2),
    Subject("graphs", "tied weights", _any_tied, 0.1, cost=3, sweep=_EACH_TIED),
]
