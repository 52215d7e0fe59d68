"""A call of one op, and how it is run through the real scheduler and judged."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from opdock import (
    DType,
    Graph,
    GraphError,
    OutOfMemoryError,
    Plan,
    Schedule,
    Scheduler,
    State,
    Tensor,
    Weight,
    ops,
)
from opdock.backend import Array, Bytes, Device, Precision
from opdock.dtypes import f32, i32
from opdock_conformance.audit import Audited, Watched, companions, plan_for, route_of
from opdock_conformance.cases import Case, NotRunError, Outcome, Overflow, Route, ViolationError
from opdock_conformance.judge import judge
from opdock_conformance.numerics import Declaration, of_op, without_int8
from opdock_conformance.operands import INPUT, OUTPUT, STATE, Layout, Operand, is_poison
from opdock_conformance.references import expect, joined

_LARGEST_F16 = float(np.finfo(np.float16).max)

Operands = Mapping[str, Operand | tuple[Operand, ...]]
Results = dict[str, Array]
Expectations = dict[str, tuple[Array, Array]]
"""Each result's values and their bounds, by name."""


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

    @property
    def types(self) -> tuple[DType, ...]:
        return tuple(segments[0].dtype for segments in self.segments())

    @property
    def subject(self) -> str:
        """The name of the subject that checks such a call by itself."""
        kinds = [value for value in self.attrs.values() if isinstance(value, str)]
        first, *others = self.types
        if self.op is ops.copy:
            types = [first, self.outputs[0].dtype]
        elif self.op is ops.matmul:
            types = others
        else:
            has_table = any(isinstance(x, tuple) for x in self.operands.values())
            types = [first] if has_table or self.op is ops.binary else []
        optional = (name for name in self.op.optional_inputs if name in self.operands)
        return f"ops/{' '.join(map(str, [self.op, *kinds, *types, *optional]))}"

    def segments(self) -> list[tuple[Operand, ...]]:
        """Each operand as a table. One that is no table has one segment."""
        return [x if isinstance(x, tuple) else (x,) for x in self.operands.values()]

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

    def map(self, change: Callable[[Operand], Operand]) -> Call:
        """The same call with each operand and output changed. Those that were one stay one."""
        changed = {x: change(x) for x in dict.fromkeys([*self.flat().values(), *self.outputs])}
        operands = {
            name: tuple(changed[part] for part in x) if isinstance(x, tuple) else changed[x]
            for name, x in self.operands.items()
        }
        return replace(self, operands=operands, outputs=tuple(changed[x] for x in self.outputs))

    def add_to(self, tensor: Callable[[str, Operand], Tensor]) -> None:
        """Call the op, given a function that gives each operand's parent in a graph."""

        def view(name: str, x: Operand) -> Tensor:
            return x.layout.within(tensor(name, x))

        arguments: dict[str, Any] = {
            name: [view(name, part) for part in x] if isinstance(x, tuple) else view(name, x)
            for name, x in self.operands.items()
        }
        if outputs := tuple(view("out", out) for out in self.outputs):
            arguments["out"] = outputs if len(outputs) > 1 else outputs[0]
        self.op(**arguments, **self.attrs)

    def graph(self) -> Graph:
        """A graph whose one node is the call, with its broadcasts and its defaults filled in."""
        graph, states = Graph(), dict[int, State]()
        self.add_to(lambda name, x: graph.tensor(_state(states, name, x)))
        return graph

    def runs_on(self, device: Device) -> bool:
        """Whether the device runs it with no other's help, whole or as parts."""
        graph, storages = Graph(), dict[int, State | Weight]()

        def parent(name: str, x: Operand) -> Tensor:
            storage = _weight(name, x) if x.is_weight else State(name, x.dtype, (x.layout.size,))
            return graph.tensor(storages.setdefault(id(x.parent), storage))

        try:
            self.add_to(parent)
            Schedule.of(graph, [device])
        except (GraphError, OutOfMemoryError):
            return False
        return True

    def expectations(self, precision: Precision) -> Expectations:
        """What a device that declares `precision` must give."""
        allowed = without_int8(precision) if self.lossless else precision
        # Narrow arithmetic does not hold every integer that a sum passes through.
        exact = self.exact and precision.accumulator == "f32"
        rows = [joined([segment.rows() for segment in each]) for each in self.segments()]
        attrs = self.graph().nodes[0].attrs
        pairs = expect(self.op, self.types, rows, attrs, None if exact else allowed)
        if exact and precision.narrow:
            pairs = [(x, precision.result_error(x.astype(np.float64))) for x, _ in pairs]
        return dict(zip(self.targets(), pairs, strict=True))

    def hold_to(self, expectations: Expectations, results: Results) -> float:
        """Judge `results`. Returns the worst error as a fraction of its bound."""
        return max(
            judge(name, results[name], *expected, self.rounded_to(name), free_nans=self.free_nans)
            for name, expected in expectations.items()
        )

    def overflow(self, expectations: Expectations, results: Results) -> Overflow | None:
        """For wrong `results`: what overflowed, if each of their other values is right."""
        if any(is_poison(x).any() for x in results.values()):
            return None  # It left a value unwritten, or read one that it should not have.
        in_range = {name: np.isfinite(x) & (abs(x) != _LARGEST_F16) for name, x in results.items()}
        finite = {
            name: np.where(in_range[name], results[name], expected)
            for name, (expected, _) in expectations.items()
        }
        try:
            self.hold_to(expectations, finite)
        except ViolationError:
            return None
        sizes = (abs(x.values()) for x in self.flat().values() if x.dtype is not i32)
        largest = max((x.max(initial=0, where=np.isfinite(x)) for x in sizes), default=0)
        return Overflow(self.subject, float(largest))

    def rounded_to(self, name: str) -> list[DType]:
        """The type of a result, and then any others in which a subnormal may have flushed."""
        # Only the cases of `copy` have subnormal inputs.
        return [self.targets()[name][0].dtype, *(self.types if self.op is ops.copy else ())]

    def heading(self) -> str:
        arguments = [*self.operands, *(f"{name}={value!r}" for name, value in self.attrs.items())]
        return f"{self.op.name}({', '.join(arguments)})" + ", an exact case" * self.exact

    def __str__(self) -> str:
        names = {operand: name for name, operand in self.flat().items()}
        lines = [self.heading(), *(f"{name}: {operand.show()}" for operand, name in names.items())]
        lines += (f"out: {f'in place of {names[x]}' if x in names else x}" for x in self.outputs)
        return "\n".join(lines)


