"""Devices that compile whole graphs: few shapes, and programs that take memory."""

import dataclasses
import functools

import numpy as np
import pytest

from opdock import OutOfMemoryError, open_device
from opdock.simulated import Capped, Cramped, Wrapper
from opdock_llm import Drafting, Model
from opdock_llm.model import PlannedModel
from opdock_llm.planning.limits import Limits
from opdock_llm.planning.report import describe_memory, describe_steps
from opdock_testing.cases import FAMILIES, gguf_of

from .engines import KINDS, TIGHT, Discrete, Toy, assert_as_if_alone, finished, start, text

pytestmark = pytest.mark.usefixtures("needs_cpu")

MIB = 1 << 20


class Compiler(Wrapper):
    """Notes the rows of each matmul that it compiles."""

    suffix = "+compiler"

    def __init__(self, inner=None, sizes=(), program_bytes=0):
        super().__init__(inner or open_device("cpu", threads=1))
        self.sizes, self.program_bytes = sizes, program_bytes
        self.rows, self.programs = set(), 0

    @property
    def info(self):
        return dataclasses.replace(super().info, batch_sizes=self.sizes)

    def program_memory(self, steps):
        return self.program_bytes

    def compile(self, steps):
        self.programs += 1
        self.rows |= {x.inputs[0].shape[0] for x in steps if x.op.name == "matmul"}
        return super().compile(steps)


