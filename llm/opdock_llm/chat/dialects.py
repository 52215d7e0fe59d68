"""How a model marks its thoughts and its tool calls. No file says, so its template has to."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

from opdock_llm.chat import sandbox
from opdock_llm.chat.calls import JSON_LIST, PYTHON_LIST, TAUGHT, WIDESPREAD, Marks, Notation
from opdock_llm.chat.notations import learn_notation
from opdock_llm.chat.skeletons import ID, MARKER, NUMBER, markers, through_marker
from opdock_llm.chat.turns import Replies, Turn, learn_turn
from opdock_llm.tokenizer.roles import MARKUP, TAGS

_GEMMA_TURN, _GEMMA_TURN_END = "<|turn>", "<turn|>"
_OUTSIDE_TURNS = re.compile(rf"{re.escape(_GEMMA_TURN_END)}\s*+(?!{re.escape(_GEMMA_TURN)})")

_IMPLIED = {"List of tools: ": PYTHON_LIST, "<|tool_call|>": JSON_LIST}
"""Some templates list tools and write no calls. These texts in one tell what its model writes."""

MARKS = MARKUP | TAGS
"""The marks that any reply shows, even from a vocabulary that has them as control tokens."""


@dataclass(frozen=True)
class Dialect:
    turn: Turn = Turn()  # noqa: RUF009 - It is frozen.
    calls: Notation = TAUGHT
    native: bool = False
    """Whether the template itself writes calls."""

    @classmethod
    @lru_cache(maxsize=128)
    def of(cls, source: str) -> Self:
        """Learns a template's dialect, by rendering sample replies in the sandbox."""
        with sandbox.shared_time():
            replies = Replies(source)
            turn = learn_turn(replies)
            if notation := learn_notation(replies, turn):
                return cls(turn, notation, native=True)
        implied = (calls for sign, calls in _IMPLIED.items() if sign in source)
        return cls(turn, next(implied, TAUGHT) if replies.habits.lists_tools else TAUGHT)

    @property
    def is_implied(self) -> bool:
        """Whether the model has a notation of its own, which its template does not write."""
        return not self.native and self.calls != TAUGHT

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
        others = (text for notation in WIDESPREAD for text in notation.skeletons)
        return MARKS.union(markers(self._own_texts, *others))

    def is_mark(self, token: str) -> bool:
        """Whether a token is a marker, or a part of the model's own, as DeepSeek's DSML is."""
        return token in self.marks or (len(token) > 2 and token in self._own_texts)

    @cached_property
    def _own_texts(self) -> str:
        turn = self.turn
        texts = *turn.thought, *turn.content_openings, turn.content_closing, *self.calls.skeletons
        return "\n".join(texts)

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
