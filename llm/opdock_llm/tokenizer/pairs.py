"""How two texts become one input, as a reranker's query and document do."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple


class Pair(NamedTuple):
    ids: list[int]
    token_types: list[int]
    """The row of the model's token type embedding for each id."""


@dataclass(frozen=True)
class PairTemplate:
    parts: tuple[tuple[int | Literal["first", "second"], int], ...] = (("first", 0), ("second", 0))
    """Each part is a control token's id or one of the texts, with its token type."""

    def join(self, first: Sequence[int], second: Sequence[int]) -> Pair:
        """The input made of two texts' ids, which have no BOS or EOS of their own."""
        pair, texts = Pair([], []), {"first": first, "second": second}
        for part, token_type in self.parts:
            ids = [part] if isinstance(part, int) else texts[part]
            pair.ids.extend(ids)
            pair.token_types.extend([token_type] * len(ids))
        return pair
