"""What lives on one device between runs: weights, state and the scratch that plans share."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from opdock.backend import DeviceInfo, Purpose
from opdock.scheduling.lowering import check_size
from opdock.scheduling.memory import Layout, side_by_side
from opdock.scheduling.pieces import Piece
from opdock.scheduling.queue import Allocation, Queue
from opdock.scheduling.schedule import DeviceLayout, check_fits
from opdock.steps import View
from opdock.storage import Constant, State, Storage, Weight

Location = tuple[Allocation, int]


class DeviceStorage:
    """Allocates one device's buffers, and keeps those that plans share."""

    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self._weights: WeakKeyDictionary[Weight, dict[Hashable, Location]] = WeakKeyDictionary()
        self._states: WeakKeyDictionary[State, Allocation] = WeakKeyDictionary()
        self._released: WeakValueDictionary[State, Allocation] = WeakValueDictionary()
        # Programs run in order and leave nothing in scratch, so plans can use the same bytes.
        self._scratch: WeakSet[Allocation] = WeakSet()
        self.least_scratch = 0
        """The size of a new scratch buffer, if the plan that needs it would do with less."""

    def check(self, layout: DeviceLayout) -> tuple[dict[str, int], DeviceInfo]:
        """Refuse a layout whose new parts do not fit. Returns their bytes, and what is free."""
        self.queue.drain()
        self.queue.collect()
        info, spare = self.queue.device.info, self._spare_scratch(layout.scratch)
        needs = layout.memory
        needs["weight"] = sum(side_by_side(self._unloaded(layout), info).sizes)
        needs["state"] = sum(state.nbytes for state in layout.states if state not in self._states)
        sizes = self._scratch_sizes(layout)
        needs["scratch"] = sum(n for n, old in zip(sizes, spare, strict=True) if not old)
        check_fits(needs, info)
        return needs, info

    def allocate(self, layout: DeviceLayout) -> dict[Storage, Location]:
        """Allocate all that `layout` needs and load its weights. Returns where each storage is."""
        places: dict[Storage, Location] = {state: (self.state(state), 0) for state in layout.states}
        spare = zip(self._spare_scratch(layout.scratch), self._scratch_sizes(layout), strict=True)
        scratch = [old or self.queue.allocate(size, "scratch") for old, size in spare]
        self._scratch.update(scratch)
        places |= _places(layout.scratch, scratch)
        places |= self._new_buffers(layout.inputs, "input") | self._new_buffers(
            layout.outputs, "output"
        )
        unloaded = self._unloaded(layout)
        places |= self._load([p for p in unloaded if isinstance(p.weight, Constant)], layout.info)
        shared = [piece for piece in unloaded if piece not in places]
        loaded = self._load(shared, layout.info)  # If this fails halfway, none of it is kept.
        for piece in shared:
            self._weights.setdefault(piece.weight, {})[piece.form] = loaded[piece]
        resident = (piece for piece in layout.pieces if piece not in places)
        return places | {piece: self._weights[piece.weight][piece.form] for piece in resident}

    def state(self, state: State) -> Allocation:
        """The buffer of `state`, which is allocated on first use."""
        if held := self._released.get(state):  # A plan still binds it.
            self._states[state] = held
        if state not in self._states:
            self.queue.collect()
            info = self.queue.device.info
            check_size(state, info)
            check_fits({"state": state.nbytes}, info)
            self._states[state] = self.queue.allocate(max(state.nbytes, 1), "state")
        return self._states[state]

    def release(self, state: State) -> None:
        if state in self._states:
            self._released[state] = self._states[state]
            del self._states[state]

    def _unloaded(self, layout: DeviceLayout) -> list[Piece]:
        return [p for p in layout.pieces if p.form not in self._weights.get(p.weight, ())]

    def _scratch_sizes(self, layout: DeviceLayout) -> list[int]:
        """Those of its scratch buffers, if they were new. The last has any room to spare."""
        sizes = list(layout.scratch.sizes)
        if sizes and (spare := self.least_scratch - sum(sizes)) > 0:
            sizes[-1] = min(sizes[-1] + spare, layout.info.max_buffer)
        return sizes

    def _spare_scratch(self, layout: Layout) -> list[Allocation | None]:
        """For each buffer of `layout`, the smallest existing one that can serve."""
        free = sorted(self._scratch, key=lambda allocation: allocation.size)
        spare: list[Allocation | None] = []
        for size in layout.sizes:
            index = next((at for at, old in enumerate(free) if old.size >= size), None)
            spare.append(None if index is None else free.pop(index))
        return spare

    def _new_buffers(self, layout: Layout, purpose: Purpose) -> dict[Storage, Location]:
        return _places(layout, [self.queue.allocate(size, purpose) for size in layout.sizes])

    def _load(self, pieces: list[Piece], info: DeviceInfo) -> dict[Storage, Location]:
        places = self._new_buffers(side_by_side(pieces, info), "weight")
        # Load the largest first, so that its host copy does not add to the peak of memory.
        for piece in sorted(pieces, key=lambda piece: -piece.nbytes):
            allocation, offset = places[piece]
            data = piece.read().reshape(-1)
            if piece.packing:
                plain = View.dense(allocation.buffer, offset, piece.dtype, piece.shape)
                self.queue.device.pack(data, replace(plain, packing=piece.packing))
            else:
                self.queue.write(allocation, offset, data)
        return places


def _places(layout: Layout, buffers: list[Allocation]) -> dict[Storage, Location]:
    return {storage: (buffers[index], offset) for storage, (index, offset) in layout.places.items()}
