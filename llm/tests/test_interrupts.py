"""After Ctrl-C at any line, an engine goes on in every thread, and gives the same tokens."""

import contextlib
import functools
import gc
import itertools
import random
import signal
import sys
import threading
import time

import numpy as np
import pytest

from opdock import OpdockError
from opdock_llm import Drafting, Model
from opdock_llm.engine.sampler import Sampler
from opdock_llm.engine.sampling import Sampling
from opdock_testing.interrupts import PATIENCE, in_thread, interrupt, lines_of, points

from .engines import Discrete, assert_as_if_alone, engine_maker, finished, start, text

pytestmark = [
    pytest.mark.usefixtures("needs_cpu"),
    # Python reports an interrupt that lands in a finalizer, and goes on.
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]

LOCKS = ("step_lock.py", "step_thread.py", "lock.py", "threading.py", "contextlib.py")


class Client:
    """Uses all of an engine's calls, and then checks what became of its requests."""

    def __init__(self, engine):
        self.engine, self.requests, self.heard = engine, [], {}

    def ask(self, prompt, max_tokens, **options):
        def listener(request):
            news = len(request.tokens), request.finish_reason
            self.heard.setdefault(request, []).append(news)

        self.requests.append(start(self.engine, prompt, max_tokens, listener=listener, **options))
        return self.requests[-1]

    def briefly(self):
        first, second = self.ask(text(3), 2), self.ask(text(3, 1), 9)
        list(first)
        second.cancel()
        self.engine.logits(text(2))

    def under_pressure(self):
        """Pages are forked, spilled and fetched, pools grow and shrink, and requests give way."""
        list(self.ask(text(22), 2))
        requests = [self.ask(text(14) + text(9, seed), 6) for seed in (1, 2)]
        self.engine.step()
        self.engine.logits(text(40, 3))
        requests[1].cancel()
        list(requests[0])
        list(self.ask(text(22), 2))
        self.engine.evict()

    def check(self, expected):
        while self.engine.step():
            pass
        for request in self.requests:
            assert request.finish_reason in ("length", "cancelled"), request.error
            rows, count = expected(tuple(request.prompt)).rows, len(request.tokens)
            np.testing.assert_array_equal(request.rows, rows[: len(request.rows)])
            assert request.tokens == expected(tuple(request.prompt)).tokens[:count]
            told = count - (request.finish_reason == "length")
            steps = [(length + 1, None) for length in range(told)]
            assert self.heard[request] == [*steps, (count, request.finish_reason)]
        for prompt in text(22), text(14) + text(9, 1):  # These would reuse a damaged cache.
            rows = finished(self.engine, prompt, 3).rows
            np.testing.assert_array_equal(rows, expected(tuple(prompt)).rows[:3])
        self.engine.evict()
        assert self.engine.state_used == self.engine.cache_ram_used == 0


def expectations(cold):
    return functools.cache(lambda prompt: finished(cold, prompt, 9, cache=False))


@contextlib.contextmanager
def naming(point):
    try:
        yield
    except BaseException as error:
        error.add_note(f"after an interrupt at {point}")
        raise


def test_an_interrupt_at_any_line_of_a_lock_or_of_the_batcher_harms_no_request(engines):
    engine, expected = engines("full"), expectations(engines("full"))
    Client(engine).briefly()
    engine.evict()
    always = (*LOCKS, "engine.py", "batcher.py", "job.py", "request.py", "queue.py", "device.py")
    visits, reached = lines_of(Client(engine).briefly), []
    engine.evict()
    for point in points(visits, always=always):
        with naming(point):
            reached.append(interrupt((client := Client(engine)).briefly, point))
            in_thread(functools.partial(client.check, expected)).result(PATIENCE)
    assert np.mean(reached) > 0.9


@pytest.mark.parametrize(("kind", "budget"), [("sliding", 10 << 10), ("recurrent", 20 << 10)])
def test_an_interrupt_while_pages_move_or_plans_are_built_changes_no_logit(engines, kind, budget):
    @contextlib.contextmanager
    def new_client():
        with engine_maker() as make:
            yield Client(make(kind, Discrete, budget, page_size=4, chunk=16, cache_ram=8 << 10))

    expected = expectations(engines(kind, page_size=4))
    expected(tuple(text(22)))  # The first step of all imports modules.
    with new_client() as client:
        visits = lines_of(client.under_pressure)
    for point in points(visits, sample=3):
        with naming(point), new_client() as client:
            interrupt(client.under_pressure, point)
            in_thread(functools.partial(client.check, expected)).result(PATIENCE)


def test_an_interrupt_while_a_pool_shrinks_leaves_no_plan_on_its_old_segments(engines):
    engine, cold = engines("full", budget=64 << 10, page_size=4), engines("full", page_size=4)
    finished(engine, text(20))
    visits = lines_of(engine.evict)
    shrinking = {line: 1 for line in visits if line[0].endswith("scheduler.py")}
    for point in points(shrinking, sample=4):
        engine.evict()
        finished(engine, text(20))
        with naming(point):
            assert interrupt(engine.evict, point)
            assert_as_if_alone(finished(engine, text(20, 1) + text(1)), cold)


