"""llama-server's environment variables: those that flags read, and those that stop a start."""

import re
from pathlib import Path

import pytest
import typer

from opdock import InputError, cli
from opdock_llm.commands import COMMANDS, run, serve
from opdock_llm.commands.flags import variables_of
from opdock_llm.commands.unsupported import MODEL_RULES, SERVER_RULES, check_variables

from .serving.running import in_process

pytestmark = pytest.mark.usefixtures("needs_cpu")


@pytest.fixture
def set_variables(monkeypatch):
    """Sets `LLAMA_ARG_` variables, named without that prefix."""

    def set_all(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"LLAMA_ARG_{name}", str(value))

    return set_all


def parsed(command, *words):
    """The values that a command would be called with."""
    return cli.application().commands[command].make_context(command, list(words)).params


@pytest.mark.parametrize(
    ("variable", "flag", "value", "other"),
    [
        ("MODEL", "-m", "a", "b"),
        ("THREADS", "-t", "3", "2"),
        ("DEVICE", "-dev", "CUDA0", "none"),
        ("N_GPU_LAYERS", "-ngl", "all", "0"),
        ("CTX_SIZE", "-c", "512", "0"),
        ("N_PARALLEL", "-np", "2", "8"),
        ("BATCH", "-b", "64", "32"),
        ("UBATCH", "-ub", "64", "32"),
        ("CACHE_TYPE_K", "-ctk", "q8_0", "f16"),
        ("N_CPU_MOE", "-ncmoe", "3", "0"),
        ("ROPE_SCALING_TYPE", "--rope-scaling", "yarn", "none"),
        ("OVERRIDE_TENSOR", "-ot", "a=CPU,b=CUDA0", "c=CPU"),
        ("FIT", "-fit", "disabled", "on"),
        ("TOP_K", "--top-k", "1", "40"),
        ("TEMPERATURE", "--temp", "0", "0.8"),
        ("SPEC_DRAFT_MODEL", "-md", "a", "b"),
        ("MODEL_DRAFT", "-md", "a", "b"),
        ("DRAFT_MAX", "--spec-draft-n-max", "3", "16"),
        ("CHAT_TEMPLATE_FILE", "--chat-template-file", "a:b c", "d"),
        ("ALIAS", "-a", "a,b c", "d"),
        ("N_PREDICT", "--n-predict", "9", "-1"),
        ("PORT", "--port", "0", "8080"),
    ],
)
def test_a_variable_is_its_flag_unless_that_is_given(set_variables, variable, flag, value, other):
    expected, overridden = parsed("serve", flag, value), parsed("serve", flag, other)
    set_variables(**{variable: value})
    assert parsed("serve") == expected
    assert parsed("serve", flag, other) == overridden != expected


@pytest.mark.parametrize(
    ("variables", "words", "field", "expected"),
    [
        ({"CACHE_PROMPT": "disabled"}, [], "cache_prompt", False),
        ({"CACHE_PROMPT": "enabled"}, [], "cache_prompt", True),
        ({"CACHE_PROMPT": "1", "NO_CACHE_PROMPT": "0"}, [], "cache_prompt", False),
        ({"NO_CACHE_PROMPT": "1"}, ["--cache-prompt"], "cache_prompt", True),
        ({"NO_PREFILL_ASSISTANT": ""}, [], "prefill_assistant", False),
        ({"WEBUI": "0"}, [], "chat_page", False),
        ({"NO_WEBUI": "1"}, [], "chat_page", False),
        ({"CHAT_TEMPLATE": "chatml"}, ["--chat-template-file", "a"], "chat_template", None),
        ({}, [], "reasoning_preserve", None),
        ({"REASONING_PRESERVE": "0"}, [], "reasoning_preserve", False),
        ({"CPU_MOE": "1"}, [], "cpu_moe", True),
        ({"ROPE_SCALE": "2"}, ["--rope-freq-scale", "4"], "rope_scale", None),
        ({"MLOCK": "on"}, [], "mlock", True),
        ({"MMPROJ_AUTO": "false"}, [], "use_mmproj", False),
        ({"NO_MMPROJ": "1"}, [], "use_mmproj", False),
        ({"NO_MMPROJ": "0"}, [], "use_mmproj", True),
        ({"CTX_SIZE": ""}, [], "context", 0),
        ({"MODEL": "a"}, ["b"], "model_flag", None),
        ({"CACHE_TYPE_V": "q4_0"}, ["--kv-type", "f32"], "v_type", None),
    ],
)
def test_switches_and_overlapping_flags(set_variables, variables, words, field, expected):
    set_variables(**variables)
    assert parsed("serve", *words)[field] == expected


