"""Memory, fences, loading and the cache of kernels."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from opdock import (
    DeviceError,
    DeviceTimeoutError,
    Graph,
    OutOfMemoryError,
    Profile,
    Scheduler,
    State,
    Weight,
    dtypes,
    ops,
)
from opdock.backend import Step, View
from opdock.dtypes import f32
from opdock_simt.on_cupy import compiler, hardware
from opdock_simt.runtime import StepDownWarning
from opdock_simt.source import Kernel

INTEGRATED = os.environ["STANDIN_INTEGRATED"] == "1"
RNG = np.random.default_rng(0)


def adding(total):
    graph = Graph()
    ops.binary("add", graph.tensor(total), graph.input("x", f32, (1,)), out=graph.tensor(total))
    return graph


def doubled(device):
    graph = Graph()
    graph.output("y", graph.input("x", f32, (3,)) * 2)
    with Scheduler(device) as scheduler:
        return scheduler.compile(graph).run({"x": [1, 2, 3]})["y"].tolist()


def test_the_next_inputs_do_not_overtake_a_pending_run(gpu, counts):
    """An integrated GPU reads them in place, so only the core's wait keeps them whole."""
    total, device = State("total", f32, (1,)), gpu()
    assert (device.info.kind == "integrated") == device.info.shares_host_memory == INTEGRATED
    with Scheduler(device) as scheduler:
        scheduler.write(total, [0])
        plan, copies = scheduler.compile(adding(total)), counts("copies")
        for value in 1, 10, 100:
            plan.submit({"x": [value]})
        assert counts("copies") - copies == (0 if INTEGRATED else 3)
        assert bool(counts("mapped allocations")) == INTEGRATED
        assert scheduler.read(total) == 111


@pytest.mark.skipif(not INTEGRATED, reason="only an integrated GPU maps memory")
@pytest.mark.parametrize("way", ["fails", "wrong"])
def test_mapping_steps_down(gpu, monkeypatch, way):
    monkeypatch.setenv("STANDIN_FAULTS", f"mapping-{way}")
    with pytest.warns(StepDownWarning, match="mapped memory on"):
        assert doubled(gpu()) == [2, 4, 6]


def test_writes_and_reads_of_any_size_survive_the_reuse_of_pinned_memory(gpu):
    model = np.zeros(24 << 20, np.uint8)
    with closing(gpu().allocate(model.size, "weight")) as buffer:
        buffer.write(0, model)
        for size in 1, 3 << 20, 3 << 20, 255, 9 << 20, 4 << 20, (4 << 20) + 1, 7:
            start, data = RNG.integers(model.size - size), RNG.integers(256, size=size, dtype="u1")
            buffer.write(int(start), data)
            model[start : start + size] = data
            data[:] = 0
        assert np.array_equal(buffer.read(0, model.size), model)


def test_a_run_times_out_and_can_be_waited_for_again(gpu):
    total = State("total", f32, (1,))
    with Scheduler(gpu()) as scheduler:
        scheduler.write(total, [1])
        run = scheduler.compile(adding(total)).submit({"x": [2]})
        with pytest.raises(DeviceTimeoutError):
            run.result(timeout=0)
        run.result(timeout=60)
        assert scheduler.read(total) == 3


def test_any_thread_may_use_any_gpu(gpu):
    with ThreadPoolExecutor(1) as pool:
        assert list(pool.map(doubled, [gpu(1), gpu(2), gpu(0)])) == [[2, 4, 6]] * 3


def test_a_quantized_matmul_keeps_a_subnormal_scale(gpu):
    quants = RNG.integers(-127, 128, (8, 32)).astype(np.int8)
    scales = np.full((8, 1), 2.0**-24, np.float16)
    blocks = np.hstack([scales.view(np.uint8), quants.view(np.uint8)])
    weight = Weight.from_array("w", dtypes.q8_0.decode(blocks), dtypes.q8_0)
    graph = Graph()
    graph.output("y", ops.matmul(graph.constant(np.full((1, 32), 127.0)), graph.tensor(weight)))
    with Scheduler(gpu()) as scheduler:
        y = scheduler.compile(graph).run()["y"]
    assert y.all()
    np.testing.assert_allclose(y[0], 127 * dtypes.q8_0.decode(weight.read()).sum(1), rtol=1e-5)


