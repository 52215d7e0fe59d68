"""One face on GGUF files and Hugging Face folders: checked settings, and GGUF's weight names."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from opdock import DType, InputError, Weight, dtypes
from opdock_llm.files import Folder, GgufFile

QUANT_TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0")

_VOCABULARY_MATRICES = ("token_embd.weight", "output.weight")
_LARGEST = 2**63


@dataclass(frozen=True)
class Checkpoint:
    """A setting has GGUF's key, without the architecture's prefix, and those of config.json."""

    file: GgufFile | Folder
    quant: DType | None = None
    """Matrices are converted to this type as they load."""

    @property
    def is_gguf(self) -> bool:
        return isinstance(self.file, GgufFile)

    @functools.cached_property
    def architecture(self) -> str:
        key = "general.architecture" if self.is_gguf else "model_type"
        name = self._settings.get(key)
        if not isinstance(name, str):
            self.fail(f"it has no {key}, so it is not a model")
        return name

    def fail(self, cause: str) -> NoReturn:
        raise InputError(f"{self.file.path}: {cause}")

    def setting(self, gguf: str | None, *hugging_face: str) -> Any:
        """The value under the first key that has one, or None. A dot reaches into a JSON object."""
        if self.is_gguf:
            return gguf and self._settings.get(f"{self.architecture}.{gguf}")
        for key in hugging_face:
            value: Any = self._settings
            for part in key.split("."):
                if not isinstance(value, Mapping | None):
                    self.fail(f"{key.rpartition('.')[0]} in config.json must be an object")
                value = value.get(part) if value else None
            if value is not None:
                return value
        return None

    def number(self, gguf: str | None, *hugging_face: str, default: float | None = None) -> float:
        value = self.setting(gguf, *hugging_face)
        return self._positive(default if value is None else value, gguf, hugging_face)

    def count(self, gguf: str | None, *hugging_face: str, default: int | None = None) -> int:
        value = self.setting(gguf, *hugging_face)
        return int(
            self._positive(default if value is None else value, gguf, hugging_face, whole=True)
        )

    def counts(
        self, layers: int, gguf: str, *hugging_face: str, default: int | None = None
    ) -> list[int]:
        """A count for each layer. Files give one for all, or a list."""
        value = self.setting(gguf, *hugging_face)
        if not isinstance(value, list):
            return [self.count(gguf, *hugging_face, default=default)] * layers
        if len(value) != layers:
            self.fail(
                f"{self._key(gguf, hugging_face)} has {len(value)} entries for {layers} layers"
            )
        return [int(self._positive(each, gguf, hugging_face, whole=True)) for each in value]

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def __len__(self) -> int:
        return len(self._weights)

    def weight(self, name: str, *shape: int | None) -> Weight:
        """The weight `name`, which must have `shape`, where None is any extent. Vectors are f32."""
        if name not in self._weights:
            naming = "" if self.is_gguf else " (as GGUF names it)"
            self.fail(f"it has no tensor {name}{naming}, which its settings call for")
        weight = self._weights[name]
        fits = len(shape) == len(weight.shape) and all(
            actual > 0 and wanted in (None, actual)
            for wanted, actual in zip(shape, weight.shape, strict=True)
        )
        if not fits or weight.dtype is dtypes.i32:
            wanted = ", ".join(str(extent or "any") for extent in shape)
            self.fail(
                f"tensor {weight.name} is {weight.dtype}{list(weight.shape)}, "
                f"but the model's settings call for [{wanted}]"
            )
        if len(shape) == 1:
            return weight.astype(dtypes.f32)
        if self.quant is None or weight.shape[-1] % self.quant.block:
            return weight
        # Four bits cost far more quality in the vocabulary's matrices than in any other.
        sensitive = self.quant is dtypes.q4_0 and name in _VOCABULARY_MATRICES
        return weight.astype(dtypes.q8_0 if sensitive else self.quant)

    @property
    def _settings(self) -> Mapping[str, Any]:
        return self.file.metadata if isinstance(self.file, GgufFile) else self.file.config

    @functools.cached_property
    def _weights(self) -> Mapping[str, Weight]:
        if self.is_gguf:
            return self.file.weights
        import gguf  # Slow to import.

        family = next(
            arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture
        )
        layers = len(
            {layer for key in self.file.weights for layer in re.findall(r"\.(\d+)\.", key)}
        )
        names = gguf.get_tensor_name_map(family, layers)
        return {
            names.get_name(key, try_suffixes=(".weight", ".bias")) or key: weight
            for key, weight in self.file.weights.items()
        }

    def _key(self, gguf: str | None, hugging_face: tuple[str, ...]) -> str:
        return (
            f"{self.architecture}.{gguf}" if self.is_gguf else f"{hugging_face[0]} in config.json"
        )

    def _positive(
        self, value: Any, gguf: str | None, hugging_face: tuple[str, ...], whole: bool = False
    ) -> float:
        if value is None:
            self.fail(f"{self._key(gguf, hugging_face)} is missing")
        if type(value) not in (int, float) or not 0 < value < _LARGEST or (whole and value % 1):
            noun = "whole number" if whole else "number"
            self.fail(
                f"{self._key(gguf, hugging_face)} must be a positive {noun}, not {value!r:.40}"
            )
        return float(value)
