"""Telling a reply's thought, content and tool calls apart, while its text arrives."""

import math
from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import Literal, TypeAlias

from opdock_llm.chat.call_reader import Bound, CallReader, Place
from opdock_llm.chat.calls import Tool
from opdock_llm.chat.dialects import Dialect
from opdock_llm.chat.parts import CallDelta, Calls, Parts, Passage
from opdock_llm.chat.patterns import patterns_of
from opdock_llm.chat.stream import Reading, Stream

__all__ = ["CallDelta", "Parts", "ReasoningFormat", "ReplyReader"]

ReasoningFormat: TypeAlias = Literal["auto", "deepseek", "deepseek-legacy", "none"]
"""llama-server's names. With the last two the content has the thought, and with `none` only it."""

_LONGEST_MARKER = 100


class ReplyReader:
    """A streaming parser of one reply. What it gives does not depend on where the text is cut.

    White space beside a mark is dropped, and a call of a tool that was not offered is content.
    """

    def __init__(
        self,
        dialect: Dialect,
        tools: Mapping[str, Tool],
        *,
        thinking: bool,
        several_calls: bool = True,
        bound: Bound = "none",
        free_text: bool = True,
        reasoning_format: ReasoningFormat = "auto",
    ) -> None:
        """`thinking` says that the prompt has already opened a thought.

        Without `free_text` a grammar holds the content, so no mark in it is a slip.
        """
        self._fresh = partial(
            ReplyReader,
            dialect,
            tools,
            thinking=thinking,
            several_calls=several_calls,
            bound=bound,
            free_text=free_text,
            reasoning_format=reasoning_format,
        )
        self.dialect, self.reads_calls, self._format = dialect, bool(tools), reasoning_format
        self._stream, self._patterns = Stream(), patterns_of(dialect, bool(tools))
        self._thought, self._content = Passage(holds_space=True), Passage(holds_space=bool(tools))
        self._calls = Calls(math.inf if several_calls else 1)
        self._call_reader = CallReader(
            self._stream, dialect, self._patterns, tools, self._calls, bound=bound
        )
        self._prefill, self._pushed = "", list[str]()
        self._in_thought = self._has_thought = thinking
        self._free_text, self._needs_closing = free_text, not free_text or bound == "answer"
        self._quotes_marks = False
        """Whether the content has a thought's opening mark. Both marks are then only text."""
        self._quotes_calls, self._recent = False, ""
        """The same for the marks of a call, and the end of the content, in which to find one."""
        self.spoken: deque[range] = deque()
        """The spans of the pushed text that are content. Whoever uses them removes them."""
        self._reading = self._reply()

    @property
    def call_count(self) -> int:
        return self._calls.count

    @property
    def thinking(self) -> bool:
        """Whether the text so far ends within a thought, and not within a call in it."""
        return self._in_thought and not self._call_reader.is_writing

    @property
    def in_content(self) -> bool:
        return not (self._in_thought or self._call_reader.is_writing)

    @property
    def undecided(self) -> int:
        """How many of the last characters may yet prove to be a mark or a call."""
        return len(self._stream.held) + self._stream.recorded

    def copy(self) -> "ReplyReader":
        twin = self._fresh()
        twin.resume(self._prefill)
        if self._pushed:
            twin.push("".join(self._pushed))
        return twin

    def resume(self, prefill: str) -> None:
        """Goes on from text that the prompt has already put in the reply, which is not given."""
        self._prefill = prefill
        self._stream.feed(prefill)
        next(self._reading, None)

    def push(self, text: str, *, last: bool = False, cut: bool = False) -> Parts:
        """The parts that this piece completes. `cut` says that a limit ends the reply here."""
        stream = self._stream
        self._pushed.append(text)
        stream.feed(text, last=last and not cut)
        next(self._reading, None)
        if last and not self._call_reader.is_writing:
            self._release()
        return Parts(self._thought.drain(), self._content.drain(), self._calls.drain())

    def _release(self) -> None:
        """Gives what was held back, unless it is the start of a call that a limit has cut."""
        stream = self._stream
        stream.start_record()
        stream.advance(len(stream.held))
        rest = stream.end_record()
        is_marked = rest.lstrip().startswith(tuple(self.dialect.marks))
        if self._call_reader.is_unoffered or not is_marked:
            (self._think if self._in_thought else self._say)(rest)
            self._content.release_space()

    def _reply(self) -> Reading[None]:
        if self._in_thought:
            self._show(self.dialect.turn.thought.opening.lstrip(), is_known=bool(self._prefill))
            yield from self._read_thought()
        while True:
            yield from self._read_opening()
            if not (yield from self._read_content()):
                return

    def _read_opening(self) -> Reading[None]:
        """Reads all that precedes content: thoughts, calls, and the marks that go with them."""
        stream, patterns = self._stream, self._patterns
        while True:
            if mark := (yield from stream.take(patterns.thought_opening)):
                self._show(mark.lstrip())
                yield from self._read_thought()
            elif (yield from self._call_reader.read(Place.START, self._say, self._content)):
                if not self._content.after_mark:
                    return
            elif mark := (yield from stream.take(patterns.after_thought)):
                self._pass_thought_mark(mark)
            else:
                mark = yield from stream.take(patterns.content_opening)
                if "".join(mark.split()).endswith(self.dialect.thought.opening):
                    self._show(mark.lstrip())  # It is a thought's header, with stray words in it.
                    yield from self._read_thought()
                    continue
                if mark:
                    self._pass_thought_mark(mark)
                return

    def _read_thought(self) -> Reading[None]:
        stream, patterns = self._stream, self._patterns
        self._in_thought = self._has_thought = True
        self._thought.pass_mark()
        while (yield from stream.take(patterns.thought_opening)):
            pass
        while found := (yield from stream.until(patterns.in_thought, self._think)):
            if found["closing"]:
                self._in_thought = False
                self._pass_thought_mark(stream.accept(found))
                return
            if found["unclosed"] and not self._needs_closing:
                self._in_thought = False
                return
            reading = self._call_reader.read(Place.THOUGHT, self._think, self._thought)
            if not (yield from reading):
                self._think(stream.advance(1))

    def _read_content(self) -> Reading[bool]:
        """Reads to the end of a message, and says whether another may follow."""
        stream = self._stream
        while found := (yield from stream.until(self._patterns.in_content, self._say)):
            kind = found.lastgroup
            if kind == "ending":
                stream.accept(found)
                self._content.pass_mark()
                return True
            if kind == "thought" and self._free_text:
                self._content.pass_mark()
                return True
            self._quotes_marks |= kind == "opening"
            if self._is_stray_closing(kind):
                self._has_thought = True
                self._pass_thought_mark(stream.accept(found))
                self._content.pass_mark()
            elif kind == "call_end" and self._is_stray_call_end():
                stream.accept(found)
                self._content.pass_mark()
            elif not (yield from self._call_reader.read(Place.CONTENT, self._say, self._content)):
                self._say(stream.advance(1))
        return False

    def _is_stray_closing(self, kind: str | None) -> bool:
        """Whether this mark in the content ends a thought that was never opened, or is repeated."""
        if kind == "closing" and not self._quotes_marks:
            starts_line = self._content.last_character == "\n"
            return self._free_text and (starts_line or not self._has_thought)
        return kind == "stray" and self._free_text

    def _is_stray_call_end(self) -> bool:
        """Whether this mark closes a call that was never opened, and is no word of a sentence."""
        is_mentioned = self._quotes_calls or self._content.last_character in " `'\"(["
        return self._free_text and not is_mentioned

    def _known(self, text: str) -> int:
        """How much of the text that was just taken is the prefill's."""
        return len(self._prefill) - self._stream.position + len(text)

    def _say(self, text: str) -> None:
        self._recent = self._recent[-_LONGEST_MARKER:] + text
        self._quotes_calls |= any(mark in self._recent for mark in self._patterns.call_openings)
        end = self._stream.position - len(self._prefill)
        if not (count := self._content.add(text, self._known(text))):
            return
        joins = self.spoken and self.spoken[-1].stop == end - count
        self.spoken.append(range(self.spoken.pop().start if joins else end - count, end))

    def _think(self, text: str) -> None:
        self._show(text)
        if self._format != "none":
            self._thought.add(text, self._known(text))

    def _show(self, text: str, *, is_known: bool | None = None) -> None:
        """Puts part of a thought in the content, if the format has it there."""
        if self._format in ("none", "deepseek-legacy"):
            known = self._known(text) if is_known is None else len(text) * is_known
            self._content.add(text, known)

    def _pass_thought_mark(self, mark: str) -> None:
        if self._format in ("none", "deepseek-legacy") and self._has_thought:
            self._show(mark)
        else:
            self._content.pass_mark()
