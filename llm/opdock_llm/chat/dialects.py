"""How a model marks its thoughts and its tool calls. No file says, so its template has to."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

from opdock_llm.chat.calls import TAUGHT, WIDESPREAD, Marks, Notation
from opdock_llm.chat.notations import learn_notation
from opdock_llm.chat.skeletons import ID, MARKER, NUMBER, markers, through_marker
from opdock_llm.chat.turns import Replies, Turn, learn_turn
from opdock_llm.tokenizer.roles import MARKUP, TAGS

_GEMMA_TURN, _GEMMA_TURN_END = "<|turn>", "<turn|>"
_OUTSIDE_TURNS = re.compile(rf"{re.escape(_GEMMA_TURN_END)}\s*+(?!{re.escape(_GEMMA_TURN)})")

MARKS = MARKUP | TAGS
"""The marks that any reply shows, even from a vocabulary that has them as control tokens."""


@dataclass(frozen=True)
class Dialect:
    turn: Turn = Turn()  # noqa: RUF009 - It is frozen.
    calls: Notation = TAUGHT
    native: bool = False
    """Whether the notation is the template's own. If not, a system message has to teach it."""

    @classmethod
    @lru_cache(maxsize=128)
    def of(cls, source: str) -> Self:
        """Learns a template's dialect, by rendering sample replies in the sandbox."""
        replies = Replies(source)
        turn = learn_turn(replies)
        notation = learn_notation(replies, turn)
        return cls(turn, notation or TAUGHT, native=notation is not None)

    @property
    def thought(self) -> Marks:
        """The marks of a thought, without the white space beside them."""
        return Marks(*(mark.strip() for mark in self.turn.thought))

    @property
    def thought_ending(self) -> str:
        """All that the model writes between a thought and its content."""
        return self.turn.thought.closing + "".join(self.turn.content_openings[:1])

    @property
    def notations(self) -> list[Notation]:
        """The notations that are read, the model's own first."""
        return list(dict.fromkeys([self.calls, *WIDESPREAD]))

    @cached_property
    def header_end(self) -> str:
        """If thoughts, content and calls are messages with like headers, what ends a header."""
        last = "".join(markers(self.thought.opening)[-1:])
        starts = self.thought.opening, self.calls.infix, *self.turn.content_openings
        return last if len(starts) > 2 and all(x.endswith(last) for x in starts) else ""

    @cached_property
    def call_start(self) -> str:
        """The skeleton of calls that follow content, from `trigger` up to the name."""
        calls, turn = self.calls, self.turn
        start = (calls.first if calls.first.strip() else calls.after_text).lstrip()
        shared = markers(*turn.thought, *turn.content_openings, turn.content_closing, turn.end)
        own = (x.start() for x in MARKER.finditer(start) if x[0] not in shared)
        at = next(own, None)
        return start if at is None or not markers(start[:at]) else start[at:]

    @cached_property
    def trigger(self) -> str:
        """The text after which a grammar takes content to be over, and a call to have begun.

        It is empty if a call has no mark, and must be the whole reply.
        """
        start = self.call_start
        if self.calls.envelope and "{" in start:
            start = start.rpartition("{")[0]
        is_own = self.inner_marks.isdisjoint(markers(start)[:1])
        trigger = through_marker(start) if is_own else start
        return re.split(f"[{ID}{NUMBER}]", trigger)[0].strip()

    @cached_property
    def marks(self) -> frozenset[str]:
        """The markers that a reader must see, even if they are control tokens."""
        turn = self.turn
        calls = (text for notation in self.notations for text in notation.skeletons)
        own = markers(*turn.thought, *turn.content_openings, turn.content_closing, *calls)
        return MARKS.union(own)

    @property
    def inner_marks(self) -> frozenset[str]:
        """The markers after which a reply goes on, though they may end a message of it."""
        return frozenset(markers(*self.turn.thought, *self.turn.content_openings))

    @property
    def final_marks(self) -> frozenset[str]:
        """The markers after which the template writes nothing more of a reply."""
        calls = self.calls
        within_calls = markers(calls.first, calls.after_text, calls.infix, calls.between or "")
        return self.turn.last_marks - self.inner_marks - {*within_calls}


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
