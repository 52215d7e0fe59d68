"""Rotary position embeddings: the frequencies that a checkpoint asks for."""

from typing import Self

import numpy as np

from opdock import dtypes
from opdock.backend import Array
from opdock_llm.checkpoint import Checkpoint


class Rotary:
    def __init__(self, frequencies: Array, pairs: str) -> None:
        self.frequencies, self.pairs = frequencies, pairs
        self._table = np.empty((0, 2, len(frequencies)), np.float32)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, head_size: int, pairs: str) -> Self:
        share = checkpoint.number(None, *_keys("partial_rotary_factor"), default=1)
        width = checkpoint.count("rope.dimension_count", default=int(head_size * share) or 1)
        if width % 2 or width > head_size:
            checkpoint.fail(f"RoPE cannot turn {width} dimensions of a head of {head_size}")
        base = checkpoint.number("rope.freq_base", *_keys("rope_theta"), default=10000)
        frequencies = base ** -(np.arange(0, width, 2) / width)
        return cls(frequencies / _slowdown(checkpoint, frequencies), pairs)

    def angles(self, positions: Array, stop: int) -> Array:
        """The cosines and sines of positions below `stop`, as `[positions, 2, pairs]`."""
        if stop > len(self._table):
            # In float64: an angle in f32 drifts far out in a long context.
            angles = np.arange(len(self._table), stop)[:, None] * self.frequencies
            more = np.stack((np.cos(angles), np.sin(angles)), axis=1, dtype=np.float32)
            self._table = np.concatenate((self._table, more))
        return self._table.take(positions, axis=0)


def _keys(name: str) -> tuple[str, ...]:
    """Where the versions of transformers keep a RoPE setting."""
    return f"rope_parameters.{name}", f"rope_scaling.{name}", name


def _slowdown(checkpoint: Checkpoint, frequencies: Array) -> Array:
    """What divides each frequency, to stretch a model over a longer context."""
    divisors = np.ones_like(frequencies)
    if "rope_freqs.weight" in checkpoint:  # GGUF bakes Llama 3's scaling into this.
        divisors *= dtypes.f32.decode(checkpoint.weight("rope_freqs.weight", len(divisors)).read())
    kind = checkpoint.setting("rope.scaling.type", *_keys("rope_type"), *_keys("type")[:2])
    if kind in ("none", "default"):
        return divisors
    older = checkpoint.setting("rope.scale_linear")
    factor = checkpoint.setting("rope.scaling.factor", *_keys("factor")[:2])
    if older or factor:  # GGUF files write 0 for no scaling.
        key = "rope.scaling.factor" if factor else "rope.scale_linear"
        factor = checkpoint.number(key, *_keys("factor"))
    if kind in (None, "linear"):
        return divisors * (factor or 1)
    if kind != "llama3" or checkpoint.is_gguf:
        checkpoint.fail(f"RoPE scaling {kind!r} is not supported; linear and llama3 are")
    # Llama 3 slows the pairs that turn less than `low` times in the original context, leaves those
    # that turn more than `high` times, and blends the ones between.
    names = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
    factor, low, high, context = (checkpoint.number(None, *_keys(name)) for name in names)
    kept = np.interp(frequencies * context / (2 * np.pi), [low, high], [0, 1])
    result: Array = 1 / (kept + (1 - kept) / factor)
    return result
