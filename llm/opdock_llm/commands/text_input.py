"""Text that a user gives a command: in a pipe, in a file or as an argument."""

import codecs
import contextlib
import errno
import json
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from io import BufferedIOBase, IncrementalNewlineDecoder
from pathlib import Path
from typing import cast

from typer import BadParameter

from opdock import InputError
from opdock_llm.commands.flags import note

_STDIN = "standard input"
_LINE_END = re.compile("\r\n?|\n")
_NOT_TEXT = re.compile("[\0\3-\6]")
"""No text has these, but UTF-16 in most alphabets does when it is read as UTF-8."""
_BOM = "\N{BYTE ORDER MARK}"
_MAX_PIPED_FILE = 16 << 20
_SILENCE_SECONDS = 3


def argument_text(value: str | None) -> str | None:
    """A callback for a flag's text. Python escapes the bytes that the locale cannot decode."""
    try:
        return value and value.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise BadParameter("this is not text in UTF-8 or in the locale's encoding") from None


def read_file(path: Path) -> str:
    """The text of a file, or of a pipe such as `<(command)`, with every line ended by LF."""
    from opdock_llm.files.disk import DiskFile

    if not path.is_fifo():
        return _normalized(DiskFile.at(path).read_text())
    with path.open("rb") as stream:
        return _whole(_decoded(stream, str(path)), _MAX_PIPED_FILE, f"{path} is too long")


def read_prompt(path: Path) -> str:
    """Any text in a file or a pipe. Its last line end is dropped, as in llama.cpp."""
    try:
        with path.open("rb") as stream:
            text = _whole(_decoded(stream, str(path)), _MAX_PIPED_FILE, f"{path} is too long")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    return text.removesuffix("\n")


@contextlib.contextmanager
def file_pieces(path: Path) -> Iterator[Iterator[str]]:
    """The text of a file or a pipe of any length, in pieces, with every line ended by LF."""
    try:
        stream = path.open("rb")
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    with stream:
        yield _normalized_pieces(_decoded(stream, str(path)))


def piped_text(limit: int) -> str:
    """All of standard input, or nothing if it is a terminal or is closed."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    # A slow writer looks like an idle one, and to give up on it would drop its text.
    advice = f"waiting for the end of {_STDIN}; if it has nothing for the model, add < /dev/null"
    reminder = threading.Timer(_SILENCE_SECONDS, note, [advice])
    reminder.start()
    try:
        return _whole(_piped(), limit, f"{_STDIN} exceeds the context")
    except OSError as error:
        if error.errno != errno.EBADF:  # `nohup` leaves it open, but only for writing.
            raise
        return ""
    finally:
        reminder.cancel()


def input_lines(limit: int) -> Iterator[str]:
    """Each line of standard input that is not blank, as soon as it has ended."""
    if sys.stdin is None:
        raise InputError(f"{_STDIN} is closed; give the prompt with -p")
    return filter(str.strip, _typed_lines() if sys.stdin.isatty() else _piped_lines(limit))


def _typed_lines() -> Iterator[str]:
    print("Type a message. Ctrl-D ends the chat.", file=sys.stderr)
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline()):
            return
        try:
            yield line.decode(sys.stdin.encoding).rstrip("\r\n")
        except UnicodeDecodeError:
            print(f"opdock: that line is not {sys.stdin.encoding} text", file=sys.stderr)


def _piped_lines(limit: int) -> Iterator[str]:
    # A TextIOWrapper would hold back a line that ends in CR, to see whether LF follows.
    unfinished = ""
    for piece in _piped():
        *lines, unfinished = _normalized(unfinished + piece).split("\n")
        yield from lines
        _check_length(unfinished, limit, f"a line of {_STDIN} exceeds the context")
    yield unfinished


def _piped() -> Iterator[str]:
    # A parent may have left the pipe non-blocking, and then a pause would read as its end.
    with contextlib.suppress(OSError, AttributeError):
        os.set_blocking(sys.stdin.fileno(), True)
    return _decoded(cast(BufferedIOBase, sys.stdin.buffer), _STDIN)


def _decoded(stream: BufferedIOBase, name: str) -> Iterator[str]:
    """A stream's text, in pieces as it arrives."""
    not_text = f"{name}: this is not text in UTF-8, UTF-16 or UTF-32"
    advice = "convert it, as with iconv, and give UTF-16 a byte order mark"
    # The encoding shows in four bytes, but the writer of a shorter line may be awaiting an answer.
    data = b""
    while len(data) < 4 and not data.endswith((b"\n", b"\r")) and (more := stream.read1()):
        data += more
    decoder = codecs.getincrementaldecoder(json.detect_encoding(data))()
    try:
        while data:
            if found := _NOT_TEXT.search(text := decoder.decode(data)):
                raise InputError(f"{not_text}, as it has {found[0]!r}; {advice}")
            yield text
            data = stream.read1()
        yield decoder.decode(b"", final=True)
    except UnicodeError:
        raise InputError(f"{not_text}; {advice}") from None


def _whole(pieces: Iterable[str], limit: int, problem: str) -> str:
    text = ""
    for piece in pieces:
        text += piece
        _check_length(text, limit, problem)
    return _normalized(text)


def _normalized(text: str) -> str:
    """With LF for every line end, and without the byte order marks of files joined by `cat`."""
    return _LINE_END.sub("\n", text.replace(_BOM, ""))


def _normalized_pieces(pieces: Iterable[str]) -> Iterator[str]:
    """As `_normalized`, for a text whose CR and LF may come in two pieces."""
    line_ends = IncrementalNewlineDecoder(None, translate=True)
    for piece in pieces:
        yield line_ends.decode(piece.replace(_BOM, ""))
    yield line_ends.decode("", final=True)


def _check_length(text: str, limit: int, problem: str) -> None:
    if len(text) > limit:
        raise InputError(f"{problem}: it has more than {limit:,} characters")
