"""Signatures and fields as the source spells them, which no version of Python changes."""

import ast
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from compatibility import syntax


class _Verbatim(str):
    def __repr__(self) -> str:
        return str(self)


def signature(function: Callable[..., Any], fields: dict[str, str] | None = None) -> str:
    """Without `self` or `cls`. A dataclass's `__init__` has no source, and so takes `fields`."""
    types, defaults = {**(fields or {}), "return": "None"}, {}
    if node := _function(function):
        arguments = (x for x in ast.walk(node.args) if isinstance(x, ast.arg))
        types = {x.arg: _spelled(x.annotation) for x in arguments}
        types["return"] = _spelled(node.returns)
        defaults = syntax.defaults(node.args)

    def restated(x: inspect.Parameter) -> inspect.Parameter:
        if x.default is not x.empty:
            x = x.replace(default=_Verbatim(literal(x.default) or defaults.get(x.name) or "..."))
        return x.replace(annotation=_Verbatim(types[x.name]))

    parameters = inspect.signature(function).parameters.values()
    kept = [restated(x) for x in parameters if x.name not in ("self", "cls")]
    return str(inspect.Signature(kept, return_annotation=_Verbatim(types["return"])))


def literal(value: object) -> str:
    """Its `repr` if that is a literal, and else nothing."""
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        return ""
    return "" if isinstance(value, set) else repr(value)


@functools.cache
def attributes(cls: type) -> dict[str, str]:
    """Those that its body declares or its methods assign to `self`, with any annotation."""
    body = _definition(cls.__module__, cls.__qualname__)
    found: dict[str, str] = {}
    for node in ast.walk(body):
        match node:
            case ast.AnnAssign(ast.Name(name), annotation) if node in body.body:
                found[name] = _spelled(annotation)
            case ast.AnnAssign(ast.Attribute(ast.Name("self"), name), annotation):
                found[name] = found.get(name) or _spelled(annotation)
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                found.setdefault(name, "")
    return found


def mentioned(module: str, text: str) -> Iterator[tuple[str, object]]:
    """Our names in an annotation, with their values, even if only mypy imports them."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Name) and (home := _home(module, node.id)).startswith("opdock"):
            yield node.id, getattr(importlib.import_module(home), node.id, None)


def alias(module: str, name: str) -> list[str]:
    """What a type alias that `module` defines or imports is a union of."""
    for node in _tree(_home(module, name)).body:
        match node:
            case ast.Assign([ast.Name(x)]) | ast.AnnAssign(ast.Name(x)) if x == name:
                return syntax.choices(node.value)
    raise LookupError(f"{module} has no alias {name}")


@functools.cache
def _home(module: str, name: str) -> str:
    for node in ast.walk(_tree(module)) if module.startswith("opdock") else ():
        if isinstance(node, ast.ImportFrom) and name in (x.name for x in node.names):
            return _home(str(node.module), name) if node.module != module else module
    return module


def _spelled(node: ast.expr | None) -> str:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value  # A forward reference.
    return syntax.text(node)


def _function(function: Callable[..., Any]) -> Any:
    function = inspect.unwrap(function)
    if function.__code__.co_filename.startswith("<"):
        return None
    return _definition(function.__module__, function.__qualname__)


def _definition(module: str, qualname: str) -> Any:
    node: Any = _tree(module)
    for name in qualname.split("."):  # The last of a name follows its overloads.
        node = [x for x in node.body if getattr(x, "name", None) == name][-1]
    return node


@functools.cache
def _tree(module: str) -> ast.Module:
    return ast.parse(inspect.getsource(importlib.import_module(module)))
