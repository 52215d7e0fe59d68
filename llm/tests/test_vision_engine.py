"""Requests with images cannot affect each other, through the cache or through the tower."""

import collections
import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from opdock import DeviceError, open_device
from opdock.simulated import Wrapper
from opdock_llm import Model
from opdock_llm.cache.pools import Sequence
from opdock_llm.model.viewer import length_of
from opdock_llm.modeling.images import Spans
from opdock_llm.planning.companions import TOWER_CHUNK
from opdock_llm.planning.drafting import Drafting
from opdock_llm.planning.report import describe_memory, describe_steps
from opdock_testing.running import TOLERANCE, distance

from .architectures.assistants import assistant_gguf
from .seeing.models import CLOSING, CONFIGS, OPENING, VOCABULARY, picture, seeing_model
from .test_accelerators import Accelerator

pytestmark = pytest.mark.usefixtures("needs_cpu")

KINDS = ["qwen35", "gemma4", "gemma4moe"]
"""Recurrent, sliding, and sliding with images that see both ways."""
TOKENS = 70
"""Of each image: more than a page, a chunk or a window."""


@pytest.fixture(scope="module")
def files(write_gguf, byte_level_metadata):
    return {name: seeing_model(write_gguf, byte_level_metadata, name) for name in KINDS}


@pytest.fixture
def load(files):
    with contextlib.ExitStack() as stack:

        def load(name, device="cpu", **options):
            text, mmproj = files[name]
            usual = {"image_min_tokens": TOKENS, "image_max_tokens": TOKENS, "chunk": 32}
            model = Model.load(text, device, threads=1, **{"mmproj": mmproj} | usual | options)
            return stack.enter_context(model)

        yield load


def photo(seed, last_pixel=None):
    pixels = picture(seed, 120, 84)
    if last_pixel:
        pixels.putpixel((119, 83), last_pixel)
    return pixels


def text(length, seed=0):
    return np.random.default_rng(seed).integers(256, size=length).tolist()


def start(model, prompt, max_tokens=3, **options):
    """A request that keeps its prompt and the logits that it samples from."""
    rows = []

    def sampler(logits):
        rows.append(logits.copy())
        return int(abs(logits[0]) * 1e4) % VOCABULARY  # Greedy replies would all be alike.

    items = [x if isinstance(x, int) else model.image(x) for x in prompt]
    request = model.engine.submit(items, max_tokens=max_tokens, sampler=sampler, **options)
    request.prompt, request.rows, request.length = prompt, rows, length_of(items)
    return request


def finished(model, prompt, max_tokens=3, **options):
    list(request := start(model, prompt, max_tokens, **options))
    return request


def assert_as_if_alone(requests, cold):
    for request in requests:
        alone = finished(cold, request.prompt, len(request.rows), cache=False)
        assert request.finish_reason == "length"
        np.testing.assert_array_equal(request.rows, alone.rows)


def cancel_within_its_image(model, prompt):
    request = start(model, prompt)
    model.engine.step()
    (job,) = model.engine._batcher.running
    while len(job.sequence.tokens) <= job.images[0].start:
        model.engine.step()
    request.cancel()


@pytest.mark.parametrize("checkpoints", [None, 0])
def test_g3_six_clients_reuse_prefixes_that_end_around_an_image(load, checkpoints):
    options = {"kv_type": "q4_0", "parallel": 6, "checkpoints": checkpoints, "context": 6 * 512}
    model = load("qwen35", "cpu+lazy,cpu+lazy", tensor_split="24,12", **options)
    before, shared = [*text(70), OPENING], photo(0)
    first, last = len(before), len(before) + TOKENS

    def client(number):
        own, question = photo(number + 1), text(12, number)
        turns = [finished(model, [*before, shared, CLOSING, *question])]
        for prefix in before, [*before, own], [*before, own, CLOSING]:
            turns.append(finished(model, prefix, max_tokens=1))  # It leaves exactly this prefix.
            turns.append(finished(model, [*before, own, CLOSING, *text(9, len(prefix) + number)]))
        chat = [*turns[0].prompt, *turns[0].tokens, OPENING, own, CLOSING, *question]
        return [*turns, finished(model, chat)]

    cancel_within_its_image(model, [*before, shared, CLOSING])
    with ThreadPoolExecutor(6) as clients:
        requests = [*itertools.chain(*clients.map(client, range(6)))]
    resumed = {request.cached_tokens for request in requests}
    assert {first, last, last + 1} <= resumed
    assert any(first < at < last for at in resumed)
    assert model.engine.failed_steps == 0
    assert_as_if_alone(requests, load("qwen35", kv_type="q4_0", chunk=512))


