"""Closing a thought that has used up its tokens, so that the answer follows."""

import codecs
import copy
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from opdock_llm.chat.grammar import GrammarConstraint
from opdock_llm.chat.reader import ReplyReader
from opdock_llm.tokenizer import Vocabulary

_GRACE = 8
"""The tokens by which a thought may overrun, to finish a character or a mark that it has begun."""


class ThoughtBudget:
    """A sampler's constraint. All of a reply's thoughts together may have `tokens` tokens.

    It then allows only the `message` and the thought's closing mark. `reader` has read any prefill,
    and is left as it is. `shown` gives the bytes of each of `vocab_size` tokens in a reply.
    """

    def __init__(
        self,
        tokens: int,
        reader: ReplyReader,
        vocabulary: Vocabulary,
        shown: Callable[[int], bytes],
        vocab_size: int,
        *,
        message: str = "",
        grammar: GrammarConstraint | None = None,
    ) -> None:
        self._left, self._reader, self._grammar = tokens, reader.copy(), grammar
        self._shown, self._vocab_size = shown, vocab_size
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._ending = _spelling([message], vocabulary, shown) + _spelling(
            vocabulary.controls.split(reader.dialect.thought_ending), vocabulary, shown
        )
        self._forced: list[int] = []
        self._close_if_due()

    @property
    def complete(self) -> bool:
        """Whether nothing more can follow."""
        return bool(self._grammar and self._grammar.complete)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._reader, twin._utf8 = self._reader.copy(), copy.copy(self._utf8)
        twin._grammar = self._grammar and self._grammar.copy()
        return twin

    def allows(self, token: int) -> bool:
        if self._forced:
            return token == self._forced[0]
        return not self._grammar or self._grammar.allows(token)

    def allowed(self) -> NDArray[np.bool_]:
        if self._grammar and not self._forced:
            return self._grammar.allowed()
        allowed = np.full(self._vocab_size, not self._forced)
        allowed[self._forced[:1]] = True
        return allowed

    def advance(self, token: int) -> None:
        if self._grammar:
            self._grammar.advance(token)
        self._left -= self._reader.thinking
        self._reader.push(self._utf8.decode(self._shown(token)))
        self._forced = self._forced[1:]
        self._close_if_due()

    def _close_if_due(self) -> None:
        if self._left <= 0 and self._reader.thinking and not self._forced:
            midway = self._utf8.getstate()[0] or self._reader.undecided
            self._forced = [] if midway and self._left > -_GRACE else self._ending
        if self._forced and self._grammar and not self._grammar.allows(self._forced[0]):
            self._forced = []  # The grammar has other ideas of what follows the mark.


def _spelling(
    parts: Sequence[str | int], vocabulary: Vocabulary, shown: Callable[[int], bytes]
) -> list[int]:
    """The tokens of texts and control tokens, in mid-reply."""
    ids: list[int] = []
    for part in filter(lambda part: part != "", parts):
        tokens = [part] if isinstance(part, int) else vocabulary.later_encoder(part)
        # SentencePiece may put a space in front, which is no part of the text.
        added = isinstance(part, str) and not part.startswith(" ") and tokens[:1]
        ids += tokens[1:] if added and shown(tokens[0]) == b" " else tokens
    return ids
