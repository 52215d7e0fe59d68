"""How the replies in a dialect use a vocabulary: which tokens they show, and which end them."""

import threading
from collections.abc import Sequence, Set

from opdock_llm.chat.demands import ThoughtState
from opdock_llm.chat.dialects import MARKS, Dialect
from opdock_llm.chat.grammar import GrammarConstraint, Grammars
from opdock_llm.chat.skeletons import through_marker
from opdock_llm.tokenizer import Vocabulary

_TAIL = 64
"""This many of a prompt's last tokens are enough to spell a mark."""


class ReplyTokens:
    def __init__(self, vocabulary: Vocabulary, size: int, dialect: Dialect | None = None) -> None:
        """`size` is the length of a row of logits. Text that is no chat has no `dialect`."""
        self.vocabulary, self.size = vocabulary, size
        controls = {id: text for id, text in vocabulary.controls.texts.items() if id < size}

        def named(marks: Set[str]) -> set[int]:
            return {id for id, text in controls.items() if text in marks}

        ends = {id for id in vocabulary.end_ids if id < size}
        if dialect:
            # Where a reply is a series of messages, what ends its thought does not end it.
            inner = named(dialect.inner_marks) - {vocabulary.eos and vocabulary.eos.id}
            ends = (ends - inner) | named(dialect.final_marks)
        self.end_ids = frozenset(ends)
        is_mark = dialect.is_mark if dialect else MARKS.__contains__
        shown = {id for id, text in controls.items() if is_mark(text)} - ends
        self._marks = {id: controls[id].encode() for id in shown}
        self._grammars: Grammars | None = None
        self._indexing = threading.Lock()

    def shown(self, token: int) -> bytes:
        """A token's bytes in a reply, which spells out only the control tokens that are marks."""
        pieces = self.vocabulary.pieces
        return self._marks.get(token) or (pieces[token] if token < len(pieces) else b"")

    def is_like(self, other: "ReplyTokens") -> bool:
        return (self._marks, self.end_ids) == (other._marks, other.end_ids)

    def constraint(self, lark: str) -> GrammarConstraint:
        """The first one indexes the vocabulary."""
        with self._indexing:
            if self._grammars is None:
                pieces = list(map(self.shown, range(self.size)))
                self._grammars = Grammars(self.vocabulary, pieces, self.end_ids)
        return self._grammars.constraint(lark)

    def encode(self, text: str, *, with_marks: bool) -> list[int]:
        """The tokens of a text in mid-reply."""
        ids: list[int] = []
        for part in self.vocabulary.controls.split(text) if with_marks else filter(None, [text]):
            tokens = [part] if isinstance(part, int) else self.vocabulary.later_encoder(part)
            # SentencePiece may put a space in front, which is no part of the text.
            is_added = isinstance(part, str) and not part.startswith(" ") and tokens
            ids += tokens[1:] if is_added and self.shown(tokens[0]) == b" " else tokens
        return ids

    def thought_state(self, dialect: Dialect, prompt: Sequence[int], prefill: str) -> ThoughtState:
        """The state of a reply's thought, before any `prefill`. A template may open or end it."""
        texts = *dialect.thought, prefill
        opening, closing, written = (_solid(text.encode(errors="replace")) for text in texts)
        last = prompt[-_TAIL - 4 * len(prefill) :]  # A character is at most 4 tokens.
        tail = _solid(b"".join(map(self._spelled, last)))
        own = _solid(b"".join(map(self._spelled, self.encode(prefill, with_marks=False))))
        tail = tail.removesuffix(written if tail.endswith(written) else own)
        if tail.endswith(opening):
            return "open"
        if prefill:
            return "possible" if written.startswith(opening) else "none"
        mark = through_marker(dialect.thought.closing)
        is_token = len(self.encode(mark, with_marks=True)) <= 1
        # Where a reply is a series of messages, any prompt ends as a thought does.
        is_over = tail.endswith(opening + closing if dialect.turn.content_openings else closing)
        return "possible" if dialect.turn.thinks and is_token and not is_over else "none"

    def _spelled(self, token: int) -> bytes:
        return self.shown(token) or self.vocabulary.controls.texts.get(token, "").encode()


def _solid(text: bytes) -> bytes:
    """Text without white space, which SentencePiece adds after a mark."""
    return b"".join(text.split())
