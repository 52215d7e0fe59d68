"""Every template that llama.cpp collects renders, and its own calls and thoughts are read back."""

import random
import re
from dataclasses import replace

import jsonschema_rs
import pytest
from llguidance import LLMatcher

from opdock import InputError
from opdock_llm.chat import ChatTemplate, history
from opdock_llm.chat.calls import Literals, Tool
from opdock_llm.chat.demands import Demands
from opdock_llm.chat.dialects import Dialect
from opdock_llm.chat.habits import Habits
from opdock_llm.chat.schemas import Schema
from opdock_llm.files import open_model
from opdock_llm.tokenizer import read_vocabulary

from .serving.replies import BYTES, Reply, read, rest_after

pytestmark = pytest.mark.slow

NO_CHATS = "-tts", "translategemma"
"""Templates for speech need llama.cpp's own functions, and that for translation its own parts."""
ONLY_LIST_TOOLS = {"LFM2-8B-A1B", "LFM2.5-Instruct", "ibm-granite-granite-3.3-2B-Instruct"}
"""They write no calls, so there is none of their own to read back."""
WRITE_NO_NULL = {"MiniMax-M3"}
UNESCAPED = Literals(keywords=True, pythonic=True, unescaped=True)

TEXT, NUMBER = {"type": "string"}, {"type": "number"}
PLACE = {"type": "object", "properties": {"lat": NUMBER, "name": TEXT}}
SCHEMAS = {
    "write_file": {
        "append": {"type": "boolean"},
        "body": TEXT,
        "mode": TEXT,
        "note": {"anyOf": [TEXT, {"type": "null"}]},
        "path": TEXT,
    },
    "geo.plan-trip": {
        "days": {"type": "integer"},
        "home": {"$ref": "#/$defs/place"},
        "stops": {"type": "array", "items": PLACE},
        "tags": {"type": "array", "items": TEXT},
        "unit": {"type": "string", "enum": ["km", "mi"]},
    },
    "now": {},
}
CALLS = [
    (
        "write_file",
        {
            "append": False,
            "body": 'def f(x):\n\tsay("it\'s <b>1 & 2</b>") # 世界 🦉\n  return {"a": [x]} \\d',
            "mode": "644",
            "note": None,
            "path": "Où/ça.py",
        },
    ),
    (
        "geo.plan-trip",
        {
            "days": -12,
            "home": {"lat": 0.25, "name": "12"},
            "stops": [{"lat": -1.5, "name": "São Tomé"}, {"lat": 3, "name": "l'Île"}],
            "tags": ["a, b", "true"],
            "unit": "km",
        },
    ),
    ("now", {}),
    ("geo.plan-trip", {"home": {"lat": 1}}),
]
THOUGHT, CONTENT = "They want <b>two</b> things.\n\nFirst, «this».", "Très bien: [1] and {2}."
ASKING = [{"role": "user", "content": "Go ahead!"}]


def parameters(name):
    properties = {key: {**x, "description": "A value."} for key, x in SCHEMAS[name].items()}
    return {"type": "object", "properties": properties, "required": [], "$defs": {"place": PLACE}}


DEFINITIONS = [
    {"type": "function", "function": {"name": x, "description": "Do.", "parameters": parameters(x)}}
    for x in SCHEMAS
]
TOOLS = [Tool(name, Schema.of(parameters(name)), strict=True) for name in SCHEMAS]


@pytest.fixture(scope="module")
def templates(llama_cpp_source, write_gguf, byte_level_metadata):
    vocabulary = read_vocabulary(open_model(write_gguf(byte_level_metadata(), {})))
    vocabulary = replace(vocabulary, bos=None, eos=None)
    paths = sorted((llama_cpp_source / "models/templates").glob("*.jinja"))
    variables = {"bos_token": "", "eos_token": "", "enable_thinking": True}
    return {
        path.stem: ChatTemplate(path.read_text(), vocabulary, variables=variables)
        for path in paths
        if not any(word in path.stem for word in NO_CHATS)
    }


def rendered(template, messages, tools=DEFINITIONS, **choices):
    messages, tools = history.recast(messages, tools, template.source)
    return template.render(messages, tools=tools, **choices)


