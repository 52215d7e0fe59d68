"""The suite must fail a device that is wrong, and show a small case."""

import dataclasses
import math

import numpy as np
import pytest

from opdock import open_device, ops
from opdock.backend import Declined, Finished, Precision, Supported
from opdock.simulated import Wrapper
from opdock_conformance import terminal
from opdock_conformance.runner import examine
from opdock_conformance.strategies import SUBJECTS

BY_NAME = {str(subject): subject for subject in SUBJECTS}


class Altered(Wrapper):
    """The reference, with `compute(step, *operands)` in place of the definition."""

    def __init__(self, compute, precision="f32", block=0):
        super().__init__(open_device("reference"))
        self.compute, self.precision = compute, Precision(precision, block)

    def supports(self, step):
        return Supported(self.precision)

    def launch(self, program, steps):
        (step,) = steps
        operands = [view.load(view.buffer.memory) for view in step.inputs]
        with np.errstate(all="ignore"):
            result = self.compute(step, *operands)
            if result is None:
                return program.run()
            step.outputs[0].store(step.outputs[0].buffer.memory, result)
        return Finished()


def failure(device, subject):
    return examine(device, BY_NAME[subject], "quick", seed=0).failure


def int8(a):
    blocks = a.reshape(*a.shape[:-1], a.shape[-1] // 32, 32)
    scale = abs(blocks).max(-1, keepdims=True) / 127
    return np.nan_to_num(np.round(blocks / scale) * scale).reshape(a.shape)


def write_past_the_output(step, *_):
    step.outputs[0].buffer.memory[step.outputs[0].end] ^= 1


def change_the_input(step, x):
    if step.inputs[0] != step.outputs[0]:
        step.inputs[0].store(step.inputs[0].buffer.memory, x + 1)


def ignore_strides(step, x):
    dense = tuple(math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim))
    view = dataclasses.replace(step.inputs[0], strides=dense)
    return -view.load(view.buffer.memory) if view.end <= view.buffer.memory.size else None


@pytest.mark.parametrize(
    ("subject", "compute", "message"),
    [
        ("unary exp", lambda step, x: np.exp(x) * 1.00001, "off by"),
        ("unary tanh", lambda step, x: (np.exp(2 * x) - 1) / (np.exp(2 * x) + 1), "nan"),
        ("unary neg", ignore_strides, "must be exact"),
        ("unary abs", write_past_the_output, "outside its output"),
        ("unary abs", change_the_input, "changed"),
        ("unary abs", lambda step, x: 1 / 0, "ZeroDivisionError"),
        ("copy f32 bf16", lambda step, x: (x.view(np.int32) & -65536).view(np.float32), "exact"),
        ("copy i32 i32", lambda step, x: x.astype(np.float32), "must be exact"),
        ("softmax", lambda step, x: np.exp(x) / np.exp(x).sum(-1, keepdims=True), "nan"),
        ("reduce sum", lambda step, x: x[..., :1024].sum(-1, keepdims=True, dtype=float), "off by"),
        ("matmul f32", lambda step, a, b: a.astype(np.float16) @ b.mT, "off by"),
        ("matmul q8_0", lambda step, a, b: int8(a) @ b.mT, "off by"),
    ],
)
def test_a_fault_is_caught(subject, compute, message):
    assert message in failure(Altered(compute), subject).message


def test_a_declared_precision_is_allowed_but_hides_no_dropped_term():
    def dropping(step, a, b):
        return int8(a)[..., 1:] @ b[..., 1:].mT if a.shape[-1] > 256 else None

    assert not failure(Altered(lambda step, a, b: int8(a) @ b.mT, "int8", 32), "matmul q4_0")
    assert failure(Altered(dropping, "int8", 32), "matmul q4_0")
    assert "not allowed" in failure(Altered(lambda *_: None, "int8", 32), "matmul f16").message


def test_a_device_that_supports_nothing_fails():
    device = Altered(None)
    device.supports = lambda step: Declined("no")
    assert "mandatory" in failure(device, "matmul f16").message
    assert "mandatory" in failure(device, "softmax").message


def test_a_failure_is_shrunk_and_shown(capsys):
    device = Altered(lambda step, x: np.where(np.arange(x.shape[-1]) < 8, abs(x), 99))
    assert not terminal.conform(device, [BY_NAME["unary abs"]], "quick", seed=5)
    shown = capsys.readouterr().out
    assert "out[8] is 99" in shown
    assert "x: f32[9]\n" in shown
    assert "opdock conform reference --op unary --profile quick --seed 5" in shown


def test_a_seed_repeats_its_cases():
    def cases(seed):
        seen = []
        examine(
            Altered(lambda step, x: seen.append(x.tobytes())), BY_NAME["softmax"], "quick", seed
        )
        return seen

    assert cases(1) == cases(1) != cases(2)


def test_every_op_has_a_strategy():
    assert {subject.op for subject in SUBJECTS} == set(ops.ALL)


def test_the_command_shows_progress_and_a_table_and_leaves_no_files(opdock, tmp_path):
    result = opdock("conform", "reference", "--profile", "quick", "--op", "softmax", "--op", "rope")
    assert result.returncode == 0
    assert "%] rope" in result.stderr
    assert "passed all 3 subjects" in result.stdout
    assert not list(tmp_path.iterdir())


def test_bad_names_are_refused(refused):
    assert "unknown device 'tpu'" in refused("conform", "tpu")
    assert "unknown op 'conv'" in refused("conform", "reference", "--op", "conv")
