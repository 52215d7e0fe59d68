"""The scheduler, which owns some devices' memory, and compiles and caches their plans."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from typing import Self

import numpy as np

from opdock.backend import Device
from opdock.dtypes import Array
from opdock.errors import FallbackWarning, InputError, OutOfMemoryError
from opdock.graph import Graph
from opdock.registry import open_device
from opdock.scheduling.device_storage import DeviceStorage
from opdock.scheduling.loans import Loans
from opdock.scheduling.lock import DeviceLock, locked
from opdock.scheduling.lowering import Note
from opdock.scheduling.plan import Plan
from opdock.scheduling.queue import Queue
from opdock.scheduling.runs import Backlog
from opdock.scheduling.schedule import Schedule, check_fits, make_schedule
from opdock.splitting.base import Split
from opdock.storage import State, Values


class Scheduler:
    """Runs graphs on `devices`, given in order of preference. Any thread may call it.

    It opens and closes the devices given by name, or the default one if there are none. A device
    serves one scheduler at a time. `split` says how the devices share each graph. The cache behind
    `plan` keeps `max_plans`, or up to three times as many while their inputs, outputs and programs
    together take no more than `plan_bytes` on each device. Plans share their scratch, but a plan
    that outgrows it takes another, so `scratch_bytes` may ask each device for more at first.
    """

    def __init__(
        self,
        *devices: Device | str,
        max_plans: int = 32,
        split: Split | None = None,
        plan_bytes: Sequence[int] = (),
        scratch_bytes: Sequence[int] = (),
    ) -> None:
        with ExitStack() as stack:
            self.devices: tuple[Device, ...] = tuple(
                device if isinstance(device, Device) else stack.enter_context(open_device(device))
                for device in devices or [None]
            )
            if len({id(device) for device in self.devices}) < len(self.devices):
                raise InputError("a scheduler cannot use one device object twice; open it again")
            self._storages = [DeviceStorage(Queue(device)) for device in self.devices]
            for storage in self._storages:
                stack.callback(storage.queue.close)
            # All queues drain first, since closing one may close a joint program of the others.
            for storage in self._storages:
                stack.callback(storage.queue.drain)
            self._lock = DeviceLock(device.info for device in self.devices)
            self._backlog = Backlog(self._lock)
            stack.callback(self._backlog.flush)
            self._cleanup = stack.pop_all()
        self.split: Split = split or Split()
        self.max_plans: int = max_plans
        self._plan_bytes = plan_bytes
        for storage, size in zip(self._storages, scratch_bytes, strict=False):
            storage.least_scratch = size
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self._loans = Loans()
        self._warned: set[Note] = set()

    @locked
    def schedule(self, graph: Graph) -> Schedule:
        """Decide placement and memory, and allocate nothing."""
        return make_schedule(graph, self.devices, self.split)

    @locked
    def compile(self, graph: Graph | Schedule) -> Plan:
        """A new plan with all of its memory in place, or an `OutOfMemoryError` with the numbers.

        If memory is short, the cached plans are dropped first.
        """
        schedule = graph if isinstance(graph, Schedule) else self.schedule(graph)
        if schedule._devices != self.devices:
            raise InputError("this schedule was made for other devices")
        self._backlog.flush()
        self._backlog.save_lazy_outputs()
        layouts = list(zip(self._storages, schedule._layouts, strict=True))
        try:
            needs = [storage.check(layout) for storage, layout in layouts]
        except OutOfMemoryError:
            self._plans.clear()  # They can be made again, and hold memory of their own.
            needs = [storage.check(layout) for storage, layout in layouts]
        self._warn(schedule)
        places = [storage.allocate(layout) for storage, layout in layouts]
        queues = [storage.queue for storage in self._storages]
        plan = Plan(schedule, queues, places, self._backlog, self._loans)
        # Its programs may hold more than their devices foresaw.
        for (sizes, info), actual in zip(needs, plan.memory, strict=True):
            check_fits(sizes | {"program": actual["program"]}, info)
        return plan

    @locked
    def plan(self, key: Hashable, build: Callable[[], Graph | Schedule]) -> Plan:
        """The cached plan for `key`, which must stand for all that `build` depends on."""
        if (plan := self._plans.get(key)) is not None:
            self._plans.move_to_end(key)
            return plan
        plan = self._plans[key] = self.compile(build())
        while len(self._plans) > self.max_plans and not self._has_room_for_more_plans():
            self._plans.popitem(last=False)
        return plan

    @locked
    def write(self, state: State, values: Values) -> None:
        """Replace all of `state`, once the runs that use it are over."""
        array = state._checked(values)
        self._backlog.flush()
        for shard, index in self.split._shards(state):
            home = self._home(shard)
            home.queue.write(home.state(shard), 0, shard.dtype.encode(array[index]).reshape(-1))

    @locked
    def read(self, state: State) -> Array:
        """A copy of `state`, once the runs that write it are over."""
        values = np.empty(state.shape, state.dtype.numpy or np.float32)
        self._backlog.flush()
        for shard, index in self.split._shards(state):
            home = self._home(shard)
            if shard.nbytes:
                data = home.queue.read(home.state(shard), 0, shard.nbytes)
                values[index] = shard.dtype.decode(data).reshape(shard.shape)
        return values

    @locked
    def borrow(self, state: State) -> Array:
        """The memory of `state` as an array with no copy, once the runs that use it are over.

        A plan that uses the state refuses to run while this array, or any view of it, is alive.
        """
        refusal = f"state {state.name} cannot be borrowed, so use `read` and `write`"
        if state.dtype.numpy is None:
            raise InputError(f"{refusal}: NumPy has no {state.dtype}")
        (shard, _), *others = self.split._shards(state)
        if others or shard.shape != state.shape:
            raise InputError(f"{refusal}: it is split over several devices")
        self._backlog.flush()
        home = self._home(shard)
        if (memory := home.queue.share(home.state(shard))) is None:
            raise InputError(f"{refusal}: {home.queue.device.info.name} shares no memory")
        return self._loans.lend(shard, np.ndarray(state.shape, state.dtype.numpy, memory))

    @locked
    def release(self, state: State) -> None:
        """Free `state`, and drop the cached plans that bind it. A plan held elsewhere keeps it."""
        self._backlog.flush()
        homes = {shard: self._home(shard) for shard, _ in self.split._shards(state)}
        self._plans = OrderedDict(
            (key, plan)
            for key, plan in self._plans.items()
            if not any(x in plan.schedule._layouts[x.device].states for x in homes)
        )
        for shard, home in homes.items():
            home.release(shard)
            home.queue.drain()
        for home in homes.values():
            home.queue.collect()

    def close(self) -> None:
        """Wait for every run, and free everything. Its plans can no longer run."""
        if not self._lock.refusal:  # A forked child must not free what its parent still uses.
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @locked
    def _close(self) -> None:
        self._plans.clear()
        self._cleanup.close()

    def _has_room_for_more_plans(self) -> bool:
        if not self._plan_bytes or len(self._plans) > 3 * self.max_plans:
            return False
        by_device = zip(*(plan.memory for plan in self._plans.values()), strict=True)
        taken = (sum(x["input"] + x["output"] + x["program"] for x in xs) for xs in by_device)
        return all(size <= most for size, most in zip(taken, self._plan_bytes, strict=True))

    def _home(self, state: State) -> DeviceStorage:
        if not 0 <= state.device < len(self.devices):
            raise InputError(f"state {state.name}: there is no device number {state.device}")
        return self._storages[state.device]

    def _warn(self, schedule: Schedule) -> None:
        costly = (note for note in schedule.notes if note.kind in ("fallback", "converted"))
        if new := [note for note in dict.fromkeys(costly) if note not in self._warned]:
            self._warned.update(new)
            # The caller of `compile` is five frames up, counting the lock's two.
            warnings.warn("\n".join(map(str, new)), FallbackWarning, stacklevel=5)
