"""The memories that a model draws on, with what each must hold."""

from collections import Counter, abc
from typing import NamedTuple, TypeAlias

from opdock.backend import DeviceInfo
from opdock_llm.modeling.cache_layout import PoolLayout
from opdock_llm.planning.placement import sharers

Reserved: TypeAlias = abc.Sequence[abc.Mapping[str, int]]
"""For each device, the bytes of all but the sequence state, by purpose."""
PageCounts: TypeAlias = abc.Mapping[PoolLayout, int]


class Room(NamedTuple):
    """The memory of one device, or that which several have in common."""

    name: str
    free: int
    reserved: abc.Mapping[str, int]
    page_bytes: abc.Mapping[PoolLayout, int]
    """How many bytes of each pool's page lie here."""

    @property
    def model(self) -> int:
        return sum(self.reserved.values())

    @property
    def spare(self) -> int:
        return max(self.free - self.model, 0)

    @property
    def in_use(self) -> bool:
        return bool(self.model or any(self.page_bytes.values()))

    def cost(self, pages: PageCounts) -> int:
        return sum(count * self.page_bytes[pool] for pool, count in pages.items())


class Rooms(NamedTuple):
    devices: list[Room]
    host: Room
    """That of all the devices whose memory is the host's."""
    in_use: list[Room]
    """All that hold anything. A GPU that is open twice has one more, for both of its handles."""


def rooms_of(
    infos: abc.Sequence[DeviceInfo],
    reserved: Reserved,
    page_bytes: abc.Mapping[PoolLayout, abc.Sequence[int]],
) -> Rooms:
    """`page_bytes` has the bytes of each pool's page on each device."""

    def room(members: abc.Sequence[int], name: str, free: int) -> Room:
        held = {pool: sum(sizes[at] for at in members) for pool, sizes in page_bytes.items()}
        return Room(name, free, sum((Counter(reserved[at]) for at in members), Counter()), held)

    devices = [room([at], info.name, info.free_memory) for at, info in enumerate(infos)]
    hosted = [at for at, info in enumerate(infos) if info.shares_host_memory]
    host_free = max((infos[at].free_memory for at in hosted), default=0)
    rooms = [*devices, host := room(hosted, "the host, whose memory they share", host_free)]
    for at, info in enumerate(infos):
        if at not in hosted and len(handles := sharers(infos, at)) > 1 and at == handles[0]:
            name = f"{info.name}, which is open {len(handles)} times"
            rooms.append(room(handles, name, info.free_memory))
    return Rooms(devices, host, [room for room in rooms if room.in_use])
