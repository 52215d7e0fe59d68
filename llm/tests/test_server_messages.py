"""Anthropic's API, through its SDK, which checks each answer against its types."""

from typing import Literal

import anthropic
import pydantic
import pytest

from .serving.agents import LOOK, agent
from .serving.running import HELLO

pytestmark = pytest.mark.usefixtures("needs_cpu")

MESSAGES = "/v1/messages"
ASK = {"model": "any", "max_tokens": 99, "messages": [{"role": "user", "content": "Owls?"}]}
TOOLS = [{"name": "look", "description": "Looks.", "input_schema": LOOK}]
GONE = {"type": "tool_reference", "name": "gone"}


@pytest.fixture(scope="module")
def server(write_gguf, byte_level_metadata):
    with agent(write_gguf, byte_level_metadata) as peer:
        yield peer


@pytest.fixture(scope="module")
def client(server):
    options = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=server.url, **options) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, server, client):
    def ask(script, **fields):
        fields = ASK | {"extra_body": server.cue(script)} | fields
        if request.param == "whole":
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return ask


def said(message):
    fields = {"thinking": "thinking", "text": "text", "tool_use": "input"}
    return [getattr(block, fields[block.type]) for block in message.content]


def text(words, **more):
    return {"type": "text", "text": words, **more}


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_tool_loop_with_thoughts(server, client, ask, display):
    thinking = {"type": "adaptive", "display": display}
    fields = {"system": "Be brief.", "tools": TOOLS, "thinking": thinking}
    first = ask("calls", **fields)
    thought = "" if display == "omitted" else "Look it up."
    assert said(first) == [thought, "On it.", {"q": "owls"}, {"q": "é"}]
    assert (first.stop_reason, first.model) == ("tool_use", "tiny")
    assert first.content[0].signature
    assert first.content[2].id != first.content[3].id

    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": f"found {call.input['q']}"}
        for call in first.content[2:]
    ]
    blocks = [block.model_dump(exclude_none=True) for block in first.content]
    history = [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
    fields["messages"] = ASK["messages"] + history
    second = ask("answer", **fields)
    assert (said(second)[1], second.stop_reason) == ("They hoot END more", "end_turn")
    assert server.prompt_of(MESSAGES, fields) == server.loop_prompt
    usage, counted = second.usage, client.messages.count_tokens(model="any", **fields)
    assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens
    assert usage.cache_read_input_tokens > 100
    assert (usage.output_tokens, usage.output_tokens_details.thinking_tokens) == (8, 2)


def test_the_events_of_a_stream_come_in_order(server):
    events = server.ok(MESSAGES, ASK | server.cue("calls") | {"tools": TOOLS, "stream": True})
    assert events[0]["message"]["content"] == []
    kinds = [(x["type"].split("_")[-1], x.get("index")) for x in events]
    blocks = [(kind, at) for at in range(4) for kind in ("start", "delta", "stop")]
    expected = [("start", None), *blocks, ("delta", None), ("stop", None)]
    assert list(dict.fromkeys(kinds)) == expected


def test_each_way_to_stop(ask):
    stopped = ask("answer", stop_sequences=["no", " END"])
    assert said(stopped) == ["So.", "They hoot"]
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " END")
    cut = ask("answer", max_tokens=2)
    assert (said(cut), cut.stop_reason, cut.stop_sequence) == (["So."], "max_tokens", None)
    full = ask("answer", messages=[{"role": "user", "content": "a" * 2026}])
    assert full.stop_reason == "model_context_window_exceeded"
    in_call = ask("calls", tools=TOOLS, max_tokens=9)
    assert (in_call.stop_reason, said(in_call)[2:]) == ("max_tokens", [{}])


def test_a_thought_is_closed_at_its_budget(ask):
    # Once it is off its script, the model needs a schema to have an answer.
    answer = {"format": {"type": "json_schema", "schema": {"const": 7}}}
    for budget, thought in (1, "Look"), (9, "Look it up."):
        thinking = {"type": "enabled", "budget_tokens": budget}
        assert said(ask("calls", thinking=thinking, output_config=answer)) == [thought, "7"]


