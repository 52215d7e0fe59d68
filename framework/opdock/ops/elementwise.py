"""Primitives that map elements one by one. The builder broadcasts, so devices see equal shapes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from opdock.dtypes import Array, f32, i32
from opdock.ops.base import Elementwise, on_rounded
from opdock.precision import Precision
from opdock.tensor import Tensor

DIVISION_ULPS = 3
TANH_ULPS = 8
"""The error of tanh is in ULPs of 1, and not of the result, because drivers build it from exp."""

# Abramowitz and Stegun's 7.1.26: for x >= 0, erfc(x) is within 1.5e-7 of exp(-x^2) times a
# polynomial in t = 1 / (1 + stretch * x). The terms are those of t^5 down to t.
_ERFC_STRETCH = 0.3275911
_ERFC_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def exp_ulps(x: Array) -> Array:
    """Fast exponentials round `x * log2(e)` first, so that their error grows with `x`."""
    return 4 + 2 * abs(x)


class Function(NamedTuple):
    value: Callable[[Array], Array]
    ulps: Callable[[Array, Array], Array | float]
    """The absolute error in ULPs of 1, given the argument and the value."""
    inherited: Callable[[Precision, Array], Array | float] = lambda precision, x: 0
    """What it adds to that from the functions that it is composed of."""


def _sigmoid(x: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-x))
    return result


def _gelu(x: Array) -> Array:
    result: Array = x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
    return result


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.flat), np.float64, x.size).reshape(x.shape)


def _erf_ulps(x: Array, y: Array) -> Array:
    """OpenCL allows 16 ULPs of the result, and CUDA 2. The polynomial loses up to 32 of erfc.

    Those are 14 through `t`, 10 from its terms and their roundings, 5 from the exponential and its
    product, and 3 from the formula and the last subtraction, which do not shrink with erfc.
    """
    ulps: Array = 16 * abs(y) + 32 * (1 - abs(y))
    return ulps


def _sigmoid_ulps(x: Array, y: Array) -> Array:
    ulps: Array = y * (exp_ulps(x) + 1 + DIVISION_ULPS)
    return ulps


def _silu_inherited(precision: Precision, x: Array) -> Array:
    error: Array = abs(x) * (2 * precision.tiny + precision.function_error("sigmoid", _sigmoid(x)))
    return error


def _gelu_inherited(precision: Precision, x: Array) -> Array:
    """It is `x` times a sigmoid, or half of `x` times 1 plus a tanh. Neither is past 1."""
    errors = (precision.function_error(name, np.ones(1)) for name in ("sigmoid", "tanh"))
    error: Array = abs(x) * sum(errors)
    return error


class Unary(Elementwise):
    """`out = kind(x)` on f32. `gelu` is the tanh form."""

    name = "unary"
    primitive = True
    additions: ClassVar = {("kind", "erf"): (1, 1)}
    narrow_since = (1, 1)
    in_place = (0,)

    # The allowances admit what Vulkan, OpenCL and CUDA promise, and the usual ways to compose it.
    _functions: ClassVar[dict[str, Function]] = {
        "neg": Function(np.negative, lambda x, y: 0),
        "abs": Function(np.abs, lambda x, y: 0),
        "relu": Function(lambda x: np.maximum(x, 0), lambda x, y: 0),
        "sqrt": Function(np.sqrt, lambda x, y: 5 * y),
        "rsqrt": Function(lambda x: 1 / np.sqrt(x), lambda x, y: (5 + DIVISION_ULPS) * y),
        "exp": Function(np.exp, lambda x, y: exp_ulps(x) * y),
        "log": Function(np.log, lambda x, y: 4 + 4 * abs(y)),
        "tanh": Function(np.tanh, lambda x, y: np.full_like(x, TANH_ULPS)),
        # A divisor too large for its reciprocal to be a normal number may give zero.
        "sigmoid": Function(_sigmoid, _sigmoid_ulps, lambda precision, x: 2 * precision.tiny),
        "silu": Function(
            lambda x: x * _sigmoid(x),
            lambda x, y: abs(x) * _sigmoid_ulps(x, _sigmoid(x)) + abs(y),
            _silu_inherited,
        ),
        "gelu": Function(_gelu, lambda x, y: TANH_ULPS * abs(x) + 4 * abs(y), _gelu_inherited),
        "softplus": Function(lambda x: np.logaddexp(x, 0), lambda x, y: 8 + 8 * y),
        "erf": Function(_erf, _erf_ulps),
    }
    kinds = tuple(_functions)
    choices: ClassVar = {"kind": kinds}

    def __call__(self, kind: str, x: Tensor, *, out: Tensor | None = None) -> Tensor:
        self.operand("x", x, f32)
        return self.emit([x], f32, x.shape, out, kind=self.choice("kind", kind, self.kinds))

    def reference(self, x: Array, *, kind: str) -> Array:
        return self._functions[kind].value(x)

    def bound(self, precision: Precision, x: Array, *, kind: str) -> Array:
        error = partial(self.error, precision, kind=kind)
        return on_rounded(precision, self._functions[kind].value, error, x)

    def error(self, precision: Precision, x: Array, *, kind: str) -> Array:
        """`bound` for an operand that is not rounded."""
        function, y = self._functions[kind], self.reference(x, kind=kind)
        error = np.asarray(function.ulps(x, y) * precision.ulp + function.inherited(precision, x))
        if any(each.function == kind for each in precision.approximations):
            # A mask relies on `exp(-inf)` being zero.
            error = error + np.where(np.isfinite(x), precision.function_error(kind, y), 0)
        return error

    def decompose(self, x: Tensor, *, kind: str, out: Tensor, tile_bytes: int) -> None:
        assert kind == "erf", "every interface has the other kinds"
        size = self("abs", x)
        t = 1 / (size * _ERFC_STRETCH + 1)
        series = t * _ERFC_TERMS[0]
        for term in _ERFC_TERMS[1:]:
            series = (series + term) * t
        erfc = series * self("exp", size * self("neg", size))
        where(binary("lt", x, 0), erfc - 1, 1 - erfc, out=out)


class _Broadcasting(Elementwise):
    primitive = True

    def _pair(self, a: Tensor | float, b: Tensor | float) -> tuple[Tensor, Tensor]:
        """Two operands of one type, f32 or i32. A number takes the other's type."""
        known = self.operand("an operand", a if isinstance(a, Tensor) else b, f32, i32)

        def lift(x: Tensor | float) -> Tensor:
            if isinstance(x, Tensor) or not isinstance(x, int | float | np.number):
                return self.operand(f"an operand beside {known}", x, known.dtype)
            if known.dtype is i32:
                self.count(f"a number beside {known}", x, -(2**31), 2**31 - 1)  # type: ignore[arg-type]
            return known.graph.constant(x, known.dtype)

        return lift(a), lift(b)

    def _broadcast_all(self, *operands: Tensor) -> list[Tensor]:
        shape = self._common_shape(*(x.shape for x in operands))
        return [x.broadcast_to(*shape) for x in operands]


