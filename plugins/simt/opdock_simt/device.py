"""The device that all three plugins open."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from opdock.backend import (
    Buffer,
    Bytes,
    Declined,
    Device,
    DeviceInfo,
    Packing,
    Program,
    Purpose,
    Step,
    Supported,
    TimedProgram,
    View,
)
from opdock_simt import packing, planning
from opdock_simt.planning import matmul
from opdock_simt.runtime import Runtime, Work


class SimtDevice(Device):
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    @property
    def info(self) -> DeviceInfo:
        return self.runtime.info()

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        return self.runtime.allocate(size, purpose)

    def supports(self, step: Step) -> Supported | Declined:
        answer = planning.supports(step, self.runtime.limits)
        return answer if isinstance(answer, Declined) else self.runtime.claim(step) or answer

    def packing(self, step: Step, weight: View) -> Packing | None:
        return packing.choose(step, weight)

    def pack(self, data: Bytes, target: View) -> None:
        packing.pack(data, target)

    def fuse(self, steps: Sequence[Step]) -> Iterable[range]:
        return matmul.shared_activations(steps, [not self.runtime.claim(x) for x in steps])

    def compile(self, steps: Sequence[Step]) -> Program:
        return self.runtime.bind(list(itertools.chain.from_iterable(self._work(steps))))

    def compile_timed(self, steps: Sequence[Step]) -> TimedProgram:
        return self.runtime.bind_timed(list(self._work(steps)))

    def close(self) -> None:
        self.runtime.close()

    def _work(self, steps: Sequence[Step]) -> Iterator[Sequence[Work]]:
        """That of each step."""
        workspaces: dict[int, View | None] = {}
        for step in steps:
            if step.group in workspaces:  # The first of its group has prepared the activations.
                shared = replace(step, workspace=workspaces[step.group])
                launches = planning.launches(shared, self.runtime.limits)
                yield [x for x in launches if x.kernel not in matmul.PREPARATIONS]
            elif self.runtime.claim(step):
                yield self.runtime.take_over(step)
            else:
                yield planning.launches(step, self.runtime.limits)
                if step.group is not None:
                    workspaces[step.group] = step.workspace
