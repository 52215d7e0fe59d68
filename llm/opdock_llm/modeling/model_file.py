"""`ModelFile`: the settings and weights of a GGUF file or a Hugging Face folder, read alike."""

import functools
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeAlias

import numpy as np

from opdock import DType, InputError, Weight, dtypes
from opdock.backend import Array, host_cpus
from opdock_llm.files import Folder, GgufFile, encoders
from opdock_llm.modeling.gguf_spellings import OLLAMA_KEYS, gguf_settings, gguf_weights
from opdock_llm.modeling.hugging_face import Dialect, text_settings, text_weights
from opdock_llm.modeling.rope_overrides import RopeOverrides
from opdock_llm.modeling.weights import converted, reshaped

_Keys: TypeAlias = tuple[Any, ...]
"""A setting's GGUF key or None, and then its keys in config.json."""

QUANT_TYPES = encoders.TYPES

_EIGHT_BITS_AT_LEAST = (
    "token_embd.weight",
    "output.weight",
    "position_embd.weight",
    "per_layer_token_embd.weight",
    "per_layer_model_proj.weight",
)
"""Fewer bits cost far more quality in these matrices than in any other."""
_LARGEST = 2**63
_BLOCK = re.compile(r"blk\.(\d{1,9})\.")

_INERT: Mapping[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.output_scale": (0, 1),
    "attention.scale": (0,),
    "attention.shared_kv_layers": (0,),
    "attention.sliding_window": (0,),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "expert_count": (0,),
    "expert_gating_func": (0, 1),
    "expert_group_count": (0, 1),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "logit_scale": (0, 1),
    "residual_scale": (0, 1),
    "rope.scaling.alpha": (0,),
    "router_logit_softcapping": (0,),
    "swiglu_clamp_exp": (0,),
    "swiglu_clamp_shexp": (0,),
}
"""GGUF keys that change a model's output, with the values at which they do not."""

_OUTER_TENSORS = (
    *("output.", "output_norm.", "token_embd.", "token_embd_norm.", "per_layer_"),
    *("position_embd.", "embed_positions.", "token_types.", "rope_factors_"),
    *("class_embd", "patch_embd.", "pre_ln.", "post_ln."),
)
"""The prefixes of the tensors outside the layers that would change a model's output."""


