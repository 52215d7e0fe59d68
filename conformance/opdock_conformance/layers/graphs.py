"""The `graphs` layer: chains that a backend may fuse, through the planner that reuses memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from opdock import DType, Graph, Plan, Scheduler, State, Tensor, Weight, dtypes, ops
from opdock.backend import Array, Bytes, Declined, Device, Step, Supported
from opdock.dtypes import f16, f32, i32
from opdock.simulated import Wrapper
from opdock_conformance import oracle
from opdock_conformance.audit import Watched, companions, plan_for, route_of
from opdock_conformance.calls import Call
from opdock_conformance.cases import Case, Outcome, Part, Subject
from opdock_conformance.combinations.chains import long_chain
from opdock_conformance.combinations.scenarios import Scenario
from opdock_conformance.drawing import Drawer
from opdock_conformance.interpreter import Companion
from opdock_conformance.operands import Layout

_RUNS = 2
_MANY_STEPS = 8300, 1
"""Before and after a chain. A deep model with decomposed ops has programs this long."""
_PROGRAM_LENGTHS = (*[70, 140] * 6, 280, 540, 1100)
_WIDTHS = (32, 64, 96, 256, 8, 40, 130)


@dataclass(frozen=True)
class Leaf(Part):
    role: Literal["input", "weight", "state"]
    dtype: DType
    shape: tuple[int, ...]
    data: tuple[Bytes, ...] = field(repr=False)
    """An input has other bytes for each run."""

    def values(self, run: int = 0) -> Array:
        return self.dtype.decode(self.data[run]).reshape(self.shape)


@dataclass(frozen=True)
class Ref(Part):
    """A view of a leaf or of a result."""

    name: str
    layout: Layout

    def __str__(self) -> str:
        return f"{self.name}{self.layout}"


@dataclass(frozen=True)
class Line(Part):
    op: ops.Op
    operands: Mapping[str, Ref]
    attrs: Mapping[str, Any]
    result: str

    def __str__(self) -> str:
        arguments = [
            *map(str, self.operands.values()),
            *(f"{k}={v!r}" for k, v in self.attrs.items()),
        ]
        return f"{self.result} = " * bool(self.result) + f"{self.op}({', '.join(arguments)})"


@dataclass(frozen=True)
class Network(Case):
    leaves: Mapping[str, Leaf]
    lines: tuple[Line, ...]
    outputs: tuple[Ref, ...]
    elsewhere: tuple[str, ...]
    """Ops that another device runs, so that tensors cross between the two."""

    def check(self, device: Device) -> Outcome:
        def play(other: Device) -> oracle.Outputs:
            return self._run(other)[0]

        expected, watched = oracle.reference(play), Watched(device)
        others = [Companion()] if self.elsewhere else companions(watched)
        got, plan = self._run(_Without(watched, self.elsewhere), *others)
        worst = oracle.hold_to(expected, got, play, watched.declared, plan.schedule.notes)
        return watched.outcome(route_of(plan), worst)

    def _run(self, *devices: Device) -> tuple[oracle.Outputs, Plan]:
        graph, results = Graph(), dict[str, Array]()
        tensors = {name: _declare(graph, name, leaf) for name, leaf in self.leaves.items()}
        for line in self.lines:
            operands = {key: x.layout.within(tensors[x.name]) for key, x in line.operands.items()}
            tensors[line.result] = line.op(**operands, **line.attrs)
        for ref in self.outputs:
            graph.output(ref.name, ref.layout.within(tensors[ref.name]))
        states = {
            x.storage: self.leaves[x.storage.name]
            for x in map(tensors.__getitem__, self.leaves)
            if isinstance(x.storage, State)
        }
        with Scheduler(*devices) as scheduler:
            plan = plan_for(scheduler, graph)
            for state, leaf in states.items():
                scheduler.write(state, leaf.values())
            for run in range(_RUNS):
                outputs = plan.run({name: self.leaves[name].values(run) for name in graph.inputs})
                outputs |= {
                    state.name: scheduler.read(state).astype(np.float32) for state in states
                }
                results |= {f"run {run}: {name}": values for name, values in outputs.items()}
        return results, plan

    def __str__(self) -> str:
        leaves = (f"{name}: {x.role} {x.dtype}{list(x.shape)}" for name, x in self.leaves.items())
        lines = [f"{_RUNS} runs of this graph", *leaves, *map(str, self.lines)]
        lines.append(f"outputs: {', '.join(map(str, self.outputs))}")
        return "\n".join([*lines, *(f"another device runs {op}" for op in self.elsewhere)])


def _declare(graph: Graph, name: str, leaf: Leaf) -> Tensor:
    if leaf.role == "input":
        return graph.input(name, leaf.dtype, leaf.shape)
    if leaf.role == "state":
        return graph.tensor(State(name, leaf.dtype, leaf.shape))
    return graph.tensor(Weight.from_bytes(name, leaf.dtype, leaf.shape, leaf.data[0]))


class _Without(Wrapper):
    def __init__(self, inner: Device, declined: Sequence[str]) -> None:
        super().__init__(inner)
        self._declined = declined

    def supports(self, step: Step) -> Supported | Declined:
        return Declined("by choice") if step.op.name in self._declined else super().supports(step)


class _GraphDrawer:
    """Draws a graph motif by motif. Each motif takes a matrix of `rows` rows and gives another."""

    def __init__(self, d: Drawer) -> None:
        self.d, self._rng, self._graph = d, d.rng(), Graph()
        self.rows = d.tokens([2, 1, 1, 3, 8, 17, 40])
        self._types = d.pick([[f32], [f16, f32], [dtypes.q8_0], [dtypes.q4_0, dtypes.q8_0, f32]])
        self._leaves: dict[str, Leaf] = {}
        self._lines: list[Line] = []
        self._names: dict[object, str] = {}
        self._matrices = [self.leaf("input", f32, self.normal(_RUNS, self.rows, self.width()))]
        self._ends = [self._matrices[0]]

    def width(self) -> int:
        return self.d.pick(_WIDTHS[:4] if self._types[0].block > 1 else _WIDTHS)

    def normal(self, *shape: int) -> Array:
        return self._rng.standard_normal(shape)

    def ids(self, limit: int, *shape: int) -> Tensor:
        """Ids that differ along the first axis, if there are enough."""
        columns = np.stack([self._rng.permutation(max(limit, shape[0])) for _ in range(_RUNS)])
        offsets = self._rng.integers(limit, size=(_RUNS, 1, *shape[1:]))
        firsts = columns[:, : shape[0]].reshape(_RUNS, -1, *[1] * len(shape[1:]))
        return self.leaf("input", i32, (firsts + offsets) % limit)

    def leaf(
        self, role: Literal["input", "weight", "state"], dtype: DType, values: Array
    ) -> Tensor:
        each = values if role == "input" else values[None]
        name = f"{role[0]}{len(self._leaves)}"
        self._leaves[name] = Leaf(role, dtype, each.shape[1:], tuple(map(dtype.encode, each)))
        tensor = _declare(self._graph, name, self._leaves[name])
        self._names[tensor.storage] = name
        return tensor

    def vector(self, x: Tensor) -> Tensor:
        return self.leaf("weight", f32, self.normal(x.shape[-1]))

    def matrix(self, *shape: int) -> Tensor:
        dtype, values = self.d.pick(self._types), self.normal(*shape) * shape[-1] ** -0.5
        return self.leaf("weight", f32 if shape[-1] % dtype.block else dtype, values)

    def like(self, x: Tensor) -> Tensor:
        """An earlier matrix of this shape, if there is one."""
        return self.d.pick([other for other in self._matrices if other.shape == x.shape] or [x])

    def call(self, op: ops.Op, **arguments: Any) -> Tensor:
        tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
        attrs = {name: x for name, x in arguments.items() if name not in tensors}
        result: Tensor = op(**arguments)
        name = f"t{len(self._lines)}" if result is not None else ""
        self._lines.append(Line(op, {key: self._ref(x) for key, x in tensors.items()}, attrs, name))
        if result is not None:
            self._names[result.storage] = name
            if result.dtype is f32 and result.shape[-1] > 1 and result.size % self.rows == 0:
                self._matrices.append(result.reshape(self.rows, -1))
        return result

    def extend(self) -> None:
        """Most motifs continue the chain. The rest branch off, and share an intermediate."""
        source = self.d.pick(self._matrices[::-1]) if self.d.chance(4) else self._ends.pop()
        self._ends.append(self.d.pick(_MOTIFS)(self, source))

    def finish(self, elsewhere: tuple[str, ...]) -> Network:
        extras = [x for x in self._matrices[1:] if self.d.chance(6)]
        outputs = {ref.name: ref for ref in map(self._ref, [*self._ends, *extras])}
        return Network(self._leaves, tuple(self._lines), tuple(outputs.values()), elsewhere)

    def _ref(self, x: Tensor) -> Ref:
        return Ref(self._names[x.storage], Layout.of(x))


def _elementwise(s: _GraphDrawer, x: Tensor) -> Tensor:
    if s.d.chance(2):
        return s.call(ops.unary, kind=s.d.pick(["neg", "silu", "gelu", "relu", "tanh"]), x=x)
    a, b = (x, s.vector(x) if s.d.chance(2) else s.like(x))[:: s.d.pick([1, -1])]
    return s.call(ops.binary, kind=s.d.pick(["add", "mul", "sub"]), a=a, b=b)


def _linear(s: _GraphDrawer, x: Tensor, width: int = 0) -> Tensor:
    y = s.call(ops.matmul, a=x, b=s.matrix(width or s.width(), x.shape[-1]))
    return _elementwise(s, y) if s.d.chance(3) else y


def _matmul_chain(s: _GraphDrawer, x: Tensor) -> Tensor:
    return _linear(s, _linear(s, _linear(s, x)))


def _norm(s: _GraphDrawer, x: Tensor) -> Tensor:
    if s.d.chance(2):
        x = s.call(ops.binary, kind="add", a=x, b=s.like(x))
    if s.d.chance(3):
        y = s.call(ops.layer_norm, x=x, weight=s.vector(x), bias=s.vector(x), eps=1e-2)
    else:
        y = s.call(ops.rms_norm, x=x, weight=s.vector(x), eps=s.d.pick([1e-2, 0.5]))
    return s.d.pick([_linear, _elementwise, _rotation])(s, y)


def _gated(s: _GraphDrawer, x: Tensor) -> Tensor:
    width, kind = s.width(), s.d.pick(ops.glu.kinds)
    if s.d.chance(3):
        both = s.call(ops.matmul, a=x, b=s.matrix(2 * width, x.shape[-1]))
        gate, up = both[:, :width], both[:, width:]
    else:
        gate, up = (s.call(ops.matmul, a=x, b=s.matrix(width, x.shape[-1])) for _ in "gu")
    if s.d.chance(4):
        return s.call(ops.binary, kind="mul", a=s.call(ops.unary, kind=kind, x=gate), b=up)
    gate, up = (gate, up)[:: s.d.pick([1, -1])]
    y = s.call(ops.glu, kind=kind, gate=gate, up=up)
    return _linear(s, y, x.shape[-1]) if s.d.chance(2) else y


def _softmax_or_reduce(s: _GraphDrawer, x: Tensor) -> Tensor:
    if s.d.chance(2):
        return s.call(ops.softmax, x=_elementwise(s, x))
    top = s.call(ops.reduce, kind=s.d.pick(ops.reduce.kinds[::-1]), x=x)
    return s.call(ops.binary, kind="sub", a=x, b=top)


def _rotation(s: _GraphDrawer, x: Tensor) -> Tensor:
    heads = x.reshape(s.rows, 1 if x.shape[1] % 4 else 2, -1)
    angles = s.normal(_RUNS, s.rows, heads.shape[2] // s.d.pick([2, 4]))
    cos, sin = (s.leaf("input", f32, part(angles)) for part in (np.cos, np.sin))
    y = s.call(ops.rope, x=heads, cos=cos, sin=sin, pairs=s.d.pick(ops.rope.pairings))
    return (_cached(s, y) if s.d.chance(2) else y).reshape(*x.shape)


def _cached(s: _GraphDrawer, x: Tensor) -> Tensor:
    table = s.leaf("state", s.d.pick([f32, f16]), s.normal(s.rows + 2, *x.shape[1:]))
    s.call(ops.scatter_rows, table=table, ids=s.ids(s.rows + 2, s.rows), rows=x)
    return s.call(ops.gather_rows, table=table, ids=s.ids(s.rows + 2, s.rows))


def _experts(s: _GraphDrawer, x: Tensor) -> Tensor:
    ids, width = s.ids(4, s.rows, 2), s.width()
    gate, up = (
        s.call(ops.matmul_experts, experts=s.matrix(4, width, x.shape[1]), a=x[:, None], ids=ids)
        for _ in "gu"
    )
    y = s.call(ops.glu, kind="silu", gate=gate, up=up)
    y = s.call(ops.binary, kind="mul", a=y, b=s.leaf("input", f32, s.normal(_RUNS, s.rows, 2, 1)))
    return s.call(ops.binary, kind="add", a=y[:, 0], b=y[:, 1])


def _copies(s: _GraphDrawer, x: Tensor) -> Tensor:
    if s.d.chance(2):
        return s.call(ops.copy, x=s.call(ops.copy, x=x, dtype=f16), dtype=f32)
    return s.call(ops.copy, x=s.call(ops.unary, kind="neg", x=x.transpose()).transpose())


_MOTIFS: Sequence[Callable[[_GraphDrawer, Tensor], Tensor]] = (
    *(_elementwise, _linear, _matmul_chain, _norm, _gated),
    *(_softmax_or_reduce, _rotation, _cached, _experts, _copies),
)


def _network(d: Drawer, elsewhere: tuple[str, ...] = ()) -> Network:
    drawer = _GraphDrawer(d)
    d.several(drawer.extend, 7)
    return drawer.finish(elsewhere)


def _mixed(d: Drawer) -> Network:
    return _network(d, (d.pick([ops.binary, ops.unary, ops.matmul, ops.copy]).name,))


def _long_program(d: Drawer) -> Scenario:
    """Each step is judged by itself, so the program can be as long as a model's."""
    layout = d.layout((d.tokens([2, 1, 1, 4, 17, 32]), d.pick([32, 8, 64, 128, 256, 40])))
    x = d.place(f32, layout, f32.encode(d.values(layout.shape)))
    first = Call(ops.copy, {"x": x}, (d.place(f32, layout),))
    return Scenario(first, followers=long_chain(d, first, d.pick(_PROGRAM_LENGTHS)))


SUBJECTS = [
    Subject("graphs", "chains", _network, 2, cost=2),
    Subject("graphs", "two devices", _mixed, 0.6, cost=2),
    Subject("graphs", "long programs", _long_program, 0.25, cost=20),
    Subject("graphs", "many steps", lambda d: replace(_long_program(d), padding=_MANY_STEPS), 0),
]
