"""Cases of the fused ops that map each row to a row."""

import numpy as np

from opdock import ops
from opdock.dtypes import f32
from opdock_conformance.calls import Call
from opdock_conformance.drawing import Drawer
from opdock_conformance.strategies.base import maybe_masked, strategy

_EPSILONS = (1e-5, 1e-6, 1e-12, 0.5)


@strategy(ops.rms_norm, 1.5, batched=("x",))
def rms_norm(d: Drawer) -> Call:
    shape = d.shape()
    x, weight = d.any_operand(shape, f32), d.any_operand(shape[-1:], f32, weight=d.weight())
    attrs = {"eps": d.pick(_EPSILONS)}
    return Call(ops.rms_norm, {"x": x, "weight": weight}, (d.output(shape, f32, x),), attrs)


@strategy(ops.layer_norm, 1.5, batched=("x",))
def layer_norm(d: Drawer) -> Call:
    shape = d.shape()
    # A mean far from zero is what a one-pass variance gets wrong.
    x = d.operand(d.values(shape) + d.pick([0, 0, 1e3]))
    weight, bias = (d.any_operand(shape[-1:], f32, weight=d.weight()) for _ in "wb")
    operands, attrs = {"x": x, "weight": weight, "bias": bias}, {"eps": d.pick(_EPSILONS)}
    return Call(ops.layer_norm, operands, (d.output(shape, f32, x),), attrs)


@strategy(ops.softmax, 1.5, batched=("x",))
def softmax(d: Drawer) -> Call:
    shape = d.shape()
    x = d.operand(maybe_masked(d, d.values(shape)))
    return Call(ops.softmax, {"x": x}, (d.output(shape, f32, x),))


@strategy(ops.glu, 0.5, ops.glu.kinds, batched=("gate", "up"))
def glu(d: Drawer, kind: str) -> Call:
    shape = d.shape()
    gate, up = d.any_operand(shape, f32), d.any_operand(shape, f32)
    return Call(
        ops.glu, {"gate": gate, "up": up}, (d.output(shape, f32, gate, up),), {"kind": kind}
    )


@strategy(ops.rope, 1.2, ops.rope.pairings, batched=("x", "cos", "sin"))
def rope(d: Drawer, pairs: str) -> Call:
    tokens, _, width = shape = d.shape(3)
    rotated = (tokens, d.integer(0, width // 2) if d.chance(2) else width // 2)
    if exact := d.chance(3):
        cos, sin = (d.values(rotated, f32, "integers") for _ in "cs")
    else:
        angles = d.rng().uniform(-np.pi, np.pi, rotated)
        cos, sin = np.cos(angles), np.sin(angles)
    x = d.any_operand(shape, f32, "integers" if exact else None)
    operands = {"x": x, "cos": d.operand(cos), "sin": d.operand(sin)}
    return Call(ops.rope, operands, (d.output(shape, f32, x),), {"pairs": pairs}, exact=exact)
