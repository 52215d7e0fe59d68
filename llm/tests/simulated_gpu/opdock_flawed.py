"""A plugin whose device is `cpu` with the faults that FLAWS names, joined by commas.

It fuses each glu with the three steps before it, and runs every step as a program of its own.
"""

import os
import signal
import time
from dataclasses import replace

import numpy as np

from opdock import DeviceError, DeviceLostError, hookimpl, open_device, ops
from opdock.backend import Backend, Finished, Program
from opdock.simulated import Wrapper

FLAWS = os.environ.get("FLAWS", "").split(",")
MARK = 7.25
"""A value that no made-up weight has."""


def load(view):
    return np.array(view.load(view.buffer.read(0, view.end)))


def change(view, edit):
    memory = view.buffer.read(0, view.end)
    view.store(memory, edit(np.array(view.load(memory))))
    view.buffer.write(0, memory)


def fail(error):
    raise error


def matmul_with(name, rows=lambda count: True):
    def hits(step, earlier):
        return step.op is ops.matmul and name in step.label and rows(step.outputs[0].shape[0])

    return hits


def marked(step, earlier):
    return step.op is ops.matmul and (load(step.inputs[1]) == MARK).any()


def long_context(step, earlier):
    return step.op is ops.attention and load(step.inputs[2])[:, 2].max() > 1024


def several_sequences(step, earlier):
    return step.op is ops.attention and load(step.inputs[2])[:, 0].max() > 0


def glu_fused_with_matmul(step, earlier):
    fused = step.group is not None and earlier and earlier[-1].group == step.group
    return step.op is ops.glu and fused


def two_steps_after_attention(step, earlier):
    """The sum that follows attention and its projection, as if a barrier were missing."""
    return len(earlier) > 1 and earlier[-2].op is ops.attention


def late_in_a_program(step, earlier):
    return len(earlier) >= 20 and step.op is ops.rms_norm


def norm_after_sum(step, earlier):
    return step.op is ops.rms_norm and earlier and earlier[-1].op is ops.binary


def press_ctrl_c(out):
    os.kill(os.getppid(), signal.SIGINT)
    return out


def high(out):
    return out * 1.01


# Each fault picks some steps, given those before them in the program, and changes their output.
FAULTS = {
    "down": (matmul_with("ffn_down"), high),
    "nan": (matmul_with("attn_k"), lambda out: out * np.nan),
    "rope": (lambda step, earlier: step.op is ops.rope, high),
    "three rows": (matmul_with("ffn_down", lambda rows: rows == 3), high),
    "tower": (matmul_with("v.blk."), high),
    "value": (marked, high),
    "long": (long_context, high),
    "several": (several_sequences, high),
    "fusion": (glu_fused_with_matmul, high),
    "barrier": (two_steps_after_attention, high),
    "late": (late_in_a_program, high),
    "rounding": (norm_after_sum, lambda out: np.nextafter(out, np.float32(np.inf))),
    "error": (matmul_with("attn_k"), lambda out: fail(DeviceError("no such kernel"))),
    "lost": (matmul_with("attn_k"), lambda out: fail(DeviceLostError("it fell off the bus"))),
    "crash": (matmul_with("attn_k"), lambda out: os.abort()),
    "late crash": (matmul_with("blk.1.attn_k"), lambda out: os.abort()),
    "program crash": (late_in_a_program, lambda out: os.abort()),
    "hang": (matmul_with("attn_k"), lambda out: time.sleep(600)),
    "killed": (matmul_with("attn_k"), lambda out: os.kill(os.getpid(), signal.SIGKILL)),
    "ctrl-c": (matmul_with("blk.1.attn_k"), press_ctrl_c),
}


class Steps(Program):
    def __init__(self, device, steps):
        self.steps = steps
        self.programs = [device.compile([replace(step, group=None)]) for step in steps]

    def run(self):
        for at, (step, program) in enumerate(zip(self.steps, self.programs, strict=True)):
            faults = (FAULTS[name] for name in FLAWS if name in FAULTS)
            edits = [edit for hits, edit in faults if hits(step, self.steps[:at])]
            program.run().wait()
            for edit in edits:
                change(step.outputs[0], edit)
        return Finished()


class Flawed(Wrapper):
    def __init__(self):
        super().__init__(open_device("cpu", threads=1))

    @property
    def info(self):
        return replace(self.inner.info, name="flawed", kind="software")

    def allocate(self, size, purpose):
        buffer = super().allocate(size, purpose)
        if "upload" in FLAWS:
            write = buffer.write

            def spoiling(offset, data):
                lost = purpose == "weight" and offset and np.float32(MARK).tobytes() in bytes(data)
                write(offset, np.zeros_like(data) if lost else data)

            buffer.write = spoiling
        return buffer

    def packing(self, step, weight):
        return None

    def fuse(self, steps):
        if "planning" in FLAWS:
            os.abort()
        return [range(max(0, at - 3), at + 1) for at, x in enumerate(steps) if x.op is ops.glu]

    def compile(self, steps):
        return Steps(self.inner, steps)


class FlawedBackend(Backend):
    name, interface = "flawed", (1, 0)

    def devices(self):
        with Flawed() as device:
            return [device.info]

    def open(self, index, options):
        return Flawed()


@hookimpl
def opdock_backends():
    return [FlawedBackend()]
