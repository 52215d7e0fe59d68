"""Fused ops that normalize each row."""

import numpy as np

from opdock.dtypes import Array, f32
from opdock.ops.base import Rowwise
from opdock.ops.elementwise import DIVISION_ULPS, binary, unary
from opdock.ops.reductions import reduce
from opdock.precision import TINY, ULP, Precision, roundings
from opdock.tensor import Tensor

_SMALLEST_EPS = 1e-20
"""With an `eps` of at least this, squares that flush to zero make no difference."""


class _Norm(Rowwise):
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


def _scaling_error(width: int) -> float:
    """The relative error of scaling a row by its RMS.

    The root halves the error of the sum. The rest is the mean, rsqrt and two multiplications.
    """
    return roundings(width / 2 + 16)


class RmsNorm(_Norm):
    """`out = x / sqrt(mean(x^2) + eps) * weight` along the last axis of f32 [..., N].

    weight: f32 [N]. Without one, devices see a broadcast 1.
    """

    name = "rms_norm"

    def __call__(
        self, x: Tensor, weight: Tensor | None = None, *, eps: float, out: Tensor | None = None
    ) -> Tensor:
        inputs = [x, self._vector("weight", x, weight, 1.0)]
        return self.emit(inputs, f32, x.shape, out, eps=self.number("eps", eps, _SMALLEST_EPS))

    def reference(self, x: Array, weight: Array, *, eps: float) -> Array:
        result: Array = x / np.sqrt(_mean(x * x) + eps) * weight
        return result

    def bound(self, precision: Precision, x: Array, weight: Array, *, eps: float) -> Array:
        result = abs(self.reference(x, weight, eps=eps))
        return _scaling_error(x.shape[-1]) * result + TINY * abs(weight)

    def decompose(self, x: Tensor, weight: Tensor, *, eps: float, out: Tensor, **_: int) -> None:
        mean = reduce("sum", x * x) / x.shape[-1]
        binary("mul", x * unary("rsqrt", mean + eps), weight, out=out)


class LayerNorm(_Norm):
    """`out = rms_norm(x - mean(x), weight) + bias` along the last axis of f32 [..., N].

    weight, bias: f32 [N]. Without them, devices see a broadcast 1 and 0.

    The variance is of the centred values. `mean(x^2) - mean(x)^2` cancels, and is past the bound.
    """

    name = "layer_norm"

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
        drift = roundings(width + DIVISION_ULPS) * _mean(abs(x)) + ULP * centred + TINY
        # The deviation is a norm, so it moves by at most the norm of the centring errors.
        deviation = np.sqrt(_mean(centred**2) + eps)
        least = np.maximum(deviation - np.sqrt(_mean(drift**2)), np.sqrt(eps))
        most = (centred + drift) / least * (1 + _scaling_error(width))
        bound: Array = (most - centred / deviation + TINY) * abs(weight) + ULP * (
            most * abs(weight) + abs(bias)
        )
        return bound

    def decompose(
        self, x: Tensor, weight: Tensor, bias: Tensor, *, eps: float, out: Tensor, **_: int
    ) -> None:
        centred = x - reduce("sum", x) / x.shape[-1]
        binary("add", rms_norm(centred, weight, eps=eps), bias, out=out)


rms_norm = RmsNorm()
layer_norm = LayerNorm()
