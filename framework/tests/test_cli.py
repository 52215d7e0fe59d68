"""The shell of the `opdock` command: what it loads, completes and refuses from plugins."""

import re

import pytest

GREETER = '''
import opdock

def greet(loudly: bool = False) -> None:
    """Say hello."""

opdock_commands = opdock.hookimpl(lambda: [greet])
'''
HEAVY = {
    *("PIL", "fastapi", "gguf", "huggingface_hub", "hypothesis", "jinja2", "llguidance"),
    *("pydantic", "rich", "safetensors", "tokenizers", "uvicorn"),
    *("opdock_conformance.checker", "opdock_llm.architectures", "opdock_llm.engine.engine"),
}


@pytest.mark.parametrize("arguments", ["--help", "--version", "devices", "devices --json"])
def test_a_quick_command_imports_nothing_heavy(opdock, arguments):
    done = opdock(*arguments.split(), PYTHONPROFILEIMPORTTIME="1")
    assert done.returncode == 0
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "opdock_conformance.commands" in imported
    assert not imported & HEAVY


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("gre", ["greet"]),
        ("greet --lo", ["--loudly"]),
        ("conform --profile ", ["quick", "standard", "deep"]),
        ("serve --cache-ra", ["--cache-ram"]),
    ],
)
def test_the_shell_completes_the_plugins_commands(opdock, install, typed, offered):
    install("greeter", GREETER)
    at = str(typed.count(" ") + 1)
    done = opdock(_OPDOCK_COMPLETE="complete_bash", COMP_WORDS=f"opdock {typed}", COMP_CWORD=at)
    assert (done.stdout.split(), done.stderr) == (offered, "")


def test_help_shows_no_value_for_a_switch(opdock):
    shown = opdock("devices", "--help").stdout
    assert re.search(r"--json +Print JSON", shown)
    assert re.search(r"--help +Show", shown)


def test_a_plugin_cannot_replace_a_command(opdock, install):
    install("greeter", GREETER.replace("greet", "devices"))
    assert "is broken: there is already a command named 'devices'" in opdock("devices").stdout


def test_a_message_cannot_control_the_terminal(refused, install):
    source = "import opdock\ndef odd():\n    raise opdock.InputError('a\\x1b[2Jb')\n"
    install("odd", source + "opdock_commands = opdock.hookimpl(lambda: [odd])")
    assert refused("odd") == "opdock: a\\x1b[2Jb\n"
