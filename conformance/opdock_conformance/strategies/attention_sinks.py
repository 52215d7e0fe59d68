"""Cases of attention with sinks. They are apart, so a device that declines them loses no others."""

from dataclasses import replace

import numpy as np

from opdock import DType, ops
from opdock.dtypes import f16
from opdock_conformance.calls import Call
from opdock_conformance.combinations.filling import Filler
from opdock_conformance.combinations.signatures import Choice, Slot
from opdock_conformance.strategies.attention import attention
from opdock_conformance.strategies.base import strategy

_SIZES = Choice((*["like scores"] * 3, "of any size"), in_models=3)
_SIGNATURE = replace(
    attention.signature,
    slots={**attention.signature.slots, "sinks": Slot("heads*group", role="weight")},
    choices={**attention.signature.choices, "the sinks": _SIZES},
)


@strategy(ops.attention, _SIGNATURE, attention.share, [f16], batched=attention.batched)
def attention_with_sinks(f: Filler, dtype: DType) -> Call:
    call = attention.build(f, dtype)
    f.d.restart("sinks")
    # A sink matters most where it weighs as much as all of a query's cells.
    sinks = f.d.rng().normal(np.log1p(f.extents["context"]) / 2, 3, f.shape("sinks"))
    if f.levels["the sinks"] == "of any size":
        sinks = f.values("sinks", "any size")
    return replace(call, operands={**call.operands, "sinks": f.operand("sinks", sinks)})
