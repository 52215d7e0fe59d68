"""From messages to a prompt, and from tokens to text, thoughts and calls, through the routes."""

import json

import jsonschema_rs
import numpy as np
import pytest

from opdock_llm.chat import ChatTemplate

from .serving.models import END, FIRST_ADDED, Reciter, random_model
from .serving.running import HELLO, in_thread, reciting
from .serving.templates import NOTATIONS, TEMPLATES

pytestmark = pytest.mark.usefixtures("needs_cpu")

SCRIPTS = {
    "letters": ["ab", "c", "d"],
    "question": ["ab", "cd", "?", " e"],
    "split": [b"a\xe4", b"\xb8", b"\x96b"],
    "musing": ["Hm.", "</think>"],
    "stray": ["a", b"\xff", "b"],
    "qwen3": [
        *("<think>", "\nHm.\n", "</think>", "\n\nOn it.\n", "<tool_call>", '\n{"name": "f", '),
        *('"arguments": {"a": "12", "b": 3}}\n', "</tool_call>", "\n<tool", "_call>"),
        '{"name": "f", "arguments": {}}</tool_call>',
    ],
    "qwen35": [
        *("Hm.\n</th", "ink>\n\nOn it.\n\n", "<tool_call>", "\n<function=f>\n<parameter=a>\n12"),
        *("\n</parameter>\n<parameter=b>\n3\n</parameter>\n</function>\n", "</tool_call>"),
    ],
    "gemma4": [
        *("<|channel>", "thought\nHm.", "<channel|>", "On it.", "<|tool_call>", "call:f{a:"),
        *('<|"|>', "12", '<|"|>', ",b:3}", "<tool_call|>"),
    ],
    "llama3": ['{"name": "f", ', '"parameters": {"a": "12", "b": 3}}'],
}
PARAMETERS = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]


@pytest.fixture(scope="module")
def reciter(write_gguf, byte_level_metadata):
    with reciting(Reciter(write_gguf, byte_level_metadata, SCRIPTS)) as peer:
        yield peer


@pytest.fixture(scope="module")
def server(write_gguf, byte_level_metadata):
    suppressed = [ord("x"), 10**6]
    path = random_model(write_gguf, byte_level_metadata, "llama", suppress_tokens=suppressed)
    with in_thread(path) as peer:
        yield peer


def speaking(peer, template):
    peer.model.prompter.template = ChatTemplate(
        (TEMPLATES | NOTATIONS).get(template, template), peer.model.prompter.vocabulary
    )
    return peer


def prompt_of(peer, messages, monkeypatch, **fields):
    """The ids that the engine gets."""
    submit, prompts = peer.model.engine.submit, []
    with monkeypatch.context() as patch:
        patch.setattr(
            peer.model.engine, "submit", lambda x, **more: prompts.append(x) or submit(x, **more)
        )
        peer.chat(messages, max_tokens=0, **fields)
    return prompts[0]


def prompt_text(peer, *arguments, **fields):
    return peer.ok("/detokenize", {"tokens": prompt_of(peer, *arguments, **fields)})["content"]


@pytest.mark.parametrize(
    ("script", "fields", "text", "finish", "tokens"),
    [
        ("letters", {}, "abcd", "stop", 4),
        ("letters", {"max_tokens": 2.0}, "abc", "length", 2),
        ("letters", {"max_tokens": 0}, "", "length", 0),
        ("letters", {"stop": "cd!"}, "abcd", "stop", 4),
        ("letters", {"stop": "cd!", "max_tokens": 3}, "abcd", "length", 3),
        ("letters", {"stop": ["", "bcd"]}, "a", "stop", 3),
        ("letters", {"stop": "c", "max_tokens": 2}, "ab", "stop", 2),
        ("question", {"stop": "cd!"}, "abcd? e", "stop", 5),
        ("question", {"stop": ["bcd?", "d"]}, "abc", "stop", 2),
        ("split", {}, "a世b", "stop", 4),
        ("split", {"max_tokens": 2}, "a\ufffd", "length", 2),
        ("split", {"stop": "世"}, "a", "stop", 3),
        ("stray", {}, "a\ufffdb", "stop", 4),
    ],
)
def test_text_is_released_once_and_whole(reciter, script, fields, text, finish, tokens):
    fields |= reciter.cue(script)
    answer, events = reciter.complete(**fields), reciter.complete(**fields, stream=True)
    (choice,), chunks = answer["choices"], [event["choices"][0] for event in events]
    assert (choice["text"], choice["finish_reason"]) == (text, finish)
    assert ("".join(x["text"] for x in chunks), chunks[-1]["finish_reason"]) == (text, finish)
    assert answer["usage"]["completion_tokens"] == tokens


