"""A vocabulary from GGUF metadata: byte-level BPE ("gpt2") or SentencePiece BPE ("llama")."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import tokenizers
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers
from tokenizers.models import BPE

from opdock import InputError
from opdock_llm.files import GgufFile
from opdock_llm.tokenizer import spelling
from opdock_llm.tokenizer.controls import END_OF_TURN, Control, Controls
from opdock_llm.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from opdock_llm.tokenizer.vocabulary import Marker, Vocabulary

T = TypeVar("T")

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


@dataclass(frozen=True)
class _Keys:
    """The `tokenizer.ggml.*` keys, checked for type as they are read."""

    metadata: Mapping[str, Any]

    def get(self, key: str, default: T) -> T:
        value = self.metadata.get(f"tokenizer.ggml.{key}", default)
        if not isinstance(value, type(default)):
            raise ValueError(f"{key} is {value!r:.40}, which is no {type(default).__name__}")
        return value

    def array(self, key: str, item: type[T], length: int | None = None) -> list[T]:
        """A GGUF array, whose items all have one type. An absent one is empty."""
        values: list[T] = self.get(key, [])
        if values and not isinstance(values[0], item):
            raise ValueError(f"{key} is not an array of {item.__name__}")
        if values and length not in (None, len(values)):
            raise ValueError(f"{key} has {len(values)} entries for {length} tokens")
        return values


@dataclass(frozen=True)
class _Scheme:
    """What depends on `tokenizer.ggml.model`."""

    spec: tokenizers.Tokenizer
    piece: Callable[[str], bytes]
    add_bos: bool
    space_prefix: bool = False
    default_bos: int = -1
    default_eos: int = -1


def from_gguf(file: GgufFile) -> Vocabulary:
    try:
        return _vocabulary(_Keys(file.metadata))
    except ValueError as error:  # Ours and the library's alike.
        raise InputError(f"{file.path}: cannot use its tokenizer: {error}") from None


def _vocabulary(keys: _Keys) -> Vocabulary:
    model, tokens = keys.get("model", ""), keys.array("tokens", str)
    if not tokens:
        raise ValueError("the file has no vocabulary")
    if model not in _SCHEMES:
        raise ValueError(f"unknown tokenizer model {model!r}; opdock has {', '.join(_SCHEMES)}")
    kinds = _kinds(keys, tokens)
    ordinary = {
        token: id
        for id, token in enumerate(tokens)
        if token and kinds[id] in (NORMAL, USER_DEFINED, BYTE)
    }
    scheme = _SCHEMES[model](keys, tokens, ordinary)
    added = [token for token, id in ordinary.items() if kinds[id] == USER_DEFINED]
    scheme.spec.add_tokens([AddedToken(token, normalized=False) for token in added])
    encoder = scheme.spec.compile()

    def piece(token: str, kind: int) -> bytes:
        if kind == USER_DEFINED:
            return token.encode()
        return scheme.piece(token) if kind in (NORMAL, BYTE) else b""

    def marker(name: str, default: int = -1, added: bool = False) -> Marker | None:
        id = keys.get(f"{name}_token_id", default)
        if not 0 <= id < len(tokens):
            return None  # Converters write -1, signed or not, for "none".
        return Marker(id, tokens[id], keys.get(f"add_{name}_token", added))

    controls = [Control(tokens[id], id) for id, k in enumerate(kinds) if k in (CONTROL, UNKNOWN)]
    eos = marker("eos", scheme.default_eos)
    ends = {end.id for end in (eos, marker("eot"), marker("eom")) if end}
    return Vocabulary(
        encoder=encoder,
        later_encoder=encoder,
        pieces=list(map(piece, tokens, kinds)),
        space_prefix=scheme.space_prefix,
        controls=Controls(controls),
        bos=marker("bos", scheme.default_bos, scheme.add_bos),
        eos=eos,
        end_ids=frozenset(ends | {c.id for c in controls if c.text in END_OF_TURN}),
    )


def _kinds(keys: _Keys, tokens: list[str]) -> list[int]:
    markers = {keys.get(f"{name}_token_id", -1) for name in ("bos", "eos")}
    kinds = keys.array("token_type", int, len(tokens)) or [
        CONTROL if id in markers else NORMAL for id in range(len(tokens))
    ]
    # Fine-tunes often leave their end-of-turn token marked as ordinary text.
    return [CONTROL if t in END_OF_TURN else kind for t, kind in zip(tokens, kinds, strict=True)]


def _byte_level(keys: _Keys, tokens: list[str], vocab: dict[str, int]) -> _Scheme:
    name = keys.get("pre", "")
    if not name:
        raise ValueError("the file names no pre-tokenizer; it is old, so convert the model again")
    if name not in PRE_TOKENIZERS:
        known = ", ".join(sorted(PRE_TOKENIZERS))
        raise ValueError(f"unknown pre-tokenizer {name!r}; opdock has {known}")
    pre = PRE_TOKENIZERS[name]
    pairs = (merge.partition(" ") for merge in keys.array("merges", str))
    merges = [(a, b) for a, _, b in pairs if a in vocab and b in vocab and a + b in vocab]
    if not merges and "tokenizer.ggml.merges" not in keys.metadata:
        raise ValueError("the file has no merges")
    spec = tokenizers.Tokenizer(BPE(vocab, merges, byte_level=True, ignore_merges=pre.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern)) for pattern in pre.patterns]
    spec.pre_tokenizer = pre_tokenizers.Sequence(splits)
    return _Scheme(spec, spelling.byte_level_piece, pre.add_bos)


def _sentencepiece(keys: _Keys, tokens: list[str], vocab: dict[str, int]) -> _Scheme:
    # SentencePiece lists no merges: it joins whichever neighbours make the best-scoring token.
    # Among equals it takes the leftmost, so a run grows from its left end: longer left parts first.
    scores = keys.array("scores", float, len(tokens)) or [0.0] * len(tokens)
    ranked = sorted(
        (-scores[id], -cut, token[:cut], token[cut:])
        for token, id in vocab.items()
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    )
    merges = [(left, right) for _, _, left, right in ranked]
    if vocab.keys() >= spelling.BYTE_TOKENS.keys():
        model = BPE(vocab, merges, byte_fallback=True)
    elif 0 <= (unknown := keys.get("unknown_token_id", 0)) < len(tokens):
        model = BPE(vocab | {tokens[unknown]: unknown}, merges, unk_token=tokens[unknown])
    else:
        raise ValueError("the file has neither byte tokens nor an unknown token")

    space_prefix = keys.get("add_space_prefix", True)
    prefix = [normalizers.Prepend(spelling.SPACE)] if space_prefix else []
    spec = tokenizers.Tokenizer(model)
    spec.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", spelling.SPACE)])
    return _Scheme(
        spec,
        spelling.sentencepiece_piece,
        add_bos=True,
        space_prefix=space_prefix,
        default_bos=1,
        default_eos=2,
    )


_SCHEMES = {"gpt2": _byte_level, "llama": _sentencepiece}
