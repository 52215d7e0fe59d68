"""The steps that follow a call and read its result, in the orders that a backend might fuse."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opdock import DType, ops
from opdock.backend import Array
from opdock.dtypes import CACHE_TYPES, f16, f32, i32, q4_0, q8_0
from opdock_conformance.calls import Call
from opdock_conformance.drawing import BROADCAST, DENSE, LAYOUTS, OFFSETS, Drawer, Seeded
from opdock_conformance.operands import Operand
from opdock_conformance.values import Shape

_ROOM = 1 << 16
"""The most elements of a weight that a chain adds, and of a result that it goes on from."""
_RECENT = 3
_WIDEST_TOP_K = _MOST_TERMS = 8


class Chain:
    """Draws calls one by one. Each method adds some that read `x`, and gives the last's result."""

    def __init__(self, d: Drawer, first: Call) -> None:
        self.d, self._first = d, first
        self.calls: list[Call] = []

    def start(self) -> Operand:
        """The first call's result as f32. Of a call that only writes a table, some of its rows."""
        if not self._first.outputs:
            (table,) = self._first.targets().values()
            ids, row = self._first.flat()["ids"], table[0].layout.shape[1:]
            out = self._new((*ids.layout.shape, *row), i32 if table[0].dtype is i32 else f32)
            self.calls.append(Call(ops.gather_rows, {"table": table, "ids": ids}, (out,)))
        x = (self.calls or [self._first])[-1].outputs[0]
        return x if x.dtype is f32 else self._call(ops.copy, x.layout.shape, x=x)

    def add(self, x: Operand) -> Operand:
        """A bias or a residual, or a sum of several, as a mixture of experts has."""
        if len(x.layout.shape) == 3 and 1 < x.layout.shape[1] <= _MOST_TERMS and self.d.chance(2):
            x, *terms = _slices(x)
            for term in terms:
                x = self._call(ops.binary, x.layout.shape, a=x, b=term, kind="add")
            return x
        for _ in range(self.d.pick([1, 1, 1, 2, 4])):
            x = self._binary(self.d.pick(["add", "add", "add", "sub"]), x)
        return x

    def mul(self, x: Operand) -> Operand:
        return self._binary("mul", x)

    def activation(self, x: Operand) -> Operand:
        kind = self.d.pick(["silu", "gelu", "relu", "sigmoid", "tanh", "softplus"])
        return self._call(ops.unary, x.layout.shape, x=x, kind=kind)

    def scale(self, x: Operand) -> Operand:
        return self.activation(x) if self.d.chance(3) else self.mul(x)

    def gate(self, x: Operand) -> Operand:
        """A GLU. After a matmul its other half is a second one of the same activations."""
        first, shape = self._first, x.layout.shape
        weights = [name for name in ("b", "experts") if name in first.operands]
        if x in first.outputs and first.op in (ops.matmul, ops.matmul_experts):
            other = {name: first.map(Operand.mirrored).operands[name] for name in weights}
            out = self._new(shape, dense=True)
            self.calls.append(replace(first, operands={**first.operands, **other}, outputs=(out,)))
        else:
            out = self._side(shape)
        gate, up = (x, out)[:: self.d.pick([1, -1])]
        if self.d.chance(4):
            return self._call(ops.binary, shape, a=self.activation(gate), b=up, kind="mul")
        return self._call(ops.glu, shape, gate=gate, up=up, kind=self.d.pick(ops.glu.kinds))

    def norm(self, x: Operand) -> Operand:
        shape, eps = x.layout.shape, self.d.pick([1e-5, 0.5])
        weight, bias = (self._side(shape[-1:], weight=True) for _ in "wb")
        if self.d.chance(4):
            return self._call(ops.layer_norm, shape, x=x, weight=weight, bias=bias, eps=eps)
        return self._call(ops.rms_norm, shape, x=x, weight=weight, eps=eps)

    def reduction(self, x: Operand) -> Operand:
        """A softmax, a sum or a maximum, or the top few that a router picks."""
        *outer, width = shape = x.layout.shape
        kind = self.d.pick(["softmax", "softmax", "sum", "max", "top_k"])
        if kind == "softmax":
            x = self._call(ops.softmax, shape, x=x)
            if not self.d.chance(2):
                return x
        elif kind != "top_k":
            return self._call(ops.reduce, (*outer, 1), x=x, kind=kind)
        k = self.d.integer(1, min(width, _WIDEST_TOP_K))
        outputs = self._new((*outer, k)), self._new((*outer, k), i32)
        self.calls.append(Call(ops.top_k, {"x": x}, outputs, {"k": k}))
        return outputs[0]

    def rope(self, x: Operand) -> Operand:
        x = _with_rank(x, 3)
        tokens, _, width = shape = x.layout.shape
        angles = self.d.rng().uniform(-np.pi, np.pi, (tokens, width // self.d.pick([2, 2, 4])))
        cos, sin = (self._holding(part(angles)) for part in (np.cos, np.sin))
        pairs = self.d.pick(ops.rope.pairings)
        return self._call(ops.rope, shape, x=x, cos=cos, sin=sin, pairs=pairs)

    def store(self, x: Operand) -> Operand:
        """A cast, or a write to a cache."""
        if self.d.chance(3):
            self._call(ops.copy, x.layout.shape, self.d.pick([f16, f32]), x=x)
            return x
        rows = _with_rank(x, min(3, max(2, len(x.layout.shape))))
        count, *row = rows.layout.shape
        dtype = self.d.pick([f16, *(each for each in CACHE_TYPES if row[-1] % each.block == 0)])
        table = self._holding(np.zeros((count + 2, *row)), dtype)
        ids = self._holding(self.d.rng().permutation(count + 2)[:count] - 1, i32)
        self.calls.append(Call(ops.scatter_rows, {"table": (table,), "ids": ids, "rows": rows}, ()))
        return x

    def towards_a_cache(self, x: Operand) -> Operand:
        for link in self.d.pick([[self.store], [self.rope], [self.rope, self.store]]):
            x = link(x)
        return x

    def matmul(self, x: Operand) -> Operand:
        """One matmul, or several of the same activations, as Q, K and V are."""
        x = _with_rank(x, 2)
        m, k = x.layout.shape
        for _ in range(self.d.pick([1, 1, 1, 2, 3])):
            n = max(1, min(self.d.pick([2, 32, 64, 33, 256]), _ROOM // max(m, k)))
            dtype = self.d.pick([each for each in (f32, f16, q8_0, q4_0) if k % each.block == 0])
            b = self._holding(self.d.values((n, k), dtype), dtype, weight=True)
            result = self._call(ops.matmul, (m, n), a=x, b=b)
        return result

    def _binary(self, kind: str, x: Operand) -> Operand:
        """The other operand is an earlier one, or as large, a row, a column or a number."""
        *outer, width = shape = x.layout.shape
        calls = [self._first, *self.calls][-_RECENT:]
        earlier = [y for call in calls for y in (*call.flat().values(), *call.outputs)]
        earlier = [y for y in earlier if (y.dtype, y.layout.shape) == (f32, shape)]
        if self.d.chance(4):
            other = self.d.pick([x, *earlier])
        else:
            other_shape = self.d.pick([shape, (width,), shape, (width,), (*outer, 1), (1,)])
            other = self._side(other_shape, weight=len(other_shape) == 1)
        a, b = (x, other)[:: self.d.pick([1, 1, -1])]
        return self._call(ops.binary, shape, a=a, b=b, kind=kind)

    def _call(self, op: ops.Op, shape: Shape, dtype: DType = f32, /, **arguments: Any) -> Operand:
        operands = {name: x for name, x in arguments.items() if isinstance(x, Operand)}
        attrs = {name: x for name, x in arguments.items() if name not in operands}
        self.calls.append(Call(op, operands, (self._new(shape, dtype),), attrs))
        return self.calls[-1].outputs[0]

    def _side(self, shape: Shape, *, weight: bool = False) -> Operand:
        """Another operand of a step. A fused kernel may take it for dense, and it may not be."""
        kind = self.d.pick([DENSE] * 7 + [*LAYOUTS])
        layout = self.d.layout(shape, kind, self.d.pick([OFFSETS[0]] * 4 + [*OFFSETS]))
        return self.d.place(f32, layout, f32.encode(self.d.values(shape)), weight=weight)

    def _holding(self, x: Array, dtype: DType = f32, *, weight: bool = False) -> Operand:
        return self.d.place(dtype, self.d.layout(x.shape), dtype.encode(x), weight=weight)

    def _new(self, shape: Shape, dtype: DType = f32, *, dense: bool = False) -> Operand:
        kinds = [DENSE] * 12 + [kind for kind in LAYOUTS if kind != BROADCAST and not dense]
        return self.d.place(dtype, self.d.layout(shape, self.d.pick(kinds)))


Link = Callable[[Chain, Operand], Operand]

CONSUMERS: dict[str, Link] = {
    "an add": Chain.add,
    "a multiply or an activation": Chain.scale,
    "a gate": Chain.gate,
    "a norm": Chain.norm,
    "a reduction": Chain.reduction,
    "a rope or a store": Chain.towards_a_cache,
    "a matmul": Chain.matmul,
}

_NEXT: dict[Link, Sequence[Link]] = {
    Chain.add: (Chain.norm, Chain.scale, Chain.reduction, Chain.towards_a_cache, Chain.gate),
    Chain.scale: (
        Chain.add,
        Chain.add,
        Chain.scale,
        Chain.towards_a_cache,
        Chain.matmul,
        Chain.reduction,
    ),
    Chain.gate: (Chain.matmul, Chain.scale),
    Chain.norm: (Chain.scale, Chain.scale, Chain.towards_a_cache, Chain.matmul, Chain.add),
    Chain.reduction: (Chain.reduction, Chain.matmul, Chain.scale),
    Chain.towards_a_cache: (Chain.add,),
    Chain.matmul: (Chain.add, Chain.scale, Chain.towards_a_cache),
}
"""What comes after each kind of step in models."""


def followers(d: Drawer, call: Call, consumer: str) -> tuple[Call, ...]:
    """The consumer of the call's result, and perhaps the one or two steps after that."""
    chain, link = Chain(d, call), CONSUMERS[consumer]
    x = link(chain, chain.start())
    for _ in range(d.pick([0, 0, 0, 1, 1, 2]) if np.prod(x.layout.shape) <= _ROOM else 0):
        link = d.pick(_NEXT[link])
        x = link(chain, x)
    return tuple(chain.calls)


def long_chain(d: Drawer, call: Call, steps: int) -> tuple[Call, ...]:
    """At least `steps` calls, in runs like those of models. A norm after each keeps values tame."""
    chain = Chain(Seeded(d), call)
    x = chain.start()
    while len(chain.calls) < steps:
        link, result = chain.d.pick([Chain.norm, *CONSUMERS.values()]), x
        for _ in range(chain.d.integer(1, 4)):
            result, link = link(chain, result), chain.d.pick(_NEXT[link])
        x = chain.norm(result if result.layout.shape == x.layout.shape else x)
    return tuple(chain.calls)


def _slices(x: Operand) -> list[Operand]:
    """`x[:, 0]`, `x[:, 1]` and so on."""
    (rows, count, width), (outer, step, inner) = x.layout.shape, x.layout.strides
    first = replace(x.layout, shape=(rows, width), strides=(outer, inner))
    layouts = (replace(first, offset=first.offset + at * step) for at in range(count))
    return [replace(x, layout=layout) for layout in layouts]


def _with_rank(x: Operand, rank: int) -> Operand:
    """A view with this many axes. Outer ones merge if they can, and else all but one slice goes."""
    shape, strides = list(x.layout.shape), list(x.layout.strides)
    while len(shape) > rank:
        merged = shape[0] * shape[1] if strides[0] == shape[1] * strides[1] else shape[1]
        shape[:2], strides[:2] = [merged], [strides[1]]
    while len(shape) < rank:
        shape.insert(-1, 1)
        strides.insert(-1, shape[-1] * strides[-1])
    layout = replace(x.layout, shape=tuple(shape), strides=tuple(strides))
    return x if layout == x.layout else replace(x, layout=layout)
