"""How an op declares that a call can be sharded: split into smaller calls of the same op."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from opdock.storage import Constant, Weight
from opdock.tensor import Tensor


@dataclass(frozen=True)
class ShardAxis:
    """The axis along which an operand is sharded, and the indices on it that each slice uses.

    By default slice `i` uses index `i`.
    """

    axis: int
    _: KW_ONLY
    size: int = 1
    """Each slice uses this many consecutive indices."""
    group: int = 1
    """This many consecutive slices use the same indices, as query heads share a KV head."""
    period: int = 0
    """If it is not 0, slices `i` and `i + period` use the same indices."""
    replicable: bool = False
    """Whether a `group` may be split between devices, each with a copy of what the group uses."""


@dataclass(frozen=True)
class Sharding:
    """A call seen as independent slices, such as heads, channels or a weight's rows.

    A device runs some of the slices by calling the same op, with the same attributes, on its shard
    of each operand.
    """

    operands: Sequence[ShardAxis | int | None]
    """The sharded axis of each table and then each input, or None if the operand is replicated."""
    output: int | None
    """The axis of the outputs that has an index for each slice. None means that the shards' results
    are partial sums, which an all-reduce adds, as in a row-parallel matmul."""


def whole_weight(segments: Sequence[Tensor]) -> Weight | None:
    """The weight that an operand is all of, unless that is empty or a graph's constant."""
    view, weight = segments[0], segments[0].storage
    if not isinstance(weight, Weight) or isinstance(weight, Constant) or not weight.nbytes:
        return None
    return weight if len(segments) == 1 and view._is_storage else None
