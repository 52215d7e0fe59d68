"""How many bytes the state may take: in all, on each device, and on the host."""

import bisect
from collections import Counter, abc
from typing import NamedTuple

from opdock import OutOfMemoryError, format_bytes
from opdock.backend import DeviceInfo
from opdock_llm.loading.limits import ALL_FREE, Limits
from opdock_llm.loading.placement import sharers
from opdock_llm.state.pools import KeyValuePool, Pool

SEGMENTS = 32
"""About how many make up the budget. Each new one costs new plans."""

_SAFE_SHARE = 0.8
"""Of the memory that is free beside the model."""
_DEFAULT_CONTEXTS, _DEFAULT_BYTES, _DEFAULT_CACHE_RAM = 8, 1 << 30, 8 << 30


class Room(NamedTuple):
    """The memory of one device, or that which several have in common."""

    name: str
    free: int
    parts: abc.Mapping[str, int]
    """The bytes there of all but the state, by purpose."""
    page_bytes: abc.Mapping[Pool, int]
    """What it holds of each pool's pages."""

    @property
    def model(self) -> int:
        return sum(self.parts.values())

    @property
    def spare(self) -> int:
        return max(self.free - self.model, 0)

    def cost(self, pages: abc.Mapping[Pool, int]) -> int:
        return sum(count * self.page_bytes[pool] for pool, count in pages.items())


