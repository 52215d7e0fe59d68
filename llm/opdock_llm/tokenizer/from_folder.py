"""A vocabulary from a Hugging Face folder's tokenizer.json and the settings beside it."""

from collections.abc import Callable, Iterator

import tokenizers
from tokenizers import CompiledTokenizer, decoders, piece_normalizers

from opdock import InputError
from opdock_llm.files import Folder
from opdock_llm.tokenizer import spelling
from opdock_llm.tokenizer.controls import END_OF_TURN, Control, Controls
from opdock_llm.tokenizer.vocabulary import Marker, Vocabulary


def from_folder(folder: Folder) -> Vocabulary:
    text = folder.read_text("tokenizer.json")
    if text is None:
        raise InputError(f"{folder.path}: there is no tokenizer.json, so the model cannot use text")
    try:
        spec = tokenizers.Tokenizer.from_str(text)
        spec.padding = spec.truncation = None  # Left over from training, in many files.
        encoder = spec.compile()
        steps = list(_steps(spec.decoder))
        piece = _spelling(steps)
    except ValueError as error:
        raise InputError(f"{folder.path / 'tokenizer.json'}: cannot use it: {error}") from None

    added = encoder.added_tokens
    pieces = {id: piece(token) for token, id in encoder.get_vocab().items()}
    for id, token in added.items():
        if token.special:
            pieces[id] = b""
        elif piece is spelling.byte_level_piece:  # Added tokens are not in GPT-2's alphabet.
            pieces[id] = token.content.encode()
    bos, eos = _marker(folder, encoder, "bos"), _marker(folder, encoder, "eos")
    ends = {id for id, token in added.items() if token.content in END_OF_TURN}
    return Vocabulary(
        encoder=encoder,
        later_encoder=_later_encoder(spec) or encoder,
        pieces=[pieces.get(id, b"") for id in range(max(pieces, default=-1) + 1)],
        space_prefix=any(map(_strips_space, steps)),
        controls=Controls(
            Control(token.content, id, token.lstrip, token.rstrip)
            for id, token in added.items()
            if token.special
        ),
        bos=bos,
        eos=eos,
        end_ids=frozenset({*ends, *_configured_ids(folder, "eos"), *([eos.id] if eos else [])}),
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


def _later_encoder(spec: tokenizers.Tokenizer) -> CompiledTokenizer | None:
    """A second encoder, for tokenizers that put a space in front of an input's first text only."""
    spaces = spec.piece_normalizer
    if not isinstance(spaces, piece_normalizers.Metaspace) or spaces.prepend != "first":
        return None
    spaces.prepend = "never"
    return spec.compile()


def _marker(folder: Folder, encoder: CompiledTokenizer, name: str) -> Marker | None:
    """The "bos" or "eos" token, from the first of the many places that may name it."""
    settings = folder.read_json("special_tokens_map.json")
    settings |= folder.read_json("tokenizer_config.json")
    text = settings.get(f"{name}_token")
    text = text.get("content") if isinstance(text, dict) else text

    # tokenizer.json has a post-processor for this; see what it puts at that end of a text.
    end = slice(1) if name == "bos" else slice(-1, None)
    plain, framed = (encoder.encode("a", add_special_tokens=on).ids[end] for on in (False, True))
    framing = framed if framed != plain else []
    added = settings.get(f"add_{name}_token")

    named = encoder.token_to_id(text) if isinstance(text, str) else None
    for id in named, *framing, *_configured_ids(folder, name):
        if id is not None and (token := encoder.id_to_token(id)):
            return Marker(id, token, added if isinstance(added, bool) else id in framing)
    return None


def _configured_ids(folder: Folder, name: str) -> Iterator[int]:
    for config in folder.read_json("generation_config.json"), folder.config:
        ids = config.get(f"{name}_token_id")
        for id in ids if isinstance(ids, list) else [ids]:
            if type(id) is int and 0 <= id < 2**31:
                yield id
            elif id is not None and type(id) is not int:
                raise InputError(f"{folder.path}: {name}_token_id must be an int, not {id!r:.40}")
