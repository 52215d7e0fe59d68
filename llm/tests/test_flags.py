"""The flags that `run`, `plan` and `serve` share."""

import re
from pathlib import Path

import pytest
import typer

from opdock import InputError, OutOfMemoryError, cli
from opdock_llm import Model
from opdock_llm.commands import COMMANDS, serve
from opdock_llm.commands.model_flags import ModelFlags
from opdock_llm.commands.reply_flags import TemplateFlags

from .serving.running import in_process

pytestmark = pytest.mark.usefixtures("needs_cpu")

DOCS = Path(__file__).parents[2] / "docs"


def plan_of(path, **flags):
    with ModelFlags(model=str(path), **{"device": "cpu"} | flags).plan() as planned:
        return planned.plan


def options_of(command):
    (app := typer.Typer(add_completion=False)).command()(command)
    return [x for x in typer.main.get_command(app).params if x.opts[0].startswith("-")]


def test_a_flag_has_the_same_spellings_in_every_command():
    """But `--prompt` is a count in `bench`, where it has no `-p`."""
    spellings = {frozenset(x.opts) for command in COMMANDS for x in options_of(command)}
    names = [name for each in spellings - {frozenset({"--prompt"})} for name in each]
    assert sorted(names) == sorted(set(names))


def test_every_flag_has_help():
    assert all(x.help or x.hidden for command in COMMANDS for x in options_of(command))


def test_the_manual_has_every_flag():
    options = options_of(serve)
    pages = (DOCS / page for page in ("flags.md", "drafting.md", "sampling.md"))
    table = "".join(x.read_text("utf-8").split("\n## Flags")[1].split("\n## ")[0] for x in pages)
    rows = " ".join(re.findall(r"^\| ([^|]*)", table, re.MULTILINE))
    names = {name for x in options for name in (*x.opts, *x.secondary_opts)}
    assert set(re.findall(r"`(-[\w.-]+)", rows)) == names


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"draft_model": "d.gguf"}, "d.gguf: no such"),
        ({"draft_types": "draft-simple"}, "--spec-type draft-simple needs a drafter .* -md"),
        ({"draft_types": "ngram-mod,draft-eagle3"}, "--spec-type draft-eagle3 is not one of"),
        ({"draft_min": 5, "draft_max": 4}, r"n-min\) is 5, .*--spec-draft-n-max\), 4"),
        ({"draft_p_min": 1.5}, "--spec-draft-p-min.* from 0 to 1"),
        ({"gpu_layers": "most"}, "-ngl must be"),
        ({"k_type": "q5_1"}, "-ctk must be one of"),
        ({"model_flag": "other.gguf"}, "both name a model"),
        ({"parallel": 0}, "parallel must be"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(tiny_llama, flags, message):
    with pytest.raises(InputError, match=message):
        plan_of(tiny_llama(), **flags)


@pytest.mark.parametrize(
    ("free", "flags", "flag", "field"),
    [
        (8 << 20, {"context": 1 << 19}, "-c", "context"),
        (8 << 20, {"fit": "off"}, "-c", "context"),
        (8 << 20, {"state_budget": 64}, "--state-budget", "state_budget"),
        (300 << 10, {"chunk": 1, "parallel": 1}, "--quant", "quant"),
    ],
)
def test_a_refusal_names_a_flag_that_fits(tiny_llama, monkeypatch, free, flags, flag, field):
    monkeypatch.setattr("opdock.backend.MappedBuffer.host_memory", lambda: (1 << 30, free))
    path = tiny_llama({"context_length": 1 << 20})
    with pytest.raises(OutOfMemoryError, match=f"iB is free.*; {flag} .* would fit$") as caught:
        plan_of(path, **flags)
    value = str(caught.value).split()[-3]
    budget = plan_of(path, **flags | {field: int(value) if value.isdigit() else value}).model.budget
    assert budget.rooms.devices[0].model + budget.total <= free


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        (None, {}, "no such file"),
        ("{{ messages }}\n{% if %}", {}, r"t\.jinja: .* syntax error in line 2"),
        ("", {}, "no chat template"),
        ('{"messages": []}', {}, "no chat template"),
        ("<!DOCTYPE html>", {}, "web page"),
        ("", {"chat_template_kwargs": "{a: 1}"}, "is not JSON"),
        ("", {"chat_template_kwargs": "[]"}, "must be a JSON object"),
    ],
)
def test_a_bad_template_is_refused_before_any_model_loads(tmp_path, source, flags, message):
    if source is not None:
        (tmp_path / "t.jinja").write_text(source)
    with pytest.raises(InputError, match=message):
        TemplateFlags(chat_template_file=tmp_path / "t.jinja", **flags).read()


