"""Which models are loaded, and which requests wait for one.

Requests are served in order. If a model needs a place and there is none, the first request for it
claims the place of another model: one that is leaving, else the idle one that was used least
recently, else a busy one. Later requests for that other model wait too, so that it becomes idle.
A model holds its place from the start of its process to the end.
"""

import asyncio
import itertools
import json
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from opdock_llm.server.errors import ApiError, log
from opdock_llm.server.router.catalog import Catalog, Entry
from opdock_llm.server.router.child import BROKEN, Child

MAX_WAITING = 256
"""The requests that may wait for a model to load."""
HEAD_START_SECONDS = 60
"""Two models that load at once would both plan to use the same free memory. So one waits for the
other, but only this long, as that may be a download or may have hung."""


@dataclass(eq=False)
class Instance:
    """A model that holds a place."""

    entry: Entry
    child: Child
    card: dict[str, Any] | None = None
    """What the model says of itself in `/v1/models`, or None while it loads."""
    has_head_start: bool = True
    leaving: bool = False
    """It takes no more requests, and stops when it has none."""
    failed: bool = False
    requests: int = 0
    uses: int = 0
    """Those of its requests that are more than a look at its state."""
    last_start: int = 0
    last_end: int = 0
    idle_timer: asyncio.TimerHandle | None = None
    gone: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def ready(self) -> bool:
        return self.card is not None

    @property
    def worth(self) -> tuple[bool, bool, bool, int]:
        """The lowest gives way. A claimed model starts no request, so it stays the lowest."""
        last_use = self.last_start if self.uses else self.last_end
        return not self.leaving, not self.ready, self.uses > 0, last_use


@dataclass(eq=False)
class _Waiter:
    name: str
    may_load: bool = True
    is_use: bool = True
    start_only: bool = False
    """It wants the model's process started, and sends it no request."""
    granted: Instance | None = None
    error: ApiError | None = None
    settled: asyncio.Event = field(default_factory=asyncio.Event)


