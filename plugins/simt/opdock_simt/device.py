"""The device that all three plugins open."""

from collections.abc import Sequence

from opdock.backend import Buffer, Declined, Device, DeviceInfo, Program, Purpose, Step, Supported
from opdock_simt import planning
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

    def compile(self, steps: Sequence[Step]) -> Program:
        work: list[Work] = []
        for step in steps:
            if self.runtime.claim(step):
                work += self.runtime.take_over(step)
            else:
                work += planning.launches(step, self.runtime.limits)
        return self.runtime.bind(work)

    def close(self) -> None:
        self.runtime.close()
