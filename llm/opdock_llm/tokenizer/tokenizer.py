"""The public `Tokenizer`."""

import gc
import os
from collections.abc import Iterable
from numbers import Integral
from typing import Self

from opdock import InputError
from opdock_llm.files import Folder, GgufFile, open_model
from opdock_llm.tokenizer.from_folder import added_tokens, from_folder, tokenizer_json
from opdock_llm.tokenizer.from_gguf import from_gguf
from opdock_llm.tokenizer.pairs import Pair
from opdock_llm.tokenizer.stream import TextStream
from opdock_llm.tokenizer.vocabulary import Vocabulary


def read_vocabulary(file: GgufFile | Folder) -> Vocabulary:
    collecting = gc.isenabled()
    gc.disable()  # It would walk a million strings again and again, and find nothing.
    try:
        return from_gguf(file) if isinstance(file, GgufFile) else from_folder(file)
    finally:
        if collecting:
            gc.enable()


def list_same_tokens(first: GgufFile | Folder, second: GgufFile | Folder) -> bool:
    """Whether two files store the very same tokens, which is far quicker than reading either."""

    def stored(file: GgufFile | Folder) -> object:
        if isinstance(file, GgufFile):
            return file.metadata.get("tokenizer.ggml.tokens")
        return tokenizer_json(file), added_tokens(file)

    return bool(tokens := stored(first)) and tokens == stored(second)


class Tokenizer:
    """A model's tokenizer, from `Tokenizer.load` or `Model.tokenizer`. Threads may share it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The tokenizer of a GGUF file, a Hugging Face folder or a hub name."""
        return cls(read_vocabulary(open_model(path, weights=False)))

    @property
    def vocab_size(self) -> int:
        """One more than the highest id. A model's embedding may be padded beyond it."""
        return len(self._vocabulary.pieces)

    @property
    def end_ids(self) -> frozenset[int]:
        """The ids that end a reply. Test for them before decoding: most render as nothing."""
        return self._vocabulary.end_ids

    def encode(
        self, text: str, *, add_special: bool = True, parse_special: bool = False
    ) -> list[int]:
        """The ids of `text`.

        `add_special` adds BOS and EOS where the model expects them and the text lacks them.
        Without `parse_special`, text that looks like a control token stays text.
        """
        if not isinstance(text, str):
            raise InputError(f"only a str can be tokenized, not {text!r:.40}")
        parts = self._vocabulary.controls.split(text) if parse_special else [text]
        return self._vocabulary.encode(parts, add_bos=add_special, add_eos=add_special)

    def encode_pair(self, first: str, second: str, *, parse_special: bool = False) -> Pair:
        """The ids and token types of two texts as one input, such as a query and a document."""
        options = {"add_special": False, "parse_special": parse_special}
        return self._vocabulary.pair.join(*(self.encode(x, **options) for x in (first, second)))

    def piece(self, id: int) -> bytes:
        """A token's bytes. Control tokens and ids outside the vocabulary have none."""
        pieces = self._vocabulary.pieces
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
        return TextStream(
            self.piece, strip_space=self._vocabulary.space_prefix and not continuation
        )