@dataclass(frozen=True)
class ModelFile:
    """A model's checked settings, and its weights by GGUF's names.

    A setting is named by GGUF's key without the architecture's prefix, then by config.json's.
    """

    file: GgufFile | Folder
    quant: DType | None = None
    """Matrices are converted to this type as they load."""
    dialect: Dialect = field(default_factory=Dialect)
    rope: RopeOverrides = field(default_factory=RopeOverrides)
    context: int | None = None
    """The longest sequence that the user allows, if they have said. It picks LongRoPE's factors."""
    _used: set[str] = field(default_factory=set, init=False, repr=False)
    """The tensors, GGUF keys and per-layer settings that were asked for."""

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

    @property
    def kind(self) -> str:
        """The type of the whole model. In a multimodal one, `architecture` is its text model's."""
        outer = None if isinstance(self.file, GgufFile) else self.file.config.get("model_type")
        return outer if isinstance(outer, str) else self.architecture

    @property
    def is_assistant(self) -> bool:
        """Whether it only predicts further tokens, from the state of another model."""
        return self.kind.endswith("assistant")

    @property
    def is_backbone(self) -> bool:
        """Whether it is a folder that was saved with no head, as models for embedding are."""
        has_modules = (self.file.path / "modules.json").exists()
        return not self.is_gguf and (has_modules or "embed_tokens.weight" in self.file.weights)

    @functools.cached_property
    def layers(self) -> int:
        """The number of layers, without any trailing blocks for multi-token prediction."""
        blocks, further = self._blocks, self.optional_count("nextn_predict_layers")
        if blocks > len(self):
            self.fail(f"it has {blocks} layers by its settings, but only {len(self)} tensors")
        if any(block >= blocks for block in self._block_of.values()):
            self.fail(f"it has {blocks} layers by its settings, but tensors for more")
        if self.is_assistant:
            return blocks
        if further >= blocks:
            self.fail(f"nextn_predict_layers is {further}, which leaves none of {blocks} layers")
        return blocks - further

    @property
    def gguf_names(self) -> Mapping[str, str]:
        """GGUF's name for each weight, by the name that the weight itself has."""
        return {weight.name: name for name, weight in self._weights.items()}

    def fail(self, cause: str) -> NoReturn:
        raise InputError(f"{self.file.path}: {cause}")

    def setting(self, gguf: str | None, *hugging_face: str) -> Any:
        """The value under the first key that has one, or None. A dot reaches into a JSON object."""
        if self.is_gguf:
            if gguf:
                self._used.add(gguf)
            return gguf and self._settings.get(self._key((gguf,)))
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
        return self._positive(self.setting(gguf, *hugging_face), default, (gguf, *hugging_face))

    def count(self, gguf: str | None, *hugging_face: str, default: int | None = None) -> int:
        return self._whole(self.setting(gguf, *hugging_face), default, (gguf, *hugging_face))

    def optional_number(self, gguf: str | None, *hugging_face: str) -> float:
        """A positive number, or 0 if the setting is absent or 0."""
        return self.number(gguf, *hugging_face) if self.setting(gguf, *hugging_face) else 0.0

    def optional_count(self, gguf: str | None, *hugging_face: str) -> int:
        """A positive count, or 0 if the setting is absent or 0."""
        return self.count(gguf, *hugging_face) if self.setting(gguf, *hugging_face) else 0

    def flag(self, gguf: str | None, *hugging_face: str, default: bool = False) -> bool:
        value = self.require(gguf, *hugging_face, among=(False, True))
        return default if value is None else bool(value)

    def count_at(self, layer: int, gguf: str, hugging_face: str, *, default: int | None) -> int:
        """A count that files give once for all layers, or for each."""
        value = self.setting(gguf, hugging_face)
        if isinstance(value, list):
            value = self._by_layer(value, (gguf, hugging_face))[layer]
        self._used.add(f"{layer}.{hugging_face}")
        value = self._overrides.get(layer, {}).get(hugging_face, value)
        return self._whole(value, default, (gguf, hugging_face))

    def kinds(self, gguf: str | None, *hugging_face: str, among: Collection[Any]) -> list[Any]:
        """A list with an entry for each layer, or an empty one if the setting is absent."""
        value, keys = self.setting(gguf, *hugging_face), (gguf, *hugging_face)
        entries = [] if value is None else self._by_layer(value, keys)
        return [self._among(entry, among, keys) for entry in entries]

    def require(self, gguf: str | None, *hugging_face: str, among: Collection[Any] = ()) -> Any:
        """A setting, which is refused unless it is absent or has one of the implemented values."""
        value = self.setting(gguf, *hugging_face)
        return None if value is None else self._among(value, among, (gguf, *hugging_face))

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def __len__(self) -> int:
        return len(self._weights)

    def weight(self, name: str, *shape: int | None, exact: bool = False) -> Weight:
        """The weight `name`, which must have `shape`, where None is any extent.

        Vectors and `exact` weights are f32, whatever `quant` is.
        """
        weight = self._tensor(name)
        extents = list(weight.shape)
        if len(extents) > len(shape) and 1 in extents[:-1]:  # As PyTorch keeps a conv's taps.
            extents.remove(1)
        fits = len(shape) == len(extents) and all(
            actual > 0 and wanted in (None, actual)
            for wanted, actual in zip(shape, extents, strict=True)
        )
        if not fits or weight.dtype is dtypes.i32:
            found = f"tensor {weight.name} is {weight.dtype}{list(weight.shape)}"
            wanted = ", ".join(str(extent or "any") for extent in shape)
            self.fail(f"{found}, but the model's settings call for [{wanted}]")
        if len(extents) < len(weight.shape):
            weight = reshaped(weight, *extents)
        if exact or len(shape) == 1:
            return weight.astype(dtypes.f32)
        if self.quant is None or (self.quant.block > 1 and weight.shape[-1] % dtypes.q8_0.block):
            return weight
        sensitive = self.quant.block > 1 and name in _EIGHT_BITS_AT_LEAST
        dtype = dtypes.q8_0 if sensitive else encoders.fitting(self.quant, weight.shape[-1])
        return converted(weight, dtype, host_cpus() if encoders.is_searched(dtype) else 1)

    def stored(self, name: str) -> Weight | None:
        """The tensor `name` in the file's own type, if there is one. It does not count as used."""
        return self._weights.get(name)

    def permutation(self, name: str, size: int) -> Array:
        """The tensor `name`, which must have each number below `size` once."""
        weight = self._tensor(name)
        values = weight.dtype.decode(weight.read()) if weight.shape == (size,) else np.empty(0)
        if not np.array_equal(np.sort(values), np.arange(size)):
            self.fail(f"tensor {weight.name} must have each number below {size} once")
        return values.astype(np.int32)

    def skip(self, *names: str) -> None:
        """Declare that the model has no use for these tensors, if the file has them."""
        self._used.update(names)

    def refuse_unused(self) -> None:
        """Fail on anything that would change the output, but that the family never asked for."""
        for key in _INERT:
            if key not in self._used:
                self.require(key, among=_INERT[key])
        if self.is_gguf and "prism.hadamard.version" in self._settings:
            self.fail("its weights are rotated (see prism.hadamard.version), which opdock lacks")
        self.require(None, "is_causal", among=(True,))
        if self.setting(None, "quantization_config.quant_method") == "bitnet":
            self.fail("quant_method in config.json is bitnet, which opdock lacks; use a GGUF")
        for layer, overrides in self._overrides.items():
            for key, value in overrides.items():
                if f"{layer}.{key}" not in self._used and value != self._settings.get(key):
                    self.fail(f"{key} in per_layer_config is not supported")
        if self._block_of:  # Gemma 4's unified tower has no layers, and states no count of them.
            self.refuse_unused_in(range(self.layers))
        for name in self._weights.keys() - self._used:
            if name.startswith(_OUTER_TENSORS):
                self.fail(f"the tensor {self._weights[name].name} is not supported")

    def refuse_unused_in(self, blocks: Collection[int]) -> None:
        for name, block in self._block_of.items():
            if name not in self._used and block in blocks:
                tensor = self._weights[name].name
                self.fail(f"the tensor {tensor} is not supported in {self.architecture}")

    @functools.cached_property
    def _settings(self) -> Mapping[str, Any]:
        if isinstance(self.file, GgufFile):
            return gguf_settings(self.file, self.dialect)
        return text_settings(self.file, self.dialect)

    @functools.cached_property
    def _weights(self) -> Mapping[str, Weight]:
        if isinstance(self.file, GgufFile):
            return gguf_weights(self.file, self.dialect)
        return text_weights(self.file, self.dialect)

    @property
    def _blocks(self) -> int:
        return self.count("block_count", "num_hidden_layers")

    @functools.cached_property
    def _block_of(self) -> Mapping[str, int]:
        return {name: int(found[1]) for name in self._weights if (found := _BLOCK.match(name))}

    @functools.cached_property
    def _overrides(self) -> Mapping[int, Mapping[str, Any]]:
        """The settings that config.json gives to single layers, by layer."""
        try:
            given = self.setting(None, "per_layer_config") or {}
            return {int(layer): {**overrides} for layer, overrides in given.items()}
        except (AttributeError, TypeError, ValueError):
            self.fail("per_layer_config in config.json must map layer numbers to objects")

    def _tensor(self, name: str) -> Weight:
        if name not in self._weights:
            naming = "" if self.is_gguf else " (as GGUF names it)"
            self.fail(f"it has no tensor {name}{naming}, which its settings call for")
        self._used.add(name)
        return self._weights[name]

    def _key(self, keys: _Keys) -> str:
        """A setting's name in this file."""
        gguf, hugging_face = keys[0], keys[1:]
        if self.is_gguf:
            names = [f"{self.architecture}.{x}" for x in (gguf, OLLAMA_KEYS.get(gguf or "", gguf))]
            return next((name for name in names if name in self._settings), names[0])
        given = (key for key in hugging_face if self.setting(None, key) is not None)
        return f"{next(given, hugging_face[0])} in config.json"

    def _by_layer(self, value: Any, keys: _Keys) -> list[Any]:
        if not isinstance(value, list):
            self.fail(f"{self._key(keys)} must be a list, not {value!r:.40}")
        if len(value) not in (self.layers, self._blocks):
            self.fail(f"{self._key(keys)} has {len(value)} entries for {self.layers} layers")
        return value[: self.layers]

    def _among(self, value: Any, among: Collection[Any], keys: _Keys) -> Any:
        if value not in tuple(among):
            choices = f", only {' or '.join(map(repr, among))}" if among else ""
            self.fail(f"{self._key(keys)}: {value!r:.40} is not supported{choices}")
        return value

    def _whole(self, value: Any, default: int | None, keys: _Keys) -> int:
        return int(self._positive(value, default, keys, whole=True))

    def _positive(self, value: Any, default: Any, keys: _Keys, whole: bool = False) -> float:
        if (value := default if value is None else value) is None:
            self.fail(f"{self._key(keys)} is missing")
        if type(value) not in (int, float) or not 0 < value < _LARGEST or (whole and value % 1):
            noun = "whole number" if whole else "number"
            self.fail(f"{self._key(keys)} must be a positive {noun}, not {value!r:.40}")
        return float(value)
