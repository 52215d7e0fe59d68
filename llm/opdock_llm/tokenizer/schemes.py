"""The kinds of tokenizer that GGUF's `tokenizer.ggml.model` names, in the library's terms.

Converters mislabel vocabularies, and a wrong scheme still gives ids that decode to the text. So a
label is believed only as far as the tokens, scores and merges bear it out.
"""

import base64
import itertools
import logging
import math
import operator
import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass

from opdock_llm.tokenizer import spelling
from opdock_llm.tokenizer.encoder import Spec, split_step
from opdock_llm.tokenizer.gguf_keys import Keys
from opdock_llm.tokenizer.pre_tokenizers import (
    PRE_TOKENIZERS,
    PreTokenizer,
    label_by_merges,
    only_label,
)
from opdock_llm.tokenizer.scored_merges import scored_merges
from opdock_llm.tokenizer.word_piece import CONTINUATION, word_piece_spec

log = logging.getLogger(__name__)

Merges = list[tuple[str, str]] | list[str]
"""Pairs of tokens, or each pair with a space between the two."""

_NO_SCORE = -1000.0
"""What llama.cpp's converter gives every token, when all that it has is a tokenizer.json."""
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}


@dataclass(frozen=True)
class Scheme:
    spec: Spec
    piece: Callable[[str], bytes]
    add_bos: bool
    space_prefix: bool = False
    default_bos: int = -1
    default_eos: int = -1
    add_eos: bool | None = None
    """Whether a text gets an EOS, where that is not simply what the file says."""
    eos_key: str = "eos_token_id"
    newline_runs: Collection[str] = ()
    """Runs of newlines that are one token, whether or not the merges make them."""


def pre_tokenizer_spec(pre: PreTokenizer) -> Spec:
    steps = [*map(split_step, pre.patterns), _BYTE_LEVEL | {"use_regex": False}]
    return {"type": "Sequence", "pretokenizers": steps}


def _implied_label(keys: Keys) -> str:
    """The pre-tokenizer of a file that names none, as old ones and many of ollama's do."""
    if name := only_label(keys.architecture):
        log.info("the file names no pre-tokenizer, and its architecture's is %s", name)
        return name
    merges, option = len(keys.get("merges", [])), "--override-kv tokenizer.ggml.pre=str:"
    if not (name := label_by_merges(keys.architecture, merges)):
        raise ValueError(
            "the file names no pre-tokenizer in tokenizer.ggml.pre, and its architecture "
            f"has several; convert the model again, or give {option}NAME"
        )
    warnings.warn(
        f"the file names no pre-tokenizer, and its {merges:,} merges suggest {name}; "
        f"{option}NAME sets it",
        stacklevel=2,
    )
    return name


def _byte_level(keys: Keys, tokens: list[str], vocab: dict[str, int]) -> Scheme:
    name = keys.get("pre", "")
    if name in ("", "default"):
        name = _implied_label(keys)
    if name not in PRE_TOKENIZERS:
        known = ", ".join(sorted(PRE_TOKENIZERS))
        raise ValueError(f"unknown pre-tokenizer {name!r}; opdock has {known}")
    pre, merges = PRE_TOKENIZERS[name], _listed_merges(keys, vocab)
    spec = {
        "model": {
            "type": "BPE",
            "vocab": vocab,
            "merges": merges,
            "ignore_merges": pre.whole_words,
        },
        "pre_tokenizer": pre_tokenizer_spec(pre),
    }
    return Scheme(spec, spelling.byte_level_piece, keys.get("add_bos_token", pre.add_bos))


def _sentencepiece(keys: Keys, tokens: list[str], vocab: dict[str, int]) -> Scheme:
    merges = _ranked_merges(keys, tokens, vocab)
    # No Gemma has the prefix, but ollama's converter leaves the key out.
    space_prefix = keys.get("add_space_prefix", not keys.architecture.startswith("gemma"))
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
    return Scheme(
        spec | {"pre_tokenizer": split_step(r"\n+")},
        spelling.sentencepiece_piece,
        add_bos=True,  # The model needs it, and early conversions say that it does not.
        newline_runs={token for token in vocab if not token.strip("\n")},
    )


