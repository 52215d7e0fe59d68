"""Rotary position embeddings: the frequencies that a model's settings ask for."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from opdock import dtypes
from opdock.backend import Array
from opdock_llm.modeling.export import Export
from opdock_llm.modeling.model_file import ModelFile
from opdock_llm.modeling.rope_overrides import RopeOverrides, flag_of

_UNSCALED = ("none", "default", "mrope")
"""The kinds with no scaling. For text, all sections of a multimodal RoPE have one position."""
_LLAMA3_FACTORS = ("factor", "low_freq_factor", "high_freq_factor")
_FOR_YARN_ALONE = ("yarn_orig_ctx", "yarn_beta_fast", "yarn_beta_slow")
_AHEAD = 64

TEMPERATURE = (
    "attention.temperature_scale",
    *(f"{place}.llama_4_scaling_beta" for place in ("rope_scaling", "rope_parameters")),
)
"""The keys of how fast the gain of tempered queries grows."""


@dataclass(eq=False)
class Rotary:
    """The frequencies of one RoPE, and the angles that they give at any position."""

    frequencies: Array
    pairs: str
    gain: float = 1
    """Multiplies whatever is rotated."""
    reach: int = 0
    """The context length that its scaling provides for, if that is stated."""
    sections: tuple[int, int] = (0, 0)
    """How many pairs an image's rows and columns rotate. Each takes every third pair."""
    temperature: tuple[float, int] | None = None
    """`(beta, span)`, for a further gain of `1 + beta * log(1 + position // span)`."""

    def __post_init__(self) -> None:
        self._spatial = np.zeros((2, len(self.frequencies)), int)
        for axis, count in enumerate(self.sections):
            self._spatial[axis, 1 + axis : 3 * count : 3] = 1
        self._ahead_from, self._ahead = 0, self._computed(np.arange(0))

    @classmethod
    def from_file(
        cls, file: ModelFile, head_size: int, pairs: str, local: bool, tempered: bool = False
    ) -> Self:
        """`local` asks for the RoPE that a family keeps apart for its sliding layers.

        `tempered` asks for that of queries whose gain grows with the position.
        """
        rope = _Settings(file, local)
        kind = rope.kind()
        share = file.number(None, *rope.keys("partial_rotary_factor", top=True), default=1)
        width = rope.width(head_size, 1 if kind == "proportional" else share)
        asked, exponents = rope.asked, -np.arange(0, width, 2) / width
        frequencies = (base := asked.freq_base or rope.base()) ** exponents
        if kind == "llama3":
            factor, low, high = (file.number(None, *rope.keys(name)) for name in _LLAMA3_FACTORS)
            # The ramp is linear in the turns that a pair makes within the original context.
            turns = rope.base() ** exponents * rope.original_context() / math.tau
            kept = np.interp(turns, [low, high], [0, 1])
            frequencies *= kept + (1 - kept) / factor
        gain = file.number(*rope.scaling("attn_factor", "attn_factor"), default=1)
        if kind == "longrope":
            frequencies /= rope.longrope_factors(len(frequencies))
            gain = rope.longrope_gain()
        gain *= asked.yarn_attn_factor or 1
        factor, yarn = rope.stretch(kind)
        if yarn:
            context = asked.yarn_orig_ctx or rope.original_context()
            kept = yarn * rope.yarn_ramp(width, base, context)
            frequencies *= kept + (1 - kept) / factor
            gain, reach = gain * rope.yarn_gain(factor), int(factor * context)
        else:
            frequencies /= factor
            reach = int(rope.context() * factor / rope.own_factor(kind)) if asked.scale else 0
        if kind == "proportional":  # Pairs span the whole head, but only the first ones turn.
            frequencies[int(share * width // 2) :] = 0
        frequencies /= rope.divisors(len(frequencies))
        if tempered and width < head_size:
            file.fail("its queries have a temperature, so RoPE must turn the whole of each head")
        temperature = (file.number(*TEMPERATURE), rope.original_context()) if tempered else None
        return cls(frequencies, pairs, gain, reach, rope.sections(), temperature)

    def angles(
        self, positions: list[int], cells: Mapping[int, tuple[int, int]] | None = None
    ) -> Array:
        """The cosines and sines, as f32 `[positions, 2, pairs]`.

        `cells` has the row and column of each image token, by its index in `positions`.
        """
        if cells:
            offsets = np.array([cells.get(at, (0, 0)) for at in range(len(positions))])
            return self._computed(np.array(positions), offsets @ self._spatial)
        if len(positions) > 1:
            return self._computed(np.array(positions))
        # A lone sequence's next positions are computed together, to keep its steps short.
        if not 0 <= (at := positions[0] - self._ahead_from) < len(self._ahead):
            self._ahead_from, at = positions[0], 0
            self._ahead = self._computed(positions[0] + np.arange(_AHEAD))
        return self._ahead[at : at + 1]

    def turn(self, distance: int) -> Array:
        """The `angles` that take what is rotated already so many positions further."""
        return self._computed(np.array([distance])) / np.float32(self.gain)

    def _computed(self, positions: Array, offsets: Array | int = 0) -> Array:
        angles = (positions[:, None] + offsets) * self.frequencies  # In f32, large ones drift.
        turns = np.empty((len(positions), 2, len(self.frequencies)), np.float32)
        gain: Array | float = self.gain
        if self.temperature:
            beta, span = self.temperature
            gain = gain * (1 + beta * np.log1p(np.maximum(positions[:, None], 0) // span))
        turns[:, 0], turns[:, 1] = gain * np.cos(angles), gain * np.sin(angles)
        return turns


def export_rope(file: ModelFile, head_size: int, export: Export, *, local: bool = False) -> None:
    """State a folder's RoPE in GGUF's keys, with divisors for any scaling that those lack."""
    rope, rotary = _Settings(file, local), Rotary.from_file(file, head_size, "halves", local)
    kind, pairs, suffix = rope.kind(), len(rotary.frequencies), "_swa" * local
    export.keys[f"rope.freq_base{suffix}"] = rope.base()
    export.keys[f"rope.dimension_count{suffix}"] = 2 * pairs
    if local:
        return
    if sections := file.setting(None, *rope.keys("mrope_section")):
        export.keys["rope.dimension_sections"] = [*sections[:3], 0]
    factor, gain, scaling = rope.own_factor(kind), rotary.gain, dict[str, Any]()
    if kind in ("llama3", "proportional"):
        plain = rope.base() ** (-np.arange(pairs) / pairs)
        export.add_vector(
            "rope_freqs.weight", plain / np.maximum(rotary.frequencies, plain * 1e-30)
        )
    elif kind == "longrope":
        for length in "long", "short":
            export.add_vector(f"rope_factors_{length}.weight", rope.listed_factors(length, pairs))
    elif kind == "yarn" or factor != 1:
        scaling = {"type": kind, "factor": float(factor)}
    if kind in ("yarn", "longrope") or file.setting(*TEMPERATURE):
        scaling["original_context_length"] = rope.original_context()
    if kind == "yarn":
        gain /= 1 + 0.1 * math.log(max(factor, 1))
        for name, usual in ("beta_fast", 32), ("beta_slow", 1):
            scaling[f"yarn_{name}"] = turns = file.number(None, *rope.keys(name), default=usual)
            if turns != usual and export.architecture != "mistral3":
                export.beyond_llama_cpp(f"YaRN's {name}")
        scaling["yarn_truncate"] = file.flag(None, *rope.keys("truncate"), default=True)
    if kind == "longrope" or not math.isclose(gain, 1):
        scaling["attn_factor"] = float(gain)
    export.keys |= {f"rope.scaling.{key}": value for key, value in scaling.items()}


@dataclass(frozen=True)
class _Settings:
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
        file, name = self.file, "original_max_position_embeddings"
        gguf, *keys = self.scaling("original_context_length", name)
        return file.optional_count(gguf, name, *keys) or self.context()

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
        name = "original_max_position_embeddings"
        gguf, *keys = self.scaling("original_context_length", name)
        longest = min(self.context(), file.context or self.context())
        return long if longest > file.count(gguf, name, *keys) else short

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
        growth = math.log(max(self.factor() or self.context() / context, 1)) / math.log(
            max(context, 2)
        )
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
