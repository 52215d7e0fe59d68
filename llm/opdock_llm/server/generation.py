"""One choice of a response: from the engine's tokens to text, up to a stop string."""

import math
import time
from collections import abc, deque
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from opdock.backend import Array
from opdock_llm.chat.grammar import GrammarConstraint
from opdock_llm.chat.scanner import Scanner
from opdock_llm.engine.engine import Engine
from opdock_llm.engine.request import Request
from opdock_llm.engine.sampling import Sampler, likeliest
from opdock_llm.server.mailbox import Mailbox
from opdock_llm.tokenizer import TextStream
from opdock_llm.vision.spans import Image

MAX_BACKLOG = 256
"""The tokens by which a choice may get ahead of a stream, before it gives up its place."""

_IMPOSSIBLE = -9999.0


@dataclass(frozen=True, kw_only=True)
class Order:
    """All that one choice needs."""

    prompt: abc.Sequence[int | Image]
    max_tokens: int
    sampler: Sampler
    constraint: GrammarConstraint | None
    text: TextStream
    end_ids: abc.Set[int]
    stops: abc.Sequence[str]
    top_logprobs: int | None
    cache: bool
    cache_salt: str | None


class Scored(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]
    offset: int
    """Where its text starts in the choice's."""


@dataclass(slots=True)
class Piece:
    index: int
    text: str = ""
    scored: list[Scored] = field(default_factory=list)
    end: Literal["stop", "length", "paused"] | BaseException | None = None


class Generation:
    """The event loop starts and cancels it. All else happens in the engine's turns."""

    def __init__(
        self, engine: Engine, order: Order, index: int, mailbox: Mailbox[Piece], backlog: int
    ) -> None:
        self.order, self._engine, self._index = order, engine, index
        self._mailbox, self._backlog = mailbox, backlog
        self.sampled = self.cached_tokens = 0
        self.prompt_seconds = self.reply_seconds = 0.0
        self._tokens: list[int] = []
        self._stops, self._length, self._released = Scanner(order.stops), 0, 0
        self._scored: deque[Scored] = deque()
        self._request: Request | None = None
        self._first_token_at = math.nan
        self._over = False

    def start(self) -> None:
        """Or resume. The sampler goes on as it was, and the cache usually has the state."""
        order = self.order
        self._request = self._engine.submit(
            [*order.prompt, *self._tokens],
            max_tokens=order.max_tokens - len(self._tokens),
            sampler=self._sample,
            stop_ids=order.end_ids,
            listener=self._heard,
            cache=order.cache,
            cache_salt=order.cache_salt,
        )

    def cancel(self) -> None:
        self._over = True
        if self._request:
            self._request.cancel()

    def _sample(self, logits: Array) -> int:
        token = self.order.sampler(logits)
        self.sampled += 1
        if self.order.top_logprobs is not None and token not in self.order.end_ids:
            self._scored.append(self._score(logits, token, self.order.top_logprobs))
        return token

    def _score(self, logits: Array, token: int, count: int) -> Scored:
        """By the model's own distribution, before any bias, filter or temperature."""
        shifted = logits.astype(np.float64) - logits.max()
        ids = [token, *(likeliest(logits, min(count, len(logits))).tolist() if count else ())]
        own, *top = (shifted[ids] - np.log(np.exp(shifted).sum())).clip(_IMPOSSIBLE).tolist()
        return Scored(token, own, list(zip(ids[1:], top, strict=True)), self._length)

    def _heard(self, request: Request) -> None:
        if self._over:
            return
        try:
            piece = self._piece(request)
        except Exception as error:
            piece = Piece(self._index, end=error)
        self._over = piece.end not in (None, "paused")
        piling_up = len(self._mailbox) == self._backlog // 2
        self._mailbox.put(piece, urgent=piece.end is not None or self.sampled == 1 or piling_up)
        if not request.finish_reason and (self._over or len(self._mailbox) > self._backlog):
            request.cancel()  # If it is not over, this is a pause, and `start` ends that.

    def _piece(self, request: Request) -> Piece:
        if request.error:
            return Piece(self._index, end=request.error)
        if request.finish_reason == "cancelled":
            return Piece(self._index, end="paused")
        self._clock(request)
        text = ""
        if request.tokens and request.finish_reason != "stop":
            self._tokens.append(request.tokens[-1])
            text = self.order.text.push(request.tokens[-1])
        end = (
            "stop"
            if self.order.constraint and self.order.constraint.complete
            else request.finish_reason
        )
        text += self.order.text.flush() if end else ""
        self._length += len(text)

        text, beyond = self._stops.push(text)
        whole = end and beyond is None
        text += self._stops.flush() if whole else ""
        self._released += len(text)
        piece = Piece(self._index, text)
        while self._scored and (whole or self._scored[0].offset < self._released):
            piece.scored.append(self._scored.popleft())
        if end or beyond is not None:
            piece.end = "length" if whole and end == "length" else "stop"
        return piece

    def _clock(self, request: Request) -> None:
        now = time.monotonic()
        if not self._tokens:
            self._first_token_at, self.cached_tokens = now, request.cached_tokens
            self.prompt_seconds = now - (request.started or now)
        self.reply_seconds = now - self._first_token_at
