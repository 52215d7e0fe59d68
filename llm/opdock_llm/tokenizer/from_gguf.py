"""A vocabulary from GGUF metadata."""

import re
from dataclasses import replace
from typing import Any

from opdock import InputError
from opdock_llm.files import GgufFile
from opdock_llm.tokenizer import spelling
from opdock_llm.tokenizer.controls import Control, Controls
from opdock_llm.tokenizer.encoder import Encoder, added_token
from opdock_llm.tokenizer.from_json import from_json, marker_of
from opdock_llm.tokenizer.gguf_keys import Keys
from opdock_llm.tokenizer.pairs import PairTemplate
from opdock_llm.tokenizer.roles import END_OF_TURN, MARKUP, reply_ends
from opdock_llm.tokenizer.schemes import scheme_of
from opdock_llm.tokenizer.vocabulary import Marker, Vocabulary

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
"""The values of `token_type`. A token with any other decodes to nothing, as in llama.cpp."""

_EMBEDDED = "tokenizer.huggingface.json"
PHI3_NAME = re.compile(r"phi[- ]?3", re.IGNORECASE)
"""Phi-3's added tokens swallow the white space after them. GGUF has only its name to say so."""


def from_gguf(file: GgufFile) -> Vocabulary:
    keys = Keys(file.metadata)
    try:
        # An embedded tokenizer.json is the original, from which the other keys were converted.
        embedded = file.metadata.get(_EMBEDDED)
        vocabulary = _vocabulary(keys) if embedded is None else _embedded(keys, embedded)
        return replace(vocabulary, suppressed=frozenset(keys.array("suppress_tokens", int)))
    except ValueError as error:
        raise InputError(f"{file.path}: cannot use its tokenizer: {error}") from None


def _embedded(keys: Keys, text: Any) -> Vocabulary:
    if not isinstance(text, str):
        raise ValueError(f"{_EMBEDDED} is not text")
    vocabulary = from_json(text)

    def marker(name: str) -> Marker | None:
        added = keys.get(f"add_{name}_token", False) if f"add_{name}_token" in keys else None
        return marker_of(vocabulary, name, keys.get(f"{name}_token_id", -1), added, ())

    ends = _end_ids(keys, len(vocabulary.pieces)) | vocabulary.end_ids
    return replace(vocabulary, bos=marker("bos"), eos=marker("eos"), end_ids=frozenset(ends))


def _vocabulary(keys: Keys) -> Vocabulary:
    tokens = keys.strings("tokens")
    if not tokens:
        raise ValueError("the file has no vocabulary")
    kinds = _kinds(keys, tokens)
    ordinary = {
        token: id
        for id, token in enumerate(tokens)
        if token and kinds[id] in (NORMAL, USER_DEFINED, BYTE)
    }
    scheme = scheme_of(keys, tokens, ordinary)
    added = {token: id for token, id in ordinary.items() if kinds[id] == USER_DEFINED}
    name = str(keys.metadata.get("general.name"))
    phi3 = keys.get("model", "") == "llama" and PHI3_NAME.search(name)

    def rstrip(token: str) -> bool:
        return bool(phi3) and token not in ("<unk>", "<s>", "<|endoftext|>")

    entries = [added_token(id, token, {"rstrip": rstrip(token)}) for token, id in added.items()]
    # User-defined tokens are matched first, so no run of newlines may cut through one.
    runs = () if any("\n" in token for token in added) else scheme.newline_runs
    encoder = Encoder(scheme.spec | {"added_tokens": entries}, runs)

    def piece(token: str | bytes, kind: int) -> bytes:
        if kind not in (NORMAL, USER_DEFINED, BYTE):
            return b""
        if isinstance(token, bytes):  # It is not UTF-8, so no text gives it, but a model may.
            return token.replace(spelling.SPACE.encode(), b" ")
        if kind == USER_DEFINED and scheme.piece is spelling.byte_level_piece:
            return token.encode()  # Added tokens are not in GPT-2's alphabet.
        return scheme.piece(token)

    def marker(key: str, default: int, added: bool) -> Marker | None:
        id = keys.get(key, default)
        # Converters write -1, signed or not, for "none".
        return Marker(id, tokens[id], added) if 0 <= id < len(tokens) else None

    controls = Controls(
        Control(tokens[id], id, rstrip=rstrip(tokens[id]))
        for id, kind in enumerate(kinds)
        if kind in (CONTROL, UNKNOWN)
    )
    add_eos = keys.get("add_eos_token", False) if scheme.add_eos is None else scheme.add_eos
    bos = marker("bos_token_id", scheme.default_bos, scheme.add_bos)
    eos = marker(scheme.eos_key, scheme.default_eos, add_eos)
    ends = _end_ids(keys, len(tokens)) | ({eos.id} if eos else set())
    return Vocabulary(
        encoder=encoder,
        later_encoder=encoder,
        pieces=list(map(piece, keys.get("tokens", []), kinds)),
        space_prefix=scheme.space_prefix,
        controls=controls,
        bos=bos,
        eos=eos,
        end_ids=reply_ends(controls.texts) | ends,
        pair=_pair_template(keys, bos, eos, marker("seperator_token_id", -1, added=True)),
    )


def _pair_template(
    keys: Keys, bos: Marker | None, eos: Marker | None, separator: Marker | None
) -> PairTemplate:
    """BERT has one token between the texts, and RoBERTa's kind has a separator after that."""
    bert = keys.get("model", "") == "bert"
    separator = separator if not bert and keys.get("add_sep_token", True) else None
    opening, closing, between = ([x.id] if x and x.added else [] for x in (bos, eos, separator))
    second_type = int(keys.get("token_type_count", 2 if bert else 1) > 1)
    first: list[Any] = [*opening, "first", *closing, *between]
    second: list[Any] = ["second", *closing]
    return PairTemplate((*((x, 0) for x in first), *((x, second_type) for x in second)))


def _kinds(keys: Keys, tokens: list[str]) -> list[int]:
    """The type of each token. `roles` overrules the file for the tokens that it knows."""
    markers = {keys.get(f"{name}_token_id", -1) for name in ("bos", "eos")}
    kinds = keys.array("token_type", int, len(tokens)) or [
        CONTROL if id in markers else NORMAL for id in range(len(tokens))
    ]
    return [
        CONTROL if x in END_OF_TURN else USER_DEFINED if kind == CONTROL and x in MARKUP else kind
        for x, kind in zip(tokens, kinds, strict=True)
    ]


def _end_ids(keys: Keys, count: int) -> set[int]:
    """The end tokens that the file names. Only ollama writes `eos_token_ids`."""
    named = [keys.get(f"{name}_token_id", -1) for name in ("eos", "eot", "eom")]
    return {id for id in named + keys.array("eos_token_ids", int) if 0 <= id < count}
