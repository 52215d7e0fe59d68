"""Holds a result to the reference, within the op's bound."""

import numpy as np

from opdock import DType, dtypes
from opdock.backend import Array
from opdock_conformance.audit import ViolationError


def judge(
    name: str,
    dtype: DType,
    got: Array,
    expected: Array,
    bound: Array,
    *,
    least_normal: float,
    free_nans: bool,
) -> float:
    """The worst error as a share of its bound, or a `ViolationError` that says where it is past it.

    `got` must be what some value within `bound` of `expected` rounds to. Any value below
    `least_normal` may have been flushed to zero.
    """
    if dtype is dtypes.i32:
        _report(name, got != expected, got, expected, np.zeros(got.shape))
        return 0.0
    with np.errstate(all="ignore"):
        got, expected = got.astype(np.float64), expected.astype(np.float64)

        def rounded(x: Array) -> Array:
            return dtype.decode(dtype.encode(x)).astype(np.float64)

        subnormal = abs(expected) < least_normal + bound
        bound = np.broadcast_to(
            np.where(subnormal & (bound > 0), bound + least_normal, bound), got.shape
        )
        right = (rounded(expected - bound) <= got) & (got <= rounded(expected + bound))
        right |= subnormal & (got == 0)
        right &= np.isfinite(got) | ~np.isfinite(rounded(expected))  # No bound excuses an overflow.
        right |= np.isnan(expected) & (free_nans | np.isnan(got))
        _report(name, ~right, got, expected, bound)
        shares = abs(got - expected) / bound
        return float(shares[np.isfinite(shares)].max(initial=0))


def _report(name: str, wrong: Array, got: Array, expected: Array, bound: Array) -> None:
    if not wrong.any():
        return
    places = np.argwhere(wrong)
    first = tuple(places[0])
    allowed = f"at most {bound[first]:.3g} is allowed" if bound[first] else "it must be exact"
    region = ", ".join(
        f"{low}" if low == high else f"{low}:{high + 1}"
        for low, high in zip(places.min(axis=0), places.max(axis=0), strict=True)
    )
    raise ViolationError(
        f"{name}{list(map(int, first))} is {got[first]:.10g}, not {expected[first]:.10g}: "
        f"off by {abs(float(got[first]) - float(expected[first])):.3g}, where {allowed}\n"
        f"wrong: {len(places)} of {wrong.size} values, within {name}[{region}]"
    )
