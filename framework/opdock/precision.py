"""The numerics that a device may declare for a step, and the errors that they allow."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from opdock.dtypes import Array

ULP = 2.0**-23
"""The relative error of one f32 operation. It is a whole ULP, as some GPUs truncate."""
TINY = 2.0**-126
"""The smallest normal f32. A result below it may flush to zero."""
LARGEST = float(np.finfo(np.float32).max)

# The ceilings. No declaration allows more, so none can excuse a wrong kernel.
MAX_RELATIVE, MAX_ABSOLUTE = 2.0**-6, 2.0**-7
"""The errors of an approximated function."""
MAX_SUM_ERROR = 2.0**-4
"""What narrow arithmetic may lose in one sum, as a share of the magnitudes of its terms."""

Float: TypeAlias = Literal["f32", "tf32", "f16", "bf16"]

_SCALE_FREE = ("reciprocal", "sqrt", "rsqrt")
"""Their values have any magnitude, so that an absolute error could be all of one."""
FUNCTIONS = (*_SCALE_FREE, "exp", "log", "tanh", "erf", "sigmoid", "silu", "gelu", "softplus")
"""Those that a device may approximate. opdock.h numbers them in this order."""
_INT8_MAX = 127


class _Format(NamedTuple):
    ulp: float
    tiny: float
    largest: float


_FORMATS: dict[Float, _Format] = {  # Each is coarser than the one before, or has less range.
    "f32": _Format(ULP, TINY, LARGEST),
    "tf32": _Format(2.0**-10, TINY, LARGEST),
    "f16": _Format(2.0**-10, 2.0**-14, 65504.0),
    "bf16": _Format(2.0**-7, TINY, LARGEST),
}


@dataclass(frozen=True, order=True)
class Approximation:
    """Since 1.1. A function is off by up to `absolute + relative * |value|`, as from a table.

    It is `exp`, `log`, `tanh`, `erf`, `sigmoid`, `silu`, `gelu` or `softplus`; or, with a relative
    error alone, `reciprocal`, `sqrt` or `rsqrt`. Both go by keyword. `relative` is at most 2^-6,
    and `absolute` 2^-7.
    """

    function: str
    _: KW_ONLY
    absolute: float = 0.0
    relative: float = 0.0

    def __post_init__(self) -> None:
        if self.function not in FUNCTIONS:
            raise ValueError(f"{self.function!r} is not one of {', '.join(FUNCTIONS)}")
        absolute = 0.0 if self.function in _SCALE_FREE else MAX_ABSOLUTE
        if not (0 <= self.absolute <= absolute and 0 <= self.relative <= MAX_RELATIVE):
            raise ValueError(
                f"{self!r} is past the ceiling: its absolute error may be from 0 to {absolute:g}, "
                f"and its relative error from 0 to {MAX_RELATIVE:g}"
            )

    def __str__(self) -> str:
        errors = {"absolute": self.absolute, "relative": self.relative}
        stated = " + ".join(f"{error:.2g} {name}" for name, error in errors.items() if error)
        return f"{self.function} within {stated or 0}"


@dataclass(frozen=True)
class Precision:
    """A step's numerics, from which its error bound is derived. The default is f32 throughout.

    `kind` is what the float operands are rounded to. `int8` is for a matmul: it scales each `block`
    of activations by its largest magnitude and rounds to the nearest of -127 to 127. `tf32` and
    `bf16` are since 1.1.
    """

    kind: Float | Literal["int8"] = "f32"
    block: int = 0
    _: KW_ONLY
    accumulator: Float = "f32"
    """Since 1.1. The type of its sums and its other arithmetic: f32, or the same as `kind`."""
    result: Float = "f32"
    """Since 1.1. What its results are rounded to before they are stored."""
    scale: Literal["f32", "f16"] = "f32"
    """Since 1.1. What an int8 matmul rounds its scales to, with each block's sum and each scaled
    weight. An f16 loses small blocks, and is no excuse for overflowing on large ones."""
    saturates: bool = False
    """Since 1.1. Whether the largest f16 may stand for any larger operand or result."""
    flushes: bool = True
    """Since 1.1. Whether a subnormal f16 may become zero. Those of the other types always may."""
    approximations: tuple[Approximation, ...] = ()
    """Since 1.1. The functions that it approximates, wherever an op uses them."""

    def __post_init__(self) -> None:
        floats = ", ".join(_FORMATS)
        blocks = (32, 64, 128, 256) if self.kind == "int8" else (0,) * (self.kind in _FORMATS)
        if self.block not in blocks:
            raise ValueError(
                f"a precision is {floats}, or int8 in blocks of 32, 64, 128 or 256, "
                f"not {self.kind!r} in blocks of {self.block!r}"
            )
        if self.result not in _FORMATS:
            raise ValueError(f"a result is one of {floats}, not {self.result!r}")
        if self.scale not in ("f32", "f16")[: 1 + (self.kind == "int8")]:
            raise ValueError(f"a scale is f32, or f16 for int8, not {self.scale!r} for {self.kind}")
        if self.accumulator not in {"f32", self.kind} - {"int8"}:
            raise ValueError(
                f"an accumulator is f32 or the operands' float type, "
                f"not {self.accumulator!r} for {self.kind}"
            )
        if len({each.function for each in self.approximations}) < len(self.approximations):
            raise ValueError(f"{self.approximations} has a function twice")
        object.__setattr__(self, "approximations", tuple(sorted(self.approximations)))

    def __str__(self) -> str:
        parts = [f"int8/{self.block}" if self.block else self.kind]
        parts += [f"{self.accumulator} sums"] * (self.accumulator != "f32")
        parts += [f"{self.scale} scales"] * (self.scale != "f32")
        parts += [f"{self.result} results"] * (self.result != "f32")
        parts += ["saturating"] * self.saturates + ["with subnormals"] * (not self.flushes)
        return ", ".join([*parts, *map(str, self.approximations)])

    @classmethod
    def loosest(cls, precisions: Iterable[Precision]) -> Precision:
        """Since 1.1. One with the coarsest types and the largest errors of any of these."""
        every = [cls(), *precisions]
        block = max(each.block for each in every)
        kind = _coarsest(each.kind for each in every if each.kind != "int8")
        narrow_sums = not block and any(each.accumulator != "f32" for each in every)
        return cls(
            "int8" if block else kind,
            block,
            accumulator=kind if narrow_sums else "f32",
            result=_coarsest(each.result for each in every),
            scale="f16" if any(each.scale == "f16" for each in every) else "f32",
            saturates=any(each.saturates for each in every),
            flushes=any(each.flushes for each in every[1:] or every),
            approximations=tuple(
                Approximation(
                    name,
                    absolute=max(each.approximation(name).absolute for each in every),
                    relative=max(each.approximation(name).relative for each in every),
                )
                for name in {x.function for each in every for x in each.approximations}
            ),
        )

    @property
    def narrow(self) -> bool:
        """Since 1.1. Whether it rounds to a float type that is narrower than f32."""
        return self.rounds_operands or self.result != "f32"

    @property
    def rounds_operands(self) -> bool:
        """Since 1.1. Whether `kind` is such a type."""
        return self.kind not in ("f32", "int8")

    @property
    def ulp(self) -> float:
        """Since 1.1. The relative error of one operation."""
        return _FORMATS[self.accumulator].ulp

    @property
    def tiny(self) -> float:
        """Since 1.1. What one operation may lose by underflow."""
        return self._underflow(self.accumulator)

    def ulps(self, count: float) -> float:
        """Since 1.1. `count` times `ulp`, up to the ceiling for narrow arithmetic."""
        return max(count * ULP, min(count * self.ulp, MAX_SUM_ERROR))

    def roundings(self, count: float) -> float:
        """Since 1.1. The relative error after `count` operations in a row, as in a sum."""
        return float(np.expm1(self.ulps(count)))

    def approximation(self, function: str) -> Approximation:
        """Since 1.1. Its entry for `function`, or one with no error."""
        found = (each for each in self.approximations if each.function == function)
        return next(found, None) or Approximation(function)

    def function_error(self, function: str, value: Array) -> Array | float:
        """Since 1.1. How far its approximation may move a `value` of `function`."""
        found = self.approximation(function)
        return found.absolute + found.relative * abs(value) if found.relative else found.absolute

    def operand_error(self, x: Array) -> Array:
        """Since 1.1. How far rounding to `kind` may move each element, if that is a float type."""
        if self.kind == "int8" or self.kind == "f32":
            return np.zeros_like(x)
        return self._rounding_error(x, self.kind)

    def result_error(self, x: Array, bound: Array | float = 0.0) -> Array:
        """Since 1.1. How far storing a result may move any value within `bound` of `x`."""
        error, least, most = np.zeros_like(x), abs(x) - bound, abs(x) + bound
        for type_ in {self.accumulator, self.result} - {"f32"}:
            flushed = np.minimum(most, self._underflow(type_)) * (least < _FORMATS[type_].tiny)
            error += np.maximum(self._rounding_error(most, type_), flushed)
        return error

    def saturation_error(self, magnitude: Array) -> Array | float:
        """Since 1.1. What a sum may lose by saturating, given the magnitudes of its terms."""
        if not (self.saturates and self.accumulator == "f16"):
            return 0.0
        return np.where(magnitude > _FORMATS["f16"].largest, magnitude, 0)

    def activation_error(self, x: Array) -> Array:
        """How far it may move each element of a matmul's first operand."""
        if self.kind == "int8":
            # This is half a quantization step, plus the rounding of the scale and of its inverse.
            top = self._block_max(x)
            error: Array = top * (0.5 / _INT8_MAX + 8 * ULP)
            if self.scale == "f16":
                step = top / _INT8_MAX
                lost = self._rounding_error(step, "f16", saturates=False)
                error += (abs(x) + error) * np.divide(lost, step, where=step > 0, out=lost)
            return error
        return self.operand_error(x)

    def weight_error(self, x: Array) -> Array:
        """How far it may move each element of a matmul's second operand."""
        return self._rounding_error(x, "f16") if self.scale == "f16" else self.operand_error(x)

    def product_error(self, a: Array, b: Array) -> Array:
        """A bound on the error of `a @ b.mT`, from the magnitudes of its terms."""
        terms = a.shape[-1]
        if self.kind == "f32":
            return self.sum_error(terms + 4, lambda a, b: a @ b.mT, a, b)
        error_a, error_b = self.activation_error(a), self.weight_error(b)
        size_a, size_b = abs(a) + error_a, abs(b) + error_b
        error = error_a @ size_b.mT + abs(a) @ error_b.mT
        flushed = terms * self.tiny
        if self.kind == "int8":
            # A kernel may add a block's offset apart from its quants, so that the two cancel,
            # and the product of two scales may flush before it meets the integers.
            size_b, flushed = 2 * self._block_max(b), flushed * (_INT8_MAX + 1) ** 2
        size = size_a @ size_b.mT
        if self.scale == "f16":  # A block's offset is multiplied by the rounded sum of the block.
            error += _FORMATS["f16"].ulp / 2 * size
        bound: Array = error + self.roundings(terms + 4) * size + flushed
        return bound + self.saturation_error(size)

    def sum_error(self, roundings: int, total: Callable[..., Array], *operands: Array) -> Array:
        """Since 1.1. A bound on the error of `total(*operands)`, which adds up their products.

        No term passes through more than this many `roundings`.
        """
        size = grown = total(*map(abs, operands))
        if self.rounds_operands:
            grown = total(*(abs(x) + self.operand_error(x) for x in operands))
        bound: Array = self.roundings(roundings) * grown + roundings * self.tiny
        return bound + (grown - size + self.saturation_error(grown)) if self.narrow else bound

    def _underflow(self, type_: Float) -> float:
        ulp, tiny, _ = _FORMATS[type_]
        return tiny * ulp if type_ == "f16" and not self.flushes else tiny

    def _rounding_error(self, x: Array, type_: Float, *, saturates: bool = True) -> Array:
        (ulp, tiny, largest), size = _FORMATS[type_], np.where(np.isinf(x), 0, abs(x))
        error = np.where(size < tiny, np.minimum(size, self._underflow(type_)), size * ulp)
        return np.maximum(error, size - largest) if self.saturates and saturates else error

    def _block_max(self, x: Array) -> Array:
        if not x.size:
            return x
        tops = np.maximum.reduceat(abs(x), np.arange(0, x.shape[-1], self.block), axis=-1)
        return np.repeat(tops, self.block, axis=-1)[..., : x.shape[-1]]


def _coarsest(types: Iterable[Float]) -> Float:
    return max(types, key=list(_FORMATS).index)
