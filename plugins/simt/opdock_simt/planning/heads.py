"""The norms, RoPE and cache writes of Q, K and V, in one launch."""

from collections.abc import Callable, Sequence

from opdock.backend import HeadChain, Step, View
from opdock_simt.planning.arguments import Long, Value, ceil_div, grid
from opdock_simt.runtime import Launch
from opdock_simt.source import THREADS, Kernel

_CHAINS, _TEAM, _WIDEST = 3, 32, 512

HEADS = Kernel("heads", (("TEAM", _TEAM), ("WIDEST", _WIDEST)))


def fusable(chains: Sequence[HeadChain], needed: Callable[[Step], bool]) -> list[HeadChain]:
    """The leading steps of each chain that one launch can take.

    It has one set of angles and of ids, caches of one segment, and one f32 result for each chain.
    """
    taken: list[HeadChain] = []
    for norm, rope, store in chains:
        if rope and (
            (norm and needed(norm)) or not _agrees(rope, [x.rope for x in taken], _angles)
        ):
            rope = store = None
        if store and (
            len(store.tables[0]) > 1 or not _agrees(store, [x.store for x in taken], _ids)
        ):
            store = None
        chain = HeadChain(norm, rope, store)
        if any(chain) and 0 < _operand(chain).shape[2] <= _WIDEST:
            taken.append(chain)
    return taken


def launch(chains: Sequence[HeadChain], keeps: Sequence[bool]) -> Launch:
    """Chains from `fusable`. Those that it `keeps` store the result of their norm or RoPE."""
    x = _operand(chains[0])
    operands = [value for each in zip(chains, keeps, strict=True) for value in _operands(*each)]
    absent: list[Value] = [x, x, x, x, Long(0), 0, 0, 0, 0.0] * (_CHAINS - len(chains))
    cosines, sines, adjacent = next((_angles(c.rope) for c in chains if c.rope), (x, x, False))
    ids = next((_ids(chain.store) for chain in chains if chain.store), x)
    groups = sum(ceil_div(_operand(chain).shape[1], THREADS // _TEAM) for chain in chains)
    shared = cosines, sines, ids, cosines.shape[1], adjacent
    return grid(HEADS, x.shape[0] * groups, *operands, *absent, *shared)


def _operands(chain: HeadChain, keeps: bool) -> tuple[Value, ...]:
    (norm, rope, store), x = chain, _operand(chain)
    # An operand that the chain lacks is not read, and `x` stands in for it.
    weight, eps = (norm.inputs[1], float(norm.attrs["eps"])) if norm else (x, 0.0)
    out = last.outputs[0] if (last := rope or norm) else x
    cache = store.tables[0][0] if store else x
    stages = sum(bool(each) << bit for bit, each in enumerate((norm, rope, keeps, store)))
    return x, weight, out, cache, Long(cache.shape[0]), *x.shape[1:], stages, eps


def _operand(chain: HeadChain) -> View:
    first = next(filter(None, chain))
    return first.inputs[first is chain.store]


def _angles(rope: Step) -> tuple[View, View, bool]:
    return rope.inputs[1], rope.inputs[2], rope.attrs["pairs"] == "adjacent"


def _ids(store: Step) -> View:
    return store.inputs[0]


def _agrees(step: Step, others: Sequence[Step | None], key: Callable[[Step], object]) -> bool:
    return all(key(other) == key(step) for other in others if other)
