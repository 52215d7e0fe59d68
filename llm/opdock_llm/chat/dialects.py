"""How a model marks its thoughts and its tool calls. No file says, so its template has to."""

from dataclasses import dataclass
from typing import Self

from opdock_llm.chat import calls
from opdock_llm.chat.calls import CallFormat, Marks
from opdock_llm.chat.gemma_values import QUOTE

_THINK = Marks("<think>", "</think>")
_CHANNEL = Marks("<|channel>thought", "<channel|>")

MARKS = frozenset({*_THINK, *calls.TAGS, *calls.GEMMA_TAGS, "<|channel>", "<channel|>", QUOTE})
"""A reply must show these, even from a vocabulary in which they are control tokens."""


@dataclass(frozen=True)
class Dialect:
    thought: Marks
    calls: CallFormat
    native: bool = True
    """Whether the template teaches this format. If not, a system message has to."""

    @classmethod
    def of(cls, source: str) -> Self:
        thought = _CHANNEL if _CHANNEL.closing in source else _THINK
        if "<|tool_call>" in source:
            return cls(thought, calls.GemmaCalls())
        if "<tool_call>" in source and "<function=" in source:
            return cls(thought, calls.TaggedParameters())
        if "<|start_header_id|>" in source and "ipython" in source and "<tool_call>" not in source:
            return cls(thought, calls.BareJson())
        return cls(thought, calls.TaggedJson(), native="<tool_call>" in source)