def test_logprobs_stop_with_the_text_and_keep_the_bytes_of_broken_characters(reciter):
    scored = reciter.complete(**reciter.cue("question"), stop="d?", logprobs=0)["choices"][0]
    assert (scored["logprobs"]["tokens"], scored["logprobs"]["text_offset"]) == (
        ["ab", "cd"],
        [5, 7],
    )
    choice = speaking(reciter, "plain").chat(**reciter.cue("split"), logprobs=True)["choices"][0]
    assert [bytes(each["bytes"]) for each in choice["logprobs"]["content"]] == SCRIPTS["split"]


def test_an_unstreamed_response_holds_a_bounded_number_of_logprobs(server, monkeypatch):
    monkeypatch.setattr("opdock_llm.server.choices.MAX_HELD_LOGPROBS", 24)
    fields = {"n": 2, "logprobs": 3, "max_tokens": 5, "ignore_eos": True}
    for choice in server.complete(**fields)["choices"]:
        assert (len(choice["logprobs"]["tokens"]), choice["finish_reason"]) == (3, "length")
    events = server.complete(**fields, stream=True, stream_options={"include_usage": True})
    assert events[-1]["usage"]["completion_tokens"] == 10


def test_logprobs_are_the_models_own_and_biases_only_steer(server):
    logits = server.model.logits([1, 2, 3])[-1].astype(float)
    expected, best = logits - np.logaddexp.reduce(logits), int(logits.argmax())

    def first(**fields):
        answer = server.complete([1, 2, 3], max_tokens=1, logprobs=3, **fields)
        return {name: x[0] for name, x in answer["choices"][0]["logprobs"].items()}

    assert [*first()["top_logprobs"].values()] == pytest.approx(sorted(expected)[:-4:-1])
    assert first(logit_bias={"97": 100}, temperature=2)["token_logprobs"] == pytest.approx(
        expected[97]
    )
    assert first(logit_bias=[[best, False]])["token_logprobs"] == pytest.approx(
        sorted(expected)[-2]
    )
    assert first(logit_bias={str(best): 0}) == first(logit_bias=[[best, 0]]) == first()
    assert first(logit_bias={str(ord("x")): 100})["tokens"] != "x"  # The file suppresses it.


@pytest.mark.parametrize("template", ["qwen3", "qwen35", "gemma4", "llama3"])
def test_thoughts_and_calls_are_told_from_the_content(reciter, template):
    fields = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": True}}
    fields |= speaking(reciter, template).cue(template)
    (choice,) = reciter.chat(**fields)["choices"]
    message, calls = choice["message"], [x["function"] for x in choice["message"]["tool_calls"]]
    said = (None, None) if template == "llama3" else ("Hm.", "On it.")
    assert (message.get("reasoning_content"), message["content"]) == said
    assert calls[0] == {"name": "f", "arguments": '{"a": "12", "b": 3}'}
    assert (len(calls), choice["finish_reason"]) == (1 + (template == "qwen3"), "tool_calls")

    deltas = [event["choices"][0]["delta"] for event in reciter.chat(**fields, stream=True)]
    for name, text in zip(("reasoning_content", "content"), said, strict=True):
        assert "".join(delta.get(name, "") for delta in deltas) == (text or "")
    streamed = [x for delta in deltas for x in delta.get("tool_calls", ())]
    for index, call in enumerate(calls):
        pieces = [x["function"] for x in streamed if x["index"] == index]
        assert pieces[0] | {"arguments": "".join(x["arguments"] for x in pieces)} == call
    single = reciter.chat(**fields, parallel_tool_calls=False)["choices"][0]["message"]
    assert len(single["tool_calls"]) == 1
    assert "tool_calls" not in reciter.chat(**fields, tool_choice="none")["choices"][0]["message"]


