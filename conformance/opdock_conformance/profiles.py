"""How deep each profile goes."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Depth:
    cases: int
    """The random cases of a subject whose share is 1."""
    strength: int = 0
    """Every combination of this many levels is covered."""
    circumstances: bool = True
    """Whether a call also runs within other programs, after others, and beside other threads."""

    def random_cases(self, share: float) -> int:
        """A subject's share of the cases, and its simplest one."""
        return 1 + math.ceil(self.cases * share)


DEPTHS = {
    "first use": Depth(3, circumstances=False),
    "quick": Depth(14),
    "standard": Depth(140, strength=2),
    "deep": Depth(700, strength=3),
}
