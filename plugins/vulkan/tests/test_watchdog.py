"""No submission is long enough for a watchdog to reset the GPU. Most of this needs no driver."""

from dataclasses import replace

import numpy as np
import pytest

from opdock import Graph, Scheduler, State, dtypes, ops
from opdock.backend import Step, View
from opdock.dtypes import f16, f32, i32
from opdock_vulkan import planning
from opdock_vulkan.abilities import Abilities
from opdock_vulkan.ordering import MOST_DISPATCHES, submissions

GFLOP = 10**9
Q4_K = dtypes.named("q4_k")


def view(dtype, *shape):
    return View.dense(None, 0, dtype, shape)


# Each gives a step of an 8B model, and the FLOP that it takes by the op's definition.
def matmul(tokens, rows=14336, depth=4096):
    inputs = view(f32, tokens, depth), view(Q4_K, rows, depth)
    return Step(ops.matmul, (), inputs, (view(f32, tokens, rows),), {}), 2 * tokens * rows * depth


def attention(tokens, positions=1 << 17, sequences=1):
    cache, q = (view(f16, positions, 8, 128),), view(f32, tokens, 32, 128)
    inputs = q, view(i32, sequences, positions // 64), view(i32, tokens, 3)
    attrs = {"page_size": 64, "scale": 1, "softcap": 0}
    return Step(ops.attention, (cache, cache), inputs, (q,), attrs), 4 * tokens * 4096 * positions


def experts(tokens):
    inputs, out = (view(f32, tokens, 2, 4096), view(i32, tokens, 2)), view(f32, tokens, 2, 14336)
    step = Step(ops.matmul_experts, ((view(Q4_K, 8, 14336, 4096),),), inputs, (out,), {})
    return step, 2 * tokens * 2 * 14336 * 4096


def gated_delta(tokens):
    key, value, gate = view(f32, tokens, 16, 128), view(f32, tokens, 32, 128), view(f32, tokens, 32)
    inputs = key, key, value, gate, gate, view(i32, tokens, 2)
    tables = ((view(f32, 4, 4096, 128),),)
    step = Step(ops.gated_delta, tables, inputs, (value,), {"heads": "grouped"})
    return step, 7 * tokens * 32 * 128 * 128


def planned(steps, gflop, units):
    """The dispatches, and their submissions."""
    sizes = {"submission_work": int(gflop * GFLOP) // 2, "compute_units": units}
    abilities = Abilities(max_buffer=1 << 30, subgroup_size=32, **sizes)
    dispatches = []
    for step in steps:
        workspace = view(i32, planning.supports(step, abilities).workspace // 4 + 1)
        dispatches += planning.dispatches(replace(step, workspace=workspace), abilities)
    work = [(each.groups, each.work) for each in dispatches]
    return dispatches, list(submissions(work, abilities.submission_work, 1 << 32, units))


@pytest.mark.parametrize(("gflop", "units"), [(1, 2), (100, 128)])
@pytest.mark.parametrize("tokens", [512, 2048])
@pytest.mark.parametrize("op", [matmul, attention, experts, gated_delta])
def test_one_large_step_is_cut_to_the_bound(op, tokens, gflop, units):
    step, flop = op(tokens)
    dispatches, cuts = planned([step], gflop, units)
    helpers = "attention_merge", "group_experts"
    groups = [0 if each.kernel.name in helpers else each.groups for each in dispatches]
    most_groups = max(sum(len(some) for at, some in parts if groups[at]) for parts in cuts)
    assert flop * most_groups / sum(groups) <= gflop * GFLOP
    if op is gated_delta:  # Its first workgroups do all the work, so a cut would share out none.
        assert all(len(some) == groups[at] for parts in cuts for at, some in parts)


def test_attention_is_charged_a_tile_of_queries_for_each_further_sequence():
    def count(tokens, sequences):
        return len(planned([attention(tokens, 1 << 15, sequences)[0]], 4, 8)[1])

    assert count(20, sequences=16) > 3 * count(20, sequences=1)
    assert count(512, sequences=8) < 1.3 * count(512, sequences=1)


@pytest.mark.parametrize(("gflop", "units", "most"), [(100, 128, 1), (28, 28, 4), (4, 8, 25)])
def test_a_decode_step_of_llama_3_8b_is_a_few_submissions(gflop, units, most):
    shapes = [(4096, 4096), (1024, 4096)] * 2 + [(14336, 4096)] * 2 + [(4096, 14336)]
    layer = [attention(1, 4096), *(matmul(1, *shape) for shape in shapes)]
    steps = [step for step, _ in [*layer * 32, matmul(1, 128256)]]
    assert len(planned(steps, gflop, units)[1]) <= most


def test_small_dispatches_count_for_more_than_their_work():
    assert len(list(submissions([(1, 1)] * (3 * MOST_DISPATCHES), 10**9, 100))) == 3
    assert len(list(submissions([(1, 10)] * 20, 1000, 100, compute_units=50))) == 10


AMD, NVIDIA = "VK_AMD_shader_core_properties2", "VK_NV_shader_sm_builtins"


@pytest.mark.parametrize(
    ("kind", "extension", "units", "integer_dot", "gflop"),
    [
        ("INTEGRATED", AMD, 2, True, 1),
        ("INTEGRATED", AMD, 40, True, 20),
        ("INTEGRATED", None, 0, True, 4),
        ("DISCRETE", AMD, 16, False, 8),
        ("DISCRETE", AMD, 60, True, 60),
        ("DISCRETE", NVIDIA, 128, True, 100),
        ("DISCRETE", None, 0, True, 8),
    ],
)
def test_the_bound_follows_the_compute_units(driver, kind, extension, units, integer_dot, gflop):
    from opdock_vulkan.api import ffi, vk
    from opdock_vulkan.features import Features
    from opdock_vulkan.hardware import Hardware, usable

    handle = usable()[0].handle
    features = Features(handle)
    features.extensions = features.extensions - {AMD, NVIDIA} | {extension}
    features.properties.deviceType = getattr(vk, f"VK_PHYSICAL_DEVICE_TYPE_{kind}_GPU")
    features.integer_dot = lambda: integer_dot

    def answer(_, properties):
        tag, name, field = {
            AMD: ("CORE_PROPERTIES_2_AMD", "CoreProperties2AMD", "activeComputeUnitCount"),
            NVIDIA: ("SM_BUILTINS_PROPERTIES_NV", "SMBuiltinsPropertiesNV", "shaderSMCount"),
        }[extension]
        asked = ffi.cast(f"VkPhysicalDeviceShader{name} *", properties.pNext)
        assert asked.sType == getattr(vk, f"VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_{tag}")
        setattr(asked, field, units)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vk, "vkGetPhysicalDeviceProperties2", answer)
        assert 2 * Hardware("vulkan:0", handle, features).abilities.submission_work == gflop * GFLOP


def test_a_program_of_one_large_matmul_is_recorded_in_pieces(open_vulkan, driver):
    graph, weight = Graph(), State("w", f16, (4096, 4096))
    graph.output("y", ops.matmul(graph.input("x", f32, (4096, 4096)), graph.tensor(weight)))
    with Scheduler(device := open_vulkan()) as scheduler:
        scheduler.compile(graph)
        most = (100 if device.info.kind == "gpu" else 20) * GFLOP
    assert 2 * 4096**3 / driver.calls.count("vkEndCommandBuffer") <= most


def test_a_long_program_holds_few_command_buffers(open_vulkan, driver):
    def held():
        calls = driver.calls
        return calls.count("vkAllocateCommandBuffers") - calls.count("vkFreeCommandBuffers")

    graph, groups = Graph(), 300
    graph.output("y", ops.unary("neg", graph.input("x", f32, (groups, 128))))
    with Scheduler(open_vulkan(submission_work=1)) as scheduler:
        plan = scheduler.compile(graph)
        assert held() == 0
        assert "vkCreateComputePipelines" in driver.calls
        for x in np.random.default_rng(0).normal(size=(2, groups, 128)).astype(np.float32):
            np.testing.assert_array_equal(plan.run({"x": x})["y"], -x)
        assert driver.calls.count("vkQueueSubmit") >= 2 * groups
        assert held() <= 64


@pytest.mark.parametrize("work", [1, 1 << 18])
def test_work_that_is_cut_finely_gives_the_same_results(open_vulkan, work):
    rng, tokens = np.random.default_rng(0), 21
    slots = np.full((tokens, 2), -1)
    slots[0, 0], slots[8, 1], slots[9, 0], slots[-1, 1] = 0, 0, 1, 1
    graph, states = Graph(), State("states", f32, (2, 32, 16))

    def normal(*shape):
        return graph.constant(rng.normal(0, 0.3, shape))

    gates = map(graph.constant, (-rng.random((tokens, 2)), rng.random((tokens, 2))))
    operands = *(normal(tokens, 2, 16) for _ in "qkv"), *gates, graph.constant(slots, i32)
    q = ops.gated_delta(graph.tensor(states), *operands)
    pages = graph.constant([[0, 1, 2], [2, 1, 0]], i32)
    spans = graph.constant([(at % 2, at, 170 + at) for at in range(tokens)], i32)
    cache = normal(192, 1, 16), normal(192, 1, 16)
    graph.output("y", ops.attention(*cache, q, pages, spans, page_size=64, scale=9))

    results, start = [], rng.normal(size=states.shape)
    for device in open_vulkan(submission_work=work), "reference":
        with Scheduler(device) as scheduler:
            scheduler.write(states, start)
            results.append([scheduler.compile(graph).run()["y"], scheduler.read(states)])
    for got, expected in zip(*results, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-4)
