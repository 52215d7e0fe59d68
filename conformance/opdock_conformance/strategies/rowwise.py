"""Cases of the fused ops that map each row to a row."""

from dataclasses import replace

import numpy as np

from opdock import ops
from opdock.dtypes import f32
from opdock_conformance.calls import Call
from opdock_conformance.combinations.filling import Filler
from opdock_conformance.combinations.signatures import (
    HEAD_SIZE,
    HEADS,
    TOKENS,
    Choice,
    Signature,
    Slot,
    output,
)
from opdock_conformance.strategies.base import MASKS, ORDER, masked, ordered, strategy
from opdock_conformance.strategies.primitives import MATRIX, ROWS

_EPSILONS = {"eps": Choice(("1e-5", "1e-6", "1e-12", "0.5"))}
_X, _OUT = {"x": Slot(ROWS)}, {"out": output(ROWS, f32, "x")}
_VECTOR = Slot("columns", f32, "weight")

_RMS_NORM = Signature(MATRIX, _X | {"weight": _VECTOR} | _OUT, _EPSILONS)


@strategy(ops.rms_norm, _RMS_NORM, 1.5, batched=("x",))
def rms_norm(f: Filler) -> Call:
    f.size()
    operands = {"x": f.any_operand("x"), "weight": f.any_operand("weight", f.other_flavour())}
    return Call(ops.rms_norm, operands, (f.output(),), {"eps": float(f.levels["eps"])})


_LAYER_NORM = Signature(
    MATRIX,
    _X | {"weight": _VECTOR, "bias": _VECTOR} | _OUT,
    # A mean far from zero is what a one-pass variance gets wrong.
    _EPSILONS | {"the mean": Choice(("0", "0", "1000"))},
)


@strategy(ops.layer_norm, _LAYER_NORM, 1.5, batched=("x",))
def layer_norm(f: Filler) -> Call:
    f.size()
    operands = {"x": f.operand("x", f.values("x") + int(f.levels["the mean"]))}
    operands |= {name: f.any_operand(name, f.other_flavour()) for name in ("weight", "bias")}
    return Call(ops.layer_norm, operands, (f.output(),), {"eps": float(f.levels["eps"])})


@strategy(ops.softmax, Signature(MATRIX, _X | _OUT, MASKS | ORDER), 1.5, batched=("x",))
def softmax(f: Filler) -> Call:
    f.size()
    return Call(
        ops.softmax, {"x": f.operand("x", masked(f, ordered(f, f.values("x"))))}, (f.output(),)
    )


_GLU = Signature(
    MATRIX, {"gate": Slot(ROWS), "up": Slot(ROWS), "out": output(ROWS, f32, "gate up")}
)


@strategy(ops.glu, _GLU, 0.5, ops.glu.kinds, batched=("gate", "up"))
def glu(f: Filler, kind: str) -> Call:
    f.size()
    operands = {"gate": f.any_operand("gate"), "up": f.any_operand("up", f.other_flavour())}
    return Call(ops.glu, operands, (f.output(),), {"kind": kind})


_HEADS, _ANGLES = "tokens heads width", Slot("tokens _")
_ROPE = Signature(
    {"tokens": TOKENS, "heads": HEADS, "width": replace(HEAD_SIZE, blocked=False)},
    {"x": Slot(_HEADS), "cos": _ANGLES, "sin": _ANGLES, "out": output(_HEADS, f32, "x")},
    {"the rotation": Choice(("of the whole head", "of half of it", "of any part"))},
)


@strategy(ops.rope, _ROPE, 1.2, ops.rope.pairings, batched=("x", "cos", "sin"))
def rope(f: Filler, pairs: str) -> Call:
    most = f.size()["width"] // 2
    counts = {"of the whole head": most, "of half of it": most // 2}
    shape = f.extents["tokens"], counts.get(f.levels["the rotation"], f.d.integer(0, most))
    if f.exact:
        cos, sin = (f.values(name, shape=shape) for name in ("cos", "sin"))
    else:
        angles = f.d.rng().uniform(-np.pi, np.pi, shape)
        cos, sin = np.cos(angles), np.sin(angles)
    operands = {"x": f.any_operand("x"), "cos": f.operand("cos", cos), "sin": f.operand("sin", sin)}
    return Call(ops.rope, operands, (f.output(),), {"pairs": pairs}, exact=f.exact)