class Budget:
    """Works out the amounts from the user's `limits`, and from what else each device holds.

    `fixed` and the values of `page_bytes` have an entry for each device.
    """

    def __init__(
        self,
        page_bytes: abc.Mapping[Pool, abc.Sequence[int]],
        context: int,
        limits: Limits,
        devices: abc.Sequence[DeviceInfo],
        fixed: abc.Sequence[abc.Mapping[str, int]],
    ) -> None:
        def room(members: abc.Sequence[int], name: str, free: int) -> Room:
            held = {pool: sum(sizes[at] for at in members) for pool, sizes in page_bytes.items()}
            return Room(name, free, sum((Counter(fixed[at]) for at in members), Counter()), held)

        self._context, self._limits = context, limits
        tokens = limits.context or (None if limits.fit else context)
        self.tokens = tokens and min(tokens, limits.parallel * context)
        """Those that the running requests must have room for together, if any were asked for."""
        self.page_bytes = {pool: sum(sizes) for pool, sizes in page_bytes.items()}
        """Over all devices, and so with each copy of a head that several have."""
        self.devices = [room([at], x.name, x.free_memory) for at, x in enumerate(devices)]
        hosted = [at for at, info in enumerate(devices) if info.shares_host_memory]
        host_free = max((devices[at].free_memory for at in hosted), default=0)
        self._host = room(hosted, "the host, whose memory they share", host_free)
        rooms = [*self.devices, self._host]
        for at, info in enumerate(devices):
            if at not in hosted and len(handles := sharers(devices, at)) > 1 and at == handles[0]:
                name = f"{info.name}, which is open {len(handles)} times"
                rooms.append(room(handles, name, info.free_memory))
        self._rooms = [x for x in rooms if x.model or any(x.page_bytes.values())]

        # One budget serves all pools, so it is scaled to the room that their usual mix fills first.
        usual = {pool: self.pages(pool, self.tokens or context) for pool in page_bytes}
        total = sum(count * self.page_bytes[pool] for pool, count in usual.items())
        parts = [(x, x.cost(usual) / total if total else 1) for x in self._rooms]
        self._tightest, self._part = min(
            (each for each in parts if each[1]),
            key=lambda each: each[0].spare / each[1],
            default=(self.devices[0], 1),
        )
        self._spare = int(self._tightest.spare / self._part)

    def amounts(self, least: int = 0) -> tuple[int, int]:
        """The bytes of the devices' pools, and of the host memory to which idle pages move."""
        safe = int(_SAFE_SHARE * self._spare)
        live = self._insisted()
        if live is None:
            live = max(least, min(safe, self._preferred(safe)))
        if self._all_on_host:  # Nothing needs to move, so the pools take that room too.
            return live + self._idle(live, max(safe - live, 0)), 0
        host_spare = self._host.spare - self.most(self._host, live)
        return live, self._idle(live, int(_SAFE_SHARE * host_spare))

    def most(self, room: Room, budget: int) -> int:
        """The most of `budget` that can be in `room`, however the pools divide it."""
        parts = (budget * room.page_bytes[x] // max(1, n) for x, n in self.page_bytes.items())
        return min(room.spare, max(parts, default=0))

    def overfull(self, pages: abc.Mapping[Pool, int]) -> Room | None:
        """A room in which these pages do not fit beside the model."""
        return next((x for x in self._rooms if x.model + x.cost(pages) > x.free), None)

    def crowded(self, pages: abc.Mapping[Pool, int]) -> bool:
        """Whether these pages pass any room's safe share, or all of it if the user has insisted."""
        stated = self._limits.state_budget
        share = 1 if (self.tokens if stated is None else stated != ALL_FREE) else _SAFE_SHARE
        return any(room.cost(pages) > share * room.spare for room in self._rooms)

    def check(self, budget: int, least: abc.Mapping[Pool, int]) -> None:
        """Refuse a budget, or the `least` pages, that do not fit. Name a budget that would."""
        room, asked, advice = self._tightest, f"a state budget of {format_bytes(budget)}", ""
        if full := self.overfull({}):
            parts = ", ".join(f"{name} {format_bytes(n)}" for name, n in full.parts.items())
            raise OutOfMemoryError(
                f"not enough memory on {full.name}: needs {format_bytes(full.model)} ({parts}) "
                f"before any sequence state, but {format_bytes(full.free)} is free"
            )
        if budget > self._spare:
            needed, safe = int(budget * self._part), int(_SAFE_SHARE * self._spare)
            advice = f"; --state-budget {safe >> 20} would fit" if safe >> 20 else ""
            if self.tokens and self._limits.state_budget is None:
                asked = f"a context of {self.tokens:,} tokens, which takes {format_bytes(budget)},"
                most = bisect.bisect_right(range(1, self.tokens), safe, key=self.for_tokens)
                advice = f"; -c {most} would fit" if most else ""
        elif full := self.overfull(least):
            room, needed = full, full.cost(least)
        else:
            return
        part = "" if needed == budget else f", which needs {format_bytes(needed)} of it"
        raise OutOfMemoryError(
            f"{asked} does not fit: beside the model's {format_bytes(room.model)}, "
            f"{format_bytes(room.spare)} is free on {room.name}{part}{advice}"
        )

    def pages(self, pool: Pool, tokens: int) -> int:
        """Those of `pool` for this many tokens, however the running requests divide them."""
        sequences, longest = self._limits.parallel, min(tokens, self._context)
        if not isinstance(pool, KeyValuePool):
            return 2 * sequences  # Each has a state, and the checkpoint that it resumed from.
        whole = -(-tokens // pool.cells) + sequences - 1
        return min(whole, sequences * pool.peak(longest) + self._limits.chunk // pool.cells)

    def for_tokens(self, tokens: int) -> int:
        return self._covering(lambda pool: self.pages(pool, tokens))

    @property
    def _all_on_host(self) -> bool:
        return self._host.page_bytes == self.page_bytes

    def _covering(self, pages: abc.Callable[[Pool], int]) -> int:
        """A budget that holds these pages, whatever the size of its own segments."""
        total = sum(pages(pool) * size for pool, size in self.page_bytes.items())
        return -(-total * SEGMENTS // max(1, SEGMENTS - len(self.page_bytes)))

    def _insisted(self) -> int | None:
        if (budget := self._limits.state_budget) is not None:
            return None if budget == ALL_FREE else budget
        return self.for_tokens(self.tokens) if self.tokens else None

    def _preferred(self, safe: int) -> int:
        if self._limits.state_budget == ALL_FREE:
            return safe
        one = self._covering(lambda pool: pool.peak(self._context))
        if self._limits.cache_ram and self._all_on_host:
            return one  # The user has said how much more there may be.
        return max(one, min(_DEFAULT_CONTEXTS * one, _DEFAULT_BYTES))

    def _idle(self, live: int, safe: int) -> int:
        wanted = self._limits.cache_ram
        if wanted is None:
            wanted = min(live, _DEFAULT_CACHE_RAM) if self._limits.state_budget is None else 0
        return safe if wanted == ALL_FREE else min(wanted, safe)
