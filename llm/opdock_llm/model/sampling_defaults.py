"""The sampling settings that a model's own files recommend."""

import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from opdock import InputError
from opdock_llm.engine.sampling import SETTINGS, Sampling
from opdock_llm.files import Folder, GgufFile

_GGUF_PREFIX, _CONFIG = "general.sampling.", "generation_config.json"
_FIELDS = {k or name: name for name, x in SETTINGS.items() for k in (x.gguf_key, x.config_key)}
"""The field of `Sampling` for each key of llama.cpp's or of transformers'."""

_UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(["mirostat", "epsilon_cutoff", "eta_cutoff"], 0),
    **dict.fromkeys(["penalty_alpha", "no_repeat_ngram_size", "min_length", "min_new_tokens"], 0),
    **dict.fromkeys(["num_beams", "guidance_scale"], 1),
    **dict.fromkeys(["top_h", "max_new_tokens", "exponential_decay_length_penalty"]),
    **{k: [] for k in ["bad_words_ids", "sequence_bias", "begin_suppress_tokens", "stop_strings"]},
}
"""The keys that get a warning unless a setting reads them, and the neutral value of each."""


class SamplingDefaults:
    """A GGUF's `general.sampling.*` keys, or a folder's generation_config.json.

    Making one warns of any recommendation that cannot be followed.
    """

    def __init__(self, file: GgufFile | Folder) -> None:
        if isinstance(file, GgufFile):
            self._path, self._prefix = file.path, _GGUF_PREFIX
            keys = (key for key in file.metadata if key.startswith(_GGUF_PREFIX))
            self._values = {key.removeprefix(_GGUF_PREFIX): file.metadata[key] for key in keys}
        else:
            self._path, self._prefix = file.path / _CONFIG, ""
            self._values = file.read_json(_CONFIG)
        if ignored := [
            f"{self._prefix}{key} = {value!r:.60}"
            for key, value in self._values.items()
            if not self._can_follow(key, value)
        ]:
            message = f"{self._path} recommends {', '.join(ignored)}, which opdock does not apply"
            warnings.warn(message, stacklevel=2)

    def under(self, *overrides: Mapping[str, Any]) -> Sampling:
        """Each setting from the first of `overrides` that has it, else the file's, else ours."""
        fields: dict[str, Any] = {}
        for values in overrides:
            _fill_in(fields, values)
        if "temperature" not in fields and self._is_greedy():
            fields["temperature"] = 0.0
        # A damaged value is an error only where it is used, so that a flag can replace it.
        _fill_in(fields, {k: self._checked(k) for k, name in _FIELDS.items() if name not in fields})
        return Sampling(**fields)

    def _can_follow(self, key: str, value: Any) -> bool:
        if key == "sequence" and value:
            with suppress(InputError):  # A damaged value is reported when it is used.
                return self.under().agrees_with(re.findall(r"[\w-]+", str(value)))
        return key in _FIELDS or value in (None, _UNSUPPORTED.get(key, value))

    def _is_greedy(self) -> bool:
        if not isinstance(samples := self._values.get("do_sample"), bool | None):
            raise self._error("do_sample", f"it must be true or false, not {samples!r:.40}")
        return samples is False

    def _checked(self, key: str) -> Any:
        value = self._values.get(key)
        if key == "top_k" and key in self._values and value in (None, -1):
            return 0  # These keep all tokens, in transformers and in llama.cpp and vLLM.
        if value is None:
            return None
        if type(value) not in (int, float):
            raise self._error(key, f"it must be a number, not {value!r:.40}")
        value = int(value) if value % 1 == 0 else value
        try:
            SETTINGS[_FIELDS[key]].check("it", value)
        except InputError as error:
            raise self._error(key, str(error)) from None
        return value

    def _error(self, key: str, cause: str) -> InputError:
        return InputError(f"{self._path}: {self._prefix}{key} is damaged: {cause}")


def _fill_in(fields: dict[str, Any], values: Mapping[str, Any]) -> None:
    """Add those of the `values` whose settings `fields` lacks."""
    new = {k: x for k, x in values.items() if x is not None and _FIELDS.get(k, k) not in fields}
    fields |= {_FIELDS.get(key, key): value for key, value in new.items()}
    if new.get("repetition_penalty", 1) != 1:
        # Under this name, which is that of transformers and vLLM, it covers the whole context.
        fields.setdefault("repeat_last_n", -1)
