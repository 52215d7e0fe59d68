"""Capture, peer copies and NCCL are used when they work, and step down when they do not."""

from contextlib import ExitStack, closing

import numpy as np
import pytest

from opdock import DeviceLostError, Graph, Scheduler, State, ops
from opdock.backend import Region
from opdock.dtypes import f32
from opdock_simt.on_cupy import probation
from opdock_simt.runtime import StepDownWarning

WAYS = pytest.mark.parametrize("way", ["fails", "wrong"])


@pytest.fixture
def fault(monkeypatch):
    return lambda name: monkeypatch.setenv("STANDIN_FAULTS", name)


@pytest.fixture
def _captures(backend):
    if backend == "hip":
        pytest.skip("HIP programs are never captured")


def chain(scheduler):
    graph = Graph()
    graph.output("y", (graph.input("x", f32, (2,)) + 1) * 3 - 2)
    return scheduler.compile(graph)


def relayed(first, second):
    """Ten times `near` is added to `far` after each of three increments, with no wait between."""
    near, far, graph = State("near", f32, (1,)), State("far", f32, (1,), device=1), Graph()
    ops.binary("add", graph.tensor(near), graph.constant([1.0]), out=graph.tensor(near))
    ops.binary("add", graph.tensor(far), graph.tensor(near) * 10, out=graph.tensor(far))
    with Scheduler(first, second) as scheduler:
        scheduler.write(near, [0])
        scheduler.write(far, [0])
        plan = scheduler.compile(graph)
        for _ in range(3):
            plan.submit()
        return scheduler.read(far)


def regions(devices, stack):
    return [Region(x, stack.enter_context(closing(x.allocate(4, "state"))), 0, 4) for x in devices]


def test_a_run_is_one_graph_launch_on_cuda_and_none_on_hip(gpu, counts, backend):
    with Scheduler(gpu()) as scheduler:
        plan = chain(scheduler)
        before = np.array([counts("graph launches"), counts("launches")])
        assert [plan.run({"x": [x, 0]})["y"][0] for x in (1, 2)] == [4, 7]
        after = np.array([counts("graph launches"), counts("launches")])
    assert list(after - before) == ([2, 0] if backend == "cuda" else [0, 6])


@WAYS
@pytest.mark.usefixtures("_captures")
def test_capture_steps_down(gpu, counts, fault, way):
    fault(f"capture-{way}")
    with Scheduler(device := gpu()) as scheduler:
        with pytest.warns(StepDownWarning, match="graph capture on cuda:0"):
            chain(scheduler)
        before = counts("graph launches")
        assert chain(scheduler).run({"x": [1, 2]})["y"].tolist() == [4, 7]
    assert counts("graph launches") == before
    assert device.runtime.self_check()["graph capture"].startswith("stepped down")


@pytest.mark.usefixtures("_captures")
def test_capture_steps_down_if_it_fails_after_its_check(gpu, fault):
    with Scheduler(gpu()) as scheduler:
        captured = chain(scheduler)
        fault("capture-fails")
        with pytest.warns(StepDownWarning, match="graph capture"):
            plain = chain(scheduler)
        assert [plan.run({"x": [1, 2]})["y"].tolist() for plan in (plain, captured)] == [[4, 7]] * 2


@pytest.mark.parametrize("checked", [False, True])
@pytest.mark.usefixtures("_captures")
def test_a_lack_of_memory_does_not_end_capture(gpu, counts, fault, checked):
    with Scheduler(gpu()) as scheduler:
        if checked:
            chain(scheduler)
        fault("capture-full")
        plain = chain(scheduler)
        fault("")
        captured, before = chain(scheduler), counts("graph launches")
        assert [plan.run({"x": [1, 2]})["y"].tolist() for plan in (plain, captured)] == [[4, 7]] * 2
    assert counts("graph launches") - before == 1


def test_a_check_that_hangs_loses_the_device_and_waits_no_more(gpu, fault, monkeypatch):
    monkeypatch.setattr(probation, "PATIENCE", 0.01)
    with gpu(2) as device:  # Its memory is never given back, so not that of the other tests.
        fault("hang")
        with pytest.raises(DeviceLostError, match="hung"):
            device.runtime.self_check()
        with pytest.raises(DeviceLostError, match="hung"):
            device.allocate(4, "state")


def test_an_absent_library_is_no_fault(gpu, monkeypatch):
    monkeypatch.setattr("cupy.cuda.nccl.available", False)
    verdicts = gpu().runtime.self_check()
    assert [text.partition(":")[0] for text in verdicts.values()].count("absent") == 1


@pytest.mark.parametrize("second", [1, 0], ids=["another GPU", "the same GPU"])
def test_a_transfer_is_a_peer_copy(gpu, counts, second):
    assert relayed(gpu(0), gpu(second)) == 10 + 20 + 30
    assert counts("peer copies") == 1 + 3


def test_a_transfer_to_another_backend_goes_through_the_host(gpu, counts):
    assert relayed(gpu(), "reference") == relayed("reference", gpu()) == 10 + 20 + 30
    assert counts("peer copies") == 0


@WAYS
def test_peer_copies_step_down(gpu, counts, fault, way):
    fault(f"peer-{way}")
    with pytest.warns(StepDownWarning, match="copying from"):
        assert relayed(gpu(0), gpu(1)) == 10 + 20 + 30
    assert counts("peer copies") == 1


@WAYS
def test_all_reduce_steps_down(gpu, fault, way):
    fault(f"nccl-{way}")
    with ExitStack() as stack:
        parts = regions([gpu(0), gpu(1), gpu(2)], stack)
        with pytest.warns(StepDownWarning, match="CCL on"):
            assert parts[0].device.compile_all_reduce(parts) is None
        assert parts[0].device.compile_all_reduce(parts) is None


def test_two_handles_on_one_gpu_have_no_all_reduce(gpu):
    with ExitStack() as stack:
        parts = regions([gpu(0), gpu(0)], stack)
        assert parts[0].device.compile_all_reduce(parts) is None
