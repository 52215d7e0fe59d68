"""Tells a break from an addition."""

import ast
import re
from dataclasses import dataclass

from compatibility.outline import Outline
from compatibility.syntax import choices, defaults, text

_DEMAND = re.compile(r"^abstract |\[required\]$|, since 1\.0$")
"""A line that asks something of whoever uses what it is under.

A released interface asks its plugins to know all that it dates, so each release joins the pattern.
"""
_GROWABLE = re.compile(r"(?:static )?def \w+\(|[\w ]+: ")
"""A function that is only called, never overridden, or a field."""


@dataclass(frozen=True)
class Change:
    breaks: bool
    text: str

    def __str__(self) -> str:
        return f"{'BREAK' if self.breaks else 'added'}: {self.text}"


def compare(old: Outline, new: Outline, where: str = "") -> list[Change]:
    changes, fresh = [], [line for line in new if line not in old]
    for line, below in old.items():
        heir = line if line in new else next((x for x in fresh if _grew(line, x)), None)
        if heir is None:
            changes.append(Change(True, f"{where}{line} is gone or has changed"))
            continue
        if heir != line:
            fresh.remove(heir)
            changes.append(Change(False, f"{where}{heir}"))
        changes += compare(below, new[heir], f"{where}{line} > ")
    return changes + [Change(bool(_DEMAND.search(line)), f"{where}{line}") for line in fresh]


def _grew(old: str, new: str) -> bool:
    """Whether all that was written against the line `old` works with `new`."""
    if not (head := _GROWABLE.match(old)) or not new.startswith(head[0]):
        return False
    stub = "def f({}: ..." if "def " in head[0] else "x: {}"
    try:
        before, after = (ast.parse(stub.format(x[head.end() :])).body[0] for x in (old, new))
    except SyntaxError:
        return False
    match before, after:
        case ast.FunctionDef(args=a, returns=gave), ast.FunctionDef(args=b, returns=gives):
            return _takes_as_much(a, b) and _gives_alike(gave, gives)
        case ast.AnnAssign(annotation=held, value=a), ast.AnnAssign(annotation=holds, value=b):
            return _gives_alike(held, holds) and text(a) == text(b)
    return False


@dataclass(frozen=True)
class _Parameter:
    place: int | str | None
    """Its position, its stars, or None if it is keyword-only."""
    by_name: bool
    types: set[str]
    default: str


def _takes_as_much(old: ast.arguments, new: ast.arguments) -> bool:
    before, after = _parameters(old), _parameters(new)
    for name, was in before.items():
        now = after.pop(name, None)
        if (
            now is None
            or was.place not in (None, now.place)
            or was.by_name > now.by_name
            or not was.types <= now.types
            or was.default not in ("", now.default)
        ):
            return False
    # A new position would take the first of what went to `*args`.
    steals = old.vararg and any(isinstance(x.place, int) for x in after.values())
    return not steals and all(x.default or isinstance(x.place, str) for x in after.values())


def _parameters(args: ast.arguments) -> dict[str, _Parameter]:
    positional, given = [*args.posonlyargs, *args.args], defaults(args)
    places: dict[ast.arg | None, int | str] = {x: at for at, x in enumerate(positional)}
    places |= {args.vararg: "*", args.kwarg: "**"}
    return {
        x.arg: _Parameter(
            places.get(x),
            x in (*args.args, *args.kwonlyargs),
            set(choices(x.annotation)),
            given.get(x.arg, ""),
        )
        for x in (*places, *args.kwonlyargs)
        if x
    }


def _gives_alike(old: ast.expr | None, new: ast.expr | None) -> bool:
    """A `Literal` may gain values, and nothing else may change."""
    before, after = set(choices(old)), set(choices(new))
    return before <= after and all(x.startswith("Literal[") for x in after - before)
