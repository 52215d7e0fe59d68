"""What the tests run in a process that has loaded ggml: `python scenarios.py NAME...`."""

import ctypes
import os
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from opdock import (
    DeviceLostError,
    FallbackWarning,
    Graph,
    OutOfMemoryError,
    Registry,
    Scheduler,
    State,
    dtypes,
    installed,
    open_device,
    ops,
)
from opdock_ggml import adapters, library, plugin, prototypes

NATIVE_OPS = {op.name for op in ops.ALL} - {"where", "top_k", "causal_conv1d", "gated_delta"}
PREFERRED = (
    "copy f32 f16",
    "unary gelu",
    "binary sub f32",
    "reduce sum",
    "gather_rows q8_0",
    "scatter_rows f16",
    "matmul q8_0",
    "matmul_experts q4_0",
    "attention f16",
)


def adapter():
    return adapters.found(os.environ["OPDOCK_GGML_PATH"])[0]


def listing():
    first = installed().resolve("ggml")
    assert (first.name, first.kind, first.accelerator) == ("ggml:0", "software", True)
    assert "ggml's CPU" in first.description
    assert installed().resolve().name.partition(":")[0] != "ggml"
    with open_device("ggml") as device, pytest.raises(OutOfMemoryError):
        device.allocate(1 << 60, "state")


def another_layout():
    class Shifted(ctypes.Structure):
        _fields_ = (("new", ctypes.c_int64), *prototypes.TensorHead._fields_)

    library.TensorHead = Shifted
    print(Registry({"ggml": plugin}).listings()[0].problem)


def as_an_unknown_gpu():
    """Take the paths for a backend of which nothing is known, with the CPU computing."""
    adapter().on_host = adapter().plain_blocks = False
    adapter().backend = "Unknown"


def every_op(*names):
    """A few cases of each op's subjects, in this process. Only an f16 may overflow."""
    from opdock_conformance import search
    from opdock_conformance.cases import ViolationError
    from opdock_conformance.layers import SUBJECTS

    chosen = {x.op: x for x in SUBJECTS if x.layer == "ops" and x.op in (names or NATIVE_OPS)}
    chosen |= {x.op: x for x in SUBJECTS if x.op in chosen and x.name in PREFERRED}
    native = set()
    with installed().open("ggml", threads=2, vet=False) as device:
        for subject in chosen.values():
            for case in search.cases(subject, "first use", 0):
                answer = case.attempt(device)
                if isinstance(answer, ViolationError):
                    assert answer.overflow, f"{subject}: {answer}\n{case}"
                    assert answer.overflow.largest > 65504, f"{subject}: {answer}\n{case}"
                elif answer.route == "native":
                    native.add(subject.op)
    assert native == set(names or NATIVE_OPS)


def unknown_gpu_ops():
    as_an_unknown_gpu()
    every_op("attention", "matmul", "gather_rows")
    rng, graph = np.random.default_rng(0), Graph()  # A GPU takes each of these in several nodes.
    x, experts = rng.standard_normal((70000, 2), np.float32), np.float32([[[1, 0]], [[0, 1]]])
    rows, ids = graph.constant(x), rng.integers(2, size=(len(x), 1), dtype=np.int32)
    graph.output("norm", ops.rms_norm(rows, eps=1e-6))
    graph.output(
        "mix",
        ops.matmul_experts(graph.constant(experts), rows[:, None], graph.constant(ids, dtypes.i32)),
    )
    with installed().open("ggml", vet=False) as device, Scheduler(device) as scheduler:
        results = scheduler.compile(graph).run({})
    expected = x / np.sqrt((x * x).mean(axis=1, keepdims=True) + 1e-6)
    np.testing.assert_allclose(results["norm"], expected, 1e-5)
    np.testing.assert_array_equal(results["mix"][:, 0], np.take_along_axis(x, ids, axis=1))


def ids_that_change():
    """What steps share of their ids must be computed anew after a step writes those."""
    graph, values = Graph(), np.arange(8, dtype=np.float32).reshape(4, 2)
    table, ids = graph.constant(values), graph.tensor(state := State("ids", dtypes.i32, (3,)))
    graph.output("before", ops.gather_rows(table, ids))
    ops.copy(graph.input("new", dtypes.i32, (3,)), out=ids)
    graph.output("after", ops.gather_rows(table, ids))
    with open_device("ggml") as device, Scheduler(device) as scheduler:
        plan = scheduler.compile(graph)
        scheduler.write(state, np.array([3, -1, 0], np.int32))
        results = plan.run({"new": np.array([2**31 - 1, 1, 4], np.int32)})
        device.close()
        with pytest.raises(DeviceLostError, match="closed"):
            plan.run({"new": np.zeros(3, np.int32)})
    assert results["before"].tolist() == [[6, 7], [0, 0], [0, 1]]
    assert results["after"].tolist() == [[0, 0], [2, 3], [0, 0]]


def a_spoilt_cell():
    """It must show in the sequence that sees it, and in no other."""
    for value in np.inf, 1e5:
        graph, cache = Graph(), np.ones((32, 2, 32), np.float32)
        spoilt = cache.copy()
        spoilt[20, 1, 0] = value
        spans = [[token // 16, 0, token % 16 + 1] for token in range(32)]
        operands = [graph.constant(x) for x in (cache, spoilt, np.ones((32, 4, 32), np.float32))]
        operands += (graph.constant(x, dtypes.i32) for x in ([[0], [1]], spans))
        graph.output("y", ops.attention(*operands, page_size=16, scale=1))
        with open_device("ggml") as device, Scheduler(device) as scheduler:
            y = scheduler.compile(graph).run({})["y"][..., 0]
        sees = (np.arange(32) >= 20)[:, None] & (np.arange(4) >= 2)
        np.testing.assert_allclose(y[~sees], 1, 2e-3)
        assert not (y[sees] < 1000).any()


def a_long_softmax():
    graph, x = Graph(), np.full((3, 20480), -np.inf, np.float32)
    x[0], x[:2, 1024] = 0, 100
    graph.output("y", ops.softmax(graph.constant(x)))
    with open_device("ggml") as device, Scheduler(device) as scheduler:
        np.testing.assert_allclose(scheduler.compile(graph).run({})["y"], x == 100, atol=1e-6)


def one_call_for_a_step():
    """A Llama's step is one graph, with nothing left to another device."""
    import tempfile

    from opdock_llm import Model
    from opdock_testing import write_model

    ggml, calls = adapter().library, Counter()
    compute = ggml.ggml_backend_graph_compute
    ggml.ggml_backend_graph_compute = lambda *x: calls.update(["graphs"]) or compute(*x)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        with Model.load(write_model("llama", Path(folder)), "ggml", threads=1) as model:
            calls.clear()
            model.logits([3, 4, 5])
    assert calls == {"graphs": 1}


def families(*names):
    from opdock_testing import FAMILIES, check_family

    warnings.simplefilter("ignore", FallbackWarning)
    for family in names or FAMILIES:
        check_family(family, "ggml", tolerance=5e-3)


def samples(folder):
    from opdock_testing.running import distance, whole

    warnings.simplefilter("ignore", FallbackWarning)
    for path in sorted(Path(folder).glob("*/model.gguf")):
        expected = np.load(path.with_name("expected.npz"))
        error = distance(whole(path, "ggml", expected["tokens"].tolist()), expected["logits"])
        assert error < 5e-3, (path, error)
        print(path.parent.name)


if __name__ == "__main__":
    for call in sys.argv[1:]:
        name, *arguments = call.split(",")
        globals()[name](*arguments)
