"""llama-server's flags for the sampler chain, the chat template and a GGUF's keys."""

import pytest

from opdock import InputError
from opdock_llm import Model
from opdock_llm.commands import run
from opdock_llm.commands.model_flags import ModelFlags
from opdock_llm.commands.reply_flags import TemplateFlags

from .serving.running import HELLO, in_process
from .test_environment import parsed

pytestmark = pytest.mark.usefixtures("needs_cpu")


@pytest.fixture
def settings_of(tiny_llama, monkeypatch):
    """Gives the settings with which `run` would generate."""

    def of(words):
        seen = {}
        monkeypatch.setattr(Model, "generate", lambda *_, **given: seen.update(given) or [])
        monkeypatch.setattr("sys.stdin", None)
        run(**parsed("run", str(tiny_llama()), *f"-dev cpu -t 1 -c 64 -p a {words}".split()))
        return seen

    return of


@pytest.mark.parametrize("words", ["--samplers TopK;dry;temp", "--sampler-seq kt"])
def test_a_sampler_that_is_not_named_is_off(settings_of, words):
    given = settings_of(f"{words} --temp 0.5 --ignore-eos")
    assert [given[x] for x in ("top_k", "top_p", "min_p", "temperature")] == [40, 1, 0, 0.5]
    assert set(given["logit_bias"].values()) == {-float("inf")}


def test_another_order_of_samplers_is_refused(settings_of):
    with pytest.raises(InputError, match=r"cannot change the order, which is top_p;temperature"):
        settings_of("--samplers temperature;top_p")


@pytest.mark.slow
def test_the_flags_are_a_servers_defaults(tiny_llama):
    flags = "--samplers", "top_k;temperature", "--ignore-eos", "--chat-template", "chatml"
    with in_process(tiny_llama(), "-dev", "cpu", "-t", 1, "--no-warmup", *flags) as server:
        props, body = server.ok("/props"), {"prompt": "a", "n_predict": 3}
        assert props["default_generation_settings"]["params"]["top_p"] == 1
        assert "<|im_start|>user" in server.ok("/apply-template", {"messages": HELLO})["prompt"]
        (end,) = server.ok("/tokenize", {"content": props["eos_token"]})["tokens"]
        body["logit_bias"] = [[end, 100]]
        usual = server.ok("/completion", body)
        own = server.ok("/completion", body | {"ignore_eos": False, "samplers": ["top_p"]})
    seen = [(x["stop_type"], x["generation_settings"]["top_p"]) for x in (usual, own)]
    assert seen == [("limit", 1), ("eos", 0.95)]


def test_a_template_and_its_variables_come_from_flags(tiny_llama):
    text = "{{ messages[0].content }} {{ reasoning_effort }}"
    text += " {{ preserve_thinking }} {{ clear_thinking }}"
    flags = TemplateFlags(chat_template=text, reasoning_effort="low", reasoning_preserve=True)
    with ModelFlags(model=str(tiny_llama()), device="cpu").plan() as planned:
        flags.read().apply(prompter := planned.prompter)
        spelled = b"".join(prompter.vocabulary.pieces[x] for x in prompter.chat(HELLO).tokens)
    assert spelled.endswith(b"hello low True False")
    with pytest.raises(InputError, match=r"--chat-template: .*syntax error"):
        TemplateFlags(chat_template="{{ messages }}{% if %}").read()


def planned_with(path, *overrides):
    with ModelFlags(model=str(path), device="cpu", override_kv=overrides).plan() as planned:
        return planned


def test_a_key_of_the_model_or_of_its_tokenizer_can_be_overridden(tiny_llama):
    path = tiny_llama()
    for adds in True, False:
        pairs = f"llama.context_length=int:96,tokenizer.ggml.add_bos_token=bool:{str(adds).lower()}"
        planned = planned_with(path, pairs, "tokenizer.ggml.bos_token_id=int:1")
        assert planned.parts.architecture.context_length == 96
        assert planned.prompter.vocabulary.bos.added == adds
    with pytest.warns(UserWarning, match=r"qwen3\.context_length has no effect"):
        planned_with(path, "qwen3.context_length=int:96")
    for wrong in "llama.context_length=str:96", "a=int:x", "a=bool:1", "a=list:1", "a":
        with pytest.raises(InputError, match=r"^--override-kv"):
            planned_with(path, wrong)
