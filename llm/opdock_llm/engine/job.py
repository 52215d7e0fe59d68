"""One generation, as the engine sees it."""

from collections import abc
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from opdock import OpdockError
from opdock.backend import Array
from opdock_llm.engine.request import Finish, Request
from opdock_llm.state.memory import Memory
from opdock_llm.state.pools import Sequence
from opdock_llm.vision.spans import Spans

CHECKPOINT_SPACING = 2048
TEMPLATE_TAIL = 8
"""The next turn of a chat may rewrite a prompt's last tokens, so one checkpoint comes before."""
INTS = (int, np.integer)

_WORTH_A_CHECKPOINT = 64


class Ending(NamedTuple):
    finish: Finish
    error: BaseException | None = None


@dataclass(eq=False)
class Job:
    request: Request
    tokens: list[int]
    """The prompt, and then the reply so far."""
    longest: int
    sampler: abc.Callable[[Array], int]
    stop: abc.Container[int]
    listener: abc.Callable[[Request], None] | None
    cached: bool
    salt: str | None
    images: Spans
    sequence: Sequence = field(default_factory=Sequence)
    checkpoints: list[int] = field(default_factory=list)
    """The lengths at which to store its state, the last first."""
    suspect: bool = False
    """It was in a step that failed, so it has steps to itself until it has its next token."""
    drafts: bool = True
    """Not after such a step, which a draft may have broken."""

    def plan_checkpoints(self, memory: Memory, seen: int) -> None:
        """For the tokens that its sequence lacks, of which the cache has `seen` the first."""
        done, end = len(self.sequence.tokens), len(self.tokens)
        if not self.cached or not memory.checkpointed:
            self.checkpoints = [end] if self.cached else []
            return
        # The most useful first. A repeat needs logits, so it can resume only before the last token.
        points = [end - 1 - TEMPLATE_TAIL, end - 1]
        points += (span.stop for span in self.images[-1:])  # For another question about it.
        if seen - done >= _WORTH_A_CHECKPOINT:
            points.append(seen)  # Where two prompts part, as after a system prompt.
        points += reversed(range(0, end, CHECKPOINT_SPACING))
        points = [self.images.outside(point, end) for point in points]
        ahead = [point for point in dict.fromkeys(points) if done < point < end]
        self.checkpoints = sorted(ahead[: memory.limits.checkpoints], reverse=True)

    def verify(self, rows: Array, draft: abc.Sequence[int]) -> tuple[int, Ending | None]:
        """Sample from each row for as long as that gives the `draft`, and say how much of it.

        The sampler sees just the rows that it would with no draft, so its choices are the same.
        """
        for kept, token in enumerate(draft):
            ending = self._sample(rows[kept])
            if ending or self.tokens[-1] != token or self.request._cancelled:
                return kept, ending
        return len(draft), self._sample(rows[-1])

    def _sample(self, logits: Array) -> Ending | None:
        """Add its next token. Unless that ends it, its listener has heard."""
        self.suspect = False
        try:
            token = self.sampler(logits)
            if not isinstance(token, INTS) or not 0 <= token < len(logits):
                raise OpdockError(f"the sampler gave {token!r:.40}, which is not a token")
            if token in self.stop:
                return Ending("stop")
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # A library's panic is no `Exception`.
            return Ending("failed", error)
        self.tokens.append(int(token))
        self.request.tokens.append(int(token))
        if len(self.tokens) == self.longest:
            return Ending("length")
        return Ending("failed", failure) if (failure := self.tell()) else None

    def tell(self) -> Exception | None:
        """Call its listener, whose error is the request's alone."""
        try:
            if self.listener:
                self.listener(self.request)
        except Exception as error:
            return error
        return None