class Pool:
    def __init__(self, catalog: Catalog, most: int, start: Callable[[Entry], Child]) -> None:
        self.catalog, self._most, self._start = catalog, most or math.inf, start
        self.instances: dict[str, Instance] = {}
        self.exit_codes: dict[str, int] = {}
        """For each model whose last process failed."""
        self.sleeping = set[str]()
        """The models that were unloaded for being idle. A use loads one, even without autoload."""
        self._queue: list[_Waiter] = []
        self._clock, self._tasks = itertools.count(1), set[asyncio.Task[None]]()

    @asynccontextmanager
    async def lease(self, name: str, *, may_load: bool, is_use: bool) -> AsyncIterator[Instance]:
        """The model, loaded. It is not stopped within the block."""
        waiter = _Waiter(name, may_load, is_use)
        try:
            await self._wait(waiter)
            assert waiter.granted
            yield waiter.granted
        finally:
            if instance := waiter.granted:
                instance.requests -= 1
                if is_use:
                    instance.uses, instance.last_end = instance.uses - 1, next(self._clock)
                    self._restart_idle_timer(instance)
                self._advance()

    async def load(self, name: str) -> None:
        """Returns when the model has a place, and has begun to load."""
        await self._wait(_Waiter(name, start_only=True))

    def load_startup_models(self) -> None:
        wanted = (entry for entry in self.catalog.entries if entry.load_on_startup)
        self._queue += (_Waiter(entry.name, start_only=True) for entry in wanted)
        self._advance()

    def unload(self, instance: Instance, *, failed: bool = False) -> None:
        """Stop a model, once its requests have finished."""
        instance.leaving, instance.failed = True, instance.failed or failed
        self.sleeping.discard(instance.entry.name)
        if not instance.ready:
            name = instance.entry.name
            self._refuse(name, ApiError(503, f"model {name!r} was unloaded while it was loading"))
        self._advance()

    def replace_catalog(self, catalog: Catalog) -> None:
        """Models that are gone, or whose settings differ, are unloaded."""
        self.sleeping = {x for x in self.sleeping if catalog.find(x) == self.catalog.find(x)}
        self.catalog = catalog
        self.exit_codes.clear()
        for name, instance in self.instances.items():
            instance.leaving |= catalog.find(name) != instance.entry
        self._advance()

    async def close(self) -> None:
        self._queue.clear()
        for instance in self.instances.values():
            instance.child.stop()
        await asyncio.gather(*self._tasks)

    async def _wait(self, waiter: _Waiter) -> None:
        self._queue.append(waiter)
        try:
            self._advance()
            if len(self._queue) > MAX_WAITING and not waiter.settled.is_set():
                cause = f"{MAX_WAITING} requests are already waiting for a model to load"
                raise ApiError(429, cause, code="queue_full")
            await waiter.settled.wait()
        finally:
            if waiter in self._queue:
                self._queue.remove(waiter)
                self._advance()
        if waiter.error:
            raise waiter.error

    def _advance(self) -> None:
        """Does all that the queue allows. Claims are worked out afresh, so none is ever stale."""
        claimed, placed = list[Instance](), set[str]()
        free = self._most - len(self.instances)
        for waiter in list(self._queue):
            name = waiter.name
            entry, instance = self.catalog.find(name), self.instances.get(name)
            if not entry or entry.name != name:
                self._settle(waiter, ApiError(400, f"model {name!r} is no longer on the list"))
            elif instance and not instance.leaving:
                # A look is quick, so it does not hold up a model that is busy anyway.
                if instance not in claimed or (instance.uses and not waiter.is_use):
                    self._admit(waiter, instance)
            elif not (waiter.may_load or (waiter.is_use and name in self.sleeping)):
                cause = f"model {name!r} is not loaded; POST /models/load loads it"
                self._settle(waiter, ApiError(400, cause, param="model", code="model_not_loaded"))
            elif name not in placed:
                placed.add(name)
                if instance:  # Its next process will take the place of the one that is leaving.
                    claimed.append(instance)
                elif free > 0:
                    free -= 1
                    self._launch(entry, waiter)
                elif others := [x for x in self.instances.values() if x not in claimed]:
                    claimed.append(min(others, key=lambda each: each.worth))
        for instance in self.instances.values():
            if not instance.requests and (
                instance.leaving or (instance.ready and instance in claimed)
            ):
                instance.leaving = True
                instance.child.stop()

    def _launch(self, entry: Entry, waiter: _Waiter) -> None:
        if any(each.has_head_start for each in self.instances.values()):
            return
        log.info("[%s] loading", entry.name)
        try:
            child = self._start(entry)
        except OSError as error:
            log.error("[%s] cannot start: %s", entry.name, error)
            self._settle(waiter, ApiError(500, f"model {entry.name!r} cannot start: {error}"))
            asyncio.get_running_loop().call_soon(self._advance)
            return
        self.instances[entry.name] = instance = Instance(entry, child)
        self.exit_codes.pop(entry.name, None)
        self.sleeping.discard(entry.name)
        self._tasks.add(task := asyncio.create_task(self._supervise(instance)))
        task.add_done_callback(self._tasks.discard)
        self._admit(waiter, instance)

    async def _supervise(self, instance: Instance) -> None:
        name, child = instance.entry.name, instance.child
        timer = asyncio.get_running_loop().call_later(
            HEAD_START_SECONDS, self._end_head_start, instance
        )
        if await child.ready():
            with suppress(*BROKEN):
                async with child.request("GET", b"/v1/models") as response:
                    instance.card = json.loads(await response.aread())["data"][0]
            if not instance.ready and not child.stopping:
                instance.failed = True
                child.stop()
        if instance.ready and not instance.leaving:
            log.info("[%s] loaded", name)
            instance.last_end = next(self._clock)
            self._restart_idle_timer(instance)
            # All that have waited go at once, even past other models' requests, which saves swaps.
            for waiter in [each for each in self._queue if each.name == name]:
                self._admit(waiter, instance)
            self._end_head_start(instance)
        status = await child.exited
        timer.cancel()
        del self.instances[name]
        if instance.failed or not child.stopping:
            self.exit_codes[name] = status
            failure = f"{'failed' if instance.ready else 'failed to load'}: {child.cause}"
            log.error("[%s] %s", name, failure)
            if not instance.ready:
                self._refuse(name, ApiError(500, f"model {name!r} {failure}"))
        else:
            log.info("[%s] unloaded", name)
        instance.gone.set()
        self._advance()

    def _restart_idle_timer(self, instance: Instance) -> None:
        if instance.idle_timer:
            instance.idle_timer.cancel()
        if seconds := instance.entry.idle_seconds:
            loop = asyncio.get_running_loop()
            instance.idle_timer = loop.call_later(seconds, self._sleep_if_idle, instance)

    def _sleep_if_idle(self, instance: Instance) -> None:
        if not (instance.uses or instance.leaving or instance.gone.is_set()):
            instance.leaving = True
            self.sleeping.add(instance.entry.name)
            self._advance()

    def _end_head_start(self, instance: Instance) -> None:
        instance.has_head_start = False
        self._advance()

    def _admit(self, waiter: _Waiter, instance: Instance) -> None:
        if waiter.start_only:
            self._settle(waiter)
        elif instance.ready:
            waiter.granted = instance
            instance.requests += 1
            if waiter.is_use:
                instance.uses, instance.last_start = instance.uses + 1, next(self._clock)
            self._settle(waiter)

    def _refuse(self, name: str, error: ApiError) -> None:
        for waiter in [each for each in self._queue if each.name == name]:
            self._settle(waiter, error)

    def _settle(self, waiter: _Waiter, error: ApiError | None = None) -> None:
        self._queue.remove(waiter)
        waiter.error = error
        waiter.settled.set()
