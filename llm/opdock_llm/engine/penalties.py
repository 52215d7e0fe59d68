"""The penalties of sampling. Each follows a sequence's tokens, and lowers the logits of some."""

import bisect
import itertools
import math
from collections import Counter, OrderedDict, abc
from typing import Protocol

import numpy as np

from opdock_llm.engine.filters import Floats, Ids
from opdock_llm.engine.sampling import MAX_BREAKER, Sampling

_LARGEST = float(np.finfo(np.float32).max)


class Penalty(Protocol):
    def add(self, token: int) -> None: ...

    def apply(self, logits: Floats) -> None: ...


def penalties_for(
    sampling: Sampling, prompt: abc.Sequence[int], spell: abc.Callable[[int], bytes]
) -> list[Penalty]:
    """Those that are turned on, in llama.cpp's order."""
    penalties: list[Penalty] = []
    if sampling.repeat_penalty != 1 and sampling.repeat_last_n:
        penalties.append(RepeatPenalty(sampling, prompt))
    if sampling.presence_penalty or sampling.frequency_penalty:
        penalties.append(CountPenalty(sampling))
    if "dry" in sampling.active_samplers:
        penalties.append(DryPenalty(sampling, prompt, spell))
    return penalties


class RepeatPenalty:
    """Scales the logits of the tokens in a window at the sequence's end."""

    def __init__(self, sampling: Sampling, prompt: abc.Sequence[int]) -> None:
        self._penalty, window = sampling.repeat_penalty, sampling.repeat_last_n
        self._window, self._length = math.inf if window < 0 else window, 0
        self._last_seen: OrderedDict[int, int] = OrderedDict()
        """Each token's latest position, oldest first."""
        for token in _last(prompt, window):
            self.add(token)

    def add(self, token: int) -> None:
        self._last_seen[token] = self._length
        self._last_seen.move_to_end(token)
        self._length += 1
        if self._length - next(iter(self._last_seen.values())) > self._window:
            self._last_seen.popitem(last=False)

    def apply(self, logits: Floats) -> None:
        old = logits[ids := np.fromiter(self._last_seen, np.intp)]
        new = np.where(old > 0, old / self._penalty, old * self._penalty)
        logits[ids] = np.minimum(new, _LARGEST)


class CountPenalty:
    """OpenAI's presence and frequency penalties, which count the reply alone."""

    def __init__(self, sampling: Sampling) -> None:
        self._presence, self._frequency = sampling.presence_penalty, sampling.frequency_penalty
        self._counts = Counter[int]()

    def add(self, token: int) -> None:
        self._counts[token] += 1

    def apply(self, logits: Floats) -> None:
        counts = np.fromiter(self._counts.values(), np.float32)
        logits[np.fromiter(self._counts, np.intp)] -= self._presence + self._frequency * counts


class DryPenalty:
    """DRY: penalizes a token that would lengthen a repeat, the more so the longer that is."""

    def __init__(
        self, sampling: Sampling, prompt: abc.Sequence[int], spell: abc.Callable[[int], bytes]
    ) -> None:
        self._sampling, self._spell = sampling, spell
        self._base = sampling.dry_base if sampling.dry_base >= 1 else Sampling.dry_base
        self._breakers = {x.encode(errors="replace") for x in sampling.dry_sequence_breakers if x}
        self._tail, self._unbroken = b"", 0
        """The end of the text, and how many tokens have come since one that ended a breaker."""
        window = _last(prompt, sampling.dry_penalty_last_n)
        self._tokens: Ids = np.array(window, np.intp)
        self._repeats: Ids = np.array(_repeat_lengths(window), np.intp)
        """For each token, how many of those just before it are also the sequence's last."""
        self._seek_breakers(window)

    def add(self, token: int) -> None:
        repeats = np.append(0, np.where(self._tokens == token, self._repeats + 1, 0))
        window = self._sampling.dry_penalty_last_n
        self._tokens = np.append(self._tokens, token)[-window if window > 0 else 0 :]
        self._repeats = np.minimum(repeats[-len(self._tokens) :], np.arange(len(self._tokens)))
        self._seek_breakers([token])

    def apply(self, logits: Floats) -> None:
        allowed = self._sampling.dry_allowed_length
        if allowed > self._unbroken:
            return
        longest = np.full(len(logits), -1)
        found = 1 + np.flatnonzero(self._repeats[1:] >= allowed)
        np.maximum.at(longest, self._tokens[found], self._repeats[found])
        ids = [id for id in np.unique(self._tokens[found]).tolist() if not self._is_breaker(id)]
        excess = np.minimum(longest[ids], self._unbroken) - allowed
        penalties = self._sampling.dry_multiplier * float(self._base) ** excess
        logits[ids] -= np.minimum(penalties, _LARGEST / 2)

    def _is_breaker(self, token: int) -> bool:
        return any(map(self._spell(token).__contains__, self._breakers))

    def _seek_breakers(self, tokens: abc.Sequence[int]) -> None:
        pieces = list(map(self._spell, tokens))
        text = self._tail + b"".join(pieces)
        ends = (at + len(each) for each in self._breakers if (at := text.rfind(each)) >= 0)
        if (end := max(ends, default=0)) > len(self._tail):
            lengths = list(itertools.accumulate(map(len, reversed(pieces))))
            self._unbroken = bisect.bisect_right(lengths, len(text) - end)
        else:
            self._unbroken += len(tokens)
        self._tail = text[-4 * MAX_BREAKER :]  # A character has up to four bytes.


def _last(tokens: abc.Sequence[int], count: int) -> abc.Sequence[int]:
    return tokens if count < 0 else tokens[max(len(tokens) - count, 0) :]


def _repeat_lengths(tokens: abc.Sequence[int]) -> list[int]:
    """For each `at`, the length of the common end of `tokens[:at]` and `tokens`.

    This is the Z algorithm on the reversed tokens, so it takes linear time.
    """
    text, lengths, left, right = tokens[::-1], [0] * (len(tokens) + 1), 0, 0
    for at in range(1, len(text)):
        length = min(lengths[at - left], right - at) if at < right else 0
        while at + length < len(text) and text[length] == text[at + length]:
            length += 1
        lengths[at] = length
        if at + length > right:
            left, right = at, at + length
    return lengths[:0:-1]
