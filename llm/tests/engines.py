"""Engines over a toy model of each kind of state, and random traffic for them."""

import contextlib
import dataclasses

import numpy as np
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from opdock import (
    Weight,
    dtypes,
    open_device,
    ops,
)
from opdock.simulated import Lazy, Wrapper
from opdock_llm.engine.building import scheduler_for
from opdock_llm.engine.engine import Engine
from opdock_llm.engine.model_runner import ModelRunner
from opdock_llm.modeling.architecture import Architecture
from opdock_llm.modeling.cache_layout import KeyValues
from opdock_llm.modeling.rotary import Rotary
from opdock_llm.planning.limits import Limits
from opdock_llm.planning.parts import ModelParts
from opdock_llm.planning.placement import Placement
from opdock_llm.planning.planner import plan_memory

KINDS = ["full", "sliding", "recurrent"]
VOCAB, WIDTH = 300, 32


class Toy(Architecture):
    """A layer of full attention, and then one of the `kind`."""

    vocab_size = VOCAB

    def __init__(self, kind, window=9, heads=1, context=4096):
        self.kind, self.heads, self.context_length = kind, heads, context
        self.caches = {0: KeyValues(heads, WIDTH, WIDTH)}
        if kind == "recurrent":
            self.recurrences = {"conv": (2, WIDTH), "delta": (WIDTH, WIDTH)}
        else:
            self.caches[1] = KeyValues(heads, WIDTH, WIDTH, window if kind == "sliding" else None)
        self.rotaries = (Rotary(0.7 ** np.arange(WIDTH // 2), "halves"),)
        rng = np.random.default_rng(0)
        shapes = {"embedding": (VOCAB, WIDTH), "taps": (WIDTH, 3), "kv": (heads * WIDTH, WIDTH)}
        self.weights = {k: Weight.from_array(k, rng.normal(0, 0.5, x)) for k, x in shapes.items()}

    def __call__(self, batch):
        embedding, taps, kv = map(batch.graph.tensor, self.weights.values())
        x = ops.gather_rows(embedding, batch.tokens)
        for layer in self.caches:
            v = ops.matmul(ops.rms_norm(x, eps=1e-3), kv).reshape(-1, self.heads, WIDTH)
            k = batch.rotate(self.rotaries[0], v)
            batch.store(layer, k, v)
            x = x + batch.attend(layer, k, scale=0.002)[:, 0]
        if self.kind == "recurrent":
            v = batch.convolve("conv", x, taps)[:, None]
            k, beta = ops.rms_norm(v, eps=1e-3) * WIDTH**-0.5, ops.unary("sigmoid", x[:, :1])
            x = x + batch.gated_delta("delta", k, k, v, beta * -0.1, beta, heads="grouped")[:, 0]
        return ops.matmul(batch.logit_rows(x), embedding)


class Metered(Wrapper):
    """Knows the bytes of state that are really allocated."""

    def __init__(self, inner):
        super().__init__(inner)
        self.state = self.peak = self.programs = 0

    def compile(self, steps):
        self.programs += 1
        return super().compile(steps)

    def allocate(self, size, purpose):
        buffer = super().allocate(size, purpose)
        if purpose == "state":
            self.state += size
            self.peak, close = max(self.peak, self.state), buffer.close

            def counted_close():
                self.state -= size
                close()

            buffer.close = counted_close
        return buffer


class Discrete(Lazy):
    """Has memory of its own, so idle prefixes can move to the host's."""

    @property
    def info(self):
        return dataclasses.replace(super().info, shares_host_memory=False)


def plan_for(model, device, fallbacks, limits, kv="f16", page_size=64):
    model = Toy(model) if isinstance(model, str) else model
    parts = ModelParts(None, model, dtypes.named(kv), page_size=page_size)
    return plan_memory(parts, [device], fallbacks, limits, Placement(gpu_layers="all"))


@contextlib.contextmanager
def engine_maker():
    with contextlib.ExitStack() as stack:

        def make(
            model,
            wrap=None,
            budget=None,
            page_size=64,
            chunk=None,
            kv="f16",
            plans=32,
            speculator=None,
            **more,
        ):
            device = stack.enter_context(Metered((wrap or Wrapper)(open_device("cpu", threads=1))))
            host = [] if device.info.shares_host_memory else ["reference"]
            fallbacks = [stack.enter_context(open_device(name)) for name in host]
            limits = Limits(state_budget=budget, **more)
            plan = plan_for(model, device, fallbacks, limits, kv, page_size)
            scheduler = stack.enter_context(scheduler_for(plan))
            scheduler.max_plans = plans
            text = dataclasses.replace(plan.model, chunk=chunk or plan.model.chunk)
            runner = ModelRunner(text, scheduler)
            engine = Engine(runner, speculator and speculator(runner))
            engine.plan = plan
            engine.device, engine.runner = device, runner
            return engine

        yield make


def start(engine, prompt, max_tokens=4, **options):
    """A request that keeps its prompt and the logits that it samples from."""
    rows = []

    def sampler(logits):
        rows.append(logits.copy())
        noise = int(abs(logits[0]) * 1e4)  # Greedy replies would all be alike.
        return noise % VOCAB if noise % 3 == 0 else int(logits.argmax())

    request = engine.submit(prompt, max_tokens=max_tokens, sampler=sampler, **options)
    request.prompt, request.rows = list(prompt), rows
    return request


def finished(engine, prompt, max_tokens=4, **options):
    list(request := start(engine, prompt, max_tokens, **options))
    return request


def assert_as_if_alone(request, cold):
    cold.evict()
    alone = finished(cold, request.prompt, len(request.rows))
    assert alone.cached_tokens == 0
    np.testing.assert_array_equal(request.rows, alone.rows)


def text(length, seed=0):
    return np.random.default_rng(seed).integers(VOCAB, size=length).tolist()


class Traffic(RuleBasedStateMachine):
    LONGEST = 70
    tails = st.builds(text, st.integers(1, 40), st.integers(0, 3))
    replies = st.integers(1, 12)
    choices = st.integers(0, 100)

    def __init__(self, engine, cold):
        super().__init__()
        self.engine, self.cold, self.requests = engine, cold, []

    def ask(self, prompt, reply):
        self.requests.append(start(self.engine, prompt[: self.LONGEST], reply))

    def earlier(self, choice):
        return self.requests[-1 - choice % len(self.requests)]

    @rule(prompt=tails, reply=replies)
    def submit(self, prompt, reply):
        self.ask(prompt, reply)

    @precondition(lambda self: self.requests)
    @rule(choice=choices, tail=tails, reply=replies)
    def extend(self, choice, tail, reply):
        self.ask(self.earlier(choice).prompt + self.earlier(choice).tokens + tail, reply)

    @precondition(lambda self: self.requests)
    @rule(choice=choices, cut=choices, tail=tails, reply=replies)
    def branch(self, choice, cut, tail, reply):
        whole = self.earlier(choice).prompt + self.earlier(choice).tokens
        self.ask(whole[: len(whole) - cut % len(whole)] + tail, reply)

    @precondition(lambda self: self.requests)
    @rule(choice=choices, reply=replies)
    def repeat(self, choice, reply):
        self.ask(self.earlier(choice).prompt, reply)

    @precondition(lambda self: self.requests)
    @rule(choice=choices)
    def cancel(self, choice):
        self.earlier(choice).cancel()

    @rule()
    def evict(self):
        self.engine.evict()

    @rule(steps=st.integers(1, 25))
    def run(self, steps):
        for _ in range(steps):
            self.engine.step()

    @invariant()
    def within_the_budget(self):
        assert self.engine.state_used <= self.engine.state_allocated <= self.engine.state_budget
        assert self.engine.device.peak <= self.engine.state_budget
        assert 0 <= self.engine.cache_ram_used <= self.engine.cache_ram

    def teardown(self):
        while self.engine.step():
            self.within_the_budget()
        self.engine.evict()
        assert self.engine.state_used == self.engine.cache_ram_used == 0
        for request in self.requests:
            assert request.finish_reason in ("length", "cancelled"), request.error
            assert_as_if_alone(request, self.cold)


TIGHT = {"full": 26 << 10, "sliding": 16 << 10, "recurrent": 26 << 10}
"""Room for one request of the longest, or for two or three short ones."""


def traffic(engines, kind, wrap, kv="f16", examples=20, **limits):
    budget = TIGHT[kind] * dtypes.named(kv).nbytes(32) // dtypes.f16.nbytes(32)
    engine = engines(
        kind, wrap, budget, page_size=4, chunk=8, kv=kv, parallel=4, plans=256, **limits
    )
    options = settings(
        max_examples=examples,
        stateful_step_count=30,
        phases=[Phase.generate],  # Examples share an engine, so that they share its plans.
        suppress_health_check=list(HealthCheck),
    )
    cold = engines(kind, page_size=4, kv=kv)
    run_state_machine_as_test(lambda: Traffic(engine, cold), settings=options)
    return engine
