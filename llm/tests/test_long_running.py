"""An engine stays as quick as it was when its cache is full, or holds many prompts."""

import itertools
import sys

import pytest

from .engines import KINDS, assert_as_if_alone, finished, start, text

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
