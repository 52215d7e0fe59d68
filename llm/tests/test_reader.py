"""A reply means the same wherever its tokens cut it, and text that is no call is never lost."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opdock_llm.chat import history
from opdock_llm.chat.calls import Tool
from opdock_llm.chat.demands import Demands
from opdock_llm.chat.dialects import Dialect
from opdock_llm.chat.probes import probe
from opdock_llm.chat.reader import CallDelta, ReplyReader
from opdock_llm.chat.schemas import Schema
from opdock_llm.chat.stream import Stream

from .serving import replies
from .serving.replies import Reply, rest_after
from .serving.templates import LISTING, NOTATIONS, TEMPLATES

SOURCES = TEMPLATES | NOTATIONS
PROPERTIES = {
    "q": {"type": "string"},
    "number": {"type": "integer"},
    "list": {"type": "array", "items": {"type": "number"}},
    "maybe": {"type": ["string", "null"]},
    "either": {"anyOf": [{"$ref": "#/$defs/flag"}, {"type": "null"}]},
    "inner": {"type": "object", "properties": {"id": {"type": "string"}}},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": {"flag": {"type": "boolean"}}}
TOOLS = {"look": Tool("look", Schema.of(SCHEMA))}
OWLS = "look", {"q": "owls"}
JSON_CALL = '{"name": "look", "arguments": {"q": "owls"}}'
TAGGED_CALL = "<function=look>\n<parameter=q>\nowls\n</parameter>\n</function>"


def reader_of(template, tools=TOOLS, **options):
    return ReplyReader(Dialect.of(SOURCES[template]), tools, **{"thinking": False} | options)


def read(template, text, *, cut=False, **options):
    """The reply, which must be the same whole as a character at a time."""
    whole, streamed = (
        replies.read(reader_of(template, **options), pieces, cut=cut) for pieces in ([text], text)
    )
    assert whole == streamed
    return whole


def tagged(**values):
    parameters = "".join(f"<parameter={k}>\n{x}\n</parameter>\n" for k, x in values.items())
    return f"<tool_call>\n<function=look>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize("template", [*NOTATIONS, "qwen3", "qwen35", "llama3"])
def test_a_notation_is_learned_from_the_template(template):
    arguments = {"q": 'a "b"\n<c> é', "number": -3, "list": [1, 2.5], "maybe": None}
    arguments |= {"either": True, "inner": {"id": "7"}}
    calls = [("look", arguments), OWLS][: 1 if template in ("harmony", "llama3") else 2]
    listed = [{"id": "1", "function": {"name": x, "arguments": y}} for x, y in calls]
    message = {"role": "assistant", "content": "", "tool_calls": listed}
    thought = "Hm." * (template in NOTATIONS)
    message |= {"reasoning_content": thought, "thinking": thought}
    source = SOURCES[template]
    prompt = probe(source, history.recast([message], [], source)[0])
    text = prompt.partition("assistant")[2].removeprefix(":").partition("<|im_end|>")[0].strip("\n")
    assert read(template, text) == Reply(thought, "", calls)
    demands = Demands(tools=[Tool("look", Schema.of(SCHEMA), strict=True)], must_call=True)
    grammar = demands.grammar(Dialect.of(source), "possible")
    assert rest_after(grammar, text) == ""
    assert rest_after(grammar, text.replace("-3", "-3.5")) is None


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("qwen3", f"<tool_call>{JSON_CALL}"),
        ("qwen3", f"<tool_call>\n<tool_call>\n{JSON_CALL}\n</tool_call>\n</tool_call>"),
        ("qwen3", f"{JSON_CALL}\n</tool_call>"),
        ("qwen3", f"```json\n{JSON_CALL}\n```"),
        ("qwen3", f"```xml\n<tool_call>\n{JSON_CALL}\n</tool_call>\n```"),
        ("qwen3", f"<tool_call>\n```json\n{JSON_CALL}\n```\n</tool_call>"),
        ("qwen3", f"<tool_call>{JSON_CALL[:-2]}\n</tool_call>"),
        ("qwen3", f"<tool_call>{JSON_CALL}}}</tool_call>"),
        ("qwen3", f"<tool_call>{JSON_CALL.replace(chr(34), chr(39))}</tool_call>"),
        ("qwen3", '<tool_call>{"name": "look", "arguments": {q: "owls",},}</tool_call>'),
        ("qwen3", '<tool_call>{"arguments": {"q": "owls"}, "name": "look"}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "look", "arguments": "{\\"q\\": \\"owls\\"}"}'),
        ("qwen3", '<tool_call>{"name": "look", "q": "owls"}</tool_call>'),
        ("qwen3", f'<tool_call>{{"type": "function", "function": {JSON_CALL}}}</tool_call>'),
        ("qwen35", f"{TAGGED_CALL}\n</tool_call>"),
        ("qwen35", f"<tool_call>\n{JSON_CALL}\n</tool_call>"),
        ("qwen35", "<tool_call>\n<function=look>\n<parameter=q>\nowls\n</function>\n</tool_call>"),
        ("qwen35", "<tool_call>\n<function=look>\n<parameter=q>\nowls"),
        ("qwen35", "<function=look><parameter=q>owls</parameter></parameter></tool_call>"),
        ("qwen35", '<function="look">{"q": "owls"}</function>'),
        ("gemma4", '<|tool_call>call:look{q:"owls"}'),
        ("gemma4", 'call:look{q:<|"|>owls<|"|>}<tool_call|>'),
        ("llama3", ' {"type": "function", "name": "look", "parameters": {"q": "owls"}};'),
        ("plain", '<|tool_call_start|>[look(q="owls")]<|tool_call_end|>'),
        ("plain", f"[TOOL_CALLS][{JSON_CALL}]"),
        ("plain", f"<|tool_call|>[{JSON_CALL}]"),
        ("python", "[look('owls')]"),
        ("ids", '[RUN]look{"q": "owls"}'),
        ("typed", "<do name='look'><arg name='q' raw='True'>owls</arg></do></calls>"),
        (
            "harmony",
            '<|channel|>commentary to=functions.look <|constrain|>json<|message|>{"q":"owls"}',
        ),
        ("harmony", '<|channel|>analysis to=functions.look code<|message|>{"q":"owls"}'),
        ("harmony", '<|channel|>commentary to=look<|message|>{"q":"owls"}'),
        ("qwen3", f"<tools>\n{JSON_CALL}\n</tools>"),
        ("qwen3", f"<tool_call>{{{JSON_CALL}}}</tool_call>"),
        ("qwen3", f"<tool_call>{JSON_CALL.replace('look', 'functions.look')}</tool_call>"),
        ("qwen3", f"<tool_call>{JSON_CALL[:-3]}}}}}\n</tool_call>"),
        ("qwen3", f"<tool_call>\n{TAGGED_CALL}\n</tool_call>"),
        ("qwen3", '<tool_call>look(q="owls")</tool_call>'),
        ("qwen35", '<function name="look">\n<parameter="q">\nowls\n</parameter>\n</function>'),
        ("qwen35", "<tool_call>\nfunction=look\n<parameter=q\nowls\n</parameter>\n</function>"),
        ("qwen35", f"{TAGGED_CALL}\n</parameter>\n</tool_call>"),
        ("gemma4", '<|tool_call>:look{<|"|>q<|"|>:<|"|>owls<|"|>}<tool_call|>'),
        ("gemma4", '<|tool_call>call:look(q=<|"|>owls<|"|>)<tool_call|>'),
        ("gemma4", '<|tool_call>call:default_api:look{q:"owls<|"|>}<tool_call|>'),
        ("gemma4", '<|tool_call>call:look{q:<|"|>owls"}<tool_call|>'),
        ("llama3", f"<|python_tag|>{JSON_CALL}"),
        ("llama3", '<function=look>{"q": "owls"}</function>'),
        ("plain", '[TOOL_CALLS]look[ARGS]{"q": "owls"}'),
        ("python", '<|py|>[look({"q": "owls"})]<|yp|>'),
        ("python", '<|py|>[look(q="owls"]<|yp|>'),
        ("typed", '<do name="look"><arg name="q">owls</arg></do>'),
        ("pairs", "<use>look\n<key>q</key>\n<value>owls</value>\n</use>"),
        ("pairs", "<use>look<key>q</key>owls</value></use>"),
        ("pairs", "<use>look<key>q<value>owls</value></use>"),
        ("pairs", "<use>look q</key><value>owls</value></use>"),
        ("qwen35", tagged(q="owls").replace("</parameter>", "</q>")),
        ("qwen35", "<function=look><parameter=q>owls</q>"),
        *(
            ("qwen35", tagged(q="owls").replace(tag, f"{tag}\nNow this:"))
            for tag in ("<tool_call>", "<function=look>", "</parameter>")
        ),
    ],
)
def test_a_call_is_read_wherever_its_meaning_is_plain(template, text):
    assert read(template, text) == Reply(calls=[OWLS])


@pytest.mark.parametrize(
    ("template", "text", "arguments"),
    [
        ("qwen35", tagged(), {}),
        ("qwen35", "<function=look/>", {}),
        ("qwen35", "<tool_call>\n<function=look/>\n</tool_call>", {}),
        ("typed", '<calls><do name="look" /></calls>', {}),
        ("plain", "[TOOL_CALLS]look[ARGS]", {}),
        ("qwen35", tagged(q="a", x=1).replace("</parameter>", "</q>", 1), {"q": "a", "x": 1}),
        ("qwen35", tagged(q="a", x=1).replace("</parameter>\n", "", 1), {"q": "a", "x": 1}),
        ("qwen35", tagged(q="a", x=1).replace("r>", "r> and", 1), {"q": "a", "x": 1}),
        ("pairs", "<use>look<key>q</key><value>a<key>x</key><value>1</use>", {"q": "a", "x": 1}),
        ("qwen35", tagged(q="<q>a</q>").replace("</parameter>\n", ""), {"q": "<q>a</q>"}),
        ("qwen35", tagged(q="a <parameter=x> b</q>"), {"q": "a <parameter=x> b</q>"}),
        ("qwen35", tagged(q="</parameter> or </function>."), {"q": "</parameter> or </function>."}),
        ("qwen35", tagged(q=" 1\n", number=1), {"q": " 1\n", "number": 1}),
        ("qwen35", tagged(q="</parameter>.", maybe=12), {"q": "</parameter>.", "maybe": "12"}),
        ("qwen35", tagged(q="</function> <parameter=q>"), {"q": "</function> <parameter=q>"}),
        ("qwen35", tagged(maybe='"a"', either="True"), {"maybe": '"a"', "either": True}),
        ("qwen35", tagged(list=["1"], maybe=None, x=2), {"list": [1], "maybe": None, "x": 2}),
        ("qwen35", tagged(number="many"), {"number": "many"}),
        (
            "qwen35",
            tagged(q="a", number=1).replace("</parameter>\n", "", 1),
            {"q": "a", "number": 1},
        ),
        (
            "qwen3",
            '{"name": "look", "arguments": {"q": 1.0, "number": "2", "inner": "{\\"id\\": 3}"}}',
            {"q": "1.0", "number": 2, "inner": {"id": "3"}},
        ),
        (
            "qwen3",
            '{"name": "look", "arguments": {"q": "\n</tool_call> a "b" \\ud83e\\udd89 \\d"}}',
            {"q": '\n</tool_call> a "b" 🦉 \\d'},
        ),
        (
            "gemma4",
            '<|tool_call>call:look{a b:[-1.5e1,{c:null}], d:<|"|>e:"{\\<|"|>,"g":"h:"}<tool_call|>',
            {"a b": [-15, {"c": None}], "d": 'e:"{\\', "g": "h:"},
        ),
        ("typed", '<do name="look"><arg name="maybe" raw="True">null</arg>', {"maybe": "null"}),
        ("qwen35", tagged(list="[1, 2"), {"list": [1, 2]}),
        ("qwen35", tagged(list="[1] or 2"), {"list": "[1] or 2"}),
        ("gemma4", 'call:look{q:a, b<|"|>,number:5}', {"q": "a, b", "number": 5}),
        ("gemma4", 'call:look{q:a,maybe:<|"|>b<|"|>}', {"q": "a", "maybe": "b"}),
        ("gemma4", 'call:look{q:<|"|>f("{}")}<tool_call|>', {"q": 'f("{}")'}),
        (
            "qwen3",
            '{"name": "look", "arguments": {"q": "f("a", {"b": "c"})", "number": 1}}',
            {"q": 'f("a", {"b": "c"})', "number": 1},
        ),
    ],
)
def test_arguments_are_typed_by_the_schema(template, text, arguments):
    assert read(template, text) == Reply(calls=[("look", arguments)])


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("qwen3", " \n<thin and a <think>late\n</think>\n <tool_cal \n"),
        ("qwen3", "Put it between `<tool_call>` and `</tool_call>`, or end with <tool_call>"),
        ("qwen3", '<tool_call>{"name": "look", "arguments": {...}}</tool_call> is the form.'),
        ("qwen3", f"You would send {JSON_CALL} to it."),
        ("qwen3", '{"name": "look", "description": "Looks.", "parameters": {"type": "object"}}'),
        ("qwen3", "<tool_call>" + "[" * 500),
        ("qwen3", '<tool_call>{"a": ' + "[" * 500),
        ("qwen35", "Write <function=look> and then <parameter=q>."),
        ("qwen3", "End it with </tool_call>"),
        ("qwen3", "<tool_call>\nwhat\n</tool_call>"),
        ("llama3", '{"name": "Alice"}'),
        ("python", "look(q='owls') is how"),
        ("pairs", "look"),
        ("qwen3", '<tools>{"name": "look", "description": "Looks.", "parameters": {}}</tools>'),
        ("gemma4", "I would call:look{q:1} for it."),
    ],
    ids=lambda text: text[:20],
)
def test_whatever_is_no_call_is_content_unchanged(template, text):
    assert read(template, text) == read(template, text, tools={}) == Reply(content=text)


@pytest.mark.parametrize(
    ("template", "text", "expected"),
    [
        ("qwen35", TAGGED_CALL.replace("</function>", TAGGED_CALL), Reply(calls=[OWLS, OWLS])),
        (
            "qwen35",
            tagged(q="owls").replace("</parameter>\n", "") + "\nSo.",
            Reply("", "So.", [OWLS]),
        ),
        ("gemma4", 'So.\ncall:look{q:<|"|>owls<|"|>}<tool_call|>', Reply("", "So.", [OWLS])),
        ("qwen3", "So.\n</tool_call>", Reply(content="So.")),
        ("qwen3", "</tool_call>\nSo.</tool_call>", Reply(content="So.")),
        ("qwen35", f"{TAGGED_CALL}\nSo.\n</tool_call>", Reply("", "So.", [OWLS])),
        ("qwen35", f"<function=look/>{TAGGED_CALL}", Reply(calls=[("look", {}), OWLS])),
        ("ids", '[RUN]look[WITH][RUN]look[WITH]{"q": "owls"}', Reply(calls=[("look", {}), OWLS])),
        ("llama3", f"So.\n\n{JSON_CALL}", Reply("", "So.", [OWLS])),
        ("harmony", " to=functions.look<|message|>", Reply(calls=[("look", {})])),
        ("qwen3", "<think>Hm.</think>So.\n</think>\nYes", Reply("Hm.", "So.\nYes")),
        ("qwen3", "<think>Hm.</think>It is </think>\n", Reply("Hm.", "It is </think>\n")),
        ("gemma4", "<|channel><|channel>thought\n<channel|>Yes<channel|>", Reply("", "Yes")),
        ("gemma4", "thought\nHm.<channel|>Yes", Reply("Hm.", "Yes")),
        ("gemma4", "<|channel>Hm.<channel|>Yes<|channel>thought\nSo.", Reply("Hm.\nSo.", "Yes")),
        (
            "harmony",
            "<|channel|>analysis<|message|>Hm.<|channel|>final<|message|>Yes",
            Reply("Hm.", "Yes"),
        ),
        (
            "harmony",
            "<|channel|>commentary?<|channel|> analysis<|message|>Hm.<|end|>Yes",
            Reply("Hm.", "Yes"),
        ),
    ],
)
def test_a_missing_or_repeated_marker_leaves_none_in_the_reply(template, text, expected):
    assert read(template, text) == expected


@pytest.mark.parametrize(("template", "notes"), [("llama3", 1), ("qwen3", 0)])
def test_a_template_that_drops_the_text_beside_calls_is_noted_once(template, notes, caplog):
    history._warn_if_content_is_dropped.cache_clear()
    call = {"function": {"name": "look", "arguments": {}}}
    for _ in range(2):
        message = {"role": "assistant", "content": "So.", "tool_calls": [call]}
        history.recast([message], [], SOURCES[template])
    assert caplog.text.count("beside its calls") == notes


def test_content_that_a_grammar_holds_has_no_slips():
    text = '["<channel|>", "<|channel>"]'
    reader = Demands(schema={}).reader(Dialect.of(SOURCES["gemma4"]), "none")
    assert replies.read(reader, text) == Reply(content=text)


@settings(max_examples=40)
@given(st.lists(st.sampled_from([*"\"'\\{}[](),:=a \n", "</tool_call>", "look("])).map("".join))
def test_no_repair_changes_a_well_formed_string(value):
    arguments = {"q": value, "maybe": value}
    enveloped = json.dumps({"name": "look", "arguments": arguments})
    for template, text in (
        ("qwen3", f"<tool_call>{enveloped}</tool_call>"),
        ("python", f"<|py|>[look(q={value!r}, maybe={value!r})]<|yp|>"),
        ("gemma4", f'<|tool_call>call:look{{q:<|"|>{value}<|"|>,maybe:<|"|>{value}<|"|>}}'),
    ):
        assert read(template, text) == Reply(calls=[("look", arguments)])


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (LISTING, '<|tool_call_start|>[look(q="owls"), look(q="owls")]<|tool_call_end|>'),
        (
            LISTING.replace("List of tools", "<|tool_call|>"),
            f"<|tool_call|>[{JSON_CALL}, {JSON_CALL}]",
        ),
    ],
    ids=["LFM2", "Granite"],
)
def test_a_template_that_writes_no_calls_may_still_tell_the_models_notation(source, text):
    calls = [{"id": x, "function": {"name": "look", "arguments": OWLS[1]}} for x in "ab"]
    result, tools = {"role": "tool", "content": "Two"}, [{"function": {"name": "look"}}]
    chat = [{"role": "assistant", "content": "", "tool_calls": calls}, result]
    expected = [{"role": "assistant", "content": text}, result]
    assert history.recast(chat, tools, source) == (expected, tools)
    strict = Tool("look", Schema.of(SCHEMA), strict=True)
    for demands in Demands(tools=[strict]), Demands(tools=[strict], must_call=True):
        grammar = demands.grammar(Dialect.of(source), "none")
        assert rest_after(grammar, text) == ""
        assert rest_after(grammar, text.replace('"owls"', "[]")) is None
        assert replies.read(demands.reader(Dialect.of(source), "none"), text).calls == [OWLS] * 2


CALLS = {
    "qwen3": '<tool_call>\n{"name": "NAME", "arguments": {}}\n</tool_call>',
    "qwen35": "<tool_call>\n<function=NAME>\n</function>\n</tool_call>",
    "gemma4": "<|tool_call>call:NAME{}<tool_call|>",
    "python": "<|py|>[NAME()]<|yp|>",
    "llama3": '{"name": "NAME", "parameters": {}}',
}


@pytest.mark.parametrize("template", CALLS)
def test_a_call_of_a_tool_that_was_not_offered_is_content(template):
    shell, offered = (CALLS[template].replace("NAME", name) for name in ("shell", "look"))
    for text in shell, f"Well. {shell}\nDone.", shell.rpartition("<")[0]:
        assert read(template, text) == Reply(content=text)
    if template != "llama3":
        for text in shell + offered, offered + shell:
            assert read(template, text) == Reply(content=shell, calls=[("look", {})])


def test_a_call_within_the_arguments_of_another_is_only_text():
    text = tagged(q=CALLS["qwen3"].replace("NAME", "look") + ".").replace("=look", "=shell")
    assert read("qwen35", text) == Reply(content=text)
    assert read("qwen35", text[:50], cut=True) == Reply(content=text[:50])


@pytest.mark.parametrize(
    ("template", "text", "expected"),
    [
        ("qwen35", f"Hm.\n{tagged(q='owls')}", Reply("Hm.", "", [OWLS])),
        ("qwen35", f"Hm.\n{tagged(q='owls')}\nSo.</think>Yes", Reply("Hm.\nSo.", "Yes", [OWLS])),
        ("qwen35", f"{tagged(q='owls')}</think>{tagged(q='owls')}", Reply(calls=[OWLS])),
        ("qwen35", "<think>\nHm.\n</think>\n</think>\n\nYes", Reply("Hm.", "Yes")),
        ("qwen35", "Use <tool_call>?</think>No", Reply("Use <tool_call>?", "No")),
        ("qwen35", f"Is {tagged()} it?</think>No", Reply(f"Is {tagged()} it?", "No")),
        ("qwen35", f"So: {tagged()}\n{tagged(q='owls')}", Reply("So:", "", [("look", {}), OWLS])),
        ("qwen3", f"{JSON_CALL}</think>No", Reply(JSON_CALL, "No")),
        ("qwen3", f"</think>A\n{JSON_CALL}</tool_call>\nB", Reply("", "A\nB", [OWLS])),
    ],
)
def test_an_open_thought(template, text, expected):
    assert read(template, text, thinking=True) == expected


def test_a_reply_of_several_messages():
    start = "<|end|><|start|>assistant<|channel|>"
    text = f"<|channel|>analysis<|message|>Hm.{start}commentary<|message|>Wait.{start}"
    call = 'commentary to=functions.look<|message|>{"q": "owls"}'
    assert read("harmony", text + call) == Reply("Hm.", "Wait.", [OWLS])
    assert read("harmony", text + "final<|message|>Yes", tools={}) == Reply("Hm.", "Wait.\nYes")
    assert read("harmony", text + call.replace("look", "rm")).content == 'Wait.\n{"q": "owls"}'


def test_a_required_call_may_name_its_channel_first():
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    call = '<|channel|>commentary to=functions.look json<|message|>{"q": "owls"}'
    dialect = Dialect.of(SOURCES["harmony"])
    demands = Demands(tools=[*TOOLS.values()], must_call=True)
    for text in call, thought + call:
        assert rest_after(demands.grammar(dialect, "possible"), text) == ""
        assert replies.read(demands.reader(dialect, "possible"), text).calls == [OWLS]


def test_where_a_grammar_holds_the_calls_no_slip_gets_round_it():
    demands = Demands(tools=[Tool("look", Schema.of(SCHEMA), strict=True)])
    for thought, text, expected in [
        ("none", TAGGED_CALL, Reply(content=TAGGED_CALL)),
        ("open", tagged(), Reply(tagged())),
        ("possible", f"<think>{tagged(q='owls')}", Reply(calls=[OWLS])),
        ("none", tagged(q="owls"), Reply(calls=[OWLS])),
    ]:
        assert (
            replies.read(demands.reader(Dialect.of(SOURCES["qwen35"]), thought), text) == expected
        )


@pytest.mark.parametrize("template", ["qwen3", "qwen35"])
def test_arguments_come_as_they_are_written_and_a_limit_leaves_them_open(template):
    text = {"qwen3": f"<tool_call>{JSON_CALL}", "qwen35": TAGGED_CALL}[template].partition("ls")[0]
    reader = reader_of(template)
    assert reader.push(text).calls == [CallDelta(0, "look", '{"q": "ow')]
    assert reader.push("ls").calls == [CallDelta(0, None, "ls")]
    assert read(template, f"So. {text}", cut=True) == Reply("", "So.", [("look", '{"q": "ow')])
    assert read(template, "So. <tool_call>\n", cut=True) == Reply("", "So.")


@pytest.mark.parametrize(
    ("form", "thought"), [("none", ""), ("deepseek-legacy", "Hm.")], ids=["none", "legacy"]
)
def test_a_format_may_leave_the_thought_in_the_content(form, thought):
    expected = Reply(thought, "<think>\nHm.\n</think>\n\nYes")
    assert read("qwen3", expected.content, reasoning_format=form) == expected
    assert read("qwen35", expected.content[8:], reasoning_format=form, thinking=True) == expected


@pytest.mark.parametrize(
    ("prefill", "reply", "expected"),
    [
        ("Once ", "upon", Reply(content="upon")),
        ("Once", " upon", Reply(content=" upon")),
        ("a <tool", "box>", Reply(content="box>")),
        ("<", "b>", Reply(content="b>")),
        ("<think>\nHm, ", "so.</think> Yes", Reply("so.", "Yes")),
        ("<think>Hm.\n</th", "ink>Yes", Reply(content="Yes")),
        ('<tool_call>{"name": ', '"look"}</tool_call>Done', Reply("", "Done", [("look", {})])),
        (f"<tool_call>{JSON_CALL[:-5]}", JSON_CALL[-5:], Reply(calls=[OWLS])),
        ('<tool_call>{"name": ', '"g"}</tool_call>', Reply(content='"g"}</tool_call>')),
    ],
)
def test_a_reply_goes_on_from_its_prefill_and_does_not_repeat_it(prefill, reply, expected):
    reader = reader_of("qwen3")
    reader.resume(prefill)
    assert replies.read(reader.copy(), reply) == replies.read(reader, [reply]) == expected


@st.composite
def jumbles(draw):
    """Pieces of a dialect's own marks and calls, in any order."""
    template = draw(st.sampled_from(sorted(SOURCES)))
    dialect = Dialect.of(SOURCES[template])
    call = dialect.calls.example.replace("tool_name", "look").replace("parameter_name", "q")
    ends = st.integers(0, len(call))
    words = st.sampled_from(
        [
            *sorted(dialect.marks),
            *dialect.thought,
            call,
            JSON_CALL,
            "look",
            "```",
            *" \n\"'\\{}[(,:a1",
        ]
    )
    parts = words | ends.map(lambda at: call[:at]) | ends.map(lambda at: call[at:])
    return template, draw(st.lists(parts, max_size=8))


@settings(max_examples=100)
@given(jumbles(), st.booleans(), st.booleans())
def test_the_cuts_between_tokens_change_nothing(jumble, thinking, cut):
    template, pieces = jumble
    in_pieces = replies.read(reader_of(template, thinking=thinking), pieces, cut=cut)
    assert in_pieces == read(template, "".join(pieces), thinking=thinking, cut=cut)


@pytest.mark.parametrize(
    ("start", "piece"),
    [
        *(("", piece) for piece in ("<tool_call>", " ", '{"name"', "<function=")),
        ("<tool_call>\n<function=look>\n<parameter=q>", "</parameter> <"),
        ("<tool_call>\n<function=look>\n<parameter=list>", "[1, "),
        ('<tool_call>{"name": "shell", "arguments": {"a": "', '" "'),
    ],
)
def test_the_text_that_is_held_and_read_again_does_not_grow(start, piece, monkeypatch):
    feed, held = Stream.feed, []
    monkeypatch.setattr(
        Stream, "feed", lambda x, *a, **k: held.append(len(x.held)) or feed(x, *a, **k)
    )
    replies.read(reader_of("qwen35"), [start, *[piece] * 400])
    assert max(held[200:]) <= max(held[:200]) < 200
