import json

import numpy as np
import openai
import pytest

from opdock import DeviceError, InputError
from opdock_llm.commands.lora_flags import LoraFlags

from .serving.running import HELLO, eventually, in_process, in_thread
from .test_embeddings import MARCO, MINILM, QUERY, TEXTS
from .test_embeddings_decoders import reranker_in

pytestmark = pytest.mark.usefixtures("needs_cpu")


@pytest.fixture(scope="module")
def minilm(published):
    with in_thread(published(MINILM)) as peer:
        yield peer


def test_openais_client_gets_the_models_vectors(minilm):
    texts, create = TEXTS[:3] * 7, minilm.client().embeddings.create
    expected, ids = minilm.model.embed(texts), [*map(minilm.model.tokenizer.encode, texts)]
    for options in {"input": texts}, {"input": ids, "encoding_format": "float"}:
        answer = create(model="any", **options)
        assert [each.index for each in answer.data] == [*range(len(texts))]
        assert np.array_equal([each.embedding for each in answer.data], expected)
        assert answer.usage.prompt_tokens == answer.usage.total_tokens == sum(map(len, ids))
    (short,) = create(model="any", input=ids[0], dimensions=16).data
    first = expected[0, :16]
    np.testing.assert_allclose(short.embedding, first / np.linalg.norm(first), atol=1e-7)
    assert minilm.metrics()["embedded_tokens_total"] >= 2 * sum(map(len, ids))


def test_llama_servers_routes_have_rows_and_its_norms(minilm):
    (expected,) = minilm.model.embed(QUERY).tolist()
    for path in "/embedding", "/embeddings", "/v1/embeddings":
        assert minilm.ok(path, {"content": QUERY}) == [{"index": 0, "embedding": [expected]}]
    (taxicab,) = minilm.ok("/embeddings", {"input": [QUERY], "embd_normalize": 1})
    assert np.abs(taxicab["embedding"]).sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/v1/embeddings", {}, 400, "input must have at least one"),
        ("/v1/embeddings", {"input": []}, 400, "input must have at least one"),
        ("/v1/embeddings", {"input": ["a", None]}, 400, "input 1 must be text or a list"),
        ("/v1/embeddings", {"input": [[1], [10**30]]}, 400, "input 1 has token 1000"),
        ("/v1/embeddings", {"input": ["a", "a " * 300]}, 400, "input 1 has 302 tokens"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, 400, "at most 2,048 inputs"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, 400, "from 1 to 384"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, 400, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 5}, 400, "not supported"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, 501, "is no reranker"),
        ("/v1/completions", {"prompt": "a", "stream": True}, 400, "is an encoder"),
        ("/v1/chat/completions", {"messages": HELLO}, 400, "is an encoder"),
    ],
)
def test_a_bad_request_names_its_cause(minilm, path, body, status, cause):
    actual, answer = minilm.call(path, body)
    assert actual == status
    assert cause in answer["error"]["message"]


def test_an_encoder_says_that_it_only_embeds(minilm):
    (card,) = minilm.ok("/models")["data"]
    assert card["architecture"]["output_modalities"] == ["embeddings"]
    _, answer = minilm.call("/v1/chat/completions", {"messages": HELLO})
    assert answer["error"]["message"].endswith("it only embeds or reranks")


def test_rerank_has_both_forms(published):
    with in_thread(published(MARCO)) as peer:
        body = {"query": QUERY, "documents": [*TEXTS[:2], {"text": TEXTS[2]}], "top_n": 2}
        answer = peer.ok("/v1/rerank", body | {"return_documents": True})
        best, second = answer["results"]
        assert (best["index"], best["document"]) == (1, {"text": TEXTS[1]})
        assert best["relevance_score"] > 5 > second["relevance_score"]
        assert answer["usage"]["total_tokens"] > 60
        for path in "/rerank", "/reranking", "/v1/reranking":
            first, *_ = peer.ok(path, {"query": QUERY, "texts": TEXTS[:2], "return_text": True})
            assert first == {"index": 1, "score": best["relevance_score"], "text": TEXTS[1]}
        status, answer = peer.call("/rerank", {"query": QUERY, "documents": ["a " * 600]})
        assert (status, answer["error"]["type"]) == (400, "exceed_context_size_error")
        assert peer.call("/rerank", {"query": "a", "documents": []})[0] == 400


@pytest.mark.slow
def test_a_decoders_folder_is_served_as_a_reranker(tmp_path):
    with in_thread(reranker_in(tmp_path)) as peer:
        answer = peer.ok("/v1/rerank", {"query": QUERY, "documents": TEXTS[:3]})
        scores = {each["index"]: each["relevance_score"] for each in answer["results"]}
        assert scores == pytest.approx(dict(enumerate(peer.model.rerank(QUERY, TEXTS[:3]))))


