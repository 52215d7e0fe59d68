"""Memory planning: lay tensors out in buffers, and reuse the bytes of those that have died."""

import heapq
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from opdock.backend import DeviceInfo
from opdock.free_list import FreeList
from opdock.scheduling.lowering import Placed, check_size
from opdock.scheduling.staging import Launch, Stage, exchanged
from opdock.storage import Storage


@dataclass
class Lifetime:
    """The first and last moment at which a storage is in use."""

    first: int = 0
    last: int = 0


@dataclass(frozen=True)
class Layout:
    """Where some storages lie within some buffers."""

    sizes: tuple[int, ...]
    """The size of each buffer to allocate."""
    places: Mapping[Storage, tuple[int, int]]
    """The buffer and offset of each storage."""


def side_by_side(storages: Iterable[Storage], info: DeviceInfo) -> Layout:
    """Lay out storages that are all in use at once."""
    return lay_out({storage: Lifetime() for storage in storages}, info)


def lay_out(lifetimes: Mapping[Storage, Lifetime], info: DeviceInfo) -> Layout:
    """First fit, in order of first use, in as few buffers as the device's largest allows."""
    # The buffers lie in one address space, with gaps that keep a range from spanning two of them.
    stride = (info.max_buffer // info.alignment + 1) * info.alignment
    free = FreeList()
    sizes: list[int] = []
    places: dict[Storage, tuple[int, int]] = {}
    live: list[tuple[int, int, int]] = []  # A heap of (last moment, start, stop).
    for storage in sorted(
        lifetimes, key=lambda storage: (lifetimes[storage].first, -storage.nbytes)
    ):
        check_size(storage, info)
        while live and live[0][0] < lifetimes[storage].first:
            free.add(range(*heapq.heappop(live)[1:]))
        size = max(storage.nbytes, 1)
        while (taken := free.take(size, info.alignment)) is None:
            start = len(sizes) * stride
            free.add(range(start, start + info.max_buffer))
            sizes.append(0)
        index, offset = places[storage] = divmod(taken.start, stride)
        sizes[index] = max(sizes[index], offset + size)
        heapq.heappush(live, (lifetimes[storage].last, taken.start, taken.stop))
    return Layout(tuple(sizes), places)


def lay_out_scratch(
    stages: Sequence[Stage],
    device: int,
    info: DeviceInfo,
    scratch: Collection[Storage],
    results: Iterable[Storage],
) -> Layout:
    """Lay out `scratch` by its use on `device`. An output may take over a dying input.

    Any of it that is among the `results` outlives the run.
    """
    lifetimes: dict[Storage, Lifetime] = {}
    ungrouped: list[tuple[int, Placed]] = []
    moment = 0

    def touch(storage: Storage) -> None:
        if storage in scratch:
            lifetimes.setdefault(storage, Lifetime(moment)).last = moment

    for stage in stages:
        moment += 1
        for storage in exchanged(stage, device):
            touch(storage)
        if isinstance(stage, Launch) and stage.device == device:
            group = None
            for call in stage.calls:
                moment += call.group is None or call.group != group  # A group is one moment.
                group = call.group
                if group is None:
                    ungrouped.append((moment, call))
                for tensor in call.tensors():
                    touch(tensor.storage)
    moment += 1
    for storage in results:
        touch(storage)

    aliased: dict[Storage, Storage] = {}
    own = {
        storage: Lifetime(lifetime.first, lifetime.last) for storage, lifetime in lifetimes.items()
    }
    for when, call in ungrouped:
        if (dying := _dying_input(call, when, own)) is not None:
            output = call.node.outputs[0].storage
            aliased[output] = original = aliased.get(dying, dying)
            lifetimes[original].last = lifetimes.pop(output).last
    layout = lay_out(lifetimes, info)
    aliases = {output: layout.places[original] for output, original in aliased.items()}
    return Layout(layout.sizes, {**layout.places, **aliases})


def _dying_input(
    call: Placed, moment: int, lifetimes: Mapping[Storage, Lifetime]
) -> Storage | None:
    """An input of `call` that ends where its output begins, and can be that output exactly."""
    node = call.node
    if len(node.outputs) != 1 or not (out := node.outputs[0])._whole:
        return None
    if out.storage not in lifetimes or lifetimes[out.storage].first != moment:
        return None
    allowed = [node.inputs[index] for index in node.op.in_place]
    for x in allowed:
        dies = (
            x.storage in lifetimes
            and lifetimes[x.storage].first < lifetimes[x.storage].last == moment
        )
        if dies and x._whole and (x.dtype, x.shape) == (out.dtype, out.shape):
            others = (other for other in node.reads() if other.storage is x.storage)
            if all(other in set(allowed) and other._same_view(x) for other in others):
                return x.storage
    return None
