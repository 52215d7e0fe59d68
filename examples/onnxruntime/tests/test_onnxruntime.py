import json
import subprocess
import sys

import numpy as np
import pytest

from opdock import Graph, Scheduler, State, open_device, ops
from opdock.backend import NumpyBuffer, Step, View
from opdock.dtypes import f16, f32, i32
from opdock_testing import FAMILIES, check_family, write_model

pytest.importorskip("opdock_onnxruntime.device", reason="it needs examples/onnxruntime installed")

pytestmark = pytest.mark.filterwarnings("ignore::opdock.FallbackWarning")

CHAT = """
import json, sys
from opdock_llm import Model
from opdock_onnxruntime.device import OrtDevice

compiled, compile = [], OrtDevice.compile
OrtDevice.compile = lambda device, steps: compiled.append(steps) or compile(device, steps)
path, device, *turns = sys.argv[1:]
with Model.load(path, device, threads=1) as model:
    replies, said = [], []
    for turn in map(json.loads, turns):
        if isinstance(turn, str):
            said.append({"role": "user", "content": turn})
            replies.append("".join(model.generate(said, max_tokens=24, temperature=0)))
            said.append({"role": "assistant", "content": replies[-1]})
        else:  # A template rewrites the end of a reply, so that a page is copied.
            said = said[:-2] + turn
            replies.append(list(model.engine.submit(said, max_tokens=5)))
            said += replies[-1]
print(json.dumps([replies, len(compiled)]))
"""


def assert_chat_compiles_little_and_only_once(path, turns):
    def chat(device):
        command = [sys.executable, "-c", CHAT, path, device, *map(json.dumps, turns)]
        return json.loads(subprocess.check_output(command))

    expected, _ = chat("cpu")
    replies, compiled = chat("onnxruntime")
    assert replies == expected
    assert 0 < compiled <= 4
    assert chat("onnxruntime") == [expected, 0]


def test_a_chat_compiles_at_most_four_programs_and_a_second_start_none(tmp_path):
    turns = [list(range(3, 73)), [9, 8, 7], list(range(40, 80))]
    assert_chat_compiles_little_and_only_once(write_model("llama", tmp_path), turns)


@pytest.mark.slow
def test_so_does_a_chat_with_a_real_model(smollm):
    turns = ["What is the capital of France?", "And of Italy?", "Which of the two is larger?"]
    assert_chat_compiles_little_and_only_once(smollm, turns)


@pytest.mark.slow
def test_conformance(opdock_conform):
    """Runs once for each subject of the suite. Choose among them with `pytest -k`."""
    opdock_conform("onnxruntime")


@pytest.mark.parametrize(
    "family", [x if x == "gemma4" else pytest.param(x, marks=pytest.mark.slow) for x in FAMILIES]
)
def test_a_family_gives_the_logits_of_transformers(family):
    check_family(family, "onnxruntime")


def test_a_value_that_does_not_outlive_the_program_is_not_stored():
    graph = Graph()
    graph.output("y", ops.unary("exp", graph.input("x", f32, (4,)) + 1) * 2)
    with open_device("onnxruntime") as device, Scheduler(device) as scheduler:
        buffers, allocate = {}, device.allocate
        device.allocate = lambda size, use: buffers.setdefault(use, allocate(size, use))
        np.testing.assert_allclose(scheduler.compile(graph).run({"x": [-1] * 4})["y"], 2)
        assert not buffers["scratch"].bytes.any()


def test_attention_touches_only_the_cells_that_it_sees_and_masks_nan():
    resource = pytest.importorskip("resource")
    cells, graph = 1 << 21, Graph()  # Each table takes 256 MiB, of which two cells are in use.
    states = [State(name, f16, (1, cells, 64)) for name in "kv"]
    keys, values = (graph.tensor(state).transpose(1, 0, 2) for state in states)
    rows, ids = graph.input("rows", f32, (2, 1, 64)), graph.input("ids", i32, (2,))
    for table in keys, values:
        ops.scatter_rows(table, ids, rows)
    q, spans = graph.constant(np.ones((2, 1, 64))), graph.constant([[0, 0, 1], [0, 0, 2]], i32)
    pages = graph.arange(cells // 64)[None]
    graph.output("y", ops.attention(keys, values, q, pages, spans, page_size=64, scale=1))
    with Scheduler("onnxruntime") as scheduler:
        plan, given = scheduler.compile(graph), np.repeat([0.1, np.nan], 64).reshape(2, 1, 64)
        for _ in range(2):  # The first run also pages in the library's code.
            faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            y = plan.run({"rows": given, "ids": [0, 1]})["y"]
        assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < 100
    assert (y[0] == np.float16(0.1)).all()


def test_steps_from_no_plan_may_overlap_in_any_way():
    """They write through a transposed view, read across two writes, and reuse bytes as i32."""
    buffer = NumpyBuffer(128)
    x, turned = View.dense(buffer, 0, f32, (2, 3)), View(buffer, 32, f32, (2, 3), (1, 2))
    across, out = View.dense(buffer, 44, f32, (6,)), View.dense(buffer, 96, f32, (6,))
    steps = [
        Step(ops.unary, (), (x,), (turned,), {"kind": "neg"}),
        Step(ops.copy, (), (x,), (View.dense(buffer, 56, f32, (2, 3)),), {}),
        Step(ops.unary, (), (across,), (out,), {"kind": "abs"}),
        Step(ops.binary, (), (out, across), (View.dense(buffer, 0, i32, (6,)),), {"kind": "eq"}),
    ]
    NumpyBuffer.array(x)[...] = [[1, 2, 3], [4, 5, 6]]
    with open_device("onnxruntime") as device:
        device.compile(steps).run().wait()
    assert NumpyBuffer.array(out).tolist() == [5, 3, 6, 1, 2, 3]
    assert NumpyBuffer.array(steps[-1].outputs[0]).tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("stride", [4099, pytest.param(1, marks=pytest.mark.slow)])
def test_the_sigmoid_is_within_its_declared_error_and_needs_it(stride):
    """A stride of 1 tries each f32 of a magnitude from 2^-8 to 32. Beyond 18 it is constant."""
    start, stop = np.array([2**-8, 32], np.float32).view(np.int32)
    count, graph, worst = min(1 << 20, (stop - start) // stride), Graph(), 0
    graph.output("y", ops.unary("sigmoid", graph.input("x", f32, (2, int(count)))))
    with Scheduler("onnxruntime") as scheduler:
        plan = scheduler.compile(graph)
        for first in range(start, stop - stride, count * stride):
            x = (first + stride * np.arange(count, dtype=np.int32)).view(np.float32) * [[1], [-1]]
            worst = max(worst, abs(plan.run({"x": x})["y"] - 1 / (1 + np.exp(-x))).max())
        assert "sigmoid within 2.4e-07 absolute" in plan.explain()
    assert 2**-23 < worst <= 2**-22
