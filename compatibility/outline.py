"""The snapshot's form: a promise on each line, and those about it indented below."""

import textwrap
from collections.abc import Iterable
from typing import TypeAlias

Outline: TypeAlias = dict[str, "Outline"]

_INDENT = "  "


def leaves(lines: Iterable[str]) -> Outline:
    return {line: {} for line in lines}


def render(outline: Outline) -> str:
    return "".join(
        f"{line}\n{textwrap.indent(render(below), _INDENT)}" for line, below in outline.items()
    )


def parse(text: str) -> Outline:
    levels: list[Outline] = [{}]
    for line in text.splitlines():
        depth = (len(line) - len(line.lstrip())) // len(_INDENT)
        levels[depth + 1 :] = [levels[depth].setdefault(line.strip(), {})]
    return levels[0]
