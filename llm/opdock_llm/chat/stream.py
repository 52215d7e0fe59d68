"""Matching patterns in text that arrives in pieces, with the same result however it is cut.

The text so far is followed by a sentinel, `_MORE` or `_END`. Each element of a pattern also matches
`_MORE` and the nothing after it. So a match that takes in `_MORE` is undecided, and any other
result would be the same whatever came next. Build patterns from these parts alone, with no
lookahead, and bound each repetition, so that little text is ever held or read again.
"""

import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
"""A parser, which yields when it needs more text."""
Sink: TypeAlias = Callable[[str], object]

_MORE, _END = "\udfff", "\udffe"  # No decoded text has a lone surrogate.
_SENTINEL = re.compile(f"[{_MORE}{_END}]")


def one_of(characters: str) -> str:
    return rf"(?:[{characters}{_MORE}]|\Z)"


def none_of(characters: str) -> str:
    return rf"(?:[^{characters}{_END}]|\Z)"


def run_of(characters: str, most: int) -> str:
    """From one to `most` of these characters."""
    return f"{one_of(characters)}[{characters}{_MORE}]{{0,{most - 1}}}"


def run_without(characters: str, most: int) -> str:
    return f"{none_of(characters)}[^{characters}{_END}]{{0,{most - 1}}}"


def exact(text: str) -> str:
    return "".join(one_of(re.escape(character)) for character in text)


def any_of(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join(dict.fromkeys(filter(None, patterns))) or '(?!)'})"


def maybe(pattern: str) -> str:
    return f"(?:{pattern})?"


SPACE = rf"[\s{_MORE}]{{0,64}}+"
AT_END = one_of(_END)
"""The end of the whole text. Nothing may follow it in a pattern."""
TAKEN = "(?P<taken>)"
"""What follows this in a pattern must be there, but `take` leaves it."""

_NOT_SPACE = re.compile(none_of(r"\s"))


class Stream:
    def __init__(self) -> None:
        self._text, self._at, self._ended = _MORE, 0, False
        self.position = 0
        """How many characters have been taken."""
        self._record: list[str] | None = None
        self.recorded = 0
        """How many characters have been taken since `start_record`."""

    @property
    def held(self) -> str:
        """The text that has come and is not yet taken."""
        return self._text[self._at : -1]

    def feed(self, text: str, *, last: bool = False) -> None:
        text = _SENTINEL.sub("\N{REPLACEMENT CHARACTER}", text)
        self._text, self._at, self._ended = self.held + text + (_END if last else _MORE), 0, last

    def advance(self, count: int) -> str:
        text = self._text[self._at : min(self._at + count, len(self._text) - 1)]
        self._at += len(text)
        self.position += len(text)
        if self._record is not None:
            self._record.append(text)
            self.recorded += len(text)
        return text

    def start_record(self) -> None:
        self._record = self._record or []

    def end_record(self) -> str:
        text, self._record, self.recorded = "".join(self._record or ()), None, 0
        return text

    def accept(self, match: re.Match[str]) -> str:
        """Takes the text of the match that `peek` or `until` has just given."""
        taken = match.end("taken") if "taken" in match.re.groupindex else -1
        return self.advance((match.end() if taken < 0 else taken) - self._at)

    def peek(self, pattern: re.Pattern[str]) -> Reading[re.Match[str] | None]:
        while (match := pattern.match(self._text, self._at)) and self._is_undecided(match):
            yield
        return match

    def take(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Takes the text that matches here, if any does."""
        match = yield from self.peek(pattern)
        return self.accept(match) if match else ""

    def until(self, pattern: re.Pattern[str], sink: Sink) -> Reading[re.Match[str] | None]:
        """Passes text to `sink` up to the next match, which it leaves, or else to the end."""
        while True:
            match = pattern.search(self._text, self._at)
            if text := self.advance((match.start() if match else len(self._text)) - self._at):
                sink(text)
            if self._ended:
                return match if match and match.start() < len(self._text) - 1 else None
            if match and not self._is_undecided(match):
                return match
            yield

    def skip_space(self) -> Reading[None]:
        yield from self.until(_NOT_SPACE, len)

    def _is_undecided(self, match: re.Match[str]) -> bool:
        return not self._ended and match.end() == len(self._text)
