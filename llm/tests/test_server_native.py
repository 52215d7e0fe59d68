"""llama-server's own routes, and their answers beside llama-server's."""

import numpy as np
import pytest

from opdock_llm.chat import ChatTemplate

from .serving.models import END, FILE_SEPARATOR, FIRST_ADDED, Reciter
from .serving.running import HELLO, in_thread, llama_server, reciting
from .serving.templates import PLAIN

pytestmark = pytest.mark.usefixtures("needs_cpu")

SCRIPTS = {
    "letters": ["ab", "c", "d"],
    "code": ["if a:\n", "  ", "  b\n", "  c\n", "d"],
}
FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", FILE_SEPARATOR]
GAP = {"input_prefix": "def f(", "prompt": "a", "input_suffix": "):"}
GAP["input_extra"] = [{"filename": "g.py", "text": "g = 1\n"}]


@pytest.fixture(scope="module")
def server(write_gguf, byte_level_metadata):
    reciter = Reciter(write_gguf, byte_level_metadata, SCRIPTS)
    with reciting(reciter) as peer:
        peer.token = reciter.token
        peer.model.prompter.template = ChatTemplate(PLAIN, peer.model.prompter.vocabulary)
        yield peer


@pytest.fixture(scope="module")
def coder_of(tiny_llama, byte_level_metadata):
    """Writes a random model whose vocabulary has these tokens."""

    def write(controls, **keys):
        metadata = byte_level_metadata(controls=["<s>", "</s>", *controls], **keys)
        shape = len(metadata["tokenizer.ggml.tokens"]), 64
        embedding = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        metadata |= {"tokenizer.chat_template": PLAIN}
        settings = {"feed_forward_length": 96}
        return tiny_llama(settings, {"token_embd.weight": embedding}, metadata=metadata)

    return write


def both_ways(server, **fields):
    """The whole answer, once the stream has been seen to say the same."""
    body = {"prompt": "a", "return_tokens": True} | fields
    whole = server.ok("/completion", body)
    *chunks, last = server.ok("/completions", body | {"stream": True})
    assert "".join(chunk["content"] for chunk in chunks) == whole["content"]
    assert [token for chunk in chunks for token in chunk["tokens"]] == whole["tokens"]
    assert (any(chunk["stop"] for chunk in chunks), last["stop"], last["content"]) == (0, 1, "")
    for name in "stop_type", "stopping_word", "tokens_predicted", "has_new_line":
        assert last[name] == whole[name]
    return whole


@pytest.mark.parametrize(
    ("script", "fields", "content", "stop_type"),
    [
        ("letters", {}, "abcd", "eos"),
        ("letters", {"n_predict": 2}, "abc", "limit"),
        ("letters", {"stop": ["bc"]}, "a", "word"),
        ("code", {"n_indent": 2}, "if a:\n    b\n  c\n", "limit"),
        ("code", {"n_indent": 3}, "if a:\n    b\n  ", "limit"),
        ("code", {"t_max_predict_ms": 1e-6}, "if a:\n    b\n", "limit"),
        ("code", {"t_max_predict_ms": 1e6}, "if a:\n    b\n  c\nd", "eos"),
    ],
)
def test_each_way_to_stop(server, script, fields, content, stop_type):
    answer = both_ways(server, **server.cue(script), **fields)
    assert (answer["content"], answer["stop_type"]) == (content, stop_type)
    assert answer["stopping_word"] == "".join(fields.get("stop", []))
    assert (answer["has_new_line"], answer["truncated"]) == (script == "code", False)


def test_fields_have_llama_servers_other_spellings(server):
    body = {"prompt": "a", "n_predict": 1, "logprobs": 2, "seed": 2**32 - 1} | server.cue("letters")
    first, second = (server.ok("/completion", body) for _ in range(2))
    assert len(first["completion_probabilities"][0]["top_logprobs"]) == 2
    assert first["generation_settings"]["seed"] != second["generation_settings"]["seed"]


def test_tokens_and_their_probabilities(server):
    answer = both_ways(server, **server.cue("letters"), n_probs=2)
    ids = [server.token("letters", at) for at in range(3)]
    assert answer["tokens"] == [*ids, END]
    assert [each["id"] for each in answer["completion_probabilities"]] == ids
    assert answer["completion_probabilities"][1]["top_logprobs"][0]["token"] == "c"
    assert server.ok("/completion", {"prompt": "a", **server.cue("letters")})["tokens"] == []