@dataclass(frozen=True)
class _Compiled:
    plan: Plan
    operands: Sequence[Operand]
    """One for each parent that is written before a run."""
    inputs: Mapping[str, Operand]
    declared: set[Declaration]
    has_others: bool


class CallRunner:
    """Runs calls on a watched device. Operands with one parent keep one place in its memory."""

    def __init__(self, device: Device, audit: type[Audited] = Watched) -> None:
        self._device = audit(device)
        self._scheduler = Scheduler(self._device, *companions(self._device))
        self._states: dict[int, State] = {}
        self._weights: dict[tuple[int, tuple[int, ...]], Weight] = {}
        self._compiled: dict[Call, _Compiled] = {}
        self._after: dict[int, Bytes] = {}
        """The parents that have been read since the last run."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._scheduler.close()

    def compile(
        self, call: Call, later: Sequence[Call] = (), buffers: Mapping[str, str] | None = None
    ) -> Plan:
        """Make the program of `call` and the `later` calls.

        `buffers` has the kind of buffer of any operand or result that is not state or a weight.
        """
        if not any(np.prod(x.layout.shape) for target in call.targets().values() for x in target):
            raise NotRunError("empty")  # The core sends no step with nothing to write.
        named = call.flat() | {name: each[0] for name, each in call.targets().items()}
        kinds = {id(named[name].parent): kind for name, kind in (buffers or {}).items()}
        graph, tensors, inputs = Graph(), dict[int, Tensor](), dict[str, Operand]()

        def parent(name: str, x: Operand) -> Tensor:
            if x.is_weight:
                return graph.tensor(self._weight(name, x))
            if (key := id(x.parent)) not in tensors:
                if (kind := kinds.get(key, STATE) if _is_filled(x) else STATE) == INPUT:
                    inputs[name], tensors[key] = x, graph.input(name, x.dtype, (x.layout.size,))
                else:  # A temporary starts as a copy, so that it too has poison around it.
                    state = graph.tensor(_state(self._states, name, x))
                    tensors[key] = state if kind == STATE else ops.copy(state)
            return tensors[key]

        for each in call, *later:
            each.add_to(parent)
        for x in filter(_is_filled, call.outputs):
            if kinds.get(key := id(x.parent)) == OUTPUT:
                graph.output(str(key), tensors[key])
            elif key in kinds:
                ops.copy(tensors[key], out=graph.tensor(self._states[key]))
        every = [x for each in (call, *later) for x in (*each.flat().values(), *each.outputs)]
        written = {id(x.parent): x for x in every if _is_filled(x) and not x.is_weight}
        operands = [x for key, x in written.items() if kinds.get(key) != INPUT]
        self._device.declared.clear()
        programs, plan = self._device.programs, plan_for(self._scheduler, graph)
        if self._device.programs == programs and len(self._scheduler.devices) > 1:
            raise NotRunError("declined")
        compiled = _Compiled(plan, operands, inputs, set(self._device.declared), bool(later))
        self._compiled |= dict.fromkeys([call, *later], compiled)
        return plan

    def run(self, call: Call, *, blank: bool = False) -> Results:
        """Write the operands, or with `blank` all ones, and run the call's one program."""
        inputs = self.write(call, blank=blank)
        outputs = self._compiled[call].plan.run(inputs)
        self._after = {int(key): x.view(np.uint8) for key, x in outputs.items()}
        return self.results(call)

    def write(self, call: Call, *, blank: bool = False) -> dict[str, Array]:
        """Write the operands that are state, and give those that are inputs."""

        def values(x: Operand) -> Array:
            return x.dtype.decode(np.full_like(x.parent, 0xFF) if blank else x.parent)

        if call not in self._compiled:
            self.compile(call)
        compiled = self._compiled[call]
        for x in compiled.operands:
            self._scheduler.write(self._states[id(x.parent)], values(x))
        self._after = {}
        return {name: values(x) for name, x in compiled.inputs.items()}

    def results(self, call: Call) -> Results:
        """What the last run left in the call's targets."""
        return {
            name: joined([self.now(segment).values() for segment in target])
            for name, target in call.targets().items()
        }

    def now(self, x: Operand) -> Operand:
        """An operand as the last run left it. Blocks come as f32, since the core decodes them."""
        if not _is_filled(x):
            return x
        dtype = x.dtype if x.dtype.block == 1 else f32
        if (key := id(x.parent)) not in self._after:
            self._after[key] = dtype.encode(self._scheduler.read(self._states[key]))
        return replace(x, dtype=dtype, parent=self._after[key])

    def route(self, call: Call) -> Route:
        compiled = self._compiled[call]
        # A note names only an op, so it may be about another call of the program.
        is_native = compiled.has_others and self._declared_for(call)
        return "native" if is_native else route_of(compiled.plan, call.op)

    def precision(self, call: Call) -> Precision:
        """The loosest that the device declared for the call's own steps."""
        compiled, candidates = self._compiled[call], self._declared_for(call)
        if route_of(compiled.plan, call.op) != "native":
            candidates.add(of_op(call.op, compiled.declared, compiled.plan.schedule.notes))
        return candidates.pop() if len(candidates) == 1 else Precision.loosest(candidates)

    def judge(
        self, call: Call, results: Results, expectations: Expectations | None = None
    ) -> Outcome:
        precision = self.precision(call)
        expectations = expectations or call.expectations(precision)
        try:
            worst = call.hold_to(expectations, results)
        except ViolationError as violation:
            violation.overflow = call.overflow(expectations, results)
            for note in dict.fromkeys(self._compiled[call].plan.schedule.notes):
                violation.add(str(note))
            raise
        return Outcome(self.route(call), (str(precision),), worst)

    def _declared_for(self, call: Call) -> set[Precision]:
        declared = self._compiled[call].declared
        return {each for op, types, each in declared if (op, types) == (call.op, call.types)}

    def _weight(self, name: str, x: Operand) -> Weight:
        weight = _weight(name, x)
        return self._weights.setdefault((id(x.parent), weight.shape), weight)


def _weight(name: str, x: Operand) -> Weight:
    shape = x.layout.shape if x.layout.plain else (x.layout.size,)
    return Weight.from_bytes(name, x.dtype, shape, x.parent)


def _state(states: dict[int, State], name: str, x: Operand) -> State:
    return states.setdefault(id(x.parent), State(name, x.dtype, (x.layout.size,)))


def _is_filled(x: Operand) -> bool:
    return bool(x.layout.size) and 0 not in x.layout.shape


def counting(size: int) -> Call:
    """A call that adds two i32 vectors, as the simplest check that a device works."""
    layout, ramp = Layout((size,), (1,), 0, size), i32.encode(np.arange(size))
    a, b, out = (Operand.holding(i32, layout, x, tag) for tag, x in enumerate((ramp, ramp, None)))
    return Call(ops.binary, {"a": a, "b": b}, (out,), {"kind": "add"})
