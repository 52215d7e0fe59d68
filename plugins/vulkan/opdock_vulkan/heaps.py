"""Which of a device's memory types suit each use, and how much of them is free."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from opdock.backend import Purpose

# VkMemoryPropertyFlagBits
LOCAL, VISIBLE, COHERENT, CACHED = 1, 2, 4, 8
MAPPABLE = VISIBLE | COHERENT
"""Every device has such a type, so nothing is ever flushed or invalidated."""

Use: TypeAlias = Purpose | Literal["arguments", "staging"]


@dataclass(frozen=True)
class MemoryType:
    index: int
    heap: int
    flags: int


@dataclass(frozen=True)
class Heaps:
    types: Sequence[MemoryType]
    sizes: Sequence[int]
    integrated: bool

    @functools.cached_property
    def unified(self) -> bool:
        """Whether it works on mapped memory, with no staging. A large carve-out may not map."""
        mappable = (self.sizes[x.heap] for x in self.types if x.flags & MAPPABLE == MAPPABLE)
        return self.integrated and max(mappable) == max(self.sizes)

    def choices(self, use: Use) -> list[MemoryType]:
        """The types to try, best first. Lazy, protected and uncached ones are left out."""
        needed, liked, disliked = self._wishes(use)
        plain = (x for x in self.types if not x.flags & ~(LOCAL | MAPPABLE | CACHED))
        return sorted(
            (x for x in plain if x.flags & needed == needed),
            key=lambda x: (x.flags & liked != liked, bool(x.flags & disliked), -self.sizes[x.heap]),
        )

    def mapped(self, use: Use) -> bool:
        return self._wishes(use)[0] == MAPPABLE

    @functools.cached_property
    def main(self) -> set[int]:
        """The heaps for weights and state. An integrated GPU's own is often a small carve-out."""
        heaps = [choice.heap for choice in self.choices("weight")]
        return set(heaps if self.unified else heaps[:1])

    def free(self, taken: Mapping[int, int], budgets: Mapping[int, int]) -> int:
        """The free bytes, given what we hold in each heap and what the driver says is left."""
        left = {heap: self.sizes[heap] - taken.get(heap, 0) for heap in self.main}
        return sum(max(0, min(size, budgets.get(heap, size))) for heap, size in left.items())

    def _wishes(self, use: Use) -> tuple[int, int, int]:
        """The flags that a type needs, those that it should have, and those that it should not."""
        if use in ("output", "staging"):
            return MAPPABLE, CACHED, 0 if self.unified else LOCAL  # Uncached reads are very slow.
        # Inputs and outputs are mapped on any GPU, so that a run is one submission.
        if use == "input" or self.unified:
            return MAPPABLE, LOCAL, 0
        return LOCAL, 0, VISIBLE  # What is both local and visible may be a small window.
