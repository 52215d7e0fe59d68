"""The sampling settings that a model's own files recommend."""

import re
import warnings
from typing import Any

from opdock import InputError
from opdock_llm.engine.sampling import Sampling
from opdock_llm.files import Folder, GgufFile

_GGUF_PREFIX, _CONFIG = "general.sampling.", "generation_config.json"

_FIELDS = {
    "temp": "temperature",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "penalty_repeat": "repeat_penalty",
    "repetition_penalty": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}
"""The field of `Sampling` for each key of llama.cpp's or of transformers'."""

_UNSUPPORTED: dict[str, Any] = {
    "mirostat": 0,
    "xtc_probability": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
    "penalty_alpha": 0,
    "num_beams": 1,
    "guidance_scale": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "max_new_tokens": None,
    "exponential_decay_length_penalty": None,
    "bad_words_ids": [],
    "sequence_bias": [],
    "begin_suppress_tokens": [],
    "stop_strings": [],
}
"""The keys that opdock cannot apply, each with the value at which it asks for nothing."""

_SAMPLER_ORDER = ["penalties", "top_k", "top_p", "min_p", "temperature"]


class SamplingDefaults:
    """A GGUF's `general.sampling.*` keys, or a folder's generation_config.json.

    Making one warns of any recommendation that cannot be followed.
    """

    def __init__(self, file: GgufFile | Folder) -> None:
        if isinstance(file, GgufFile):
            self._path, self._prefix = file.path, _GGUF_PREFIX
            self._settings = {
                key.removeprefix(_GGUF_PREFIX): value
                for key, value in file.metadata.items()
                if key.startswith(_GGUF_PREFIX)
            }
        else:
            self._path, self._prefix = file.path / _CONFIG, ""
            self._settings = file.read_json(_CONFIG)
        if ignored := [
            f"{self._prefix}{key} = {value!r:.60}"
            for key, value in self._settings.items()
            if not _can_follow(key, value)
        ]:
            message = f"{self._path} recommends {', '.join(ignored)}, which opdock does not apply"
            warnings.warn(message, stacklevel=2)

    def under(self, **given: Any) -> Sampling:
        """The fields that are given and not None, then the file's, then opdock's own defaults."""
        fields = {name: value for name, value in given.items() if value is not None}
        if "temperature" not in fields and self._is_greedy():
            fields["temperature"] = 0.0
        # A damaged value is an error only where it is used, so that a flag can replace it.
        for key, name in _FIELDS.items():
            if name not in fields and (value := self._checked(key)) is not None:
                fields[name] = value
        if self._settings.get("repetition_penalty") not in (None, 1):
            fields.setdefault("repeat_last_n", -1)  # In transformers it covers the whole context.
        return Sampling(**fields)

    def _is_greedy(self) -> bool:
        if not isinstance(samples := self._settings.get("do_sample"), bool | None):
            raise self._error("do_sample", f"it must be true or false, not {samples!r:.40}")
        return samples is False

    def _checked(self, key: str) -> Any:
        value = self._settings.get(key)
        if key == "top_k" and key in self._settings and value in (None, -1):
            return 0  # These keep all tokens, in transformers and in llama.cpp and vLLM.
        if value is None:
            return None
        if type(value) not in (int, float):
            raise self._error(key, f"it must be a number, not {value!r:.40}")
        try:
            Sampling(**{_FIELDS[key]: value})
        except InputError as error:
            raise self._error(key, str(error)) from None
        return value

    def _error(self, key: str, cause: str) -> InputError:
        return InputError(f"{self._path}: {self._prefix}{key} is damaged: {cause}")


def _can_follow(key: str, value: Any) -> bool:
    if key == "sequence" and value:
        # llama.cpp's other samplers do nothing unless a key of their own turns them on.
        order = [name for name in re.findall(r"\w+", str(value)) if name in _SAMPLER_ORDER]
        return order == _SAMPLER_ORDER
    return key not in _UNSUPPORTED or value in (None, _UNSUPPORTED[key])
