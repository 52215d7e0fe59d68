"""One generation, as its caller sees it."""

from __future__ import annotations

from collections import abc
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from opdock_llm.engine.engine import Engine

Finish = Literal["stop", "length", "cancelled", "failed"]


class Request:
    """Get one from `Engine.submit`. Iterating it gives its tokens, and runs the engine to do so."""

    def __init__(self, engine: Engine) -> None:
        self.tokens: list[int] = []
        """The reply so far, without the token that stopped it."""
        self.cached_tokens: int = 0
        """How many of the prompt's tokens came from the cache."""
        self.drafted: int = 0
        """How many tokens were drafted for it."""
        self.accepted: int = 0
        """How many of the drafted tokens it kept."""
        self.started: float | None = None
        """When it left the queue, by `time.monotonic`."""
        self.finish_reason: Finish | None = None
        self.error: BaseException | None = None
        """Why it failed. Iterating raises this after the last token."""
        self._engine, self._cancelled = engine, False

    def __iter__(self) -> abc.Iterator[int]:
        given = 0

        def ready() -> bool:
            return given < len(self.tokens) or self.finish_reason is not None

        while True:
            self._engine._run_until(ready)
            if given == len(self.tokens):
                break
            yield self.tokens[given]
            given += 1
        if self.error:
            raise self.error

    def cancel(self) -> None:
        """End it, at once or after the step in progress. What it computed stays in the cache."""
        self._cancelled = True
        self._engine._cancel(self)