def _word_piece(keys: Keys, tokens: list[str], vocab: dict[str, int]) -> Scheme:
    """BERT's. GGUF marks the tokens that start a word, where the original marks the others."""
    space = spelling.SPACE
    original = {x[1:] if x[0] == space else CONTINUATION + x: id for x, id in vocab.items()}
    unknown = _unknown_id(keys, tokens, 100)
    # Only newer files say whether case counts. If it does not, no word has a capital.
    cased = any(map(re.compile(f"{space}[A-Z][a-z]").match, vocab))
    lowercase = keys.get("normalizer.lowercase", not cased)
    spec = word_piece_spec(
        original | {tokens[unknown]: unknown},
        tokens[unknown],
        lowercase=lowercase,
        strip_accents=keys.get("normalizer.strip_accents", lowercase),
    )
    return Scheme(
        spec,
        spelling.sentencepiece_piece,
        add_bos=True,
        add_eos=True,
        space_prefix=True,
        default_bos=keys.get("cls_token_id", 101),
        default_eos=keys.get("eos_token_id", 102),
        eos_key="seperator_token_id",  # GGUF spells it so.
    )


def _unigram(keys: Keys, tokens: list[str], vocab: dict[str, int]) -> Scheme:
    """SentencePiece's other model, which takes the tokens whose scores have the highest sum."""
    if "scores" not in keys:
        raise ValueError("the file has no scores")
    scores = _scores(keys, tokens)
    # A token's place is its id. Text has no spaces by now, so it never gives the stand-ins.
    entries = [
        (token, scores[id]) if vocab.get(token) == id else (f" {id}", 0.0)
        for id, token in enumerate(tokens)
    ]
    trim = keys.get("remove_extra_whitespaces", False)
    space_prefix = trim or keys.get("add_space_prefix", False)
    steps = _character_map(keys)
    steps += [_replace(" {2,}", " "), _replace(r"\A | \z", "")] if trim else []
    spec = {
        "normalizer": {"type": "Sequence", "normalizers": steps + _spell_spaces(space_prefix)},
        "model": {"type": "Unigram", "vocab": entries, "unk_id": _unknown_id(keys, tokens, 2)},
    }
    return Scheme(
        spec,
        spelling.sentencepiece_piece,
        add_bos=keys.get("add_bos_token", False),
        add_eos=keys.get("add_eos_token", True),
        space_prefix=space_prefix,
        default_eos=1,
    )


_SCHEMES = {
    "gpt2": _byte_level,
    "llama": _sentencepiece,
    "gemma4": _gemma4,
    "bert": _word_piece,
    "t5": _unigram,
}


def scheme_of(keys: Keys, tokens: list[str], vocab: dict[str, int]) -> Scheme:
    """The file's scheme. `vocab` has the ids of those of its `tokens` that plain text can give."""
    label = model = keys.get("model", "")
    if label not in _SCHEMES:
        raise ValueError(f"unknown tokenizer model {label!r}; opdock has {', '.join(_SCHEMES)}")
    # ollama's converter labels Gemma 4's vocabulary `llama`.
    if keys.get("pre", "") == "gemma4" or (
        label == "llama" and keys.architecture.startswith("gemma4") and "merges" in keys
    ):
        model = "gemma4"

    # Most tokens start with a space, and each of the two spellings has its own sign for that.
    initials = Counter(map(operator.itemgetter(0), vocab))
    excess = initials[spelling.SPACE] - initials[spelling.BYTE_LEVEL_SPACE]
    if model == "gpt2" and excess > 0:
        raise ValueError(
            "its model is 'gpt2', but its tokens are SentencePiece's; convert it again"
        )
    if model != "gpt2" and excess < 0 and vocab.keys().isdisjoint(spelling.BYTE_TOKENS):
        raise ValueError(f"its model is {model!r}, but its tokens are byte-level; convert it again")
    return _SCHEMES[model](keys, tokens, vocab)


def _scores(keys: Keys, tokens: list[str]) -> list[float]:
    scores = keys.array("scores", float, len(tokens)) or [0.0] * len(tokens)
    if not all(map(math.isfinite, scores)):
        raise ValueError("scores has a NaN or an infinity")
    return scores


def _unknown_id(keys: Keys, tokens: list[str], default: int) -> int:
    if not 0 <= (id := keys.get("unknown_token_id", default)) < len(tokens):
        raise ValueError(f"its unknown token, {id}, is not among its {len(tokens)} tokens")
    return id