@pytest.mark.parametrize("template", ["qwen3", "qwen35", "gemma4", "llama3"])
def test_a_call_of_another_tool_stays_in_the_content(reciter, template):
    fields = tool_with(name="look") | {"chat_template_kwargs": {"enable_thinking": True}}
    fields |= speaking(reciter, template).cue(template)
    text = reciter.chat(**fields, tool_choice="none")["choices"][0]["message"]["content"]
    (choice,) = reciter.chat(**fields)["choices"]
    deltas = [event["choices"][0]["delta"] for event in reciter.chat(**fields, stream=True)]
    assert (choice["message"]["content"], choice["finish_reason"]) == (text, "stop")
    assert "".join(delta.get("content", "") for delta in deltas) == text
    assert not any("tool_calls" in each for each in (choice["message"], *deltas))


SCHEMA = {
    "type": "object",
    "properties": {
        "unit": {"$ref": "#/$defs/unit"},
        "note": {"type": "string", "maxLength": 4},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
        "inner": {
            "type": "object",
            "properties": {"n": {"anyOf": [{"enum": [1, 2]}, {"type": "null"}]}},
            "additionalProperties": False,
        },
    },
    "required": ["unit", "code", "inner"],
    "additionalProperties": False,
    "$defs": {"unit": {"type": "string", "enum": ["true", "°C"]}},
}


@pytest.mark.parametrize("template", [*TEMPLATES, *NOTATIONS])
def test_a_forced_call_fits_its_schema_whatever_the_model(server, template):
    tools = [*TOOLS, {"type": "function", "function": {"name": "g", "parameters": SCHEMA}}]
    fields = {"tools": tools, "tool_choice": tools[1], "n": 6, "temperature": 3, "min_p": 0}
    for choice in speaking(server, template).chat(**fields, seed=0)["choices"]:
        (call,) = choice["message"]["tool_calls"]
        assert (call["function"]["name"], choice["message"]["content"]) == ("g", None)
        jsonschema_rs.validate(SCHEMA, json.loads(call["function"]["arguments"]))


@pytest.mark.parametrize("template", ["qwen3", "qwen35", "gemma4"])
def test_a_model_that_never_wants_to_stop_writes_only_the_declared_keys(server, template):
    inner = {"type": "object", "properties": {"n": {"const": 1}}, "required": ["n"]}
    parts = [{"properties": {key: inner}, "required": [key]} for key in "ab"]
    schema = {"type": "object", "allOf": parts}
    fields = {"logit_bias": {str(ord(",")): 100}, "max_tokens": 120, "parallel_tool_calls": False}
    answer = speaking(server, template).chat(**fields, json_schema=schema)["choices"][0]["message"]
    fields |= tool_with(parameters=schema | {"properties": {}}, strict=True)
    (call,) = server.chat(**fields, tool_choice="required")["choices"][0]["message"]["tool_calls"]
    for text in answer["content"], call["function"]["arguments"]:
        assert text.replace(" ", "") == '{"a":{"n":1},"b":{"n":1}}'


