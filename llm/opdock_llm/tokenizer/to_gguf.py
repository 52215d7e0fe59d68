"""A folder's tokenizer as GGUF's `tokenizer.ggml.*` keys."""

import base64
import warnings
from typing import Any

import numpy as np

from opdock import InputError
from opdock_llm.files import Folder, GgufFile
from opdock_llm.tokenizer import spelling
from opdock_llm.tokenizer.encoder import Encoder, Spec
from opdock_llm.tokenizer.from_folder import added_tokens, from_folder, tokenizer_json
from opdock_llm.tokenizer.from_gguf import (
    BYTE,
    CONTROL,
    NORMAL,
    PHI3_NAME,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    from_gguf,
)
from opdock_llm.tokenizer.from_json import is_word_piece, spec_of, steps_of, token_ids
from opdock_llm.tokenizer.pre_tokenizers import PRE_TOKENIZERS, label_by_merges, only_label
from opdock_llm.tokenizer.roles import reply_ends
from opdock_llm.tokenizer.schemes import pre_tokenizer_spec
from opdock_llm.tokenizer.vocabulary import Vocabulary

_PROBE = (
    "In 1687 Newton's 3 laws, F=ma... I'VE said we'll (x_y)/\n/ camelCase HTTPServer 12345678 "
    "\N{DEVANAGARI LETTER KA}\N{DEVANAGARI VOWEL SIGN I}\N{DEVANAGARI LETTER TA} caf\xe9 "
    "\u4e2d\u6587a\u3002\ud55c \U0001f600!\r\n\n   def f(a):\n\t\treturn `a` + $1  \n?\xbd  2"
)
"""Text that no two pre-tokenizers cut alike."""
_NO_MERGE = -1e9


def tokenizer_keys(folder: Folder, architecture: str, name: str, size: int) -> dict[str, Any]:
    """The keys, with the model's `general.name`. The vocabulary is cut or padded to `size`."""
    vocabulary = from_folder(folder)
    spec = spec_of(tokenizer_json(folder), added_tokens(folder))
    try:
        keys = _token_list(spec, vocabulary, size)
        keys |= _scheme(spec, vocabulary, architecture, keys)
    except ValueError as error:
        raise InputError(f"{folder.path}: GGUF cannot hold its tokenizer: {error}") from None
    keys |= _markers(vocabulary, size)
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    metadata["general.name"] = _name(name, spec, keys)

    lists = {k: x.tolist() if isinstance(x, np.ndarray) else x for k, x in metadata.items()}
    stored = from_gguf(GgufFile(folder.path, lists | {"general.architecture": architecture}, {}))
    ids = [x.encode([_PROBE], add_bos=True, add_eos=True) for x in (vocabulary, stored)]
    if ids[0] != ids[1]:
        cause = "GGUF cannot state all the rules of its tokenizer, so some texts get other tokens"
        warnings.warn(f"{folder.path}: {cause}", stacklevel=2)
    return metadata


def _token_list(spec: Spec, vocabulary: Vocabulary, size: int) -> dict[str, Any]:
    ids, model = token_ids(spec, vocabulary.encoder), spec["model"]
    named = {id: token for token, id in ids.items()}
    kinds = dict.fromkeys(spelling.BYTE_TOKENS, BYTE) if model.get("byte_fallback") else {}
    for token in spec["added_tokens"]:
        text = token["content"]
        # Gemma lists its runs of spaces as added tokens, but only its merges ever make them.
        if token.get("special") or text.strip(spelling.SPACE):
            kinds[text] = CONTROL if token.get("special") else USER_DEFINED
    unknown = model.get("unk_id", ids.get(model.get("unk_token")))
    keys: dict[str, Any] = {
        "tokens": [named.get(id) or f"[PAD{id}]" for id in range(size)],
        "token_type": [
            kinds.get(x, NORMAL) if (x := named.get(id)) else UNUSED for id in range(size)
        ],
    }
    if unknown is not None and unknown < size:
        keys["unknown_token_id"] = unknown
        if isinstance(model["vocab"], list):
            keys["token_type"][unknown] = UNKNOWN
    return keys


def _scheme(
    spec: Spec, vocabulary: Vocabulary, architecture: str, listed: dict[str, Any]
) -> dict[str, Any]:
    model, tokens = spec["model"], listed["tokens"]
    if is_word_piece(model):
        return _word_piece(spec, tokens, listed["token_type"])
    if isinstance(model["vocab"], list):
        return _unigram(spec, vocabulary, len(tokens))
    pairs = [x.split(" ", 1) if isinstance(x, str) else x for x in model.get("merges", ())]
    if model.get("byte_fallback") or spelling.SPACE in model["vocab"]:
        keys = {"add_space_prefix": vocabulary.space_prefix}
        if architecture == "gemma4":
            return keys | {"model": "gemma4", "merges": [*map(" ".join, pairs)]}
        # SentencePiece joins the neighbours that make the token with the best score.
        ranks = {"".join(pair): -float(rank) for rank, pair in reversed([*enumerate(pairs)])}
        scores = [ranks.get(token, _NO_MERGE) for token in tokens]
        return keys | {"model": "llama", "pre": "default", "scores": scores}
    label = _label(spec, only_label(architecture) or label_by_merges(architecture, len(pairs)))
    return {"model": "gpt2", "pre": label, "merges": [*map(" ".join, pairs)]}


