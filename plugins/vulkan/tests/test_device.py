"""What the suite cannot see: barriers, submissions, the driver's limits and its errors."""

import os

import numpy as np
import pytest

from opdock import (
    DeviceError,
    DeviceLostError,
    Graph,
    OutOfMemoryError,
    Scheduler,
    State,
    Weight,
    dtypes,
    ops,
)
from opdock.dtypes import f32, i32

MIB = 1 << 20
X = np.linspace(-2, 2, 64 * 640, dtype=np.float32).reshape(64, 640)


def chain():
    """Two branches of two ops each, and their sum: three waves."""
    graph = Graph()
    x = graph.input("x", f32, X.shape)
    left, right = ops.unary("abs", x), ops.unary("neg", x)
    graph.output("left", left)
    graph.output("right", right)
    graph.output("y", left * 2 + right * 3)
    return graph


def run_chain(device):
    with Scheduler(device) as scheduler:
        y = scheduler.compile(chain()).run({"x": X})["y"]
    np.testing.assert_allclose(y, 2 * abs(X) - 3 * X, rtol=1e-6, atol=1e-6)


def test_only_hazards_have_barriers_and_a_run_only_submits(open_vulkan, driver):
    with Scheduler(open_vulkan()) as scheduler:
        plan = scheduler.compile(chain())
        recorded = [x for x in driver.calls if x in ("vkCmdDispatch", "vkCmdPipelineBarrier")]
        assert "".join("|" if "Barrier" in x else "d" for x in recorded).endswith("dd|dd|d|")
        driver.calls.clear()
        plan.run({"x": X})
        assert driver.calls == ["vkQueueSubmit", "vkWaitSemaphores", "vkGetSemaphoreCounterValue"]


def test_a_table_is_written_before_it_is_read(open_vulkan, driver):
    """Tables have no descriptors, so the validation layer cannot check this."""
    graph, segments = Graph(), [State(f"segment {at}", f32, (2, 4)) for at in range(3)]
    table, ids = list(map(graph.tensor, segments)), graph.constant([5], i32)
    ops.scatter_rows(table, ids, graph.constant([[1.0, 2, 3, 4]]))
    graph.output("row", ops.gather_rows(table[2:], graph.constant([1], i32)))
    with Scheduler(open_vulkan()) as scheduler:
        assert scheduler.compile(graph).run()["row"].tolist() == [[1, 2, 3, 4]]
    first, second = (at for at, x in enumerate(driver.calls) if x == "vkCmdDispatch")
    assert "vkCmdPipelineBarrier" in driver.calls[first:second]


def test_validation_notices_a_missing_barrier(open_vulkan, monkeypatch, lacking):
    if not os.environ.get("OPDOCK_VULKAN_VALIDATE"):
        lacking("OPDOCK_VULKAN_VALIDATE is not set")
    monkeypatch.setattr("opdock_vulkan.program.separate", lambda commands: None)
    with pytest.raises(DeviceError, match=r"READ.AFTER.WRITE"):
        run_chain(open_vulkan())


def test_long_work_is_cut_into_several_submissions(open_vulkan, driver):
    run_chain(open_vulkan(submission_work=1 << 19))
    assert driver.calls.count("vkQueueSubmit") > 10


@pytest.mark.parametrize("grid", [(7, 100, 1), (5, 3, 1)])
def test_a_small_grid(open_vulkan, driver, monkeypatch, grid):
    launched, dispatch = [], driver.real.vkCmdDispatch
    driver.vkCmdDispatch = lambda *call: launched.append(call[1:]) or dispatch(*call)
    run_chain(open_vulkan(limits={"maxComputeWorkGroupCount": grid}))
    assert launched
    assert (np.array(launched) <= grid).all()


def test_small_buffers_share_allocations(open_vulkan, driver):
    device = open_vulkan(limits={"maxMemoryAllocationCount": 4})
    buffers = [device.allocate(1000, "state") for _ in range(5000)]
    for number, buffer in enumerate(buffers[::50]):
        buffer.write(999, np.array([number], np.uint8))
    assert [buffer.read(999, 1)[0] for buffer in buffers[::50]] == list(range(100))
    with pytest.raises(OutOfMemoryError, match="allows 4 allocations"):
        buffers += [device.allocate(40 * MIB, "state") for _ in range(4)]
    for buffer in buffers:
        buffer.close()


