"""The flag that overrides the keys of a GGUF file."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

from opdock import InputError
from opdock_llm.commands.flags import FlagGroup, flag, quoted_lists

_OVERRIDE = re.compile(r"([^=]+)=(\w+):(.*)", re.DOTALL)
_TYPES: dict[str, Callable[[str], Any]] = {
    "int": int,
    "float": float,
    "bool": {"true": True, "false": False}.__getitem__,
    "str": str,
}


class MetadataFlags(FlagGroup, title="Model"):
    override_kv: list[str] | None = flag("--override-kv KEY=TYPE:VALUE")
    """Set a GGUF key. TYPE is int, float, bool or str. A comma list, and repeatable."""

    def metadata(self) -> dict[str, Any]:
        return dict(map(_pair, quoted_lists("--override-kv", self.override_kv)))


def _pair(entry: str) -> tuple[str, Any]:
    with contextlib.suppress(KeyError, ValueError):
        if found := _OVERRIDE.fullmatch(entry):
            return found[1], _TYPES[found[2]](found[3])
    form = "KEY=TYPE:VALUE, with a value of the type int, float, bool or str"
    raise InputError(f"--override-kv takes {form}, not {entry!r:.80}")
