"""A draft changes how many steps a reply takes, and nothing else."""

import collections
import functools
import itertools
import types

import numpy as np
import pytest

from opdock import DeviceError, InputError, Scheduler, open_device
from opdock.simulated import Faulty, Lazy
from opdock_llm import Drafting, Model
from opdock_llm.engine.drafting.drafter import ModelDrafter
from opdock_llm.engine.drafting.lookup import Lookup
from opdock_llm.engine.drafting.speculator import Speculator
from opdock_llm.engine.sampler import Sampler
from opdock_llm.engine.sampling import Sampling
from opdock_llm.modeling.batch import bucket
from opdock_llm.planning.companions import draft_rows
from opdock_testing.cases import FAMILIES, folder_of

from .architectures.assistants import assistant_folder
from .engines import KINDS, VOCAB, assert_as_if_alone, finished, start, text, traffic
from .serving.models import random_model
from .serving.running import in_thread

pytestmark = pytest.mark.usefixtures("needs_cpu")

FEW = dict.fromkeys(range(5), 3.0)
"""A bias under which a random model repeats itself."""


class Peeker(ModelDrafter):
    """Looks up the true reply, and spoils a share of its tokens."""

    def __init__(self, cold, wrong):
        super().__init__(confidence=0)
        self.cold, self.wrong, self.replies, self.passes = cold, wrong, {}, 0
        self.rng = np.random.default_rng(0)

    def draft(self, lengths):
        self.passes += max(lengths.values())
        return {job: self.guess(job.request, job.longest, n) for job, n in lengths.items()}

    def guess(self, request, longest, length):
        if request not in self.replies:
            count = longest - len(request.prompt)
            self.replies[request] = finished(self.cold, request.prompt, count).tokens
        true = self.replies[request][len(request.tokens) :][:length]
        return ((true + (self.rng.random(len(true)) < self.wrong)) % VOCAB).tolist()


def drafted_by(drafter, **settings):
    drafting = Drafting(**{"adaptive": False} | settings)
    return lambda runner: Speculator(runner, [drafter], drafting, draft_rows(runner.plan, drafting))


@pytest.mark.parametrize("kind", KINDS)
def test_no_draft_affects_any_request_or_passes_the_budget(engines, kind):
    peeker = Peeker(engines(kind, page_size=4), wrong=0.3)
    engine = traffic(engines, kind, Lazy, examples=5, speculator=drafted_by(peeker, max_tokens=6))
    assert engine.drafted > engine.accepted > 20


@pytest.mark.parametrize("kind", KINDS)
def test_drafting_requests_are_pre_empted_and_all_finish(engines, kind):
    cold = engines(kind, page_size=4)
    speculator = drafted_by(Peeker(engines(kind, page_size=4), wrong=0.2), max_tokens=5)
    engine = engines(kind, Lazy, 72 << 10, page_size=4, speculator=speculator)
    length = engine.context_length - 10
    requests, queue = [start(engine, text(5, seed), length) for seed in range(3)], [3]
    while engine.step():
        queue.append(engine.waiting)
    assert max(np.diff(queue)) > 0
    for request in requests:
        assert len(request.tokens) == length > request.accepted > length // 3
        assert_as_if_alone(request, cold)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("end", ["stop", "cancelled"])
def test_an_end_within_a_draft_leaves_nothing_after_it(engines, kind, end):
    cold = engines(kind)
    engine = engines(kind, speculator=drafted_by(Peeker(cold, wrong=0)))
    prompt = text(20)
    reply = finished(cold, prompt, 16).tokens
    at = next(at for at in range(3, 14) if reply[at] not in reply[:at])
    options = {"listener": lambda request: len(request.tokens) == at + 1 and request.cancel()}
    request = finished(
        engine, prompt, 16, **{"stop_ids": [reply[at]]} if end == "stop" else options
    )
    assert (request.finish_reason, len(request.rows), request.drafted) == (end, at + 1, 14)
    turn = finished(engine, prompt + reply[:at] + text(5, 1))
    assert turn.cached_tokens == len(prompt) + at
    assert_as_if_alone(turn, cold)


