"""Keeps a message's text from becoming a control token, whatever a template does with it."""

import re
import secrets
from collections.abc import Mapping
from typing import Any

from opdock_llm.chat.dialects import MARKS, Dialect
from opdock_llm.tokenizer.roles import MARKUP, TAGS
from opdock_llm.tokenizer.vocabulary import Vocabulary

_CUT = 9_999_999
"""A number that is no code point. It marks a cut, whose two sides are encoded apart."""
_LONGEST_NAME = 64


class Mask:
    """Escapes control tokens in a template's inputs, and restores their text in its output.

    A token's first character becomes an unguessable number and its code point.
    Digits come unchanged through trimming, changes of case, JSON and `repr`.
    """

    def __init__(self, vocabulary: Vocabulary, source: str) -> None:
        self._controls, self._source = vocabulary.controls, source
        self._key = str(10**30 + secrets.randbelow(10**30))
        # The encoder always matches these, so they can only be kept from it in two parts.
        library = vocabulary.encoder.library
        self._markup = [x for x in MARKUP | TAGS if library.token_to_id(x) is not None]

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
        return self._hide_controls(self._cut_marks(value) if marks else value, marks)

    def _cut_marks(self, text: str) -> str:
        """Cuts each mark in two, even one that is only begun: a template may join texts."""
        cut = f"<{self._key}{_CUT}"
        for mark in self._markup:
            text = text.replace(mark, cut + mark[1:])
        before, bracket, after = text.rpartition("<")
        begun = bracket and any(mark.startswith("<" + after.rstrip()) for mark in self._markup)
        return before + cut + after if begun else text

    def _is_mark(self, text: str) -> bool:
        """Whether `text` starts with a mark that this vocabulary has as a control token."""
        first, *_ = self._controls.split(text)
        if not isinstance(first, int):
            return False
        if (mark := self._controls.texts[first]) in MARKS:
            return True
        dialect = Dialect.of(self._source)  # Marks that also end a message could forge a turn.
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
