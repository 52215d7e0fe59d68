"""Fused ops that map each row to a row: softmax, gates and rotations."""

from functools import partial
from typing import Any, ClassVar

import numpy as np

from opdock.dtypes import Array, f32
from opdock.ops.base import Elementwise, Op, Rowwise, on_rounded
from opdock.ops.elementwise import DIVISION_ULPS, binary, exp_ulps, unary, where
from opdock.ops.movement import copy
from opdock.ops.reductions import reduce
from opdock.ops.sharding import Sharding
from opdock.precision import MAX_SUM_ERROR, TINY, Precision
from opdock.tensor import Tensor

LOWEST = float(np.finfo(np.float32).min)
"""Stands in for the maximum of a wholly masked row, where -inf - -inf would be NaN."""

_APPROXIMATED_EXPS = 4
"""A ceiling on how many approximated factors an online softmax may give one term."""


def softmax_weights(x: Array) -> Array:
    powers = np.exp(x - x.max(axis=-1, keepdims=True, initial=LOWEST))
    weights: Array = powers / np.maximum(powers.sum(axis=-1, keepdims=True), 1)
    return weights


def softmax_shift(top: Tensor) -> Tensor:
    """What to subtract from rows with these maxima. `LOWEST` would be -inf again in bf16."""
    return where(binary("eq", top, -np.inf), 0.0, top)


def softmax_range(precision: Precision, x: Array, moved: Array | float) -> tuple[Array, Array]:
    """The least and most that each weight can be before the division, if scores are `moved`."""
    error = moved + _term_error(precision, x)
    top = (x + error).max(axis=-1, keepdims=True, initial=LOWEST)
    low, high = np.exp(x - error - top), np.exp(x + error - top)
    others_low = low.sum(-1, keepdims=True) - low
    others_high = high.sum(-1, keepdims=True) * (1 + 1e-15) - high
    if (absolute := precision.approximation("exp").absolute + precision.tiny) > TINY:
        # Against the largest term, which is at most 1 here, each may be off by this much more.
        together = min(x.shape[-1] * absolute, MAX_SUM_ERROR)
        low, high = np.maximum(low - absolute, 0), high + absolute * np.isfinite(x)
        others_low, others_high = np.maximum(others_low - together, 0), others_high + together
    least, most = low + others_high, high + others_low
    return np.where(least > 0, low / least, 0), np.where(most > 0, high / most, np.isfinite(x))


def _term_error(precision: Precision, x: Array) -> Array:
    """The relative error of each `exp(x - max)` in the sum, even if every term raises the max."""
    terms = x.shape[-1]
    below = np.where(np.isfinite(x), x.max(axis=-1, keepdims=True, initial=LOWEST) - x, 0)
    rescales = precision.ulps(terms * (float(exp_ulps(np.zeros(()))) + 2))
    approximated = min(terms, _APPROXIMATED_EXPS) * precision.approximation("exp").relative
    error: Array = (below + exp_ulps(below)) * precision.ulp + (rescales - np.log1p(-approximated))
    return error


class Softmax(Rowwise):
    """Softmax along the last axis of f32 [..., N]. -inf masks; a wholly masked row gives zeros.

    Subtract the maximum before scaling by log2(e). The other order cancels, and is past the bound.
    """

    name = "softmax"
    flops_per_element = 5
    narrow_since = (1, 1)
    in_place = (0,)

    def __call__(self, x: Tensor, *, out: Tensor | None = None) -> Tensor:
        return self.emit([self.operand("x", x, f32)], f32, x.shape, out)

    def reference(self, x: Array) -> Array:
        return softmax_weights(x)

    def bound(self, precision: Precision, x: Array) -> Array:
        weights = softmax_weights(x)
        of_division = (DIVISION_ULPS + 1) * precision.ulp
        if precision.rounds_operands or precision.approximations:
            low, high = softmax_range(precision, x, precision.operand_error(x))
            of_division += precision.approximation("reciprocal").relative
            return np.asarray(np.maximum(high - weights, weights - low) + of_division * high)
        # In f32 the errors are small enough to add, which is quicker.
        error = _term_error(precision, x)
        of_sum = (weights * error).sum(-1, keepdims=True)
        return np.asarray(weights * np.expm1(error + of_sum + of_division))

    def decompose(self, x: Tensor, *, out: Tensor, **_: int) -> None:
        powers = unary("exp", x - softmax_shift(reduce("max", x)))
        # The largest power is 1, so only a wholly masked row sums to less than a half.
        binary("div", powers, binary("max", reduce("sum", powers), 0.5), out=out)


