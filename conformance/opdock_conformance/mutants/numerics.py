"""Mutants that compute the wrong values from the right bytes."""

import numpy as np

from opdock import dtypes, ops
from opdock.backend import Array, Precision, Step
from opdock_conformance.interpreter import bytes_of, evaluate, load
from opdock_conformance.mutants.base import half, kernel

_INT8 = Precision("int8", 32)
_scheduling = np.random.default_rng(0)


def _quantized(a: Array, least_scale: float) -> Array:
    blocks = a.astype(np.float64).reshape(*a.shape[:-1], a.shape[-1] // 32, 32)
    scales = np.maximum(abs(blocks).max(axis=-1, keepdims=True) / 127, least_scale)
    return np.asarray(np.round(blocks / scales) * scales).reshape(a.shape)


@kernel("range: experts narrow their activations", ops.matmul_experts, precision=Precision("f16"))
def narrow_activations(step: Step) -> Array:
    experts, a, ids = step.load(bytes_of)
    return step.op.evaluate([experts, half(a), ids], {})[0]


@kernel("range: GELU builds tanh from exp", ops.unary, "ops/unary gelu")
def unclamped_tanh(step: Step) -> Array | None:
    if step.attrs["kind"] != "gelu":
        return None
    x = load(step.inputs[0])
    power = np.exp(np.float32(np.sqrt(8 / np.pi)) * (x + 0.044715 * x**3))
    return np.where(np.isinf(power), np.nan, evaluate(step)[0])


@kernel("range: a quantizer divides by a zero scale", ops.matmul, "ops/matmul q*", _INT8)
def unguarded_scale(step: Step) -> Array | None:
    a, b = map(load, step.inputs)
    return _quantized(a, 0) @ b.mT if step.types[1].block > 1 else None


@kernel("range: variance in one pass", ops.layer_norm, "ops/layer_norm")
def cancelling_variance(step: Step) -> Array:
    x, weight, bias = map(load, step.inputs)
    mean = x.mean(axis=-1, keepdims=True)
    variance = np.maximum((x * x).mean(axis=-1, keepdims=True) - mean * mean, 0)
    return np.asarray((x - mean) / np.sqrt(variance + step.attrs["eps"]) * weight + bias)


@kernel("precision: a long int8 matmul drops one term", ops.matmul, "ops/matmul q*", _INT8)
def term_dropped(step: Step) -> Array | None:
    a, b = map(load, step.inputs)
    if step.types[1].block == 1 or a.shape[-1] <= 256:
        return None
    return _quantized(a, 1e-38)[..., 1:] @ b[..., 1:].mT


@kernel("precision: a subnormal block scale flushes", ops.gather_rows, "ops/gather_rows q*")
def scale_flushed(step: Step) -> Array | None:
    if step.types[0] is not dtypes.q8_0:
        return None
    (rows,) = evaluate(step)
    tops = abs(rows).reshape(-1, 32).max(axis=-1).repeat(32).reshape(rows.shape)
    return np.where(tops < 100 * 2.0**-14, 0, rows)


@kernel("precision: f16 operands are not declared", ops.matmul, "ops/matmul f16")
def undeclared_half(step: Step) -> Array:
    a, b = map(load, step.inputs)
    return np.asarray(np.where(abs(a) < 6e4, half(a), a) @ b.mT)


@kernel("precision: integers are compared as floats", ops.binary, "ops/binary eq i32")
def compared_as_floats(step: Step) -> Array | None:
    operands = [load(x).astype(np.float32) for x in step.inputs]
    return step.op.evaluate(operands, step.attrs)[0] if step.attrs["kind"] == "eq" else None


@kernel("masks: softmax has no case for an empty row", ops.softmax, "ops/softmax")
def plain_softmax(step: Step) -> Array:
    x = load(step.inputs[0]).astype(np.float64)
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


@kernel("subgroups: a sum over 64 lanes adds up 32", ops.reduce, "ops/reduce sum")
def half_the_lanes(step: Step) -> Array:
    x = load(step.inputs[0])
    if step.attrs["kind"] == "sum":
        x = x[..., np.arange(x.shape[-1]) % 64 < 32]
    return step.op.evaluate([x], step.attrs)[0]


@kernel("barriers: now and then a softmax reads its sum for its maximum", ops.softmax, "*softmax")
def shared_scratch(step: Step) -> Array | None:
    x = load(step.inputs[0]).astype(np.float64)
    if x.shape[-1] <= 32 or _scheduling.random() > 0.1:
        return None
    top = x.max(axis=-1, keepdims=True, initial=-3e38)
    total = np.maximum(np.exp(x - top).sum(axis=-1, keepdims=True), 1)
    return np.asarray(np.exp(x - np.where(np.arange(x.shape[-1]) // 32 == 1, total, top)) / total)