def test_a_decoder_embeds_only_on_request(tiny_llama):
    with in_thread(path := tiny_llama()) as peer:
        assert peer.call("/v1/embeddings", {"input": "a"})[0] == 501
    with in_thread(path, pooling="none") as peer:
        with pytest.raises(openai.BadRequestError, match="a row for each token"):
            peer.client().embeddings.create(model="any", input="a")
        (rows,) = peer.ok("/embeddings", {"input": [5, 6, 7]})
        assert np.shape(rows["embedding"]) == (3, 64)


def test_a_long_request_starves_no_reply_and_ends_when_its_client_leaves(tiny_llama):
    with in_thread(tiny_llama(), pooling="mean", chunk=8) as peer:
        body = {"input": [[5] * 40] * 2048}
        connections = [peer.send("/v1/embeddings", body) for _ in range(2)]
        eventually(lambda: peer.model.engine.waiting)
        assert peer.complete(max_tokens=4, ignore_eos=True)["usage"]["completion_tokens"] == 4
        assert peer.metrics()["embedded_tokens_total"] == 0
        assert peer.model.engine.waiting <= peer.model.embedder.window
        for connection in connections:
            connection.close()
        eventually(lambda: not peer.service._in_flight)
        assert len(peer.ok("/v1/embeddings", {"input": ["a"] * 40})["data"]) == 40
        assert peer.metrics()["embedded_tokens_total"] < 100


@pytest.mark.slow
def test_a_failed_step_fails_its_request_alone(tiny_llama):
    with in_thread(tiny_llama(), pooling="mean") as peer:
        runner = peer.model.engine._runner
        run = runner.run

        def failing(feeds, **options):
            if any(7 in feed.tokens for feed in feeds):
                raise DeviceError("it broke")
            return run(feeds, **options)

        runner.run = failing
        status, answer = peer.call("/v1/embeddings", {"input": [[5], [7], *[[6]] * 40]})
        assert (status, answer["error"]["message"]) == (500, "it broke")
        assert len(peer.ok("/v1/embeddings", {"input": [[5]] * 40})["data"]) == 40


@pytest.mark.parametrize("by_flags", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_adapters_are_chosen_by_request_and_by_default(tiny_llama, write_gguf, by_flags):
    def adapter(seed):
        rng, name = np.random.default_rng(seed), "blk.0.ffn_down.weight.lora_"
        sides = {"a": (2, 96), "b": (64, 2)}
        tensors = {name + k: rng.normal(0, 1, x).astype(np.float32) for k, x in sides.items()}
        return write_gguf({"general.type": "adapter", "adapter.type": "lora"}, tensors)

    first, second = adapter(1), adapter(2)
    flags = "--lora", first, "--lora-scaled", f"{second}:0.5", "--embeddings", "-t", "1"
    serving = (
        in_process(tiny_llama(), *flags, "--device", "cpu")
        if by_flags
        else in_thread(tiny_llama(), lora={first: 1, second: 0.5}, pooling="last")
    )
    with serving as peer:

        def reply(**fields):
            answer = peer.complete("hello there", max_tokens=3, logprobs=0, **fields)
            cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
            return answer["choices"][0]["logprobs"]["token_logprobs"], bool(cached)

        def vector(**fields):
            return peer.ok("/v1/embeddings", {"input": "hello", **fields})["data"]

        listed = [{"id": 0, "path": str(first), "scale": 1}]
        listed += [{"id": 1, "path": str(second), "scale": 0.5}]
        assert peer.ok("/lora-adapters") == listed
        only = [{"id": 1, "scale": 2}]
        usual, other, embedded = reply(), reply(lora=only), vector(lora=only)
        assert (usual[1], other[1]) == (False, False)
        assert usual != other
        assert embedded != vector()
        assert reply(lora=listed) == reply(lora=[]) == (usual[0], True)
        assert peer.ok("/lora-adapters", json.dumps(only)) == {"success": True}
        assert [each["scale"] for each in peer.ok("/lora-adapters")] == [0, 2]
        assert (reply(), vector()) == ((other[0], True), embedded)
        status, answer = peer.call(
            "/v1/completions", {"prompt": "a", "lora": [{"id": 2, "scale": 1}]}
        )
        assert (status, answer["error"]["param"]) == (400, "lora")
        assert peer.call("/lora-adapters", {"id": 0})[0] == 400


def test_lora_flags_take_llama_cpps_lists():
    flags = {"lora": ['a,"b,c"', "d"], "lora_scaled": [r"C:\e:-0.5"], "lora_unapplied": False}
    assert LoraFlags(**flags).adapters() == [("a", 1), ("b,c", 1), ("d", 1), (r"C:\e", -0.5)]
    assert {x for _, x in LoraFlags(**flags | {"lora_unapplied": True}).adapters()} == {0}
    for bad, cause in ("e", "takes FILE:SCALE"), ("e:1,", "has an empty entry"):
        with pytest.raises(InputError, match=cause):
            LoraFlags(**flags | {"lora_scaled": [bad]}).adapters()