def test_a_bad_value_is_refused_with_its_variable(set_variables, refused, tiny_llama):
    assert "LLAMA_ARG_N_GPU_LAYERS" in refused("plan", tiny_llama(), LLAMA_ARG_N_GPU_LAYERS="most")
    set_variables(CACHE_PROMPT="maybe", THREADS="many")
    with pytest.raises(InputError, match="LLAMA_ARG_CACHE_PROMPT must be one of"):
        parsed("serve", "-t", "1")
    with pytest.raises(typer.BadParameter) as caught:
        parsed("bench")
    assert "LLAMA_ARG_THREADS" in caught.value.format_message()


@pytest.mark.parametrize(
    "setting",
    [
        *("SSL_KEY=k.pem", "TLS_CERT_FILE=c.pem", "API_PREFIX=/llm", "CORS_ORIGINS=localhost"),
        *("API_KEY=hunter2", "API_KEY=", "APIKEYS=hunter2", "NO_CORS_CREDENTIALS=1", "TOOLS=all"),
        *("ENDPOINT_METRICS=0", "HF_OFFLINE=1", "CHAT_TEMPLATES=chatml", "LORA=l.gguf"),
        *("ROPE_SCALING=yarn", "REASONING_BUDGET=0"),
    ],
)
def test_a_variable_that_cannot_be_ignored_stops_the_server(set_variables, setting):
    name, value = setting.split("=")
    set_variables(**{name: value})
    with pytest.raises(InputError, match=f"^LLAMA_ARG_{name} is set, but is not supp") as caught:
        serve(**parsed("serve", "absent.gguf", "--port", "0"))
    assert "hunter2" not in str(caught.value)


def test_a_variable_for_a_download_yields_only_to_a_typed_model(set_variables):
    set_variables(MODEL_URL="http://localhost/m.gguf", MODEL="other.gguf", PORT=0)
    for words in ["absent.gguf"], ["-m", "absent.gguf"], []:
        with pytest.raises(InputError, match="no such file" if words else "MODEL_URL is set"):
            serve(**parsed("serve", *words))


def test_a_misnamed_key_file_stops_the_server(refused):
    message = refused("serve", "absent.gguf", "--port", 0, LLAMA_API_KEY_FILE="keys")
    assert "LLAMA_API_KEY_FILE is set" in message


def test_harmless_variables_stop_nothing(set_variables, monkeypatch):
    harmless = {"ENDPOINT_METRICS": 1, "AGENT": "off", "SSL_KEY": ""}
    harmless |= {"FLASH_ATTN": "on", "LOG_FILE": 1, "UI_MCP_PROXY": 0, "JINJA": 1, "NUMA": "x"}
    set_variables(**harmless, HOST="127.0.0.1", NO_PREFILL_ASSISTANT=1)
    monkeypatch.setenv("LLAMA_CLOUD_API_KEY", "another program's")
    unread = check_variables(serve, SERVER_RULES + MODEL_RULES)
    assert unread == sorted(f"LLAMA_ARG_{name}" for name in harmless)


def test_run_reads_its_variables_and_not_the_servers(
    set_variables, tiny_llama, capsys, monkeypatch
):
    set_variables(MODEL=tiny_llama(), DEVICE="cpu", N_PREDICT=0, PORT="x", SSL_KEY_FILE="k.pem")
    monkeypatch.setattr("sys.stdin", None)
    run(**parsed("run", "-p", "hello"))
    assert capsys.readouterr() == ("\n", "")
    set_variables(CONTEXT_SHIFT=1)
    with pytest.raises(InputError, match="LLAMA_ARG_CONTEXT_SHIFT is set"):
        run(**parsed("run", "-p", "hello"))


def test_a_server_is_set_up_by_variables_alone(set_variables, tiny_llama, tmp_path):
    (keys := tmp_path / "keys").write_text("one\n")
    set_variables(MODEL=tiny_llama(), DEVICE="cpu", ALIAS="mine", API_KEY_FILE=keys, NUMA="x")
    set_variables(N_PREDICT=3)
    with in_process("--no-warmup", key="two") as server:
        answers = (server.complete(ignore_eos=True, max_tokens=x) for x in (None, 2, 5))
        assert [answer["usage"]["completion_tokens"] for answer in answers] == [3, 2, 5]
        assert server.call("/models", headers={})[0] == 401
        assert server.call("/models", headers={"X-Api-Key": "one"})[1]["data"][0]["id"] == "mine"
        assert "LLAMA_ARG_NUMA: no effect" in server.log


def test_the_manual_has_every_variable():
    pages = (
        Path(__file__).parents[2] / "docs" / page
        for page in ("flags.md", "drafting.md", "sampling.md")
    )
    manual = set(re.findall(r"`([A-Z_]+)`", "".join(x.read_text("utf-8") for x in pages)))
    names = {name for command in COMMANDS for name in variables_of(command)}
    assert {re.sub("^LLAMA_ARG_(NO_)?", "", name) for name in names} <= manual
