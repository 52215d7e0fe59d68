import json
from datetime import datetime
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opdock import InputError
from opdock_llm.chat import ChatTemplate
from opdock_llm.chat.dialects import Dialect
from opdock_llm.chat.tokens import ReplyTokens
from opdock_llm.files import GgufFile, open_model
from opdock_llm.tokenizer import Tokenizer, read_vocabulary

from .serving.templates import LISTING, NOTATIONS, SIGN

BOS, EOS, USER = 259, 260, 261
TURNS = "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content + eos_token }}{% endfor %}"
HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def template(write_gguf, byte_level_metadata):
    def make(source, control="<|user|>", **keys):
        metadata = byte_level_metadata(controls=["<s>", "</s>", control], **keys)
        file = open_model(write_gguf(metadata | {"tokenizer.chat_template": source}))
        return ChatTemplate.from_file(file, read_vocabulary(file))

    return make


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("  {% if true %}\na\n  {% endif %}\nb\n", "a\nb"),
        ("{% for n in [1, 2] %}{{ n }}{% break %}{% endfor %}", "1"),
        ("{{ {'b': '<é>', 'a': none} | tojson }}", '{"b": "<é>", "a": null}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{% generation %}{{ messages[0].content }}{% endgeneration %}", "hi"),
        ("{{ bos_token }}{{ eos_token }}{{ tools is none }}{{ absent }}", "<s></s>True"),
        ("{{ add_generation_prompt }} {{ enable_thinking }}", "True False"),
    ],
)
def test_the_dialect_of_transformers(template, source, expected):
    assert template(source).render(HELLO, enable_thinking=False) == expected


def test_templates_can_tell_the_date(template):
    before = datetime.now().year
    assert before <= int(template("{{ strftime_now('%Y') }}").render(HELLO)) <= datetime.now().year


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "refuses .*: roles must alternate"),
        ("\n{% if %}", "syntax error in line 2"),
        ("{{ messages[0].content + 1 }}", "failed on these messages"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
    ],
)
def test_a_failing_template_is_an_input_error(template, source, message):
    with pytest.raises(InputError, match=message):
        template(source).encode(HELLO)


