"""A plugin whose GPUs are `cpu` in disguise. The last has the fault that CARD_FAULT names."""

import os
import signal
import time
from dataclasses import replace

import numpy as np

from opdock import OutOfMemoryError, hookimpl, open_device, ops
from opdock.backend import Backend, Finished
from opdock.simulated import Wrapper

CARDS = int(os.environ.get("CARDS", "1"))


def one_percent_high(out):
    return out * 1.01


def last_column_lost(out):
    out[:, -1] = 0
    return out


def raise_memory_error(out):
    raise MemoryError


def q4_k(rows=lambda count: True):
    """Picks the matmuls with a Q4_K weight that have such a number of rows."""
    return lambda step: (
        step.op is ops.matmul and step.types[1].name == "q4_k" and rows(step.outputs[0].shape[0])
    )


def is_square_decode(step):
    """The check before a first use has decode steps in Q4_K too, but none of this size."""
    return q4_k(lambda rows: rows == 1)(step) and step.inputs[1].shape == (256, 256)


# Each fault picks some steps, and does something to their output.
FAULTS = {
    "scale": (q4_k(), one_percent_high),
    "decode": (is_square_decode, last_column_lost),
    "small batch": (q4_k(lambda rows: 8 < rows <= 16), last_column_lost),
    "crash": (q4_k(), lambda out: os.abort()),
    "hang": (q4_k(), lambda out: time.sleep(600)),
    "SIGKILL": (q4_k(), lambda out: os.kill(os.getpid(), signal.SIGKILL)),
    "SIGTERM": (q4_k(), lambda out: os.kill(os.getpid(), signal.SIGTERM)),
    "MemoryError": (q4_k(), raise_memory_error),
}


class Card(Wrapper):
    def __init__(self, index):
        super().__init__(open_device("cpu", threads=1))
        self.index, self.fault = index, os.environ.get("CARD_FAULT") * (index == CARDS - 1)

    @property
    def info(self):
        return replace(self.inner.info, name=f"card:{self.index}", kind="gpu")

    def allocate(self, size, purpose):
        if self.fault == "full":
            raise OutOfMemoryError("another process has taken it all")
        return super().allocate(size, purpose)

    def fuse(self, steps):
        return ()

    def compile(self, steps):
        programs = [self.inner.compile([step]) for step in steps]
        return self.relay(Steps(programs), steps)

    def launch(self, program, steps):
        hits, spoil = FAULTS.get(self.fault, (lambda step: False, None))
        for each, step in zip(program.programs, steps, strict=True):
            each.run().wait()
            if hits(step):
                (out,) = step.outputs
                memory = out.buffer.read(0, out.end)
                out.store(memory, spoil(np.array(out.load(memory))))
                out.buffer.write(0, memory)
        return Finished()


class Steps:
    def __init__(self, programs):
        self.programs = programs

    def close(self):
        for program in self.programs:
            program.close()


class CardBackend(Backend):
    name, interface = "card", (1, 0)

    def devices(self):
        cards = [Card(index) for index in range(CARDS)]
        infos = [card.info for card in cards]
        for card in cards:
            card.close()
        return infos

    def open(self, index, options):
        return Card(index)


@hookimpl
def opdock_backends():
    return [CardBackend()]
