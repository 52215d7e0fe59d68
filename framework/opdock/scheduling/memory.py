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
class Life:
    """The first and last moment at which a storage is in use."""

    first: int = 0
    last: int = 0


@dataclass(frozen=True)
class Layout:
    sizes: tuple[int, ...]
    """The buffers to allocate."""
    places: Mapping[Storage, tuple[int, int]]
    """The buffer and offset of each storage."""


def side_by_side(storages: Iterable[Storage], info: DeviceInfo) -> Layout:
    return lay_out({storage: Life() for storage in storages}, info)


def lay_out(lives: Mapping[Storage, Life], info: DeviceInfo) -> Layout:
    """First fit, in order of birth, in as few buffers as the device's largest allows."""
    # The buffers lie in one address space, with gaps that keep a range from spanning two of them.
    stride = (info.max_buffer // info.alignment + 1) * info.alignment
    free = FreeList()
    sizes: list[int] = []
    places: dict[Storage, tuple[int, int]] = {}
    living: list[tuple[int, int, int]] = []  # A heap of (last moment, start, stop).
    for storage in sorted(lives, key=lambda storage: (lives[storage].first, -storage.nbytes)):
        check_size(storage, info)
        while living and living[0][0] < lives[storage].first:
            free.add(range(*heapq.heappop(living)[1:]))
        size = max(storage.nbytes, 1)
        while (taken := free.take(size, info.alignment)) is None:
            start = len(sizes) * stride
            free.add(range(start, start + info.max_buffer))
            sizes.append(0)
        index, offset = places[storage] = divmod(taken.start, stride)
        sizes[index] = max(sizes[index], offset + size)
        heapq.heappush(living, (lives[storage].last, taken.start, taken.stop))
    return Layout(tuple(sizes), places)


def lay_out_scratch(
    stages: Sequence[Stage], device: int, info: DeviceInfo, scratch: Collection[Storage]
) -> Layout:
    """Lay out `scratch` by its use on `device`. An output may take over a dying input."""
    lives: dict[Storage, Life] = {}
    lone: list[tuple[int, Placed]] = []
    moment = 0

    def touch(storage: Storage) -> None:
        if storage in scratch:
            lives.setdefault(storage, Life(moment)).last = moment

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
                    lone.append((moment, call))
                for tensor in call.tensors():
                    touch(tensor.storage)

    hosts: dict[Storage, Storage] = {}
    own = {storage: Life(life.first, life.last) for storage, life in lives.items()}
    for when, call in lone:
        if (dying := _dying_input(call, when, own)) is not None:
            heir = call.node.outputs[0].storage
            hosts[heir] = host = hosts.get(dying, dying)
            lives[host].last = lives.pop(heir).last
    layout = lay_out(lives, info)
    heirs = {heir: layout.places[host] for heir, host in hosts.items()}
    return Layout(layout.sizes, {**layout.places, **heirs})


def _dying_input(call: Placed, moment: int, lives: Mapping[Storage, Life]) -> Storage | None:
    """An input of `call` that ends where its output begins, and can be that output exactly."""
    node = call.node
    if len(node.outputs) != 1 or not (out := node.outputs[0])._whole:
        return None
    if out.storage not in lives or lives[out.storage].first != moment:
        return None
    allowed = [node.inputs[index] for index in node.op.in_place]
    for x in allowed:
        dies = x.storage in lives and lives[x.storage].first < lives[x.storage].last == moment
        if dies and x._whole and (x.dtype, x.shape) == (out.dtype, out.shape):
            others = (other for other in node.reads() if other.storage is x.storage)
            if all(other in allowed and other._same_view(x) for other in others):
                return x.storage
    return None
