"""Which keys a schema's grammar lets an object have."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from opdock import InputError
from opdock_llm.chat.rules import Rules
from opdock_llm.chat.schemas import resolve

BYTES = LLTokenizer("byte")


def allows(schema, value, strict=True):
    rules, text = Rules(), value if isinstance(value, str) else json.dumps(value)
    matcher = LLMatcher(BYTES, rules.grammar(rules.json(schema, strict=strict)), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    tokens = BYTES.tokenize_str(text)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def record(*names, **properties):
    return {"type": "object", "properties": {name: {} for name in names} | properties}


def having(names):
    return dict.fromkeys(names, 1)


A, B, AB, ABZ = map(having, ["a", "b", "ab", "abz"])
TO_A, DEFS = {"$ref": "#/$defs/a"}, {"$defs": {"a": record("a")}}
CASES = {
    "flat": (record("a", "b"), [{}, A, AB], [ABZ, '{"a":1,"a":1}', r'{"a":1,"\u0061":1}']),
    "nested": (record(x=record("a")), [{"x": A}], [{"x": AB}]),
    "items": ({"prefixItems": [record("a")], "items": record("b")}, [[A, B]], [[AB], [A, AB]]),
    "map": ({"additionalProperties": record("a")}, [{"x": A, "y": A}], [{"x": AB}]),
    "reference": (TO_A | DEFS, [A], [AB]),
    "elsewhere": ({"$ref": "#/parts/all/a", "parts": {"all": {"a": record("a")}}}, [A], [AB]),
    "anchor": ({"$ref": "#a", "$defs": {"x": record("a") | {"$anchor": "a"}}}, [A], [AB]),
    "recursive": (record("a", x={"$ref": "#"}), [{"x": {"x": A}}], [{"x": {"x": B}}]),
    "anyOf": ({"anyOf": [record("a"), record("b")]}, [A, B], [AB]),
    "oneOf beside properties": (
        record("a") | {"oneOf": [record("b"), record("c")]},
        [AB, having("ac")],
        [having("abc"), ABZ],
    ),
    "allOf": ({"allOf": [record("a"), record("b")], "required": ["a", "b"]}, [AB], [ABZ]),
    "allOf within": (
        {"allOf": [record(x={"items": record("a")}), record(x={"items": record("b")})]},
        [{"x": [AB]}],
        [{"x": [ABZ]}],
    ),
    "extended and alone": (
        record(x={"allOf": [TO_A, record("b")]}, y=TO_A, z=TO_A | record("b")) | DEFS,
        [{"x": AB, "y": A, "z": AB}],
        [{"x": ABZ}, {"y": AB}, {"z": ABZ}],
    ),
    "required only": (record("a") | {"required": ["b"]}, [AB], [ABZ]),
    "patterns": (record("a") | {"patternProperties": {"^b": {}}}, [AB], [ABZ]),
    "a peer's patterns": ({"allOf": [record("a"), {"patternProperties": {"^b": {}}}]}, [AB], [ABZ]),
    "bare": ({"type": "object"}, [ABZ], []),
    "const": (record(x=record("a")) | {"const": {"x": AB}}, [{"x": AB}], []),
    "data": ({"const": record("a")}, [record("a")], []),
    "named as keywords": (record(const=record("a"), properties={}), [{"const": A}], [{"const": B}]),
    "minProperties": (record("a") | {"required": ["a"], "minProperties": 2}, [AB], [A]),
    "open": (
        record("a") | {"additionalProperties": True},
        [ABZ],
        ['{"a":1,"a":1}', r'{"a":1,"\u0061":1}'],
    ),
    "an open peer": ({"allOf": [record("a"), {"additionalProperties": {}}]}, [ABZ], []),
    "an escape that is needed": (
        record(a={"const": "\x1b"}) | {"additionalProperties": True},
        [{"a": "\x1b"}],
        [],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_an_object_has_the_declared_keys_once_and_others_only_by_leave(case):
    schema, good, bad = CASES[case]
    assert [value for value in good if not allows(schema, value)] == []
    assert [value for value in bad if allows(schema, value)] == []


LARGE = {"description": "a" * 50_000, "required": ["a"]}
COSTLY = {
    "many parts": {"allOf": [record(str(n)) for n in range(2000)]},
    "many keys for each part": record(*map(str, range(3000)))
    | {"anyOf": [record(f"x{n}") for n in range(3000)]},
    "many copies": {"anyOf": [TO_A | record(str(n)) for n in range(3000)], "$defs": {"a": LARGE}},
}


@pytest.mark.parametrize("case", COSTLY)
def test_a_schema_cannot_take_unbounded_work_to_close(case):
    with pytest.raises(InputError, match="combines too many"):
        allows(COSTLY[case], {})


def test_a_requests_schemas_share_the_limit_on_work(monkeypatch):
    monkeypatch.setattr("opdock_llm.chat.closed_objects._MAX_STEPS", 1000)
    rules = Rules()
    with pytest.raises(InputError, match="combines too many"):
        [rules.json(record("a", "b"), strict=True) for _ in range(1000)]


def test_a_reference_into_a_list_does_not_walk_the_list():
    class Unwalked(list):
        def __iter__(self):
            pytest.fail("it walked the list")

    root = {"l": Unwalked([A, B])}
    assert [resolve(root, f"#/l/{x}") for x in ("1", "2", "01", "-1", "")] == [B, *[None] * 4]
    parts = [{"$ref": "#/x-l/0"} for _ in range(250)]
    assert allows({"x-l": [{} for _ in range(500)], "allOf": parts}, A)


def test_an_anchor_with_peers_is_refused_only_if_strict():
    schema = record("a") | {"allOf": [{"$ref": "#x"}], "$defs": {"x": {"$anchor": "x"}}}
    with pytest.raises(InputError, match=r"reference '#x' .* must be a JSON pointer"):
        allows(schema, A)
    assert allows(schema, AB, strict=False)
