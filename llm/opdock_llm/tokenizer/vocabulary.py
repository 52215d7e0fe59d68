"""A tokenizer's data, in one form for GGUF files and folders."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from opdock_llm.tokenizer.controls import Controls
from opdock_llm.tokenizer.encoder import Encoder
from opdock_llm.tokenizer.pairs import PairTemplate


@dataclass(frozen=True)
class Marker:
    """The token that begins or ends a sequence."""

    id: int
    text: str
    added: bool
    """Whether the model expects it on every input."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Vocabulary:
    encoder: Encoder
    """Encodes plain text at the start of an input."""
    later_encoder: Encoder
    """Encodes plain text after a control token, where some tokenizers put no space in front."""
    pieces: Sequence[bytes]
    """The bytes that each id decodes to."""
    space_prefix: bool
    """Whether encoding puts a space in front of the text, which decoding must take off."""
    controls: Controls
    end_ids: frozenset[int]
    pair: PairTemplate
    bos: Marker | None = None
    eos: Marker | None = None
    suppressed: frozenset[int] = frozenset()
    """Tokens that the file says must never be generated."""

    def encode(self, parts: Iterable[str | int], *, add_bos: bool, add_eos: bool) -> list[int]:
        """The ids of runs of plain text and the control tokens between them."""
        ids: list[int] = []
        for part in parts:
            if isinstance(part, int):
                ids.append(part)
            else:
                ids += (self.later_encoder if ids else self.encoder)(part)
        bos, eos = self.bos, self.eos
        opening = [bos.id] if add_bos and bos and bos.added and ids[:1] != [bos.id] else []
        closing = [eos.id] if add_eos and eos and eos.added and ids[-1:] != [eos.id] else []
        return opening + ids + closing
