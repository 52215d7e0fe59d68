"""Requests cannot affect each other, and their state stays within its budget."""

import functools
import gc
import itertools
import re
import threading

import numpy as np
import psutil
import pytest

from opdock import (
    DeviceError,
    InputError,
    OpdockError,
    OutOfMemoryError,
    ops,
)
from opdock.scheduling.queue import Queue
from opdock.simulated import Cramped, Faulty, Lazy, Wrapper
from opdock_llm.engine.job import CHECKPOINT_SPACING, TEMPLATE_TAIL
from opdock_llm.modeling.cache_layout import KeyValues
from opdock_llm.planning.report import describe_memory

from .engines import (
    KINDS,
    VOCAB,
    WIDTH,
    Discrete,
    Toy,
    assert_as_if_alone,
    finished,
    start,
    text,
    traffic,
)

pytestmark = pytest.mark.usefixtures("needs_cpu")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("wrap", "examples"),
    [
        (Lazy, 8),
        pytest.param(Lazy, 20, marks=pytest.mark.slow),
        pytest.param(functools.partial(Cramped, max_buffer=32 << 10), 20, marks=pytest.mark.slow),
    ],
)
def test_no_request_affects_another(engines, kind, wrap, examples):
    traffic(engines, kind, wrap, examples=examples)


@pytest.mark.parametrize("kind", KINDS)
def test_without_the_cores_fence_wait_requests_do_affect_each_other(engines, kind, monkeypatch):
    monkeypatch.setattr(Queue, "_settle", lambda *_, **__: None)
    with pytest.raises((AssertionError, ExceptionGroup)) as caught:
        traffic(engines, kind, Lazy, examples=8)
    assert "Arrays are not equal" in str(caught.getrepr())


@pytest.mark.parametrize(
    ("kv", "examples"), [("q8_0", 6), pytest.param("q4_0", 20, marks=pytest.mark.slow)]
)
def test_quantized_pages_survive_their_copies_and_the_host(engines, kv, examples):
    traffic(engines, "sliding", Discrete, kv=kv, examples=examples, cache_ram=8 << 10)


@pytest.mark.parametrize("kind", KINDS)
def test_requests_that_fit_only_singly_are_pre_empted_and_all_finish(engines, kind):
    budget = engines(kind, budget=1 << 16, page_size=4).plan.model.budget.footprint(420)
    engine, cold = engines(kind, Lazy, budget, page_size=4), engines(kind, page_size=4)
    requests = [start(engine, text(5, seed), 300) for seed in range(4)]
    widths = []
    while True:
        before = [len(request.tokens) for request in requests]
        more = engine.step()
        widths.append([len(x.tokens) > n for x, n in zip(requests, before, strict=True)])
        if not more:
            break
    second = [busy for busy, _ in itertools.groupby(row[1] for row in widths)]
    assert second.count(True) > 1  # It ran beside the first, was put aside, and went on.
    for request in requests:
        assert len(request.tokens) == 300
        assert_as_if_alone(request, cold)


@pytest.mark.parametrize("kind", KINDS)
def test_idle_prefixes_move_to_the_host_and_back_within_both_budgets(engines, kind):
    engine, cold = (
        engines(kind, Discrete, context=256, parallel=1, cache_ram=300 << 10),
        engines(kind),
    )
    for seed in range(10):
        finished(engine, text(250, seed))
        assert engine.cache_ram_used <= engine.cache_ram == 300 << 10
    assert engine.device.peak <= engine.state_budget < engine.cache_ram_used
    recent, oldest = finished(engine, text(250, 7)), finished(engine, text(250))
    assert (recent.cached_tokens, oldest.cached_tokens) == (249, 0)
    assert_as_if_alone(recent, cold)
    engine.evict()
    assert engine.state_used == engine.cache_ram_used == 0


def test_a_fault_while_pages_come_back_fails_no_request(engines):
    engine = engines("full", lambda x: Discrete(Faulty(x)), context=256, parallel=1, cache_ram=-1)
    for seed in range(2):
        finished(engine, text(250, seed))
    engine.device.inner.inner._runs_left = 1
    request = finished(engine, text(250))
    assert (len(request.tokens), engine.failed_steps, engine.cache_ram_used) == (4, 1, 0)
    assert_as_if_alone(request, engines("full"))


def test_on_the_host_idle_prefixes_get_their_room_in_the_pools(engines):
    plain, roomy = (engines("full", context=1000, cache_ram=size) for size in (0, 1 << 20))
    assert (roomy.state_budget - plain.state_budget, roomy.cache_ram) == (1 << 20, 0)
    with pytest.raises(InputError, match="1001 tokens exceed the context of 1000"):
        roomy.submit(text(1001))


