"""A call of one op, and how it is run through the real scheduler and judged."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from opdock import Graph, Plan, Scheduler, State, Tensor, Weight, ops
from opdock.backend import Array, Device, Precision
from opdock.dtypes import i32
from opdock_conformance.audit import Watched, plan_for, route_of
from opdock_conformance.cases import Case, NotRunError, Outcome, Route, ViolationError
from opdock_conformance.judge import judge, tolerance
from opdock_conformance.operands import Layout, Operand

Operands = Mapping[str, Operand | tuple[Operand, ...]]
Results = dict[str, Array]


@dataclass(frozen=True, eq=False)
class Call(Case):
    op: ops.Op
    operands: Operands
    """The operands by parameter name, in the order of the op's reference. A table is a tuple."""
    outputs: tuple[Operand, ...]
    """An output that is also among the operands is written in place."""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    exact: bool = False
    """Whether all intermediates are small integers, so the result must match in any precision."""
    lossless: bool = False
    """Whether rounding the activations to int8 changes none of them."""
    free_nans: bool = False
    """Whether any value is accepted where the reference gives NaN."""

    def check(self, device: Device) -> Outcome:
        with CallRunner(device) as runner:
            return runner.judge(self, runner.run(self))

    def flat(self) -> dict[str, Operand]:
        """The operands, with each segment of a table on its own."""
        flat: dict[str, Operand] = {}
        for name, operand in self.operands.items():
            if isinstance(operand, tuple):
                flat |= {f"{name} segment {at}": segment for at, segment in enumerate(operand)}
            else:
                flat[name] = operand
        return flat

    def targets(self) -> dict[str, tuple[Operand, ...]]:
        """The segments of each result, in the order of the reference."""
        written = self.operands if self.op.writes_tables else {}
        tables = {name: x for name, x in written.items() if isinstance(x, tuple)}
        if len(self.outputs) == 1:
            return tables | {"out": self.outputs}
        return tables | {f"out{at}": (out,) for at, out in enumerate(self.outputs)}

    def __str__(self) -> str:
        arguments = [*self.operands, *(f"{name}={value!r}" for name, value in self.attrs.items())]
        lines = [f"{self.op.name}({', '.join(arguments)})" + ", an exact case" * self.exact]
        names = {operand: name for name, operand in self.flat().items()}
        lines += (f"{name}: {operand.show()}" for operand, name in names.items())
        lines += (f"out: {f'in place of {names[x]}' if x in names else x}" for x in self.outputs)
        return "\n".join(lines)


class CallRunner:
    """Runs calls on a watched device. Operands with one parent keep one place in its memory."""

    def __init__(self, device: Device) -> None:
        self._device = Watched(device)
        self._scheduler = Scheduler(self._device)
        self._states: dict[int, State] = {}
        self._weights: dict[tuple[int, tuple[int, ...]], Weight] = {}
        self._plans: dict[Call, Plan] = {}
        self._attrs: dict[Call, Mapping[str, Any]] = {}
        """Each call's attributes, as the op rounded them for the kernels."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._scheduler.close()

    def run(self, call: Call, *, blank: bool = False) -> Results:
        """Write the operands, or with `blank` all ones, and run the call's one program."""
        if not any(np.prod(x.layout.shape) for target in call.targets().values() for x in target):
            raise NotRunError("empty")  # The core sends no step with nothing to write.
        if call not in self._plans:
            graph = self._graph(call)
            self._plans[call] = plan_for(self._scheduler, graph)
            self._attrs[call] = graph.nodes[0].attrs
        for x in {*call.flat().values(), *call.outputs}:
            if not x.is_weight and x.layout.size and 0 not in x.layout.shape:
                data = np.full_like(x.parent, 0xFF) if blank else x.parent
                self._scheduler.write(self._state("", x), x.dtype.decode(data))
        self._plans[call].run()
        return {
            name: np.concatenate([self._read(segment) for segment in target])
            for name, target in call.targets().items()
        }

    def route(self, call: Call) -> Route:
        return route_of(self._plans[call])

    def judge(self, call: Call, results: Results) -> Outcome:
        tables = [x if isinstance(x, tuple) else (x,) for x in call.operands.values()]
        operands = [np.concatenate([segment.values() for segment in table]) for table in tables]
        types = [table[0].dtype for table in tables]
        attrs = self._attrs[call]
        declared = {Precision(), *self._device.precisions}
        precision = max(declared, key=lambda each: (each.block, each.kind != "f32"))
        allowed = Precision() if call.lossless and precision.kind == "int8" else precision
        bounds = None if call.exact else tolerance(call.op, operands, types, attrs, allowed)
        # Only the cases of `copy` have subnormal inputs, which may flush.
        sources = types if call.op is ops.copy else []
        expected, worst = call.op.evaluate(operands, attrs), 0.0
        for at, (name, (first, *_)) in enumerate(call.targets().items()):
            bound, stored = bounds[at] if bounds else np.zeros(()), [first.dtype, *sources]
            try:
                got, free = results[name], call.free_nans
                worst = max(worst, judge(name, got, expected[at], bound, stored, free_nans=free))
            except ViolationError as violation:
                for note in dict.fromkeys(self._plans[call].schedule.notes):
                    violation.add(str(note))
                raise
        return Outcome(self.route(call), (str(precision),), worst)

    def _graph(self, call: Call) -> Graph:
        graph = Graph()

        def tensor(name: str, x: Operand) -> Tensor:
            storage = self._weight(name, x) if x.is_weight else self._state(name, x)
            return x.layout.within(graph.tensor(storage))

        arguments: dict[str, Any] = {
            name: [tensor(name, part) for part in x] if isinstance(x, tuple) else tensor(name, x)
            for name, x in call.operands.items()
        }
        if outputs := tuple(tensor("out", out) for out in call.outputs):
            arguments["out"] = outputs if len(outputs) > 1 else outputs[0]
        call.op(**arguments, **call.attrs)
        return graph

    def _read(self, x: Operand) -> Array:
        if 0 in x.layout.shape:
            return x.values()
        return x.values(x.dtype.encode(self._scheduler.read(self._state("", x))))

    def _state(self, name: str, x: Operand) -> State:
        return self._states.setdefault(id(x.parent), State(name, x.dtype, (x.layout.size,)))

    def _weight(self, name: str, x: Operand) -> Weight:
        shape = x.layout.shape if x.layout.plain else (x.layout.size,)
        weight = Weight.from_bytes(name, x.dtype, shape, x.parent)
        return self._weights.setdefault((id(x.parent), shape), weight)


def counting(size: int) -> Call:
    """A call that adds two i32 vectors, as the simplest check that a device works."""
    layout, ramp = Layout((size,), (1,), 0, size), i32.encode(np.arange(size))
    a, b, out = (Operand.holding(i32, layout, x, tag) for tag, x in enumerate((ramp, ramp, None)))
    return Call(ops.binary, {"a": a, "b": b}, (out,), {"kind": "add"})
