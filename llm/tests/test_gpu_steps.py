"""Devices that pick a step's candidates, and whose shapes a warm-up builds."""

import dataclasses
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opdock import DeviceError, DeviceLostError, OpdockError, open_device, ops
from opdock_llm import Drafting, Model
from opdock_llm.engine.building import scheduler_for
from opdock_llm.engine.filters import likeliest
from opdock_llm.engine.logits import Candidates, LogitRow
from opdock_llm.engine.model_runner import ModelRunner
from opdock_llm.engine.sampler import Sampler
from opdock_llm.engine.sampling import Sampling
from opdock_llm.planning.limits import Limits
from opdock_llm.planning.sizing import MAX_PLANS, PLAN_BUFFERS
from opdock_testing.reads import Reads

from .engines import (
    KINDS,
    VOCAB,
    Discrete,
    Toy,
    assert_as_if_alone,
    finished,
    plan_for,
    start,
    text,
)

pytestmark = pytest.mark.usefixtures("needs_cpu")


class Gpu(Reads):
    """`cpu`, which says of itself what the GPU plugins do."""

    suffix = "+gpu"

    def __init__(self, inner=None):
        super().__init__(Discrete(inner or open_device("cpu", threads=1)))
        self.programs = 0

    @property
    def info(self):
        return dataclasses.replace(super().info, attention_follows_spans=True, fast_top_k=True)

    def compile(self, steps):
        self.programs += 1
        return super().compile(steps)


class Unreadable(Gpu):
    """Its next reads of a lazy output raise the `errors`."""

    errors = ()

    def allocate(self, size, purpose):
        buffer = super().allocate(size, purpose)
        read = buffer.read

        def failing(offset, size):
            for error in self.errors:
                raise error
            return read(offset, size)

        buffer.read = failing if purpose == "scratch" else read
        return buffer


class EvenTokens:
    def allows(self, token):
        return token % 2 == 0

    def allowed(self):
        return np.arange(40) % 2 == 0

    def advance(self, token):
        pass

    def copy(self):
        return self


@given(
    st.builds(
        Sampling,
        temperature=st.sampled_from([0, 1]),
        top_k=st.sampled_from([0, 1, 3, 8, 9]),
        repeat_penalty=st.sampled_from([1, 0.5, 2]),
        presence_penalty=st.sampled_from([0, -2, 1]),
        dry_multiplier=st.sampled_from([0, 2]),
        top_n_sigma=st.sampled_from([-1, 1]),
        typical_p=st.sampled_from([1, 0.5]),
        logit_bias=st.dictionaries(st.integers(0, 39), st.sampled_from([-math.inf, -1, 1, 9])),
        seed=st.integers(0, 9),
    ).filter(lambda sampling: len(sampling.logit_bias) < 20),
    st.sampled_from([None, EvenTokens()]),
    st.sampled_from([3, 20, 1000]),
)
def test_candidates_change_no_choice(sampling, constraint, distinct):
    whole, sparing = (Sampler(sampling, [1, 2, 3], constraint=constraint) for _ in "ab")
    rng = np.random.default_rng(sampling.seed)
    for logits in (rng.integers(distinct, size=(12, 40)) * 6 / distinct - 3).astype(np.float32):
        ids = likeliest(logits, 8)
        row = LogitRow(len(logits), logits.copy, Candidates(ids, logits[ids]))
        assert sparing.choose(row) == whole(logits)


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0}, {}, {"repeat_penalty": 1.3, "logit_bias": {5: -math.inf}}],
    ids=["greedy", "default", "penalized"],
)
def test_a_token_brings_only_its_candidates_to_the_host(engines, settings):
    def reply(engine):
        sampler = Sampler(Sampling(seed=1, **settings))
        return list(engine.submit(text(5), max_tokens=20, sampler=sampler))

    engine = engines("full", Gpu)
    assert reply(engine) == reply(engines("full"))
    sums, candidates = 150 * 4, 128 * 8
    rows = 6 + 19  # The prompt is padded.
    gaps = engine.device.inner.bytes_read - rows * (sums + candidates)
    assert 0 <= gaps < 20 * engine.device.info.alignment


@pytest.mark.parametrize(("vocab_size", "token"), [(VOCAB, 299), (521, 7), (521, 520), (31, 30)])
def test_a_nan_among_the_logits_still_fails_the_request(engines, vocab_size, token):
    model = Toy("full")
    model.vocab_size = vocab_size
    table = np.random.default_rng(0).normal(0, 0.5, (vocab_size, 32))
    table[token] = np.nan
    model.weights["embedding"] = type(model.weights["taps"]).from_array("embedding", table)
    with pytest.raises(OpdockError, match="NaN or infinite"):
        list(engines(model, Gpu).submit([1, 2, 3], max_tokens=2))


