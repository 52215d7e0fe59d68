"""The split in which every device runs every part of a graph, each on its share of the tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import final

from opdock.errors import InputError
from opdock.graph import Node
from opdock.splitting.base import Shard, Split, Spread
from opdock.splitting.cuts import indices
from opdock.splitting.partition import Partition
from opdock.splitting.rewrite import Rewrite
from opdock.storage import State
from opdock.tensor import Tensor


@final
class TensorParallel(Split):
    """Cuts heads, channels and FFN columns in proportion to `shares`, one for each device.

    It finds them from the first graph that uses each weight and state, so that graph should be a
    whole pass. Whatever it cannot cut, every device holds and computes whole.
    """

    def __init__(self, shares: Sequence[float]) -> None:
        if not (all(share >= 0 for share in shares) and 0 < sum(shares) < math.inf):
            raise InputError(f"shares must be finite, at least 0 and not all 0, not {shares!r:.60}")
        self._partition = Partition(shares)

    def _spread(self, nodes: Sequence[Node], outputs: Mapping[str, Tensor]) -> Spread:
        self._partition.decide(nodes)
        rewrite = Rewrite(self._partition)
        for node in nodes:
            rewrite.add(node)
        outputs = {name: rewrite.whole(tensor, 0) for name, tensor in outputs.items()}
        return rewrite.flush(), outputs

    def _shards(self, state: State) -> Sequence[Shard]:
        if state.pinned:
            return [Shard(state)]
        parts = self._partition.state_parts(state)
        if (cut := self._partition.cut(state)) is None:
            return [Shard(part) for part in parts]
        before = [slice(None)] * cut.axis
        return [Shard(x, (*before, indices(runs))) for x, runs in zip(parts, cut.held, strict=True)]
