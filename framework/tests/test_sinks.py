"""Attention's sinks: an input that a step may lack, and that interface 1.0 never gets."""

import numpy as np
import pytest

from opdock import Graph, GraphError, Scheduler, TensorParallel, Weight, open_device, ops
from opdock.dtypes import f32, i32
from opdock.simulated import Wrapper

HEADS, CELLS, SIZE = 4, 8, 16
RNG = np.random.default_rng(0)
X, WQ, K, V = (
    RNG.normal(size=shape)
    for shape in ((3, 32), (HEADS * SIZE, 32), (CELLS, 2, SIZE), (CELLS, 2, SIZE))
)
SINKS, STOPS, SCALE = np.array([-3.0, 0.5, 4.0, 200.0]), (0, 1, CELLS), 0.05


class Recording(Wrapper):
    def __init__(self, interface):
        super().__init__(open_device("reference"))
        self.interface, self.offered, self.ran = interface, [], []

    def supports(self, step):
        self.offered.append(step)
        return super().supports(step)

    def compile(self, steps):
        self.ran += (step for step in steps if step.op is ops.attention)
        return super().compile(steps)


def attended(scheduler, sinks=SINKS):
    graph = Graph()
    wq, k, v = (graph.tensor(Weight.from_array("w", x)) for x in (WQ, K, V))
    q = ops.matmul(graph.input("x", f32, X.shape), wq).reshape(len(X), HEADS, SIZE)
    indices = graph.constant([[0]], i32), graph.constant([(0, 0, stop) for stop in STOPS], i32)
    given = None if sinks is None else graph.tensor(Weight.from_array("sinks", sinks))
    graph.output("y", ops.attention(k, v, q, *indices, sinks=given, page_size=CELLS, scale=SCALE))
    return scheduler.compile(graph).run({"x": X})["y"]


def expected():
    out, q = np.zeros((len(X), HEADS, SIZE)), (X @ WQ.T).reshape(len(X), HEADS, SIZE)
    for token, head in np.ndindex(out.shape[:2]):
        k, v = (table[: STOPS[token], head // 2] for table in (K, V))
        powers = np.exp(SCALE * k @ q[token, head])
        out[token, head] = powers @ v / (powers.sum() + np.exp(SINKS[head]))
    return out


@pytest.mark.parametrize(("interface", "inputs"), [((1, 0), set()), ((1, 1), {4})])
def test_only_a_plugin_that_knows_sinks_is_offered_them(interface, inputs):
    with Recording(interface) as device, Scheduler(device) as scheduler:
        np.testing.assert_allclose(attended(scheduler), expected(), atol=1e-5)
    assert {len(x.inputs) for x in device.offered if x.op is ops.attention} == inputs


def test_a_call_without_sinks_is_that_of_the_first_interface():
    with Recording((1, 0)) as device, Scheduler(device) as scheduler:
        attended(scheduler, None)
    (step,) = device.ran
    assert (len(step.inputs), set(step.attrs)) == (3, {"page_size", "scale", "softcap"})


def test_each_device_of_a_tensor_split_gets_the_sinks_of_its_heads():
    with (
        Recording((1, 1)) as first,
        Recording((1, 1)) as second,
        Scheduler(first, second, split=TensorParallel([1, 1])) as scheduler,
    ):
        np.testing.assert_allclose(attended(scheduler), expected(), atol=1e-5)
    assert [step.inputs[3].shape for step in first.ran + second.ran] == [(2,), (2,)]


def test_there_is_one_sink_for_each_head():
    with Scheduler("reference") as scheduler, pytest.raises(GraphError, match=r"f32\[4\]"):
        attended(scheduler, SINKS[:2])
