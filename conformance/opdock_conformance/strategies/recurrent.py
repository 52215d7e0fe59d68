"""Cases of the recurrences: several runs of tokens, with forks, snapshots and fresh starts."""

from dataclasses import replace

import numpy as np

from opdock import ops
from opdock.backend import Array
from opdock.dtypes import f32, i32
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
)
from opdock_conformance.operands import Operand
from opdock_conformance.strategies.base import strategy

_CONTINUE, _NOWHERE = -1, (-2, 2**31 - 1, -(2**31))
_RUNS = Axis((1, 1, 2, 4), most=300, within="tokens")
_SLOTS = Slot("tokens _", i32, repeats=False)
_SPARE_SLOTS = 3

_CONV = Signature(
    {
        "tokens": TOKENS,
        "channels": WIDTH,
        "taps": Axis((3, 4), most=20),
        "runs": _RUNS,
    },
    {
        "states": Slot("runs taps channels", f32, "state", repeats=False),
        "x": Slot("tokens channels"),
        "weight": Slot("channels taps", f32, "weight"),
        "slots": _SLOTS,
        "out": output("tokens channels"),
    },
    segmented(),
    work="tokens channels taps",
    effort=16,
)


@strategy(ops.causal_conv1d, _CONV, 1.5, batched=("x", "slots"))
def causal_conv1d(f: Filler) -> Call:
    f.size(runs=f.segment_count + _SPARE_SLOTS)
    slots, count = _slots(f)
    shape = count, f.extents["taps"] - 1, f.extents["channels"]
    flavour = f.flavour if f.exact else f.other_flavour()
    operands: Operands = {
        "states": _states(f, f.values("states", shape=shape), slots),
        "x": f.any_operand("x"),
        "weight": f.any_operand("weight", flavour),
        "slots": f.operand("slots", slots),
    }
    return Call(ops.causal_conv1d, operands, (f.output(),), exact=f.exact)


_KEYS, _VALUES = "tokens heads D", "tokens heads*group E"
_GATED_DELTA = Signature(
    {
        # The reference takes the tokens one by one, and so does the op's decomposition.
        "tokens": replace(TOKENS, most=270),
        "heads": Axis((1, 2, 4, 16)),
        "group": Axis((1, 2), most=20),
        "D": Axis((64, 128), most=300, alone=PAST_THE_GRID),
        "E": Axis((64, 128), most=1100, alone=PAST_THE_GRID),
        "runs": replace(_RUNS, most=140),
    },
    {
        "states": Slot("runs heads*group*D E", f32, "state", repeats=False),
        "q": Slot(_KEYS),
        "k": Slot(_KEYS),
        "v": Slot(_VALUES),
        "decay": Slot("tokens heads*group"),
        "beta": Slot("tokens heads*group"),
        "slots": _SLOTS,
        "out": output(_VALUES),
    },
    {"the largest decay": Choice(("0", "0.1", "1", "5", "100")), **segmented()},
    work="tokens heads group D E",
    effort=32,
)


@strategy(
    ops.gated_delta,
    _GATED_DELTA,
    0.5,
    ops.gated_delta.orders,
    batched=("q", "k", "v", "decay", "beta", "slots"),
)
def gated_delta(f: Filler, order: str) -> Call:
    f.size(runs=f.segment_count + _SPARE_SLOTS)
    (slots, count), gates = _slots(f), f.shape("decay")
    # Keys of at most unit length, as models make them, keep the update stable.
    k = f.values("k", f.d.pick(["normal", "sparse", "one sign"]))
    k /= np.maximum(np.linalg.norm(k, axis=-1, keepdims=True), 1e-6)
    rng, largest_beta = f.d.rng(), f.d.pick([1, 1, 2])
    states = f.values("states", f.other_flavour(), (count, *f.shape("states")[1:]))
    operands: Operands = {
        "states": _states(f, states, slots),
        "q": f.any_operand("q", f.other_flavour()),
        "k": f.operand("k", k, whole_rows=True),
        "v": f.any_operand("v"),
        "decay": f.operand("decay", -rng.random(gates) * float(f.levels["the largest decay"])),
        "beta": f.operand("beta", rng.random(gates) * largest_beta),
        "slots": f.operand("slots", slots),
    }
    return Call(ops.gated_delta, operands, (f.output(),), {"heads": order})


def _slots(f: Filler) -> tuple[Array, int]:
    """Each token's source and target, and the number of slots in the table."""
    f.d.restart("slots")
    tokens, rng = f.extents["tokens"], f.d.rng()
    runs, slots = min(tokens, f.extents["runs"]), np.full((tokens, 2), _CONTINUE)
    snapshots = min(runs, _SPARE_SLOTS - 1)
    count = max(runs + snapshots + 1, f.segment_count)
    shared, *free = rng.permutation(count).tolist()
    starts = [0, *sorted(map(int, 1 + rng.permutation(tokens - 1)[: runs - 1]))]
    for at, (start, stop) in enumerate(zip(starts, [*starts[1:], tokens], strict=True)):
        # The first few runs are drawn, so that they shrink, and NumPy picks for the rest.
        pick = f.d.pick if at < 4 else lambda options: options[rng.integers(len(options))]
        own, nowhere = free.pop(), pick(_NOWHERE)
        slots[start, 0] = pick([own, own, shared, count, nowhere, *[_CONTINUE] * (start == 0)])
        if at >= runs - snapshots and pick([False, True]):
            slots[pick(range(start, stop)), 1] = free.pop()
        slots[stop - 1, 1] = pick([own, own, own, count, nowhere])
    return slots, count


def _states(f: Filler, states: Array, slots: Array) -> tuple[Operand, ...]:
    if f.d.chance(2):
        states[~np.isin(np.arange(len(states)), slots[:, 0])] = np.nan
    return f.table("states", states)
