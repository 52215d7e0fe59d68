"""A key: the string from which all the choices of one case follow."""

import random
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

SIMPLEST = ""
"""The key for which every choice is the first."""


class ListError(Exception):
    """A case has a list, whose length only Hypothesis can draw as its shrinker expects."""


class KeyedChoices:
    """Makes each choice at random, and leaves the odds to the strategies."""

    def __init__(self, key: str) -> None:
        self._key = key
        self.restart("")

    def restart(self, name: str) -> None:
        self.fraction: Callable[[], float] = (
            float if self._key == SIMPLEST else random.Random(f"{self._key} {name}").random
        )
        """Gives the place of each choice within its range, from 0 up to 1."""

    def integer(self, low: int, high: int) -> int:
        return low + int(self.fraction() * (high - low + 1))

    def several(self, draw_one: Callable[[], T], most: int) -> list[T]:
        raise ListError
