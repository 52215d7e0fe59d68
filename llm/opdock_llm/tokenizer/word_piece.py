"""BERT's tokenizer, for the files that hold only its list of tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

from opdock_llm.tokenizer.encoder import Spec, added_token

CONTINUATION = "##"
"""What a token starts with if it continues a word."""

_ROLES = ("unk", "cls", "sep", "pad", "mask")
_CLASSES = ("Bert", "DistilBert", "Electra", "MobileBert", "SqueezeBert", "ConvBert", "MPNet")
"""The tokenizers of transformers that cut words as BERT's does."""


def word_piece_spec(
    vocab: Mapping[str, int],
    unknown: str,
    *,
    lowercase: bool,
    strip_accents: bool | None,
    split_chinese: bool = True,
) -> Spec:
    """The parts of a tokenizer.json that encode text. Accents go with the case, unless told."""
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": split_chinese,
            "strip_accents": strip_accents,
            "lowercase": lowercase,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "vocab": vocab,
            "unk_token": unknown,
            "continuing_subword_prefix": CONTINUATION,
            "max_input_chars_per_word": 100,
        },
    }


def spec_of_list(tokens: Sequence[str], settings: Mapping[str, Any]) -> Spec:
    """The tokenizer.json that the lines of a vocab.txt and a tokenizer_config.json stand for."""
    kind = str(settings.get("tokenizer_class") or "BertTokenizer")
    if kind.removesuffix("Fast").removesuffix("Tokenizer") not in _CLASSES:
        raise ValueError(f"it is for {kind}, which opdock lacks; add a tokenizer.json")
    if settings.get("do_basic_tokenize") is False or settings.get("never_split"):
        raise ValueError("its settings change how words are cut; add a tokenizer.json")
    vocab, named = {token: id for id, token in enumerate(tokens)}, {}
    for role in _ROLES:
        token = settings.get(f"{role}_token") or f"[{role.upper()}]"
        token = token.get("content") if isinstance(token, dict) else token
        if isinstance(token, str) and token in vocab:
            named[role] = token
        elif role in ("unk", "cls", "sep"):
            raise ValueError(f"it lacks the {role}_token, {token!r:.40}")
    spec = word_piece_spec(
        vocab,
        named["unk"],
        lowercase=settings.get("do_lower_case", True),
        strip_accents=settings.get("strip_accents"),
        split_chinese=settings.get("tokenize_chinese_chars", True),
    )
    ends = {role: [named[role], vocab[named[role]]] for role in ("cls", "sep")}
    return spec | {
        "version": "1.0",
        "added_tokens": [added_token(vocab[x], x, {"special": True}) for x in named.values()],
        "post_processor": {"type": "BertProcessing", **ends},
        "decoder": {"type": "WordPiece", "prefix": CONTINUATION, "cleanup": True},
    }