@pytest.mark.parametrize("run", [2, 3, 5])
def test_a_step_that_fails_with_drafts_in_it_fails_no_request(engines, run):
    cold, speculator = (
        engines("recurrent"),
        drafted_by(Peeker(engines("recurrent"), 0.5), max_tokens=3),
    )
    engine = engines("recurrent", functools.partial(Faulty, run=run), speculator=speculator)
    for request in [start(engine, text(9, seed), 20) for seed in range(3)]:
        assert len(list(request)) == 20
        assert_as_if_alone(request, cold)
    assert engine.failed_steps == 1


def test_a_broken_drafter_costs_a_request_one_step(engines):
    class Broken(Peeker):
        def draft(self, lengths):
            raise DeviceError("the watchdog fired")

    engine = engines("sliding", speculator=drafted_by(Broken(None, 0)))
    request = finished(engine, text(9), 20)
    assert (len(request.tokens), engine.failed_steps) == (20, 1)
    assert_as_if_alone(request, engines("sliding"))


@pytest.fixture
def paced(engines, monkeypatch):
    """A reply's speedup, by a clock that charges for rows, passes and plans not built at load."""

    def speedup(wrong, row=0.2, each_pass=0.1, length=1000):
        peeker, sizes = Peeker(engines("full"), wrong), collections.Counter()
        engine = engines("full", speculator=drafted_by(peeker, adaptive=True))
        run = engine.runner.run

        def counted(feeds):
            sizes[len(feeds[0].tokens)] += 1
            return run(feeds)

        def clock():
            steps = sum(count * (1 + row * (size - 1)) for size, count in sizes.items())
            return steps + each_pass * peeker.passes + 32 * len({*map(bucket, sizes)} - {1, 4})

        engine.runner.run = counted
        monkeypatch.setattr(
            "opdock_llm.engine.drafting.speculator.time", types.SimpleNamespace(perf_counter=clock)
        )
        return len(finished(engine, [1], length).tokens) / clock()

    return speedup


def test_drafts_are_as_long_as_pays(paced):
    """Long drafts need a plan of their own, which only a long reply repays."""
    assert paced(wrong=0, length=2000) > 2.3
    assert paced(wrong=0.25) > 1.2
    assert paced(wrong=0.25, row=0.01, each_pass=0.01, length=3000) > 2.6


@pytest.mark.parametrize(
    "costs", [{"wrong": 1}, {"wrong": 0, "each_pass": 1}, {"wrong": 0.2, "row": 1}], ids=str
)
def test_a_drafter_that_does_not_pay_sits_out(paced, costs):
    assert paced(**costs) > 0.9


def test_a_first_reply_that_repeats_itself_waits_for_no_plan(tmp_path, monkeypatch):
    """It passes 256 tokens, where a narrow page table would make every plan anew."""
    path = folder_of(tmp_path, FAMILIES["llama"] | {"max_position_embeddings": 8192})
    even = types.SimpleNamespace(perf_counter=itertools.count().__next__)
    monkeypatch.setattr("opdock_llm.engine.drafting.speculator.time", even)
    with Model.load(path, "cpu", threads=1, drafting=Drafting(ngram=True)) as model:
        request = model.engine.submit([1] * 230, max_tokens=50, sampler=lambda logits: 1)
        model.engine.step()
        monkeypatch.setattr(Scheduler, "compile", lambda *_: pytest.fail("it built a plan"))
        assert len(list(request)) == 50
    assert request.accepted > 25


class Text:
    def __init__(self, tokens):
        self.tokens = list(tokens)


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1, 2, 3, 4, 5, 9, 1, 2], [3, 4, 5, 9]),
        ([1, 2, 3, 4, 7, 2, 3, 5, 1, 2, 3], [4, 7, 2, 3]),  # The longest match,
        ([2, 3, 4, 7, 2, 3, 5, 1, 2, 3], [5, 1, 2, 3]),  # and of those the last.
        ([8, 1, 2, 3, 1, 2], [3, 1, 2, 3]),
        ([1, 2, 3, -(1 << 60), 4, 1, 2], [3]),
        ([1, 2, 3, 4, 2], None),
        ([1], None),
    ],
)
def test_a_lookup_drafts_what_followed_before(tokens, draft):
    lookup, job = Lookup(VOCAB), Text(tokens)
    assert (lookup.draft({job: 4})[job] if lookup.chances(job, 4) else None) == draft


