"""Devices that only the workers have. On `moody`, a step's label says how its run goes."""

import os
import time
from dataclasses import replace

from opdock import DeviceError, OutOfMemoryError, hookimpl, open_device
from opdock.backend import Backend, SingleDeviceBackend
from opdock.simulated import Wrapper


class PrivateError(OutOfMemoryError):
    pass


class Moody(Wrapper):
    @property
    def info(self):
        return replace(self.inner.info, name="moody", kind="software", driver=str(os.getpid()))

    def allocate(self, size, purpose):
        if size == 13:
            raise PrivateError("unlucky")
        if size == 14:
            raise KeyError("a bug")
        return super().allocate(size, purpose)

    def launch(self, program, steps):
        mood, _, seconds = steps[0].label.partition(" ")
        if mood == "fail":
            raise DeviceError("a bad run")
        if mood == "sleep":
            time.sleep(float(seconds))
        return program.run()


class MoodyBackend(Backend):
    name, interface = "moody", (1, 0)

    def devices(self):
        return [self.open(0, None).info]

    def open(self, index, options):
        return Moody(open_device("reference"))


class Compiler(Wrapper):
    """Its programs hold a byte for each value that need not be stored."""

    @property
    def info(self):
        return replace(self.inner.info, name="compiler", kind="software")

    def program_memory(self, steps):
        return 100 * len(steps)

    def compile(self, steps):
        assert all(steps.value(x).whole.buffer is x.buffer for step in steps for x in step.views)
        program = self.inner.compile(steps)
        program.memory_used = lambda: sum(not (x.live_in or x.live_out) for x in steps.values)
        return program


class CompilerBackend(SingleDeviceBackend):
    name, interface = "compiler", (1, 1)

    def device(self, options):
        return Compiler(open_device("reference"))


@hookimpl
def opdock_backends():
    return [MoodyBackend(), CompilerBackend()]
