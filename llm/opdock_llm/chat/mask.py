"""Keeps a message's text from becoming a control token, whatever a template does with it."""

import re
import secrets
from collections.abc import Mapping
from typing import Any

from opdock_llm.tokenizer.roles import MARKUP
from opdock_llm.tokenizer.vocabulary import Vocabulary

_CUT = 9_999_999
"""No character's code point."""


class Mask:
    """The first character of a control token becomes an unguessable number and its code point.

    Digits come unchanged through trimming, changes of case, JSON and `repr`.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._controls = vocabulary.controls
        self._key = str(10**30 + secrets.randbelow(10**30))
        # The encoder always matches these, so they can only be kept from it in two parts.
        self._markup = [x for x in MARKUP if vocabulary.encoder.library.token_to_id(x) is not None]

    def hide(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        if not isinstance(value, str):
            return value
        for mark in self._markup:
            value = value.replace(mark, f"{mark[0]}{self._key}{_CUT}{mark[1:]}")
        runs, done = [], 0
        for at in self._controls.starts(value):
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
