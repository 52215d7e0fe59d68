"""Questions about a JSON schema, for the formats of tool calls. It may be malformed anywhere."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import unquote

_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}
_INDEX = re.compile("0|[1-9][0-9]{0,8}")
_MAX_HOPS = 16


@dataclass(frozen=True)
class Schema:
    keywords: dict[str, Any]
    root: dict[str, Any]
    """The whole schema, which its references point into."""

    @classmethod
    def of(cls, root: dict[str, Any]) -> Schema:
        return cls(root, root).part(root)

    def part(self, keywords: Any) -> Schema:
        """A schema within this one, or the one that it merely refers to."""
        for _ in range(_MAX_HOPS):
            if not isinstance(keywords, dict):
                return Schema({} if keywords is not False else {"enum": []}, self.root)
            merely_refers = keywords.keys() - _ANNOTATIONS == {"$ref"}
            if not merely_refers or not (found := resolve(self.root, str(keywords["$ref"]))):
                break
            keywords = found
        return Schema(keywords, self.root)

    def only(self, kind: str | None, *others: str) -> bool:
        """Whether it has this type, and restricts a value by no keyword but these."""
        used = self.keywords.keys() - _ANNOTATIONS
        return self.keywords.get("type") == kind and used <= {"type", *others}

    @cached_property
    def properties(self) -> dict[str, Schema]:
        listed = self.keywords.get("properties")
        return {k: self.part(x) for k, x in listed.items()} if isinstance(listed, dict) else {}

    @cached_property
    def required(self) -> set[str]:
        return {key for key in self._list("required") if isinstance(key, str)}

    @property
    def is_record(self) -> bool:
        """Whether it is an object of which nothing is asked but its properties."""
        return (
            self.only("object", "properties", "required", "additionalProperties")
            and (bool(self.properties) or not self.keywords.get("additionalProperties"))
            and self.required <= self.properties.keys()
        )

    @property
    def alternatives(self) -> list[Schema]:
        """The schemas of which a value must match one, if that is all that it asks."""
        if kinds := self._list("type"):
            return [self.part({**self.keywords, "type": kind}) for kind in kinds]
        return [self.part(each) for each in self._list("anyOf")] if self.only(None, "anyOf") else []

    @property
    def types(self) -> set[str]:
        """The types that it names, itself or in its alternatives."""
        options = [self, *map(self.part, self._list("oneOf")), *self.alternatives]
        return {kind for each in options if isinstance(kind := each.keywords.get("type"), str)}

    @property
    def choices(self) -> list[str]:
        """The strings to which it is limited, if that is all that it asks."""
        if not (self.only("string", "enum", "const") or self.only(None, "enum", "const")):
            return []
        listed = [self.keywords["const"]] if "const" in self.keywords else self._list("enum")
        return listed if all(isinstance(choice, str) for choice in listed) else []

    @property
    def is_text(self) -> bool:
        """Whether it takes strings alone, limited at most by their length or by a list."""
        return bool(self.choices) or self.only("string", "minLength", "maxLength")

    def standalone(self) -> dict[str, Any]:
        """This schema apart from its root, with references that still mean what they did."""
        own = {key: x for key, x in self.keywords.items() if key not in ("$defs", "definitions")}
        moved: dict[str, Any] = _rebased(own)
        return own if moved == own else moved | {"$defs": {"root": _rebased(self.root)}}

    def _list(self, keyword: str) -> list[Any]:
        listed = self.keywords.get(keyword)
        return listed if isinstance(listed, list) else []


def resolve(root: dict[str, Any], reference: str) -> Any:
    """What a JSON pointer such as `#/$defs/a` points to, or None."""
    start, *path = unquote(reference).split("/")
    found: Any = root if start == "#" else None
    for step in path:
        if isinstance(found, list) and _INDEX.fullmatch(step) and int(step) < len(found):
            found = found[int(step)]
        else:
            key = step.replace("~1", "/").replace("~0", "~")
            found = found.get(key) if isinstance(found, dict) else None
    return found


def _rebased(value: Any) -> Any:
    if isinstance(value, list):
        return [_rebased(item) for item in value]
    if not isinstance(value, dict):
        return value
    moved = {key: _rebased(item) for key, item in value.items()}
    if isinstance(reference := value.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = f"#/$defs/root{reference[1:]}"
    return moved
