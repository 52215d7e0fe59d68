"""Limiting a schema's objects to the keys that it declares.

JSON Schema allows any other key by default, which nobody who lists properties wants from a model.
To add `"additionalProperties": false` everywhere would make `allOf` and its like unsatisfiable, as
each part would forbid the keys of the rest. So each part also lists the keys of its *peers*: the
other schemas that apply to the same value.
"""

import functools
import json
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from opdock import InputError
from opdock_llm.chat.schemas import resolve

Keywords: TypeAlias = dict[str, Any]

_COMBINATORS = ("allOf", "anyOf", "oneOf")
_ITEMS = ("items", "prefixItems", "additionalItems")
_EXTRAS = ("additionalProperties", "unevaluatedProperties")
_DECLARATIONS = ("properties", "patternProperties")
_SHAPES = {*_DECLARATIONS, *_EXTRAS, *_ITEMS, "required", "minProperties", "const", "enum"}
"""The keywords that bear on which keys a value, or a value within it, may have."""
_UNTOUCHED = {"const", "enum", "default", "examples", "not", "if", "then", "else", "x-guidance"}
"""Data, and schemas whose meaning would change in other ways if they were closed."""
_MAX_STEPS = 1_000_000
"""A step is a visit to a schema or a keyword, or a character that closing adds."""


class _UnknownPeerError(InputError):
    """A reference that is no JSON pointer has peers, so closing any of them could exclude it."""


def has_open_record(schema: Any) -> bool:
    """Whether some object in it declares keys and also takes others."""
    if isinstance(schema, list):
        return any(map(has_open_record, schema))
    if not isinstance(schema, dict):
        return False
    is_open = bool(_names(schema)) and schema.get("additionalProperties") is not False
    return is_open or any(map(has_open_record, schema.values()))


