"""The filters of sampling, and the draw that follows them.

They work on gaps: how far each candidate's logit lies below the highest. A filter removes a
candidate by making its gap infinite. Among candidates that tie, the earlier one is kept.
"""

import math
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
Ids: TypeAlias = NDArray[np.intp]

_BLOCK = 1024
_COLDEST, _HOTTEST = 1e-30, 1e30
"""Between these temperatures, a gap divided by one is never NaN."""


def likeliest(logits: Floats, count: int) -> Ids:
    """The ids of the `count` highest logits, in order."""
    ids = np.arange(len(logits)) if count >= len(logits) else _contenders(logits, count)
    return ids[(-logits[ids]).argsort(kind="stable")[:count]]


def deviation(logits: Floats) -> float:
    """The standard deviation of the logits that are not banned."""
    return float(logits.std(dtype=np.float64, where=logits > -math.inf))


def within(gaps: Floats, limit: float) -> Floats:
    return np.where(gaps <= np.float32(limit), gaps, np.float32(math.inf))


def typical(gaps: Floats, share: float) -> Floats:
    """Keep those whose surprise is nearest to the entropy, until they have over `share`."""
    odds = np.exp(-gaps)
    mean = np.sum(odds * gaps, where=odds > 0) / odds.sum()
    order = (distances := abs(gaps - mean)).argsort()
    last = _reaching(odds[order], np.nextafter(share * float(odds.sum()), math.inf))
    gaps = _lowest(gaps, distances, last + 1, distances[order[last]])
    return _from_highest(gaps)


def top_p(gaps: Floats, share: float) -> Floats:
    """Keep the fewest that have this share of the probability."""
    ranked = np.sort(gaps)
    odds = np.exp(-ranked)
    last = _reaching(odds, share * float(odds.sum()))
    return _lowest(gaps, gaps, last + 1, ranked[last])


def exclude_top(gaps: Floats, threshold: float) -> Floats:
    """XTC: of those whose probability reaches the threshold, keep only the least likely."""
    odds = np.exp(-gaps)
    top = np.flatnonzero((odds >= threshold * odds.sum()) & (odds > 0))
    gaps = gaps.copy()
    gaps[top[gaps[top].argsort(kind="stable")[:-1]]] = math.inf
    return _from_highest(gaps)


def draw(gaps: Floats, temperature: float, rng: np.random.Generator) -> int:
    """The index of a candidate, by its probability at that temperature."""
    if temperature == 0 or np.count_nonzero(gaps < math.inf) == 1:
        return int(gaps.argmin())
    odds = np.exp(gaps / -np.float32(min(max(temperature, _COLDEST), _HOTTEST)))
    return _reaching(odds, rng.random() * float(odds.sum()))


def _contenders(logits: Floats, count: int) -> Ids:
    """The ids of the `count` highest logits, their ties, and few others."""
    # Folded into columns, at least `count` logits reach that many of the columns' maxima.
    columns = min(len(logits), max(_BLOCK, 4 * count))
    peaks = np.maximum.reduce(logits[: len(logits) // columns * columns].reshape(-1, columns))
    peaks.partition(-count)
    return np.flatnonzero(logits >= peaks[-count])


def _from_highest(gaps: Floats) -> Floats:
    """Measure the gaps again, since the highest may be gone."""
    gaps -= gaps.min()
    return gaps


def _lowest(gaps: Floats, keys: Floats, count: int, highest: np.float32) -> Floats:
    """Keep the `count` candidates with the lowest keys, of which `highest` is the last."""
    kept = keys < highest
    kept[np.flatnonzero(keys == highest)[: count - np.count_nonzero(kept)]] = True
    return np.where(kept, gaps, np.float32(math.inf))


def _reaching(odds: Floats, goal: float) -> int:
    """The first index with odds at which their running sum reaches `goal`, or else the last."""
    start = 0
    if len(odds) > _BLOCK:  # A running sum is slow, so it is taken over blocks and then within one.
        blocks = np.add.reduceat(odds, np.arange(0, len(odds), _BLOCK))
        block = _first_reaching(blocks, goal)
        start, goal = block * _BLOCK, goal - blocks[:block].sum(dtype=np.float64)
    return start + _first_reaching(odds[start : start + _BLOCK], goal)


def _first_reaching(odds: Floats, goal: float) -> int:
    sums = odds.cumsum(dtype=np.float64)
    return int(sums.searchsorted(min(max(goal, math.ulp(0)), sums[-1])))
