"""BPE merges from SentencePiece's scores: it joins the neighbours that make the best token.

So each way to cut a token into two others is a merge. Gemma's vocabulary has two million cuts to
try, which is why they are looked up all at once, by 64-bit polynomial hashes.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_BASE = 0x9E3779B97F4A7C15
_INVERSE = pow(_BASE, -1, 2**64)


def scored_merges(tokens: Sequence[str], scores: Sequence[float]) -> list[tuple[str, str]]:
    """The merges, best first, of tokens that are distinct and not empty."""
    if not tokens:
        return []
    lengths = np.fromiter(map(len, tokens), np.int64, len(tokens))
    starts = np.cumsum(lengths) - lengths

    # One entry for each character, which stands for the cut in front of it.
    owner = np.repeat(np.arange(len(tokens)), lengths)
    cut = np.arange(len(owner)) - starts[owner]
    points = np.frombuffer("".join(tokens).encode("utf-32-le"), "<u4") + 1
    terms = points * _powers(_BASE, lengths.max())[cut]
    before = np.cumsum(terms) - terms
    heads, wholes = before - before[starts][owner], np.add.reduceat(terms, starts)

    by_hash = np.argsort(wholes)
    ascending = wholes[by_hash]

    def find(hashes: NDArray[np.uint64]) -> NDArray[np.int64]:
        """The index of the token that has each hash, or -1."""
        at = np.searchsorted(ascending, hashes) % len(tokens)
        return np.where(ascending[at] == hashes, by_hash[at], -1)

    left = find(heads)
    at = np.flatnonzero((left >= 0) & (cut > 0))
    right = find((wholes[owner[at]] - heads[at]) * _powers(_INVERSE, lengths.max())[cut[at]])
    at, right = at[right >= 0], right[right >= 0]

    # SentencePiece breaks a tie leftmost first, so longer left parts must merge first.
    order = np.lexsort((-cut[at], -np.array(scores, np.float64)[owner[at]]))
    texts = np.array(tokens, object)
    return list(zip(texts[left[at[order]]], texts[right[order]], strict=True))


def _powers(base: int, count: int) -> NDArray[np.uint64]:
    factors = np.full(count, base, np.uint64)
    factors[0] = 1
    return np.cumprod(factors)
