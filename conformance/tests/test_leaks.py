"""The check for leaks, in a process whose earlier cases have left it much free memory."""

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
