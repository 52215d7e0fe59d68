"""Questions about a JSON schema, for the formats of tool calls. It may be malformed anywhere."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import unquote

_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}
_ANNOTATIONS |= {"$comment", "deprecated", "example", "nullable", "readOnly", "writeOnly"}
_INDEX = re.compile("0|[1-9][0-9]{0,8}")
_MAX_HOPS, _MAX_OPTIONS = 16, 1024
_IMPLYING = {"properties": "object", "items": "array"}
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}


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
        used = {key for key in self.keywords if not key.startswith("x-")} - _ANNOTATIONS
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

    @cached_property
    def options(self) -> list[Schema]:
        """The schemas within it that name the type of its value, through unions and references.

        There are none if the value may be of any type.
        """
        found: list[Schema] = []
        seen: dict[int, Schema] = {}
        left = [(self, True)]
        while left and len(seen) < _MAX_OPTIONS:
            schema, decides = left.pop()
            if id(keywords := schema.keywords) in seen:
                continue
            seen[id(keywords)] = schema
            either = [*schema._list("anyOf"), *schema._list("oneOf")]
            both = [*schema._list("allOf")]
            both += [resolve(self.root, str(keywords["$ref"]))] if "$ref" in keywords else []
            if schema._own_types:
                found.append(schema)
            elif decides and not (either or both):
                return []
            decides &= not schema._own_types
            left += [(self.part(each), decides) for each in either]
            left += [(self.part(each), decides and len(both) == 1) for each in both]
        return [] if left else found

    @cached_property
    def types(self) -> set[str]:
        """The types that a value may have. There are none if it may have any."""
        return {kind for option in self.options for kind in option._own_types}

    @cached_property
    def members(self) -> dict[str, Schema]:
        """The properties of all its options."""
        found: dict[str, list[Any]] = {}
        for option in self.options:
            for key, part in option.properties.items():
                found.setdefault(key, []).append(part.keywords)
        return {key: self._any_of(parts) for key, parts in found.items()}

    def member(self, key: str) -> Schema:
        return self.members.get(key) or self._other_member

    @cached_property
    def item(self) -> Schema:
        arrays = (each.keywords for each in self.options if "array" in each._own_types)
        return self._any_of(["prefixItems" in x or x.get("items") for x in arrays])

    @cached_property
    def takes_text(self) -> bool:
        """Whether a string for it is written as it is, where a notation has no quotes."""
        return not self.options or any(
            each.is_text for option in self.options for each in option.alternatives or [option]
        )

    @cached_property
    def _other_member(self) -> Schema:
        objects = (each.keywords for each in self.options if "object" in each._own_types)
        return self._any_of([each.get("additionalProperties") for each in objects])

    @cached_property
    def _own_types(self) -> set[str]:
        keywords = self.keywords
        if kinds := keywords.get("type"):
            named = {x for x in self._list("type") or [kinds] if isinstance(x, str)}
            return named | ({"null"} if keywords.get("nullable") is True else set())
        values = [keywords["const"]] if "const" in keywords else self._list("enum")
        implied = {kind for key, kind in _IMPLYING.items() if key in keywords}
        return {type_of(value) for value in values} or implied

    def _any_of(self, parts: list[Any]) -> Schema:
        if not parts:
            return ANY
        return self.part(parts[0] if len(parts) == 1 else {"anyOf": parts})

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


ANY = Schema({}, {})


def type_of(value: Any) -> str:
    """The name of a JSON value's type."""
    return "null" if value is None else _TYPES.get(type(value), "object")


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