@pytest.mark.parametrize("name", KINDS)
def test_two_images_in_one_place_share_nothing_of_it(load, name):
    """They differ in one pixel, which only their last token has."""
    model, before = load(name), text(70)
    images = [photo(0, (value,) * 3) for value in (0, 255, 0)]
    requests = [finished(model, [*before, image, *text(5)]) for image in images]
    requests.append(finished(model, [*before, photo(1), *text(5)]))
    assert [request.cached_tokens for request in requests] == [0, 0, 144, 70]
    assert not np.array_equal(requests[0].rows[0], requests[1].rows[0])
    assert_as_if_alone(requests, load(name))


@pytest.mark.parametrize("name", KINDS)
def test_the_tower_does_not_run_for_an_image_that_the_cache_covers(load, name):
    model, head = load(name), [*text(3), photo(0)]
    first = finished(model, [*head, *text(20, 1)])
    finished(model, [photo(1), *text(2)])  # The tower no longer holds the first.
    later = [finished(model, x) for x in ([*first.prompt, *first.tokens], [*head, *text(4, 2)])]
    assert [request.cached_tokens for request in later] == [first.length + 2, 3 + TOKENS]
    together = [start(model, [*text(4, seed), photo(2), 1]) for seed in range(3)]
    list(itertools.chain(*together))
    assert model.engine._tower.runs == 3
    assert finished(model, together[0].prompt, cache_salt="other").cached_tokens == 0
    assert model.engine._tower.runs == 4
    assert_as_if_alone(later + together, load(name))


def test_no_checkpoint_ends_within_an_image_that_sees_both_ways(load):
    model, prompt = load("gemma4moe"), [*text(2040), photo(0)]  # Its tokens pass 2,048.
    requests = [finished(model, x, 1) for x in (prompt, prompt, [*prompt, 1])]
    assert [request.cached_tokens for request in requests] == [0, 2040, 2040 + TOKENS]
    assert_as_if_alone(requests, load("gemma4moe", chunk=512))


@pytest.mark.parametrize(("tail", "reused"), [(0, 5), (3, 5 + TOKENS)])
def test_a_checkpoint_that_would_fall_within_an_image_moves_out_of_it(load, tail, reused):
    """It goes after the image, or before one that ends the prompt."""
    model, prompt = load("qwen35", checkpoints=1), [*text(5), photo(0), *text(tail)]
    assert [finished(model, prompt).cached_tokens for _ in range(2)] == [0, reused]


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.slow
def test_requests_that_outgrow_the_budget_take_turns_with_their_images(load, name):
    model = load(name, "cpu+lazy", context=400, parallel=4)
    prompts = [[*text(9 * x, x), photo(x), *text(x, x), photo(x + 1), 1] for x in range(5)]
    requests = [start(model, prompt, 110) for prompt in prompts]
    while model.engine.step():
        assert model.engine.state_allocated <= model.engine.state_budget
    assert model.engine.failed_steps == 0
    assert_as_if_alone(requests, load(name))


def test_a_reply_gets_a_token_for_each_chunk_of_another_s_image(load):
    model = load("qwen35", image_min_tokens=1024, image_max_tokens=1024, chunk=1024)
    talking = start(model, text(5), 100)
    seeing = start(model, [picture(0, 256, 256), 1], 1)
    list(seeing)
    assert len(talking.tokens) >= 4096 // TOWER_CHUNK