def said(calls=(), **fields):
    listed = [
        {"id": f"call_{at:024}", "type": "function", "function": {"name": x, "arguments": y}}
        for at, (x, y) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", **fields} | (
        {"tool_calls": listed} if calls else {}
    )


def words(text):
    return re.findall(r"<\|open\|>\w+|<[^<>\s]+>|\[/?[A-Z_]+\]|\w+|.", text, re.DOTALL)


def shared(a, b):
    pairs = enumerate(zip(a, b, strict=False))
    return next((at for at, (x, y) in pairs if x != y), min(len(a), len(b)))


def reply_in(template, message):
    """What the model would have written for a message, and whether its thought is open by then."""
    dialect, question = Dialect.of(template.source), ASKING[0]["content"]
    prompt, whole, unanswered = (
        words(rendered(template, chat, add_generation_prompt=new).rpartition(question)[2])
        for chat, new in ((ASKING, True), ([*ASKING, message], False), (ASKING, False))
    )
    if prompt[: len(unanswered)] == unanswered and len(unanswered) > 99:  # Instructions come last.
        prompt = [prompt[0], *prompt[len(unanswered) :]]
    start, end = (
        shared(prompt, whole),
        shared(unanswered[::-1], whole[::-1]),
    )
    before, text = "".join(whole[:start]), "".join(whole[start : len(whole) - end])
    for mark in dialect.final_marks:  # The model stops at its end token, which no reply shows.
        text = text.partition(mark)[0]
    opening, closing = dialect.thought
    is_open = before.rstrip().endswith(opening)
    if THOUGHT in text and opening not in text:
        is_open = True
    elif is_open and THOUGHT not in text and closing not in text:
        is_open = False  # The template writes the opening mark and no thought.
    return text, is_open


def check_reply(template, message, calls):
    dialect = Dialect.of(template.source)
    text, is_open = reply_in(template, message)
    state = "open" if is_open else "possible"
    expected = Reply(THOUGHT * (THOUGHT in text), CONTENT * (CONTENT in text), calls)
    loose = [replace(tool, strict=False) for tool in TOOLS]
    for tools in loose, TOOLS:
        for pieces in [text], text:
            reply = read(Demands(tools=tools).reader(dialect, state), pieces)
            assert replace(reply, content=reply.content.strip()) == expected, text
    if dialect.calls.arguments == UNESCAPED:  # No lexer can tell which of its quotes is the last.
        text = text.replace('</b>")', "</b>)")
    demands = [Demands(tools=TOOLS)]
    demands += [Demands(tools=TOOLS, must_call=True)] if calls and CONTENT not in text else []
    for each in demands:
        rest = rest_after(each.grammar(dialect, state), text)
        assert rest is not None, text
        assert not re.sub(r"<[^<>]*>|\s", "", rest.replace(CONTENT, "")), (rest, text)
    return expected


def failures(check, templates):
    found = {}
    for name, template in templates.items():
        try:
            check(name, template)
        except (AssertionError, InputError) as error:
            found[name] = error
    return "\n".join(f"## {name}: {error}" for name, error in found.items())


def test_each_renders_an_agents_chat_and_loses_none_of_its_texts(templates):
    def check(name, template):
        results = [
            {"role": "tool", "tool_call_id": f"call_{x:024}", "content": f"Got {x}"} for x in (0, 1)
        ]
        chat = [
            *({"role": "system", "content": x} for x in ("Rule one", "Rule two")),
            *ASKING,
            said(CALLS[:2], content=CONTENT, reasoning_content=THOUGHT),
            *results,
            said(content="All done"),
            {"role": "system", "content": "Rule three"},
            {"role": "user", "content": "And then"},
        ]
        if name == "Qwen3-ASR":  # It takes one recording, and no chat.
            assert rendered(template, ASKING, [])
            return
        prompt = rendered(template, chat)
        texts = "Rule one", "Rule two", "Rule three", "Got 0", "Got 1", "All done", "And then"
        assert not [text for text in (*texts, "644", "0.25") if text not in prompt]

    assert not (found := failures(check, templates)), found