def test_an_interrupt_within_a_draw_changes_no_seeded_reply(engines):
    engine, requests = engines("full"), []
    sampling = Sampling(temperature=50, min_p=0, seed=1, repeat_penalty=2, frequency_penalty=1)

    def ask():
        requests.append(engine.submit(text(3), max_tokens=6, sampler=Sampler(sampling, text(3))))
        return list(requests[-1])

    expected = ask()
    visits = lines_of(ask)
    for point in points(visits, always=["sampling.py"]):
        with naming(point):
            interrupt(ask, point)
            assert list(requests[-1]) == expected


def test_threads_that_wait_behind_an_interrupted_one_go_on(engines):
    engine, cold = engines("full"), engines("full")

    def wait_for_a_reply():
        finished(engine, text(3), 3)

    wait_for_a_reply()
    for point in points(lines_of(wait_for_a_reply), always=LOCKS):
        with naming(point):
            others = [start(engine, text(4, seed), 12) for seed in range(2)]
            futures = [in_thread(functools.partial(list, request)) for request in others]
            interrupt(wait_for_a_reply, point)
            assert [len(future.result(PATIENCE)) for future in futures] == [12, 12]
    for request in others:
        assert_as_if_alone(request, cold)


def test_an_interrupt_around_the_engines_own_thread_leaves_the_engine_usable(engines):
    engine = engines("full")
    expected = finished(engine, text(3)).tokens

    def listen():
        with engine.threaded():
            engine.submit(text(3), max_tokens=2).cancel()

    # `Thread.start` takes the locks of the whole process, which only a tracer can leave taken.
    visits = {line: n for line, n in lines_of(listen).items() if "opdock" in line[0]}
    for point in points(visits, always=(*LOCKS, "engine.py")):
        with naming(point):
            interrupt(listen, point)
            assert in_thread(lambda: finished(engine, text(3)).tokens).result(PATIENCE) == expected


def test_a_listener_that_is_interrupted_is_not_called_again_for_that_token(engines):
    def listener(request):
        if len(request.tokens) == 2:
            raise KeyboardInterrupt

    engine = engines("full")
    request = engine.submit(text(3), max_tokens=4, listener=listener)
    with pytest.raises(KeyboardInterrupt):
        list(request)
    assert list(request) == list(engine.submit(text(3), max_tokens=4))


@pytest.mark.parametrize("device", ["cpu", "cpu+lazy,cpu+lazy"])
def test_an_interrupt_changes_no_reply_of_a_model_that_drafts(tiny_llama, device):
    drafting = Drafting(model=tiny_llama(), adaptive=False, max_tokens=2)
    with Model.load(tiny_llama(), device, threads=2, drafting=drafting) as model:

        def reply():
            return "".join(model.generate("ab ab ab", raw=True, temperature=0, max_tokens=6))

        expected = reply()
        assert model.engine.drafted
        for point in points(
            lines_of(reply), always=["runs.py", "queue.py", "simulated.py"], sample=20
        ):
            with naming(point):
                interrupt(reply, point)
                assert in_thread(reply).result(PATIENCE) == expected


def test_a_model_whose_closing_was_interrupted_can_be_closed_and_hangs_nobody(tiny_llama):
    path = tiny_llama()

    def busy_model():
        model = Model.load(path, "cpu+lazy", threads=2, chunk=8)
        request = model.engine.submit(list(range(20)), max_tokens=3)
        model.engine.step()
        return model, request

    def use_and_close():
        with contextlib.suppress(OpdockError):
            assert list(request) == expected
        model.close()

    model, request = busy_model()
    with model:
        expected = list(request)
    for point in points(lines_of(busy_model()[0].close), always=["lock.py"], sample=6):
        with naming(point):
            model, request = busy_model()
            interrupt(model.close, point)
            in_thread(use_and_close).result(PATIENCE)


@pytest.mark.skipif(sys.platform == "win32", reason="a thread cannot be sent a signal")
def test_real_signals_change_no_token_in_any_thread(engines):
    engine, cold = engines("recurrent", page_size=4), engines("recurrent", page_size=4)
    prompts = [text(10, seed) for seed in range(4)]
    expected = [list(cold.submit(prompt, max_tokens=8)) for prompt in prompts]
    over, armed, interrupts = threading.Event(), False, 0

    def handler(*_):
        if armed:
            raise KeyboardInterrupt

    def press_ctrl_c():
        rng = random.Random(0)
        while not over.is_set():
            time.sleep(rng.choice([0, 0.001, 0.02]) * rng.random())  # Some land in the recovery.
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def bystander():
        while not over.is_set():
            assert list(engine.submit(prompts[0], max_tokens=8)) == expected[0]

    gc.collect()  # An interrupt in the finalizer of another test's garbage could not be raised.
    usual = signal.signal(signal.SIGINT, handler)
    futures = [in_thread(press_ctrl_c), in_thread(bystander)]
    try:
        for prompt, reply in itertools.cycle(zip(prompts, expected, strict=True)):
            request = engine.submit(prompt, max_tokens=8)
            while not request.finish_reason:
                try:
                    armed = True
                    list(request)
                    armed = False
                except KeyboardInterrupt:
                    armed, interrupts = False, interrupts + 1
            assert request.tokens == reply
            if interrupts > 200:
                break
    finally:
        armed = False
        over.set()
        for future in futures:
            future.result(PATIENCE)
        signal.signal(signal.SIGINT, usual)
