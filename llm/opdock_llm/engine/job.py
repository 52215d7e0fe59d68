"""One generation, as the engine sees it."""

import os
from collections import abc
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from opdock import OpdockError
from opdock.backend import Array
from opdock_llm.cache.manager import CacheManager
from opdock_llm.cache.pools import Sequence
from opdock_llm.cache.shifting import Shifts
from opdock_llm.engine.logits import LogitRow, of_rows
from opdock_llm.engine.request import Finish, Request
from opdock_llm.modeling.images import Spans
from opdock_llm.modeling.lora import Salt
from opdock_llm.modeling.pooling import Pooler

CHECKPOINT_SPACING = 2048
TEMPLATE_TAIL = 8
"""The next turn of a chat may rewrite a prompt's last tokens, so one checkpoint comes before."""
INTS = (int, np.integer)

_WORTH_A_CHECKPOINT = 64


class Ending(NamedTuple):
    finish: Finish
    error: BaseException | None = None


@runtime_checkable
class Rewindable(Protocol):
    """A sampler that can take back a draw which an interrupt cut short."""

    def rng_state(self) -> Any: ...

    def rewind(self, rng_state: Any, reply: abc.Sequence[int]) -> None:
        """Be as it was when it had chosen `reply`, and its generator was in that state."""


@dataclass
class _Draw:
    """The choice of one token, which is kept so that a step that is run again makes no other."""

    position: int
    rng_state: Any = None
    token: int | None = None


