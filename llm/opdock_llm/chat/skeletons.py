"""Skeletons: what a template writes round a probe's values, with holes where those stood.

A *marker* is a tag such as `<tool_call>` or `[ARGS]`, or the start of one that has attributes.
Skeletons are compared by *atoms*, so that no marker or word is ever cut in two.
"""

import re
from collections.abc import Iterable
from itertools import takewhile

NAME, KEY, TYPE, ID, NUMBER = HOLES = "\ue000", "\ue001", "\ue002", "\ue003", "\ue004"

_HOLES = "".join(HOLES)
_SPACED_NAME = r"(?:(?<=\N{FULLWIDTH VERTICAL LINE}) \w{1,32})?"  # DeepSeek's tags may have one.
MARKER = re.compile(rf"""<[^<>\s="'{_HOLES}]{{2,64}}{_SPACED_NAME}>?|\[/?[A-Z][A-Z_ ]{{1,64}}\]""")
_ATOM = re.compile(rf"</{KEY}>|{MARKER.pattern}|\w+|.", re.DOTALL)


def atoms(text: str) -> list[str]:
    return _ATOM.findall(text)


def markers(*texts: str) -> list[str]:
    return [marker for text in texts for marker in MARKER.findall(text)]


def common_start(*texts: str) -> str:
    return "".join(_shared(map(atoms, texts)))


def common_end(*texts: str) -> str:
    return "".join(reversed(_shared(atoms(text)[::-1] for text in texts)))


def _shared(lists: Iterable[list[str]]) -> list[str]:
    return [x[0] for x in takewhile(lambda x: len(set(x)) == 1, zip(*lists, strict=False))]


def through_marker(text: str) -> str:
    """The text up to the end of its first marker, or all of it if it has none."""
    return text[: found.end()] if (found := MARKER.search(text)) else text


def units(text: str) -> tuple[str, list[tuple[str, str]]]:
    """The text before the first marker, and each marker with the text after it, all stripped."""
    lead, *rest = re.split(f"({MARKER.pattern})", text)
    return lead.strip(), [
        (x, after.strip()) for x, after in zip(rest[::2], rest[1::2], strict=True)
    ]


def distinct(texts: Iterable[str]) -> list[str]:
    """The texts that are not blank, each once, and the longest first."""
    return sorted(dict.fromkeys(filter(str.strip, texts)), key=len, reverse=True)
