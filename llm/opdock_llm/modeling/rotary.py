"""Rotary position embeddings: the frequencies that a model's settings ask for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from opdock.backend import Array
from opdock_llm.modeling.export import Export
from opdock_llm.modeling.model_file import ModelFile
from opdock_llm.modeling.rope_settings import RopeSettings

_LLAMA3_FACTORS = ("factor", "low_freq_factor", "high_freq_factor")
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
        rope = RopeSettings(file, local)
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
    rope, rotary = RopeSettings(file, local), Rotary.from_file(file, head_size, "halves", local)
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
