"""`opdock run`'s flags for its prompts, and llama.cpp's short spellings."""

import io

import pytest

from opdock import InputError, cli
from opdock_llm import Model
from opdock_llm.commands import run

from .serving.running import in_process
from .test_environment import parsed

pytestmark = pytest.mark.usefixtures("needs_cpu")


@pytest.fixture
def chats(tiny_llama, tmp_path, monkeypatch):
    """Runs a command line, and gives the chats that the model was asked to answer."""
    path = tiny_llama(metadata={"tokenizer.chat_template": "{{ messages }}"})
    monkeypatch.chdir(tmp_path)

    def of(*words, piped=""):
        seen = []
        monkeypatch.setattr(Model, "generate", lambda _, chat, **__: seen.append(chat) or ["ok"])
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped.encode())))
        run(**parsed("run", str(path), "-dev", "cpu", "-t", "1", *words))
        return [[f"{x['role']}: {x['content']}" for x in chat] for chat in seen]

    return of


def test_a_system_prompt_starts_every_turn(chats):
    first, second = chats("-sys", "Be brief.", piped="a\nb\n")
    assert first == ["system: Be brief.", "user: a"]
    assert second == [*first, "assistant: ok", "user: b"]


def test_prompts_come_from_files(chats, tmp_path):
    (tmp_path / "system").write_text("Sois bref, é.\r\n", "utf-16")
    (tmp_path / "page").write_text("<!DOCTYPE html>\\n\n")
    assert chats("-sysf", "system", "-f", "page") == [
        ["system: Sois bref, é.", "user: <!DOCTYPE html>\\n"]
    ]
    assert chats("-f", "system", "-p", "c", piped="a\n") == [["user: a\n\nSois bref, é.\n\nc"]]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-f absent", "cannot read absent: No such file"),
        ("-f /dev/zero", "this is not text"),
        ("-sys a -sysf b", "give one"),
        ("-sys a --raw", "--raw skips"),
        ("-sys a", "needs a chat template"),
    ],
)
def test_a_prompt_that_cannot_be_used_is_refused(tiny_llama, words, message):
    with pytest.raises(InputError, match=message):
        run(**parsed("run", str(tiny_llama()), "-dev", "cpu", *words.split()))


def test_a_seed_repeats_a_reply_and_minus_one_does_not(tiny_llama, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    words = f"{tiny_llama()} -dev cpu -t 1 -c 64 -n -1 -p hello --temp 9 --top-k 0 --min-p 0 -s"
    replies = []
    for seed in "7", "7", "-1", "-1":
        run(**parsed("run", *words.split(), seed))
        replies.append(capsys.readouterr().out)
    assert replies[0] == replies[1] != replies[2] != replies[3]


@pytest.mark.slow
def test_a_servers_seed_is_the_default_of_its_requests(tiny_llama):
    with in_process(tiny_llama(), "-dev", "cpu", "-t", 1, "-s", 7, "-n", -2) as server:
        fields = {"temperature": 9, "max_tokens": 20, "ignore_eos": True}
        default, same, new = (server.complete(seed=x, **fields)["choices"] for x in (None, 7, -1))
    assert default == same != new


@pytest.mark.parametrize("words", [[], ["devices"], ["run"]])
def test_h_is_help(capsys, words):
    assert cli.application().main([*words, "-h"], "opdock", standalone_mode=False) == 0
    assert " ".join(["Usage: opdock", *words]) in capsys.readouterr().out