def test_salts_share_nothing_and_an_uncached_request_leaves_nothing(engines):
    engine = engines("full")
    assert (finished(engine, text(70), cache=False).cached_tokens, engine.state_used) == (0, 0)
    reused = [
        finished(engine, text(70), cache_salt=x).cached_tokens for x in ("a", None, "b", "a", None)
    ]
    assert reused == [0, 0, 0, 69, 69]
    assert finished(engine, text(70), cache=False).cached_tokens == 0
    engine.evict()
    assert not engine.runner.cache.prefixes._roots


@pytest.mark.parametrize(("most", "reused"), [(0, 0), (1, 99 - TEMPLATE_TAIL), (2, 99)])
def test_the_most_useful_checkpoints_are_taken_first(engines, most, reused):
    engine = engines("recurrent", checkpoints=most)
    assert [finished(engine, text(100)).cached_tokens for _ in range(2)] == [0, reused]


def test_a_thread_runs_requests_that_only_listen(engines):
    engine, heard, over = engines("full"), [], threading.Semaphore(0)

    def listener(request):
        heard.append((len(request.tokens), request.finish_reason))
        if request.finish_reason:
            over.release()
        elif len(request.tokens) == 2:
            request.cancel()

    with engine.threaded():
        broken = engine.submit(text(3), listener=lambda request: 1 / 0)
        engine.submit(text(3), listener=listener)
        assert over.acquire(timeout=120)
    assert heard == [(1, None), (2, None), (2, "cancelled")]
    assert (broken.finish_reason, type(broken.error)) == ("failed", ZeroDivisionError)


def test_a_long_prompt_does_not_hold_up_a_reply(engines):
    engine = engines("full", chunk=16)
    reply = start(engine, text(3), 100)
    engine.step()
    long = start(engine, text(160, 1))
    for _ in range(10):
        engine.step()
    assert (len(reply.tokens), long.tokens) == (11, [])


@pytest.mark.parametrize("kind", KINDS)
def test_a_turn_recomputes_only_from_the_last_checkpoint_before_its_first_change(engines, kind):
    engine, cold, prompt = engines(kind), engines(kind), text(CHECKPOINT_SPACING + 100)
    first, end = finished(engine, prompt, 20), len(prompt)
    whole = prompt + first.tokens
    for same, checkpoint in [
        (len(whole), len(whole) - 1),  # The reply's last token was never fed.
        (end + 5, end - 1),
        (end - 3, end - 1 - TEMPLATE_TAIL),
        (end - 50, CHECKPOINT_SPACING),
        (1000, 0),
    ]:
        changed = [(token + 1) % VOCAB for token in whole[same : same + 1]]
        turn = finished(engine, whole[:same] + changed + text(30, same))
        assert turn.cached_tokens == (min(same, len(whole) - 1) if kind == "full" else checkpoint)
        assert_as_if_alone(turn, cold)
    assert finished(engine, prompt).cached_tokens == end - 1
    assert (
        finished(engine, prompt[:1000] + text(30, 7)).cached_tokens == 1000
    )  # Prompts parted there.


@pytest.mark.parametrize("kind", KINDS)
def test_short_turns_keep_their_checkpoints_while_old_ones_are_evicted(engines, kind):
    engine, history = engines(kind, budget=200 << 10), []
    for turn in range(25):
        request = finished(engine, history + text(7, turn), 5)
        assert request.cached_tokens == max(0, len(history) - 1)
        history = request.prompt + request.tokens


class Hoarder(Toy):
    """Stores 14 KiB a token for full attention, but spares the test the time of reading it."""

    def __init__(self, window, context):
        super().__init__("sliding", window, context=context)
        self.caches[0] = KeyValues(112, WIDTH, WIDTH)

    def __call__(self, batch):
        embedding = batch.graph.tensor(self.weights["embedding"])
        x = batch.rotate(self.rotaries[0], ops.gather_rows(embedding, batch.tokens)[:, None])
        batch.store(0, *[x.broadcast_to(x.shape[0], 112, WIDTH)] * 2)
        batch.store(1, x, x)
        return ops.matmul(batch.logit_rows(batch.attend(1, x, scale=0.1)[:, 0]), embedding)


