"""Choosing among a backend's kernels by timing them on the device."""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from opdock.disk_cache import DiskCache
from opdock.errors import OutOfMemoryError
from opdock.interface import DeviceInfo

Candidate = TypeVar("Candidate")

_MOST_ROUNDS = 5
_NOISE = 0.03
"""Times that differ by less than this share count as equal."""


class Tuner:
    """Since 1.1. Picks the fastest of a few kernels, and remembers it in a `DiskCache`.

    A choice holds for the device's `description`, `driver` and `features`, and for `source`, which
    is the kernels' code. The candidates should give the same bits, or else results would depend on
    a timing.
    """

    def __init__(self, info: DeviceInfo, source: bytes, *, seconds: float = 0.1) -> None:
        digest = hashlib.sha256(source).hexdigest()
        self._identity = info.description, info.driver, info.features, digest
        self._seconds = seconds
        self._disk = DiskCache("tuning")
        self._choices: dict[str, int] = {}

    def choose(
        self,
        shape_class: str,
        candidates: Sequence[Candidate],
        measure: Callable[[Candidate], float],
    ) -> Candidate:
        """The candidate that is fastest for `shape_class`, or the earliest within 3% of it.

        `measure` runs one once and gives the seconds that it took. It is called only if no choice
        is remembered: once for each candidate to warm up, and then for each in turn, for five
        rounds or until they have taken `seconds`. If it raises `OutOfMemoryError`, the first
        candidate serves until this tuner is gone. Each candidate's `repr` is part of the key.
        """
        if not candidates:
            raise ValueError(f"there is no candidate to choose for {shape_class!r}")
        if len(candidates) == 1:
            return candidates[0]
        key = repr((*self._identity, shape_class, *candidates))
        if key not in self._choices:
            if (stored := self._disk.load(key)) is not None:
                self._choices[key] = int(stored)
            else:
                try:
                    self._choices[key] = self._fastest(candidates, measure)
                except OutOfMemoryError:
                    self._choices[key] = 0
                else:
                    self._disk.store(key, str(self._choices[key]).encode())
        return candidates[self._choices[key]]

    def _fastest(
        self, candidates: Sequence[Candidate], measure: Callable[[Candidate], float]
    ) -> int:
        for candidate in candidates:
            measure(candidate)
        # Taking turns shares out a change of the clock rate. Other work only ever adds to a time.
        least, spent = [math.inf] * len(candidates), 0.0
        for _ in range(_MOST_ROUNDS):
            times = [measure(candidate) for candidate in candidates]
            least = list(map(min, least, times))
            if (spent := spent + sum(times)) >= self._seconds:
                break
        return next(at for at, time in enumerate(least) if time <= min(least) * (1 + _NOISE))
