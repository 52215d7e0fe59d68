"""Cases of a mixture of experts, with ids that repeat, crowd one expert or name none."""

import numpy as np

from opdock import DType, ops
from opdock_conformance.calls import Call, Operands
from opdock_conformance.drawing import Drawer, volume
from opdock_conformance.strategies.base import WEIGHT_TYPES, activations, row_ids, strategy


@strategy(ops.matmul_experts, 0.8, WEIGHT_TYPES, batched=("a", "ids"))
def matmul_experts(d: Drawer, dtype: DType) -> Call:
    count = d.axis(260 if d.chance(5) else 9)
    k = d.axis(min(1100, 2 * d.room // max(count, 1)), dtype.block)
    n = d.axis(4 * d.room // volume((count, k)))
    slots = d.extent(10)
    tokens = d.axis(min(300, 32 * d.room // volume((slots, max(n, 8), max(k, 8)))))
    a, flavour, exactness = activations(d, (tokens, d.pick([1, slots]), k), dtype)
    flavour, weight = flavour or d.flavour(), d.weight() or d.weight()
    experts = tuple(
        d.any_operand((cut.stop - cut.start, n, k), dtype, flavour, weight=weight)
        for cut in d.segments(count)
    )
    ids = row_ids(d, (tokens, slots), count)
    if a.layout.shape[1] == slots and all(a.layout.strides):  # A row with no expert may be junk.
        unused = (ids.values() < 0) | (ids.values() >= count)
        a.layout.blocks(a.dtype, a.parent).view(np.float32)[unused] = np.nan
    operands: Operands = {"experts": experts, "a": a, "ids": ids}
    return Call(ops.matmul_experts, operands, (d.output((tokens, slots, n)),), {}, *exactness)