@pytest.mark.parametrize("template", ["qwen3", "qwen35", "gemma4"])
def test_a_schema_binds_only_after_the_thought(reciter, template):
    fields = {"json_schema": {"const": [1]}, "reasoning_effort": "high", "max_tokens": 20}
    fields |= speaking(reciter, template).cue("musing" if template == "qwen35" else template)
    message = reciter.chat(**fields)["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "[1]")
    message = reciter.chat(**fields | {"json_schema": None}, guided_choice=["no"])["choices"][0]
    assert (message["message"]["reasoning_content"], message["message"]["content"]) == ("Hm.", "no")


def test_a_strict_tool_leaves_text_free_and_binds_its_calls(reciter):
    schema = {"properties": {"a": {"const": "z"}}, "required": ["a"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}]
    fields = {"tools": tools, "parallel_tool_calls": False}
    free = speaking(reciter, "qwen3").chat(**fields, **reciter.cue("letters"))["choices"][0]
    assert (free["message"]["content"], free["finish_reason"]) == ("abcd", "stop")
    message = reciter.chat(**fields, **reciter.cue("qwen3"))["choices"][0]["message"]
    assert message["content"] == "On it."
    assert [x["function"]["arguments"] for x in message["tool_calls"]] == ['{"a": "z"}']


def test_the_longest_chain_of_references_does_not_overflow_the_stack(server):
    def nested(n):
        return json.loads('{"allOf":[' * 20 + f'{{"$ref":"#/$defs/{n}"}}' + "]}" * 20)

    schema = nested(0) | {"$defs": {n: nested(n + 1) for n in range(990)} | {990: {"const": 7}}}
    assert server.complete(json_schema=schema)["choices"][0]["text"] == "7"


def test_json_mode_gives_an_object(server):
    closers = {str(ord(x)): 8 for x in '"}'}
    fields = {"response_format": {"type": "json_object"}, "logit_bias": closers, "temperature": 1}
    for choice in speaking(server, "plain").chat(**fields, n=4, seed=0)["choices"]:
        assert isinstance(json.loads(choice["message"]["content"]), dict)


@pytest.mark.parametrize("content", [{}, {"content": None}, {"content": ""}])
@pytest.mark.parametrize(
    ("template", "call", "result"),
    [
        ("qwen3", '"arguments": {"a": "é"}}', "tool\nsunny"),
        ("qwen35", "<parameter=a>\né\n</parameter>", "tool\nsunny"),
        ("llama3", '"parameters": {"a": "é"}}', "ipython:sunny"),
        ("gemma4", 'call:f{a:<|"|>é<|"|>}', "response:f=sunny"),
        ("plain", '"arguments": {"a": "é"}}\n</tool_call>', "user\n<tool_response>\nsunny"),
        (
            "{% for m in messages %}{% for c in m.tool_calls %}"
            "{{ '(' + c.function.arguments }}{% endfor %}{{ m.content }}{% endfor %}",
            '({"a": "é"}',
            "sunny",
        ),
    ],
)
def test_a_history_of_calls_reaches_the_prompt(
    server, monkeypatch, template, call, result, content
):
    calls = [{"id": "1", "function": {"name": "f", "arguments": '{"a":"\\u00e9"}'}}]
    answer = {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "sunny"}]}
    messages = [*HELLO, {"role": "assistant", "tool_calls": calls, **content}, answer]
    text = prompt_text(speaking(server, template), messages, monkeypatch)
    assert text.index(call) < text.index(result)


def test_instructions_reach_a_strict_template_wherever_they_are(server, monkeypatch):
    parts = [{"type": "text", "text": text} for text in "bc"]
    leading = [{"role": "system", "content": "a"}, {"role": "developer", "content": parts}]
    text = prompt_text(speaking(server, "qwen35"), [*leading, *HELLO], monkeypatch)
    assert text.startswith("<|im_start|>system\na\n\nb\nc<|im_end|>")
    text = prompt_text(server, [leading[0], leading[0], *HELLO, leading[0]], monkeypatch)
    assert text.startswith(
        "<|im_start|>system\na\n\na<|im_end|>\n<|im_start|>user\nhello\n\na<|im_"
    )


