"""A device that only the workers have. A step's label says how its run goes."""

import os
import time
from dataclasses import replace

from opdock import DeviceError, OutOfMemoryError, hookimpl, open_device
from opdock.backend import Backend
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


@hookimpl
def opdock_backends():
    return [MoodyBackend()]
