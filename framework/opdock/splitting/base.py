"""What a scheduler asks of a split, and what it gets back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from opdock.graph import Node
from opdock.storage import State
from opdock.tensor import Tensor


@dataclass(frozen=True, eq=False)
class AllReduce:
    """Replaces each of `parts`, a whole f32 temporary on its device, with the sum of them all."""

    parts: Mapping[int, Tensor]

    def reads(self) -> tuple[Tensor, ...]:
        return tuple(self.parts.values())

    writes = reads


class Shard(NamedTuple):
    """One device's part of a state. If graphs name the state `whole`, it holds `whole[index]`."""

    state: State
    index: Any = ...


Spread: TypeAlias = tuple[Sequence[Node | AllReduce], Mapping[str, Tensor]]
"""A graph's calls and outputs, with a device for each call."""


class Split:
    """How a scheduler's devices share each graph. The base class tries them in order.

    A split serves one scheduler. Once it has placed a weight or a state, that holds for every
    later graph, and a table's new segments follow its first. Only the core defines subclasses.
    """

    def memory(self, state: State) -> dict[int, int]:
        """The bytes of `state` on each device that has it. Schedule a graph that uses it first."""
        return {shard.device: shard.nbytes for shard, _ in self._shards(state)}

    def _spread(self, nodes: Sequence[Node], outputs: Mapping[str, Tensor]) -> Spread:
        return nodes, outputs

    def _shards(self, state: State) -> Sequence[Shard]:
        """What the devices hold of `state`. Shards may overlap."""
        return (Shard(state),)