@pytest.mark.parametrize(
    ("roles", "effort"),
    [
        ("system developer user call tool", "medium"),
        ("developer user user call tool user", "max"),
        ("developer developer user call tool system", "xhigh"),
        ("developer system user assistant developer user call tool developer", "none"),
    ],
)
def test_each_takes_any_order_of_an_agents_messages_and_any_effort(templates, roles, effort):
    chat = [{"role": role, "content": f"Text {at}"} for at, role in enumerate(roles.split())]
    texts = [message["content"] for message in chat if message["role"] != "call"]
    at = roles.split().index("call")
    chat[at] = said(CALLS[:1])
    chat[at + 1]["tool_call_id"] = chat[at]["tool_calls"][0]["id"]

    def check(name, template):
        prompt = rendered(template, chat, reasoning_effort=effort)
        assert not [text for text in texts if text not in prompt]

    chatting = {name: x for name, x in templates.items() if name != "Qwen3-ASR"}
    assert not (found := failures(check, chatting)), found


def test_calls_are_read_back_and_fit_the_grammar(templates):
    def check(name, template):
        calls = [
            (x, {key: y for key, y in given.items() if y is not None or name not in WRITE_NO_NULL})
            for x, given in CALLS
        ]
        size = 2 if Habits.of(template.source).several_calls else 1
        groups = [calls[at : at + size] for at in range(0, len(calls), size)]
        for group in groups:
            check_reply(template, said(group), group)
            check_reply(template, said(group, reasoning_content=THOUGHT), group)
            if Habits.of(template.source).content_with_calls:
                check_reply(template, said(group, content=CONTENT, reasoning=THOUGHT), group)

    with_tools = {x: y for x, y in templates.items() if re.search(r"\btool(_call)?s\b", y.source)}
    native = {name: x for name, x in with_tools.items() if Dialect.of(x.source).native}
    assert with_tools.keys() - native.keys() == ONLY_LIST_TOOLS
    assert not (found := failures(check, native)), found
    assert len(native) >= 0.95 * len(with_tools) > 60


def test_thoughts_and_content_are_read_back(templates):
    def check(name, template):
        assert check_reply(template, said(content=CONTENT), []).content
        thoughts.append(check_reply(template, said(content=CONTENT, thinking=THOUGHT), []).thought)

    thoughts = []
    assert not (found := failures(check, templates)), found
    assert sum(map(bool, thoughts)) > 30


def random_text(grammar, rng):
    """A text that the grammar allows. Characters that close things are the likeliest."""
    matcher, data = LLMatcher(BYTES, grammar, log_level=0), bytearray()
    while len(data) < 2000 and not (matcher.is_accepting() and rng.random() < 0.3):
        bias = matcher.compute_logit_bias()
        if not (allowed := [byte for byte in range(256) if bias[byte]]):
            break
        weights = [30 if byte in b"\"'<>]}\n" else 1 if byte < 128 else 0.1 for byte in allowed]
        data += bytes(rng.choices(allowed, weights))
        matcher.consume_token(data[-1])
    return data.decode() if matcher.is_accepting() else None


def test_whatever_the_grammar_allows_is_read_as_valid_calls(templates):
    short = {"type": "string", "maxLength": 3}
    inner = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    properties = {
        "a": short,
        "b": {"enum": [1, 2]},
        "c": inner,
        "d": {"type": "array", "items": inner},
    }
    schema = {"type": "object", "properties": properties, "required": ["b"]}
    tools = [Tool(name, Schema.of(schema), strict=True) for name in ("get", "get_all")]
    demands, rng = Demands(tools=tools, must_call=True), random.Random(0)

    def check(name, template):
        dialect = Dialect.of(template.source)
        texts = [random_text(demands.grammar(dialect, "none"), rng) for _ in range(6)]
        assert any(texts)
        for text in filter(None, texts):
            reply = read(demands.reader(dialect, "none"), [text])
            assert (bool(reply.calls), reply.content) == (True, ""), text
            assert all(jsonschema_rs.is_valid(schema, x) for _, x in reply.calls), text

    assert not (found := failures(check, templates)), found
