"""Keeps a message's text from becoming a control token, whatever a template does with it."""

import re
import secrets
from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any

from opdock_llm.chat.dialects import MARKS, Dialect
from opdock_llm.chat.skeletons import markers
from opdock_llm.tokenizer.vocabulary import Vocabulary

_CUT = 9_999_999
"""A number that is no code point. It marks a cut, whose two sides are encoded apart."""
_LONGEST_NAME = 64
_TAG_LIKE = re.compile(r"[^\w\s].{0,32}\w.{0,32}[^\w\s]")


class _Cutter:
    """Cuts marks that the encoder always matches, as it can be kept from one only in two parts."""

    def __init__(self, marks: frozenset[str]) -> None:
        self._starts = {mark[:size] for mark in marks for size in range(1, len(mark))}
        self._longest = max(map(len, marks), default=0)
        firsts = (f"{re.escape(mark[0])}(?={re.escape(mark[1:])})" for mark in marks)
        self._first = re.compile("|".join(firsts) or "(?!)")

    def cut(self, text: str, cut: str) -> str:
        """Cuts each mark after one character, even if it is only begun: templates join texts."""
        end = len(text.rstrip())
        places = {found.end() for found in self._first.finditer(text)}
        lasts = range(max(end - self._longest, 0), end)
        places.update(at + 1 for at in lasts if text[at:end] in self._starts)
        return cut.join(text[a:b] for a, b in pairwise([0, *sorted(places), len(text)]))


@lru_cache(maxsize=16)
def _cutters(source: str, added: tuple[str, ...]) -> tuple[_Cutter, _Cutter]:
    """For the `added` tokens that mean something to a template, and those that no reply has."""
    if not (tags := [x for x in added if x in MARKS or _TAG_LIKE.fullmatch(x)]):
        return _Cutter(frozenset()), _Cutter(frozenset())
    dialect = Dialect.of(source)
    own = frozenset(filter(dialect.is_mark, tags))
    others = frozenset(tag for tag in tags if tag in source) - own
    return _Cutter(own | others), _Cutter(others)


class Mask:
    """Escapes control tokens in a template's inputs, and restores their text in its output.

    A token's first character becomes an unguessable number and its code point.
    Digits come unchanged through trimming, changes of case, JSON and `repr`.
    """

    def __init__(self, vocabulary: Vocabulary, source: str) -> None:
        self._controls, self._source = vocabulary.controls, source
        self._key = str(10**30 + secrets.randbelow(10**30))
        encoder = vocabulary.encoder
        known = sorted(mark for mark in MARKS if encoder.library.token_to_id(mark) is not None)
        self._cutter, self._reply_cutter = _cutters(source, (*encoder.added, *known))

    def hide_message(self, message: Any) -> Any:
        """Leaves the marks in an assistant's content, as a template strips thoughts by them."""
        hidden = self.hide(message)
        own = isinstance(message, Mapping) and message.get("role") == "assistant"
        if own and "content" in message:
            hidden["content"] = self.hide(message["content"], marks=False)
        return hidden

    def hide(self, value: Any, *, marks: bool = True) -> Any:
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item, marks=marks) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item, marks=marks) for item in value]
        if not isinstance(value, str):
            return value
        cutter = self._cutter if marks else self._reply_cutter
        return self._hide_controls(cutter.cut(value, f"{self._key}{_CUT}"), marks)

    def _is_mark(self, text: str) -> bool:
        """Whether `text` starts with a mark that this vocabulary has as a control token."""
        first, *_ = self._controls.split(text)
        if not isinstance(first, int):
            return False
        if (mark := self._controls.texts[first]) in MARKS:
            return True
        dialect = Dialect.of(self._source)
        if dialect.is_implied and mark in markers(*dialect.calls.skeletons):
            return True  # Its past calls are written into the content.
        # Marks that also end a message could forge a turn.
        return mark in dialect.thought and not dialect.turn.content_openings

    def _hide_controls(self, value: str, marks: bool) -> str:
        starts = list(self._controls.starts(value))
        if not marks:
            starts = [at for at in starts if not self._is_mark(value[at : at + _LONGEST_NAME])]
        # Some templates make a tag of a key. Plain words stay, as templates compare them.
        if value and not value[0].isalnum() and 0 not in starts:
            tagged = self._controls.split(f"<{value[:_LONGEST_NAME]}>")
            starts = [0, *starts] if isinstance(tagged[0], int) else starts
        runs, done = [], 0
        for at in starts:
            runs.append(f"{value[done:at]}{self._key}{ord(value[at]):07}")
            done = at + 1
        return "".join(runs) + value[done:]

    def parts(self, text: str) -> list[str | int]:
        """The template's own control tokens in `text`, and the runs to encode between them."""
        parts: list[str | int] = []
        for part in self._controls.split(text):
            runs = [] if isinstance(part, int) else part.split(f"{self._key}{_CUT}")
            parts += map(self._show, runs) if runs else [part]
        return parts

    def _show(self, text: str) -> str:
        return re.sub(self._key + "([0-9]{7})", lambda match: chr(int(match[1])), text)
