"""Turns another package's `OpStrategy` into a strategy like those of the built-in ops."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opdock import DType, InputError, ops
from opdock.dtypes import f32
from opdock_conformance.calls import Call
from opdock_conformance.combinations.filling import Filler, segmented
from opdock_conformance.combinations.signatures import (
    BATCH,
    OUTER,
    TOKENS,
    WIDTH,
    Axis,
    Choice,
    Signature,
    Slot,
    output,
    type_of,
)
from opdock_conformance.operands import Operand
from opdock_conformance.specs import OperandSpec, OpStrategy
from opdock_conformance.strategies.base import Strategy

_FACTOR = r"(?:[A-Za-z]\w*|[1-9]\d*)"
_AXIS = rf"{_FACTOR}(?:\*{_FACTOR})*"
_SHAPE = re.compile(rf"\.\.\.( {_AXIS}){{1,2}}|{_AXIS}( {_AXIS}){{0,3}}")


def strategy_of(declared: OpStrategy) -> Strategy:
    """An `InputError` says what is wrong with the declaration."""
    op = declared.op
    if not declared.operands or "out" in declared.operands:
        raise InputError("its strategy needs operands, of which none is named `out`")
    given = {**declared.operands, "out": declared.output}
    specs = {name: _spec(name, each) for name, each in given.items()}
    varied = {name: tuple(x.types) for name, x in specs.items() if _varies(x)}
    if len(set(varied.values())) > 1:
        raise InputError(
            f"the types of {' and '.join(varied)} vary together, so they must be equal"
        )
    attrs = _attrs(declared.attrs)
    kinds = {name: each for name, each in attrs.items() if isinstance(each[0], str)}
    variants = tuple(itertools.product(*kinds.values(), *set(varied.values())))

    slots = _slots(op, specs)
    axes = _axes(declared.axes, slots, blocked=[specs[name].shape for name in varied])
    choices = {name: Choice(tuple(map(repr, x))) for name, x in attrs.items() if name not in kinds}
    if tables := [slots[name] for name, x in specs.items() if x.table]:
        first = tables[0].shape.split()[0]
        choices |= segmented(first if first in axes else "")
    work = ""
    if not any(axes.keys() <= {*slot.axes} for slot in slots.values()):
        work = " ".join(["..."] * any(x.has_batch for x in slots.values()) + [*axes])
    build = partial(_call, declared, specs, list(kinds))
    strategy = Strategy(
        op, Signature(axes, slots, choices, work), build, 1, variants, _batched(specs)
    )
    if not strategy.common:
        raise InputError("its types must include f32, f16, bf16, i32, q8_0 or q4_0")
    return strategy


def _spec(name: str, given: OperandSpec | str) -> OperandSpec:
    spec = OperandSpec(given) if isinstance(given, str) else given
    if not isinstance(spec, OperandSpec):
        raise InputError(f"{name} needs a shape or an OperandSpec, not {given!r}")
    shape = " ".join(spec.shape.split())
    if not _SHAPE.fullmatch(shape) or {BATCH, OUTER} & {*re.split("[ *]", shape)}:
        raise InputError(
            f"the shape of {name} must be up to four axes, or `...` and up to two, with no axis "
            f"named {BATCH} or {OUTER}; not {spec.shape!r}"
        )
    if not isinstance(spec.types, Sequence) or not all(isinstance(x, DType) for x in spec.types):
        raise InputError(f"the types of {name} must be a list of opdock.dtypes, not {spec.types!r}")
    return replace(spec, shape=shape, types=spec.types or (f32,))


def _attrs(attrs: Mapping[str, Sequence[Any]]) -> Mapping[str, Sequence[Any]]:
    for name, values in attrs.items():
        is_list = isinstance(values, list | tuple | range) and values
        if not is_list or not any(
            all(isinstance(x, kind) for x in values) for kind in (str, int | float)
        ):
            raise InputError(f"{name} needs a list of numbers or of strings, not {values!r}")
    return attrs


def _varies(spec: OperandSpec) -> bool:
    """Whether its type is the variant's. Only that one can be a block type."""
    return len(spec.types) > 1 or spec.types[0].block > 1


def _slots(op: ops.Op, specs: Mapping[str, OperandSpec]) -> dict[str, Slot]:
    inputs = [name for name, x in specs.items() if not x.table]
    replaced = (inputs[at] for at in op.in_place if specs[inputs[at]].shape == specs["out"].shape)

    def slot(name: str, spec: OperandSpec) -> Slot:
        dtype = type_of if _varies(spec) else spec.types[0]
        if name == "out":
            return output(spec.shape, dtype, " ".join(replaced))
        if spec.table and op.writes_tables:
            return Slot(spec.shape, dtype, "state", repeats=False)
        is_weight = spec.weight or any(each.block > 1 for each in spec.types)
        role: Any = "table" if spec.table else "weight" if is_weight else "input"
        return Slot(spec.shape, dtype, role, spec.broadcasts)

    return {name: slot(name, spec) for name, spec in specs.items()}


def _axes(
    in_models: Mapping[str, Sequence[int]], slots: Mapping[str, Slot], blocked: Sequence[str]
) -> dict[str, Axis]:
    """`blocked` has the shapes whose rows may be in blocks."""
    names = [x for slot in slots.values() for x in slot.axes if x not in (BATCH, OUTER)]
    if unknown := in_models.keys() - {*names}:
        raise InputError(f"no shape has the axis {min(unknown)}")
    last = {name for shape in blocked for name in shape.split()[-1].split("*")}
    axes = {}
    for name in names:
        axis = TOKENS if name in ("rows", "tokens") else WIDTH
        real = tuple(sorted(in_models.get(name, axis.real)))
        axes[name] = replace(axis, real=real, blocked=name in last)
    return axes


def _batched(specs: Mapping[str, OperandSpec]) -> tuple[str, ...]:
    """The operands with an entry for each of the output's rows, if those rows can run alone."""
    lead = re.match(r"(\.\.\. )?rows\b(?!\*)", specs["out"].shape)
    batched = [name for name, x in specs.items() if re.search(r"\.\.\.|\brows\b", x.shape)]
    if not lead or any(specs[x].table or not specs[x].shape.startswith(lead[0]) for x in batched):
        return ()
    return tuple(name for name in batched if name != "out")


def _call(
    declared: OpStrategy,
    specs: Mapping[str, OperandSpec],
    kinds: Sequence[str],
    f: Filler,
    *variant: Any,
) -> Call:
    f.size()
    names = list(declared.operands)
    flavours = {name: f.other_flavour() if at else f.flavour for at, name in enumerate(names)}
    plain = [name for name in names if f.dtype(name).block == 1]
    values = {name: f.values(name, flavours[name]) for name in plain}
    if declared.values:
        shapes = {name: np.broadcast_to(np.float32(0), f.shape(name)) for name in names}
        for name, new in declared.values(**shapes | values).items():
            if name not in values or np.shape(new) != values[name].shape:
                raise InputError(f"`values` gave {name!r}, which is no plain operand of that shape")
            values[name] = np.asarray(new)

    def operand(name: str) -> Operand | tuple[Operand, ...]:
        if name in values:
            return (f.table if specs[name].table else f.operand)(name, values[name])
        return (f.any_table if specs[name].table else f.any_operand)(name, flavours[name])

    attrs = dict(zip(kinds, variant, strict=False))
    for name, options in declared.attrs.items():
        if name not in kinds:
            attrs[name] = next(x for x in options if repr(x) == f.levels[name])
    return Call(declared.op, {name: operand(name) for name in names}, (f.output(),), attrs)
