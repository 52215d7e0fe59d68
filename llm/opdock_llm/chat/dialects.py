"""How a model marks its thoughts and its tool calls. No file says, so its template has to."""

import re
from dataclasses import dataclass
from typing import Self

from opdock_llm.chat import calls
from opdock_llm.chat.calls import CallFormat, Marks
from opdock_llm.chat.gemma_values import QUOTE

_THINK = Marks("<think>", "</think>")
_CHANNEL = Marks("<|channel>thought", "<channel|>")
_GEMMA_TURN, _GEMMA_TURN_END = "<|turn>", "<turn|>"
_OUTSIDE_TURNS = re.compile(rf"{re.escape(_GEMMA_TURN_END)}\s*+(?!{re.escape(_GEMMA_TURN)})")

MARKS = frozenset({*_THINK, *calls.TAGS, *calls.GEMMA_TAGS, "<|channel>", "<channel|>", QUOTE})
"""The marks that a reply must show, even from a vocabulary that has them as control tokens."""


@dataclass(frozen=True)
class Dialect:
    thought: Marks
    calls: CallFormat
    native: bool = True
    """Whether the template teaches this format. If not, a system message has to."""

    @property
    def thought_ending(self) -> str:
        """The closing mark of a thought, with the white space that the model writes around it."""
        return "<channel|>" if self.thought == _CHANNEL else "\n</think>\n\n"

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


def reopen_turns(prompt: str, source: str, *, add_generation_prompt: bool) -> str:
    """Opens the turns of the model that Gemma 4's templates leave out.

    They close the turn after a message with both text and calls, but then write the model's next
    message, or end the prompt, as if it were still open.
    """
    if _GEMMA_TURN not in source:
        return prompt

    def reopened(end: re.Match[str]) -> str:
        goes_on = add_generation_prompt or end.end() < len(prompt)
        return f"{end[0]}{_GEMMA_TURN}model\n" if goes_on else end[0]

    return _OUTSIDE_TURNS.sub(reopened, prompt)
