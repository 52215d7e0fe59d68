"""Plain text to ids: the one place that runs the `tokenizers` library.

The Python classes of its versions 0.23 and 1.0 have little in common, but both read tokenizer.json.
So every tokenizer is described to the library in that format.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, TypeAlias

import tokenizers

from opdock import InputError
from opdock_llm.tokenizer.pairs import PairTemplate

Spec: TypeAlias = dict[str, Any]
"""The contents of a tokenizer.json, or of one of its parts."""

# Python keeps undecodable arguments and unpaired JSON escapes as lone surrogates.
_SURROGATE = re.compile("[\ud800-\udfff]")
_NEWLINES = re.compile("\n+")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def split_step(pattern: str, behavior: str = "Isolated") -> Spec:
    """A step of a tokenizer.json's `pre_tokenizer`, which cuts text at a regex."""
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


def added_token(id: int, content: str, flags: Mapping[str, Any]) -> Spec:
    """An entry of a tokenizer.json's `added_tokens`."""
    return {"id": id, "content": content, **{flag: bool(flags.get(flag)) for flag in _FLAGS}}


class Encoder:
    """Encodes text without matching control tokens in it, and without adding BOS or EOS."""

    def __init__(self, spec: Spec, newline_runs: Collection[str] = ()) -> None:
        """`newline_runs` skip the merges, which the library can do only for all words or none."""
        self._newline_runs = newline_runs
        self._run: Callable[..., Any]
        self._run_pair: Callable[[str, str], Any]
        try:
            text = json.dumps(spec, check_circular=False, ensure_ascii=False)
            library: Any = tokenizers.Tokenizer.from_str(text)
            if hasattr(library, "compile"):  # From version 1.0 on.
                library = library.compile()
                self._run = partial(library.encode, encode_special_tokens=True)
                self._run_pair = lambda *pair: library.encode(pair)
            else:  # Before that, only a batch releases the GIL.
                library.encode_special_tokens = True
                self._run = lambda text, **options: library.encode_batch_fast([text], **options)[0]
                self._run_pair = library.encode
        except BaseException as error:
            if not _is_failure(error):
                raise
            raise ValueError(error) from None
        self.library = library
        added = spec.get("added_tokens") or ()
        self.added = tuple(token["content"] for token in added if not token.get("special"))
        """The added tokens that are no control tokens, which it matches wherever they stand."""

    def __call__(self, text: str) -> list[int]:
        text = _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text)
        ids: list[int] = []
        done = 0
        for run in _NEWLINES.finditer(text) if self._newline_runs else ():
            if run[0] in self._newline_runs:
                ids += *self._encode(text[done : run.start()]), self.library.token_to_id(run[0])
                done = run.end()
        return ids + self._encode(text[done:])

    def pair_template(self) -> PairTemplate:
        """What the file's post-processor makes of a pair, found by leaving each text empty."""
        frame = self._run_pair("", "")
        parts: list[Any] = list(zip(frame.ids, frame.type_ids, strict=True))
        for name, texts in ("second", ("", "a")), ("first", ("a", "")):
            filled = self._run_pair(*texts)
            changed = (at for at, id in enumerate(frame.ids) if filled.ids[at] != id)
            at = next(changed, len(frame.ids))
            parts.insert(at, (name, filled.type_ids[at] if at < len(filled.ids) else 0))
        return PairTemplate(tuple(parts))

    def _encode(self, text: str) -> list[int]:
        """A file's own regex can outgrow the regex engine's limits, at which 0.23 panics."""
        try:
            ids: list[int] = self._run(text, add_special_tokens=False).ids
        except BaseException as error:
            if not _is_failure(error):
                raise
            raise InputError(f"the model's tokenizer cannot encode this text: {error}") from None
        return ids


def _is_failure(error: BaseException) -> bool:
    """Version 0.23 raises a bare `Exception`, or panics, which is no `Exception` at all."""
    return isinstance(error, Exception) or type(error).__name__ == "PanicException"
