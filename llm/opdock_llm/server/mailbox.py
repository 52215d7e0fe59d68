"""From the engine's thread to the event loop, with few wake-ups."""

import asyncio
import math
from collections import deque
from typing import Generic, TypeVar

PACE = 0.075
"""Seconds between a stream's writes. Each wake-up takes a core and the GIL from the engine."""

T = TypeVar("T")


class Mailbox(Generic[T]):
    """A queue that any thread may `put` to, and from which one task takes in batches."""

    def __init__(self) -> None:
        self._loop, self._items = asyncio.get_running_loop(), deque[T]()
        self._wake, self._listening = asyncio.Event(), False

    def __len__(self) -> int:
        return len(self._items)

    def put(self, item: T, *, urgent: bool) -> None:
        self._items.append(item)
        if urgent or self._listening:
            self._listening = False
            self._loop.call_soon_threadsafe(self._wake.set)

    async def take_urgent(self) -> list[T]:
        await self._wake.wait()
        return self._drain()

    async def take_paced(self, patience: float) -> list[T]:
        """All that has come by the next tick, or the first to come after it, within `patience`."""
        now = self._loop.time()
        await self._sleep(math.floor(now / PACE + 1) * PACE)  # All streams share their ticks.
        self._listening = True
        if not self._items:
            await self._sleep(now + patience)
        self._listening = False
        return self._drain()

    async def _sleep(self, until: float) -> None:
        alarm = self._loop.call_at(until, self._wake.set)
        try:
            await self._wake.wait()
        finally:
            alarm.cancel()
        self._wake.clear()

    def _drain(self) -> list[T]:
        self._wake.clear()
        return [self._items.popleft() for _ in range(len(self._items))]
