"""The tokenizer that the rest of the runtime sees."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Self

from opdock import InputError
from opdock_llm.files import Folder, GgufFile, open_model
from opdock_llm.tokenizer.from_folder import from_folder
from opdock_llm.tokenizer.from_gguf import from_gguf
from opdock_llm.tokenizer.stream import TextStream
from opdock_llm.tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True, eq=False)
class Tokenizer:
    """A model's tokenizer. It is immutable, so threads may share it."""

    vocabulary: Vocabulary

    @classmethod
    def load(cls, model: str | os.PathLike[str]) -> Self:
        """The tokenizer of a GGUF file, a Hugging Face folder or a hub name."""
        return cls.from_file(open_model(model, weights=False))

    @classmethod
    def from_file(cls, file: GgufFile | Folder) -> Self:
        return cls(from_gguf(file) if isinstance(file, GgufFile) else from_folder(file))

    @property
    def vocab_size(self) -> int:
        """One more than the highest id. A model's embedding may be padded beyond it."""
        return len(self.vocabulary.pieces)

    @property
    def end_ids(self) -> frozenset[int]:
        """The ids that end a reply. Test for them before decoding: most render as nothing."""
        return self.vocabulary.end_ids

    def encode(self, text: str, add_special: bool = True, parse_special: bool = False) -> list[int]:
        """The ids of `text`.

        `add_special` adds BOS and EOS where the model expects them and the text lacks them.
        Without `parse_special`, text that looks like a control token stays text.
        """
        if not isinstance(text, str):
            raise InputError(f"only a str can be tokenized, not {text!r:.40}")
        parts = self.vocabulary.controls.split(text) if parse_special else [text]
        return self.encode_parts(parts, add_bos=add_special, add_eos=add_special)

    def encode_parts(
        self, parts: Iterable[str | int], *, add_bos: bool, add_eos: bool
    ) -> list[int]:
        """The ids of runs of plain text and the control tokens between them."""
        vocabulary = self.vocabulary
        ids: list[int] = []
        for part in parts:
            if isinstance(part, int):
                ids.append(part)
            else:
                ids += (vocabulary.later_encoder if ids else vocabulary.encoder)(part)
        bos, eos = vocabulary.bos, vocabulary.eos
        opening = [bos.id] if add_bos and bos and bos.added and ids[:1] != [bos.id] else []
        closing = [eos.id] if add_eos and eos and eos.added and ids[-1:] != [eos.id] else []
        return opening + ids + closing

    def piece(self, id: int) -> bytes:
        """A token's bytes. Control tokens and ids outside the vocabulary have none."""
        pieces = self.vocabulary.pieces
        return pieces[id] if 0 <= id < len(pieces) else b""

    def decode(self, ids: Iterable[int]) -> str:
        """The text that `ids` are the encoding of."""
        ids = list(ids) if isinstance(ids, Iterable) else ids
        stream = self.stream(continuation=False)
        if not isinstance(ids, list) or not all(isinstance(id, Integral) for id in ids):
            raise InputError(f"only a flat list of token ids can be decoded, not {ids!r:.40}")
        return "".join(map(stream.push, ids)) + stream.flush()

    def stream(self, *, continuation: bool = True) -> TextStream:
        """An incremental decoder.

        SentencePiece puts a space in front of a text. At the start of a continuation, on the
        other hand, a space is the model's own and is kept.
        """
        return TextStream(self.piece, strip_space=self.vocabulary.space_prefix and not continuation)
