"""The check for leaks, in a process whose earlier cases have left it much free memory."""

from dataclasses import replace

import pytest

from opdock import ops
from opdock.backend import Declined, Supported
from opdock_conformance.interpreter import Interpreter
from opdock_conformance.isolation import Isolated
from opdock_conformance.layers.protocol import Churn

LEAKY = """
kept, honest = [], NumpyDevice.compile

def compile(self, steps):
    if not kept:
        [np.ones(16 << 20, np.uint8) for _ in range(12)]
    kept.append(np.ones(64 << 10, np.uint8))
    return honest(self, steps)

NumpyDevice.compile = compile
"""


def test_a_leak_cannot_hide_in_pages_that_were_freed_before(demo, tmp_path, monkeypatch):
    demo(LEAKY)
    monkeypatch.syspath_prepend(tmp_path)
    with Isolated("demo") as device:
        assert "it leaks" in str(device.attempt(Churn()))


@pytest.mark.slow
def test_an_accelerator_without_integers_is_checked_too():
    class MatmulOnly(Interpreter):
        @property
        def info(self):
            return replace(super().info, accelerator=True)

        def supports(self, step):
            return Supported() if step.op is ops.matmul else Declined("it has only matmul")

    assert Churn().attempt(MatmulOnly()).route == "native"
