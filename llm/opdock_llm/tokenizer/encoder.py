"""Plain text to ids: the one place that runs the library."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from tokenizers import CompiledTokenizer

from opdock import InputError

# Python keeps undecodable arguments and unpaired JSON escapes as lone surrogates.
_SURROGATE = re.compile("[\ud800-\udfff]")
_NEWLINES = re.compile("\n+")


@dataclass(frozen=True)
class Encoder:
    library: CompiledTokenizer
    newline_runs: Mapping[str, int] = field(default_factory=dict)
    """Runs of newlines that are one token. The library can skip merges for all words or none."""

    def __call__(self, text: str) -> list[int]:
        text = _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text)
        ids: list[int] = []
        done = 0
        for run in _NEWLINES.finditer(text) if self.newline_runs else ():
            if run[0] in self.newline_runs:
                ids += *self._encode(text[done : run.start()]), self.newline_runs[run[0]]
                done = run.end()
        return ids + self._encode(text[done:])

    def _encode(self, text: str) -> list[int]:
        try:
            encoding = self.library.encode(
                text, add_special_tokens=False, encode_special_tokens=True
            )
        except ValueError as error:  # A file's own regex can outgrow the engine's limits.
            raise InputError(f"the model's tokenizer cannot encode this text: {error}") from None
        return encoding.ids
