"""Rotary position embeddings: the frequencies that a checkpoint asks for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from opdock import dtypes
from opdock.backend import Array
from opdock_llm.modeling.model_file import ModelFile

_UNSCALED = ("none", "default", "mrope")
"""For text, every section of a multimodal RoPE has the same position."""
_AHEAD = 64


class Rotary:
    def __init__(
        self,
        frequencies: Array,
        pairs: str,
        gain: float = 1,
        reach: int = 0,
        sections: tuple[int, int] = (0, 0),
    ) -> None:
        """`sections` count the pairs that an image's rows and columns turn: every third one."""
        self.frequencies, self.pairs = frequencies, pairs
        self._spatial = np.zeros((2, len(frequencies)), int)
        for axis, count in enumerate(sections):
            self._spatial[axis, 1 + axis : 3 * count : 3] = 1
        self.gain = gain
        """Multiplies whatever is turned."""
        self.reach = reach
        """The context that its scaling provides for, if that is stated."""
        self._ahead_from, self._ahead = 0, self._computed(np.arange(0))

    @classmethod
    def from_checkpoint(
        cls, checkpoint: ModelFile, head_size: int, pairs: str, local: bool = False
    ) -> Self:
        """`local` asks for the RoPE that a family keeps apart for its sliding layers."""
        c, rope = checkpoint, _Settings(checkpoint, local)
        kind = rope.kind()
        share = c.number(None, *rope.keys("partial_rotary_factor", top=True), default=1)
        width = rope.width(head_size, 1 if kind == "proportional" else share)
        base = rope.base()
        frequencies = base ** -(np.arange(0, width, 2) / width)
        gain, reach = c.number(*rope.scaling("attn_factor", "attn_factor"), default=1), 0
        if kind == "yarn":
            factor, context = rope.yarn_stretch()
            frequencies = _blend(frequencies, factor, _yarn_kept(rope, width, base, context))
            gain, reach = gain * _yarn_gain(rope, factor), int(factor * context)
        elif kind == "llama3":
            factor = c.number(None, *rope.keys("factor"))
            frequencies = _blend(frequencies, factor, _llama3_kept(rope, frequencies))
        elif kind not in _UNSCALED:
            frequencies /= rope.factor() or 1
        if kind == "proportional":  # Pairs span the whole head, but only the first ones turn.
            frequencies[int(share * width // 2) :] = 0
        frequencies /= rope.divisors(len(frequencies))
        return cls(frequencies, pairs, gain, reach, rope.sections())

    def angles(
        self, positions: list[int], cells: Mapping[int, tuple[int, int]] | None = None
    ) -> Array:
        """The cosines and sines, as f32 `[positions, 2, pairs]`.

        `cells` has the row and column of those that are an image's, by their index.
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

    def _computed(self, positions: Array, offsets: Array | int = 0) -> Array:
        angles = (positions[:, None] + offsets) * self.frequencies  # An f32 drifts far out.
        turns = np.empty((len(positions), 2, len(self.frequencies)), np.float32)
        turns[:, 0], turns[:, 1] = self.gain * np.cos(angles), self.gain * np.sin(angles)
        return turns


@dataclass(frozen=True)
class _Settings:
    """Where GGUF and the versions of transformers keep the settings of one RoPE."""

    checkpoint: ModelFile
    local: bool

    def keys(self, *names: str, top: bool = False) -> list[str]:
        """Those of config.json. With `top`, the setting may also stand outside any object."""
        objects = "rope_scaling", "rope_parameters"
        places = [place for each in objects for place in (f"{each}.full_attention", each)]
        if self.local:
            places = [f"{each}.sliding_attention" for each in objects]
        return [f"{place}.{name}" for place in places for name in names] + [*names] * top

    def scaling(self, gguf: str, *names: str) -> tuple[str | None, *tuple[str, ...]]:
        """The keys of a scaling setting. Those of GGUF do not apply to a local RoPE."""
        return None if self.local else f"rope.scaling.{gguf}", *self.keys(*names)

    def kind(self) -> str:
        c, kinds = self.checkpoint, (*_UNSCALED, "linear", "yarn")
        among = kinds if c.is_gguf else (*kinds, "llama3", "proportional")
        return c.require(*self.scaling("type", "rope_type", "type"), among=among) or "linear"

    def width(self, head_size: int, share: float) -> int:
        c = self.checkpoint
        width = c.count("rope.dimension_count", default=int(head_size * share) or 1)
        if self.local:
            width = c.count("rope.dimension_count_swa", default=min(width, head_size))
        if width % 2 or width > head_size:
            c.fail(f"RoPE cannot turn {width} dimensions of a head of {head_size}")
        return width

    def base(self) -> float:
        gguf, older = "rope.freq_base", "rope_theta"
        if self.local:
            gguf, older = "rope.freq_base_swa", "rope_local_base_freq"
        base = self.checkpoint.number(gguf, *self.keys("rope_theta"), older, default=10000)
        if base <= 1:
            self.checkpoint.fail(f"the base of RoPE must be more than 1, not {base}")
        return base

    def factor(self) -> float:
        """0 if there is none, which is also what GGUF files write."""
        c, older = self.checkpoint, None if self.local else "rope.scale_linear"
        return c.optional_number(*self.scaling("factor", "factor")) or c.optional_number(older)

    def original_context(self) -> int:
        c, name = self.checkpoint, "original_max_position_embeddings"
        gguf, *keys = self.scaling("original_context_length", name)
        return c.optional_count(gguf, name, *keys) or self.context()

    def context(self) -> int:
        return self.checkpoint.count("context_length", "max_position_embeddings")

    def yarn_stretch(self) -> tuple[float, int]:
        """The factor, and the context that it multiplies."""
        original = self.original_context()
        return self.factor() or self.context() / original, original

    def sections(self) -> tuple[int, int]:
        """Those of the rows and the columns, with Qwen3.5's defaults."""
        given = self.checkpoint.setting("rope.dimension_sections", *self.keys("mrope_section"))
        counts = given[1:3] if isinstance(given, list) else [] if given else [11, 10]
        if len(counts) != 2 or not all(type(count) is int and count >= 0 for count in counts):
            self.checkpoint.fail(f"the sections of RoPE must be three counts, not {given!r:.40}")
        return counts[0], counts[1]

    def divisors(self, count: int) -> Array | float:
        """GGUF bakes Llama 3's scaling and Gemma 4's still pairs into a tensor."""
        c, name = self.checkpoint, "rope_freqs.weight"
        if self.local or name not in c:
            return 1.0
        divisors = dtypes.f32.decode(c.weight(name, count).read())
        if not (divisors > 0).all():
            c.fail(f"the entries of {name} must be positive")
        return divisors


def _blend(frequencies: Array, factor: float, kept: Array) -> Array:
    """Each frequency as it is where `kept` is 1, and slowed by `factor` where it is 0."""
    blended: Array = frequencies * (kept + (1 - kept) / factor)
    return blended


def _llama3_kept(rope: _Settings, frequencies: Array) -> Array:
    """Linear in the number of turns that a pair makes within the original context."""
    c = rope.checkpoint
    low, high = (c.number(None, *rope.keys(f"{end}_freq_factor")) for end in ("low", "high"))
    kept: Array = np.interp(frequencies * rope.original_context() / math.tau, [low, high], [0, 1])
    return kept


def _yarn_kept(rope: _Settings, width: int, base: float, context: int) -> Array:
    """Linear in a pair's index, from the one that turns `beta_fast` times to `beta_slow`."""
    c = rope.checkpoint
    c.require(*rope.scaling("yarn_ext_factor", "extrapolation_factor"), among=(1, -1))

    def pair_turning(beta: str, default: float) -> float:
        turns = c.optional_number(*rope.scaling(f"yarn_{beta}", beta)) or default
        return width / 2 * math.log(context / (math.tau * turns), base)

    first, last = pair_turning("beta_fast", 32), pair_turning("beta_slow", 1)
    if c.flag(*rope.scaling("yarn_truncate", "truncate"), default=True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    kept: Array = 1 - np.clip((np.arange(width // 2) - first) / (last - first or 1e-3), 0, 1)
    return kept


def _yarn_gain(rope: _Settings, factor: float) -> float:
    """Sharpens attention, which the slower frequencies flatten."""
    c, growth = rope.checkpoint, 0.1 * math.log(max(factor, 1))
    above, below = (c.optional_number(None, *rope.keys(n)) for n in ("mscale", "mscale_all_dim"))
    derived = (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth
    stated = c.number(*rope.scaling("yarn_attn_factor", "attention_factor"), default=derived)
    # Converters also put `attn_factor` under this key: a multiplier, which is below 1 in practice.
    return stated * derived if c.is_gguf and stated < 1 else stated
