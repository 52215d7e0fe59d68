"""N-gram lookup: the draft is what followed the last tokens, where they came before."""

import itertools
import sys
from collections import abc, defaultdict

from opdock.backend import Array
from opdock_llm.engine.drafting.drafter import Drafter, Tally
from opdock_llm.engine.job import Job

_SHORTEST, _LONGEST = 2, 32
"""The most tokens of a match that count. A longer one is no more to be trusted."""
_EVEN_ODDS = 4
"""Until a request shows otherwise, a match of this length goes on half of the time."""


class _Echo:
    """The longest earlier match of a text's end, kept up as the text grows."""

    def __init__(self) -> None:
        self._text = ""  # A character for each token, so that `rfind` does the searching.
        self.source = self.length = 0
        """Where the match ends, and its length, which is 0 if there is none."""
        self._tallies: defaultdict[int, Tally] = defaultdict(Tally)

    def read(self, tokens: list[int]) -> None:
        """Catch up. Each guess is scored, drafted or not, so learning costs no step anything."""
        for token in tokens[len(self._text) :] if self.length else ():
            hit = token == tokens[self.source]
            self._tallies[self.length.bit_length()].count(hit, 1)
            self.source, self.length = self.source + 1, hit * min(self.length + 1, _LONGEST)
            if not hit:
                break
        self._text += "".join(chr(token % sys.maxunicode) for token in tokens[len(self._text) :])
        if not self.length:
            self._search()

    def chance(self, ahead: int) -> float:
        """The chance that the match goes on, once it has for `ahead` more tokens."""
        length = min(self.length + ahead, _LONGEST)
        return self._tallies[length.bit_length()].chance(length / (length + _EVEN_ODDS))

    def _search(self) -> None:
        text, end = self._text, len(self._text) - 1
        for length in range(_SHORTEST, _LONGEST + 1):
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            end = start + length  # A longer match cannot end later.
            self.source, self.length = end, length


class Lookup(Drafter):
    free = True

    def __init__(self, vocab_size: int) -> None:
        self._vocabulary = range(vocab_size)
        self._echoes: defaultdict[Job, _Echo] = defaultdict(_Echo)

    def chances(self, job: Job, most: int) -> list[float]:
        (echo := self._echoes[job]).read(job.tokens)
        return list(map(echo.chance, range(most))) if echo.length else []

    def draft(self, lengths: abc.Mapping[Job, int]) -> dict[Job, list[int]]:
        return {job: self._sequel(job, length) for job, length in lengths.items()}

    def observe(self, job: Job, drafted: int, kept: int, hidden: Array | None) -> None:
        """It learns from the job's tokens alone."""

    def leave(self, job: Job) -> None:
        self._echoes.pop(job, None)

    def reset(self) -> None:
        self._echoes.clear()

    def _sequel(self, job: Job, length: int) -> list[int]:
        """The tokens that followed a match, repeated if they run out, and up to any image."""
        source = self._echoes[job].source
        tokens = itertools.islice(itertools.cycle(job.tokens[source : source + length]), length)
        return list(itertools.takewhile(self._vocabulary.__contains__, tokens))