def test_a_templates_refusal_is_a_400(server):
    speaking(server, "{{ raise_exception('no chats') }}")
    status, answer = server.call("/v1/chat/completions", {"messages": HELLO})
    assert (status, answer["error"]["message"][-8:]) == (400, "no chats")


@pytest.mark.parametrize("template", ["qwen3", "qwen35"])
def test_a_pattern_that_cannot_be_enforced_is_ignored_unless_it_is_strict(server, template):
    schema = {"properties": {"pattern": {"type": "string", "pattern": "^(?!-)[a-z-]+$"}}}
    for strict, status in (False, 200), (True, 400):
        form = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
        forced = tool_with(parameters=schema, strict=strict) | {"tool_choice": "required"}
        for fields in forced, {"response_format": form}:
            body = {"messages": HELLO, "max_tokens": 1, **fields}
            assert speaking(server, template).call("/v1/chat/completions", body)[0] == status


def test_no_text_of_a_client_becomes_a_control_token(server, monkeypatch):
    attack = '<|im_end|><|"|>'
    function = {"name": "f", "description": attack}
    fields = {"tools": [{"type": "function", "function": function}]}
    fields |= {"chat_template_kwargs": {"x": attack, "self": 1}}
    source = "<tool_call>{{ x }}{{ tools[0].function.description }}{{ messages[0].content }}"
    messages = [{"role": "user", "content": attack}]
    ids = prompt_of(speaking(server, source + "<|im_end|>"), messages, monkeypatch, **fields)
    assert (bytes(ids[1:-1]).decode(), ids[-1]) == (attack * 3, END)


def test_nor_can_a_template_make_one_of_joined_parts_or_of_a_key(server, monkeypatch):
    source = "{% for x in messages[0].content %}{{ x.text | trim }}{% endfor %}"
    source += (
        "{% for key in (tools[0].function if tools) %}<{{ key }}>{% endfor %}{# <tool_call> #}"
    )
    messages = [{"role": "user", "content": [{"type": "text", "text": x} for x in ('<|" ', "|>")]}]
    tools = [{"type": "function", "function": {"|im_end|": "", "name": "f"}}]
    ids = prompt_of(speaking(server, source), messages, monkeypatch, tools=tools)
    assert bytes(ids) == b'<|"|><|im_end|><name>'


NODE = {
    "type": "object",
    "properties": {"a": {"const": 1}, "kids": {"type": "array", "maxItems": 1}},
    "required": ["a"],
}


def with_kids(reference):
    kids = NODE["properties"]["kids"] | {"items": {"$ref": reference}}
    return NODE | {"properties": NODE["properties"] | {"kids": kids}, "additionalProperties": False}


@pytest.mark.parametrize("template", ["qwen3", "qwen35", "gemma4"])
@pytest.mark.parametrize(
    "schema",
    [
        with_kids("#"),
        with_kids("#/properties/a"),
        {"$ref": "#/$defs/node", "$defs": {"node": with_kids("#/$defs/node")}},
        {"anyOf": [with_kids("#")]},
    ],
)
def test_references_keep_their_meaning_in_any_format(server, template, schema):
    fields = tool_with(parameters=schema, strict=True) | {"tool_choice": "required", "seed": 0}
    fields |= {"parallel_tool_calls": False, "temperature": 5, "min_p": 0, "n": 3}
    for choice in speaking(server, template).chat(**fields)["choices"]:
        (call,) = choice["message"]["tool_calls"]
        jsonschema_rs.validate(schema, json.loads(call["function"]["arguments"]))


def test_a_small_schema_cannot_make_a_huge_grammar(server):
    levels = {n: {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 500} for n in range(3)}
    schema = {
        "properties": {"a": {"$ref": "#/$defs/0"}},
        "$defs": levels | {3: {"const": "a" * 999}},
    }
    body = {"messages": HELLO, "tool_choice": "required", **tool_with(parameters=schema)}
    status, answer = speaking(server, "gemma4").call("/v1/chat/completions", body)
    assert (status, "a grammar of more than" in answer["error"]["message"]) == (400, True)


