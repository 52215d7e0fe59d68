"""Calls that are nearly another, which a device that remembers too much may mistake for it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from opdock import GraphError, ops
from opdock.backend import Bytes
from opdock.dtypes import i32
from opdock_conformance.calls import Call
from opdock_conformance.operands import Operand


def twins(calls: Sequence[Call]) -> list[Call]:
    """The same calls on other memory, which holds other values."""
    parents: dict[int, Bytes] = {}

    def moved(x: Operand) -> Operand:
        if id(x.parent) not in parents:
            parents[id(x.parent)] = x.mirrored().parent
        return replace(x, parent=parents[id(x.parent)])

    return [call.map(moved) for call in calls]


def near_misses(call: Call) -> Iterator[tuple[str, Call]]:
    """Calls on the same memory that differ in one way, each with that way."""
    for change, decoy in _changed(call):
        with suppress(GraphError):  # Not every change leaves a valid call.
            decoy.graph()
            yield change, decoy


def _changed(call: Call) -> Iterator[tuple[str, Call]]:
    for name, value in call.attrs.items():
        if other := _neighbour(call.op, value):
            yield f"{name}={other!r}", replace(call, attrs={**call.attrs, name: other})
    inputs = {name: x for name, x in call.operands.items() if isinstance(x, Operand)}
    for name, x in inputs.items():
        if x.layout.shape[0] > 1 and x.layout.strides[0] and x.dtype is not i32:
            layout = replace(x.layout, strides=(0, *x.layout.strides[1:]))
            operands = {**call.operands, name: replace(x, layout=layout)}
            yield f"other strides for {name}", replace(call, operands=operands)
    width = next(iter(inputs.values())).layout.shape[-1]
    block = max(x.dtype.block for x in inputs.values())
    if half := width // block // 2 * block:
        halves = {
            name: x.cut(-1, 0, half) for name, x in inputs.items() if x.layout.shape[-1] == width
        }
        yield "shorter input rows", replace(call, operands={**call.operands, **halves})
    rows = next(iter(inputs.values())).layout.shape[0]
    if rows > 1 and call.outputs:

        def first_rows(x: Operand) -> Operand:
            is_batched = x in (*inputs.values(), *call.outputs) and x.layout.shape[0] == rows
            return x.cut(0, 0, rows // 2) if is_batched and not x.is_weight else x

        yield "fewer rows", call.map(first_rows)


def _neighbour(op: ops.Op, value: object) -> object:
    """Another value for an attribute, which leaves every shape as it is."""
    if isinstance(value, str):
        choices = [choice for each in op.choices.values() for choice in each]
        return choices[choices.index(value) - 1] if value in choices else None
    return 2 * value + 1 if isinstance(value, float) else None