class Glu(Elementwise):
    """`out = kind(gate) * up`, on f32 operands of one shape."""

    name = "glu"
    flops_per_element = 2
    narrow_since = (1, 1)
    in_place = (0, 1)
    kinds = ("silu", "gelu", "sigmoid", "relu")
    choices: ClassVar = {"kind": kinds}

    def __call__(self, kind: str, gate: Tensor, up: Tensor, *, out: Tensor | None = None) -> Tensor:
        if self.operand("gate", gate, f32).shape != self.operand("up", up, f32).shape:
            self.fail(f"gate is {gate} but up is {up}")
        return self.emit([gate, up], f32, up.shape, out, kind=self.choice("kind", kind, self.kinds))

    def reference(self, gate: Array, up: Array, *, kind: str) -> Array:
        return unary.reference(gate, kind=kind) * up

    def bound(self, precision: Precision, gate: Array, up: Array, *, kind: str) -> Array:
        value = partial(self.reference, kind=kind)

        def error(gate: Array, up: Array) -> Array:
            of_gate = unary.error(precision, gate, kind=kind) + precision.tiny
            return np.asarray(of_gate * abs(up) + precision.ulp * abs(value(gate, up)))

        return on_rounded(precision, value, error, gate, up)

    def decompose(self, gate: Tensor, up: Tensor, *, kind: str, out: Tensor, **_: int) -> None:
        binary("mul", unary(kind, gate), up, out=out)


class Rope(Op):
    """Rotate pairs within each head: `(a, b)` becomes `(a cos - b sin, a sin + b cos)`.

    x: f32 [T, H, D]; cos, sin: f32 [T, R] with 2R <= D. Pair i is `(2i, 2i + 1)` if `pairs` is
    `adjacent`, and `(i, i + R)` if it is `halves`. Elements from 2R on are copied. The angles are
    data, so every frequency scaling is this one op, and no kernel takes the sine of a large number.
    """

    name = "rope"
    flops_per_element = 3
    narrow_since = (1, 1)
    in_place = (0,)
    pairings = ("adjacent", "halves")
    choices: ClassVar = {"pairs": pairings}

    def __call__(
        self, x: Tensor, cos: Tensor, sin: Tensor, *, pairs: str, out: Tensor | None = None
    ) -> Tensor:
        tokens, _, width = self.operand("x", x, f32, ranks=(3,)).shape
        self.operand("cos", cos, f32, ranks=(2,))
        if self.operand("sin", sin, f32).shape != cos.shape:
            self.fail(f"cos is {cos} but sin is {sin}")
        if cos.shape[0] != tokens or 2 * cos.shape[1] > width:
            self.fail(f"angles {cos} do not fit x {x}: expected [{tokens}, at most {width // 2}]")
        pairs = self.choice("pairs", pairs, self.pairings)
        return self.emit([x, cos, sin], f32, x.shape, out, pairs=pairs)

    def reference(self, x: Array, cos: Array, sin: Array, *, pairs: str) -> Array:
        first, second = _members(pairs, cos.shape[1])
        a, b, cos, sin, out = x[..., first], x[..., second], cos[:, None], sin[:, None], x.copy()
        out[..., first], out[..., second] = a * cos - b * sin, a * sin + b * cos
        return out

    def bound(self, precision: Precision, x: Array, cos: Array, sin: Array, *, pairs: str) -> Array:
        first, second = _members(pairs, cos.shape[1])
        a, b, cos, sin = x[..., first], x[..., second], cos[:, None], sin[:, None]
        bound = precision.operand_error(x)
        for members, turn in (first, (cos, sin)), (second, (sin, cos)):
            bound[..., members] = precision.sum_error(
                2, lambda a, b, p, q: a * p + b * q, a, b, *turn
            )
        return bound

    def decompose(
        self, x: Tensor, cos: Tensor, sin: Tensor, *, pairs: str, out: Tensor, **_: int
    ) -> None:
        first, second = _members(pairs, cos.shape[1])
        unrotated = slice(2 * cos.shape[1], None)
        a, b, cos, sin = x[..., first], x[..., second], cos[:, None], sin[:, None]
        a_cos, b_sin, a_sin, b_cos = a * cos, b * sin, a * sin, b * cos
        binary("sub", a_cos, b_sin, out=out[..., first])
        binary("add", a_sin, b_cos, out=out[..., second])
        if not out._same_view(x):
            copy(x[..., unrotated], out=out[..., unrotated])

    def sharding(self, axis: int, /, *_: Tensor, **__: Any) -> Sharding:
        """Shard by heads."""
        return Sharding([1, None, None], 1)


def _members(pairs: str, count: int) -> tuple[slice, slice]:
    if pairs == "adjacent":
        return slice(0, 2 * count, 2), slice(1, 2 * count, 2)
    return slice(0, count), slice(count, 2 * count)


softmax = Softmax()
glu = Glu()
rope = Rope()