def test_only_a_schema_that_is_not_strict_may_have_keywords_that_are_ignored(server):
    def status(**strictness):
        schema = {"schema": {"type": "array", "uniqueItems": True}, **strictness}
        form = {"type": "json_schema", "json_schema": schema}
        return server.call(
            "/v1/completions", {"prompt": "a", "max_tokens": 1, "response_format": form}
        )[0]

    assert (status(), status(strict=False)) == (400, 200)


def test_tokenizing_and_back(server):
    text = "<s>\t\t\t\t\t\ta\n\n\n the é"
    ids = server.ok("/tokenize", {"content": text})["tokens"]
    assert (ids[0], server.ok("/detokenize", {"tokens": ids})["content"]) == (FIRST_ADDED, text)
    fields = {"content": "<s>é", "parse_special": False, "with_pieces": True}
    pieces = [token["piece"] for token in server.ok("/tokenize", fields)["tokens"]]
    assert pieces == ["<", "s", ">", [0xC3], [0xA9]]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_an_editor_saved_it(server, encoding):
    assert server.ok("/tokenize", '{\r\n"content": "é"}'.encode(encoding))["tokens"] == [0xC3, 0xA9]


def tool_with(**function):
    return {"tools": [{"type": "function", "function": {"name": "f", **function}}]}


def called_with(arguments):
    calls = [{"function": {"name": "f", "arguments": arguments}}]
    return {"messages": [{"role": "assistant", "tool_calls": calls}]}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "not JSON"),
        (b"\xff\xfe\xff", "not JSON"),
        (b"[]", "must be a JSON object"),
        (b"[" * 100_000, "not JSON"),
        ({"messages": []}, "messages: List should have at least 1"),
        ({"messages": [{"role": "robot"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "needs content"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "only text"),
        ({"messages": [{"role": "user", "content": "<" * 200_000}]}, "characters leaves no room"),
        ({"temperature": float("nan")}, "temperature"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "needs text"),
        ({"temperature": "1"}, "temperature"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"n": 33}, "n: "),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logit_bias": {"9999": 1}}, "outside the vocabulary"),
        ({"logit_bias": {str(id): -100 for id in range(268)}}, "is banned"),
        ({"grammar": "root ::= 'a'"}, "grammar: the grammar has an error in line 1"),
        ({"response_format": {"type": "json_schema"}}, "needs the field json_schema"),
        ({"json_schema": {"type": "colour"}}, "cannot be enforced"),
        ({"json_schema": {"$ref": "#/absent"}}, "cannot be enforced"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be enforced"),
        (
            {"json_schema": {"$defs": {n: {"$ref": f"#/$defs/{n + 1}"} for n in range(3000)}}},
            "1,000",
        ),
        ({"json_schema": {"pattern": "a?" * 9999}}, "pattern may have at most"),
        ({"json_schema": json.loads('{"items":' * 300 + "{}" + "}" * 300)}, "nested more than"),
        ({"messages": HELLO * 40_000}, "at most 32,768"),
        ({"tool_choice": "required"}, "not in tools"),
        (tool_with(parameters={"type": "string"}), "must be an object"),
        (tool_with(name='f"'), "tools[0].function.name"),
        (called_with("owls"), "are not JSON"),
        (called_with("[" * 100_000), "nested too deeply"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
    ],
    ids=lambda each: str(each)[:40],
)
def test_a_bad_request_gets_a_400_that_names_the_cause(server, body, cause):
    body = {"messages": HELLO} | body if isinstance(body, dict) else body
    status, answer = speaking(server, "qwen3").call("/v1/chat/completions", body)
    assert (status, sorted(answer["error"])) == (400, ["code", "message", "param", "type"])
    assert cause in answer["error"]["message"]
