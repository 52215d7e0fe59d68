"""The calls of a survey: every op and type, at the sizes between which planners change kernels."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from opdock import DType, Graph, State, Tensor, Weight, dtypes, ops
from opdock.dtypes import CACHE_TYPES, FLOATS, f16, f32, i32, q4_0, q8_0

_WEIGHT_TYPES = [x for x in dtypes.ALL if x is not i32]
_TOKENS = 1, 2, 4, 8, 16, 32, 64, 512
_PAGE_SIZE = 64


class _Operands:
    """Makes the operands of one graph. If they are `odd`, none is a whole weight or aligned."""

    def __init__(self, odd: bool) -> None:
        self.graph, self._odd = Graph(), odd

    def __call__(self, *shape: int, dtype: DType = f32) -> Tensor:
        spare = dtype.block * self._odd
        state = State("operand", dtype, (*shape[:-1], spare + shape[-1]))
        return self.graph.tensor(state)[..., spare:]

    def weight(self, *shape: int, dtype: DType = f32) -> Tensor:
        def zeros(start: int, stop: int) -> Any:
            return np.zeros(dtype.nbytes(int(np.prod([stop - start, *shape[1:]]))), np.uint8)

        whole = self.graph.tensor(Weight("weight", dtype, shape, zeros))
        return self(*shape, dtype=dtype) if self._odd else whole

    def keep(self, *results: Tensor) -> None:
        for result in results:
            self.graph.output(str(len(self.graph.outputs)), result)


_Build = Callable[..., None]
_GRIDS: list[tuple[_Build, Sequence[Sequence[Any]], bool]] = []


def _over(*axes: Sequence[Any], odd: bool = False) -> Callable[[_Build], _Build]:
    """Declares a graph for each combination of these arguments."""

    def declare(build: _Build) -> _Build:
        _GRIDS.append((build, axes, odd))
        return build

    return declare


def graphs() -> Iterator[Graph]:
    for build, axes, odd in _GRIDS:
        for arguments in product(*axes):
            build(x := _Operands(odd), *arguments)
            yield x.graph


@_over(_WEIGHT_TYPES, _TOKENS, [(4096, 4096)])
@_over(_WEIGHT_TYPES, [1, 4, 64], [(64, 256)])
@_over(_WEIGHT_TYPES, [1, 4, 64], [(33, 768)], odd=True)
@_over([f16, q4_0], _TOKENS, [(8, 32), (576, 576), (1024, 14336), (32000, 1024)])
def _matmul(x: _Operands, dtype: DType, tokens: int, shape: tuple[int, int]) -> None:
    x.keep(ops.matmul(x(tokens, shape[1]), x.weight(*shape, dtype=dtype)))


@_over(_WEIGHT_TYPES, [1, 8, 64, 512])
@_over(_WEIGHT_TYPES, [1, 64], odd=True)
def _experts(x: _Operands, dtype: DType, tokens: int) -> None:
    experts = x.weight(8, 768, 2048, dtype=dtype)
    x.keep(ops.matmul_experts(experts, x(tokens, 1, 2048), x(tokens, 2, dtype=i32)))


def _attend(
    x: _Operands, keys: DType, values: DType, size: int, tokens: int, group: int, context: int
) -> Tensor:
    k, v = (x(context, 2, size, dtype=dtype) for dtype in (keys, values))
    q, sinks = x(tokens, 2 * group, size), x.weight(2 * group) if group == 8 else None
    pages = x(tokens if tokens <= 8 else 1, context // _PAGE_SIZE, dtype=i32)
    spans = x(tokens, 3, dtype=i32)
    return ops.attention(k, v, q, pages, spans, sinks=sinks, page_size=_PAGE_SIZE, scale=1.0)


@_over(CACHE_TYPES, [32, 64, 96, 128, 256, 512, 1024], [1, 512], [1, 4, 8, 32], [8192])
@_over(CACHE_TYPES, [64, 128, 256], [1, 4, 16], [4], [64])
@_over([f16], [80], [1, 512], [4], [8192])
@_over([f16, f32], [64, 128, 256], [1, 512], [4], [8192], odd=True)
def _attention(x: _Operands, dtype: DType, *sizes: int) -> None:
    x.keep(_attend(x, dtype, dtype, *sizes))


@_over(CACHE_TYPES, CACHE_TYPES, [1, 512])
def _mixed_caches(x: _Operands, keys: DType, values: DType, tokens: int) -> None:
    x.keep(_attend(x, keys, values, 128, tokens, 4, 8192))


@_over(_WEIGHT_TYPES)
@_over(_WEIGHT_TYPES, odd=True)
def _reading(x: _Operands, dtype: DType) -> None:
    x.keep(ops.gather_rows(x.weight(64, 256, dtype=dtype), x(4, dtype=i32)))
    for to in FLOATS:
        ops.copy(x(4, 256, dtype=dtype), out=x(4, 256, dtype=to))


@_over([*CACHE_TYPES, i32])
def _storing(x: _Operands, dtype: DType) -> None:
    rows = x(4, 64, dtype=i32 if dtype is i32 else f32)
    ops.scatter_rows(x(64, 64, dtype=dtype), x(4, dtype=i32), rows)


@_over()
@_over(odd=True)
def _elementwise(x: _Operands) -> None:
    a, whole = x(4, 64), x(4, 64, dtype=i32)
    x.keep(*(ops.unary(kind, a) for kind in ops.unary.kinds))
    x.keep(*(ops.glu(kind, a, a) for kind in ops.glu.kinds))
    x.keep(*(ops.binary(kind, a, a) for kind in ops.binary.kinds))
    x.keep(*(ops.binary(kind, whole, whole) for kind in ops.binary.kinds if kind != "div"))
    x.keep(ops.where(whole, a, a), ops.copy(whole), ops.copy(whole, f32))
    x.keep(ops.gather_rows(whole, x(2, dtype=i32)))


@_over(ops.rope.pairings)
def _rope(x: _Operands, pairs: str) -> None:
    x.keep(ops.rope(x(4, 2, 64), x(4, 32), x(4, 32), pairs=pairs))


@_over([1, 256], [8, 64, 128, 512, 1024, 4096, 16384, 128_256])
def _rows(x: _Operands, rows: int, width: int) -> None:
    a, weight = x(rows, width), x.weight(width)
    x.keep(ops.softmax(a), *(ops.reduce(kind, a) for kind in ops.reduce.kinds))
    x.keep(ops.rms_norm(a, weight, eps=1e-5), ops.layer_norm(a, weight, weight, eps=1e-5))
    x.keep(*(y for k in (1, 8, 64, 128, 2048) if k <= width for y in ops.top_k(a, k=k)))


@_over([1, 64], [16, 32, 64, 128, 256])
def _recurrences(x: _Operands, tokens: int, size: int) -> None:
    slots, q, gate = x(tokens, 2, dtype=i32), x(tokens, 2, size), x(tokens, 2)
    x.keep(ops.causal_conv1d(x(4, 3, size), x(tokens, size), x.weight(size, 4), slots))
    x.keep(ops.gated_delta(x(4, 2 * size, size), q, q, q, gate, gate, slots))


@_over(["q4_k q4_k q6_k", "q8_0 q8_0 q8_0", "f16 f16 f16"], [1, 4, 512], [False, True], [f16])
@_over(["q5_k q5_k q6_k", "q3_k q3_k q4_k", "iq4_xs iq4_xs q5_k"], [1], [False], [f16])
@_over(["q4_0 q4_0 q4_0"], [1], [False, True], CACHE_TYPES)
def _layer(x: _Operands, mix: str, tokens: int, extras: bool, cache: DType) -> None:
    """Each run of a layer that a backend may fuse. `extras` are biases, and norms of heads."""
    width, types = 1024, [*map(dtypes.named, mix.split())]

    def linear(a: Tensor, dtype: DType, biased: bool = False) -> Tensor:
        y = ops.matmul(a, x.weight(width, width, dtype=dtype))
        return y + x.weight(width) if biased else y

    def norm(a: Tensor) -> Tensor:
        return ops.rms_norm(a, x.weight(a.shape[-1]), eps=1e-5)

    def turned(a: Tensor) -> Tensor:
        return ops.rope(norm(a) if extras else a, x(tokens, 64), x(tokens, 64), pairs="halves")

    normed = norm(total := x(tokens, width) + x(tokens, width))
    q, k, v = [linear(normed, dtype, extras).reshape(tokens, 8, 128) for dtype in types]
    q, k = turned(q), turned(k)
    for rows in k, v:
        ops.scatter_rows(x(512, 8, 128, dtype=cache), x(tokens, dtype=i32), rows)
    mixed = _attend(x, cache, cache, 128, tokens, 4, 64 if extras else 8192)
    normed = norm(total + linear(mixed.reshape(tokens, width), types[0]))
    gated = ops.glu("silu", linear(normed, types[0]), linear(normed, types[1]))
    x.keep(q, linear(gated, types[2]))


@_over([f16, q8_0, dtypes.named("q4_k")], [1, 512])
def _mixture(x: _Operands, dtype: DType, tokens: int) -> None:
    a, ids = x(tokens, 1, 512), x(tokens, 2, dtype=i32)

    def project(a: Tensor) -> Tensor:
        return ops.matmul_experts(x.weight(8, 512, 512, dtype=dtype), a, ids)

    x.keep(project(ops.glu("silu", project(a), project(a))))
