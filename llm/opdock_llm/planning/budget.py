"""How many bytes the sequence state may take, and how many segments that gives each pool."""

import bisect
import functools
from collections import abc
from types import MappingProxyType
from typing import TypeAlias

from opdock import OutOfMemoryError, format_bytes
from opdock_llm.modeling.cache_layout import CacheLayout, KeyValueLayout, PoolLayout
from opdock_llm.planning.limits import ALL_FREE, Limits
from opdock_llm.planning.rooms import PageCounts, Room, Rooms

SEGMENTS = 32
"""About how many segments make up the budget."""
LONG_BATCH = 16 << 10
"""A batch of so many tokens may borrow among the pools, as new plans cost little beside it."""

SegmentCounts: TypeAlias = abc.Mapping[PoolLayout, int]

_SAFE_SHARE = 0.8
"""The share of the memory that is free beside the model which the state may take unasked."""
_DEFAULT_CONTEXTS, _DEFAULT_BYTES, _DEFAULT_CACHE_RAM = 8, 1 << 30, 8 << 30
_STEADY_BITS = 3
"""For fixed pools, that share is rounded down to so many significant bits."""
_MOST_FIXED_CELLS = 1 << 22
"""A fixed pool is taken at load, so a tiny model's gets no more than this. An f32 can index it."""
_FEW_SEQUENCES = 4
"""In a budget too small for the tokens of so many sequences, they are taken to be shorter."""
_SHORT_CHAT, _CHECKPOINTS = 256, 3
"""No pool gets more idle room than chats of so many tokens, with so many checkpoints, can use."""


