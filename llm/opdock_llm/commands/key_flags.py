"""The flags that give the server its API keys. No message may show a key."""

import os
from pathlib import Path

from opdock import InputError
from opdock_llm.commands.flags import FlagGroup, comma_list, flag
from opdock_llm.commands.text_input import read_file

_KEYS, _FILE = "LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE"


class KeyFlags(FlagGroup):
    # Typer would let a flag replace its variable, but in llama-server all keys count.
    api_key: list[str] | None = flag("--api-key KEYS", env=_KEYS, envvar=None)
    """Requests must have one of these keys."""
    api_key_file: list[str] | None = flag("--api-key-file FILE", env=_FILE, envvar=None)
    """More keys, one on each line. A line that starts with # is a comment."""

    def read(self) -> list[str]:
        """The keys of every flag, variable and file together."""
        keys = comma_list(_KEYS, os.environ[_KEYS]) if os.environ.get(_KEYS) else []
        keys += (key for each in self.api_key or () for key in comma_list("--api-key", each))
        keys += _keys_in(os.environ[_FILE]) if os.environ.get(_FILE) else []
        keys += (key for name in self.api_key_file or () for key in _keys_in(name))
        if not keys and (empty := sorted({_KEYS, _FILE} & os.environ.keys())):
            raise InputError(f"{empty[0]} is empty; give a key, or unset it for an open server")
        return keys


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