def test_a_limit_of_no_tokens_warms_the_cache(ask, request):
    messages = [{"role": "user", "content": f"{request.node.name} is a new prompt"}]
    warming = ask("answer", messages=messages, max_tokens=0)
    assert (warming.content, warming.usage.output_tokens) == ([], 0)
    assert ask("answer", messages=messages).usage.input_tokens == 1


def test_tool_choice(ask):
    def calls(script, **choice):
        message = ask(script, tools=[*TOOLS, other], tool_choice=choice)
        return [block.name for block in message.content if block.type == "tool_use"]

    other = {"name": "wait", "input_schema": {"type": "object", "properties": {}}}
    assert calls("calls", type="none") == []
    assert calls("calls", type="auto", disable_parallel_tool_use=True) == ["look"]
    assert ask("answer", tools=[other], tool_choice={"type": "any"}).content[1].name == "wait"
    assert calls("answer", type="tool", name="wait") == ["wait"]


class Verdict(pydantic.BaseModel):
    answer: Literal["yes"]


def test_structured_output(server, client):
    fields = ASK | {"output_format": Verdict, "extra_body": server.cue("answer")}
    assert client.messages.parse(**fields).parsed_output == Verdict(answer="yes")


def test_a_last_message_from_the_assistant_is_continued(server):
    messages = [*HELLO, {"role": "assistant", "content": [text("Once upon")]}]
    assert server.prompt_of(MESSAGES, {"messages": messages}).endswith("assistant\nOnce upon")


def test_what_claude_code_sends(server):
    cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    stamp = "x-anthropic-billing-header: cc_version=2.1.101.e51; cc_entrypoint=cli; cch=a5145;"
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "EqQBCkgIBxAB"}
    call = {"type": "tool_use", "id": "toolu_1", "name": "look", "input": {"q": "a"}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "is_error": True, **cached}
    notes = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "n"}}
    schema = LOOK | {"$schema": "http://json-schema.org/draft-07/schema#"}
    body = {
        "system": [text(stamp), text("One.", **cached), text("Two.", **cached)],
        "messages": [
            {"role": "user", "content": [text("<system-reminder>"), notes]},
            {"role": "user", "content": "Go."},
            {"role": "assistant", "content": [thought, {"type": "redacted_thinking"}, call]},
            {"role": "user", "content": [text("Well?"), result | {"content": [text("gone")]}]},
        ],
        "tools": [{"name": "look", "input_schema": schema, "eager_input_streaming": True}],
        "metadata": {"user_id": "a"},
        "thinking": {"type": "enabled", "budget_tokens": 31999},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "temperature": 1,
    }
    prompt = server.prompt_of(MESSAGES + "?beta=true", body)
    assert prompt.partition("effort high\n")[2].replace("<|im_end|>", "").split("<|im_start|>") == [
        "",
        "system\nOne.\nTwo.\n",
        "user\n<system-reminder>\nNotes\nn\nGo.\n",
        "assistant\n<think>\nHm.\n</think>\n\n<tool_call>\n"
        '{"name": "look", "arguments": {"q": "a"}}\n</tool_call>\n',
        "tool\nError:\ngone\n",
        "user\nWell?\n",
        "assistant\n",
    ]
    for kind in "disabled", "between_tools":
        off = server.prompt_of(MESSAGES, body | {"thinking": {"type": kind}})
        assert off == prompt + "<think>\n\n</think>\n\n"


def test_a_system_message_in_mid_chat_may_change_the_effort_and_the_tools(server):
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    def reminder(words):
        return {"role": "system", "content": words, "clear_at": "next_user_message"}

    wait = {"name": "wait", "input_schema": {"type": "object"}}
    messages = [
        *HELLO,
        reminder("Old."),
        change("tool_removal", type="tool_reference", name="look"),
        {"role": "assistant", "content": "a"},
        {"role": "system", "output_config": {"effort": "low"}},
        *HELLO,
        change("tool_addition", type="tool_definition", definition=wait),
        reminder("New."),
    ]
    body = {"messages": messages, "tools": TOOLS, "output_config": {"effort": "high"}}
    tools, _, chat = server.prompt_of(MESSAGES, body).partition("effort low\n")
    assert ('"look"' in tools, '"wait"' in tools) == (False, True)
    turns = chat.replace("<|im_end|>\n", "").split("<|im_start|>")[1:-1]
    assert turns == ["user\nhello", "assistant\na", "user\nhello", "system\nNew."]
    messages.append(change("tool_addition", type="tool_reference", name="look"))
    assert '"look"' in server.prompt_of(MESSAGES, body)


