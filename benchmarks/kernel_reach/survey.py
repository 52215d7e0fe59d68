"""Finds what a device's planner can name, by planning many calls. Nothing is compiled or run."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from unittest import mock

import numpy as np

from opdock import FallbackWarning, Graph, GraphError, OutOfMemoryError, Scheduler
from opdock.backend import Buffer, Bytes, Device, Finished, Program, Purpose, Step, Tuner, View
from opdock.simulated import Wrapper
from opdock_conformance.interpreter import Script

from . import backends, calls


class _Nothing(Buffer):
    def write(self, offset: int, data: Bytes) -> None:
        pass

    def read(self, offset: int, size: int) -> Bytes:
        return np.zeros(size, np.uint8)

    def close(self) -> None:
        pass


class _Planner(Wrapper):
    """A device with no memory, whose programs only note their kernels."""

    def __init__(self, inner: Device) -> None:
        super().__init__(inner)
        self.named: set[object] = set()
        self._candidate, self._candidates = 0, 1

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        return _Nothing()

    def pack(self, data: Bytes, target: View) -> None:
        pass

    def compile(self, steps: Sequence[Step]) -> Program:
        self.named.update(backends.fused(steps))
        return self.inner.compile(steps)

    def close(self) -> None:
        """Leave the inner device open."""

    def make_program(self, *arguments: Any, **_: Any) -> Program:
        self.named |= backends.kernels_of(arguments)
        return Script(Finished)

    def choose(
        self, shape_class: str, candidates: Sequence[Any], measure: Callable[..., float]
    ) -> Any:
        """Stands in for `Tuner.choose`."""
        self._candidates = max(self._candidates, len(candidates))
        return candidates[self._candidate % len(candidates)]

    def plan(self, graph: Graph) -> None:
        """Plan it once for each candidate that tuning could choose."""
        self._candidate, self._candidates = 0, 1
        while self._candidate < self._candidates:
            with Scheduler(self) as scheduler, suppress(GraphError, OutOfMemoryError):
                scheduler.compile(graph)
            self._candidate += 1


def planned(device: Device) -> set[str]:
    planner = _Planner(device)
    with (
        mock.patch.object(*backends.program_maker(device), planner.make_program),
        mock.patch.object(Tuner, "choose", planner.choose),
        warnings.catch_warnings(action="ignore", category=FallbackWarning),
    ):
        for graph in calls.graphs():
            planner.plan(graph)
    return set(map(str, planner.named))