def _label(spec: Spec, usual: str | None) -> str:
    """The name of a pre-tokenizer that cuts text as this one does, and the `usual` if that does."""
    if unknown := [x["type"] for x in steps_of(spec.get("normalizer")) if x["type"] != "NFC"]:
        raise ValueError(f"it has the normalizer {unknown[0]}")
    own, whole_words = _cuts(spec), bool(spec["model"].get("ignore_merges"))
    kinds = dict.fromkeys(PRE_TOKENIZERS.values())
    alike = {x for x in kinds if _cuts({"pre_tokenizer": pre_tokenizer_spec(x)}) == own}
    names = [name for name, each in PRE_TOKENIZERS.items() if each in alike]
    if not names:
        raise ValueError("its pre-tokenizer is none of those that tokenizer.ggml.pre can name")
    return min(names, key=lambda x: (x != usual, PRE_TOKENIZERS[x].whole_words != whole_words))


def _cuts(spec: Spec) -> list[int]:
    """The probe's ids in a vocabulary that has each byte twice: within a word, and starting one."""
    vocab = {x: id for id, x in enumerate(a + b for a in ("", "##") for b in spelling.ALPHABET)}
    model = {"type": "BPE", "vocab": vocab, "merges": [], "continuing_subword_prefix": "##"}
    parts = {
        key: spec[key] for key in ("version", "pre_tokenizer", "piece_normalizer") if key in spec
    }
    return Encoder(parts | {"model": model})(_PROBE)


def _word_piece(spec: Spec, tokens: list[str], kinds: list[int]) -> dict[str, Any]:
    normalizer, prefix = spec.get("normalizer") or {}, spec["model"]["continuing_subword_prefix"]
    if normalizer.get("type") != "BertNormalizer":
        raise ValueError("its normalizer is not BERT's")

    def respelled(token: str) -> str:
        return token.removeprefix(prefix) if token.startswith(prefix) else spelling.SPACE + token

    lowercase, strips = normalizer["lowercase"], normalizer.get("strip_accents")
    return {
        "model": "bert",
        "tokens": [respelled(x) if k == NORMAL else x for x, k in zip(tokens, kinds, strict=True)],
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": lowercase if strips is None else strips,
    }


def _unigram(spec: Spec, vocabulary: Vocabulary, size: int) -> dict[str, Any]:
    scores = [float(score) for _, score in spec["model"]["vocab"][:size]]
    keys = {
        "model": "t5",
        "scores": scores + [0.0] * (size - len(scores)),
        "add_space_prefix": vocabulary.space_prefix,
        "remove_extra_whitespaces": vocabulary.encoder("a   a") == vocabulary.encoder("a a"),
    }
    for step in steps_of(spec.get("normalizer")):
        if data := step.get("precompiled_charsmap"):
            keys["precompiled_charsmap"] = np.frombuffer(base64.b64decode(data), np.uint8)
    return keys


def _markers(vocabulary: Vocabulary, size: int) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for name, marker in ("bos", vocabulary.bos), ("eos", vocabulary.eos):
        keys[f"add_{name}_token"] = bool(marker and marker.added)
        if marker and marker.id < size:
            keys[f"{name}_token_id"] = marker.id
    if (eos := vocabulary.eos) and eos.added:
        keys["seperator_token_id"] = eos.id
        keys["add_sep_token"] = [part for part, _ in vocabulary.pair.parts].count(eos.id) > 2
    # llama.cpp knows the usual ends by their text, and has keys for two more.
    ends = sorted(id for id in vocabulary.end_ids if id < size)
    known = reply_ends(vocabulary.controls.texts) | {keys.get("eos_token_id")}
    if others := [id for id in ends if id not in known]:
        keys |= dict(zip(("eot_token_id", "eom_token_id"), others, strict=False))
        keys["eos_token_ids"] = ends
    if suppressed := sorted(id for id in vocabulary.suppressed if 0 <= id < size):
        keys["suppress_tokens"] = suppressed
    return keys


def _name(name: str, spec: Spec, keys: dict[str, Any]) -> str:
    """A name that mentions Phi-3 only if added tokens swallow white space as that model's do."""
    name = PHI3_NAME.sub(lambda found: f"{found[0][:3]}_3", name)
    strips = keys["model"] == "llama" and any(x.get("rstrip") for x in spec["added_tokens"])
    if not (strips and {"<unk>", "<s>", "</s>", "<|endoftext|>"} <= set(keys["tokens"])):
        return name
    return name.replace("hi_3", "hi-3") if "phi_3" in name.lower() else f"{name} (Phi-3)"
