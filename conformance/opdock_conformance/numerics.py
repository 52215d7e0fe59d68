"""The precision by which a call is judged, given all that the device declared."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

from opdock import DType, Note, ops
from opdock.backend import Precision


class Declaration(NamedTuple):
    op: ops.Op
    types: tuple[DType, ...]
    precision: Precision


def without_int8(precision: Precision) -> Precision:
    """The precision for activations that quantizing leaves as they are."""
    if not precision.block:
        return precision
    return replace(precision, kind=precision.scale, block=0, scale="f32")


def _of_parts(op: ops.Op, declared: Iterable[Declaration], notes: Iterable[Note]) -> Precision:
    """The precision of an op that these `notes` say is decomposed."""
    parts = {op.name}.union(*(note.parts for note in notes if note.op == op.name))
    declared = [each for each in declared if each.op.name in parts]
    loosest = _of_floats(declared)
    # A value that passes from one part to the next is rounded, as narrow arithmetic would round it.
    types = [_of_floats(x for x in declared if not x.op.compute_bound).kind, loosest.result]
    between = Precision.loosest(Precision(kind) for kind in types).kind
    if between == "f32" or between == "int8":
        return loosest
    return Precision.loosest([loosest, Precision(between, accumulator=between)])


def of_op(op: ops.Op, declared: Iterable[Declaration], notes: Collection[Note]) -> Precision:
    """The loosest precision of any of the op's calls in a plan, but for int8 activations."""
    if any(note.op == op.name and note.kind == "decomposed" for note in notes):
        return _of_parts(op, declared, notes)
    return _of_floats(each for each in declared if each.op is op)


def _of_floats(declared: Iterable[Declaration]) -> Precision:
    return Precision.loosest(without_int8(each.precision) for each in declared)
