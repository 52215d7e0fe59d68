"""The INI of `--models-preset`.

It is llama-server's dialect, and not `configparser`'s: keys may precede the first section, an
indent continues nothing, and a comment needs no space before it.
"""

import os
import re
from typing import NamedTuple

from opdock import InputError
from opdock_llm.server.errors import log

SHARED = "*"
"""The section whose keys are for every model."""
UNNAMED = "default"
"""The section of the keys that precede any header."""

_HEADER = re.compile(r"\[([^]]*)\]\s*(?:[;#].*)?")
_QUOTED = re.compile(r"""(?:"([^"]*)"|'([^']*)'|“([^”]*)”)\s*(?:[;#].*)?""")
_UNTIL_COMMENT = re.compile(r'(?:"(?:[^"\\]|\\.)*+"|[^;#])*+')
"""A comment cannot start within a string, such as those of a JSON value."""
_SPACED_COMMENT = re.compile(r"\s[;#]")
_KEY = re.compile(r"-{0,2}([A-Za-z_][\w.-]*)")
_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f]")
_LONGEST_LINE = 1 << 14


class Pair(NamedTuple):
    key: str
    value: str
    where: str
    """The file, the line, the section and the key, for a message."""
    comment: str = ""
    """What follows a value that has no quotes, with any space before its `;` or `#`."""


def parse(text: str, file: str) -> dict[str, list[Pair]]:
    """The keys of each section, in the file's order."""
    sections, section = dict[str, list[Pair]](), UNNAMED
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        place = f"{file}, line {number}"
        if not line or line.startswith((";", "#")):
            continue
        if len(line) > _LONGEST_LINE or _CONTROL.search(line):
            limits = f"at most {_LONGEST_LINE:,} characters, and no control character"
            raise InputError(f"{place}: a line may have {limits}")
        if (header := _HEADER.fullmatch(line)) and header[1].strip():
            if (section := header[1].strip()) in sections:
                log.warning("note: %s: this [%s] replaces the earlier one", place, section)
            sections[section] = []
            continue
        name, equals, rest = line.partition("=")
        if not (equals and (key := _KEY.fullmatch(name.strip()))):
            # The line may hold an API key, so the message leaves it out.
            raise InputError(f"{place}: in [{section}], expected `key = value` or a `[section]`")
        value, comment = _value(key[1], rest.strip())
        pair = Pair(key[1], value, f"{place}: [{section}] {key[1]}", comment)
        if pair.key.lower() != "version":
            sections.setdefault(section, []).append(pair)
        elif pair.value != "1":
            raise InputError(f"{place}: the version is {pair.value!r:.20}, and only 1 can be read")
    return sections


def _value(key: str, text: str) -> tuple[str, str]:
    """The value, and the comment that ends it if no quote does."""
    if quoted := _QUOTED.fullmatch(text):
        return "".join(quoted.groups("")), ""
    value = _SPACED_COMMENT.split(text, maxsplit=1)[0].rstrip()
    has_own_marks = key.lower() == "samplers" or os.path.lexists(value)
    if not has_own_marks and (found := _UNTIL_COMMENT.match(text)):
        value = found[0].rstrip()
    return value, text.removeprefix(value)
