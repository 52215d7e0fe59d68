"""Prompts for filling in the middle (FIM) of a file, laid out as llama-server lays them out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from opdock_llm.files import Folder, GgufFile
from opdock_llm.tokenizer import Vocabulary


class _Role(NamedTuple):
    keys: str
    """The names in GGUF's `tokenizer.ggml.NAME_token_id`, with spaces between."""
    texts: str
    """The usual texts of the token, for files that have no such key."""


def _texts(part: str, short: str, deepseek: str) -> str:
    bars = f"<|fim_{part}|> <|code_{part}|> <|{part}|> <|plamo:fim_{part}|>"
    return f"{bars} <fim_{part}> <fim-{part}> <{short}> ▁<{short}> <\uff5cfim▁{deepseek}\uff5c>"


_ROLES = {
    "prefix": _Role("fim_pre prefix", _texts("prefix", "PRE", "begin")),
    "suffix": _Role("fim_suf suffix", _texts("suffix", "SUF", "hole")),
    "middle": _Role("fim_mid middle", _texts("middle", "MID", "end")),
    "pad": _Role("fim_pad", "<|fim_pad|> <fim_pad> <fim-pad> <PAD> [PAD]"),
    "repository": _Role("fim_rep", "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>"),
    "separator": _Role("fim_sep", "<|file_sep|> <|plamo:file_separator|>"),
}


class Snippet(NamedTuple):
    """Text from elsewhere in the project."""

    filename: str
    text: str


@dataclass(frozen=True, kw_only=True)
class Gap:
    """The place to fill in."""

    prefix: str
    suffix: str
    typed: str = ""
    """The text between the prefix and the cursor, which is never shortened."""
    snippets: Sequence[Snippet] = ()


@dataclass(frozen=True)
class FimTokens:
    vocabulary: Vocabulary
    prefix: int
    suffix: int
    middle: int
    pad: int | None = None
    repository: int | None = None
    separator: int | None = None

    @classmethod
    def of(cls, file: GgufFile | Folder, vocabulary: Vocabulary) -> Self | None:
        """None unless the vocabulary has a token for the prefix, the suffix and the middle."""
        metadata, pieces = file.metadata if isinstance(file, GgufFile) else {}, vocabulary.pieces
        known = {text.encode(): id for id, text in vocabulary.controls.texts.items()}
        known |= {piece: id for id, piece in enumerate(pieces) if piece.endswith((b">", b"]"))}
        found = {}
        for role, (keys, texts) in _ROLES.items():
            ids = [metadata.get(f"tokenizer.ggml.{key}_token_id") for key in keys.split()]
            spellings = (x for text in texts.split() for x in (text, text.replace("▁", " ")))
            ids += (known.get(spelling.encode()) for spelling in spellings)
            if valid := [id for id in ids if isinstance(id, int) and 0 <= id < len(pieces)]:
                found[role] = valid[0]
        return cls(vocabulary, **found) if {"prefix", "suffix", "middle"} <= found.keys() else None

    @property
    def end_ids(self) -> set[int]:
        """The tokens with which a model goes on to another file."""
        return {id for id in (self.pad, self.repository, self.separator) if id is not None}

    def prompt(self, gap: Gap, room: int) -> list[int]:
        """The prompt, shortened to `room` tokens by dropping the text farthest from the gap."""
        marker = self.vocabulary.bos
        bos = [marker.id] if marker and marker.added else []
        prefix, suffix, typed = map(self._encoded, (gap.prefix, gap.suffix, gap.typed))
        room = max(room - len(bos) - len(typed) - 3, 0)
        suffix = suffix[: max(room // 4, room - len(prefix))]
        prefix = _last(room - len(suffix), prefix)
        context = _last(room - len(suffix) - len(prefix), self._context(gap.snippets))
        return [*context, *bos, self.prefix, *prefix, *typed, self.suffix, *suffix, self.middle]

    def _context(self, snippets: Sequence[Snippet]) -> list[int]:
        def heading(token: int | None, name: str) -> list[int]:
            return [] if token is None else [token, *self._encoded(f"{name}\n")]

        ids = heading(self.repository, "myproject")
        for filename, text in snippets:
            ids += heading(self.separator, filename) or self._encoded("\n\n--- snippet ---\n\n")
            ids += self._encoded(text)
        return ids + heading(self.separator, "filename")

    def _encoded(self, text: str) -> list[int]:
        return self.vocabulary.encode([text] if text else [], add_bos=False, add_eos=False)


def _last(count: int, ids: list[int]) -> list[int]:
    return ids[max(len(ids) - count, 0) :]
