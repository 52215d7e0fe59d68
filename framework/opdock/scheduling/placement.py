"""Placement by cost, for a graph whose calls do not all go to one device.

Each call starts on the first device that accepts it. Independent calls are then reordered into
longer runs, and light ones move to their neighbours' device if that saves more than it costs.

Costs are in bytes sent between devices. They are nominal, so that a plan depends on no timing.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

from opdock.graph import Node
from opdock.scheduling.lowering import Lowering, Placed
from opdock.storage import Storage

_HANDOVER = 64 << 10
"""Waiting for one device and starting another takes as long as sending this many bytes."""
_MEMORY_SPEEDUP = 4
"""A device reads and writes its own memory this many times faster than it sends."""
_MOST_OVERTAKEN = 8
"""A call moves ahead of at most this many, so that few more temporaries are alive at once."""


def improved(calls: Sequence[Placed], lowering: Lowering) -> Sequence[Placed]:
    """The same work in fewer runs. `lowering` placed the calls, and notes those that move."""
    devices = list(dict.fromkeys(call.device for call in calls))
    if len(devices) < 2:
        return calls
    calls = list(_in_runs(calls))
    options = [
        {call.device: call} | (lowering.elsewhere(call, devices) if _is_light(call) else {})
        for call in calls
    ]
    chosen = _cheapest(calls, options)
    for before, after in zip(calls, chosen, strict=True):
        if after is not before:
            lowering.note_move(before, after)
    return chosen


def _is_light(call: Placed) -> bool:
    """Whether it may run anywhere. Weights and state stay put, since plans share them."""
    shared = any(tensor.storage.shared for tensor in call.written.tensors())
    return not shared and not call.node.op.compute_bound


def _in_runs(calls: Sequence[Placed]) -> Iterator[Placed]:
    """The calls in an order with the same effect, which stays on a device while it can."""
    waiting, device = deque(calls), calls[0].device
    while waiting:
        at = _next_on(device, waiting)
        yield (call := waiting[at])
        del waiting[at]
        device = call.device


def _next_on(device: int, waiting: deque[Placed]) -> int:
    """The position of a call for `device` that is independent of those before it, or else 0."""
    read, written = set[Storage](), set[Storage]()
    for at, call in enumerate(itertools.islice(waiting, _MOST_OVERTAKEN + 1)):
        reads, writes = ({x.storage for x in xs} for xs in (call.node.reads(), call.node.writes()))
        if call.device == device and written.isdisjoint(reads | writes) and read.isdisjoint(writes):
            return at
        read |= reads
        written |= writes
    return 0


def _cheapest(calls: Sequence[Placed], options: Sequence[Mapping[int, Placed]]) -> list[Placed]:
    """One of each call's options, by the shortest path through them."""
    costs = dict.fromkeys(options[0], 0.0)
    came_from: list[dict[int, int]] = []
    for call, here, live in zip(calls, options, _live_bytes(calls), strict=True):
        # The first device is taken to be much the faster, so a light call costs only elsewhere.
        work = _touched_bytes(call.node) / _MEMORY_SPEEDUP
        best = {
            device: min(
                (cost + (_HANDOVER + live) * (before != device), before)
                for before, cost in costs.items()
            )
            for device in here
        }
        costs = {at: cost + work * (at != call.device) for at, (cost, _) in best.items()}
        came_from.append({device: before for device, (_, before) in best.items()})
    device, path = min(costs, key=costs.__getitem__), []
    for here, before_of in zip(reversed(options), reversed(came_from), strict=True):
        path.append(here[device])
        device = before_of[device]
    return path[::-1]


def _live_bytes(calls: Sequence[Placed]) -> Iterator[int]:
    """For each call, the bytes of the temporaries written before it that are still in use."""
    first, last = dict[Storage, int](), dict[Storage, int]()
    for at, call in enumerate(calls):
        for storage in (x.storage for x in call.node.tensors() if type(x.storage) is Storage):
            first.setdefault(storage, at)
            last[storage] = at
    changes = [0] * (len(calls) + 1)
    for storage, at in first.items():
        changes[at + 1] += storage.nbytes
        changes[last[storage] + 1] -= storage.nbytes
    return itertools.accumulate(changes[:-1])


def _touched_bytes(node: Node) -> int:
    """A table is left out, as a call uses few of its rows."""
    tensors = (*node.inputs, *node.outputs)
    return sum(min(x.dtype.nbytes(x.size), x.storage.nbytes) for x in tensors)