def test_a_template_may_come_in_its_settings_file(tmp_path):
    (tmp_path / "t.json").write_text('{"bos_token": "<s>", "chat_template": "{{ messages }}"}')
    assert TemplateFlags(chat_template_file=tmp_path / "t.json").read().source == "{{ messages }}"


@pytest.mark.parametrize(
    ("flags", "drafters"),
    [
        ({}, []),
        ({"draft_types": "ngram-map-k"}, ["Lookup"]),
        ({"draft_model": True}, ["DraftModel"]),
        ({"draft_model": True, "draft_types": "draft-simple, ngram-mod"}, ["Lookup", "DraftModel"]),
        ({"draft_model": True, "draft_types": "none"}, []),
    ],
)
def test_the_drafters_are_those_that_the_flags_name(tiny_llama, flags, drafters):
    path = str(tiny_llama())
    flags = {name: path if value is True else value for name, value in flags.items()}
    planned = ModelFlags(model=path, device="cpu", **flags).plan()
    with Model(planned) as model:
        speculator = model.engine._speculator
        assert [type(x).__name__ for x in (speculator.drafters if speculator else [])] == drafters
        assert bool(planned.plan.draft_model) == ("DraftModel" in drafters)


def test_no_prefill_reaches_the_template_of_a_model_that_has_none(tiny_llama):
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    with in_process(tiny_llama(), "-dev", "cpu", "--no-warmup", "--no-prefill-assistant") as server:
        new_turn, continued = (
            server.chat(chat, max_tokens=1, **fields)["usage"]["prompt_tokens"]
            for fields in ({}, {"continue_final_message": True})
        )
    assert new_turn - continued == len("<|im_end|>\n<|im_start|>assistant\n")


def test_run_takes_the_servers_flags(opdock, tiny_llama, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ raise_exception(messages[0].content ~ x) }}")
    flags = "-c", 64, "-fa", "on", "--chat-template-file", "t.jinja", "--chat-template-kwargs"
    result = opdock("run", "-m", tiny_llama(), *flags, '{"x": 1}', "-p", "-tb")
    assert result.stderr.endswith("refuses these messages: -tb1\n")


@pytest.mark.parametrize("columns", [30, 80])
def test_help_shows_whole_names(monkeypatch, capsys, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    for command in cli.application().commands.values():
        command.main(["--help"], standalone_mode=False)
        words = set(re.findall(r"[\w-]+", capsys.readouterr().out))
        for option in (x for x in command.params if x.opts[0].startswith("-") and not x.hidden):
            variables = [option.envvar] if isinstance(option.envvar, str) else option.envvar or []
            mentioned = re.findall(r"--[\w-]+", option.help or "")
            assert {*option.opts, *option.secondary_opts, *variables, *mentioned} <= words


def serve_with(*words):
    command = cli.application().commands["serve"]
    return command.make_context("serve", list(words)).params


def test_a_flag_may_have_underscores_and_a_value_keeps_its_own():
    flags = serve_with("--ctx_size", "64", "--alias", "--top_k", "--lora_scaled=a_b:1")
    assert (flags["context"], flags["alias"], *flags["lora_scaled"]) == (64, "--top_k", "a_b:1")


@pytest.mark.parametrize(
    ("words", "reason"),
    [("--context-shift", "never shifted"), ("--control-vector-layer-range 1 2", "no control vec")],
)
def test_a_refused_flag_gets_its_reason(words, reason):
    with pytest.raises(InputError, match=f"{words.split()[0]}: not supported: .*{reason}"):
        serve_with(*words.split())


@pytest.mark.slow
def test_no_flag_of_llama_servers_is_unknown(llama_cpp_source):
    readme = (llama_cpp_source / "tools/server/README.md").read_text("utf-8")
    usages = re.findall(r"^\| `(-[^`]*)` \|(?!.*has been removed)", readme, re.MULTILINE)
    theirs = set(re.findall(r"(?:^| )(--?[a-zA-Z][\w.-]*)", " ".join(usages)))
    ours = {name for x in options_of(serve) for name in (*x.opts, *x.secondary_opts)}
    assert theirs - ours == {"-h", "--help"}


def test_a_folder_of_models_is_for_the_router(tmp_path):
    (tmp_path / "a.gguf").touch()
    with pytest.raises(InputError, match=r"with --models-dir .*, or name one, such as .*a\.gguf"):
        serve(**serve_with(str(tmp_path)))
