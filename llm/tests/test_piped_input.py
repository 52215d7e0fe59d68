"""What `opdock run` gives the model of its standard input."""

import io
import itertools
import os
import subprocess
import sys
import threading

import pytest
import typer

from opdock import InputError, cli
from opdock_llm import Model

pytestmark = pytest.mark.usefixtures("needs_cpu")

NOTES = "Où est le café?\nThe dog is Biscuit.\n"
posix = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX's files")


class Pipe(io.RawIOBase):
    """Each read gives the next of its pieces."""

    def __init__(self, pieces):
        self._pieces = iter(pieces)

    def readable(self):
        return True

    def readinto(self, buffer):
        piece = next(self._pieces, b"")
        buffer[: len(piece)] = piece
        return len(piece)


def piped(pieces):
    """Standard input in a locale that would garble UTF-8."""
    return io.TextIOWrapper(io.BufferedReader(Pipe(pieces)), "latin-1")


@pytest.fixture
def prompts(tiny_llama, monkeypatch):
    """Runs the command in this process, and gives the prompts that reached the model."""
    path, seen = str(tiny_llama()), []
    monkeypatch.setattr(Model, "generate", lambda _, prompt, **__: seen.append(prompt) or ())

    def run(stdin, *words):
        monkeypatch.setattr(sys, "stdin", stdin)
        command = cli.application().commands["run"]
        command.invoke(command.make_context("run", [path, "--device", "cpu", *words]))
        return seen

    run.seen = seen
    return run


@pytest.mark.slow
def test_a_real_model_answers_from_piped_notes(opdock, smollm):
    words = "-p", "What is the dog called?", "--temp", 0, "-n", 12
    result = opdock("run", smollm, *words, stdin="My dog is called Biscuit.\n")
    assert "Biscuit" in result.stdout


@pytest.mark.parametrize(
    ("encoding", "line_end"),
    [
        ("utf-8", "\n"),
        ("utf-8", "\r"),
        ("utf-8-sig", "\r\n"),
        ("utf-16", "\r\n"),
        ("utf-16-be", "\n"),
        ("utf-32", "\n"),
    ],
)
def test_any_unicode_is_read_alike_even_a_byte_at_a_time(prompts, encoding, line_end):
    data = [bytes([byte]) for byte in NOTES.replace("\n", line_end).encode(encoding)]
    prompts(piped(data), "--raw", "-p", "Who?")
    assert prompts(piped(data)) == [f"{NOTES}\nWho?", *NOTES.splitlines()]


@pytest.mark.parametrize("words", [(), ("-p", "Who?")])
@pytest.mark.parametrize(
    "data", [NOTES.encode("cp1252"), b"caf\xc3", b"text\0\0\1", "Привет".encode("utf-16-le")]
)
def test_other_bytes_are_refused_with_the_encodings(prompts, data, words):
    with pytest.raises(InputError, match=r"standard input: .*UTF-8, UTF-16"):
        prompts(piped([data]), *words)
    assert not prompts.seen


@pytest.mark.parametrize("words", [(), ("-p", "Who?")])
def test_endless_input_is_refused(prompts, words):
    with pytest.raises(InputError, match="standard input exceeds the context"):
        prompts(piped(itertools.repeat(b"y" * 1000)), *words)


@posix
def test_input_with_no_text_leaves_the_prompt_alone(prompts):
    screen, terminal = os.openpty()
    for descriptor in terminal, os.open(os.devnull, os.O_RDONLY), os.open(os.devnull, os.O_WRONLY):
        with os.fdopen(descriptor) as stdin:
            prompts(stdin, "-p", "Who?")
    os.close(screen)
    prompts(piped([b"\r\n"]), "-p", "Who?")
    assert prompts(None, "-p", "Who?") == ["Who?"] * 5


@posix
def test_a_pause_in_a_non_blocking_pipe_is_not_its_end(prompts):
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    threading.Timer(1, lambda: (os.write(writer, b"late"), os.close(writer))).start()
    with os.fdopen(reader) as stdin:
        assert prompts(stdin, "-p", "Who?") == ["late\n\nWho?"]


def test_a_prompt_that_the_locale_could_not_decode(prompts):
    assert prompts(None, "-p", "café".encode().decode("ascii", "surrogateescape")) == ["café"]
    with pytest.raises(typer.BadParameter, match="UTF-8"):
        prompts(None, "-p", "café".encode("cp1252").decode("utf-8", "surrogateescape"))


def test_a_narrow_locale_loses_nothing_of_a_piped_reply(prompts, monkeypatch):
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    monkeypatch.setattr(Model, "generate", lambda *_, **__: ["東京"])
    monkeypatch.setattr(
        sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252", "replace")
    )
    prompts(None, "-p", "Where?")
    assert written.getvalue().decode().strip() == "東京"


def test_each_line_is_answered_before_the_next_is_read(prompts):
    def conversation():
        for count, line in enumerate([b"a\n", b"b\r", b"\nc\r\n"], 1):
            yield line
            assert len(prompts.seen) == count

    assert prompts(piped(conversation())) == ["a", "b", "c"]


def test_a_slow_writer_is_waited_for_with_a_note(tiny_llama):
    template = {"tokenizer.chat_template": "{{ raise_exception(messages[0].content) }}"}
    command = [sys.executable, "-m", "opdock", "run", tiny_llama(metadata=template), "-p", "Who?"]
    pipe = subprocess.PIPE
    with subprocess.Popen([*command, "-dev", "cpu"], stdin=pipe, stderr=pipe, text=True) as process:
        assert "waiting for the end of standard input" in process.stderr.readline()
        assert process.communicate("late")[1].endswith("late\n\nWho?\n")