def test_each_form_of_prompt(server):
    def prompts(prompt, **fields):
        answer = server.ok("/completion", {"prompt": prompt, "n_predict": 0, **fields})
        return answer["prompt"] if isinstance(answer, dict) else [x["prompt"] for x in answer]

    assert prompts([97, "b<s>", 99]) == "ab<s>c"
    assert prompts({"prompt_string": "a<__media__>"}) == "a<__media__>"
    assert prompts(["a", [98], ["c", 100]]) == ["a", "b", "cd"]
    assert prompts(["a", "b"], n_cmpl=2) == ["a", "a", "b", "b"]


def test_what_an_editors_plugin_sends(coder_of):
    fields = ["content", "timings/cache_n", "tokens_evaluated", "absent"]
    body = GAP | {"n_indent": 0, "t_max_prompt_ms": 500, "response_fields": fields, "top_p": 0.9}
    with in_thread(coder_of(FIM)) as server:
        warming = server.ok("/infill", body | {"n_predict": 0, "samplers": [], "temperature": 0})
        body |= {"samplers": ["top_k", "top_p", "infill"], "t_max_predict_ms": 1000}
        answer = server.ok("/infill", body | {"n_predict": 2})
    assert (list(answer), warming["content"]) == (fields[:3], "")
    assert answer["timings/cache_n"] == answer["tokens_evaluated"] - 1


def test_an_infills_prompt_keeps_what_is_nearest_and_its_text_stays_text(coder_of):
    with in_thread(coder_of(FIM), context=64) as server:
        heading = "<|repo_name|>myproject\n<|file_sep|>g.py\ng = 1\n<|file_sep|>filename\n"
        middle = "<|fim_prefix|>def f(a<|fim_suffix|>):<|fim_middle|>"
        assert server.prompt_of("/infill", GAP) == heading + middle
        long = GAP | {"input_prefix": "p" * 99 + "P", "input_suffix": "S" + "s" * 99}
        assert server.prompt_of("/infill", long | {"max_tokens": 20}) == (
            f"<|fim_prefix|>{'p' * 29}Pa<|fim_suffix|>S{'s' * 9}<|fim_middle|>"
        )
        marked = {"input_prefix": FIM[2], "input_suffix": "", "n_predict": 0}
        assert server.ok("/infill", marked)["tokens_evaluated"] == 21 + 3 + len(FIM[2])
        separator = {"logit_bias": [[FIRST_ADDED + 2 + FIM.index(FILE_SEPARATOR), 100]]}
        assert server.ok("/infill", GAP | separator)["tokens_predicted"] == 1


def test_a_files_keys_name_its_fim_tokens(coder_of, server):
    keys = {f"fim_{x}_token_id": FIRST_ADDED + 2 + at for at, x in enumerate(["pre", "suf", "mid"])}
    with in_thread(coder_of(["<1>", "<2>", "<3>"], **keys)) as coder:
        prompt = coder.prompt_of("/infill", GAP)
    assert prompt == "\n\n--- snippet ---\n\ng = 1\n<1>def f(a<2>):<3>"
    status, answer = server.call("/infill", GAP)
    assert (status, answer["error"]["type"]) == (501, "not_supported_error")


def test_apply_template_gives_the_chats_prompt(server):
    for messages in HELLO, [*HELLO, {"role": "assistant", "content": "Once"}]:
        body = {"messages": messages}
        prompt = server.ok("/apply-template", body)["prompt"]
        assert prompt == server.prompt_of("/v1/chat/completions", body)


