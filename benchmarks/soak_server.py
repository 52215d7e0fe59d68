"""The server under soak: short of memory, on a device that runs late and now and then fails."""

import random
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from opdock import OutOfMemoryError, open_device
from opdock.backend import Buffer, Device, DeviceInfo, Fence, Program, Purpose, Step
from opdock.simulated import Faulty, Lazy, Wrapper
from opdock_llm import Model, server

CONTEXT, CACHE_RAM = 2048, 1 << 20


class Unreliable(Wrapper):
    """It has memory of its own, so idle prefixes move to the host and back."""

    def __init__(self, inner: Device) -> None:
        super().__init__(inner)
        self.fault_rate, self._burst, self._rng = 0.0, 0, random.Random(0)

    @property
    def info(self) -> DeviceInfo:
        return replace(super().info, name="unreliable", shares_host_memory=False)

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        if self._rng.random() < self.fault_rate:
            raise OutOfMemoryError("simulated failure of an allocation")
        return super().allocate(size, purpose)

    def launch(self, program: Program, steps: Sequence[Step]) -> Fence:
        if self._rng.random() < self.fault_rate:
            self._burst = self._rng.choice([1, 2, 3])  # Only a repeated fault fails a request.
        failing, self._burst = self._burst > 0, max(self._burst - 1, 0)
        return Faulty(self.inner, run=int(failing)).launch(program, steps)


def main(path: str, fault_rate: str) -> None:
    settings = server.Settings(names=[Path(path).stem])
    with (
        Unreliable(Lazy(open_device("cpu", threads=1))) as device,
        Model.load(path, device, context=CONTEXT, parallel=6, cache_ram=CACHE_RAM) as model,
        server.bind("127.0.0.1", 0) as listener,
        server.listen(listener, settings) as http,
    ):
        device.fault_rate = float(fault_rate)
        server.serve(model, settings, http)


if __name__ == "__main__":
    main(*sys.argv[1:])
