"""The precisions that a device may declare for a step, and the rounding errors that they allow."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from opdock.dtypes import Array

ULP = 2.0**-23
"""The relative error of one f32 operation. It is a whole ULP, as some GPUs truncate."""
TINY = 2.0**-126
"""The smallest normal f32. A result below it may flush to zero."""

_F16_ULP, _F16_TINY = 2.0**-10, 2.0**-14
_INT8_MAX = 127


def roundings(count: float) -> float:
    """The relative error after `count` f32 operations in a row, as in a sum in any order."""
    return float(np.expm1(count * ULP))


@dataclass(frozen=True)
class Precision:
    """How the operands of a matmul are rounded. Sums are always kept in f32 or better.

    `f32` keeps them. `f16` rounds both to half precision. `int8` scales each `block` of
    activations by its largest magnitude and rounds to the nearest of -127 to 127. The scale stays
    an f32: as an f16 it would lose small blocks and overflow on outliers.
    """

    kind: Literal["f32", "f16", "int8"] = "f32"
    block: int = 0

    def __post_init__(self) -> None:
        blocks = {"f32": (0,), "f16": (0,), "int8": (32, 64, 128, 256)}
        if self.block not in blocks.get(self.kind, ()):
            raise ValueError(f"{self!r} is not f32, f16, or int8 in blocks of 32, 64, 128 or 256")

    def __str__(self) -> str:
        return f"int8/{self.block}" if self.block else self.kind

    def activation_error(self, x: Array) -> Array:
        """How far it may move each element of a matmul's first operand."""
        if self.kind == "int8":
            # This is half a quantization step, plus the rounding of the scale and of its inverse.
            return self._block_max(x) * (0.5 / _INT8_MAX + 8 * ULP)
        return self.weight_error(x)

    def weight_error(self, x: Array) -> Array:
        """How far it may move each element of a matmul's second operand."""
        if self.kind == "f16":
            return np.where(abs(x) < _F16_TINY, abs(x), abs(x) * _F16_ULP)
        return np.zeros_like(x)

    def product_error(self, a: Array, b: Array) -> Array:
        """A bound on the error of `a @ b.mT`, from the magnitudes of its terms."""
        terms = a.shape[-1]
        error_a, error_b = self.activation_error(a), self.weight_error(b)
        size_a, size_b = abs(a) + error_a, abs(b) + error_b
        error = error_a @ size_b.mT + abs(a) @ error_b.mT
        flushed = terms * TINY
        if self.kind == "int8":
            # A kernel may add a block's offset apart from its quants, so that the two cancel,
            # and the product of two scales may flush before it meets the integers.
            size_b, flushed = 2 * self._block_max(b), flushed * (_INT8_MAX + 1) ** 2
        bound: Array = error + roundings(terms + 4) * (size_a @ size_b.mT) + flushed
        return bound

    def _block_max(self, x: Array) -> Array:
        if not x.size:
            return x
        tops = np.maximum.reduceat(abs(x), np.arange(0, x.shape[-1], self.block), axis=-1)
        return np.repeat(tops, self.block, axis=-1)[..., : x.shape[-1]]