def test_staging_carries_more_than_it_holds(open_vulkan, driver):
    buffer = open_vulkan("mapping").allocate(20 * MIB, "weight")
    data = np.random.default_rng(0).integers(256, size=20 * MIB - 5, dtype=np.uint8)
    buffer.write(3, data)
    np.testing.assert_array_equal(buffer.read(3, data.size), data)
    assert driver.calls.count("vkCmdCopyBuffer") == 6


@pytest.mark.parametrize(
    "call",
    [
        *("vkAllocateMemory", "vkBindBufferMemory", "vkMapMemory", "vkCreateDescriptorPool"),
        *("vkAllocateDescriptorSets", "vkCreateComputePipelines", "vkAllocateCommandBuffers"),
        *("vkEndCommandBuffer", "vkQueueSubmit"),
    ],
)
def test_running_out_of_memory_is_typed_and_passes(open_vulkan, driver, call):
    device = open_vulkan()
    driver.results[call] = "VK_ERROR_OUT_OF_DEVICE_MEMORY"
    with pytest.raises(OutOfMemoryError, match="Vulkan ran out of memory while"):
        run_chain(device)
    driver.results.clear()
    run_chain(device)


@pytest.mark.parametrize(
    "call", ["vkQueueSubmit", "vkWaitSemaphores", "vkGetSemaphoreCounterValue"]
)
def test_a_lost_device_is_typed_and_closes(open_vulkan, driver, call):
    device = open_vulkan()
    with Scheduler(device) as scheduler:
        plan = scheduler.compile(chain())
        driver.results[call] = "VK_ERROR_DEVICE_LOST"
        with pytest.raises(DeviceLostError):
            plan.run({"x": X})
    device.close()
    with pytest.raises(DeviceError, match="closed"):
        device.allocate(4, "state")


def test_pipelines_are_kept_and_a_damaged_cache_is_dropped(open_vulkan, tmp_path, monkeypatch):
    monkeypatch.setenv("OPDOCK_HOME", str(tmp_path))
    with open_vulkan() as device:
        run_chain(device)
    (path,) = (tmp_path / "vulkan").iterdir()
    kept = path.read_bytes()
    assert kept[36:40] == b"\1\0\0\0"  # After a digest, the version of Vulkan's own header.
    path.write_bytes(kept[:-1])
    with open_vulkan() as device:
        run_chain(device)
    assert path.read_bytes() == kept


@pytest.mark.parametrize("name", ["f16", "q4_k", "q6_k", "q8_0"])
def test_the_tiled_matmul_with_no_optional_feature(open_vulkan, name):
    rng, dtype = np.random.default_rng(0), dtypes.named(name)
    if dtype.block > 32:  # Such bytes are all finite, whatever they mean.
        data = rng.integers(48, size=(70, dtype.nbytes(512)), dtype=np.uint8)
    else:
        data = dtype.encode(rng.normal(size=(70, 512)))
    graph, a, b = Graph(), rng.normal(size=(33, 512)).astype(np.float32), dtype.decode(data)
    weight = graph.tensor(Weight.from_bytes("w", dtype, b.shape, data))
    graph.output("y", ops.matmul(graph.constant(a), weight))
    with Scheduler(open_vulkan("integer-dot,float16")) as scheduler:
        y = scheduler.compile(graph).run()["y"]
    assert (abs(y - a @ b.T.astype(float)) <= 512 * 2**-23 * (abs(a) @ abs(b).T)).all()


@pytest.mark.usefixtures("needs_vulkan")
def test_devices_says_what_to_install(opdock, tmp_path):
    listed = opdock("devices", VK_ICD_FILENAMES=str(tmp_path / "none.json"))
    assert listed.returncode == 0
    assert "there is no Vulkan driver; VK_ICD_FILENAMES confines" in listed.stdout
    assert "or install the loader and your GPU's driver" in listed.stdout

    (tmp_path / "vulkan.py").write_text("raise OSError('as the package does with no loader')")
    assert "there is no Vulkan loader; install" in opdock("devices").stdout


@pytest.mark.usefixtures("needs_vulkan")
def test_a_mistyped_feature_is_pointed_out(opdock):
    assert "'dot', but it takes" in opdock("devices", OPDOCK_VULKAN_WITHOUT="dot").stderr


@pytest.mark.usefixtures("needs_vulkan")
def test_loading_the_plugin_loads_no_driver(opdock):
    imports = opdock("--help", PYTHONPROFILEIMPORTTIME="1").stderr
    assert "opdock.cli" in imports
    assert "vulkan._vulkan" not in imports