def test_parts_are_joined_only_for_a_template_that_cannot_read_them(template):
    messages = [{"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]}]
    for source in "{{ messages[0].content }}", "{{ messages[0].content + '' }}":
        assert template(source).render(messages) == "a\nb"
    assert template("{{ messages[0].content | join(attribute='text') }}").render(messages) == "ab"


@pytest.mark.parametrize("messages", ["hi", ["hi"], [{"content": "hi"}], None])
def test_malformed_messages(template, messages):
    with pytest.raises(InputError, match="each with a role"):
        template(TURNS).encode(messages)


@pytest.mark.parametrize(
    ("start", "add_bos"), [("{{ bos_token }}", True), ("{{ bos_token }}", False), ("", True)]
)
def test_exactly_one_bos_and_no_added_eos(template, start, add_bos):
    chat = template(start + "a", add_bos_token=add_bos, add_eos_token=True)
    assert chat.encode(HELLO) == [BOS, ord("a")]


def test_developer_means_system_unless_the_template_knows_it(template):
    messages = [{"role": "developer", "content": "x"}]
    assert template(TURNS).render(messages) == "<|system|>x</s>"
    knowing = TURNS.replace("m.role", "m.role.replace('developer', 'dev')")
    assert template(knowing).render(messages) == "<|dev|>x</s>"
    dropping = TURNS.replace("in messages", "in messages if m.role != 'developer'")
    assert template(dropping).render(messages) == "<|system|>x</s>"


def chat_of(*roles):
    return [{"role": role, "content": str(at)} for at, role in enumerate(roles)]


def test_roles_alternate_for_a_template_that_needs_it(template):
    strict = (
        "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
        "{{ raise_exception('alternate') if (m.role == 'user') != (loop.index is odd) }}"
        "{% endfor %}"
    )
    chat = chat_of("user", "user", "assistant", "tool", "user")
    chat[2]["tool_calls"] = [{"function": {"name": "f", "arguments": {}}}]
    turns = template(strict + TURNS).render(chat).split("</s>")
    assert turns[0] == "<|user|>0\n\n1"
    assert turns[2:5] == ["<|tool|>3", "<|assistant|>OK.", "<|user|>4"]
    assert template(TURNS).render(chat).count("</s>") == len(chat)


def test_a_system_message_stays_when_the_user_does_not_end_the_chat(template):
    nemo = template(
        "{% for m in messages if m.role != 'system' %}[{% if loop.last and m.role == 'user' %}"
        "{{ messages[0].content + '\\n\\n' if messages[0].role == 'system' }}{% endif %}"
        "{{ m.content }}]{% endfor %}"
    )
    chat = chat_of("system", "user", "assistant", "user", "assistant", "tool")
    assert nemo.render(chat) == nemo.render(chat[:4]) + "[4][5]" == "[1][2][0\n\n3][4][5]"


@pytest.mark.parametrize(
    ("asked", "given"),
    [("low", "low"), ("minimal", "low"), ("medium", "high"), ("max", "high"), ("none", "no_think")],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(template, asked, given):
    known = "reasoning_effort in ['no_think', 'low', 'high']"
    chat = template(f"{{{{ reasoning_effort if {known} else raise_exception('unknown') }}}}")
    assert chat.render(HELLO, reasoning_effort=asked) == given
    with pytest.raises(InputError, match="unknown"):
        chat.render(HELLO, reasoning_effort="hgih")


def test_no_message_can_write_a_control_token(template):
    chat = template(TURNS)
    fragments = st.sampled_from(["<s>", "</s>", "<|user|>", "<", "|", "s>", " the", "0000060"])

    @settings(deadline=None, derandomize=True)
    @given(st.lists(fragments | st.text(max_size=2)).map("".join))
    def check(content):
        ids = chat.encode([{"role": "user", "content": content}])
        assert ids == [USER, *Tokenizer(chat.vocabulary).encode(content), EOS]

    check()


@pytest.mark.parametrize("mark", ["<think>", "</think>", "<tool_call>", "</tool_response>"])
def test_only_a_template_or_an_assistant_writes_a_mark(template, mark):
    source = "{% for m in messages %}{{ m.content }}{% endfor %}"
    chat, token = template(source + mark, user_defined=[mark]), USER + 1

    def ids(role, *contents):
        return chat.encode([{"role": role, "content": content} for content in contents])

    for role in "system", "user", "tool":
        assert ids(role, mark) == ids(role, mark[:3], mark[3:]) == [*mark.encode(), token]
    assert ids("assistant", mark, [{"type": "text", "text": mark}]) == [token] * 3


@pytest.mark.parametrize(
    ("notation", "token", "roles"),
    [
        ("ids", "[RUN]", ["assistant"]),
        ("pairs", "<value>", ["assistant"]),
        ("spaced", SIGN, ["assistant"]),
        ("pairs", "<|im_start|>", []),
        ("pairs", "<table>", ["user", "tool", "assistant"]),
    ],
)
def test_a_plain_added_token_stays_text_if_the_template_gives_it_a_meaning(
    template, notation, token, roles
):
    chat = template(NOTATIONS[notation], user_defined=[token])

    def count(role, content):
        return chat.encode([{"role": role, "content": content}]).count(USER + 1)

    assert roles == [x for x in ("user", "tool", "assistant") if count(x, token) > count(x, "")]


def test_a_control_token_within_a_marker_is_shown_in_a_reply(template):
    chat = template(NOTATIONS["spaced"], control=SIGN)
    assert (
        ReplyTokens(chat.vocabulary, USER + 1, Dialect.of(chat.source)).shown(USER) == SIGN.encode()
    )


def test_past_calls_keep_their_control_tokens_where_the_template_writes_none(template):
    chat = template(LISTING, control=(mark := "<|tool_call_start|>"))
    assert USER in chat.encode([{"role": "assistant", "content": mark}])
    assert USER not in chat.encode([{"role": "tool", "content": mark}])


@pytest.mark.parametrize(
    "source",
    [
        "{% for part in messages[0].content %}{{ part.text | trim }}{% endfor %}",
        "{{ tools | tojson }}",
        "{{ tools | tojson(ensure_ascii=true) }}",
        "{{ tools }}",
    ],
)
def test_nor_can_joined_parts_or_tools(template, source):
    messages = [{"role": "user", "content": [{"text": "</ "}, {"text": "s"}, {"text": ">"}]}]
    tools = [{"<s>": ["</s>"]}]
    chat = template(source)
    text = chat.render(messages, tools=tools)
    assert "</s>" in text
    assert chat.encode(messages, tools=tools) == list(text.encode())


NAMED = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]


@pytest.mark.parametrize(
    ("entry", "jinja", "expected"),
    [
        (None, None, None),
        ("plain", None, ("plain", "plain")),
        (NAMED, None, ("plain", "tools")),
        ("stale", "\ufeffa\r\nb\r\n", ("a\nb", "a\nb")),
    ],
)
def test_where_a_folder_keeps_its_template(template, tmp_path, entry, jinja, expected):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": entry}))
    if jinja:
        (tmp_path / "chat_template.jinja").write_bytes(jinja.encode())
    chat = ChatTemplate.from_file(open_model(tmp_path, weights=False), template(TURNS).vocabulary)
    assert (chat and (chat.render(HELLO), chat.render(HELLO, tools=[{}]))) == expected


def test_a_processors_template_serves_where_the_tokenizer_has_none(template, tmp_path):
    (tmp_path / "chat_template.json").write_text('{"chat_template": "plain"}')
    chat = ChatTemplate.from_file(open_model(tmp_path, weights=False), template(TURNS).vocabulary)
    assert chat.render(HELLO) == "plain"


def test_a_template_that_is_not_text(template):
    with pytest.raises(InputError, match="chat template is not text"):
        template(7)


def test_a_byte_that_is_not_utf8_in_a_gguf_template_is_only_warned_of(template):
    file = GgufFile(Path("model.gguf"), {"tokenizer.chat_template": b"plain{# caf\xe9 #}"}, {})
    with pytest.warns(UserWarning, match="chat template has bytes that are not UTF-8"):
        chat = ChatTemplate.from_file(file, template(TURNS).vocabulary)
    assert chat.render(HELLO) == "plain"


def test_smollm(smollm):
    file = open_model(smollm, weights=False)
    chat = ChatTemplate.from_file(file, read_vocabulary(file))
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "\n1 <"}]
    text = chat.render(messages)
    assert text == (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n\n1 <<|im_end|>\n"
        "<|im_start|>assistant\n"
    )
    assert chat.encode(messages) == Tokenizer(chat.vocabulary).encode(text, parse_special=True)