def test_context_management_clears_all_but_the_last_thoughts(server):
    def turn(thought):
        blocks = [{"type": "thinking", "thinking": thought}, text("a")]
        return [{"role": "assistant", "content": blocks}, *HELLO]

    edit = {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}}
    messages = [*HELLO, *turn("Old."), *turn("New.")]
    body = {"messages": messages, "context_management": {"edits": [edit]}}
    prompt = server.prompt_of(MESSAGES, body)
    assert ("Old." in prompt, "New." in prompt) == (False, True)


def test_llama_servers_fields_may_come_in_extra_params(server):
    answer = server.ok(MESSAGES, ASK | {"extra_params": server.cue("answer")})
    assert answer["content"][0]["thinking"] == "So."


def with_block(role="user", **block):
    return {"messages": [{"role": role, "content": [block]}]}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "messages: "),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content is required"),
        ({"messages": [{"role": "system", "content": []}]}, "nothing for the model"),
        ({"messages": [HELLO[0] | {"clear_at": "never"}]}, "only for a message with the role"),
        (with_block("system", type="tool_removal", tool=GONE) | {"system": "a"}, "the tool gone"),
        ({"max_tokens": -1}, "max_tokens"),
        (with_block(type="text"), "messages[0].content[0].text: "),
        (with_block("assistant", type="thinking", signature=1), "content[0].signature: "),
        (with_block(type="server_tool_use"), "server_tool_use"),
        (with_block(type="tool_use", id="a", name="a", input={}), "role user cannot have"),
        (with_block(type="document", source={"type": "base64", "data": ""}), "content[0].source"),
        (with_block(type="image", source={"type": "base64", "data": "?"}), "content[0]"),
        (with_block(type="tool_result", tool_use_id="a", content=[{}] * 40_000), "at most 32,768"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "not in tools"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "edits[0].type"),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences"),
        ({"n": 2}, "n is not supported"),
        ({"system": "a" * 3000}, "prompt is too long: 3034 tokens > 2047 maximum"),
    ],
    ids=lambda each: str(each)[:40],
)
def test_a_bad_request_gets_anthropics_error(client, fields, cause):
    with pytest.raises(anthropic.BadRequestError) as caught:
        client.messages.create(**ASK, extra_body=fields)
    error = anthropic.types.ErrorResponse.model_validate(caught.value.body).error
    assert error.type == "invalid_request_error"
    assert cause in error.message


def test_the_list_of_models_has_anthropics_fields(client):
    (model,) = client.models.list()
    assert (model.type, model.display_name) == ("model", model.id)
    assert model.created_at.timestamp() == model.created


PDF = {"type": "document", "source": {"type": "base64", "data": "JVBERg=="}}
PICTURE = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}


@pytest.mark.parametrize(
    ("within", "beside", "kind"),
    [([PICTURE], [], "an image"), ([PDF], [], "a PDF"), ([], [PDF], "a PDF")],
)
def test_what_the_model_cannot_read_is_left_out_of_a_result(server, within, beside, kind):
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text("Read."), *within]}
    call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    messages = [*HELLO, {"role": "assistant", "content": [call]}]
    messages.append({"role": "user", "content": [result, *beside]})
    prompt = server.prompt_of("/v1/messages", {"messages": messages, "max_tokens": 1})
    assert "Read." in prompt
    assert f"The tool gave {kind}, which was left out" in prompt


def test_and_so_it_is_in_openais_apis(server):
    output = {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_file"}]}
    result = {"role": "tool", "content": [{"type": "file"}]}
    bodies = {"responses": {"input": [output]}, "chat/completions": {"messages": [result]}}
    for route, body in bodies.items():
        assert "The tool gave a file" in server.prompt_of(f"/v1/{route}", body)
