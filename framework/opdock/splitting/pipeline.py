"""Pipeline parallelism: a run passes from one device to the next."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import final
from weakref import WeakKeyDictionary

from opdock.errors import InputError
from opdock.graph import Node
from opdock.splitting.base import Shard, Split, Spread
from opdock.storage import Constant, State, Storage, Weight
from opdock.tensor import Tensor


@final
class Pipeline(Split):
    """Runs each call where its state or weights live, and visits the devices in `order`.

    `homes` pairs weights and states with their devices. Each of a state's homes has all of it, and
    makes every write. Any other weight stays on the device that first needs it. So a graph whose
    data flows in that order is one program on each device.
    """

    def __init__(
        self, order: Sequence[int], homes: Iterable[tuple[Storage, Collection[int]]]
    ) -> None:
        self._order = tuple(order)
        self._homes = WeakKeyDictionary({storage: tuple(x) for storage, x in homes})
        self._copies: WeakKeyDictionary[State, dict[int, State]] = WeakKeyDictionary()
        for storage, devices in self._homes.items():
            if not devices or not set(devices) <= set(order):
                raise InputError(f"{storage.name}: its homes {devices} must be among {self._order}")

    def _shards(self, state: State) -> Sequence[Shard]:
        return [Shard(copy) for copy in self._copies_of(state).values()]

    def _spread(self, nodes: Sequence[Node], outputs: Mapping[str, Tensor]) -> Spread:
        # A stop is one visit to a device: stop `n` is on `order[n % len(order)]`.
        written: dict[Storage, int] = {}
        used: dict[Storage, int] = {}

        def earliest(call: Node) -> int:
            after = [written.get(tensor.storage, 0) for tensor in call.reads()]
            return max(after + [used.get(tensor.storage, 0) for tensor in call.writes()])

        stops: list[tuple[int, Node]] = []
        for node in nodes:
            for device in self._devices(node, earliest(node)):
                call = self._on(node, device)
                stop = self._next(earliest(call), device)
                stops.append((stop, call))
                written.update((tensor.storage, stop) for tensor in call.writes())
                used.update((t.storage, max(stop, used.get(t.storage, 0))) for t in call.tensors())
        return [call for _, call in sorted(stops, key=lambda each: each[0])], outputs

    def _devices(self, node: Node, ready: int) -> Iterable[int]:
        """Where to run a call whose operands are ready at that stop."""
        for first, *rest in node.tables:
            if isinstance(first.storage, State):
                for segment in rest:
                    self._homes.setdefault(segment.storage, tuple(self._copies_of(first.storage)))
        if changed := [t.storage for t in node.writes() if isinstance(t.storage, State)]:
            return {device: None for state in changed for device in self._copies_of(state)}
        states = [t.storage for t in node.reads() if isinstance(t.storage, State)]
        weights = [t.storage for t in node.reads() if isinstance(t.storage, Weight)]
        weights = [weight for weight in weights if not isinstance(weight, Constant)]
        homes: list[Collection[int]] = [self._copies_of(state) for state in states]
        homes += (self._homes[weight] for weight in weights if weight in self._homes)
        if homes:
            device = min(homes[0], key=lambda device: self._next(ready, device))
        else:
            if weights and 0 in self._order:  # Devices before the preferred one are for overflow.
                ready = max(ready, self._order.index(0))
            device = self._order[ready % len(self._order)]
        for weight in weights:
            self._homes.setdefault(weight, (device,))
        return [device]

    def _next(self, stop: int, device: int) -> int:
        """The first stop on `device`, from `stop` on. A device outside `order` needs no stop."""
        if device not in self._order:
            return stop
        return stop + (self._order.index(device) - stop) % len(self._order)

    def _on(self, node: Node, device: int) -> Node:
        def local(tensor: Tensor) -> Tensor:
            if not isinstance(tensor.storage, State):
                return tensor
            copies = self._copies_of(tensor.storage)
            return replace(tensor, storage=copies.get(device) or next(iter(copies.values())))

        return replace(node._map(local), device=device)

    def _copies_of(self, state: State) -> dict[int, State]:
        if state.pinned:
            return {state.device: state}
        if state not in self._copies:
            own = state.device if state.device in self._order else self._order[0]
            homes = self._homes.get(state, (own,))
            self._copies[state] = {device: replace(state, device=device) for device in homes}
        return self._copies[state]
