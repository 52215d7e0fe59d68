"""A field that llama-server, OpenAI or vLLM defines takes effect, or gets a 400 that names it."""

import json
import re

import numpy as np
import pytest

from opdock_llm.chat import ChatTemplate
from opdock_llm.engine.sampling import SETTINGS
from opdock_llm.server import images

from .seeing.models import picture, saved, seeing_model, sizes
from .serving.models import FIRST_ADDED, random_model
from .serving.running import HELLO, in_thread
from .test_server_images import asking, url_of

pytestmark = pytest.mark.usefixtures("needs_cpu")

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
BODIES = {
    CHAT: {"messages": HELLO, "max_tokens": 4, "seed": 0},
    COMPLETIONS: {"prompt": "hello", "max_tokens": 4, "seed": 0},
    "/tokenize": {"content": "hello"},
}
TOOLS = [{"type": "function", "function": {"name": "f"}}]

# A value that asks for the feature, and one that does not.
UNSUPPORTED = {
    "adaptive_target": (0, -0.01),
    "allowed_token_ids": ([1], None),
    "bad_words": (["a"], []),
    "best_of": (2, 1),
    "chat_template": ("{{ 1 }}", ""),
    "documents": ([{"text": "a"}], []),
    "dynatemp_range": (0.5, 0),
    "function_call": ({"name": "f"}, "none"),
    "include_reasoning": (False, True),
    "mirostat": (2, 0),
    "modalities": (["text", "audio"], ["text"]),
    "n_cmpl": (2, 1),
    "n_indent": (4, 0),
    "post_sampling_probs": (True, False),
    "priority": (-1, 0),
    "prompt_logprobs": (0, None),
    "response_fields": (["content"], []),
    "return_token_ids": (True, False),
    "t_max_predict_ms": (100, -1),
    "truncate_prompt_tokens": (2, 2000),
    "use_beam_search": (True, False),
    "verbosity": ("low", "medium"),
    "web_search_options": ({}, None),
}
UNSUPPORTED = {name: values for name, values in UNSUPPORTED.items() if name not in SETTINGS}
INERT = {
    "store": True,
    "dry_base": 1.75,
    "dry_allowed_length": 2,
    "dry_penalty_last_n": -1,
    "dry_sequence_breakers": '["\\n"]',
    "xtc_threshold": 0.1,
    "mirostat_tau": 5,
    "dynatemp_exponent": 1,
    "length_penalty": 2,
    "n_keep": 4,
    "id_slot": 0,
    "return_progress": True,
    "user": "me",
    "metadata": {"a": "b"},
    "prompt_cache_key": "a",
    "stream_options": {"include_obfuscation": False, "continuous_usage_stats": False},
    "defined_by_nobody": 1,
}
NEUTRAL = {
    "samplers": ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    "repetition_penalty": 1,
    "repeat_penalty": 1,
    "repeat_last_n": 0,
    "n_probs": 0,
    "min_tokens": 0,
    "stop_token_ids": [],
    "guided_choice": [],
    "guided_regex": "",
    "structured_outputs": {},
    "tools": [],
    "tool_choice": "none",
    "top_logprobs": 0,
    "echo": False,
}


@pytest.fixture(scope="module")
def server(write_gguf, byte_level_metadata):
    keys = {"add_bos_token": True, "bos_token_id": FIRST_ADDED}
    with in_thread(random_model(write_gguf, byte_level_metadata, "llama", **keys)) as peer:
        yield peer


def refused(server, route, fields):
    """The field that the 400 names, both as its `param` and in its message."""
    status, answer = server.call(route, BODIES[route] | fields)
    assert status == 400, fields
    assert answer["error"]["param"] in answer["error"]["message"]
    return answer["error"]["param"]