@dataclass(eq=False)
class Job:
    """Its request holds all that must outlive an interrupt. `rewind` derives the rest from that."""

    request: Request
    tokens: list[int]
    """The prompt, and then the reply so far."""
    longest: int
    """The number of tokens at which it ends, with its prompt."""
    sampler: abc.Callable[[Array], int]
    stop: abc.Container[int]
    listener: abc.Callable[[Request], None] | None
    cached: bool
    salt: Salt
    images: Spans
    cache_reuse: int = 0
    """The fewest tokens that it takes from other positions of the cache, or 0 for exact state."""
    scorer: abc.Callable[[int, Array], None] | None = None
    """Gets the logits after each token of the prompt but the last, with their first position."""
    shifts: Shifts | None = None
    pooler: Pooler | None = None
    """If it has one, that takes its hidden states, and it ends with its prompt."""
    token_types: abc.Sequence[int] = ()
    """Those of an encoder's pair of texts. A single text has none."""
    sequence: Sequence = field(default_factory=Sequence)
    checkpoints: list[int] = field(default_factory=list)
    """The lengths at which to store its state, the last first."""
    preempted: bool = False
    """Whether it has run before, so that what it now finds in the cache may be its own."""
    suspect: bool = False
    """It was in a step that failed, so it has steps to itself until it has its next token."""
    drafts: bool = True
    """Whether it may have drafts. It has none after a failed step, as a draft may be the cause."""
    process: int = field(default_factory=os.getpid)
    """The process that submitted it. A forked child calls neither its sampler nor its listener."""

    def __post_init__(self) -> None:
        self._prompt_length, self._draw = len(self.tokens), _Draw(-1)
        self._sample_row = of_rows(self.sampler)
        self._rewindable = self.sampler if isinstance(self.sampler, Rewindable) else None
        self._scored = 0 if self.scorer else self._prompt_length - 1
        """The positions of the prompt before this one need no logits, or have had them."""
        self._news: list[Request] = []
        """Holds the request while that has changed since its listener was last called."""

    @property
    def restorable(self) -> list[int]:
        """The tokens whose state may come from the cache, as it needs no logits after them."""
        return self.tokens[: self._scored if self.is_scoring else -1] if self.cached else []

    @property
    def is_scoring(self) -> bool:
        return self._scored < self._prompt_length - 1

    def stretch(self) -> tuple[int, bool]:
        """The length at which its next feed must stop, and whether each token of that is scored."""
        stops = [len(self.tokens), *self.checkpoints[-1:]]
        if self.shifts and self.shifts.next_start is not None:
            stops.append(self.shifts.next_start)
        scored = self.is_scoring and len(self.sequence.tokens) == self._scored
        if self.is_scoring:
            stops.append(self._prompt_length - 1 if scored else self._scored)
        return min(stops), scored

    def score(self, rows: Array) -> Ending | None:
        """Give its scorer the prompt's next rows of logits."""
        assert self.scorer
        self.suspect = False
        try:
            self.scorer(self._scored, rows)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            return Ending("failed", error)
        self._scored += len(rows)
        return self.check()

    def rewind(self) -> None:
        """Agree with the request again, after a step that may have stopped at any line."""
        self.tokens[self._prompt_length :] = self.request.tokens

    def end(self, ending: Ending) -> None:
        request, (reason, error) = self.request, ending
        request.error, request.finish_reason, self._news = error, reason, [request]

    def plan_checkpoints(self, cache: CacheManager, seen: int) -> None:
        """Choose where in its prompt to store its state. The cache has `seen` so many tokens."""
        done, end = len(self.sequence.tokens), len(self.tokens)
        if not self.cached or not cache.checkpointed:
            self.checkpoints = [end] if self.cached else []
            return
        # The most useful first. A repeat needs logits, so it can resume only before the last token.
        points = [end - 1 - TEMPLATE_TAIL, end - 1]
        points += (span.stop for span in self.images[-1:])  # The next question may be about it too.
        if seen - done >= _WORTH_A_CHECKPOINT:
            points.append(seen)  # Where two prompts part, as after a system prompt.
        points += reversed(range(0, end, CHECKPOINT_SPACING))
        points = [self.images.outside(point, end) for point in points]
        ahead = [point for point in dict.fromkeys(points) if done < point < end]
        self.checkpoints = sorted(ahead[: cache.budget.limits.checkpoints], reverse=True)

    def verify(
        self, rows: abc.Sequence[LogitRow], draft: abc.Sequence[int]
    ) -> tuple[int, Ending | None]:
        """Sample from each row for as long as that gives the `draft`, and say how much of it.

        The sampler sees just the rows that it would with no draft, so its choices are the same.
        """
        for kept, token in enumerate(draft):
            ending = self._sample(rows[kept])
            if ending or self.tokens[-1] != token or self.request._cancelled:
                return kept, ending
        return len(draft), self._sample(rows[-1])

    def _sample(self, row: LogitRow) -> Ending | None:
        """Add its next token. Unless that ends it, its listener has heard."""
        try:
            token = self._choose(row)
            if not isinstance(token, INTS) or not 0 <= token < row.size:
                raise OpdockError(f"the sampler gave {token!r:.40}, which is not a token")
            if token in self.stop:
                return Ending("stop")
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # A library's panic is no `Exception`.
            if row.unreadable:
                raise
            return Ending("failed", error)
        self.suspect = False
        reply, length = self.request.tokens, len(self.request.tokens)
        # One statement with no call in it, which an interrupt cannot divide.
        reply[length:], self._news = [int(token)], [self.request]
        self.tokens.append(reply[-1])
        return self.check()

    def check(self) -> Ending | None:
        """Say whether its last token ends it. If not, its listener has heard of that token."""
        if len(self.tokens) == self.longest and not self.is_scoring:
            return Ending("length")
        return Ending("failed", failure) if (failure := self.tell()) else None

    def tell(self) -> BaseException | None:
        """Call its listener, once for each change. The listener's error is the request's alone."""
        try:
            if self._news and self.listener and self.process == os.getpid():
                self.listener(self._news.pop())
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            return error
        return None

    def _choose(self, row: LogitRow) -> int:
        """The sampler's token for this position, however often the step is run."""
        draw, position, rewindable = self._draw, len(self.tokens), self._rewindable
        if draw.position != position:
            draw = self._draw = _Draw(position, rewindable and rewindable.rng_state())
        elif rewindable and draw.token is None:
            rewindable.rewind(draw.rng_state, self.request.tokens)
        if draw.token is None:
            draw.token = self._sample_row(row)
        return draw.token
