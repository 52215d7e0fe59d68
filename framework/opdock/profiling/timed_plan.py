"""Runs a plan one stage at a time, on programs that measure their steps."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from copy import copy as shallow_copy
from dataclasses import replace
from functools import partial
from time import perf_counter

import numpy as np

from opdock.backend import Step, TimedProgram, Timing
from opdock.dtypes import Array, i32
from opdock.errors import DeviceError
from opdock.profiling.attribution import Cause, causes, with_origins
from opdock.profiling.record import Copied, Launched, Record
from opdock.scheduling.liveness import Liveness
from opdock.scheduling.plan import Plan, bind
from opdock.scheduling.queue import Allocation, Queue, Ticket, without_frames
from opdock.scheduling.runs import Action, Run, raise_errors
from opdock.scheduling.staging import Launch, Transfer
from opdock.storage import State, Storage

_Stage = Callable[[], Launched | Copied]

_CLOCK_TICK = 0.02
"""How coarse the clock of a device may be, in seconds."""


class TimedPlan:
    """A second set of programs on a plan's memory. It does not keep the plan itself alive."""

    def __init__(self, plan: Plan) -> None:
        self.stepwise: set[int] = set()
        """The devices whose steps run one at a time, for want of timed programs."""
        self._stages: list[_Stage] = []
        self._fixed_costs: dict[int, tuple[int, int]] = {}
        self._index_states: dict[Storage, int] = {}
        stages = with_origins(plan.schedule)
        liveness = Liveness(stages, {x.storage for x in plan.schedule._outputs.values()})
        remaining = zip(stages, causes(stages), strict=True)
        for leg in plan._first, *plan._later:
            for queue, allocation, data in leg.uploads:
                write = partial(queue.write, allocation, 0, data)
                self._add_copy("upload", plan._queues.index(queue), data.size, Cause(), write)
            for action, (stage, cause) in zip(leg.actions, remaining, strict=False):
                if isinstance(stage, Launch):
                    queue, places = plan._queues[stage.device], plan._places[stage.device]
                    self._add_launch(stage, queue, *bind(stage, queue, places, liveness))
                elif isinstance(stage, Transfer):
                    size, copy = stage.storage.nbytes, partial(_complete, action)
                    self._add_copy("transfer", stage.target, size, cause, copy)
                else:
                    size, add = stage.reads()[0].storage.nbytes, partial(_complete, action)
                    self._add_copy("all-reduce", min(stage.parts), size, cause, add)

    def run(self, plan: Plan) -> tuple[Run, Record]:
        """A run that is over, on idle devices. Its `result` raises any error, as another's does."""
        record = Record(self._indices(plan), self._fixed_costs)
        run = Run(plan._backlog, [], plan._outputs, plan._lazy_outputs, ())
        try:
            for stage in self._stages:
                record.entries.append(stage())
        except DeviceError as error:
            run._error = without_frames(error)
        places = [place for _, place in plan._outputs.values() if place]
        start = perf_counter()
        run._finish()
        if places and not run._error:
            device, size = plan._queues.index(places[0].queue), sum(x.size for x in places)
            record.entries.append(Copied("download", device, size, Cause(), start, perf_counter()))
        return run, record

    def _indices(self, plan: Plan) -> dict[Storage, Array]:
        found = {x: slots[0].copy() for x, slots in plan._slots.items() if slots and x.dtype is i32}
        for state, device in self._index_states.items():
            data = plan._queues[device].read(*plan._places[device][state], state.nbytes)
            found[state] = data.view(np.int32)
        return found

    def _add_copy(
        self, name: str, device: int, size: int, cause: Cause, copy: Callable[[], None]
    ) -> None:
        def timed() -> Copied:
            start = perf_counter()
            copy()
            return Copied(name, device, size, cause, start, perf_counter())

        self._stages.append(timed)

    def _add_launch(
        self, launch: Launch, queue: Queue, steps: Sequence[Step], used: Collection[Allocation]
    ) -> None:
        for storage in (x.storage for call in launch.calls for x in call.node.inputs if x.size):
            at_home = isinstance(storage, State) and storage.device == launch.device
            if at_home and storage.dtype is i32:
                self._index_states[storage] = launch.device
        if (native := _native(launch, queue, steps, used)) is None:
            self.stepwise.add(launch.device)
        self._stages.append(native or _stepwise(launch, queue, steps, used))


def _native(
    launch: Launch, queue: Queue, steps: Sequence[Step], used: Collection[Allocation]
) -> _Stage | None:
    if (executable := queue.compile_timed(steps, used)) is None:
        return None
    program, checked = executable.program, False
    if not isinstance(program, TimedProgram):
        raise DeviceError(f"{queue.device.info.name}: `compile_timed` gave no TimedProgram")

    def run() -> Launched:
        nonlocal checked
        start = perf_counter()
        _wait([queue.launch(executable)])
        stop, timings = perf_counter(), shallow_copy(program.timings())
        if not checked:
            covered = sorted(index for timing in timings for index in timing.steps)
            if covered != list(range(len(launch.calls))) or not all(x.steps for x in timings):
                raise DeviceError(f"{queue.device.info.name} did not time each step once")
            if (claimed := timings[-1].stop - timings[0].start) > 2 * (stop - start) + _CLOCK_TICK:
                raise DeviceError(
                    f"the timings of {queue.device.info.name} span {claimed:.3g} s of a run that "
                    f"took {stop - start:.3g} s; they must be in seconds"
                )
            checked = True
        return Launched(launch, timings, start, stop)

    return run


def _stepwise(
    launch: Launch, queue: Queue, steps: Sequence[Step], used: Collection[Allocation]
) -> _Stage:
    # A step that comes with no dataflow stores all its results, even on a graph compiler.
    executables = [queue.compile([replace(step, group=None)], used) for step in steps]

    def run() -> Launched:
        timings = []
        for index, executable in enumerate(executables):
            start = perf_counter()
            _wait([queue.launch(executable)])
            timings.append(Timing((index,), start, perf_counter()))
        return Launched(launch, timings, timings[0].start, timings[-1].stop)

    return run


def _complete(action: Action) -> None:
    action(tickets := list[Ticket]())
    _wait(tickets)


def _wait(tickets: Sequence[Ticket]) -> None:
    for ticket in tickets:
        ticket.queue.wait(ticket)
    raise_errors(tickets)
