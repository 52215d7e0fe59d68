"""Cases of a mixture of experts, with ids that repeat, crowd one expert or name none."""

from dataclasses import replace

import numpy as np

from opdock import DType, ops
from opdock.dtypes import i32
from opdock_conformance.calls import Call, Operands
from opdock_conformance.combinations.filling import Filler, segmented
from opdock_conformance.combinations.signatures import (
    PAST_THE_GRID,
    TOKENS,
    WIDTH,
    Axis,
    Choice,
    Signature,
    Slot,
    output,
    type_of,
)
from opdock_conformance.strategies.base import IDS, WEIGHT_TYPES, activations, row_ids, strategy

_SIGNATURE = Signature(
    {
        "experts": Axis((2, 4, 8, 32, 128), most=1100, alone=PAST_THE_GRID, may_be_empty=True),
        "N": replace(WIDTH, blocked=False),
        "K": replace(WIDTH, may_be_empty=True),
        "tokens": TOKENS,
        "slots": Axis((1, 2, 4, 8), most=140, alone=PAST_THE_GRID),
    },
    {
        "experts": Slot("experts N K", type_of, "table"),
        "a": Slot("tokens slots K"),
        "ids": Slot("tokens slots", i32),
        "out": output("tokens slots N"),
    },
    {"the rows of a": Choice(("one for each slot", "one for each token"))}
    | IDS
    | segmented("experts"),
    work="tokens slots N K",
    effort=2,
)


@strategy(ops.matmul_experts, _SIGNATURE, 0.8, WEIGHT_TYPES, batched=("a", "ids"))
def matmul_experts(f: Filler, dtype: DType) -> Call:
    count = f.size()["experts"]
    tokens, slots, k = f.shape("a")
    shared = f.levels["the rows of a"] == "one for each token"
    a, flavour, (exact, lossless) = activations(f, (tokens, 1 if shared else slots, k), dtype)
    experts, ids = f.any_table("experts", flavour), row_ids(f, (tokens, slots), count)
    if not shared and all(a.layout.strides):  # A row with no expert may be junk.
        unused = (ids.values() < 0) | (ids.values() >= count)
        a.layout.blocks(a.dtype, a.parent).view(np.float32)[unused] = np.nan
    operands: Operands = {"experts": experts, "a": a, "ids": ids}
    exact &= dtype.block == 1 or experts[0].is_weight  # Only raw blocks have whole scales.
    return Call(ops.matmul_experts, operands, (f.output(),), {}, exact, lossless)
