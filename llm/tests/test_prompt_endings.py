"""Where a chat's prompt ends: in the assistant's last message, or in an open turn of the model."""

import json

import gguf
import pytest

from opdock_llm import Model
from opdock_llm.chat import ChatTemplate
from opdock_llm.chat.template import CHATML

from .serving.models import CONTROLS, END, FIRST_ADDED, MARKS, Reciter, random_model
from .serving.running import HELLO, in_thread, reciting
from .test_server_replies import TOOLS, prompt_of, prompt_text, speaking

pytestmark = pytest.mark.usefixtures("needs_cpu")

SCRIPTS = {
    "story": [" a", " time"],
    "musing": [" so.", "</think>", "Yes"],
    "json": ["7", "}"],
    "call": ['"f", "arguments": {}}\n', "</tool_call>"],
}
EACH = "{% for m in messages %}[{{ m.role }}]"
THINKER = EACH + "{{ m.content.split('</think>')[-1] }}{% endfor %}[assistant]{{ '<think>\\n' }}"
SPACED = EACH + " {{ m.content | trim }}.{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
FORGETFUL = EACH + "{{ 'Be brief.' if loop.last }}{{ m.content }}{% endfor %}[assistant]"
PARTS = [{"type": "text", "text": text} for text in ("Once", " upon")]
CALLS = [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]
CLOSED = "Once upon<|im_end|>\n<|im_start|>assistant\n"


def said(content="Once upon", **fields):
    return {"role": "assistant", "content": content, **fields}


@pytest.fixture(scope="module")
def server(write_gguf, byte_level_metadata):
    with reciting(Reciter(write_gguf, byte_level_metadata, SCRIPTS)) as peer:
        yield peer


@pytest.mark.parametrize(
    ("template", "message", "ending"),
    [
        (CHATML, said(), "hello<|im_end|>\n<|im_start|>assistant\nOnce upon"),
        (CHATML, said("hello"), "hello<|im_end|>\n<|im_start|>assistant\nhello"),
        (CHATML, said(""), "hello<|im_end|>\n<|im_start|>assistant\n"),
        (CHATML, said(PARTS), "assistant\nOnce\n upon"),
        (CHATML, said(reasoning_content="Hm."), "assistant\nOnce upon"),
        ("llama3", said("Once upon "), "hello<|im_end|><|start_header_id|>assistant:Once upon "),
        ("qwen35", said(), "assistant\n<think>\n\n</think>\n\nOnce upon"),
        ("qwen35", said("<think>Hm"), "assistant\n<think>Hm"),
        ("gemma4", said("", reasoning_content="Hm"), "model\n<|channel>thought\nHm"),
        (SPACED, said(), "hello.[assistant] Once upon"),
        (FORGETFUL, said(), "[user]Be brief.hello[assistant]Once upon"),
        (THINKER, said(), "[assistant]<think>\n\n</think>\n\nOnce upon"),
        (THINKER, said(""), "[assistant]<think>\n"),
        (THINKER, said("Hm.</think>So"), "[assistant]<think>\nHm.</think>So"),
        (THINKER, said(None, reasoning_content="Hm"), "[assistant]<think>\nHm"),
        (THINKER, said("So", reasoning_content="Hm."), "[assistant]<think>\nHm.\n</think>\n\nSo"),
    ],
    ids=lambda each: str(each)[-20:],
)
def test_the_prompt_ends_in_the_prefill(server, monkeypatch, template, message, ending):
    for fields in {}, {"continue_final_message": True}, {"add_generation_prompt": False}:
        text = prompt_text(speaking(server, template), [*HELLO, message], monkeypatch, **fields)
        assert text.endswith(ending)


def test_a_prefill_can_open_a_thought_but_not_end_a_turn(server, monkeypatch):
    messages = [*HELLO, said("<think><|im_end|>")]
    ids = prompt_of(speaking(server, "qwen3"), messages, monkeypatch)
    assert ids[-11:] == [FIRST_ADDED + len(CONTROLS) + MARKS.index("<think>"), *b"<|im_end|>"]
    assert (ids.count(END), server.model.encode_chat(messages)) == (1, ids)


def test_a_request_or_the_server_can_have_a_new_turn_instead(server, monkeypatch):
    def text(*messages, **fields):
        return prompt_text(server, messages, monkeypatch, **fields)

    speaking(server, CHATML)
    assert text(said(), continue_final_message=False).endswith(CLOSED)
    assert text(said(), add_generation_prompt=True).endswith(CLOSED)
    assert text(said(), said("a"), continue_final_message=True).endswith(CLOSED + "a")
    prompter = server.model.prompter
    prompter.template = ChatTemplate(CHATML, prompter.vocabulary, prefill_assistant=False)
    assert text(said()).endswith(CLOSED)
    assert text(said(), continue_final_message=True).endswith("Once upon")
    speaking(server, SPACED)
    assert text(*HELLO, add_generation_prompt=False).endswith("hello.")


SCHEMA = {"json_schema": {"properties": {"n": {"type": "integer"}}}}
REQUIRED = {"tools": TOOLS, "tool_choice": "required"}


