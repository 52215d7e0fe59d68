"""One choice of a response: from the engine's tokens to text, up to a stop string."""

import math
import time
from collections import abc, deque
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from opdock import OpdockError
from opdock.backend import Array
from opdock_llm.chat.grammar import GrammarConstraint
from opdock_llm.engine.engine import Engine
from opdock_llm.engine.filters import likeliest
from opdock_llm.engine.logits import LogitRow, RowSampler
from opdock_llm.engine.request import Request
from opdock_llm.engine.sampler import NOT_FINITE, Sampler
from opdock_llm.model.viewer import length_of, text_ids
from opdock_llm.modeling.images import Image
from opdock_llm.modeling.lora import Scales
from opdock_llm.server.deltas import Scored, Usage
from opdock_llm.server.line_limits import LineLimits
from opdock_llm.server.mailbox import Mailbox
from opdock_llm.server.stops import StopStrings
from opdock_llm.tokenizer import TextStream

MAX_BACKLOG = 256
"""The tokens by which a choice may get ahead of a stream, before it gives up its place."""

_MIN_LOGPROB = -9999.0


@dataclass(frozen=True, kw_only=True)
class GenerationParams:
    """The prompt, sampler and stop conditions of one choice."""

    prompt: abc.Sequence[int | Image]
    max_tokens: int
    fills_context: bool
    """Whether `max_tokens` is the rest of the context, and not a limit that was asked for."""
    min_tokens: int
    """Until it has this many, neither an end token nor a stop string ends it."""
    sampler: Sampler
    constraint: GrammarConstraint | None
    text: TextStream
    hidden_name: abc.Callable[[int], str]
    """The name of a control token that `text` leaves out. Any other token has none."""
    end_ids: abc.Set[int]
    stops: StopStrings
    include_stop: bool
    """Whether the text keeps the stop string or end token that ends it."""
    top_logprobs: int | None
    scores_prompt: bool
    lines: LineLimits
    cache: bool
    cache_reuse: int
    lora: Scales
    warms_cache: bool
    """Whether the prompt is computed even if `max_tokens` is 0."""


@dataclass(slots=True)
class Piece:
    """What one token adds to a choice, before any thought or call is told from its text."""

    index: int
    usage: Usage
    text: str = ""
    tokens: abc.Sequence[int] = ()
    scored: list[Scored] = field(default_factory=list)
    end: Literal["stop", "length", "paused"] | BaseException | None = None
    stop: str | None = None
    """The stop string that ended the choice."""
    prompt_scored: abc.Sequence[Scored] = ()


