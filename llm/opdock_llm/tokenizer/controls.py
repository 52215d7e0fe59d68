"""Finding control tokens in text.

The `tokenizers` library can match all of a text's control tokens or none. A chat needs the
template's matched and the messages' left alone, so they are found here, and the library is only
ever given the text between them.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

END_OF_TURN = frozenset(
    {
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|im_end|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|end|>",
        "<end_of_turn>",
        "<turn|>",
        "<end_of_utterance>",
        "<EOT>",
    }
)
"""Tokens that end a reply, though many files name some other token as their EOS."""


@dataclass(frozen=True)
class Control:
    text: str
    id: int
    lstrip: bool = False
    """Whether it swallows the white space before it."""
    rstrip: bool = False
    """Whether it swallows the white space after it."""


class Controls:
    """A vocabulary's control tokens."""

    def __init__(self, controls: Iterable[Control]) -> None:
        self._by_text = {control.text: control for control in controls if control.text}
        longest_first = sorted(self._by_text, key=len, reverse=True)
        self._longest = max(map(len, longest_first), default=0)
        self._pattern = _any_of(longest_first)
        self._openers = _any_of({text[0] for text in longest_first})

    def split(self, text: str) -> list[str | int]:
        """The ids of the control tokens in `text`, and the runs of plain text between them."""
        parts: list[str | int] = []
        runs = self._pattern.split(text)  # Plain text and control tokens, in turn.
        for at in range(1, len(runs), 2):
            control = self._by_text[runs[at]]
            parts += runs[at - 1].rstrip() if control.lstrip else runs[at - 1], control.id
            if control.rstrip:
                runs[at + 1] = runs[at + 1].lstrip()
        return [part for part in (*parts, runs[-1]) if part != ""]

    def starts(self, text: str) -> Iterator[int]:
        """Where a control token starts in `text`, or could if it were trimmed and continued."""
        end = len(text.rstrip())
        for opener in self._openers.finditer(text):
            at = opener.start()
            if self._pattern.match(text, at) or (
                0 < end - at < self._longest
                and any(control.startswith(text[at:end]) for control in self._by_text)
            ):
                yield at


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    alternatives = "|".join(map(re.escape, texts)) or "(?!)"  # With none, match nothing.
    return re.compile(f"({alternatives})")
