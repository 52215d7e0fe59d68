"""`RopeSettings`: the settings of one RoPE, however a file or the user states them."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from opdock import dtypes
from opdock.backend import Array
from opdock_llm.modeling.model_file import ModelFile
from opdock_llm.modeling.rope_overrides import RopeOverrides, flag_of

_UNSCALED = ("none", "default", "mrope")
"""The kinds with no scaling. For text, all sections of a multimodal RoPE have one position."""
_FOR_YARN_ALONE = ("yarn_orig_ctx", "yarn_beta_fast", "yarn_beta_slow")


@dataclass(frozen=True)
class RopeSettings:
    """Where GGUF and the versions of transformers keep the settings of one RoPE."""

    file: ModelFile
    local: bool

    @property
    def asked(self) -> RopeOverrides:
        """The user's overrides, which leave a local RoPE alone, as in llama.cpp."""
        return RopeOverrides() if self.local else self.file.rope

    def keys(self, *names: str, top: bool = False) -> list[str]:
        """A setting's keys in config.json. With `top`, it may also stand outside any object."""
        objects = "rope_scaling", "rope_parameters"
        places = [place for each in objects for place in (f"{each}.full_attention", each)]
        if self.local:
            places = [f"{each}.sliding_attention" for each in objects]
        return [f"{place}.{name}" for place in places for name in names] + [*names] * top

    def scaling(self, gguf: str, *names: str) -> tuple[str | None, *tuple[str, ...]]:
        """The keys of a scaling setting. Those of GGUF do not apply to a local RoPE."""
        return None if self.local else f"rope.scaling.{gguf}", *self.keys(*names)

    def kind(self) -> str:
        file, kinds = self.file, (*_UNSCALED, "linear", "yarn", "longrope")
        among = kinds if file.is_gguf else (*kinds, "llama3", "proportional", "su")
        kind = file.require(*self.scaling("type", "rope_type", "type"), among=among)
        # Phi-3's first folders call LongRoPE `su` or `yarn`, and its GGUF files give it no name.
        has_factors = "rope_factors_long.weight" in file or file.setting(
            None, *self.keys("long_factor")
        )
        if kind == "su" or (has_factors and kind in (None, "yarn") and not self.local):
            return "longrope"
        return kind or "linear"

    def width(self, head_size: int, share: float) -> int:
        width = self.file.count("rope.dimension_count", default=int(head_size * share) or 1)
        if self.local:
            width = self.file.count("rope.dimension_count_swa", default=min(width, head_size))
        if width % 2 or width > head_size:
            self.file.fail(f"RoPE cannot turn {width} dimensions of a head of {head_size}")
        return width

    def base(self) -> float:
        gguf, older = "rope.freq_base", "rope_theta"
        if self.local:
            gguf, older = "rope.freq_base_swa", "rope_local_base_freq"
        base = self.file.number(gguf, *self.keys("rope_theta"), older, default=10000)
        if base <= 1:
            self.file.fail(f"the base of RoPE must be more than 1, not {base}")
        return base

    def factor(self) -> float:
        """The scaling factor, or 0 if there is none, which is also what GGUF files write."""
        stated = self.file.optional_number(*self.scaling("factor", "factor"))
        return stated or self.file.optional_number(None if self.local else "rope.scale_linear")

    def own_factor(self, kind: str) -> float:
        """The factor of the file's own linear or YaRN scaling."""
        if kind == "yarn":
            return self.factor() or self.context() / self.original_context()
        return 1 if kind in (*_UNSCALED, "llama3", "longrope") else self.factor() or 1

    def stretch(self, kind: str) -> tuple[float, float]:
        """The factor by which positions are stretched, and how much of YaRN applies: 0 to 1."""
        asked, scaling = self.asked, self.asked.scaling or kind
        factor = 1 if scaling == "none" else asked.scale or self.own_factor(kind)
        yarn = float(scaling == "yarn") if asked.yarn_ext_factor is None else asked.yarn_ext_factor
        idle = [name for name in _FOR_YARN_ALONE if getattr(asked, name) and not yarn]
        idle += ["scale"] if asked.scale not in (None, factor) else []
        if idle:
            flags = ", ".join(map(flag_of, idle))
            warnings.warn(f"{flags}: no effect without a --rope-scaling that uses it", stacklevel=2)
        return factor, yarn

    def original_context(self) -> int:
        return self.file.optional_count(*self._original_keys()) or self.context()

    def _original_keys(self) -> tuple[Any, ...]:
        """Those of the original context. As in transformers, one outside any object comes first."""
        name = "original_max_position_embeddings"
        return self.scaling("original_context_length")[0], name, *self.keys(name)

    def context(self) -> int:
        return self.file.count("context_length", "max_position_embeddings")

    def sections(self) -> tuple[int, int]:
        """Multimodal RoPE's sections for rows and columns, with Qwen3.5's defaults."""
        given = self.file.setting("rope.dimension_sections", *self.keys("mrope_section"))
        counts = given[1:3] if isinstance(given, list) else [] if given else [11, 10]
        if len(counts) != 2 or not all(type(count) is int and count >= 0 for count in counts):
            self.file.fail(f"the sections of RoPE must be three counts, not {given!r:.40}")
        return counts[0], counts[1]

    def divisors(self, count: int) -> Array | float:
        """The frequencies' divisors, by which GGUF gives Llama 3's and Gemma 4's scaling."""
        name = "rope_freqs.weight"
        return 1.0 if self.local or name not in self.file else self._positive_entries(name, count)

    def _positive_entries(self, name: str, count: int) -> Array:
        entries = dtypes.f32.decode(self.file.weight(name, count).read())
        if not (entries > 0).all():
            self.file.fail(f"the entries of {name} must be positive")
        return entries

    def longrope_factors(self, count: int) -> Array:
        """LongRoPE's divisors: the short ones if no sequence may pass the original context.

        A sequence's own length cannot decide, since its cached keys would change as it grew.
        """
        file = self.file
        short, long = (self.listed_factors(kind, count) for kind in ("short", "long"))
        longest = min(self.context(), file.context or self.context())
        return long if longest > file.count(*self._original_keys()) else short

    def listed_factors(self, kind: str, count: int) -> Array:
        file = self.file
        if file.is_gguf:
            return self._positive_entries(f"rope_factors_{kind}.weight", count)
        given = file.setting(None, *self.keys(f"{kind}_factor"))
        valid = (
            [x for x in given if type(x) in (int, float) and 0 < x < 2**63]
            if isinstance(given, list)
            else []
        )
        if len(valid) != count or valid != given:
            file.fail(f"{kind}_factor in config.json must be a list of {count} positive numbers")
        return np.array(valid, float)

    def longrope_gain(self) -> float:
        """It is the same for the short factors as for the long ones."""
        file, context = self.file, self.original_context()
        factor = self.factor() or self.context() / context
        growth = math.log(max(factor, 1), max(context, 2))
        keys = self.scaling("attn_factor", "attention_factor")
        return file.number(*keys, default=math.sqrt(1 + growth))

    def yarn_ramp(self, width: int, base: float, context: int) -> Array:
        """How much of each frequency is kept: all at `beta_fast` turns, none at `beta_slow`."""
        if self.asked.yarn_ext_factor is None:
            keys = self.scaling("yarn_ext_factor", "extrapolation_factor")
            self.file.require(*keys, among=(1, -1))

        def pair_turning(beta: str, default: float) -> float:
            stated = self.file.optional_number(*self.scaling(f"yarn_{beta}", beta))
            turns = getattr(self.asked, f"yarn_{beta}") or stated or default
            return width / 2 * math.log(context / (math.tau * turns), base)

        first, last = pair_turning("beta_fast", 32), pair_turning("beta_slow", 1)
        if self.file.flag(*self.scaling("yarn_truncate", "truncate"), default=True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, width - 1)
        kept: Array = 1 - np.clip((np.arange(width // 2) - first) / (last - first or 1e-3), 0, 1)
        return kept

    def yarn_gain(self, factor: float) -> float:
        """YaRN's attention factor, which sharpens the attention that slower frequencies flatten."""
        file, growth = self.file, 0.1 * math.log(max(factor, 1))
        # llama.cpp stores only the second of these, and takes 1 for the first.
        above = file.optional_number(*self.scaling("mscale", "mscale")) or float(file.is_gguf)
        below = file.optional_number(*self.scaling("yarn_log_multiplier", "mscale_all_dim"))
        derived = (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth
        if self.asked.yarn_attn_factor:
            return derived
        stated = file.number(*self.scaling("yarn_attn_factor", "attention_factor"), default=derived)
        # Converters also put `attn_factor` under this key: a multiplier, in practice below 1.
        return stated * derived if file.is_gguf and stated < 1 else stated
