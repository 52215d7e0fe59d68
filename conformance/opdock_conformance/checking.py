"""Runs one case on a device, through the real scheduler, and judges it."""

import warnings
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from opdock import (
    FallbackWarning,
    Graph,
    GraphError,
    OutOfMemoryError,
    Scheduler,
    State,
    Tensor,
    Weight,
    ops,
)
from opdock.backend import Array, Device, Precision
from opdock_conformance.audit import Audited, blame
from opdock_conformance.cases import Case, Operand
from opdock_conformance.judge import judge
from opdock_conformance.values import least_normal

Route = Literal["native", "decomposed", "converted", "declined", "empty", "too large"]
RAN: tuple[Route, ...] = ("native", "decomposed", "converted")


@dataclass(frozen=True)
class Outcome:
    route: Route
    precision: Precision | None = None
    """None if the case did not run."""
    worst: float = 0.0
    """The largest error, as a share of its bound."""


def check(device: Device, case: Case) -> Outcome:
    """The outcome of a case that the device gets right, or else a `ViolationError`."""
    graph, states = _graph(case)
    with blame("a call"):
        audited = Audited(device)
        with Scheduler(audited) as scheduler, warnings.catch_warnings():
            warnings.simplefilter("ignore", FallbackWarning)
            # The audit turns the device's own errors into violations, so these two are the core's.
            try:
                plan = scheduler.compile(graph)
                for operand, state in states.items():
                    scheduler.write(state, operand.dtype.decode(operand.parent))
            except GraphError:
                return Outcome("declined")
            except OutOfMemoryError:
                return Outcome("too large")
            plan.run()
            targets = (segment for result in _written(case) for segment in result)
            results = {x: x.values(x.dtype.encode(scheduler.read(states[x]))) for x in targets}

    worst = _judge(case, dict(graph.nodes[0].attrs), audited.precision, results)
    if not any(values.size for values in results.values()):
        return Outcome("empty")  # The core sends no step with nothing to write.
    kinds = {note.kind for note in plan.schedule.notes}
    route: Route = (
        "decomposed" if "decomposed" in kinds else "converted" if "converted" in kinds else "native"
    )
    return Outcome(route, audited.precision, worst)


def _graph(case: Case) -> tuple[Graph, dict[Operand, State]]:
    graph = Graph()
    states: dict[Operand, State] = {}
    tensors: dict[Operand, Tensor] = {}
    for name, x in [*case.flat().items(), *(("out", out) for out in case.outputs)]:
        layout = x.layout
        if x in tensors:
            continue
        if x.is_weight:
            shape = layout.shape if layout.plain else (layout.size,)
            parent = graph.tensor(Weight.from_bytes(name, x.dtype, shape, x.parent))
        else:
            states[x] = State(name, x.dtype, (layout.size,))
            parent = graph.tensor(states[x])
        tensors[x] = parent.as_strided(layout.shape, layout.strides, layout.offset)
    arguments: dict[str, Any] = {
        name: [tensors[segment] for segment in x] if isinstance(x, tuple) else tensors[x]
        for name, x in case.operands.items()
    }
    if outputs := tuple(tensors[out] for out in case.outputs):
        arguments["out"] = outputs if len(outputs) > 1 else outputs[0]
    case.op(**arguments, **case.attrs)
    return graph, states


def _written(case: Case) -> list[tuple[Operand, ...]]:
    """The segments of each result."""
    if case.op.writes_tables:
        return [table for table in case.operands.values() if isinstance(table, tuple)]
    return [(out,) for out in case.outputs]


def _judge(
    case: Case, attrs: dict[str, Any], precision: Precision, results: dict[Operand, Array]
) -> float:
    operands = [
        np.concatenate([segment.values() for segment in x]) if isinstance(x, tuple) else x.values()
        for x in case.operands.values()
    ]
    bound = np.zeros(()) if case.exact else case.op.tolerance(operands, attrs, precision)
    # Only a copy's cases hold subnormals at the start.
    sources = [x.dtype for x in case.flat().values() if case.op is ops.copy]
    written, worst = _written(case), 0.0
    for at, expected in enumerate(case.op.evaluate(operands, attrs)):
        name = "table" if case.op.writes_tables else f"out{at}" if len(written) > 1 else "out"
        got = np.concatenate([results[segment] for segment in written[at]])
        dtype = written[at][0].dtype
        tiny = least_normal(dtype, *sources)
        share = judge(
            name, dtype, got, expected, bound, least_normal=tiny, free_nans=case.free_nans
        )
        worst = max(worst, share)
    return worst
