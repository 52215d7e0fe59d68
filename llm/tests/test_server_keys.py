"""No API key can use, or detect, the cached state of another."""

import pytest

from opdock import open_device
from opdock_llm import Drafting

from .engines import Discrete
from .seeing.models import picture, saved, seeing_model, sizes
from .serving.models import random_model
from .serving.running import Peer, in_thread
from .test_server_images import asking

pytestmark = pytest.mark.usefixtures("needs_cpu")

KEYS = "one", "two"
SECRET = list(b"The door code is 4812. " * 8)


def clients_of(server):
    return [Peer(server.port, key) for key in KEYS]


def cached(client, prompt=SECRET, **fields):
    usage = client.complete(prompt, max_tokens=1, **fields)["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen35"])
def test_a_key_reuses_only_its_own_prefixes_whatever_salt_another_chooses(
    write_gguf, byte_level_metadata, family
):
    with in_thread(random_model(write_gguf, byte_level_metadata, family), api_keys=KEYS) as server:
        one, two = clients_of(server)
        for salt in None, "a":
            assert [cached(one, cache_salt=salt) for _ in range(2)] == [0, len(SECRET) - 1]
        for salt in "a", "one", "0", "0:", "0:a", ":a", None:
            assert cached(two, cache_salt=salt) == 0
        assert cached(two) == len(SECRET) - 1

        # The key decides, and not the header that carries it.
        chat = {"messages": [{"role": "user", "content": "a secret"}], "max_tokens": 1}
        one.ok("/v1/chat/completions", chat)
        answers = [server.call("/chat/completions", chat, {"X-Api-Key": x})[1] for x in KEYS]
        own, other = (x["usage"]["prompt_tokens_details"]["cached_tokens"] for x in answers)
        assert own > other == 0


def test_prefixes_on_the_host_stay_with_their_key(write_gguf, byte_level_metadata):
    path = random_model(write_gguf, byte_level_metadata, "llama")
    limits = {"context": 256, "parallel": 1, "cache_ram": 8 << 20}
    with (
        Discrete(open_device("cpu", threads=1)) as device,
        in_thread(path, device, api_keys=KEYS, **limits) as server,
    ):
        one, two = clients_of(server)
        cached(one)
        for letter in "abcd":
            cached(one, letter * 250)
        assert server.model.engine.cache_ram_used
        assert (cached(two), cached(one)) == (0, len(SECRET) - 1)


def test_a_draft_model_keeps_each_keys_state_apart(write_gguf, byte_level_metadata, monkeypatch):
    path = random_model(write_gguf, byte_level_metadata, "llama")
    drafting = Drafting(model=path, adaptive=False, max_tokens=2)
    with in_thread(path, api_keys=KEYS, drafting=drafting) as server:
        (drafter,) = server.model.engine._batcher._speculator.drafters
        restore, reused = drafter.cache.prefixes.restore, []

        def watched(*arguments):
            sequence, seen = restore(*arguments)
            reused.append(len(sequence.tokens) > 0)
            return sequence, seen

        monkeypatch.setattr(drafter.cache.prefixes, "restore", watched)
        one, two = clients_of(server)
        for client in one, one, two:
            client.complete(SECRET, max_tokens=6, ignore_eos=True)
        assert reused == [False, True, False]


def test_each_key_has_an_image_encoded_for_itself(write_gguf, byte_level_metadata):
    path, mmproj = seeing_model(write_gguf, byte_level_metadata, "qwen35")[:2]
    with in_thread(path, api_keys=KEYS, mmproj=mmproj, **sizes("qwen35")) as server:
        (one, two), runs = clients_of(server), []
        for client in one, one, two:
            client.chat(asking(saved(picture(0))), max_tokens=1, cache_prompt=False)
            runs.append(server.service.engine._tower.runs)
        assert runs == [1, 1, 2]


def test_an_empty_key_lets_nobody_in(write_gguf, byte_level_metadata):
    path = random_model(write_gguf, byte_level_metadata, "llama")
    with in_thread(path, api_keys=["one", ""]) as server:
        assert server.call("/v1/models")[0] == 401