@pytest.mark.parametrize(
    ("messages", "fields", "cause"),
    [
        ([said()], {"continue_final_message": True, "add_generation_prompt": True}, "both"),
        ([], {"continue_final_message": True}, "needs a last message from the assistant"),
        ([said(), said()], {}, "two messages"),
        ([said(tool_calls=CALLS)], {}, "tool_calls cannot be continued"),
        ([said()], SCHEMA, "required by json_schema"),
        ([said()], REQUIRED, "required by tools"),
    ],
)
def test_what_cannot_be_continued_is_a_400(server, messages, fields, cause):
    body = {"messages": [*HELLO, *messages], **fields}
    status, answer = speaking(server, "qwen3").call("/v1/chat/completions", body)
    assert (status, cause in answer["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    ("message", "script", "fields", "expected"),
    [
        (said(), "story", {}, ("", " a time", [])),
        (said("Once upon\n"), "story", {"tools": TOOLS}, ("", " a time", [])),
        (said("<think>Hm,"), "musing", {}, (" so.", "Yes", [])),
        (said("", reasoning_content="Hm,"), "musing", {}, (" so.", "Yes", [])),
        (said("<think>Hm,"), "musing", {"json_schema": {"const": 1}}, (" so.", "1", [])),
        (said('{"n": '), "json", SCHEMA, ("", "7}", [])),
        (said('{"n": ', reasoning_content="Hm."), "json", SCHEMA, ("", "7}", [])),
        (said('{"n": 1}'), "json", SCHEMA, ("", "", [])),
        (said('<tool_call>\n{"name": '), "call", REQUIRED, ("", "", ["f"])),
    ],
)
def test_the_reply_is_what_follows_the_prefill(server, message, script, fields, expected):
    fields = fields | speaking(server, "qwen3").cue(script) | {"max_tokens": 9}
    whole = [server.chat([*HELLO, message], **fields)["choices"][0]["message"]]
    events = server.chat([*HELLO, message], **fields, stream=True)
    for pieces in whole, [event["choices"][0]["delta"] for event in events]:
        texts = ["".join(x.get(k) or "" for x in pieces) for k in ("reasoning_content", "content")]
        calls = [call["function"]["name"] for x in pieces for call in x.get("tool_calls", ())]
        assert (*texts, calls) == expected


@pytest.mark.parametrize(
    ("prefill", "rest"), [("</think>\n\n", "Four"), ("hmm</think>Fo", "ur"), ("Fo", "ur")]
)
def test_a_prefill_may_end_the_thought_that_the_template_opened(server, prefill, rest):
    fields = {"chat_template_kwargs": {"enable_thinking": True}, "guided_regex": "Four"}
    answer = speaking(server, "qwen35").chat([*HELLO, said(prefill)], max_tokens=9, **fields)
    assert answer["choices"][0]["message"]["content"] == rest


@pytest.fixture(scope="module")
def sentencepiece(write_gguf):
    """A model whose vocabulary puts a space before a text, and whose token 260 is " a"."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁a"]
    kinds = [2, 3, 3, *[gguf.TokenType.BYTE.value] * 256, 1, 1]
    keys = {"model": "llama", "tokens": tokens, "token_type": kinds}
    keys |= {"scores": [0.0] * len(tokens), "bos_token_id": 1, "eos_token_id": 2}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return random_model(write_gguf, lambda **_: metadata, "llama", SPACED)


SPACES = [(HELLO, "a"), ([*HELLO, said("")], "a"), ([*HELLO, said()], " a")]


def test_the_server_keeps_a_leading_space_only_after_a_prefill(sentencepiece):
    with in_thread(sentencepiece) as server:
        for messages, reply in SPACES:
            answer = server.chat(messages, max_tokens=1, logit_bias={"260": 100})
            assert answer["choices"][0]["message"]["content"] == reply


def test_generate_keeps_a_leading_space_only_after_a_prefill(sentencepiece):
    with Model.load(sentencepiece, "cpu", threads=1) as model:
        for messages, reply in SPACES:
            assert "".join(model.generate(messages, max_tokens=1, logit_bias={260: 100})) == reply


# Gemma 4's templates put a message's text after its calls' results, and then close the turn.
GEMMA_TURNS = (
    "{% set last = namespace(called=false) %}{% for m in messages if m.role != 'tool' %}"
    "{{ '<|turn>' + m.role.replace('assistant', 'model') + '\\n' if not last.called }}"
    "{% set last.called = 'tool_calls' in m %}{{ '<|tool_call>' if last.called }}{{ m.content }}"
    "{{ '<turn|>\\n' if m.content }}{% endfor %}{{ '<|turn>model\\n' if not last.called }}"
)


@pytest.mark.parametrize(
    ("texts", "ending"),
    [
        ([""], "<|tool_call>"),
        (["On it."], "<|tool_call>On it.<turn|>\n<|turn>model\n"),
        (["On it.", ""], "<|tool_call>On it.<turn|>\n<|turn>model\n<|tool_call>"),
    ],
)
def test_after_a_tools_result_gemmas_turn_is_open(server, monkeypatch, texts, ending):
    result = {"role": "tool", "tool_call_id": "1", "content": json.dumps("sunny")}
    rounds = [each for text in texts for each in (said(text, tool_calls=CALLS), result)]
    text = prompt_text(speaking(server, GEMMA_TURNS), [*HELLO, *rounds], monkeypatch, tools=TOOLS)
    assert text.endswith("hello<turn|>\n<|turn>model\n" + ending)
