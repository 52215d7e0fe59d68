"""The search for the scales of a block-quantized type.

Each group of 16 or 32 values is a column here, so that NumPy works on all groups at once. A scale
is found by rounding at several trial steps, and fitting each result by weighted least squares.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from opdock.dtypes import Array

Rounding = Callable[[Array], Array]
"""Moves each value to the nearest level of a type, perhaps in place."""


class Groups(NamedTuple):
    values: Array
    """`[group size, groups]`, with each group scaled to a largest magnitude of 1."""
    weights: Array
    """How much each value's squared error counts. A model feels that of a large one more."""
    magnitudes: Array
    """What each group was divided by."""


def groups_of(values: Array, size: int) -> Groups:
    columns = np.ascontiguousarray(values.reshape(-1, size).T)
    magnitudes = np.abs(columns).max(axis=0)
    magnitudes[magnitudes < np.finfo(np.float32).tiny] = 1
    columns = columns / magnitudes
    typical = np.sqrt(_dot(columns, columns) / size)
    return Groups(columns, np.abs(columns) + typical, magnitudes)


def between(lowest: int, highest: int) -> Rounding:
    """Rounding to the whole numbers of a range."""
    return lambda values: np.rint(values, out=values).clip(lowest, highest, out=values)


def best_scales(groups: Groups, rounding: Rounding, reaches: Iterable[float]) -> Array:
    """Each group's scale. A trial puts its largest value at one of `reaches`, among the levels."""
    values, weights, magnitudes = groups
    signs = np.where(values.max(axis=0) >= -values.min(axis=0), np.float32(1), np.float32(-1))
    weighted, gains, scales = weights * values, np.zeros_like(signs), np.zeros_like(signs)
    for reach in reaches:
        levels = rounding(values * (signs * np.float32(reach)))
        along = _dot(weighted, levels)
        scale = along * reciprocal(_dot(weights, np.square(levels, out=levels)))
        gain = scale * along  # What the fit takes off the error.
        scales, gains = np.where(gain > gains, scale, scales), np.maximum(gain, gains)
    return np.asarray(scales * magnitudes)


def best_lines(groups: Groups, highest: int, reaches: Iterable[float]) -> tuple[Array, Array]:
    """Each group's `scale` and `minimum`, for `scale * level - minimum`. Neither is negative."""
    values, weights, magnitudes = groups
    above = values - np.minimum(values.min(axis=0), 0)
    above *= reciprocal(above.max(axis=0))
    count, total, rounding = weights.sum(axis=0), _dot(weights, values), between(0, highest)
    scales, minima, gains = (np.zeros_like(count) for _ in range(3))
    for reach in reaches:
        levels = rounding(above * np.float32(reach))
        weighted = weights * levels
        first, second, along = weighted.sum(axis=0), _dot(weighted, levels), _dot(weighted, values)
        spread = count * second - first * first
        slope = (count * along - first * total) * reciprocal(spread) * (spread > count * 1e-3)
        minimum = np.maximum((slope * first - total) * reciprocal(count), 0)
        scale = np.maximum((along + minimum * first) * reciprocal(second), 0)
        gain = scale * along - minimum * total
        better = gain > gains
        scales, minima = np.where(better, scale, scales), np.where(better, minimum, minima)
        gains = np.maximum(gain, gains)
    return scales * magnitudes, minima * magnitudes


class Coded(NamedTuple):
    """The groups' scales or minima, as small whole numbers times one f16 for each block."""

    unit: Array
    """`[blocks, 1]`"""
    codes: Array
    """`[blocks, groups in a block]`"""
    lowest: int
    highest: int

    def moved(self, steps: int | Array) -> "Coded":
        return self._replace(codes=(self.codes + steps).clip(self.lowest, self.highest))

    def decoded(self) -> Array:
        return np.asarray(self.unit.astype(np.float32) * self.codes).reshape(-1)


def coded(scales: Array, per_block: int, lowest: int, highest: int) -> Coded:
    """Each block's largest scale gets the code that is furthest from 0."""
    rows = scales.reshape(-1, per_block)
    largest = np.take_along_axis(rows, np.abs(rows).argmax(axis=1, keepdims=True), axis=1)
    unit = (largest / (lowest or highest)).astype(np.float16)
    codes = between(lowest, highest)(rows * reciprocal(unit.astype(np.float32)))
    return Coded(unit, codes, lowest, highest)


def refined(groups: Groups, rounding: Rounding, *parts: Coded) -> tuple[Sequence[Coded], Array]:
    """The best codes next to these, for a scale and any minimum, and the levels with them."""
    moves = np.array([*itertools.product((0, -1, 1), repeat=len(parts))], np.float32)
    trials = (
        [x.moved(step).decoded() for x, step in zip(parts, move, strict=True)] for move in moves
    )
    best = moves[np.argmin([_error(groups, rounding, *trial) for trial in trials], axis=0)]
    chosen = [x.moved(best[:, at].reshape(x.codes.shape)) for at, x in enumerate(parts)]
    return chosen, levels_at(groups, rounding, *(x.decoded() for x in chosen))


def levels_at(groups: Groups, rounding: Rounding, scales: Array, *minima: Array) -> Array:
    """Each value's level, as `[groups, group size]`."""
    return rounding(_shifted(groups, *minima) * reciprocal(scales / groups.magnitudes)).T


def reciprocal(values: Array) -> Array:
    """0 stands in for the reciprocal of 0."""
    return np.asarray(np.divide(1, values, out=np.zeros_like(values), where=abs(values) > 1e-30))


def _error(groups: Groups, rounding: Rounding, scales: Array, *minima: Array) -> Array:
    shifted, scales = _shifted(groups, *minima), scales / groups.magnitudes
    errors = rounding(shifted * reciprocal(scales))
    errors *= scales
    errors -= shifted
    return _dot(groups.weights, np.square(errors, out=errors))


def _shifted(groups: Groups, minima: Array | None = None) -> Array:
    return groups.values if minima is None else groups.values + minima / groups.magnitudes


def _dot(first: Array, second: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->j", first, second))
