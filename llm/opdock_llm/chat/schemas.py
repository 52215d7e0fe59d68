"""What the formats of tool calls need to know of a JSON schema. It may be malformed anywhere."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}
_MAX_HOPS = 16


@dataclass(frozen=True)
class Schema:
    keywords: dict[str, Any]
    root: dict[str, Any]
    """What its references point into."""

    @classmethod
    def of(cls, root: dict[str, Any]) -> Schema:
        return cls(root, root).part(root)

    def part(self, keywords: Any) -> Schema:
        """A schema within this one, or the one that it merely refers to."""
        for _ in range(_MAX_HOPS):
            if not isinstance(keywords, dict):
                return Schema({} if keywords is not False else {"enum": []}, self.root)
            if keywords.keys() - _ANNOTATIONS != {"$ref"} or not (found := self._target(keywords)):
                break
            keywords = found
        return Schema(keywords, self.root)

    def only(self, kind: str | None, *others: str) -> bool:
        """Whether it has this type, and restricts a value by no keyword but these."""
        used = self.keywords.keys() - _ANNOTATIONS
        return self.keywords.get("type") == kind and used <= {"type", *others}

    @property
    def properties(self) -> dict[str, Schema]:
        listed = self.keywords.get("properties")
        return {k: self.part(x) for k, x in listed.items()} if isinstance(listed, dict) else {}

    @property
    def required(self) -> list[Any]:
        return self._list("required")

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
        shared = {key: self.root[key] for key in ("$defs", "definitions") if key in self.root}
        return shared | self.keywords

    def _list(self, keyword: str) -> list[Any]:
        listed = self.keywords.get(keyword)
        return listed if isinstance(listed, list) else []

    def _target(self, reference: dict[str, Any]) -> Any:
        start, *path = str(reference["$ref"]).split("/")
        found: Any = self.root if start == "#" else None
        for key in path:
            found = found.get(key) if isinstance(found, dict) else None
        return found
