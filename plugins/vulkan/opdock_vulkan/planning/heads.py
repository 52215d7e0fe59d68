"""The norms, RoPE and cache writes of Q, K and V, in one dispatch."""

import itertools
from collections.abc import Sequence

from opdock.backend import HeadChain, View
from opdock_vulkan.planning.dispatch import (
    ELEMENT_WORK,
    Address,
    Argument,
    Kernel,
    Plan,
    Table,
    type_id,
)

# These must match heads.comp.
_THREADS, _WIDEST_HEAD, _MOST_CHAINS = 64, 1024, 3

_MOVES = 4
"""The most times that a chain reads or writes each element."""


def fits(chains: Sequence[HeadChain]) -> bool:
    return all(_operand(chain).shape[2] <= _WIDEST_HEAD for chain in chains)


def heads(plan: Plan, chains: Sequence[HeadChain]) -> None:
    tokens, counts, widths = zip(*(_operand(chain).shape for chain in chains), strict=True)
    *starts, total = itertools.accumulate(counts, initial=0)
    plan.add(
        Kernel.of("heads"),
        tokens[0] * total,
        (_MOVES * max(widths) + _THREADS) * ELEMENT_WORK,
        first_heads=(*starts, *[total] * (_MOST_CHAINS - len(starts)), total),
        chains=[*map(_fields, chains)],
    )


def _operand(chain: HeadChain) -> View:
    if first := chain.norm or chain.rope:
        return first.inputs[0]
    assert chain.store
    return chain.store.inputs[1]


def _fields(chain: HeadChain) -> dict[str, Argument]:
    x = _operand(chain)
    fields: dict[str, Argument] = {"x": Address(x), "width": x.shape[2]}
    if norm := chain.norm:
        fields |= {
            "has_norm": True,
            "weight": Address(norm.inputs[1]),
            "eps": float(norm.attrs["eps"]),
            "normed": Address(norm.outputs[0], written=True),
        }
    if rope := chain.rope:
        _, cosines, sines = rope.inputs
        fields |= {
            "has_rope": True,
            "cosines": Address(cosines),
            "sines": Address(sines),
            "pairs": cosines.shape[1],
            "adjacent": rope.attrs["pairs"] == "adjacent",
            "rotated": Address(rope.outputs[0], written=True),
        }
    if store := chain.store:
        fields |= {
            "has_write": True,
            "ids": Address(store.inputs[0]),
            "table": Table(store.tables[0], written=True),
            "type": type_id(store.tables[0][0]),
        }
    return fields