def test_a_lookup_learns_how_far_to_trust_a_text_without_drafting():
    def chance(tokens):
        lookup, job = Lookup(VOCAB), Text([])
        for token in tokens:
            job.tokens.append(token)
            chances = lookup.chances(job, 1)
        return chances[0]

    assert chance(text(50) * 3) > 0.98
    assert chance([x for at in range(10, 60) for x in (at, 1, 2)]) < 0.1


def replies(path, drafting=None, **limits):
    """To several requests at once, of which some share a prefix, each with its own sampler."""
    prompts = [[x % 90 for x in text(length)] for length in (3, 70, 60, 130)]
    with Model.load(path, "cpu+lazy", threads=1, drafting=drafting, parallel=3, **limits) as model:
        requests = []
        for seed, prompt in enumerate(prompts):
            sampling = Sampling(0.2 * seed, seed=seed, repeat_penalty=1 + seed / 9, logit_bias=FEW)
            requests.append(model.engine.submit(prompt, max_tokens=40, sampler=Sampler(sampling)))
        assert model.engine.state_budget <= limits.get("state_budget", 1e18)
        while model.engine.step():
            assert model.engine.state_allocated <= model.engine.state_budget
        model.engine.evict()
        assert (model.engine.state_used, model.engine.failed_steps) == (0, 0)
    return requests


@pytest.mark.parametrize(
    ("family", "drafter"),
    [
        ("llama", "qwen35"),
        ("qwen35", "ngram"),
        ("qwen35", "gemma3"),
        ("lfm2", "ngram"),
        ("gemma4", "assistant"),
        ("gemma4", "ngram and assistant"),
    ],
)
@pytest.mark.slow
def test_replies_are_the_same_with_each_drafter(tmp_path, family, drafter):
    config, model = FAMILIES[family], None
    target = folder_of(tmp_path / "target", config)
    if "assistant" in drafter:
        model = assistant_folder(tmp_path / "drafter", config)
    elif drafter in FAMILIES:
        model = folder_of(tmp_path / "drafter", FAMILIES[drafter])
    drafting = Drafting(model=model, ngram="ngram" in drafter, max_tokens=3, adaptive=False)
    drafted = replies(target, drafting)
    assert [x.tokens for x in drafted] == [x.tokens for x in replies(target)]
    assert sum(x.drafted for x in drafted) > 20


@pytest.mark.parametrize("family", ["qwen2", "gemma3", "qwen35"])
def test_a_draft_model_goes_on_from_the_tokens_that_were_kept(tmp_path, family):
    """The model drafts for itself, so a draft is right until the sampler leaves the likeliest."""
    path = folder_of(tmp_path, FAMILIES[family] | {"tie_word_embeddings": False})
    drafting = Drafting(model=path, max_tokens=3, adaptive=False)
    with Model.load(path, "cpu+lazy", threads=1, drafting=drafting, chunk=32) as model:
        for length in 60, 70:  # The second time, both models resume from their caches.
            strays = iter([False] * 9 + [True, False, True, True, False, False, True] * 9)

            def sampler(logits, strays=strays):
                return int(logits.argmin() if next(strays) else logits.argmax())

            request = model.engine.submit(np.arange(length), max_tokens=9 + 63, sampler=sampler)
            list(request)
            assert request.accepted >= 3 * 9 + 4


@pytest.mark.parametrize("run", range(2, 6))
def test_a_fault_in_either_model_fails_no_request_and_leaks_no_state(tmp_path, run):
    """Those runs are the draft model's first passes, the step that checks them, and the next."""
    path = folder_of(tmp_path, FAMILIES["lfm2"])
    with Faulty(open_device("cpu", threads=1), run=run) as device:
        drafting = Drafting(model=path, max_tokens=2, adaptive=False)
        with Model.load(path, device, drafting=drafting, checkpoints=0) as model:
            engine = model.engine
            first, second = (engine.submit([1, 2, 3], max_tokens=12) for _ in range(2))
            assert (
                list(first)
                == list(second)
                == list(later := engine.submit([1, 2, 3], max_tokens=12))
            )
            engine.evict()
            assert (engine.failed_steps, engine.state_used, later.accepted) == (1, 0, later.drafted)
            assert later.drafted