class Generation(RowSampler):
    """One choice in progress. The event loop starts and cancels it, and the engine drives it."""

    def __init__(
        self,
        engine: Engine,
        params: GenerationParams,
        index: int,
        mailbox: Mailbox[Piece],
        backlog: int,
        cache_salt: str,
    ) -> None:
        self.params, self._engine, self._index = params, engine, index
        self._mailbox, self._backlog, self._cache_salt = mailbox, backlog, cache_salt
        self.prompt_tokens, self.cached_tokens, self.sampled = length_of(params.prompt), 0, 0
        self.prompt_seconds = self.reply_seconds = 0.0
        self._tokens: list[int] = []
        self._last_sampled: int | None = None
        self._stops, self._length, self._released = params.stops, 0, 0
        self._scored: deque[Scored] = deque()
        self._prompt_scored: list[Scored] = []
        self._request: Request | None = None
        self._first_token_at = math.nan
        self._drafts = 0, 0
        """How many tokens were drafted, and how many of those kept, before its latest pause."""
        self._over = False

    def start(self) -> None:
        """Submit it, or resume it after a pause. The cache then usually has its state."""
        self._drafts, self._request = (self.usage.drafted, self.usage.accepted), None
        self._request = self._engine.submit(
            [*self.params.prompt, *self._tokens],
            max_tokens=self.params.max_tokens - len(self._tokens) or int(self.params.warms_cache),
            sampler=self,
            stop_ids=self.params.end_ids,
            listener=self._on_update,
            cache=self.params.cache,
            cache_salt=self._cache_salt,
            cache_reuse=self.params.cache_reuse,
            lora=self.params.lora,
            scorer=self._score_prompt if self.params.scores_prompt and not self._tokens else None,
        )

    def cancel(self) -> None:
        self._over = True
        if self._request:
            self._request.cancel()

    @property
    def is_running(self) -> bool:
        """Whether it has left the queue, and has neither ended nor paused."""
        request = self._request
        return request is not None and request.started is not None and not request.finish_reason

    @property
    def usage(self) -> Usage:
        drafted, accepted = self._drafts
        return Usage(
            self.prompt_tokens,
            self.cached_tokens,
            self.sampled,
            self.prompt_seconds,
            self.reply_seconds,
            drafted + (self._request.drafted if self._request else 0),
            accepted + (self._request.accepted if self._request else 0),
        )

    def choose(self, row: LogitRow) -> int:
        if not self.params.max_tokens:  # It only warms the cache, so this token is dropped.
            return 0
        # If the copy fails the step is run again, so it comes before the sampler takes a token.
        logits = None if self.params.top_logprobs is None else row.logits
        if self.sampled < self.params.min_tokens:
            allowed = row.logits.copy()
            allowed[list(self.params.end_ids)] = -np.inf
            token = self.params.sampler(allowed)
        else:
            token = self.params.sampler.choose(row)
        self._last_sampled = token
        self.sampled += 1
        # An evaluator drops the last logprob as the reply's, so even an end token must have one.
        shown = self.params.scores_prompt or token not in self.params.end_ids
        if logits is not None and shown:
            self._scored.append(self._score(logits, token))
        return token

    def _score_prompt(self, position: int, rows: Array) -> None:
        if not np.isfinite(rows.max(axis=1)).all():
            raise OpdockError(NOT_FINITE)
        following = text_ids(self.params.prompt[position + 1 : position + 1 + len(rows)])
        self._prompt_scored[position:] = map(self._score, rows, following)

    def _score(self, logits: Array, token: int) -> Scored:
        """A token's logprobs under the model itself, before any bias, filter or temperature."""
        count = self.params.top_logprobs
        shifted = logits.astype(np.float64) - logits.max()
        ids = [token, *(likeliest(logits, min(count, len(logits))).tolist() if count else ())]
        own, *top = (shifted[ids] - np.log(np.exp(shifted).sum())).clip(_MIN_LOGPROB).tolist()
        return Scored(token, own, list(zip(ids[1:], top, strict=True)), self._length)

    def _on_update(self, request: Request) -> None:
        if self._over:
            return
        try:
            is_first, piece = not self._tokens, self._piece(request)
            if is_first and self.params.scores_prompt:
                first = Scored(text_ids(self.params.prompt)[0], math.nan, [], 0)
                piece.prompt_scored = [first, *self._prompt_scored]
        except Exception as error:
            piece = Piece(self._index, self.usage, end=error)
        self._over = piece.end not in (None, "paused")
        piling_up = len(self._mailbox) == self._backlog // 2
        self._mailbox.put(piece, urgent=piece.end is not None or self.sampled == 1 or piling_up)
        if not request.finish_reason and (self._over or len(self._mailbox) > self._backlog):
            request.cancel()  # If it is not over, this is a pause, and `start` ends that.

    def _piece(self, request: Request) -> Piece:
        if request.error:
            return Piece(self._index, self.usage, end=request.error)
        if request.finish_reason == "cancelled":
            return Piece(self._index, self.usage, end="paused")
        self._record_times(request)
        params, token = self.params, self._last_sampled
        if token is None:  # With `max_tokens` of 0 nothing is sampled.
            return Piece(self._index, self.usage, end="length")
        self._tokens.append(token)
        end = "stop" if params.constraint and params.constraint.complete else request.finish_reason
        text = params.text.push(token) if params.include_stop or token not in params.end_ids else ""
        text += params.text.flush() if end else ""
        if (kept := params.lines.cut(text, self.reply_seconds)) is not None:
            text, end = text[:kept], "length"
        self._length += len(text)

        may_stop = self.sampled > params.min_tokens
        name = params.hidden_name(token)
        text, stop = self._stops.push(text, name, may_stop=may_stop, last=bool(end))
        whole = end and stop is None
        text += self._stops.held if whole else ""
        text += stop if stop and params.include_stop else ""
        self._released += len(text)
        piece = Piece(self._index, self.usage, text, (token,), stop=stop)
        while self._scored and (whole or self._scored[0].offset < self._released):
            piece.scored.append(self._scored.popleft())
        if end or stop:
            piece.end = "length" if whole and end == "length" else "stop"
        return piece

    def _record_times(self, request: Request) -> None:
        now = time.monotonic()
        if not self._tokens:
            self._first_token_at, self.cached_tokens = now, request.cached_tokens
            self.prompt_seconds = now - (request.started or now)
        self.reply_seconds = now - self._first_token_at
