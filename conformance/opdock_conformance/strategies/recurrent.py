"""Cases of the recurrences: several runs of tokens, with forks, snapshots and fresh starts."""

import numpy as np

from opdock import ops
from opdock.backend import Array
from opdock.dtypes import f32, i32
from opdock_conformance.calls import Call, Operands
from opdock_conformance.drawing import Drawer
from opdock_conformance.operands import Operand
from opdock_conformance.strategies.base import strategy

_CONTINUE, _NOWHERE = -1, (-2, 2**31 - 1, -(2**31))


@strategy(ops.causal_conv1d, 1.5, batched=("x", "slots"))
def causal_conv1d(d: Drawer) -> Call:
    taps, tokens = d.pick([4, 3, 2, 1, 5, 9][: 3 if d.thin else None]), d.axis(300)
    channels, exact = d.axis(d.room // max(tokens, 4 * taps)), d.chance(2)
    flavour = "integers" if exact else None
    slots, count = _slots(d, tokens)
    operands: Operands = {
        "states": _states(d, d.values((count, taps - 1, channels), f32, flavour), slots),
        "x": d.any_operand((tokens, channels), f32, flavour),
        "weight": d.any_operand((channels, taps), f32, flavour, weight=d.weight()),
        "slots": d.operand(slots, i32, repeats=False),
    }
    return Call(ops.causal_conv1d, operands, (d.output((tokens, channels)),), exact=exact)


@strategy(
    ops.gated_delta,
    0.5,
    ops.gated_delta.orders,
    batched=("q", "k", "v", "decay", "beta", "slots"),
)
def gated_delta(d: Drawer, order: str) -> Call:
    real = d.real or (not d.thin and d.chance(12))
    width, value_width = (d.pick([64, 128]) if real else d.extent(40) for _ in "kv")
    groups = max(1, d.axis(2 if real else 4))
    heads = groups * d.pick([1, 2] if real or d.thin else [1, 2, 3, 4])
    tokens = d.extent(140 if d.chance(6) and not real else 12)
    rng, (slots, count) = d.rng(), _slots(d, tokens)
    # Keys of at most unit length, as models make them, keep the update stable.
    k = d.values((tokens, groups, width), f32, d.pick(["normal", "sparse", "one sign"]))
    k /= np.maximum(np.linalg.norm(k, axis=-1, keepdims=True), 1e-6)
    operands: Operands = {
        "states": _states(d, d.values((count, heads * width, value_width)), slots),
        "q": d.any_operand((tokens, groups, width), f32),
        "k": d.operand(k, repeats=False),
        "v": d.any_operand((tokens, heads, value_width), f32),
        "decay": d.operand(-rng.random((tokens, heads)) * d.pick([0, 0.1, 1, 5, 100])),
        "beta": d.operand(rng.random((tokens, heads)) * d.pick([1, 1, 2])),
        "slots": d.operand(slots, i32, repeats=False),
    }
    out = d.output((tokens, heads, value_width))
    return Call(ops.gated_delta, operands, (out,), {"heads": order})


def _slots(d: Drawer, tokens: int) -> tuple[Array, int]:
    """Each token's source and target, and the number of slots in the table."""
    rng, slots = d.rng(), np.full((tokens, 2), _CONTINUE)
    runs = min(tokens, d.pick([1, 2] if d.thin else [1, 2, 3, 9]))
    count = 2 * runs + 1 + d.integer(0, 2)
    shared, *free = rng.permutation(count).tolist()
    starts = [0, *sorted(map(int, 1 + rng.permutation(max(tokens - 1, 0))[: max(runs - 1, 0)]))]
    for start, stop in zip(starts[:runs], [*starts[1:], tokens], strict=False):
        own, other = free.pop(), free.pop()
        sources = [own, own, shared, count, d.pick(_NOWHERE), *[_CONTINUE] * (start == 0)]
        slots[start, 0] = d.pick(sources)
        if d.chance(2):
            slots[d.integer(start, stop - 1), 1] = other
        slots[stop - 1, 1] = d.pick([own, own, own, count, d.pick(_NOWHERE)])
    return slots, count


def _states(d: Drawer, states: Array, slots: Array) -> tuple[Operand, ...]:
    if d.chance(2):
        states[~np.isin(np.arange(len(states)), slots[:, 0])] = np.nan
    return tuple(d.operand(states[cut], repeats=False) for cut in d.segments(len(states)))
