"""An engine stays as quick as it was when its cache is full, or holds many prompts."""

import itertools
import sys

import pytest

from opdock_llm import Drafting, Model
from opdock_testing import write_model

from .engines import KINDS, Discrete, assert_as_if_alone, finished, start, text

pytestmark = pytest.mark.usefixtures("needs_cpu")


@pytest.mark.parametrize("kind", KINDS)
def test_a_full_cache_under_changing_traffic_builds_almost_no_plans(engines, kind):
    engine, seeds = engines(kind, budget=1 << 20, chunk=64), itertools.count()

    def traffic():
        """Many short prompts want checkpoints, and a few long ones want full attention."""
        for lengths in [(12, 20, 7, 30)] * 12 + [(400, 300)] * 4:
            for request in [start(engine, text(length, next(seeds)), 3) for length in lengths]:
                list(request)

    traffic()
    built, segments = engine.device.programs, engine.runner.cache.segments
    traffic()
    assert engine.device.programs - built <= 2
    assert engine.runner.cache.segments == segments


@pytest.mark.parametrize("kind", ["sliding", "recurrent"])
def test_a_lone_request_borrows_from_the_other_pool_and_that_gets_it_back(engines, kind):
    engine, cold = engines(kind, budget=512 << 10), engines(kind)
    planned = tuple(engine.plan.model.budget.segments.values())
    longest = finished(engine, text(engine.context_length - 2), 2)
    assert engine.runner.cache.segments[0] > planned[0]
    assert_as_if_alone(longest, cold)
    for seed in range(1, 12):
        assert_as_if_alone(finished(engine, text(40, seed)), cold)
    assert engine.runner.cache.segments == planned
    assert engine.device.peak <= engine.state_budget


@pytest.mark.parametrize("kind", ["full", "recurrent"])
def test_a_lookup_takes_hardly_more_work_among_ten_times_the_prompts(engines, kind):
    cache, counter = engines(kind, budget=512 << 20).runner.cache, itertools.count()

    def counted(function, *arguments):
        sys.setprofile(lambda *_: next(counter))
        try:
            return function(*arguments)
        finally:
            sys.setprofile(None)

    def calls_to_remember(seeds):
        began = next(counter)
        for tokens in (text(24, seed) for seed in seeds):
            cache.release(counted(cache.prefixes.restore, tokens)[0])
            sequence = cache.begin()
            assert cache.reserve(sequence, 24)
            cache.commit(sequence, tokens)
            counted(cache.prefixes.store, sequence)
            cache.release(sequence)
        return (next(counter) - began) / len(seeds)

    few = calls_to_remember(range(100))
    calls_to_remember(range(100, 1000))
    assert calls_to_remember(range(1000, 1100)) < 1.5 * few
    assert len(cache.prefixes.restore(text(24, 7))[0].tokens) == 24


def test_by_default_a_hybrid_keeps_many_short_chats(engines):
    engine = engines("recurrent")
    for seed in range(30):
        finished(engine, text(30, seed))
    assert finished(engine, text(30)).cached_tokens == 29


def test_the_only_chat_of_a_hybrid_resumes_before_the_tail_that_its_template_rewrites(engines):
    engine, chat = engines("recurrent", context=1024, parallel=1), text(200)
    reused = [finished(engine, chat[:n] + text(3, 1)).cached_tokens for n in (100, 150, 200)]
    assert reused == [0, 94, 144]


def test_a_hybrid_with_a_stated_context_has_room_for_its_drafts(tmp_path):
    drafting, cycle = Drafting(ngram=True, adaptive=False), itertools.cycle(range(10, 30))
    path = write_model("qwen35", tmp_path)
    with Model.load(path, "cpu", context=512, parallel=2, drafting=drafting) as model:
        model.engine.submit([*range(10, 30)] * 3, max_tokens=60, sampler=lambda _: next(cycle))
        assert sum(iter(model.engine.step, False)) < 20


def test_borrowing_spares_what_is_on_the_host_and_a_refusal_spares_everything(engines):
    engine = engines("recurrent", Discrete, 512 << 10, cache_ram=8 << 20)
    cache, (full, planned) = (
        engine.runner.cache,
        next(iter(engine.plan.model.budget.segments.items())),
    )
    beyond_its_share = planned * full.segment_pages * full.page_size + 1
    for seed in range(5):
        finished(engine, text(40, seed))
    used = engine.state_used
    assert not cache.reserve(cache.begin(), beyond_its_share)
    assert (engine.state_used, engine.cache_ram_used) == (used, 0)
    finished(engine, text(beyond_its_share, 9))
    assert [finished(engine, text(40, seed)).cached_tokens for seed in range(5)] == [39] * 5


def test_an_interrupt_while_warming_up_leaves_no_wrong_page(engines, monkeypatch):
    engine = engines("recurrent", budget=512 << 10)
    share, _ = engine.plan.model.budget.segments.values()
    long = start(engine, text((share + 2) * 64), 40, cache=False)
    while not long.tokens:
        engine.step()
    first = finished(engine, text(50, 2))  # Its page lies in a segment that was borrowed.
    long.cancel()

    def interrupted(steps):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(engine.device, "compile", interrupted)
    with pytest.raises(KeyboardInterrupt):
        engine.warm_up()
    assert (finished(engine, text(50, 2)).rows[0] == first.rows[0]).all()
