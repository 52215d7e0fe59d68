"""Closing a thought that has used up its tokens, so that the answer follows."""

import codecs
import copy
from typing import Self

import numpy as np
from numpy.typing import NDArray

from opdock_llm.chat.grammar import GrammarConstraint
from opdock_llm.chat.reader import ReplyReader
from opdock_llm.chat.tokens import ReplyTokens

_GRACE = 16
"""The tokens by which a thought may overrun, to finish a character or a mark that it has begun."""


class ThoughtBudget:
    """A sampler's constraint. All of a reply's thoughts together may have `tokens` tokens.

    It then allows only the `message` and the thought's closing mark. `reader` has read any prefill,
    and is left as it is.
    """

    def __init__(
        self,
        tokens: int,
        reader: ReplyReader,
        reply_tokens: ReplyTokens,
        *,
        message: str = "",
        grammar: GrammarConstraint | None = None,
    ) -> None:
        self._left, self._reader, self._grammar = tokens, reader.copy(), grammar
        self._shown, self._vocab_size = reply_tokens.shown, reply_tokens.size
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        dialect, said = reader.dialect, reply_tokens.encode(message, with_marks=False)
        self._ending = said + reply_tokens.encode(dialect.turn.thought.closing, with_marks=True)
        # A model that may call must choose what follows, unless it chooses to think again.
        self._last_ending = reply_tokens.encode(dialect.thought_ending, with_marks=True)
        if not reader.reads_calls:
            self._ending = said + self._last_ending
        self._forced: list[int] = []
        self._close_if_due()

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
            if not midway or self._left <= -_GRACE:
                self._forced, self._ending = self._ending, self._last_ending
        if self._forced and self._grammar and not self._grammar.allows(self._forced[0]):
            self._forced = []  # The grammar has other ideas of what follows the mark.