@pytest.mark.parametrize("kind", KINDS)
def test_no_traffic_builds_a_plan_after_the_warm_up(engines, kind):
    options = {"page_size": 1, "parallel": 3, "cache_ram": 1 << 20, "plans": 96}
    engine = engines(Toy(kind, context=160), Gpu, chunk=16, **options)
    cold = engines(kind, page_size=1)
    assert engine.plan.model.graphs.wide.widths == [64, 160]
    engine.warm_up()
    programs, requests = engine.device.programs, []
    for turn, length in enumerate((1, 50, 130)):  # Prompts join replies, and branch from them.
        requests += (start(engine, text(length + 3 * n, turn + n), 20) for n in range(turn + 1))
        for _ in range(7):
            engine.step()
        requests.append(start(engine, requests[0].prompt + text(3, turn), 5))
    while engine.step():
        pass
    requests.append(finished(engine, text(159)))
    assert engine.device.programs == programs
    for request in requests:
        assert_as_if_alone(request, cold)


def test_nor_do_drafts(tiny_llama):
    def reply(device, **options):
        with Model.load(path, device=device, parallel=8, chunk=16, context=64, **options) as model:
            model.engine.warm_up()
            programs = device.programs
            requests = [model.engine.submit([5, 6, 7 + n], max_tokens=30) for n in range(2)]
            replies = list(map(list, requests))
            assert device.programs == programs
            return replies, model.engine.accepted

    path = tiny_llama()
    with Unreadable() as device:
        device.errors = [DeviceError("a whole row was read")]
        plain, _ = reply(device)
        drafted, accepted = reply(
            device, drafting=Drafting(model=path, adaptive=False, max_tokens=2)
        )
    assert drafted == plain
    assert accepted


@pytest.mark.parametrize("split_mode", ["layer", "tensor"])
def test_two_devices_give_candidates_and_whole_rows(tiny_llama, split_mode):
    path, prompt = tiny_llama(), [5, 6, 7]
    with Model.load(path, device="cpu", threads=1) as model:
        logits, reply = model.logits(prompt), list(model.engine.submit(prompt, max_tokens=8))
    with (
        Gpu() as first,
        Gpu() as second,
        Model.load(path, device=[first, second], split_mode=split_mode) as model,
    ):
        assert list(model.engine.submit(prompt, max_tokens=8)) == reply
        assert model.engine._runner.plan.graphs.gives_candidates
        np.testing.assert_allclose(model.logits(prompt), logits, atol=1e-2)


class Splitting(Gpu):
    """Like a GPU, it splits attention further for fewer tokens, and those parts take more room."""

    def __init__(self, inner):
        super().__init__(inner)
        self.scratch = []

    def workspace(self, step):
        split = step.op is ops.attention and step.outputs[0].shape[0] == 12
        return 1 << 20 if split else super().workspace(step)

    def allocate(self, size, purpose):
        self.scratch += [size] * (purpose == "scratch")
        return super().allocate(size, purpose)


def test_the_warm_up_takes_only_what_was_planned():
    with Splitting(open_device("cpu", threads=1)) as device:
        limits = Limits(chunk=16, parallel=16, state_budget=64 << 20)
        plan = plan_for(Toy("full", context=1 << 14), device, [], limits, page_size=1)
        with scheduler_for(plan) as scheduler:
            (runner := ModelRunner(plan.model, scheduler)).load()
            runner.warm_up()
            memories = [x.memory[0] for x in scheduler._plans.values()]
    reserved = plan.model.budget.rooms.devices[0].reserved
    assert len(memories) > len(plan.model.wide_shapes(())) > MAX_PLANS
    assert sum(x["input"] + x["output"] for x in memories) <= reserved[PLAN_BUFFERS]
    assert 1 << 20 < sum(device.scratch) <= reserved["scratch"]


@pytest.mark.parametrize("kind", ["sliding", "recurrent"])
def test_fixed_pools_hold_a_whole_context(kind):
    class FixedPools(Gpu):
        @property
        def info(self):
            return dataclasses.replace(super().info, fixed_pools=True, free_memory=8 << 30)

    with FixedPools() as device:
        model = Toy(kind, heads=64, context=1 << 17)
        budget = plan_for(model, device, [], Limits(chunk=4)).model.budget
    assert budget.longest == 1 << 17
    assert budget.affords(budget.needs(1024, sequences=Limits().parallel))


def test_a_row_that_cannot_be_read_fails_its_step(engines):
    engine, errors = engines("full", Unreadable), [DeviceError("a glitch")]
    engine.device.inner.errors = iter(errors)
    assert_as_if_alone(finished(engine, text(5)), engines("full"))
    assert engine.failed_steps == 1

    engine.device.inner.errors = [DeviceLostError("unplugged")]
    with pytest.raises(DeviceLostError):
        finished(engine, text(5))
    assert engine.lost


def test_the_steps_of_a_prompt_leave_their_unwanted_logits_on_the_device(engines):
    engine = engines("recurrent", Unreadable, page_size=4)
    engine.device.inner.errors = [DeviceError("the logits were read")]
    list(engine.submit(text(50), max_tokens=1, sampler=Sampler(Sampling(temperature=0))))
    assert not engine.failed_steps
