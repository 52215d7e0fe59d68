"""The int8 activations of matmuls with block weights. They start a matmul's workspace."""

import math
from collections.abc import Sequence
from dataclasses import replace

from opdock.backend import Step, View
from opdock.dtypes import i32
from opdock_simt.planning import elementwise
from opdock_simt.planning.arguments import Long, dense, merged, threads
from opdock_simt.runtime import Launch
from opdock_simt.source import Kernel

QUANTIZE = Kernel("quantize")

BLOCK, _BLOCK_WORDS = 32, 12
"""The activations in an int8 block, and the 32-bit words that the block takes."""


def weights(step: Step) -> Sequence[View]:
    """The segments of a matmul's weights."""
    return step.tables[0] if step.tables else step.inputs[1:]


def int8(step: Step) -> bool:
    return weights(step)[0].dtype.block > 1


def words(step: Step) -> int:
    """How much of its workspace they take."""
    return math.prod(_shape(step))


def target(matmul: Step | None, unused: View) -> tuple[View, Long]:
    """The `quantized` and `depth` of a kernel that makes them for `matmul`, if there is one."""
    if matmul is None:
        return unused, Long(0)
    assert matmul.workspace
    *rows, width = _shape(matmul)
    depth = Long(matmul.inputs[0].shape[-1])
    return dense(matmul.workspace, 0, i32, (math.prod(rows), width)), depth


def operand(step: Step) -> View:
    """What a kernel reads for the matmul's first operand: that, or its rows in int8."""
    a = step.inputs[0]
    if not words(step):
        return a
    assert step.workspace
    rows = dense(step.workspace, 0, i32, _shape(step))
    strides = (own * bool(given) for own, given in zip(rows.strides, a.strides, strict=True))
    return replace(rows, strides=(*list(strides)[:-1], 1))


def quantize(matmul: Step) -> Launch:
    a = matmul.inputs[0]
    (x,) = merged(replace(a, shape=(*_shape(matmul)[:-1], a.shape[-1])))
    return _launch(matmul, x, x, x, False, 0, False)


def quantize_glu(glu: Step, matmul: Step, *, stores: bool) -> Launch:
    """A `glu` whose result is the matmul's operand. Only if it `stores` is that kept in f32 too."""
    gate, up, out = merged(*glu.inputs, *glu.outputs)
    return _launch(matmul, gate, up, out, True, elementwise.function_code(glu), stores)


def _launch(matmul: Step, x: View, up: View, out: View, *options: int) -> Launch:
    quantized, depth = target(matmul, out)
    views = x, up, out, quantized
    return threads(QUANTIZE, math.prod(x.shape) // 4, *views, x.shape, depth, *options)


def _shape(step: Step) -> tuple[int, ...]:
    """In words. A row that is broadcast is stored once."""
    a = step.inputs[0]
    rows = (
        extent if stride else 1 for extent, stride in zip(a.shape[:-1], a.strides, strict=False)
    )
    return *rows, a.shape[-1] // BLOCK * _BLOCK_WORDS * int8(step)
