"""Approximate reuse: after an edit in mid-prompt, cached keys and values move to new positions.

They were computed after other tokens than those that now come before them. So a sequence that
takes any is marked `approximate`, and the prefix tree keeps it apart from all exact ones.
"""

from collections import abc
from typing import NamedTuple

from opdock_llm.cache.manager import CacheManager
from opdock_llm.cache.pools import Sequence

_SHORTEST_TRUSTED = 16
"""Unrelated texts share shorter runs by chance, and a prompt made of those loses its meaning."""
_LONGEST_KEY = 16


class Match(NamedTuple):
    """Tokens of a prompt that a cached sequence has too."""

    start: int
    source: int
    """Where they start in the cached sequence."""
    length: int


def find_matches(tokens: list[int], cached: list[int], start: int, least: int) -> list[Match]:
    """The runs of at least `least` tokens that both have, from `start` on. It takes linear time."""
    # Every such run holds a whole block of the cached tokens, so only those are indexed.
    size = min(-(-least // 2), _LONGEST_KEY)
    places = reversed(range(start, len(cached) - size + 1, size))
    blocks = {tuple(cached[at : at + size]): at for at in places}
    matches, at = [], start
    while at + size <= len(tokens):
        if (source := blocks.get(tuple(tokens[at : at + size]))) is None:
            at += 1
            continue
        ahead = _agreeing(tokens, cached, range(at, len(tokens)), range(source, len(cached)))
        before = range(at - 1, max(start, at - size) - 1, -1)
        behind = _agreeing(tokens, cached, before, range(source - 1, -1, -1))
        if behind + ahead >= least:
            matches.append(Match(at - behind, source - behind, behind + ahead))
            at = start = at + ahead
        else:
            at += ahead - size + 1
    return matches


def _agreeing(a: list[int], b: list[int], in_a: range, in_b: range) -> int:
    pairs = enumerate(zip(in_a, in_b, strict=False))
    return next((count for count, (i, j) in pairs if a[i] != b[j]), min(len(in_a), len(in_b)))


def _trusted(matches: list[Match], start: int) -> abc.Iterator[Match]:
    """The long ones, and those that only a deletion parts from what was reused before them."""
    source = start
    for match in matches:
        if match.length >= _SHORTEST_TRUSTED or (match.start == start and match.source >= source):
            start, source = match.start + match.length, match.source + match.length
            yield match


class Shifts:
    """What one sequence can take from the cached one that is most like it.

    It holds none of that one's pages between steps, so any that are evicted are just computed.
    """

    def __init__(
        self, cache: CacheManager, sequence: Sequence, tokens: list[int], least: int
    ) -> None:
        """`sequence` has a prefix of `tokens` so far, and may take any of the rest."""
        self._cache, self._sequence = cache, sequence
        self._cached = cache.prefixes.nearest(tokens, sequence.salt)
        # An image's tokens are negative, and may move the positions of all that follow them.
        if min(tokens, default=0) < 0 or min(self._cached, default=0) < 0:
            self._cached = []
        found = find_matches(tokens, self._cached, len(sequence.tokens), least)
        self._matches = list(_trusted(found, len(sequence.tokens)))[::-1]

    @property
    def next_start(self) -> int | None:
        """The next length, if any, at which the sequence can take tokens."""
        return self._matches[-1].start if self._matches else None

    def take(self) -> int:
        """Extend the sequence by the matches that start at its end, and say by how many tokens."""
        length = len(self._sequence.tokens)
        while self.next_start == len(self._sequence.tokens):
            self._take(self._matches.pop())
        return len(self._sequence.tokens) - length

    def _take(self, match: Match) -> None:
        cache, sequence = self._cache, self._sequence
        if not sequence.approximate:
            cache.prefixes.store(sequence)  # What it has so far can still serve any request.
        wanted = self._cached[: match.source + match.length]
        source, _ = cache.prefixes.restore(wanted, sequence.salt, approximate=True)
        if len(source.tokens) > match.source and cache.fetch(source, alone=False):
            cache.shift(source, match.source, sequence)
        cache.release(source)
