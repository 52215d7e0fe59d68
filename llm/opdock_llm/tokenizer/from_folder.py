"""A vocabulary from a Hugging Face folder's tokenizer.json or vocab.txt, and its settings."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from opdock import InputError
from opdock_llm.files import Folder
from opdock_llm.tokenizer.encoder import Spec, added_token
from opdock_llm.tokenizer.from_json import from_json, marker_of
from opdock_llm.tokenizer.vocabulary import Marker, Vocabulary
from opdock_llm.tokenizer.word_piece import spec_of_list


def from_folder(folder: Folder) -> Vocabulary:
    name = "tokenizer.json" if (folder.path / "tokenizer.json").exists() else "vocab.txt"
    try:
        vocabulary = from_json(tokenizer_json(folder), added_tokens(folder))
        bos, eos = _marker(folder, vocabulary, "bos"), _marker(folder, vocabulary, "eos")
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{folder.path / name}: cannot use it: {error}") from None
    own = {_named_id(folder, vocabulary, "eos"), eos.id if eos else -1} - {-1}
    ends = vocabulary.end_ids.union(_configured_ids(folder, "eos"), own)
    suppressed = folder.read_json("generation_config.json").get("suppress_tokens") or []
    if not isinstance(suppressed, list) or not all(type(id) is int for id in suppressed):
        raise InputError(f"{folder.path}: suppress_tokens must list ints, not {suppressed!r:.40}")
    return replace(vocabulary, bos=bos, eos=eos, end_ids=ends, suppressed=frozenset(suppressed))


def tokenizer_json(folder: Folder) -> str:
    """The text of the folder's tokenizer.json, or of one that stands for its vocab.txt."""
    if (text := folder.read_text("tokenizer.json")) is not None:
        return text
    if (lines := folder.read_text("vocab.txt")) is None:
        raise InputError(f"{folder.path}: there is no tokenizer.json, so the model cannot use text")
    return json.dumps(spec_of_list(lines.removesuffix("\n").split("\n"), token_settings(folder)))


def token_settings(folder: Folder) -> dict[str, Any]:
    return folder.read_json("special_tokens_map.json") | folder.read_json("tokenizer_config.json")


def added_tokens(folder: Folder) -> dict[int, Spec]:
    """The added tokens of tokenizer_config.json, by id. tokenizer.json may lack some of them."""
    listed = folder.read_json("tokenizer_config.json").get("added_tokens_decoder") or {}
    try:
        return {int(id): added_token(int(id), x["content"], x) for id, x in listed.items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(
            f"{folder.path}: added_tokens_decoder in tokenizer_config.json must map ids to tokens"
        ) from None


def _marker(folder: Folder, vocabulary: Vocabulary, name: str) -> Marker | None:
    """The "bos" or "eos" token, from the first of the many places that may name it."""
    added, others = token_settings(folder).get(f"add_{name}_token"), _configured_ids(folder, name)
    return marker_of(vocabulary, name, _named_id(folder, vocabulary, name), added, others)


def _named_id(folder: Folder, vocabulary: Vocabulary, name: str) -> int:
    """The id of the token that the tokenizer's settings name, or -1."""
    text = token_settings(folder).get(f"{name}_token")
    text = text.get("content") if isinstance(text, dict) else text
    named = vocabulary.encoder.library.token_to_id(text) if isinstance(text, str) else None
    return -1 if named is None else int(named)


def _configured_ids(folder: Folder, name: str) -> Iterator[int]:
    text_part = folder.config.get("text_config")  # A multimodal model has one.
    for config in folder.read_json("generation_config.json"), folder.config, text_part:
        ids = config.get(f"{name}_token_id") if isinstance(config, Mapping) else None
        for id in ids if isinstance(ids, list) else [ids]:
            if type(id) is int and 0 <= id < 2**31:
                yield id
            elif id is not None and type(id) is not int:
                raise InputError(f"{folder.path}: {name}_token_id must be an int, not {id!r:.40}")