@pytest.mark.parametrize(
    ("name", "device", "options"),
    [
        ("gemma4moe", "cpu+linked,cpu+linked", {"split_mode": "tensor"}),
        ("qwen35", "cpu+lazy,cpu+lazy", {"split_mode": "tensor"}),
        ("gemma4", "cpu+lazy", {"gpu_layers": 2}),
        ("qwen35", "cpu+lazy,cpu+lazy", {"tensor_split": "0,1"}),
    ],
)
def test_a_model_on_several_devices_sees_the_same(load, name, device, options):
    models = load(name, device, kv_type="f32", **options), load(name, kv_type="f32")
    logits = (model.logits([1, model.image(photo(0)), *text(3)]) for model in models)
    assert distance(*logits) < TOLERANCE


@pytest.mark.parametrize("name", KINDS)
def test_drafting_changes_no_reply_to_an_image(load, files, write_gguf, name):
    drafter = files[name][0]
    if name == "gemma4moe":
        drafter = assistant_gguf(write_gguf, CONFIGS[name]["text_config"])
    drafting = Drafting(model=drafter, ngram=True, max_tokens=3, adaptive=False)
    model = load(name, drafting=drafting)
    requests = [start(model, [*text(4), photo(x), *text(3 * x)], 8) for x in range(2)]
    list(itertools.chain(*requests))
    assert all(request.drafted for request in requests)
    assert_as_if_alone(requests, load(name))


@pytest.mark.filterwarnings("ignore::opdock.FallbackWarning")
def test_an_accelerator_with_fixed_shapes_sees_and_drafts(load, write_gguf):
    name = "gemma4moe"  # An image takes a longer step than any that the device asks for.
    drafter = assistant_gguf(write_gguf, CONFIGS[name]["text_config"])
    drafting = Drafting(model=drafter, max_tokens=3, adaptive=False)
    with Accelerator(sizes=(1, 8)) as device:
        model = load(name, device, drafting=drafting)
        requests = [start(model, [*text(4), photo(x), *text(3 * x)], 4) for x in range(2)]
        list(itertools.chain(*requests))
        assert "the vision tower keeps its own shapes" in describe_steps(model.planned.plan)
        model.close()
    assert all(request.drafted for request in requests)
    assert_as_if_alone(requests, load(name))
    assert "state" not in device.purposes


class Watched(Wrapper):
    """Counts the bytes that it gives out, and can fail the runs of a tower's last stage."""

    def __init__(self, inner):
        super().__init__(inner)
        self.taken, self.failures = collections.Counter(), 0

    def allocate(self, size, purpose):
        self.taken[purpose] += size
        return super().allocate(size, purpose)

    def launch(self, program, steps):
        if self.failures and any(step.attrs.get("kind") == "erf" for step in steps):
            self.failures -= 1
            raise DeviceError("the tower broke")
        return super().launch(program, steps)


@pytest.mark.parametrize("failures", [1, 2])
def test_an_image_that_breaks_the_device_fails_alone(load, failures):
    with Watched(open_device("cpu", threads=1)) as device:
        model, device.failures = load("qwen35", device), failures
        requests = [start(model, x, 6) for x in (text(40), [1, photo(0), 2], [*text(99), photo(1)])]
        while model.engine.step():
            pass
        model.close()
    if failures == 2:
        assert isinstance(requests.pop(1).error, DeviceError)
    assert model.engine.failed_steps == failures
    assert_as_if_alone(requests, load("qwen35"))


@pytest.mark.parametrize("name", ["qwen35", "gemma4moe"])
def test_the_tower_takes_its_planned_memory_at_load_and_no_more(load, name):
    taken = []
    for options in {}, {"mmproj": False}:
        with Watched(open_device("cpu", threads=1)) as device:
            model = load(name, device, chunk=128, **options)
            taken.append(loaded := device.taken.copy())
            if tower := model.engine._tower:
                planned = tower.plan.memory[0]
                assert "vision tower" in describe_memory(model.planned.plan)
                for size in (120, 84), (1, 1), (900, 3):
                    sequence = Sequence(images=Spans.split([model.image(picture(0, *size))])[1])
                    while not tower.allows(sequence, TOKENS)[1]:
                        tower.serve([sequence])
                assert device.taken == loaded
            model.close()
    assert planned / 2 < taken[0].total() - taken[1].total() <= planned
