"""Tensor parallelism: every device runs every layer, each on its shard of the tensors."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import final

from opdock.errors import InputError
from opdock.graph import Node
from opdock.splitting.base import Shard, Split, Spread
from opdock.splitting.partition import Partition
from opdock.splitting.rewrite import Rewrite
from opdock.splitting.shards import indices
from opdock.storage import State, Weight
from opdock.tensor import Tensor


@final
class TensorParallel(Split):
    """Shards heads, channels and FFN columns in proportion to `shares`, one for each device.

    It finds them from the first graph that uses each weight and state, so that graph should be a
    whole pass. Whatever it cannot shard is replicated on every device.

    `homes` pairs weights with a device on which each stays whole. Its calls run there alone, unless
    they use state.
    """

    def __init__(self, shares: Sequence[float], homes: Iterable[tuple[Weight, int]] = ()) -> None:
        if not (all(share >= 0 for share in shares) and 0 < sum(shares) < math.inf):
            raise InputError(f"shares must be finite, at least 0 and not all 0, not {shares!r:.60}")
        self._partition = Partition(shares, homes)

    def _spread(self, nodes: Sequence[Node], outputs: Mapping[str, Tensor]) -> Spread:
        self._partition.decide(nodes)
        rewrite = Rewrite(self._partition)
        for node in nodes:
            rewrite.add(node)
        outputs = {name: rewrite.replicated(tensor, 0) for name, tensor in outputs.items()}
        return rewrite.flush(), outputs

    def _shards(self, state: State) -> Sequence[Shard]:
        if state.pinned:
            return [Shard(state)]
        parts = self._partition.state_shards(state)
        if (spec := self._partition.spec(state)) is None:
            return [Shard(part) for part in parts]
        before = [slice(None)] * spec.axis
        return [
            Shard(x, (*before, indices(held))) for x, held in zip(parts, spec.ranges, strict=True)
        ]
