"""The kinds of tokenizer that GGUF's `tokenizer.ggml.model` names, built on the library's BPE."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers
from tokenizers.models import BPE

from opdock_llm.tokenizer import spelling
from opdock_llm.tokenizer.gguf_keys import Keys
from opdock_llm.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from opdock_llm.tokenizer.scored_merges import scored_merges

Merges = list[tuple[str, str]]


@dataclass(frozen=True)
class Scheme:
    spec: tokenizers.Tokenizer
    piece: Callable[[str], bytes]
    add_bos: bool
    space_prefix: bool = False
    default_bos: int = -1
    default_eos: int = -1
    newline_runs: Mapping[str, int] = field(default_factory=dict)
    """Runs of newlines that are one token, whether or not the merges make them."""


def _byte_level(keys: Keys, tokens: list[str], vocab: dict[str, int]) -> Scheme:
    name = keys.get("pre", "")
    if name in ("", "default"):
        raise ValueError("the file names no pre-tokenizer; it is old, so convert the model again")
    if name not in PRE_TOKENIZERS:
        known = ", ".join(sorted(PRE_TOKENIZERS))
        raise ValueError(f"unknown pre-tokenizer {name!r}; opdock has {known}")
    pre, merges = PRE_TOKENIZERS[name], _listed_merges(keys, vocab)
    spec = tokenizers.Tokenizer(BPE(vocab, merges, byte_level=True, ignore_merges=pre.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern)) for pattern in pre.patterns]
    spec.pre_tokenizer = pre_tokenizers.Sequence(splits)
    return Scheme(spec, spelling.byte_level_piece, keys.get("add_bos_token", pre.add_bos))


def _sentencepiece(keys: Keys, tokens: list[str], vocab: dict[str, int]) -> Scheme:
    scores = keys.array("scores", float, len(tokens)) or [0.0] * len(tokens)
    merges = scored_merges(list(vocab), [scores[id] for id in vocab.values()])
    space_prefix = keys.get("add_space_prefix", True)
    return Scheme(
        _over_characters(keys, tokens, vocab, merges, space_prefix),
        spelling.sentencepiece_piece,
        add_bos=keys.get("add_bos_token", True),
        space_prefix=space_prefix,
        default_bos=1,
        default_eos=2,
    )


def _gemma4(keys: Keys, tokens: list[str], vocab: dict[str, int]) -> Scheme:
    """SentencePiece's spelling with a list of merges, none of which crosses the end of a line."""
    spec = _over_characters(keys, tokens, vocab, _listed_merges(keys, vocab), space_prefix=False)
    spec.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"))
    return Scheme(
        spec,
        spelling.sentencepiece_piece,
        add_bos=True,  # The model needs it, and early conversions say that it does not.
        newline_runs={token: id for token, id in vocab.items() if not token.strip("\n")},
    )


SCHEMES = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _gemma4}
"""Each takes the keys, all tokens, and the ids of those that plain text can give."""


def _over_characters(
    keys: Keys, tokens: list[str], vocab: dict[str, int], merges: Merges, space_prefix: bool
) -> tokenizers.Tokenizer:
    if vocab.keys() >= spelling.BYTE_TOKENS.keys():
        model = BPE(vocab, merges, byte_fallback=True)
    elif 0 <= (unknown := keys.get("unknown_token_id", 0)) < len(tokens):
        model = BPE(vocab | {tokens[unknown]: unknown}, merges, unk_token=tokens[unknown])
    else:
        raise ValueError("the file has neither byte tokens nor an unknown token")
    prefix = [normalizers.Prepend(spelling.SPACE)] if space_prefix else []
    spec = tokenizers.Tokenizer(model)
    spec.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", spelling.SPACE)])
    return spec


def _listed_merges(keys: Keys, vocab: dict[str, int]) -> Merges:
    if "merges" not in keys:
        raise ValueError("the file has no merges")
    # Of a merge that is listed twice, the first counts. The library would take the last.
    pairs = (merge.partition(" ") for merge in dict.fromkeys(keys.array("merges", str)))
    return [(a, b) for a, _, b in pairs if a in vocab and b in vocab and a + b in vocab]
