"""A reply as it arrives, in the one form from which every API's response is written."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from opdock_llm.chat.reader import CallDelta


class Scored(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]
    offset: int
    """Where its text starts in the choice's."""


class Usage(NamedTuple):
    """What one choice has cost so far."""

    prompt_tokens: int
    cached_tokens: int = 0
    """Those of the prompt's tokens that came from the cache."""
    completion_tokens: int = 0
    prompt_seconds: float = 0.0
    reply_seconds: float = 0.0
    """From its first token to its latest."""
    drafted: int = 0
    accepted: int = 0


class Finish(NamedTuple):
    reason: Literal["end_token", "stop_string", "tool_calls", "limit", "context"]
    """A grammar that is complete counts as an end token. `limit` is one that was asked for."""
    stop_string: str | None = None

    @property
    def cut_short(self) -> bool:
        return self.reason in ("limit", "context")


@dataclass(slots=True, kw_only=True)
class Delta:
    """What one token adds to a choice. The reply to a raw prompt is all `text`."""

    index: int
    """Which choice it belongs to. Those of one prompt are numbered in a row."""
    usage: Usage
    thought: str = ""
    text: str = ""
    calls: Sequence[CallDelta] = ()
    tokens: Sequence[int] = ()
    scored: Sequence[Scored] = ()
    prompt_scored: Sequence[Scored] = ()
    """A choice's first delta has these, if they were asked for. The first logprob is NaN."""
    finish: Finish | None = None

    @classmethod
    def joined(cls, deltas: Sequence[Self]) -> Self:
        """The deltas of one choice as one, in which each call is whole."""
        fragments = (call for delta in deltas for call in delta.calls)
        calls = (list(group) for _, group in itertools.groupby(fragments, lambda x: x.index))
        return cls(
            index=deltas[0].index,
            usage=deltas[-1].usage,
            thought="".join(delta.thought for delta in deltas),
            text="".join(delta.text for delta in deltas),
            calls=[
                CallDelta(call[0].index, call[0].name, "".join(x.arguments for x in call))
                for call in calls
            ],
            tokens=[token for delta in deltas for token in delta.tokens],
            scored=[each for delta in deltas for each in delta.scored],
            prompt_scored=deltas[0].prompt_scored,
            finish=deltas[-1].finish,
        )