class Binary(_Broadcasting):
    """`out = kind(a, b)` on two f32 or two i32 operands.

    Comparisons give i32 zeros and ones, and are exact in any precision. Integers wrap around and
    have no `div`.
    """

    name = "binary"
    narrow_since = (1, 1)
    in_place = (0, 1)

    _functions: ClassVar[dict[str, np.ufunc]] = {
        "add": np.add,
        "sub": np.subtract,
        "mul": np.multiply,
        "div": np.divide,
        "max": np.maximum,
        "min": np.minimum,
        "eq": np.equal,
        "lt": np.less,
        "le": np.less_equal,
    }
    kinds = tuple(_functions)
    choices: ClassVar = {"kind": kinds}
    comparisons = ("eq", "lt", "le")

    def __call__(
        self, kind: str, a: Tensor | float, b: Tensor | float, *, out: Tensor | None = None
    ) -> Tensor:
        self.choice("kind", kind, self.kinds)
        a, b = self._broadcast_all(*self._pair(a, b))
        if kind == "div" and a.dtype is i32:
            self.fail("div takes f32, not i32")
        dtype = i32 if kind in self.comparisons else a.dtype
        return self.emit([a, b], dtype, a.shape, out, kind=kind)

    def reference(self, a: Array, b: Array, *, kind: str) -> Array:
        result: Array = self._functions[kind](a, b)
        return result if result.dtype.kind == "f" else result.astype(np.int32)

    def bound(self, precision: Precision, a: Array, b: Array, *, kind: str) -> Array | float:
        if a.dtype.kind != "f" or kind in self.comparisons:
            return 0.0
        value = self._functions[kind]
        relative = precision.ulp * {"add": 1, "sub": 1, "mul": 1, "div": DIVISION_ULPS}.get(kind, 0)
        relative += precision.approximation("reciprocal").relative * (kind == "div")
        return on_rounded(precision, value, lambda a, b: relative * abs(value(a, b)), a, b)

    def is_linear(self, partial: Sequence[bool], /, **attrs: Any) -> bool:
        if attrs["kind"] == "mul":
            return sum(partial) == 1
        return attrs["kind"] in ("add", "sub") and all(partial)


class Where(_Broadcasting):
    """`out = a` where the i32 `condition` is not zero, else `b`. The other value may be NaN."""

    name = "where"
    in_place = (0, 1, 2)

    def __call__(
        self, condition: Tensor, a: Tensor | float, b: Tensor | float, *, out: Tensor | None = None
    ) -> Tensor:
        condition, a, b = self._broadcast_all(
            self.operand("condition", condition, i32), *self._pair(a, b)
        )
        return self.emit([condition, a, b], a.dtype, a.shape, out)

    def reference(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, a, b)


unary = Unary()
binary = Binary()
where = Where()
