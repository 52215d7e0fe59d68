"""The device that all three plugins open."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from opdock.backend import (
    Buffer,
    Bytes,
    Declined,
    Device,
    DeviceInfo,
    Fence,
    Packing,
    Program,
    Purpose,
    Step,
    Supported,
    TimedProgram,
    Timing,
    View,
    fusions,
)
from opdock_simt import packing, planning
from opdock_simt.planning import fused
from opdock_simt.runtime import Launch, Runtime


class SimtDevice(Device):
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    @property
    def info(self) -> DeviceInfo:
        return self.runtime.info()

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        return self.runtime.allocate(size, purpose)

    def supports(self, step: Step) -> Supported | Declined:
        return planning.supports(step, self.runtime.limits)

    def packing(self, step: Step, weight: View) -> Packing | None:
        return packing.choose(step, weight)

    def pack(self, data: Bytes, target: View) -> None:
        packing.pack(data, target)

    def fuse(self, steps: Sequence[Step]) -> Iterable[range]:
        return [run for run, _ in fusions(steps)]

    def compile(self, steps: Sequence[Step]) -> Program:
        return self.runtime.bind([x for task in self._tasks(steps) for x in self._work(task)])

    def compile_timed(self, steps: Sequence[Step]) -> TimedProgram:
        tasks, places = self._tasks(steps), defaultdict[int, deque[int]](deque)
        for at, step in enumerate(steps):
            places[id(step)].append(at)  # One step may come twice.
        indices = [sorted(places[id(step)].popleft() for step in task.steps) for task in tasks]
        return _TimedTasks(self.runtime.bind_timed([*map(self._work, tasks)]), indices)

    def close(self) -> None:
        self.runtime.close()

    def _tasks(self, steps: Sequence[Step]) -> list[fused.Task]:
        return fused.tasks(steps, self.runtime.limits)

    def _work(self, task: fused.Task) -> Sequence[Launch]:
        if task.grids is not None:
            return planning.within_limits(task.grids, self.runtime.limits)
        (step,) = task.steps
        return planning.launches(step, self.runtime.limits)


class _TimedTasks(TimedProgram):
    """Gives each timing of a program of tasks to the steps of its task."""

    def __init__(self, timed: TimedProgram, steps: Sequence[Sequence[int]]) -> None:
        self._timed, self._steps = timed, steps

    def run(self) -> Fence:
        return self._timed.run()

    def timings(self) -> Sequence[Timing]:
        return [
            Timing(tuple(step for task in tasks for step in self._steps[task]), start, stop)
            for tasks, start, stop in self._timed.timings()
        ]

    def close(self) -> None:
        self._timed.close()
