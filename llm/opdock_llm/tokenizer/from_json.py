"""A vocabulary from the text of a tokenizer.json. Whatever is wrong with it is a `ValueError`."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

from opdock_llm.tokenizer import spelling
from opdock_llm.tokenizer.controls import Control, Controls
from opdock_llm.tokenizer.encoder import Encoder, Spec, added_token, split_step
from opdock_llm.tokenizer.roles import END_OF_TURN, MARKUP, reply_ends
from opdock_llm.tokenizer.vocabulary import Marker, Vocabulary

_MAX_UNUSED_IDS = 1 << 20
_MAX_ADDED_IDS = 1 << 16


def from_json(text: str, listed: Mapping[int, Spec] | None = None) -> Vocabulary:
    """The vocabulary without its BOS and EOS, which the settings beside the file name.

    `listed` has the added tokens of those settings, by id. The file gains any that it lacks.
    """
    try:
        return _vocabulary(_sealed(spec_of(text, listed or {})))
    except (AttributeError, LookupError, TypeError, RecursionError) as error:
        raise ValueError(f"it is not in the format of tokenizer.json ({error!r})") from None


def spec_of(text: str, listed: Mapping[int, Spec]) -> Spec:
    """The file's contents, with the added tokens that it lacks and the roles that it mistakes."""
    # Many files have padding and truncation left over from training.
    spec: Spec = json.loads(text) | {"padding": None, "truncation": None}
    added = spec["added_tokens"] = [x for x in spec.get("added_tokens") or () if x["content"]]
    added += _missing_tokens(spec, listed)
    for token in added:
        if token["content"] in (MARKUP if token.get("special") else END_OF_TURN):
            token.update(special=not token.get("special"), normalized=False, single_word=False)
    return spec


def _sealed(spec: Spec) -> Spec:
    """Cuts each control token's text in two for Unigram, which would find it among its pieces."""
    if not isinstance(spec["model"]["vocab"], list):
        return spec
    controls = [x["content"] for x in spec["added_tokens"] if x.get("special")]
    starts = [f"{re.escape(x[0])}(?={re.escape(x[1:])})" for x in controls if x[1:]]
    if not starts:
        return spec
    steps = [
        *steps_of(spec.get("pre_tokenizer")),
        split_step("|".join(starts), "MergedWithPrevious"),
    ]
    return spec | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}


def _vocabulary(spec: Spec) -> Vocabulary:
    model = spec["model"]
    if is_word_piece(model) and model["unk_token"] not in model["vocab"]:
        raise ValueError(f"it lacks its unknown token, {model['unk_token']!r:.40}")
    encoder, decoders = Encoder(spec), list(steps_of(spec.get("decoder")))
    piece, ids = _spelling(decoders, model), token_ids(spec, encoder)
    pieces = {id: piece(token) for token, id in ids.items()}
    if (highest := max(pieces, default=-1)) > 2 * len(pieces) + _MAX_UNUSED_IDS:
        raise ValueError(f"it has only {len(pieces):,} tokens, but an id of {highest:,}")
    controls = []
    for token in spec["added_tokens"]:
        text = token["content"]
        if token.get("special"):
            strips = (bool(token.get(side)) for side in ("lstrip", "rstrip"))
            controls.append(Control(text, ids[text], *strips))
            pieces[ids[text]] = b""
        elif piece is spelling.byte_level_piece:  # Added tokens are not in GPT-2's alphabet.
            pieces[ids[text]] = text.encode()
    trie = Controls(controls)
    return Vocabulary(
        encoder=encoder,
        later_encoder=_later_encoder(spec) or encoder,
        pieces=[pieces.get(id, b"") for id in range(highest + 1)],
        space_prefix=is_word_piece(model) or any(map(_strips_space, decoders)),
        controls=trie,
        end_ids=reply_ends(trie.texts),
        pair=encoder.pair_template(),
    )


def token_ids(spec: Spec, encoder: Encoder) -> dict[str, int]:
    """Each token as the file spells it. The library's list respells some, from version 1.0 on."""
    listed = spec["model"]["vocab"]
    ids = {x: id for id, (x, _) in enumerate(listed)} if isinstance(listed, list) else listed
    added = (token["content"] for token in spec["added_tokens"])
    return {**ids, **{x: encoder.library.token_to_id(x) for x in added if x not in ids}}


def marker_of(
    vocabulary: Vocabulary, name: str, named: int, added: object, others: Iterable[int]
) -> Marker | None:
    """The "bos" or "eos" token: the id `named`, the file's own, or else one of `others`."""
    # The file's own is whatever its post-processor puts at that end of a text.
    library, end = vocabulary.encoder.library, slice(1) if name == "bos" else slice(-1, None)
    plain, framed = (library.encode("a", add_special_tokens=on).ids[end] for on in (False, True))
    framing = framed if framed != plain else []
    # Qwen3-Embedding names the end of a chat's turn as its EOS, but closes a text with another.
    closing = framing if name == "eos" and added is not False else []
    for id in *closing, named, *framing, *others:
        if id in range(len(vocabulary.pieces)) and (token := library.id_to_token(id)):
            return Marker(id, token, added if isinstance(added, bool) else id in framing)
    return None


def _missing_tokens(spec: Spec, listed: Mapping[int, Spec]) -> list[Spec]:
    """The library numbers added tokens in order, so unused tokens fill any gaps in their ids."""
    vocab = spec["model"]["vocab"]
    known = {token for token, _ in vocab} if isinstance(vocab, list) else set(vocab)
    known.update(token["content"] for token in spec["added_tokens"])
    missing = {id: x for id, x in listed.items() if x["content"] and x["content"] not in known}
    ids = range(len(known), max(missing, default=-1) + 1)
    if len(ids) > _MAX_ADDED_IDS:
        raise ValueError(f"it has only {len(known):,} tokens, and its settings add id {ids[-1]:,}")
    return [missing.get(id) or added_token(id, f"<|unused {id}|>", {"special": True}) for id in ids]


def steps_of(part: Spec | None) -> Iterator[Spec]:
    """The steps of a decoder, pre-tokenizer or normalizer, which may be a nest of sequences."""
    if part and part.get("type") == "Sequence":
        for step in (
            part.get("decoders") or part.get("pretokenizers") or part.get("normalizers") or ()
        ):
            yield from steps_of(step)
    elif part:
        yield part


def is_word_piece(model: Spec) -> bool:
    return "max_input_chars_per_word" in model  # Old files do not give a model's type.


def _spelling(decoders: list[Spec], model: Spec) -> Callable[[str], bytes]:
    if is_word_piece(model):
        return partial(spelling.word_piece, continuation=model["continuing_subword_prefix"])
    types = {step.get("type") for step in decoders}
    if "ByteLevel" in types:
        return spelling.byte_level_piece
    if types & {"Metaspace", "Replace"}:
        return spelling.sentencepiece_piece
    raise ValueError("its decoder is not byte-level, SentencePiece's or WordPiece's")


def _strips_space(step: Spec) -> bool:
    if step.get("type") == "Metaspace":
        return step.get("prepend_scheme") != "never" and step.get("add_prefix_space") is not False
    return step.get("type") == "Strip" and step.get("start", 0) > 0


def _later_encoder(spec: Spec) -> Encoder | None:
    """A second encoder, for tokenizers that put a space in front of an input's first text only."""
    # The format's version 2.0 has moved this setting.
    for part, key in ("pre_tokenizer", "prepend_scheme"), ("piece_normalizer", "prepend"):
        for step in steps_of(spec.get(part)):
            if step.get(key) == "first":
                step[key] = "never"
                return Encoder(spec)
    return None
