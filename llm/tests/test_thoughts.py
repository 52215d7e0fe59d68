"""A thought's budget and format, stop strings beside it, and grammars after it."""

import numpy as np
import pytest

from opdock import cli
from opdock_llm import Drafting, Model
from opdock_llm.chat import ChatTemplate
from opdock_llm.chat.gbnf import Gbnf
from opdock_llm.chat.shaping import Shaping
from opdock_llm.engine.sampler import Sampler
from opdock_llm.engine.sampling import Sampling

from .serving.models import Reciter
from .serving.running import HELLO, reciting
from .serving.templates import HARMONY, TEMPLATES
from .test_server_replies import TOOLS, prompt_text, speaking

pytestmark = pytest.mark.usefixtures("needs_cpu")

CHANNELS = "<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|return|>", "<|call|>"
SCRIPTS = {
    "long": ["<think>", "a", "b", b"\xe4", b"\xb8", b"\x96", "c", "</think>", "Done"],
    "stop": ["<think>", "The END\n", "</think>", "\n\nFour. E", "ND rest"],
    "call": ["<tool_call>", '\n{"name": "f", "arguments": {"a": "x END', ' y"}}\n', "</tool_call>"],
    "channels": [
        *("<|channel|>", "analysis", "<|message|>", "Hm", ".", "<|end|>", "<|start|>", "assistant"),
        *("<|channel|>", "final", "<|message|>", "Yes", "<|return|>", "More"),
    ],
}
DIGIT = 'root ::= "7"'


@pytest.fixture(scope="module")
def reciter(write_gguf, byte_level_metadata):
    return Reciter(write_gguf, byte_level_metadata, SCRIPTS, controls=CHANNELS)


@pytest.fixture(scope="module")
def server(reciter):
    with reciting(reciter) as peer:
        yield peer


def said(server, script, template="qwen3", **fields):
    """The thought and the content, which must be the same streamed as whole."""
    fields = speaking(server, template).cue(script) | {"max_tokens": 30} | fields
    whole = [server.chat(**fields)["choices"][0]["message"]]
    deltas = [event["choices"][0]["delta"] for event in server.chat(**fields, stream=True)]
    texts = [
        tuple("".join(x.get(key) or "" for x in pieces) for key in ("reasoning_content", "content"))
        for pieces in (whole, deltas)
    ]
    assert texts[0] == texts[1]
    return texts[0]


@pytest.mark.parametrize(
    ("fields", "thought"),
    [
        ({"reasoning_budget_tokens": 0}, ""),
        ({"thinking_budget_tokens": 2}, "ab"),
        ({"thinking_token_budget": 3}, "ab世"),
        ({"reasoning_budget_tokens": 1, "reasoning_budget_message": " So."}, "a So."),
        ({"reasoning_budget_tokens": 50, "reasoning_budget_message": " So."}, "ab世c"),
        ({"reasoning_budget_tokens": -1}, "ab世c"),
    ],
)
def test_a_thought_is_closed_at_its_budget_and_the_answer_follows(server, fields, thought):
    assert said(server, "long", grammar=DIGIT, **fields) == (thought, "7")


def test_a_budget_needs_no_grammar_and_counts_a_thought_that_the_prompt_opens(server):
    fields = {"reasoning_effort": "high", "reasoning_budget_tokens": 0, "max_tokens": 5}
    fields |= {"logit_bias": {str(ord("z")): 100}, "reasoning_budget_message": "!"}
    assert said(server, "long", "qwen35", **fields | {"max_tokens": 7}) == ("!", "zz")


def test_anthropics_budget_is_the_same_one(server):
    body = {"messages": HELLO, "max_tokens": 20, "grammar": DIGIT, "temperature": 0}
    body |= speaking(server, "qwen3").cue("long")
    answer = server.ok("/v1/messages", body | {"thinking": {"type": "enabled", "budget_tokens": 2}})
    assert [x.get("thinking") or x["text"] for x in answer["content"]] == ["ab", "7"]


def test_a_budget_holds_with_drafts_and_in_python(reciter):
    settings = {"logit_bias": {reciter.token("long", 0): 50}, "temperature": 0, "max_tokens": 20}
    with Model.load(reciter.path, "cpu", threads=1, drafting=Drafting(model=reciter.path)) as model:
        model.prompter.template = ChatTemplate(TEMPLATES["qwen3"], model.prompter.vocabulary)
        reply = model.generate("a", reasoning_budget=2, grammar=DIGIT, **settings)
        assert "".join(reply).split() == ["<think>ab", "</think>", "7"]
        assert model.engine.drafted


