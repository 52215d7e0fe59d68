"""Holding a reply to a grammar, with llguidance."""

import re
from collections import abc
from dataclasses import dataclass, replace

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from opdock import InputError
from opdock_llm.tokenizer import Vocabulary

MAX_GRAMMAR, MAX_REFERENCES, MAX_PATTERN = 512 << 10, 1000, 2000
STACK_BYTES = 240 << 20
"""The stack for any thread that builds or follows a grammar within those limits. llguidance
recurses along references and patterns, and a stack overflow ends the process."""

_STRING = r'"(?:[^"\\]|\\.)*+"'
_REFERENCE, _PATTERN = re.compile(rf'"\$ref": {_STRING}'), re.compile(rf'"pattern": ({_STRING})')
_LISTING = re.compile(r"\n +\d+ \||<non-verbose/>|<backtrace>")
_MAX_SYMBOLS = 20_000
_MAX_ITEMS = 5_000_000
"""The parser's work for one token. A recursive GBNF grammar needs some for each possible token."""
_MESSAGE = 300


class Grammars:
    """A vocabulary, indexed once for all grammars. `pieces` has the bytes of each row of logits."""

    def __init__(
        self, vocabulary: Vocabulary, pieces: abc.Sequence[bytes], end_ids: abc.Set[int]
    ) -> None:
        self._ends = end_ids
        pieces = [b"" if id in self._ends else piece for id, piece in enumerate(pieces)]
        self._textual = np.array([bool(piece) for piece in pieces])
        self._library = LLTokenizer(TokenizerWrapper(_Spelling(vocabulary, pieces)))

    def constraint(self, lark: str) -> "GrammarConstraint":
        if len(set(_REFERENCE.findall(lark))) > MAX_REFERENCES:
            raise InputError(f"the schemas refer to more than {MAX_REFERENCES:,} definitions")
        if max(map(len, _PATTERN.findall(lark)), default=0) > MAX_PATTERN:
            raise InputError(f"a schema's pattern may have at most {MAX_PATTERN:,} characters")
        try:
            limits = LLParserLimits(
                max_grammar_size=_MAX_SYMBOLS, step_max_items=_MAX_ITEMS, verbose_errors=False
            )
            matcher = LLMatcher(self._library, lark, log_level=0, limits=limits)
        except ValueError as error:
            raise InputError(f"the schema is not Unicode text: {error}") from None
        _check(matcher)
        return GrammarConstraint(matcher, self._library, self._textual, self._ends)


@dataclass(frozen=True, eq=False)
class GrammarConstraint:
    """One reply's place in a grammar. An end token may come only once that is satisfied."""

    _matcher: LLMatcher
    _library: LLTokenizer
    _textual: NDArray[np.bool_]
    """Whether each token has any text."""
    _ends: abc.Set[int]

    @property
    def complete(self) -> bool:
        """Whether nothing more can follow."""
        return self._matcher.is_stopped()

    def copy(self) -> "GrammarConstraint":
        return replace(self, _matcher=self._matcher.deep_copy())

    def allows(self, token: int) -> bool:
        if token in self._ends:
            return self._matcher.is_accepting()
        return bool(self._textual[token] and self._matcher.validate_tokens([token]))

    def allowed(self) -> NDArray[np.bool_]:
        bias = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        _check(self._matcher)
        allowed: NDArray[np.bool_] = (bias[: len(self._textual)] > 0) & self._textual
        allowed[list(self._ends)] = self._matcher.is_accepting()
        return allowed

    def resume(self, text: str) -> bool:
        """Takes `text` as already written, and says whether the grammar allows that start."""
        tokens = self._library.tokenize_bytes(text.encode(errors="replace"))
        return self._matcher.try_consume_tokens(tokens) == len(tokens)

    def advance(self, token: int) -> None:
        if token not in self._ends:
            self._matcher.consume_token(token)
            _check(self._matcher)


class _Spelling:
    """A vocabulary as llguidance takes it. Its one end token is an extra that no model gives."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, pieces: abc.Sequence[bytes]) -> None:
        self._vocabulary, self.eos_token_id = vocabulary, len(pieces)
        self.special_token_ids = [id for id, piece in enumerate([*pieces, b""]) if not piece]
        self.tokens = [piece or b"<[%d]>" % id for id, piece in enumerate([*pieces, b""])]
        self._ids = {piece: id for id, piece in enumerate(pieces) if piece}
        self._longest = max(map(len, self._ids), default=1)

    def __call__(self, data: bytes) -> list[int]:
        """Tokens that spell exactly these bytes, if possible those that the model knows best."""
        ids: list[int] = []
        for part in self._vocabulary.controls.split(data.decode(errors="replace")):
            ids += [part] if isinstance(part, int) else self._vocabulary.later_encoder(part)
        if b"".join(self.tokens[min(id, self.eos_token_id)] for id in ids) == data:
            return ids
        ids, at = [], 0
        while at < len(data):
            candidates = (data[at : at + size] for size in range(self._longest, 0, -1))
            piece = next((each for each in candidates if each in self._ids), b"")
            if not piece:
                break
            ids.append(self._ids[piece])
            at += len(piece)
        return ids


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        cause = matcher.get_error().rpartition("compile JSON schema:")[2]
        cause = " ".join(_LISTING.split(cause)[0].split())
        cause = "nothing can satisfy it" if cause.startswith("NoExtension") else cause[:_MESSAGE]
        raise InputError(f"it cannot be enforced: {cause}")
