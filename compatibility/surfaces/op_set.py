"""Each op and type, as a graph calls it and as a plugin is given it."""

import inspect
from typing import get_args

from compatibility.outline import Outline, leaves
from compatibility.surfaces import source
from opdock import Tensor, dtypes, ops


def describe() -> Outline:
    types = (
        f"type {x.name} ({x.block} in {x.block_bytes} bytes){_since(x.since)}" for x in dtypes.ALL
    )
    return {f"op {op.name}{_since(op.since)}": _op(op) for op in ops.ALL} | leaves(types)


def _op(op: ops.Op) -> Outline:
    # A kind is declared with its attribute, and listed here by its value alone.
    added = {key if isinstance(key, str) else key[1]: since for key, since in op.additions.items()}

    def dated(name: str) -> str:
        return f"{name!r}{_since(added.get(name, op.since))}"

    parameters = inspect.signature(op.reference).parameters.values()
    lines = [
        "primitive" if op.primitive else "fused",
        f"def {op.name}{source.signature(type(op).__call__)}",
        f"a kernel is given {', '.join(_operands(op))}",
        f"in place of inputs {list(op.in_place)}",
        f"reads tables: {op.reads_tables}, writes them: {op.writes_tables}",
        *(f"attribute {dated(x.name)}" for x in parameters if x.kind is x.KEYWORD_ONLY),
    ]
    choices = {
        name: leaves(map(dated, value))
        for name in dir(op)
        if not name.startswith("_")
        and not hasattr(ops.Op, name)
        and isinstance(value := getattr(op, name), tuple | dict)
    }
    return leaves(lines) | choices


def _operands(op: ops.Op) -> list[str]:
    """A new one is a break even if a call may omit it, since every kernel would be given it."""
    return [
        name
        for name, x in inspect.signature(op.__call__, eval_str=True).parameters.items()
        if name != "out" and Tensor in (x.annotation, *get_args(x.annotation))
    ]


def _since(version: tuple[int, int]) -> str:
    return ", since {}.{}".format(*version)
