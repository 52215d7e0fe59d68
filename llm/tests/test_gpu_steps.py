"""Devices that pick a step's candidates, and whose shapes a warm-up builds."""

import dataclasses
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opdock import OpdockError, open_device
from opdock_llm import Drafting, Model
from opdock_llm.engine.filters import likeliest
from opdock_llm.engine.logits import Candidates, LogitRow
from opdock_llm.engine.sampler import Sampler
from opdock_llm.engine.sampling import Sampling
from opdock_testing.reads import Reads

from .engines import KINDS, VOCAB, Discrete, Toy, assert_as_if_alone, finished, start, text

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
    assert engine.device.inner.bytes_read == rows * (sums + candidates)


def test_a_nan_among_the_logits_still_fails_the_request(engines):
    model = Toy("full")
    table = np.random.default_rng(0).normal(0, 0.5, (VOCAB, 32))
    table[VOCAB - 1] = np.nan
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
        with Model.load(path, device=device, parallel=2, chunk=8, context=64, **options) as model:
            model.engine.warm_up()
            programs = device.programs
            requests = [model.engine.submit([5, 6, 7 + n], max_tokens=30) for n in range(2)]
            replies = list(map(list, requests))
            assert device.programs == programs
            return replies, model.engine.accepted

    path = tiny_llama()
    with Gpu() as device:
        plain, _ = reply(device)
        drafted, accepted = reply(device, drafting=Drafting(model=path, adaptive=False))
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