def test_a_sampler_that_is_rewound_closes_the_thought_at_the_same_place(server, reciter):
    prompter = speaking(server, "qwen3").model.prompter
    shaping = Shaping(reasoning_budget=2, grammar=Gbnf.parse(DIGIT))
    form = prompter.chat_form(prompter.chat(HELLO), shaping)
    sampler = Sampler(Sampling(temperature=0), constraint=form.constraint)
    rows = np.eye(server.model.vocab_size, dtype=np.float32)[reciter.token("long", 0) :][:6]
    reply = [sampler(row) for row in rows]
    assert b"".join(map(form.tokens.shown, reply)) == b"<think>ab\n</think>\n"
    for kept in range(len(reply)):
        sampler.rewind(sampler.rng_state(), reply[:kept])
        assert [sampler(row) for row in rows[kept:]] == reply[kept:]


def test_the_end_of_a_message_is_not_always_the_end_of_the_reply(server):
    assert said(server, "channels", HARMONY) == ("Hm.", "Yes")
    assert said(server, "channels", HARMONY, grammar=DIGIT, reasoning_budget_tokens=1) == (
        "Hm",
        "7",
    )


def test_a_stop_string_sees_only_the_content_unless_it_names_a_mark(server):
    assert said(server, "stop", stop=["END", "\n"]) == ("The END", "Four. ")
    assert said(server, "stop", stop="</think>") == ("The END", "")
    assert said(server, "channels", HARMONY, stop=["a", "s"]) == ("Hm.", "Ye")
    answer = speaking(server, "qwen3").chat(tools=TOOLS, stop=["END", "\n"], **server.cue("call"))
    (call,) = answer["choices"][0]["message"]["tool_calls"]
    assert call["function"]["arguments"] == '{"a": "x END y"}'


def test_a_request_chooses_where_the_thought_goes(server):
    assert said(server, "long", reasoning_format="none") == ("", "<think>ab世c</think>Done")


def test_each_spelling_of_a_grammar_holds_a_completion(server):
    for fields in (
        {"grammar": DIGIT},
        {"guided_grammar": DIGIT},
        {"structured_outputs": {"grammar": DIGIT}},
    ):
        assert server.complete(**fields)["choices"][0]["text"] == "7"
    assert server.ok("/completion", {"prompt": "a", "grammar": DIGIT})["content"] == "7"


def test_the_longest_chain_of_rules_does_not_overflow_the_stack(server):
    chain = "".join(f'r{n} ::= ("a" ("a" | r{n + 1}))\n' for n in range(832))
    for last in '"7"', '"7" root':
        grammar = f"root ::= r0\n{chain}r832 ::= {last}"
        assert "".join(server.model.generate("a", grammar=grammar, raw=True, max_tokens=1)) == "a"


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": "Hm."},
        {"thinking": "Hm."},
        {"reasoning_text": "Hm."},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "Hm.", "signature": ""}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_past_thought_reaches_the_template_under_any_name(server, monkeypatch, fields):
    messages = [*HELLO, {"role": "assistant", "content": "Yes", **fields}, *HELLO]
    assert "analysis<|message|>Hm.<|end|>" in prompt_text(
        speaking(server, HARMONY), messages, monkeypatch
    )


def test_a_past_reply_with_its_headers_is_split_for_the_template(server, monkeypatch):
    text = "".join(SCRIPTS["channels"][:-2])
    messages = [*HELLO, {"role": "assistant", "content": text}, *HELLO]
    assert f"assistant{text}<|end|>" in prompt_text(
        speaking(server, HARMONY), messages, monkeypatch
    )


def test_the_flags_shape_a_reply_on_the_command_line(reciter, tmp_path, capsys, monkeypatch):
    (tmp_path / "template").write_text(TEMPLATES["qwen35"])
    (tmp_path / "grammar").write_text(DIGIT)
    monkeypatch.setattr("opdock_llm.commands.running.piped_text", lambda limit: "")
    files = "--chat-template-file", tmp_path / "template", "--grammar-file", tmp_path / "grammar"
    thinking = "-rea", "on", "--reasoning-budget", "0", "--reasoning-budget-message", "So."
    arguments = reciter.path, "-p", "a", "-t", 1, "--temp", 0, *files, *thinking
    command = cli.application().commands["run"]
    command.invoke(command.make_context("run", list(map(str, arguments))))
    assert capsys.readouterr().out.split() == ["So.", "</think>", "7"]
