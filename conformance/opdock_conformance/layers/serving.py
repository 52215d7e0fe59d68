"""Calls at the limits that serving a model reaches, and that no pair of levels is sure to meet."""

from dataclasses import replace

import numpy as np

from opdock import DType, ops
from opdock.dtypes import CACHE_TYPES, bf16, f16, f32, i32
from opdock_conformance.calls import Call
from opdock_conformance.cases import Subject
from opdock_conformance.combinations import sizes
from opdock_conformance.combinations.dimensions import BATCH_AXES, OTHER_AXES, SIZE, VALUES
from opdock_conformance.drawing import Drawer
from opdock_conformance.strategies.attention import attention
from opdock_conformance.strategies.attention_sinks import attention_with_sinks
from opdock_conformance.strategies.primitives import top_k

_MOST_DECODED = 8
_SCORES = 1 << 23
"""The most multiply-adds for the scores of a call's spans."""
_WIDEST_TABLE = 1 << 17
_PADDED_SCORES = 1 << 27
"""The same for its whole page table, all of which a decomposed attention visits."""
_PAST_F16 = 2.0**17


def attention_call(
    d: Drawer, queries: int, context: int, dtype: DType | None = None, flavour: str = "normal"
) -> Call:
    """A decode step or a prefill with a model's heads. Masked cells hold NaN or infinity."""
    is_decode, width = queries <= _MOST_DECODED, d.pick([64, 128, 256])
    heads, group = d.pick([(1, 4), (2, 2), (2, 1), (1, 7), (2, 4)])
    sequences = queries if is_decode else d.pick([1, 1, 3])
    longest = max(2 * queries, _SCORES // (queries * heads * group * width))
    extents = {"queries": queries, "context": min(context, longest), "sequences": sequences}
    extents |= {"heads": heads, "group": group, "width": width}
    given = {SIZE: sizes.NO_LIMIT.name, VALUES.name: flavour}
    given[OTHER_AXES.name] = sizes.DECODE if is_decode else sizes.PREFILL
    strategy = attention_with_sinks if not dtype and d.chance(6) else attention
    variant = (dtype or d.pick([f16, f16, *CACHE_TYPES]),)
    return strategy.any_call(d, given, variant if strategy is attention else (f16,), extents)


def _wide_table(d: Drawer) -> Call:
    """A server with few fixed shapes gives a table as wide as its context, whatever the spans."""
    call = attention_call(d, d.tokens([1, 1, 1, 4, 16, 40]), d.pick([40, 3, 300, 9000]))
    pages, q = call.flat()["pages"].values(), call.flat()["q"]
    positions = min(_WIDEST_TABLE, _PADDED_SCORES // int(np.prod(q.layout.shape)))
    spare = max(0, positions // call.attrs["page_size"] - pages.shape[1])
    pages = np.pad(pages, [(0, 0), (0, spare)], constant_values=d.pick([-1, 0]))
    wide = d.place(i32, d.layout(pages.shape), i32.encode(pages))
    return replace(call, operands={**call.operands, "pages": wide})


def _past_f16(d: Drawer) -> Call:
    """A prefill whose values or queries would overflow the f16 of a matrix unit."""
    dtype = d.pick([f16, f32, bf16, f16, *CACHE_TYPES])
    call = attention_call(d, d.tokens([64, 17, 100]), d.pick([128, 200]), dtype, "outliers")
    if dtype in (f32, bf16) and d.chance(2):
        return call
    q = call.flat()["q"]  # The scale takes the factor out again, so the scores stay as they were.
    large = d.place(f32, q.layout, f32.encode(q.values() * _PAST_F16))
    attrs = {**call.attrs, "scale": call.attrs["scale"] / _PAST_F16}
    return replace(call, operands={**call.operands, "q": large}, attrs=attrs)


def _one_key_past_f16(d: Drawer) -> Call:
    """Of a context that is split, only the part with that key takes a device's slower path."""
    dtype = d.pick([f32, bf16])
    call = attention_call(d, d.tokens([17, 20, 33]), d.pick([700, 1100]), dtype, "sparse")
    table, q = call.operands["keys"], call.flat()["q"]
    assert isinstance(table, tuple)
    keys, queries = table[0].values().copy(), q.values().copy()
    seen = np.flatnonzero(np.isfinite(keys[:, 0, 0]))
    keys[seen[len(seen) // 2 :][:1], :, 0], queries[..., 0] = _PAST_F16, 0
    table = d.place(dtype, table[0].layout, dtype.encode(keys)), *table[1:]
    q = d.place(f32, q.layout, f32.encode(queries))
    return replace(call, operands={**call.operands, "keys": table, "q": q})


def _candidates(d: Drawer) -> Call:
    """The best tokens of a whole vocabulary."""
    columns = d.pick([128_256, 100_001, 151_936, 262_144])
    extents = {"rows": d.tokens([1, 1, 3]), "columns": columns, "k": d.pick([64, 128, 65, 100])}
    given = {SIZE: sizes.NO_LIMIT.name, OTHER_AXES.name: sizes.DECODE}
    return top_k.any_call(d, given | {BATCH_AXES.name: BATCH_AXES.plain}, extents=extents)


_ATTENTION = ops.attention.name
SUBJECTS = [
    Subject("limits", "wide page tables", _wide_table, 0.2, _ATTENTION, native_only=True, cost=3),
    Subject("limits", "attention past f16", _past_f16, 0.2, _ATTENTION, cost=3),
    Subject("limits", "one key past f16", _one_key_past_f16, 0.1, _ATTENTION, cost=3),
    Subject("limits", "top_k of a vocabulary", _candidates, 0.08, ops.top_k.name, cost=3),
]
