import numpy as np
import pytest

from opdock import Graph, Profile, Scheduler, ops
from opdock.dtypes import f32

X = np.arange(4096, dtype=np.float32)


def profiled(device):
    graph = Graph()
    x = graph.input("x", f32, X.shape)
    graph.output("y", ops.unary("neg", x + x) + ops.unary("neg", x))
    with Scheduler(device) as scheduler, Profile(scheduler) as profile:
        plan = scheduler.compile(graph)
        for _ in range(2):
            profile.clear()
            np.testing.assert_array_equal(plan.run({"x": X})["y"], -3 * X)
    assert [span.name for span in profile.spans if span.calls] == [
        "binary",
        *["unary"] * 2,
        "binary",
    ]
    return profile


def test_a_step_may_take_several_submissions_and_a_timestamp_may_wrap(
    open_vulkan, driver, monkeypatch
):
    from opdock_vulkan.api import vk

    device = open_vulkan(limits={"timestampPeriod": 1000}, submission_work=1)
    device._context.timestamp_bits, submissions = 36, []

    def results(_device, _pool, _first, count, _size, stamps, *_):
        submissions.append(count)
        stamps[0:count] = [(2**36 - 2 + 5 * at) % 2**36 for at in range(count)]
        return vk.VK_SUCCESS

    monkeypatch.setattr(driver, "vkGetQueryPoolResults", results, raising=False)
    steps = [span for span in profiled(device).spans if span.calls]
    assert len(submissions) > 2 * len(steps)
    ticks = 5 * sum(count - 1 for count in submissions) / 2
    assert sum(span.seconds for span in steps) == pytest.approx(ticks * 1e-6, rel=1e-3)


@pytest.mark.parametrize("has_timestamps", [True, False])
def test_only_a_queue_with_timestamps_times_its_steps(open_vulkan, driver, has_timestamps):
    device = open_vulkan()
    device._context.timestamp_bits *= has_timestamps
    assert profiled(device).stepwise == (set() if has_timestamps else {0})
    created = driver.calls.count("vkCreateQueryPool")
    assert created == driver.calls.count("vkDestroyQueryPool") == has_timestamps