class ObjectCloser:
    """Closes the schemas of one request, within one limit on the work for all of them."""

    _steps = 0

    def closed(self, schema: Keywords, *, strict: bool) -> Keywords:
        """A copy in which an object that declares keys has no others, unless it says it may."""
        self._resolve = functools.cache(functools.partial(resolve, schema))
        self._copies: dict[tuple[int, frozenset[int]], str] = {}
        """The name of the copy of each definition, for each set of peers that it is used with."""
        self._pending: list[tuple[str, Any, list[Keywords]]] = []
        try:
            root: Keywords = self._close(schema, [])
            # Closing one copy may append more to the list.
            copies = {name: self._close(target, peers) for name, target, peers in self._pending}
        except _UnknownPeerError:
            if strict:
                raise
            return schema
        return root | {"$defs": _mapping(root, "$defs") | copies} if copies else root

    def _close(self, schema: Any, peers: list[Keywords]) -> Any:
        if not isinstance(schema, dict):
            return schema
        self._count(len(schema) + len(peers))
        closed = {key: self._close_keyword(schema, key, peers) for key in schema}
        if any(_mapping(schema, key) for key in _DECLARATIONS) and _EXTRAS[0] not in schema:
            group = [*peers, *self._flatten([schema])]
            keys = (key for x in group for key in (*_names(x), *_mapping(x, "patternProperties")))
            self._count(sum(len(key) + 1 for key in keys))
            closed |= _closing(closed, group)
        return closed

    def _close_keyword(self, schema: Keywords, key: str, peers: list[Keywords]) -> Any:
        value = schema[key]
        if key == "$ref" and isinstance(value, str):
            return self._reference(value, self._beside(schema, key, peers))
        if key in _UNTOUCHED or not isinstance(value, dict | list):
            return value
        if key in _COMBINATORS and isinstance(value, list):
            beside, together = self._beside(schema, key, peers), value if key == "allOf" else []
            self._count(len(value) * (len(beside) + len(together)))
            return [
                self._close(part, beside + self._flatten(x for x in together if x is not part))
                for part in value
            ]
        if key in ("$defs", "definitions") and isinstance(value, dict):
            return {name: self._close(part, []) for name, part in value.items()}
        if key not in _SHAPES:  # A reference may point into it, as into OpenAPI's `components`.
            return self._close(value, [])

        others = peers + self._flatten(self._applied(schema))
        if _is_literal(schema) or (key in _DECLARATIONS and "patternProperties" in schema):
            others.append(schema)  # Its own keywords overlap.

        def inner(part: Any, name: str | None = None) -> Any:
            self._count(len(others))
            children = (x for other in others for x in _children(other, key in _ITEMS, name))
            return self._close(part, self._flatten(x for x in children if x is not part))

        if isinstance(value, list):
            return list(map(inner, value))
        if key in _DECLARATIONS:
            return {k: inner(x, k if key == "properties" else None) for k, x in value.items()}
        return inner(value)

    def _beside(self, schema: Keywords, key: str, peers: list[Keywords]) -> list[Keywords]:
        """The peers of what is under `key`: the schema, its peers, and all else that it applies."""
        own = [schema] if _SHAPES & schema.keys() else []
        return peers + own + self._flatten(self._applied(schema, but=key))

    def _reference(self, reference: str, peers: list[Keywords]) -> str:
        """A definition is closed for use alone, so with peers it needs a copy."""
        if not peers:
            return reference
        target = self._target(reference)
        identity = id(target), frozenset(map(id, peers))
        if identity not in self._copies:
            self._copies[identity] = f"with-peers-{len(self._copies)}"
            self._count(len(json.dumps(target)))
            self._pending.append((self._copies[identity], target, peers))
        return f"#/$defs/{self._copies[identity]}"

    def _applied(self, schema: Keywords, but: str = "") -> Iterator[Any]:
        """The schemas that this one applies, or may apply, to its own value."""
        self._count(len(schema))
        for key, value in schema.items():
            if key == but:
                continue
            if key == "$ref" and isinstance(value, str):
                yield self._target(value)
            elif key in _COMBINATORS and isinstance(value, list):
                yield from value
            elif key in ("then", "else"):
                yield value

    def _flatten(self, schemas: Iterable[Any]) -> list[Keywords]:
        """The schemas that bear on keys, among these and all that they apply."""
        found: dict[int, Keywords] = {}
        left = [*schemas][::-1]
        while left:
            self._count(1)
            if isinstance(schema := left.pop(), dict) and id(schema) not in found:
                found[id(schema)] = schema
                left += [*self._applied(schema)][::-1]
        return [schema for schema in found.values() if _SHAPES & schema.keys()]

    def _target(self, reference: str) -> Any:
        if (target := self._resolve(reference)) is None:
            raise _UnknownPeerError(
                f"the schema combines the reference {reference!r:.80} with other keywords, "
                "so it must be a JSON pointer into the schema, such as #/$defs/name"
            )
        return target

    def _count(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise InputError("the schema combines too many others to be enforced")


def _closing(schema: Keywords, group: list[Keywords]) -> Keywords:
    """The keywords that limit `schema` to the keys that its `group` of peers declares."""
    names = [name for each in group for name in _names(each)]
    patterns = [pattern for each in group for pattern in _mapping(each, "patternProperties")]
    for each in group:
        least = each.get("minProperties")
        needs_more = isinstance(least, int) and least > len(set(names)) and not patterns
        if needs_more or _is_literal(each) or any(each.get(x, False) is not False for x in _EXTRAS):
            return {}
    closing: Keywords = {"additionalProperties": False}
    for key, declared in zip(_DECLARATIONS, (names, patterns), strict=True):
        own = _mapping(schema, key)
        if declared:  # Its own come first, since the model writes them in this order.
            closing[key] = own | {name: True for name in declared if name not in own}
    return closing


def _children(schema: Keywords, of_array: bool, name: str | None) -> Iterator[Any]:
    """The schemas that it may apply to an item, to the property `name`, or else to any one."""
    if _is_literal(schema):
        yield schema  # A literal fixes all that is within it too.
    elif of_array:
        for value in map(schema.get, _ITEMS):
            yield from value if isinstance(value, list) else [value]
    else:
        properties = _mapping(schema, "properties")
        yield from _mapping(schema, "patternProperties").values()
        yield from properties.values() if name is None else [properties.get(name)]
        if name not in properties:
            yield schema.get("additionalProperties")


def _is_literal(schema: Keywords) -> bool:
    return "const" in schema or "enum" in schema


def _names(schema: Keywords) -> list[str]:
    required = schema.get("required")
    listed = [x for x in required if isinstance(x, str)] if isinstance(required, list) else []
    return [*_mapping(schema, "properties"), *listed]


def _mapping(schema: Keywords, key: str) -> Keywords:
    return value if isinstance(value := schema.get(key), dict) else {}