def text_of(server, prompt="hello", **fields):
    return server.complete(prompt, **fields)["choices"][0]["text"]


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
def test_an_unsupported_field_is_refused_unless_it_is_neutral(server, route):
    for name, (value, _) in UNSUPPORTED.items():
        assert refused(server, route, {name: value}) == name
    plain = server.ok(route, BODIES[route])["choices"]
    neutral = {name: value for name, (_, value) in UNSUPPORTED.items()}
    switched_off = {"dry_multiplier": 1, "dry_penalty_last_n": 0}
    switched_off |= {"xtc_probability": 1, "xtc_threshold": 1}
    for fields in neutral | INERT, NEUTRAL, switched_off:
        assert server.ok(route, BODIES[route] | fields)["choices"] == plain


def test_a_value_of_any_type_is_judged_without_a_server_error(server):
    for value in "a", [[]], [{}], {"a": []}, 0.5:
        for name in *UNSUPPORTED, "samplers", "min_keep":
            body = BODIES[CHAT] | {name: value, "xtc_threshold": value, "max_tokens": 0}
            assert server.call(CHAT, body)[0] in (200, 400)


def said(**fields):
    return {"messages": [{"role": "assistant", "content": "a", **fields}, *HELLO]}


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (CHAT, {"echo": True}, "echo"),
        (CHAT, {"prompt": "a"}, "prompt"),
        (CHAT, {"add_special_tokens": True}, "add_special_tokens"),
        (CHAT, {"reasoning_format": "other"}, "reasoning_format"),
        (CHAT, {"structured_outputs": {"regex": "(a"}}, "structured_outputs.regex"),
        (CHAT, said(function_call={"name": "f"}), "messages[0].function_call"),
        (CHAT, {"guided_json": {"type": "colour"}}, "guided_json"),
        (CHAT, {"guided_json": "{"}, "guided_json"),
        (CHAT, {"guided_json": "[" * 100_000}, "guided_json"),
        (CHAT, {"n_probs": 21}, "n_probs"),
        (COMPLETIONS, {"messages": HELLO}, "messages"),
        (COMPLETIONS, {"tools": TOOLS}, "tools"),
        (COMPLETIONS, {"top_logprobs": 2}, "top_logprobs"),
        (COMPLETIONS, {"thinking_budget_tokens": 0}, "thinking_budget_tokens"),
        (COMPLETIONS, {"reasoning_effort": "low"}, "reasoning_effort"),
        (COMPLETIONS, {"chat_template_kwargs": {"a": 1}}, "chat_template_kwargs"),
        (COMPLETIONS, {"structured_outputs": {"grammar": "a"}}, "structured_outputs.grammar"),
        (COMPLETIONS, {"samplers": ["temperature", "top_k", "top_p", "min_p"]}, "samplers"),
        (COMPLETIONS, {"samplers": "kpmte", "repetition_penalty": 1.1}, "samplers"),
        (COMPLETIONS, {"min_keep": 5}, "min_keep"),
        (COMPLETIONS, {"guided_regex": "abc", "stop_token_ids": [98]}, "stop_token_ids"),
        (COMPLETIONS, {"guided_regex": "(a"}, "guided_regex"),
        (COMPLETIONS, {"guided_regex": "\ud800"}, "guided_regex"),
        (COMPLETIONS, {"guided_regex": "a", "guided_choice": ["b"]}, "guided_choice"),
        (
            COMPLETIONS,
            {"response_format": {"type": "json_object"}, "guided_regex": "a"},
            "guided_regex",
        ),
        (COMPLETIONS, {"json_schema": {"const": 1}, "guided_json": {"const": 2}}, "guided_json"),
        (COMPLETIONS, {"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repetition_penalty"),
        (COMPLETIONS, {"min_tokens": 5}, "min_tokens"),
        (COMPLETIONS, {"stop_token_ids": [9999]}, "stop_token_ids"),
        ("/tokenize", {"content": None, "prompt": "a"}, "prompt"),
        ("/tokenize", {"add_special_tokens": True}, "add_special_tokens"),
        ("/tokenize", {"return_token_strs": True}, "return_token_strs"),
    ],
    ids=lambda each: str(each)[:40],
)
def test_a_field_that_this_request_cannot_honour_is_named(server, route, fields, param):
    assert refused(server, route, fields) == param


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({"samplers": "edskypmxt"}, {"repeat_penalty": 1.1}),
        ({"samplers": ["min_p", "top-k", "temp"]}, {"top_p": 1, "min_p": 0}),
        ({"samplers": ["temperature", "top_k"]}, {"temperature": 0}),
        ({"samplers": []}, {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}),
        ({"min_keep": 5}, {"top_p": 1, "min_p": 0}),
        ({"stop_token_ids": [FIRST_ADDED]}, {"guided_regex": "abc"}),
    ],
)
def test_a_field_passes_where_the_other_settings_leave_it_no_effect(server, fields, settings):
    body = BODIES[COMPLETIONS] | settings
    assert (
        server.ok(COMPLETIONS, body | fields)["choices"] == server.ok(COMPLETIONS, body)["choices"]
    )