@pytest.mark.parametrize("sizes", [(1, 16), (8,), (1, 4, 32), (5, 3)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_any_traffic_takes_a_few_programs_and_gives_the_same_bits(engines, kind, sizes):
    def wrap(cpu):
        return Compiler(Discrete(cpu), sizes)

    options = {"page_size": 4, "parallel": 4, "cache_ram": MIB}
    engine, cold = engines(kind, wrap, 3 * TIGHT[kind], **options), engines(kind, page_size=4)
    allocated, requests = engine.state_allocated, []
    for turn in range(4):  # New prompts, and branches from the middle of a page, all at once.
        prompts = [text(5 + 13 * turn, turn), text(30, 9 + turn), text(2, turn)]
        prompts += (x.prompt[:-2] + text(3, turn) for x in requests[:2])
        requests += (start(engine, prompt, 6) for prompt in prompts)
        while engine.step():
            assert engine.device.peak == allocated <= engine.state_budget
    assert any(request.cached_tokens for request in requests)
    engine.evict()
    requests.append(finished(engine, text(9)))
    for request in requests:
        assert_as_if_alone(request, cold)
    assert engine.device.inner.rows <= set(sizes)
    assert engine.device.programs <= 2 * len(sizes) - 1 + 3 * len(engine.runner.cache.pools)


class FewSegments(Wrapper):
    """Notes how many segments its tables have."""

    suffix = "+joined"

    def __init__(self, inner):
        super().__init__(inner)
        self.segments = set()

    @property
    def info(self):
        return dataclasses.replace(super().info, fixed_pools=True)

    def compile(self, steps):
        self.segments |= {len(table) for step in steps for table in step.tables}
        return super().compile(steps)


@pytest.mark.parametrize("kind", KINDS)
def test_fixed_pools_with_any_shapes_are_one_segment_each(engines, kind):
    engine = engines(kind, FewSegments, 3 * TIGHT[kind], page_size=4, parallel=4)
    allocated = engine.state_allocated
    requests = [finished(engine, text(length, length)) for length in (5, 30, 41)]
    assert engine.device.inner.segments == {1}
    assert engine.state_allocated == allocated <= engine.state_budget
    assert_as_if_alone(requests[-1], engines(kind, page_size=4))


@pytest.mark.parametrize("kind", KINDS)
def test_the_longest_sequence_that_fixed_pools_admit_runs_to_its_end(engines, kind):
    wrap = functools.partial(Compiler, sizes=(1, 16))
    engine = engines(kind, wrap, TIGHT[kind], page_size=4)
    request = finished(engine, text(engine.context_length - 3), 10)
    assert (request.finish_reason, len(request.tokens)) == ("length", 4)  # The last is not fed.
    assert engine.device.inner.rows <= {1, 16}
    assert engines(kind, wrap, page_size=4, context=300).context_length == 300


def test_a_pool_is_one_segment_unless_its_buffers_are_too_small(engines):
    wrap = functools.partial(Compiler, sizes=(4,))
    assert engines("sliding", wrap).runner.cache.segments == (1, 1)
    engine = engines("full", lambda cpu: wrap(Cramped(cpu)), context=3000)
    assert engine.runner.cache.segments[0] > 1
    assert_as_if_alone(finished(engine, text(9)), engines("full"))


def test_the_pools_keep_their_sizes_when_free_memory_changes_a_little(engines):
    def layout(memory):
        toy = Toy("full", context=1 << 20)
        engine = engines(toy, lambda cpu: Compiler(Capped(cpu, memory), (1, 8)))
        return engine.state_allocated, engine.runner.plan.graphs.fixed

    assert layout(22 * MIB) == layout(23 * MIB) != layout(30 * MIB)


@pytest.mark.parametrize("sizes", [(1, 128), (32,)], ids=str)
@pytest.mark.parametrize("family", ["llama", "qwen35"])
def test_drafts_are_checked_in_fixed_shapes(write_gguf, family, sizes):
    path, prompts = gguf_of(write_gguf, FAMILIES[family]), [[5, 6, 7] * 4, [9, 8], [3] * 40]

    def replies(device, **options):
        with Model.load(path, device, threads=1, **options) as model:
            requests = [model.engine.submit(prompt, max_tokens=8) for prompt in prompts]
            return [list(request) for request in requests], model.engine.accepted

    with Compiler(sizes=sizes) as device:
        tokens, accepted = replies(device, drafting=Drafting(model=path, adaptive=False))
    assert tokens == replies("cpu")[0]
    assert accepted > 0
    assert device.rows <= set(sizes)


@pytest.mark.parametrize("mode", ["layer", "tensor"])
def test_one_device_of_a_split_fixes_the_shapes_of_all(tiny_llama, mode):
    path, tokens = tiny_llama(), list(range(20))
    with Model.load(path, "cpu,cpu", split_mode=mode, tensor_split="1,1") as model:
        expected = model.logits(tokens)
    with Compiler() as first, Compiler(sizes=(1, 8)) as second:
        with Model.load(path, [first, second], split_mode=mode, tensor_split="1,1") as model:
            np.testing.assert_array_equal(model.logits(tokens), expected)
        assert first.rows == second.rows == {1, 8}


def test_the_plan_shows_the_shapes_and_the_chunk_is_one_of_them(tiny_llama):
    with Compiler(sizes=(128, 1, 8)) as device:
        with PlannedModel(tiny_llama(), device) as planned:
            assert planned.plan.model.chunk == 128
            assert "tokens: 128, rows of logits: 8, sequences: 8" in describe_steps(planned.plan)
        with PlannedModel(tiny_llama(), device, limits=Limits(chunk=100)) as planned:
            assert planned.plan.model.chunk == 8
        assert device.programs == 0


@pytest.mark.parametrize(("sizes", "plans"), [((), 32), ((8,), 4)])
def test_programs_are_reserved_or_the_model_is_refused_with_the_numbers(tiny_llama, sizes, plans):
    def plan(memory):
        with (
            Compiler(Capped(open_device("cpu"), memory * MIB), sizes, 2 * MIB) as device,
            PlannedModel(tiny_llama(), device, limits=Limits(fit=False)) as planned,
        ):
            return describe_memory(planned.plan)

    assert f"  programs: {2 * plans}.0 MiB" in plan(2 * plans + 8)
    with pytest.raises(OutOfMemoryError, match=rf"programs {2 * plans}.0 MiB.* {plans}.0 MiB is"):
        plan(plans)