class CacheBudget:
    """Works out the amounts from the user's `limits`, and from what else each room holds."""

    def __init__(
        self,
        cache: CacheLayout,
        context: int,
        limits: Limits,
        rooms: Rooms,
        drafted: int = 0,
        *,
        fixed: bool = False,
    ) -> None:
        """`context` is the model's own, and `drafted` the most tokens of drafts in one step.

        With `fixed`, the pools will have their shares from the start, and never borrow.
        """
        self._drafted, self.fixed = drafted, fixed
        self.cache, self.limits, self.rooms, self._context = cache, limits, rooms, context
        self.max_length = min(context, limits.context or context)
        """The longest sequence that the model and the user allow."""
        tokens = limits.context or (None if limits.fit else context)
        self.tokens = tokens and min(tokens, limits.parallel * context)
        """How many the running requests must have room for together, if the user has said."""
        self.page_bytes = {
            pool: sum(room.page_bytes[pool] for room in rooms.devices) for pool in cache.pools
        }
        """The bytes of a page over all devices, with each copy of a head that several hold."""

        # One budget serves all pools, so it is scaled to the room that their usual mix fills first.
        usual = {pool: self.pages(pool, self.tokens or context) for pool in cache.pools}
        total = sum(count * self.page_bytes[pool] for pool, count in usual.items())
        shares = [(room, room.cost(usual) / total if total else 1) for room in rooms.in_use]
        self._tightest, self._share = min(
            (each for each in shares if each[1]),
            key=lambda each: each[0].spare / each[1],
            default=(rooms.devices[0], 1),
        )
        self._spare = int(self._tightest.spare / self._share)
        self._safe = int(_SAFE_SHARE * self._spare)
        if fixed:  # Stored programs serve another start only if it gives the pools the same sizes.
            self._safe -= self._safe % (1 << max(0, self._safe.bit_length() - _STEADY_BITS))

    @functools.cached_property
    def total(self) -> int:
        """The bytes of the pools on the devices."""
        total = self.amounts(least=self.footprint(1))[0]
        return max(total, self.footprint(self.max_length)) if self._by_context else total

    @functools.cached_property
    def host(self) -> int:
        """The bytes of host memory to which idle pages may move."""
        return self.amounts(least=self.footprint(1))[1]

    @functools.cached_property
    def longest(self) -> int:
        """The longest sequence that the model, the user and the budget allow."""
        lengths = range(1, self.max_length + 1)
        return bisect.bisect_left(lengths, True, key=lambda n: not self.affords(self.needs(n)))

    @functools.cached_property
    def segments(self) -> SegmentCounts:
        """Each pool's share of the budget: first for the running requests, and then for idle ones.

        It does not follow the traffic, since every plan binds every segment of every pool.
        """
        pools, parallel = self.cache.pools, self.limits.parallel
        # Unless the user has said more, a running request is taken to be halfway to its end.
        length = min(self.max_length // 2, LONG_BATCH // parallel) + 1
        while length > 1 and self.footprint(_FEW_SEQUENCES * length) > self.total:
            length //= 2
        running = {pool: self.pages(pool, self.tokens or parallel * length) for pool in pools}
        if recurrent := self.cache.recurrent:
            # Even one chat keeps its checkpoints, and each drafted token has a state of its own.
            drafts = min(self._drafted, self.total // 2 // max(1, self.page_bytes[recurrent]))
            running[recurrent] = max(running[recurrent], 1 + _CHECKPOINTS) + drafts
        # The rest goes to the pools in equal parts, which leaves any traffic half of it or more.
        chat = {pool: pool.peak(_SHORT_CHAT) * self.page_bytes[pool] for pool in self.cache.paged}
        part = min(chat.values(), default=1)
        segments = dict.fromkeys(pools, 1)
        if self.fixed and self.affords(least := self.needs(self._assured_length)):
            segments = dict(least)

        def served(pool: PoolLayout) -> float:
            """The share of the running requests that it holds, plus its idle room."""
            pages, size = segments[pool] * pool.segment_pages, max(1, self.page_bytes[pool])
            if pages < running[pool]:
                return pages / running[pool]
            weight = part if pool in chat else min(part, _CHECKPOINTS * size)
            return 1 + (pages - running[pool]) * size / max(1, weight)

        growing = list(segments)
        while growing:
            pool = min(growing, key=served)
            more = segments | {pool: segments[pool] + max(1, segments[pool] // SEGMENTS)}
            cells = more[pool] * pool.segment_pages * pool.page_size
            if self.affords(more) and not (self.fixed and cells > _MOST_FIXED_CELLS):
                segments = more
            else:
                growing.remove(pool)
        return MappingProxyType(segments)

    def amounts(self, least: int = 0) -> tuple[int, int]:
        """The bytes on the devices and those on the host, whatever the size of a segment."""
        running = self._requested_bytes()
        if running is None:
            running = max(least, min(self._safe, self._default_bytes()))
        host = self.rooms.host
        if self._all_on_host:  # Nothing needs to move, so the pools take that room too.
            return running + self._idle_bytes(running, max(self._safe - running, 0)), 0
        host_spare = host.spare - self.most_in(host, running)
        return running, self._idle_bytes(running, int(_SAFE_SHARE * host_spare))

    def most_in(self, room: Room, total: int) -> int:
        """The most of `total` bytes that can be in `room`, however the pools divide them."""
        parts = (total * room.page_bytes[x] // max(1, n) for x, n in self.page_bytes.items())
        return min(room.spare, max(parts, default=0))

    def needs(self, length: int, sequences: int = 1) -> SegmentCounts:
        """The segments in which `sequences` that share nothing all reach `length`."""
        return {x: x.segments_for(sequences * x.peak(length)) for x in self.cache.pools}

    def footprint(self, length: int, sequences: int = 1) -> int:
        return self.price(self.needs(length, sequences))

    def price(self, segments: SegmentCounts) -> int:
        return sum(n * max(1, self.page_bytes[pool]) for pool, n in _pages(segments).items())

    def affords(self, segments: SegmentCounts) -> bool:
        """Whether these are within the budget, and each room's part of them within its share."""
        if self.price(segments) > self.total:
            return False
        if all(count == 1 for count in segments.values()):
            return True  # `check` has seen to those.
        stated, pages = self.limits.state_budget, _pages(segments)
        share = 1 if (self.tokens if stated is None else stated != ALL_FREE) else _SAFE_SHARE
        return all(room.cost(pages) <= share * room.spare for room in self.rooms.in_use)

    def overfull(self, segments: SegmentCounts) -> Room | None:
        """A room in which these do not fit beside the model."""
        pages = _pages(segments)
        return next((x for x in self.rooms.in_use if x.model + x.cost(pages) > x.free), None)

    def check(self) -> None:
        """Refuse a budget that does not fit, or that holds nothing. Name one that would fit."""
        if full := self.overfull({}):
            parts = ", ".join(f"{name} {format_bytes(n)}" for name, n in full.reserved.items())
            raise OutOfMemoryError(
                f"not enough memory on {full.name}: needs {format_bytes(full.model)} ({parts}) "
                f"before any sequence state, but {format_bytes(full.free)} is free"
            )
        least = self.needs(self.max_length if self._by_context else 1)
        total = format_bytes(self.total)
        asked = f"a state budget of {total}"
        if self.total > self._spare:
            advice = f"; --state-budget {self._safe >> 20} would fit" if self._safe >> 20 else ""
            if self.tokens and self._by_context:
                asked = f"a context of {self.tokens:,} tokens, which takes {total},"
                most = bisect.bisect_right(range(1, self.tokens), self._safe, key=self.for_tokens)
                advice = f"; -c {most} would fit" if most else ""
            raise self._misfit(asked, self._tightest, int(self.total * self._share), advice)
        if full := self.overfull(least):
            raise self._misfit(asked, full, full.cost(_pages(least)))
        if self.total < self.footprint(1):
            shortest = format_bytes(self.footprint(1))
            raise OutOfMemoryError(f"{asked} holds no sequence: the shortest takes {shortest}")

    def pages(self, pool: PoolLayout, tokens: int) -> int:
        """The pages of `pool` for this many tokens, however the running requests divide them."""
        sequences, longest = self.limits.parallel, min(tokens, self._context)
        if not isinstance(pool, KeyValueLayout):
            return 2 * sequences  # Each has a state, and the checkpoint that it resumed from.
        whole = -(-tokens // pool.page_size) + sequences - 1
        return min(whole, sequences * pool.peak(longest) + self.limits.chunk // pool.page_size)

    def for_tokens(self, tokens: int) -> int:
        return self._bytes_to_hold(lambda pool: self.pages(pool, tokens))

    @property
    def _by_context(self) -> bool:
        """Whether the user has sized it in tokens, and not in bytes."""
        return bool(self.tokens) and self.limits.state_budget is None

    @property
    def _assured_length(self) -> int:
        """The sequence that fixed pools must hold, since they cannot borrow for it later."""
        if self.tokens:
            return self.max_length
        lengths = range(1, self.max_length + 1)
        return max(1, bisect.bisect_right(lengths, self.total, key=self.for_tokens))

    @property
    def _all_on_host(self) -> bool:
        return self.rooms.host.page_bytes == self.page_bytes

    def _bytes_to_hold(self, pages: abc.Callable[[PoolLayout], int]) -> int:
        """A budget that holds these pages, whatever the size of its own segments."""
        total = sum(pages(pool) * size for pool, size in self.page_bytes.items())
        return -(-total * SEGMENTS // max(1, SEGMENTS - len(self.page_bytes)))

    def _requested_bytes(self) -> int | None:
        if (budget := self.limits.state_budget) is not None:
            return None if budget == ALL_FREE else budget
        return self.for_tokens(self.tokens) if self.tokens else None

    def _default_bytes(self) -> int:
        if self.limits.state_budget == ALL_FREE:
            return self._safe
        one = self._bytes_to_hold(lambda pool: pool.peak(self._context))
        if self.fixed and len(self.cache.pools) > 1:  # Other requests cannot borrow their room.
            one = self.for_tokens(self._context)
        if self.limits.cache_ram and self._all_on_host:
            return one  # The user has said how much more there may be.
        return max(one, min(_DEFAULT_CONTEXTS * one, _DEFAULT_BYTES))

    def _idle_bytes(self, running: int, safe: int) -> int:
        wanted = self.limits.cache_ram
        if wanted is None:
            wanted = min(running, _DEFAULT_CACHE_RAM) if self.limits.state_budget is None else 0
        return safe if wanted == ALL_FREE else min(wanted, safe)

    def _misfit(self, asked: str, room: Room, needed: int, advice: str = "") -> OutOfMemoryError:
        part = "" if needed == self.total else f", which needs {format_bytes(needed)} of it"
        return OutOfMemoryError(
            f"{asked} does not fit: beside the model's {format_bytes(room.model)}, "
            f"{format_bytes(room.spare)} is free on {room.name}{part}{advice}"
        )


class FixedBudget(CacheBudget):
    """The shares of a `planned` budget, for the same pools in other segments."""

    def __init__(self, planned: CacheBudget, cache: CacheLayout, rooms: Rooms) -> None:
        super().__init__(cache, planned._context, planned.limits, rooms, fixed=True)
        self.total, self.host = planned.total, planned.host
        pages = zip(cache.pools, _pages(planned.segments).values(), strict=True)
        self.segments = MappingProxyType({pool: pool.segments_for(n) for pool, n in pages})

    def affords(self, segments: SegmentCounts) -> bool:
        return all(count <= self.segments[pool] for pool, count in segments.items())

    def check(self) -> None:
        if full := self.overfull(self.segments):
            asked = f"a state budget of {format_bytes(self.total)}"
            raise self._misfit(asked, full, full.cost(_pages(self.segments)))


def _pages(segments: SegmentCounts) -> PageCounts:
    return {pool: count * pool.segment_pages for pool, count in segments.items()}
