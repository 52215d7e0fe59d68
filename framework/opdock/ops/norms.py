"""Fused ops that normalize each row."""

import numpy as np

from opdock.dtypes import Array, f32
from opdock.ops.base import Rowwise
from opdock.ops.elementwise import DIVISION_ULPS, binary, unary
from opdock.ops.reductions import reduce
from opdock.precision import MAX_SUM_ERROR, TINY, Precision
from opdock.tensor import Tensor

_SMALLEST_EPS = 1e-20
"""With an `eps` of at least this, squares that flush to zero make no difference."""


class _Norm(Rowwise):
    narrow_since = (1, 1)
    parts_overflow_f16 = True
    in_place = (0,)

    def _vector(self, name: str, x: Tensor, given: Tensor | None, default: float) -> Tensor:
        row = self.operand("x", x, f32).shape[-1:]
        vector = x.graph.constant(default).broadcast_to(*row) if given is None else given
        if self.operand(name, vector, f32).shape != row:
            self.fail(f"{name} {vector} does not match the rows of {x}")
        return vector


def _mean(x: Array) -> Array:
    mean: Array = x.sum(axis=-1, keepdims=True) / x.shape[-1]
    return mean


def _scaling_error(precision: Precision, width: int) -> float:
    """The relative error of scaling a row by its RMS.

    The root halves the error of the sum. The rest is the mean, rsqrt and two multiplications.
    """
    rsqrt, sqrt, divide = (
        precision.approximation(x).relative for x in ("rsqrt", "sqrt", "reciprocal")
    )
    approximated = max(rsqrt, sqrt + divide) + divide / 2
    return (1 + precision.roundings(width / 2 + 16)) / (1 - approximated) - 1


def _scaled_range(
    precision: Precision, size: Array, drift: Array, weight: Array, eps: float
) -> tuple[Array, Array]:
    """The magnitudes of a scaled and weighted row, and the most that they can be.

    `size` has the row's own magnitudes, each of which may be off by its `drift`.
    """
    # The deviation is a norm, so it moves by at most the norm of the drift.
    deviation, most = np.sqrt(_mean(size**2) + eps), size + drift
    least = np.maximum(deviation - np.sqrt(_mean(drift**2)), np.sqrt(eps))
    # Squares that underflow may take no more than the ceiling allows, so f16 needs a scaled row.
    least = np.sqrt(np.maximum(least**2 - 3 * precision.tiny, least**2 * (1 - MAX_SUM_ERROR)))
    most = most / least * (1 + _scaling_error(precision, size.shape[-1])) + precision.tiny
    return size / deviation * abs(weight), most * (abs(weight) + precision.operand_error(weight))


class RmsNorm(_Norm):
    """`out = x / sqrt(mean(x^2) + eps) * weight` along the last axis of f32 [..., N].

    weight: f32 [N]. Without one, devices see a broadcast 1.
    """

    name = "rms_norm"
    flops_per_element = 4

    def __call__(
        self, x: Tensor, weight: Tensor | None = None, *, eps: float, out: Tensor | None = None
    ) -> Tensor:
        inputs = [x, self._vector("weight", x, weight, 1.0)]
        return self.emit(inputs, f32, x.shape, out, eps=self.number("eps", eps, _SMALLEST_EPS))

    def reference(self, x: Array, weight: Array, *, eps: float) -> Array:
        result: Array = x / np.sqrt(_mean(x * x) + eps) * weight
        return result

    def bound(self, precision: Precision, x: Array, weight: Array, *, eps: float) -> Array:
        if precision.rounds_operands:
            exact, most = _scaled_range(precision, abs(x), precision.operand_error(x), weight, eps)
            return most - exact
        result = abs(self.reference(x, weight, eps=eps))
        return _scaling_error(precision, x.shape[-1]) * result + TINY * abs(weight)

    def decompose(self, x: Tensor, weight: Tensor, *, eps: float, out: Tensor, **_: int) -> None:
        mean = reduce("sum", x * x) / x.shape[-1]
        binary("mul", x * unary("rsqrt", mean + eps), weight, out=out)


class LayerNorm(_Norm):
    """`out = rms_norm(x - mean(x), weight) + bias` along the last axis of f32 [..., N].

    weight, bias: f32 [N]. Without them, devices see a broadcast 1 and 0.

    The variance is of the centred values. `mean(x^2) - mean(x)^2` cancels, and is past the bound.
    """

    name = "layer_norm"
    flops_per_element = 7

    def __call__(
        self,
        x: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        eps: float,
        out: Tensor | None = None,
    ) -> Tensor:
        inputs = [x, self._vector("weight", x, weight, 1.0), self._vector("bias", x, bias, 0.0)]
        return self.emit(inputs, f32, x.shape, out, eps=self.number("eps", eps, _SMALLEST_EPS))

    def reference(self, x: Array, weight: Array, bias: Array, *, eps: float) -> Array:
        return rms_norm.reference(x - _mean(x), weight, eps=eps) + bias

    def bound(
        self, precision: Precision, x: Array, weight: Array, bias: Array, *, eps: float
    ) -> Array:
        width, centred = x.shape[-1], abs(x - _mean(x))
        of_mean = precision.roundings(width + DIVISION_ULPS)
        of_mean += precision.approximation("reciprocal").relative
        drift = of_mean * _mean(abs(x)) + precision.ulp * centred + precision.tiny
        if precision.rounds_operands:
            moved = precision.operand_error(x)
            drift = drift + moved + _mean(moved)
        exact, most = _scaled_range(precision, centred, drift, weight, eps)
        of_bias = precision.ulp * (most + abs(bias)) + precision.operand_error(bias)
        bound: Array = most - exact + of_bias
        return bound

    def decompose(
        self, x: Tensor, weight: Tensor, bias: Tensor, *, eps: float, out: Tensor, **_: int
    ) -> None:
        centred = x - reduce("sum", x) / x.shape[-1]
        binary("add", rms_norm(centred, weight, eps=eps), bias, out=out)


rms_norm = RmsNorm()
layer_norm = LayerNorm()