def test_a_sampler_that_the_chain_leaves_out_is_off(server):
    def choices(**fields):
        return server.ok(COMPLETIONS, BODIES[COMPLETIONS] | {"n": 4} | fields)["choices"]

    on = {"temperature": 0, "top_k": 9, "typical_p": 0.2, "repeat_penalty": 9}
    off = {"temperature": 1, "top_k": 9, "top_p": 1, "min_p": 0}
    assert choices(**on, samplers=["top_k"]) == choices(**off) != choices(**on)


def test_every_setting_is_a_field_with_its_bounds(server):
    for name, setting in SETTINGS.items():
        assert refused(server, COMPLETIONS, {name: setting.min - 2}) == name
        server.complete(max_tokens=1, **{name: setting.min})


def test_each_chunk_can_have_its_choices_usage_so_far(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    fields = {"max_tokens": 3, "n": 2, "logit_bias": {"97": 100}, "stream_options": options}
    *chunks, last = server.chat(**fields, stream=True)
    for index in range(2):
        own = [x["usage"] for x in chunks if x["choices"][0]["index"] == index]
        assert [usage["completion_tokens"] for usage in own] == [0, 1, 2, 3, 3]
        assert {usage["prompt_tokens"] for usage in own} == {last["usage"]["prompt_tokens"]}
    assert last["usage"]["completion_tokens"] == 6


def test_a_refusal_is_content_and_reasoning_that_is_not_text_is_ignored(server):
    def length(**fields):
        return server.chat(**said(**fields), max_tokens=0)["usage"]["prompt_tokens"]

    assert length(content=None, refusal="No.") == length(content="No.")
    parts = [{"type": "text", "text": "a"}]
    assert length(refusal="No.") == length(content=parts, refusal="No.") == length(content="a\nNo.")
    assert length(reasoning={"text": "Hm."}) == length()


def test_repetition_penalty_covers_the_whole_context_and_repeat_last_n_bounds_it(server):
    # Only these two tokens can come, and the likelier one is far back in the prompt.
    prompt = [ord("a"), *[ord("z")] * 100]
    logits = server.model.logits(prompt)[-1]
    own = float(logits[ord("a")])
    lost = own - own / 100 if own > 0 else own - own * 100
    bias = {ord("a"): 50 - own, ord("b"): 50 - float(logits[ord("b")]) - min(lost, 1) / 2}
    fields = {"logit_bias": bias, "max_tokens": 1}

    def first(**penalties):
        return text_of(server, prompt, **fields, **penalties)

    assert first() == first(repeat_penalty=100) == "a"
    assert first(repetition_penalty=100) == first(repeat_penalty=100, repeat_last_n=-1) == "b"
    assert first(repeat_penalty=100, repeat_last_n=101) == "b"
    assert first(repetition_penalty=100, repeat_last_n=100) == "a"


def test_n_probs_gives_logprobs_on_both_routes(server):
    fields = {"max_tokens": 2, "ignore_eos": True}
    for route, asked in (
        (server.complete, {"logprobs": 3}),
        (server.chat, {"logprobs": True, "top_logprobs": 3}),
    ):
        assert route(**fields, n_probs=3)["choices"] == route(**fields, **asked)["choices"]


def test_the_tighter_of_max_tokens_and_n_predict_holds(server):
    for limits in (9, 2), (2, 9), (-1, 2):
        answer = server.complete(max_tokens=limits[0], n_predict=limits[1], ignore_eos=True)
        assert answer["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_choice": ["yes", 'a "b" |/', "yes!"]}, r'yes!?|a "b" \|/'),
        ({"structured_outputs": {"choice": ["é", "no"]}}, "é|no"),
        ({"guided_regex": r"^\d{2}/[a-c]\n$"}, "[0-9]{2}/[a-c]\n"),
        ({"structured_outputs": {"regex": "(ab)?"}}, "(ab)?"),
    ],
)
def test_a_reply_can_be_held_to_choices_or_a_regex(server, fields, pattern):
    fields = fields | {"n": 8, "temperature": 5, "min_p": 0, "seed": 0}
    completed = {choice["text"] for choice in server.complete(**fields)["choices"]}
    chatted = {choice["message"]["content"] for choice in server.chat(**fields)["choices"]}
    assert all(re.fullmatch(pattern, text) for text in completed | chatted)
    assert min(len(completed), len(chatted)) > 1


