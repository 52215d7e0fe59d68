"""Telling a reply's thought, content and tool calls apart, while its text arrives."""

import copy
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from opdock_llm.chat.calls import Call, Tool
from opdock_llm.chat.dialects import Dialect
from opdock_llm.chat.scanner import Scanner


@dataclass(frozen=True)
class CallDelta:
    """A piece of a call. A call's first piece has its name, and its pieces' arguments join to JSON.

    Calls are numbered from 0, and each ends before the next starts. `Parts` has at most one piece
    of each call, so a reply that is pushed whole gives whole calls.
    """

    index: int
    name: str | None
    arguments: str


@dataclass
class Parts:
    thought: str = ""
    content: str = ""
    calls: list[CallDelta] = field(default_factory=list)


class ReplyReader:
    """A streaming parser of one reply: a state machine whose states are methods.

    A state takes text and returns any that is for the next state. White space beside a mark is
    dropped, and a call of a tool that was not offered is content.
    """

    def __init__(
        self,
        dialect: Dialect,
        tools: Mapping[str, Tool],
        *,
        thinking: bool,
        several_calls: bool = True,
    ) -> None:
        """`thinking` says that the prompt has already opened a thought."""
        self._several_calls, self.call_count = several_calls, 0
        self._dialect, self._tools = dialect, tools
        self._marks = dialect.calls.marks if tools else None
        self._state: Callable[[str], str] = self._opening
        self._scanner, self._parts = Scanner(""), Parts()
        self._held = ""
        """Text that the next piece may yet show to be part of a mark or a call, or beside one."""
        self._after_mark = False
        self._prefilled = 0
        """How much of the held text is the prefill's, which the client already has."""
        if thinking:
            self._pass_mark(self._thought, dialect.thought.closing)

    @property
    def dialect(self) -> Dialect:
        return self._dialect

    @property
    def thinking(self) -> bool:
        """Whether the text so far ends within a thought."""
        return self._state == self._thought

    @property
    def undecided(self) -> bool:
        """Whether the text so far ends in what may be the start of a mark."""
        return bool(self._scanner.held)

    def copy(self) -> "ReplyReader":
        return copy.deepcopy(self, {id(self._tools): self._tools})

    def resume(self, prefill: str) -> None:
        """Goes on from text that the prompt has already put in the reply."""
        self.push(prefill)
        self._prefilled = len(self._held + self._scanner.held)

    def push(self, text: str, *, last: bool = False, cut: bool = False) -> Parts:
        """The parts that this piece completes. `cut` says that a limit ends the reply here."""
        while text:
            text = self._state(text)
        parts, self._parts = self._parts, Parts()
        if last:
            rest = self._held + self._scanner.held
            calls = self._calls_in(rest) if self._state in (self._call, self._bare_calls) else []
            if self._state == self._thought:
                parts.thought += self._new(rest.rstrip())
            elif self._are_offered(calls) and not cut:
                parts.calls += self._deltas(calls)  # Models often leave out the closing mark.
            else:
                parts.content += self._new(rest)
        return parts

    def _enter(self, state: Callable[[str], str], mark: str = "") -> None:
        self._state, self._scanner = state, Scanner(mark)
        self._held, self._after_mark = "", False

    def _pass_mark(self, state: Callable[[str], str], mark: str = "") -> None:
        """Enters a state, and drops the held text, which was a mark or a call."""
        self._enter(state, mark)
        self._after_mark, self._prefilled = True, 0

    def _opening(self, text: str) -> str:
        self._held += text
        start, thought = self._held.lstrip(), self._dialect.thought
        if start.startswith(thought.opening):
            self._pass_mark(self._thought, thought.closing)
            return start.removeprefix(thought.opening)
        if thought.opening.startswith(start):
            return ""
        text = self._held
        self._enter(self._answer)
        return text

    def _thought(self, text: str) -> str:
        before, after = self._scanner.push(text)
        self._parts.thought += self._new(self._trimmed(before))
        if after is not None:
            self._pass_mark(self._answer)
        return after or ""

    def _answer(self, text: str) -> str:
        text = text.lstrip() if self._after_mark else text
        if self._tools and not self._marks and text.lstrip().startswith("{"):
            self._enter(self._bare_calls)
        elif text:
            self._enter(self._content, self._marks.opening if self._marks else "")
        return text

    def _content(self, text: str) -> str:
        if not self._marks:
            self._parts.content += self._new(text)
            return ""
        before, after = self._scanner.push(text)
        self._parts.content += self._new(self._trimmed(before))
        if after is not None:
            opening = self._held + self._marks.opening
            self._enter(self._call, self._marks.closing)
            self._held = opening
        return after or ""

    def _call(self, text: str) -> str:
        assert self._marks
        before, after = self._scanner.push(text)
        self._held += before
        if after is None:
            return ""
        if self._are_offered(calls := self._calls_in(self._held)):
            self._parts.calls += self._deltas(calls)
            self._pass_mark(self._content, self._marks.opening)
        elif calls:
            self._parts.content += self._new(self._held + self._marks.closing)
            self._enter(self._content, self._marks.opening)
        else:
            self._held += self._marks.closing  # It may stand within a string.
        return after

    def _bare_calls(self, text: str) -> str:
        self._held += text
        return ""

    def _calls_in(self, text: str) -> list[Call]:
        text = text.lstrip().removeprefix(self._marks.opening) if self._marks else text
        try:
            return self._dialect.calls.read(text, self._tools)
        except (ValueError, RecursionError):
            return []

    def _deltas(self, calls: list[Call]) -> list[CallDelta]:
        first = self.call_count
        calls = calls if self._several_calls else calls[: 1 - first]
        self.call_count += len(calls)
        return [
            CallDelta(index, call.name, json.dumps(call.arguments, ensure_ascii=False))
            for index, call in enumerate(calls, first)
        ]

    def _are_offered(self, calls: list[Call]) -> bool:
        return bool(calls) and all(call.name in self._tools for call in calls)

    def _new(self, text: str) -> str:
        """The part of some released text that was not in the prefill."""
        new, self._prefilled = text[self._prefilled :], max(self._prefilled - len(text), 0)
        return new

    def _trimmed(self, text: str) -> str:
        """The text without white space that follows a mark, or that may precede one."""
        text = text.lstrip() if self._after_mark else self._held + text
        kept = text.rstrip()
        self._held, self._after_mark = text[len(kept) :], self._after_mark and not kept
        return kept
