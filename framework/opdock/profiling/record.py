"""One profiled run's raw times. They become spans later, so that the run is not held up."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from opdock.backend import Timing
from opdock.dtypes import Array, i32
from opdock.graph import Node
from opdock.profiling.attribution import Cause
from opdock.profiling.spans import MissingKernel, ProfileSpan
from opdock.scheduling.lowering import Origin
from opdock.scheduling.staging import Launch
from opdock.storage import Constant, Storage
from opdock.tensor import Tensor


class Launched(NamedTuple):
    """A program's timings, and the host's clock at its launch and after its fence."""

    launch: Launch
    timings: Sequence[Timing]
    start: float
    stop: float


class Copied(NamedTuple):
    name: str
    device: int
    size: int
    cause: Cause
    start: float
    stop: float


@dataclass
class Record:
    indices: Mapping[Storage, Array]
    """The run's i32 inputs and states, on which the work of an op may depend."""
    fixed_costs: dict[int, tuple[int, int]]
    """The FLOPs and bytes of calls with no i32 input, by their ids. A plan's runs share them."""
    entries: list[Launched | Copied] = field(default_factory=list)
    _missing: dict[Origin, MissingKernel] = field(default_factory=dict)

    def spans(self) -> Iterator[ProfileSpan]:
        for entry in self.entries:
            if isinstance(entry, Launched):
                yield from self._steps(entry)
            else:
                yield ProfileSpan(
                    name=entry.name,
                    device=entry.device,
                    start=entry.start,
                    stop=entry.stop,
                    bytes=entry.size,
                    scope=entry.cause.scope,
                    missing=self._missing_kernel(entry.cause.origin),
                )

    def _steps(self, launched: Launched) -> Iterator[ProfileSpan]:
        launch, timings, start, stop = launched
        # The device's clock is its own, so its steps go midway between the launch and the fence.
        shift = (start + stop) / 2 - (timings[0].start + timings[-1].stop) / 2
        for timing in timings:
            calls = [launch.calls[index] for index in timing.steps]
            nodes = tuple(call.node for call in calls)
            flops, size = map(sum, zip(*map(self._cost, nodes), strict=True))
            scopes, origins = {node.scope for node in nodes}, {call.origin for call in calls}
            yield ProfileSpan(
                name="+".join(dict.fromkeys(node.op.name for node in nodes)),
                device=launch.device,
                start=timing.start + shift,
                stop=timing.stop + shift,
                calls=nodes,
                flops=flops,
                bytes=size,
                scope=scopes.pop() if len(scopes) == 1 else "",
                missing=self._missing_kernel(origins.pop()) if len(origins) == 1 else None,
            )

    def _missing_kernel(self, origin: Origin | None) -> MissingKernel | None:
        if origin is None:
            return None
        if origin not in self._missing:
            self._missing[origin] = MissingKernel(
                origin.note, origin.home, *self._cost(origin.node)
            )
        return self._missing[origin]

    def _cost(self, call: Node) -> tuple[int, int]:
        if (cost := self.fixed_costs.get(id(call))) is None:
            cost = call.op.flops(call, self._known), call.op.bytes_moved(call, self._known)
            if all(x.dtype is not i32 for x in call.inputs):
                self.fixed_costs[id(call)] = cost
        return cost

    def _known(self, x: Tensor) -> Array | None:
        if x.dtype is not i32:
            return None
        weight = getattr(x.storage, "weight", x.storage)  # A step reads a weight as a piece.
        whole = weight.read() if isinstance(weight, Constant) else self.indices.get(x.storage)
        if whole is None:
            return None
        strides = [i32.nbytes(stride) for stride in x.strides]
        return np.ndarray(x.shape, np.int32, whole, i32.nbytes(x.offset), strides)