def test_misuse_is_a_typed_error(gpu):
    device, other = gpu(), gpu(1)
    with pytest.raises(OutOfMemoryError, match="more than"):
        device.allocate(1 << 70, "state")
    everything = device.allocate(device.info.total_memory, "state")
    with closing(everything), pytest.raises(OutOfMemoryError, match="allocate 4 B"):
        device.allocate(4, "state")
    with closing(device.allocate(16, "state")) as buffer:
        with pytest.raises(DeviceError, match="outside a buffer of 16"):
            buffer.read(8, 9)
        view = View(buffer, 0, f32, (4,), (1,))
        with pytest.raises(DeviceError, match="another device's buffer"):
            other.compile([Step(ops.unary, (), (view,), (view,), {"kind": "neg"})])
    with pytest.raises(DeviceError, match="after it was closed"):
        buffer.write(0, np.zeros(1, np.uint8))


def test_a_gpu_that_cannot_open_does_not_spoil_the_checks_of_another(gpu, monkeypatch):
    device = gpu()
    monkeypatch.setattr(compiler, "problem", lambda target: "it is too old")
    assert "absent: it is too old" in device.runtime.self_check().values()


def test_closing_gives_back_every_handle(gpu, counts):
    gc.collect()
    held = counts("handles") - counts("released handles")
    device = gpu()
    assert doubled(device) == [2, 4, 6]
    assert set(device.runtime.self_check().values()) == {"ok"}
    device.close()
    del device
    gc.collect()
    assert counts("handles") - counts("released handles") == held


def test_kernels_are_cached_on_disk_and_a_bad_cache_is_harmless(gpu, counts, tmp_path, monkeypatch):
    monkeypatch.setenv("OPDOCK_HOME", str(tmp_path))
    assert doubled(gpu()) == doubled(gpu()) == [2, 4, 6]
    first = counts("compiles")
    assert first == len(list((tmp_path / "kernels").iterdir()))
    cached = max((tmp_path / "kernels").iterdir(), key=lambda path: path.stat().st_mtime_ns)
    cached.write_bytes(cached.read_bytes()[:-5])
    assert doubled(gpu()) == doubled(gpu()) == [2, 4, 6]
    assert counts("compiles") == first + 1
    monkeypatch.setenv("OPDOCK_HOME", str(cached))  # No folder can be made in a file.
    assert doubled(gpu()) == [2, 4, 6]


def test_a_kernel_that_does_not_compile_shows_the_log():
    with pytest.raises(DeviceError, match=r"(?s)cannot compile `broken`.*oops"):
        compiler.build(Broken("broken"), hardware.describe(0).target)


class Broken(Kernel):
    def source(self, dialect, warp):
        return "oops"


def test_a_gpu_newer_than_the_compiler_gets_ptx(backend):
    if backend == "hip":
        pytest.skip("AMD's GPUs have no portable code")
    assert "compute_90" in compiler._options(compiler.Target("sm_121", 32))[0]
    assert "sm_87" in compiler._options(compiler.Target("sm_87", 32))[0]


def test_events_time_each_step_and_are_released(gpu, counts):
    graph, device = Graph(), gpu()
    graph.output("y", graph.input("x", f32, (3,)) * 2 * 3)
    with Scheduler(device) as scheduler:
        plan = scheduler.compile(graph)
        gc.collect()
        held = counts("handles") - counts("released handles")
        with Profile(scheduler) as profile:
            assert plan.run({"x": [1, 2, 3]})["y"].tolist() == [6, 12, 18]
        scheduler.compile(Graph())  # This closes what is no longer in use.
        gc.collect()
        assert counts("handles") - counts("released handles") == held
    assert not profile.stepwise
    assert [span.name for span in profile.spans if span.calls] == ["binary"] * 2
