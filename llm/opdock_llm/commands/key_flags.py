"""The flags that give the server its API keys. No message may show a key."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from opdock import InputError
from opdock_llm.commands.groups import comma_list
from opdock_llm.commands.text_input import read_file
from opdock_llm.commands.variables import cumulative


@dataclass(frozen=True)
class KeyFlags:
    api_key: Annotated[
        list[str] | None,
        cumulative(
            envvar="LLAMA_API_KEY", metavar="KEYS", help="Requests must have one of these keys."
        ),
    ] = None
    api_key_file: Annotated[
        list[str] | None,
        cumulative(
            envvar="LLAMA_ARG_API_KEY_FILE",
            metavar="FILE",
            help="More keys, one on each line. A line that starts with # is a comment.",
        ),
    ] = None

    def read(self) -> list[str]:
        """The keys of every flag, variable and file together, as in llama-server."""
        listed = (key for keys in self.api_key or () for key in comma_list("--api-key", keys))
        return [*listed, *(key for name in self.api_key_file or () for key in _keys_in(name))]


def _keys_in(name: str) -> list[str]:
    if not name:
        raise InputError("--api-key-file is empty, and must name a file")
    keys = []
    for number, line in enumerate(map(str.strip, read_file(Path(name)).split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        if not line.isprintable():
            raise InputError(f"{name}: the key in line {number} has an unprintable character")
        keys.append(line)
    if not keys:
        raise InputError(f"{name}: there is no API key in this file")
    return keys