def test_long_prompts_overflow_the_budget_and_not_the_memory(engines):
    budget, window, length = 256 << 20, 1024, 16 << 10
    engine, process = engines(Hoarder(window, 2 * length), budget=budget), psutil.Process()
    _, sliding = engine.runner.cache.paged
    finished(engine, text(600), 1)
    gc.collect()
    warm = process.memory_info().rss
    for seed in range(6):
        assert len(list(start(engine, text(length, seed), 2))) == 2
        assert process.memory_info().rss - warm <= 1.1 * budget
    assert 0.9 * budget < engine.device.peak <= budget
    entries = engine.runner.cache.prefixes._ages
    held = [len(x.pages[sliding]) for x in entries if hasattr(x, "node")]
    assert window < max(held) * sliding.layout.page_size <= window + sliding.layout.page_size


@pytest.mark.parametrize("kind", KINDS)
def test_a_cache_and_an_embedding_larger_than_any_buffer_change_no_logit(engines, kind):
    limit, prompts = 32 << 10, [text(550 if at == 0 else 70, at) for at in range(8)]
    assert limit < min(4 * VOCAB * WIDTH, 2 * len(prompts[0]) * WIDTH)
    engine, roomy = engines(kind, functools.partial(Cramped, max_buffer=limit)), engines(kind)
    expected = [finished(roomy, prompt).rows for prompt in prompts]
    for parallel in range(1, 9):
        requests = [start(engine, prompt) for prompt in prompts[:parallel]]
        engine.step()
        assert engine.running == parallel
        for request, rows in zip(requests, expected, strict=False):
            list(request)
            np.testing.assert_array_equal(request.rows, rows)
        engine.evict()


@pytest.mark.parametrize("kind", KINDS)
def test_the_budget_that_the_plan_advises_is_enough_and_little_more(engines, kind):
    advice = describe_memory(engines(kind, budget=1 << 20, context=8 * 4000).plan)
    budget = int(re.search(r"--state-budget (\d+)", advice)[1]) << 20
    engine = engines(kind, budget=budget)
    requests = [start(engine, text(3990, seed), 10) for seed in range(8)]
    while engine.step():
        assert not engine.waiting
    assert [len(request.tokens) for request in requests] == [10] * 8
    assert budget - (1 << 20) < 1.1 * engine.plan.model.budget.footprint(4000, 8)
    assert engine.device.peak <= budget


@pytest.mark.parametrize("kind", KINDS)
def test_steady_traffic_builds_almost_no_plans(engines, kind):
    engine, builds = engines(kind, budget=2 << 20), []
    for seed in range(120):
        finished(engine, text(150, seed))
        builds.append(engine.device.programs)
    assert builds[-1] - builds[-41] <= 10


def test_a_request_waits_for_room_and_what_was_used_last_stays(engines):
    engine, kept = engines("full", budget=256 << 10), text(300)
    finished(engine, kept)
    finished(engine, text(300, 1))
    assert finished(engine, kept[:-1] + text(1, 9), 1).cached_tokens == 299
    finished(engine, text(500, 2))
    assert finished(engine, kept, 1).cached_tokens == 299
    assert finished(engine, text(300, 1), 1).cached_tokens < 200
    first, second = (start(engine, text(600, seed), 3) for seed in (3, 4))
    engine.step()
    assert [job.request for job in engine._batcher.running] == [first]
    assert len(list(second)) == 3


def test_a_budget_bounds_a_sequence_as_a_context_does(engines):
    engine = engines("full", budget=64 << 10)
    assert engine.context_length == 256
    assert len(finished(engine, text(250), None).tokens) == 7
    with pytest.raises(OutOfMemoryError, match=r"257 tokens need 80\.0 KiB .* is 64\.0 KiB"):
        engine.submit(text(257))
    with pytest.raises(OutOfMemoryError, match="holds no sequence"):
        engines("full", budget=100)
    with pytest.raises(OutOfMemoryError, match="does not fit"):
        engines("full", budget=1 << 50)
    with pytest.raises(InputError, match="number of bytes"):
        engines("full", budget="1G")


@pytest.mark.parametrize("fault", [{"run": 1}, {"run": 4}, {"run": 9}, {"allocation": 12}])
def test_a_passing_fault_fails_no_request(engines, fault):
    engine = engines("recurrent", functools.partial(Faulty, **fault), chunk=16)
    requests, cold = [start(engine, text(30, seed), 6) for seed in range(3)], engines("recurrent")
    for request in requests:
        assert len(list(request)) == 6
        assert_as_if_alone(request, cold)