def test_props_show_the_defaults_and_no_path(server):
    props = server.ok("/props")
    defaults = props["default_generation_settings"]
    assert (defaults["n_ctx"], defaults["params"]["top_k"]) == (2048, 40)
    assert (props["chat_template"], props["modalities"]["vision"]) == (PLAIN, False)
    assert props["model_path"] == props["model_alias"] == "tiny"
    assert props["total_slots"] == len(server.ok("/slots"))


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/completion", {}, "prompt"),
        ("/completion", {"prompt": []}, "empty"),
        ("/completion", {"prompt": [1.5]}, "prompt"),
        ("/completion", {"prompt": [1] + [""] * 40_000}, "at most 32,768 parts"),
        ("/completion", {"prompt": [9999]}, "outside the vocabulary"),
        ("/completion", {"prompt": ["a"] * 9, "n_cmpl": 4}, "at most 32 choices"),
        ("/completion", {"prompt": "a", "post_sampling_probs": True}, "post_sampling_probs"),
        ("/completion", {"prompt": {"prompt_string": "a", "multimodal_data": [""]}}, "0 times"),
        ("/infill", {"input_prefix": "a"}, "input_suffix"),
        ("/infill", GAP | {"input_extra": [{}]}, "input_extra[0].text"),
        ("/apply-template", {"messages": "a"}, "messages"),
    ],
)
def test_a_bad_request_gets_llama_servers_error(server, route, body, cause):
    status, answer = server.call(route, body)
    error = answer["error"]
    assert (status, error["code"], error["type"]) == (400, 400, "invalid_request_error")
    assert cause in error["message"]


def untimed(answer, names):
    counts = {f"{x}_n": answer["timings"][f"{x}_n"] for x in ("cache", "prompt", "predicted")}
    return counts | {name: answer[name] for name in names.split()}


@pytest.mark.slow
@pytest.mark.parametrize("controls", [FIM, FIM[:3]])
def test_the_answers_are_llama_servers(coder_of, llama_cpp_tool, controls):
    path = coder_of(controls, add_bos_token=True)
    exact = "-m", path, "-c", 2048, "-b", 512, "-np", 1, "-fa", "off", "-ctk", "f32", "-ctv", "f32"
    letters = [[id, False] for id in range(261 + len(controls)) if not 97 <= id <= 122]
    fields = {"temperature": 0, "n_predict": 6, "logit_bias": letters, "cache_prompt": False}
    fields |= {"return_tokens": True, "n_probs": 2}
    compared = "content tokens prompt stop stop_type stopping_word tokens_evaluated truncated"
    with llama_server(llama_cpp_tool("llama-server"), *exact) as theirs, in_thread(path) as ours:

        def answers(route, body=None):
            return [peer.call(route, body)[1] for peer in (theirs, ours)]

        first = ours.ok("/completion", fields | {"prompt": "hello"})["content"][0]
        for route, body in (
            ("/completion", {"prompt": "hello"}),
            ("/completion", {"prompt": "hello", "stop": [first]}),
            ("/completion", {"prompt": [97, "b", 99]}),
            ("/infill", GAP),
        ):
            expected, got = answers(route, fields | body)
            assert untimed(got, compared) == untimed(expected, compared)
            assert got["timings"].keys() == expected["timings"].keys()
            assert got.keys() >= expected.keys() - {"completion_probabilities"}
        for a, b in zip(*(x["completion_probabilities"] for x in (expected, got)), strict=True):
            assert (a["id"], a["bytes"], a.keys()) == (b["id"], b["bytes"], b.keys())
        expected, got = answers("/completion", fields | {"prompt": "hello", "stream": True})
        assert [(x["content"], x["tokens"], x.keys()) for x in got] == [
            (x["content"], x["tokens"], x.keys()) for x in expected
        ]

        expected, got = answers("/apply-template", {"messages": HELLO})
        assert got == expected
        expected, got = (x["error"] for x in answers("/completion", {"prompt": "a" * 3000}))
        assert got | {"message": ""} == expected | {"message": ""}
        expected, got = answers("/props")
        for name in "chat_template", "bos_token", "eos_token":
            assert got[name].rstrip() == expected[name]
        known, listed = (x["default_generation_settings"]["params"] for x in (expected, got))
        assert listed.keys() <= known.keys()


def test_a_bias_may_be_for_the_tokens_of_a_text(server):
    def reply(bias):
        body = {"prompt": "a", "n_predict": 2, "temperature": 0, "logit_bias": bias}
        return server.ok("/completion", body)["content"]

    assert reply({"z": 100}) == reply([["xyz", 100], ["yx", False]]) == "zz"
    assert (reply([["97", 100], ["9", False]]), reply({"97": 100})) == ("77", "aa")
    many = [[f"a{at}", 1] for at in range(1025)]
    assert server.call("/completion", {"prompt": "a", "logit_bias": many})[0] == 400


def test_the_settings_of_a_result_have_drys_breakers(server):
    result = server.ok(
        "/completion", {"prompt": "a", "n_predict": 1, "dry_sequence_breakers": ["!"]}
    )
    assert result["generation_settings"]["dry_sequence_breakers"] == ["!"]
