"""A reply means the same wherever its tokens cut it, and text that is no call is never lost."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opdock_llm.chat.calls import Call, Tool
from opdock_llm.chat.dialects import Dialect
from opdock_llm.chat.reader import Parts, ReplyReader
from opdock_llm.chat.scanner import Scanner
from opdock_llm.chat.schemas import Schema

from .serving.templates import TEMPLATES

TYPES = {"text": "string", "number": "integer", "list": "array", "maybe": ["string", "null"]}
TOOLS = {"f": Tool("f", Schema.of({"properties": {k: {"type": x} for k, x in TYPES.items()}}))}


def read(template, pieces, tools=TOOLS, prefill=""):
    reader, whole = ReplyReader(Dialect.of(TEMPLATES[template]), tools, thinking=False), Parts()
    if prefill:
        reader.resume(prefill)
    for parts in [*map(reader.push, pieces), reader.push("", last=True)]:
        whole.thought += parts.thought
        whole.content += parts.content
        whole.calls += [Call(x.name, json.loads(x.arguments)) for x in parts.calls]
    return whole


def tagged(**values):
    parameters = "".join(f"<parameter={k}>\n{x}\n</parameter>\n" for k, x in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("template", "text", "arguments"),
    [
        ("qwen3", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', {"a": 1}),
        (
            "qwen3",
            '<tool_call>{"name": "f", "arguments": {"a": "\n</tool_call>"}}</tool_call>\n',
            {"a": "\n</tool_call>"},
        ),
        ("qwen35", tagged(), {}),
        ("qwen35", tagged(text=" 1\n", number=1), {"text": " 1\n", "number": 1}),
        ("qwen35", tagged(text="</parameter>", maybe=12), {"text": "</parameter>", "maybe": "12"}),
        (
            "qwen35",
            tagged(list=["a"], maybe=None, x=True),
            {"list": ["a"], "maybe": None, "x": True},
        ),
        (
            "gemma4",
            '<|tool_call>call:f{a b:[-1.5e1,{c:null}], d:<|"|>e:"{\\<|"|>,"g":"h:"}<tool_call|>',
            {"a b": [-15, {"c": None}], "d": 'e:"{\\', "g": "h:"},
        ),
        ("llama3", ' {"type": "function", "name": "f", "parameters": {"a": 1}};', {"a": 1}),
    ],
)
def test_calls_as_models_write_them(template, text, arguments):
    assert read(template, [text]) == read(template, text) == Parts(calls=[Call("f", arguments)])


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("qwen3", " \n<thin and a <think>late</think> <tool_cal \n"),
        ("qwen3", 'a\n<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call> b'),
        ("qwen3", "<tool_call>" + "[" * 5000),
        ("qwen35", tagged(text="cut short")[:-30]),
        ("gemma4", '<|tool_call>call:f{a:<|"|>}<tool_call|>'),
        ("llama3", '{"name": "Alice"}'),
    ],
    ids=lambda text: text[:20],
)
def test_whatever_is_no_call_is_content_unchanged(template, text):
    assert read(template, [text]) == read(template, text) == Parts(content=text)


CALLS = {
    "qwen3": '<tool_call>\n{"name": "NAME", "arguments": {}}\n</tool_call>',
    "qwen35": "<tool_call>\n<function=NAME>\n</function>\n</tool_call>",
    "gemma4": "<|tool_call>call:NAME{}<tool_call|>",
    "llama3": '{"name": "NAME", "parameters": {}}',
}


@pytest.mark.parametrize("template", CALLS)
def test_a_call_of_a_tool_that_was_not_offered_is_content(template):
    shell, offered = (CALLS[template].replace("NAME", name) for name in ("shell", "f"))
    for text in shell, f"Well. {shell}\nDone.", shell.rpartition("<")[0]:
        assert read(template, [text]) == read(template, text) == Parts(content=text)
    if template != "llama3":
        for text in shell + offered, offered + shell:
            assert read(template, text) == Parts(content=shell, calls=[Call("f", {})])


@pytest.mark.parametrize(
    ("prefill", "reply", "expected"),
    [
        ("Once ", "upon", Parts(content="upon")),
        ("Once", " upon", Parts(content=" upon")),
        ("a <tool", "box>", Parts(content="box>")),
        ("<", "b>", Parts(content="b>")),
        ("<think>\nHm, ", "so.</think> Yes", Parts("so.", "Yes")),
        ("<think>Hm.\n</th", "ink>Yes", Parts(content="Yes")),
        ('<tool_call>{"name": ', '"f"}</tool_call>Done', Parts("", "Done", [Call("f", {})])),
        ('<tool_call>{"name": ', '"g"}</tool_call>', Parts(content='"g"}</tool_call>')),
    ],
)
def test_a_reply_goes_on_from_its_prefill_and_does_not_repeat_it(prefill, reply, expected):
    assert read("qwen3", reply, prefill=prefill) == expected


@settings(max_examples=200)
@given(
    st.sampled_from(list(TEMPLATES)),
    st.lists(
        st.sampled_from(
            [
                *("<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "f"}', "\n", "<"),
                *("<|channel>thought", "<channel|>", "<|tool_call>call:f{}", "<tool_call|>", "a"),
            ]
        )
    ),
)
def test_the_cuts_between_tokens_change_nothing(template, pieces):
    text = "".join(pieces)
    assert read(template, pieces) == read(template, text) == read(template, [text])


@given(st.text("ab", min_size=1, max_size=4), st.lists(st.text("abc", max_size=3)))
def test_a_scanner_stops_at_the_first_mark(mark, pieces):
    scanner, text, passed = Scanner(mark), "".join(pieces), ""
    for before, after in map(scanner.push, pieces):
        passed += before
        if after is not None:
            break
    assert passed + scanner.held == text.partition(mark)[0]
    assert mark.startswith(scanner.held)
