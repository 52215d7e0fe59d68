"""Limiting a schema's objects to the keys that it declares.

JSON Schema allows any other key by default, which nobody who lists properties wants from a model.
To add `"additionalProperties": false` everywhere would make `allOf` and its like unsatisfiable, as
each part would forbid the keys of the rest. So each part also lists the keys of its *peers*: the
other schemas that apply to the same value.
"""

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


class _UnknownPeerError(Exception):
    """A reference that is no JSON pointer has peers, so closing any of them could exclude it."""


def close_objects(schema: Keywords) -> Keywords:
    """A copy in which an object that declares keys has no others, unless it says that it may."""
    try:
        return _Closer(schema).closed()
    except _UnknownPeerError:
        return schema


def has_open_record(schema: Any) -> bool:
    """Whether some object in it declares keys and also takes others."""
    if isinstance(schema, list):
        return any(map(has_open_record, schema))
    if not isinstance(schema, dict):
        return False
    is_open = bool(_names(schema)) and schema.get("additionalProperties") is not False
    return is_open or any(map(has_open_record, schema.values()))


class _Closer:
    def __init__(self, root: Keywords) -> None:
        self._root, self._steps = root, 0
        self._copies: dict[tuple[int, frozenset[int]], str] = {}
        """The name of the copy of each definition, for each set of peers that it is used with."""
        self._pending: list[tuple[str, Any, list[Keywords]]] = []

    def closed(self) -> Keywords:
        root: Keywords = self._close(self._root, [])
        while self._pending:
            name, target, peers = self._pending.pop()
            root["$defs"] = _mapping(root, "$defs") | {name: self._close(target, peers)}
        return root

    def _close(self, schema: Any, peers: list[Keywords]) -> Any:
        if not isinstance(schema, dict):
            return schema
        self._count(1 + len(peers))
        closed = {key: self._close_keyword(schema, key, peers) for key in schema}
        if any(_mapping(schema, key) for key in _DECLARATIONS) and _EXTRAS[0] not in schema:
            closed |= _closing(closed, [*peers, *self._flatten([schema])])
        return closed

    def _close_keyword(self, schema: Keywords, key: str, peers: list[Keywords]) -> Any:
        value = schema[key]
        if key == "$ref" and isinstance(value, str):
            return self._reference(value, self._beside(schema, key, peers))
        if key in _UNTOUCHED or not isinstance(value, dict | list):
            return value
        if key in _COMBINATORS and isinstance(value, list):
            beside, parts = self._beside(schema, key, peers), []
            for at, part in enumerate(value):
                rest = [*value[:at], *value[at + 1 :]] if key == "allOf" else []
                parts.append(self._close(part, beside + self._flatten(rest)))
            return parts
        if key in ("$defs", "definitions") and isinstance(value, dict):
            return {name: self._close(part, []) for name, part in value.items()}
        if key not in _SHAPES:  # A reference may point into it, as into OpenAPI's `components`.
            return self._close(value, [])

        others = peers + self._flatten(self._applied(schema))
        if _is_literal(schema) or (key in _DECLARATIONS and "patternProperties" in schema):
            others.append(schema)  # Its own keywords overlap.

        def inner(part: Any, name: str | None = None) -> Any:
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
            self._pending.append((self._copies[identity], target, peers))
        return f"#/$defs/{self._copies[identity]}"

    def _applied(self, schema: Keywords, but: str = "") -> Iterator[Any]:
        """The schemas that this one applies, or may apply, to its own value."""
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
        """Those that bear on keys, among these and all that they apply."""
        found: dict[int, Keywords] = {}
        left = [*schemas][::-1]
        while left:
            self._count(1)
            if isinstance(schema := left.pop(), dict) and id(schema) not in found:
                found[id(schema)] = schema
                left += [*self._applied(schema)][::-1]
        return [schema for schema in found.values() if _SHAPES & schema.keys()]

    def _target(self, reference: str) -> Any:
        if (target := resolve(self._root, reference)) is None:
            raise _UnknownPeerError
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
    """What it may ask of an item, of the property `name`, or with no name of any property."""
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
