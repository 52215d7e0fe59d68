"""Tools, and the notations in which models call them."""

import json
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from opdock_llm.chat.schemas import Schema
from opdock_llm.chat.skeletons import KEY, NAME


class Marks(NamedTuple):
    opening: str
    closing: str


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    strict: bool = False


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"JSON has no {text}")
    return number


JSON = json.JSONDecoder(strict=False, parse_float=_finite, parse_constant=_finite)
"""A decoder that takes raw newlines in strings, which models write, but no NaN or infinity."""


@dataclass(frozen=True, kw_only=True)
class Literals:
    """Arguments as one literal: JSON, an object with bare keys, or Python's keywords."""

    keywords: bool = False
    """Whether they are `(a=1)`, and not `{a: 1}`."""
    bare_keys: bool = False
    raw_quote: str = ""
    """A mark on both sides of each string, within which nothing is escaped."""
    pythonic: bool = False
    """Whether values may be written as Python prints them."""
    unescaped: bool = False
    """Whether the template puts a string between quotes as it is."""
    only_ascii: bool = False
    """Whether the template escapes all other characters, which llguidance's JSON cannot."""
    indented: bool = False
    sorted_keys: bool = False

    @property
    def is_json(self) -> bool:
        return not (self.bare_keys or self.raw_quote or self.pythonic or self.only_ascii)


@dataclass(frozen=True, kw_only=True)
class Tags:
    """Each argument between marks of its own, as in `<parameter=a>1</parameter>`."""

    opening: str
    """A skeleton with the key, and perhaps the value's type."""
    closing: str
    separator: str = ""
    type_names: tuple[tuple[str, str], ...] = ()
    """For each type of JSON Schema, the word in `opening` that stands for it."""
    quoted: bool = False
    """Whether strings are written as JSON too."""
    guard: Marks | None = None
    """The marks round a string that looks like markup, such as XML's CDATA."""
    item_key: str = ""
    """If lists and objects are tags within tags, the key of a list's items."""
    pythonic: bool = False
    sorted_keys: bool = False


@dataclass(frozen=True, kw_only=True)
class Notation:
    """Calls are `first` name `infix` arguments, then `between` name..., and at last `ending`."""

    first: str
    after_text: str
    """What takes the place of `first` when content precedes the calls."""
    infix: str = ""
    arguments: Literals | Tags = Literals()
    between: str | None = None
    """None if a message holds only one call."""
    ending: str = ""
    envelope: Marks | None = None
    """If name and arguments are members of one JSON object, the keys of the two."""
    example: str = ""
    """A call, for a system message that teaches the notation."""

    @property
    def skeletons(self) -> list[str]:
        own = self.arguments
        inner = [own.opening, own.closing] if isinstance(own, Tags) else [own.raw_quote]
        return [self.first, self.after_text, self.infix, self.between or "", self.ending, *inner]

    def head(self, start: str) -> str:
        """The skeleton of a call that begins with `start`, up to its arguments."""
        return start + NAME + self.infix


def _enveloped(opening: str, closing: str = "", example: str = "") -> Notation:
    start = opening + '{"name": "'
    return Notation(
        first=start,
        after_text=start,
        infix='", "arguments": ',
        between="}" + closing + "\n" + start,
        ending="}" + closing,
        envelope=Marks("name", "arguments"),
        example=example,
    )


TAUGHT = _enveloped(
    "<tool_call>\n",
    "\n</tool_call>",
    '<tool_call>\n{"name": "the tool\'s name", "arguments": {"a parameter": "its value"}}\n'
    "</tool_call>",
)
"""What a system message teaches a model whose template writes no calls."""

PYTHON_LIST = Notation(
    first="<|tool_call_start|>[",
    after_text="<|tool_call_start|>[",
    arguments=Literals(keywords=True, pythonic=True),
    between=", ",
    ending="]<|tool_call_end|>",
)
"""LFM2's."""

JSON_LIST = replace(_enveloped("<|tool_call|>["), between='}, {"name": "', ending="}]")
"""Granite 3's."""


def _named(opening: str, infix: str = "", closing: str = "", tags: Tags | None = None) -> Notation:
    return Notation(
        first=opening,
        after_text=opening,
        infix=infix,
        arguments=tags or Literals(),
        between=closing + opening,
        ending=closing,
    )


WIDESPREAD = (
    TAUGHT,
    _enveloped("[TOOL_CALLS]<|tool_call|>"),
    PYTHON_LIST,
    _named("[TOOL_CALLS]", "[ARGS]"),
    _named("<tool_call>", closing="</tool_call>"),
    _named(
        "<tool_call>\n<function=",
        ">",
        "\n</function>\n</tool_call>",
        Tags(opening=f"\n<parameter={KEY}>\n", closing="\n</parameter>"),
    ),
)
"""These are read from any model: some were trained on calls that their templates cannot write."""