def test_each_field_that_takes_a_schema_binds_the_reply(server):
    schema = {"const": {"a": 7}}
    for fields in (
        {"guided_json": schema},
        {"guided_json": json.dumps(schema), "json_schema": schema},
        {"structured_outputs": {"json": schema}},
        {"response_format": {"type": "json_object"}, "json_schema": schema},
    ):
        content = server.chat(**fields, max_tokens=20)["choices"][0]["message"]["content"]
        assert json.loads(content) == json.loads(text_of(server, **fields)) == {"a": 7}
    assert text_of(server, structured_outputs={"json_object": True}, max_tokens=1) == "{"


def test_add_special_tokens_decides_whether_a_prompt_gets_its_bos(server):
    answers = (server.complete("a", max_tokens=0, add_special_tokens=x) for x in (True, False))
    assert [answer["usage"]["prompt_tokens"] for answer in answers] == [2, 1]


def test_timings_come_at_the_end_or_with_each_token(server):
    fields = {"max_tokens": 3, "ignore_eos": True, "cache_prompt": False}
    fields |= {"prompt": [1] * 6}
    for answer in server.complete(**fields), server.complete(**fields, stream=True)[-1]:
        timings = answer["timings"]
        assert [timings[name] for name in ("cache_n", "prompt_n", "predicted_n")] == [0, 6, 3]
        assert np.isfinite(list(timings.values())).all()
    fields |= {"logit_bias": {"97": 100}, "stream": True}
    for each, counts in (True, [1, 2, 3]), (False, [None, None, 3]):
        chunks = server.complete(**fields | {"timings_per_token": each})
        assert [chunk.get("timings", {}).get("predicted_n") for chunk in chunks] == counts


def test_a_messages_reasoning_reaches_the_template_under_either_name(server, monkeypatch):
    prompter = server.service.prompter
    template = ChatTemplate("{{ messages[0].reasoning_content }}", prompter.vocabulary)
    monkeypatch.setattr(prompter, "template", template)
    for name in "reasoning_content", "reasoning":
        assert server.chat(**said(**{name: "Hm."}), max_tokens=0)["usage"]["prompt_tokens"] == 4


def test_an_image_of_low_detail_is_shrunk(write_gguf, byte_level_metadata, monkeypatch):
    monkeypatch.setattr(images, "LOW_DETAIL_SIDE", 24, raising=False)
    path, mmproj = seeing_model(write_gguf, byte_level_metadata, "qwen35")[:2]
    with in_thread(path, mmproj=mmproj, **sizes("qwen35")) as server:

        def prompt_tokens(detail):
            url = {"url": url_of(saved(picture(0, 48, 32))), "detail": detail}
            messages = asking({"type": "image_url", "image_url": url})
            return server.chat(messages, max_tokens=1)["usage"]["prompt_tokens"]

        assert prompt_tokens("high") - prompt_tokens("low") == 6 * 4 - 3 * 2
