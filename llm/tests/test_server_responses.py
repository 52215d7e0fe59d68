"""OpenAI's Responses API, through its SDK, which checks each answer against its types."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from .serving.agents import CHAT_TOOL, LOOK, WHOLE_LOOP, agent

pytestmark = pytest.mark.usefixtures("needs_cpu")

RESPONSES = "/v1/responses"
ASK = {"model": "any", "input": [{"role": "user", "content": "Owls?"}]}
TOOLS = [{"type": "function", "name": "look", "description": "Looks.", "parameters": LOOK}]
PATCH = {"type": "custom", "name": "patch"}
FILES = {"type": "namespace", "name": "mcp__files__", "description": "Files."}
FILES["tools"] = [{"type": "function", "name": "read"}]
MANY_TOOLS = {"type": "additional_tools", "tools": TOOLS * 300}


@pytest.fixture(scope="module")
def server(write_gguf, byte_level_metadata):
    with agent(write_gguf, byte_level_metadata) as peer:
        yield peer


@pytest.fixture(scope="module")
def client(server):
    with server.client(strict=True) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, server, client):
    def ask(script, **fields):
        fields = ASK | {"extra_body": server.cue(script)} | fields
        if request.param == "whole":
            return client.responses.create(**fields)
        with client.responses.stream(**fields) as stream:
            events = list(stream)
        response = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert events[-1].type == f"response.{response.status}"
        for at, item in enumerate(response.output):
            own = [event for event in events if getattr(event, "output_index", None) == at]
            assert (own[0].item.id, own[-1].item.id) == (item.id, item.id)
            deltas = (event.delta for event in own if event.type.endswith(".delta"))
            assert "".join(deltas) == text_of(own[-1].item) == text_of(item)
        return response

    return ask


def text_of(item):
    if item.type in ("message", "reasoning"):
        return item.content[0].text
    return item.arguments if item.type == "function_call" else item.input


def said(response):
    return list(map(text_of, response.output))


@pytest.mark.parametrize("carrier", ["content", "encrypted_content"])
def test_a_tool_loop_with_thoughts(server, client, ask, carrier):
    fields = {"instructions": "Be brief.", "tools": TOOLS}
    first = ask("calls", **fields, include=["reasoning.encrypted_content"])
    thought, text, *arguments = said(first)
    assert (thought, text, first.status) == ("Look it up.", "On it.", "completed")
    assert list(map(json.loads, arguments)) == [{"q": "owls"}, {"q": "é"}]

    reasoning, *items = (item.model_dump(exclude_none=True) for item in first.output)
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": f"found {q}"}
        for call, q in zip(first.output[2:], ["owls", "é"], strict=True)
    ]
    reasoning = {key: reasoning[key] for key in ("type", "summary", carrier)}
    fields["input"] = [*ASK["input"], reasoning, *items, *results]
    second = ask("answer", **fields)
    assert (said(second)[0], second.output_text) == ("So.", "They hoot END more")
    assert server.prompt_of(RESPONSES, fields) == server.loop_prompt
    usage, counted = second.usage, client.responses.input_tokens.count(**fields).input_tokens
    assert server.ok("/v1/chat/completions/input_tokens", WHOLE_LOOP)["input_tokens"] == counted
    assert (usage.input_tokens, usage.total_tokens) == (counted, counted + 8)
    assert usage.input_tokens_details.cached_tokens > 100
    assert usage.output_tokens_details.reasoning_tokens == 2


def test_the_same_loop_in_chat_completions(server, client):
    fields = {"model": "any", "tools": [CHAT_TOOL], "messages": WHOLE_LOOP["messages"][:2]}
    whole = client.chat.completions.create(**fields, extra_body=server.cue("calls"))
    fields["tools"] = [CHAT_TOOL | {"function": CHAT_TOOL["function"] | {"strict": False}}]
    with client.chat.completions.stream(**fields, extra_body=server.cue("calls")) as stream:
        streamed = stream.get_final_completion()
    for (choice,) in whole.choices, streamed.choices:
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": f"found {q}"}
            for call, q in zip(choice.message.tool_calls, ["owls", "é"], strict=True)
        ]
        messages = [*fields["messages"], choice.message.model_dump(), *results]
        body = {"tools": [CHAT_TOOL], "messages": messages}
        assert server.prompt_of("/v1/chat/completions", body) == server.loop_prompt


def test_a_reply_that_is_cut_short_is_incomplete(ask):
    cut = ask("answer", max_output_tokens=5)
    assert (said(cut), cut.status) == (["So.", "They hoot"], "incomplete")
    assert [item.status for item in cut.output] == ["completed", "incomplete"]
    assert cut.incomplete_details.reason == "max_output_tokens"


def test_a_call_that_was_cut_short_may_be_sent_back(server, ask):
    call = ask("calls", tools=TOOLS, max_output_tokens=9).output[2]
    assert (call.arguments, call.status) == ('{"q": "ow', "incomplete")
    body = {"input": [*ASK["input"], call.model_dump()], "tools": TOOLS}
    assert '{"name": "look", "arguments": {}}' in server.prompt_of(RESPONSES, body)
    body["input"][1]["arguments"] = "owls"
    assert "not JSON" in server.call(RESPONSES, body)[1]["error"]["message"]


def test_a_chat_takes_back_a_call_wherever_it_was_cut(server):
    cut = set()
    for limit in 9, 13:
        body = {"messages": ASK["input"], "tools": [CHAT_TOOL]}
        (choice,) = server.chat(**body, **server.cue("calls"), max_tokens=limit)["choices"]
        cut |= {call["function"]["arguments"] for call in choice["message"]["tool_calls"]}
        body["messages"] = [*ASK["input"], choice["message"], *ASK["input"]]
        assert '{"name": "look", "arguments": {' in server.prompt_of("/v1/chat/completions", body)
    assert '{"q": "ow' in cut


def test_a_chat_may_allow_some_of_its_tools(server, client):
    def calls(script, mode):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [wait]}}
        fields = {"tools": [CHAT_TOOL, wait], "tool_choice": choice, "parallel_tool_calls": False}
        (reply,) = client.chat.completions.create(
            model="any", messages=ASK["input"], extra_body=server.cue(script), **fields
        ).choices
        return [call.function.name for call in reply.message.tool_calls or []]

    wait = {"type": "function", "function": {"name": "wait"}}
    assert (calls("calls", "auto"), calls("answer", "required")) == ([], ["wait"])


def test_a_chat_reads_a_part_that_is_a_refusal(server):
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    body = {"messages": [*ASK["input"], refusal, *ASK["input"]]}
    assert "assistant\nNo.<|im_end|>" in server.prompt_of("/v1/chat/completions", body)


def test_a_call_within_a_thought_is_whole_before_the_thought_goes_on(ask):
    assert said(ask("musing", tools=TOOLS)) == ["Hm.", '{"q": "a"}', "\nSo"]


def test_items_may_add_tools_and_change_the_effort(server, ask):
    def effort(level):
        return {"type": "configuration_update", "reasoning": {"effort": level}}

    main = {"type": "namespace", "name": "functions", "description": "", "tools": [PATCH]}
    added = {"type": "additional_tools", "role": "developer", "tools": [main, FILES]}
    fields = {"input": [added, effort("low"), *ASK["input"], effort("high")]}
    fields |= {"tools": [*TOOLS, TOOLS[0] | {"name": "patch"}], "reasoning": {"effort": "medium"}}
    patch, read = ask("patch", **fields).output
    assert (patch.type, patch.namespace, patch.name) == ("custom_tool_call", "functions", "patch")
    assert read.name == "read"
    fields["input"].append(patch.model_dump())
    prompt = server.prompt_of(RESPONSES, fields)
    shown = json.loads(prompt.partition("\n")[2].partition("<|im_end|>")[0])
    assert [tool["function"]["name"] for tool in shown] == ["look", "patch", "mcp__files__read"]
    assert "effort high\n" in prompt
    assert '<tool_call>\n{"name": "patch"' in prompt


def test_a_message_from_another_agent_is_the_users(server):
    head = {"type": "input_text", "text": "Sender: /root"}
    task = {"type": "encrypted_content", "encrypted_content": "Say hi"}
    item = {"type": "agent_message", "author": "/root", "recipient": "/root/a"}
    prompt = server.prompt_of(RESPONSES, {"input": [item | {"content": [head, task]}]})
    assert prompt.startswith("<|im_start|>user\nSender: /root\nSay hi<|im_end|>")


def test_prewarming_fills_the_cache_and_generates_nothing(server):
    body = {"input": "This prompt is prewarmed."} | server.cue("answer")
    assert server.ok(RESPONSES, body | {"prompt_cache_options": {"prewarm": True}})["output"] == []
    usage = server.ok(RESPONSES, body)["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] == usage["input_tokens"] - 1


def test_custom_tools_and_namespaces_keep_their_own_forms(server, ask):
    patch, read = ask("patch", tools=[PATCH, FILES]).output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", "a\nb")
    assert (read.type, read.namespace, read.name) == ("function_call", "mcp__files__", "read")
    output = {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "done"}
    items = [*ASK["input"], patch.model_dump(), read.model_dump(), output]
    prompt = server.prompt_of(RESPONSES, {"input": items, "tools": [PATCH, FILES]})
    assert '{"name": "patch", "arguments": {"input": "a\\nb"}}' in prompt
    assert '{"name": "mcp__files__read", "arguments": {}}' in prompt


def test_tool_choice(ask):
    def calls(script, **fields):
        output = ask(script, tools=[*TOOLS, digit], max_output_tokens=99, **fields).output
        return [(item.name, text_of(item)) for item in output if item.type.endswith("_call")]

    digit = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": "7"}}
    named = {"type": "custom", "name": "patch"}
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [named]}
    assert calls("calls", tool_choice="none") == []
    assert len(calls("calls", parallel_tool_calls=False)) == 1
    assert calls("answer", tool_choice=named) == [("patch", "7")]
    assert calls("answer", tool_choice=allowed, parallel_tool_calls=False) == [("patch", "7")]


class Verdict(pydantic.BaseModel):
    answer: Literal["yes"]


def test_structured_output(server, client):
    fields = ASK | {"text_format": Verdict, "extra_body": server.cue("answer")}
    assert client.responses.parse(**fields).output_parsed == Verdict(answer="yes")
    with client.responses.stream(**fields) as stream:
        assert stream.get_final_response().output_parsed == Verdict(answer="yes")


def test_logprobs_come_with_the_text(ask):
    scored = ask("answer", top_logprobs=2).output[1].content[0].logprobs
    assert [each.token for each in scored[-3:]] == ["hoot", " END", " more"]
    assert [each.top_logprobs[0].token for each in scored[-2:]] == [" END", " more"]


def test_only_an_unfinished_message_is_continued(server):
    def prompt(**status):
        last = {"role": "assistant", "content": "Once upon", **status}
        return server.prompt_of(RESPONSES, {"input": [*ASK["input"], last]})

    assert prompt(status="incomplete").endswith("assistant\nOnce upon")
    assert prompt().endswith("Once upon<|im_end|>\n<|im_start|>assistant\n")


def test_what_codex_sends(server):
    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    thought = {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "gAAAAB"}
    output = [{"type": "input_text", "text": text} for text in "ab"]
    body = {
        "instructions": "One.",
        "input": [
            message("developer", "Two."),
            message("user", "<environment_context>"),
            message("user", "Go."),
            thought,
            {"type": "function_call", "name": "look", "arguments": '{"q":"a"}', "call_id": "1"},
            {"type": "function_call_output", "call_id": "1", "output": output},
        ],
        "tools": [
            TOOLS[0] | {"strict": False},
            PATCH | {"format": grammar},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "019a",
        "text": {"verbosity": "low"},
        "client_metadata": {"a": "b"},
    }
    tools, _, chat = server.prompt_of(RESPONSES, body).partition("effort medium\nverbosity low\n")
    assert ("start: PATCH" in tools, "web_search" in tools) == (True, False)
    assert chat.replace("<|im_end|>", "").split("<|im_start|>") == [
        "",
        "system\nOne.\n\nTwo.\n",
        "user\n<environment_context>\nGo.\n",
        'assistant\n<tool_call>\n{"name": "look", "arguments": {"q": "a"}}\n</tool_call>\n',
        "tool\na\nb\n",
        "assistant\n",
    ]
    echoed = server.ok(RESPONSES, body | {"max_output_tokens": 1})["tools"]
    assert [tool["type"] for tool in echoed] == ["function", "custom"]


def with_part(role="user", **part):
    return {"input": [{"role": role, "content": [part]}]}


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"conversation": "conv_1"}, "conversation", "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].id", "stores nothing"),
        ({"input": []}, "input", "no message"),
        ({"input": None}, "input", "required"),
        ({"input": [{"type": "computer_call"}]}, "input[0]", "computer_call"),
        ({"input": [{"type": "function_call_output"}]}, "input[0].call_id", "required"),
        (with_part(type="input_file", file_id="a"), "input[0].content[0]", "input_file"),
        (with_part("system", type="input_image", image_url=""), "input[0].content[0]", "a user"),
        ({"input": ASK["input"] * 40_000}, "input", "at most 32,768"),
        ({"input": "a" * 3000}, "input", "no room"),
        ({"tools": [{"type": "code_interpreter"}]}, "tools[0]", "code_interpreter"),
        ({"tools": [FILES | {"tools": FILES["tools"] * 300}] * 2}, "tools", "at most 512"),
        ({"tool_choice": {"type": "web_search_preview"}}, "tool_choice", "web_search_preview"),
        ({"input": [MANY_TOOLS] * 2}, "tools", "at most 512"),
        ({"input": [{"type": "configuration_update", "text": {"a": 1}}]}, "input[0].text", "not"),
        ({"background": True}, "background", "not supported"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "not supported"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
    ],
    ids=lambda each: str(each)[:40],
)
def test_a_bad_request_is_refused_by_name(client, fields, param, cause):
    with pytest.raises(openai.BadRequestError) as caught:
        client.responses.create(**ASK, extra_body=fields)
    assert caught.value.param == param
    assert cause in caught.value.body["message"]
