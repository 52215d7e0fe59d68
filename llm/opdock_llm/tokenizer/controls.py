"""Finding control tokens in text.

The `tokenizers` library can match all of a text's control tokens or none. A chat needs the
template's matched and the messages' left alone, so they are found here, and the library is only
ever given the text between them.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Control:
    text: str
    id: int
    lstrip: bool = False
    """Whether it swallows the white space before it."""
    rstrip: bool = False
    """Whether it swallows the white space after it."""


_END = "end"
"""In a node of the trie, the key of the token that ends there. Any other key is a character."""


class Controls:
    """A vocabulary's control tokens, in a trie. A regex would try Gemma's 6,000 one by one."""

    def __init__(self, controls: Iterable[Control]) -> None:
        self._root: dict[str, Any] = {}
        self.texts: dict[int, str] = {}
        """The text of each control token, by id."""
        for control in controls:
            self.texts[control.id] = control.text
            node = self._root
            for character in control.text:
                node = node.setdefault(character, {})
            node[_END] = control
        self._openers = re.compile("|".join(re.escape(x[0]) for x in self._root) or "(?!)")

    def split(self, text: str) -> list[str | int]:
        """The ids of the control tokens in `text`, and the runs of plain text between them."""
        parts: list[str | int] = []
        done, trim = 0, False
        for opener in self._openers.finditer(text):
            at = opener.start()
            if at >= done and (control := self._follow(text, at)[0]):
                run = text[done:at].lstrip() if trim else text[done:at]
                parts += run.rstrip() if control.lstrip else run, control.id
                done, trim = at + len(control.text), control.rstrip
        parts.append(text[done:].lstrip() if trim else text[done:])
        return [part for part in parts if part != ""]

    def starts(self, text: str) -> Iterator[int]:
        """Where a control token starts in `text`, or could if it were trimmed and continued."""
        end = len(text.rstrip())
        for opener in self._openers.finditer(text):
            at = opener.start()
            control, reached = self._follow(text, at)
            if control or at < end <= reached:
                yield at

    def _follow(self, text: str, at: int) -> tuple[Control | None, int]:
        """The longest token at `at`, and where the text stops looking like the start of any."""
        node, longest = self._root, None
        while child := node.get(text[at : at + 1]):
            node, longest, at = child, child.get(_END, longest), at + 1
        return longest, at
