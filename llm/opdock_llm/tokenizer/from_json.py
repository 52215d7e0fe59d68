"""A vocabulary from the text of a tokenizer.json. Whatever is wrong with it is a `ValueError`."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import tokenizers
from tokenizers import AddedToken, decoders, piece_normalizers

from opdock_llm.tokenizer import spelling
from opdock_llm.tokenizer.controls import Control, Controls
from opdock_llm.tokenizer.encoder import Encoder
from opdock_llm.tokenizer.roles import END_OF_TURN, MARKUP, ends_reply
from opdock_llm.tokenizer.vocabulary import Marker, Vocabulary

_MOST_SPARE_IDS = 1 << 20


def from_json(text: str, added: Mapping[int, AddedToken] | None = None) -> Vocabulary:
    """It has no BOS or EOS yet: the settings beside the file name those.

    They may also list `added` tokens, by id. Those that the file lacks are added to it.
    """
    spec = tokenizers.Tokenizer.from_str(text)
    spec.padding = spec.truncation = None  # Left over from training, in many files.
    library = spec.compile()
    lacking = {
        id: token
        for id, token in sorted((added or {}).items())
        if library.id_to_token(id) is None and library.token_to_id(token.content) is None
    }
    if lacking:
        spec.add_tokens(list(lacking.values()))
        library = spec.compile()
    for id, token in lacking.items():
        if library.token_to_id(token.content) != id:
            raise ValueError(f"it lacks {token.content!r}, and ids below that token's {id}")
    if recast := list(_recast(library.added_tokens.values())):
        spec.add_tokens(recast)
        library = spec.compile()
    steps = list(_steps(spec.decoder))
    piece = _spelling(steps)

    pieces = {id: piece(token) for token, id in library.get_vocab().items()}
    if (highest := max(pieces, default=0)) > 2 * len(pieces) + _MOST_SPARE_IDS:
        raise ValueError(f"it has only {len(pieces):,} tokens, but an id of {highest:,}")
    controls = []
    for id, token in library.added_tokens.items():
        if token.special:
            controls.append(Control(token.content, id, token.lstrip, token.rstrip))
            pieces[id] = b""
        elif piece is spelling.byte_level_piece:  # Added tokens are not in GPT-2's alphabet.
            pieces[id] = token.content.encode()
    encoder = Encoder(library)
    return Vocabulary(
        encoder=encoder,
        later_encoder=_later_encoder(spec) or encoder,
        pieces=[pieces.get(id, b"") for id in range(max(pieces, default=-1) + 1)],
        space_prefix=any(map(_strips_space, steps)),
        controls=Controls(controls),
        bos=None,
        eos=None,
        end_ids=frozenset(control.id for control in controls if ends_reply(control.text)),
    )


def marker_of(
    vocabulary: Vocabulary,
    name: str,
    named: int,
    added: bool | None,
    fallbacks: Iterable[int] = (),
) -> Marker | None:
    """The "bos" or "eos" token: the id `named` (-1: none), else the file's, else a fallback."""
    # The file has a post-processor for this; see what it puts at that end of a text.
    library, end = vocabulary.encoder.library, slice(1) if name == "bos" else slice(-1, None)
    plain, framed = (library.encode("a", add_special_tokens=on).ids[end] for on in (False, True))
    framing = framed if framed != plain else []
    for id in named, *framing, *fallbacks:
        if 0 <= id < len(vocabulary.pieces) and (token := library.id_to_token(id)):
            return Marker(id, token, id in framing if added is None else added)
    return None


def _recast(added: Iterable[AddedToken]) -> Iterator[AddedToken]:
    """The tokens whose role is not the one that the file gives them, with the right one."""
    for token in added:
        if token.content in (MARKUP if token.special else END_OF_TURN):
            yield AddedToken(
                token.content,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=False,
                special=not token.special,
            )


def _steps(decoder: decoders.Decoder | None) -> Iterator[decoders.Decoder]:
    if isinstance(decoder, decoders.Sequence):
        for index in range(len(decoder)):
            yield from _steps(decoder[index])
    elif decoder is not None:
        yield decoder


def _spelling(steps: list[decoders.Decoder]) -> Callable[[str], bytes]:
    if any(isinstance(step, decoders.ByteLevel) for step in steps):
        return spelling.byte_level_piece
    if any(isinstance(step, decoders.Metaspace | decoders.Replace) for step in steps):
        return spelling.sentencepiece_piece
    raise ValueError("its decoder is neither byte-level nor SentencePiece's")


def _strips_space(step: decoders.Decoder) -> bool:
    if isinstance(step, decoders.Metaspace):
        return step.prepend_scheme != "never"
    return isinstance(step, decoders.Strip) and step.start > 0


def _later_encoder(spec: tokenizers.Tokenizer) -> Encoder | None:
    """A second encoder, for tokenizers that put a space in front of an input's first text only."""
    spaces = spec.piece_normalizer
    if not isinstance(spaces, piece_normalizers.Metaspace) or spaces.prepend != "first":
        return None
    spaces.prepend = "never"
    return Encoder(spec.compile())