def test_a_budget_in_bytes_holds_the_state_of_both_models(tmp_path):
    path = folder_of(tmp_path, FAMILIES["llama"])
    drafted = replies(path, Drafting(model=path, adaptive=False), state_budget=128 << 10)
    assert [x.tokens for x in drafted] == [x.tokens for x in replies(path)]
    assert sum(x.accepted for x in drafted) > 20


def test_a_draft_ends_where_its_model_is_unsure(tmp_path):
    path = folder_of(tmp_path, FAMILIES["qwen2"])

    def drafted(**options):
        drafting = Drafting(model=path, adaptive=False, max_tokens=3, **options)
        with Model.load(path, "cpu", threads=1, drafting=drafting) as model:
            sampler = Sampler(Sampling(1, seed=0))
            list(request := model.engine.submit([1, 2, 3], max_tokens=80, sampler=sampler))
        return request.drafted

    counts = [
        drafted(),
        drafted(min_probability=0.17),
        drafted(min_probability=0.17, min_tokens=3),
        drafted(min_probability=1),
    ]
    assert counts[0] > counts[1] > counts[2] > counts[3] == 0


def test_a_drafter_with_the_very_same_tokens_builds_no_tokenizer(tiny_llama, monkeypatch):
    monkeypatch.setattr("opdock_llm.planning.parts.read_vocabulary", pytest.fail)
    Model.load(tiny_llama(), "cpu", drafting=Drafting(model=tiny_llama())).close()


def test_a_draft_model_needs_the_same_vocabulary(tiny_llama, byte_level_metadata, tmp_path):
    def load(drafter):
        Model.load(tiny_llama(), "cpu", drafting=Drafting(model=drafter)).close()

    def with_rows(count):
        return tiny_llama(tensors={"token_embd.weight": np.ones((count, 64), np.float32)})

    load(with_rows(320))
    for drafter, message in [
        (with_rows(400), "vocabulary of 261 tokens, and it has 400"),
        (folder_of(tmp_path, FAMILIES["llama"]), "vocabulary of 261 tokens, and it has 96"),
        (
            tiny_llama(metadata=byte_level_metadata(merges=("h a", "Ġ t", "Ġt ha"))),
            "its token 256 is 'ha', and the model's is 'he'",
        ),
        (tmp_path / "absent.gguf", "no such"),
    ]:
        with pytest.raises(InputError, match=message):
            load(drafter)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": 3},
        {"max_tokens": -1},
        {"max_tokens": 2.5},
        {"min_tokens": 17},
        {"min_probability": 2},
    ],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(InputError):
        Drafting(**settings)


def test_a_server_answers_as_it_does_with_no_drafter(write_gguf, byte_level_metadata):
    """Its logprobs are the model's, and a stop string or a grammar's end may fall in a draft."""
    path = random_model(write_gguf, byte_level_metadata, "qwen35")
    bias = {str(ord(letter)): 4 for letter in "abc"}
    schema = {"type": "array", "items": {"enum": ["abc", "cab"]}, "minItems": 4, "maxItems": 4}
    asks = [
        {"logprobs": True, "top_logprobs": 2, "temperature": 0.5, "seed": 3, "n": 2},
        {"logprobs": True, "stop": ["ca", "bb"]},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "x", "schema": schema},
            }
        },
    ]

    def answers(drafting):
        with in_thread(path, drafting=drafting) as server:
            found = [server.chat(max_tokens=60, logit_bias=bias, **ask) for ask in asks]
            return [(x["choices"], x["usage"]) for x in found], server.metrics()

    drafted, metrics = answers(Drafting(model=path, ngram=True, max_tokens=5, adaptive=False))
    assert drafted == answers(None)[0]
    assert [choices[0]["finish_reason"] for choices, _ in drafted] == ["length", "stop", "stop"]
    assert metrics["draft_tokens_total"] > metrics["draft_tokens_accepted_total"] > 10