def _replace(pattern: str, content: str) -> Spec:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def _spell_spaces(space_prefix: bool) -> list[Spec]:
    prefix = [{"type": "Prepend", "prepend": spelling.SPACE}] if space_prefix else []
    return [*prefix, {"type": "Replace", "pattern": {"String": " "}, "content": spelling.SPACE}]


def _character_map(keys: Keys) -> list[Spec]:
    """SentencePiece's normalizer: the size of a trie, the trie, and the texts that it leads to."""
    data = bytes(byte & 0xFF for byte in keys.array("precompiled_charsmap", int))
    if not data:
        return []
    if not 0 < int.from_bytes(data[:4], "little") < len(data) - 4:
        raise ValueError("its precompiled_charsmap is cut short or damaged")
    return [{"type": "Precompiled", "precompiled_charsmap": base64.b64encode(data).decode()}]


def _over_characters(
    keys: Keys, tokens: list[str], vocab: dict[str, int], merges: Merges, space_prefix: bool
) -> Spec:
    """BPE that starts from characters, not bytes, as SentencePiece's does."""
    model: Spec = {"type": "BPE", "vocab": vocab, "merges": merges}
    # An ASCII character that is a token needs no byte token, and some vocabularies leave it out.
    missing = [byte for name, byte in spelling.BYTE_TOKENS.items() if name not in vocab]
    if all(byte.isascii() and byte.decode() in vocab for byte in missing):
        model["byte_fallback"] = True
    elif 0 <= (unknown := keys.get("unknown_token_id", 0)) < len(tokens):
        model |= {"vocab": vocab | {tokens[unknown]: unknown}, "unk_token": tokens[unknown]}
    else:
        raise ValueError("the file has neither byte tokens nor an unknown token")
    steps = _spell_spaces(space_prefix)
    return {"model": model, "normalizer": {"type": "Sequence", "normalizers": steps}}


def _ranked_merges(keys: Keys, tokens: list[str], vocab: dict[str, int]) -> Merges:
    """SentencePiece's merges, by its scores unless those are a converter's placeholders.

    Real scores fall as the ids rise. From a tokenizer.json, which has none, ollama writes each
    token's id and llama.cpp a constant.
    """
    scores = _scores(keys, tokens)
    joined = vocab.keys() & {merge.replace(" ", "", 1) for merge in keys.strings("merges")}
    ids = sorted(vocab[token] for token in joined)
    if ids and all(scores[a] <= scores[b] for a, b in itertools.pairwise(ids)):
        return _listed_merges(keys, vocab)
    ranks = [scores[id] for id in vocab.values()]
    if len(vocab) > 1 and ranks == list(vocab.values()):
        raise ValueError("its scores are only its ids, and it has no merges to go by")
    if set(ranks) == {_NO_SCORE}:
        # SentencePiece numbers its tokens best first, though it joins runs of spaces last.
        ranks = [-id if token.strip(spelling.SPACE) else -math.inf for token, id in vocab.items()]
    return scored_merges(list(vocab), ranks)


def _listed_merges(keys: Keys, vocab: dict[str, int]) -> Merges:
    if "merges" not in keys:
        raise ValueError("the file has no merges")
    merges = keys.strings("merges")
    if len(set(merges)) < len(merges):
        # A merge that is listed twice keeps its first rank. The library would take the last.
        merges = list(dict.fromkeys(merges))
    # Nearly always they all fit, and the library reads them faster as the texts that they are.
    halves = " ".join(merges).split(" ")
    wholes = map(operator.add, halves[::2], halves[1::2])
    if (
        len(halves) == 2 * len(merges)
        and all(map(vocab.__contains__, itertools.chain(set(halves), wholes)))
        and "#version" not in vocab  # The library skips such a line of text.
    ):
        return merges
    pairs = [merge.partition(" ") for merge in merges]
    usable = [(a, b) for a, _, b in pairs if a in vocab and b in vocab and a + b in vocab]
    if 2 * len(usable) < len(pairs):  # A few may spell control tokens, which text never gives.
        raise ValueError(f"only {len(usable)} of its {len(pairs)} merges fit its tokens")
    return usable