def test_a_request_that_breaks_the_device_or_its_sampler_fails_alone(engines):
    class NoLongSteps(Wrapper):
        def launch(self, program, steps):
            if steps[0].outputs[0].shape[0] > 32:
                raise DeviceError("the watchdog fired")
            return program.run()

    engine, cold = engines("sliding", NoLongSteps), engines("sliding")
    good = [start(engine, text(5, seed), 9) for seed in range(2)]
    engine.step()
    long, picky = start(engine, text(100)), engine.submit(text(5), sampler=lambda logits: 1 / 0)
    with pytest.raises(DeviceError, match="watchdog"):
        list(long)
    with pytest.raises(ZeroDivisionError):
        list(picky)
    for request in good:
        assert len(list(request)) == 9
        assert_as_if_alone(request, cold)
    engine.evict()
    assert engine.state_used == 0


def test_a_request_is_cancelled_in_any_phase_and_keeps_its_work(engines):
    engine = engines("recurrent", chunk=16, parallel=1)
    prefilling, queued = start(engine, text(100)), start(engine, text(100, 1))
    engine.step()
    queued.cancel()
    prefilling.cancel()
    assert (prefilling.finish_reason, queued.finish_reason, engine.step()) == (
        "cancelled",
        "cancelled",
        False,
    )
    assert finished(engine, text(100)).cached_tokens == 16


def test_threads_may_share_an_engine(engines):
    engine, cold, requests = engines("sliding", Lazy), engines("sliding"), []

    def client(seed):
        requests.extend(finished(engine, text(20, seed + turn), 15) for turn in range(5))

    threads = [threading.Thread(target=client, args=(seed,), daemon=True) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(120)
    assert len(requests) == 20
    for request in requests:
        assert_as_if_alone(request, cold)


def test_a_failure_pins_no_state_and_blames_no_bystander(engines):
    class Late(Wrapper):
        """Fails a prompt's later chunks, and says so only when they are waited for."""

        def launch(self, program, steps):
            doomed = steps[0].outputs[0].shape[0] > 32 and engine.state_used > 100 << 10
            return Faulty(self.inner, run=1 * doomed).launch(program, steps)

    engine = engines("full", Late, budget=256 << 10, chunk=64)
    failed = [start(engine, text(900, seed)) for seed in range(2)]
    good = start(engine, text(1), 50)
    while engine.step():
        assert engine.device.state <= engine.state_allocated
    assert [request.finish_reason for request in (*failed, good)] == ["failed", "failed", "length"]


def test_after_a_passing_fault_replies_share_steps_again(engines):
    engine = engines("full", functools.partial(Faulty, run=3))
    requests = [start(engine, text(4, seed), 50) for seed in range(4)]
    for _ in range(20):
        engine.step()
    assert min(len(request.tokens) for request in requests) > 10


@pytest.mark.parametrize(
    "options",
    [{"stop_ids": 2}, {"stop_ids": ["a"]}, {"sampler": 1}, {"max_tokens": -1}, {"prompt": []}],
)
def test_bad_arguments_are_refused_at_once(engines, options):
    with pytest.raises(InputError):
        engines("full").submit(**{"prompt": [1]} | options)


def test_a_sampler_that_waits_for_the_engine_fails_and_does_not_hang(engines):
    engine = engines("full")
    with pytest.raises(OpdockError, match="cannot wait"):
        list(engine.submit([1], sampler=lambda logits: engine.evict()))


@pytest.mark.parametrize("kind", KINDS)
def test_a_scorer_gets_each_row_of_its_prompt_once(engines, kind):
    engine, prompt = engines(kind, parallel=3), list(range(150))
    expected, plain = engine.logits(prompt), list(engine.submit(prompt, max_tokens=3))
    rows = {0: [], 3: []}

    def scorer(max_tokens):
        def score(position, logits):
            assert position == len(rows[max_tokens])
            rows[max_tokens] += list(logits.copy())

        return score

    other = engine.submit([7], max_tokens=20)
    requests = [engine.submit(prompt, max_tokens=n, scorer=scorer(n)) for n in rows]
    engine.step()
    with pytest.raises(ZeroDivisionError):  # This drops the cache, so they start again.
        engine._batcher.use_devices(lambda: 1 / 0)
    assert list(map(list, requests)) == [[], plain]
    assert all(np.array_equal(each, expected[:-1]) for each in rows.values())
    assert len(list(other)) == 20
    with pytest.raises(ZeroDivisionError):
        list(engine.submit(prompt, scorer=lambda *_: 1 / 0))
