"""Runs of plans, and how consecutive runs overlap in a pipeline of devices.

A run is one or more legs, each of which ends where the next hands its result to another device.
Only the first leg starts at once. The others start when the run's result is wanted, or when a later
run needs a device that they use. So consecutive runs keep every device of a pipeline busy, and
each device still sees them in order.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from opdock.dtypes import Array, Bytes
from opdock.errors import DeviceError, InputError
from opdock.scheduling.lock import DeviceLock
from opdock.scheduling.queue import Allocation, Queue, Span, Ticket, without_frames
from opdock.tensor import Tensor

if TYPE_CHECKING:
    from opdock.scheduling.plan import Plan

Action: TypeAlias = Callable[[list[Ticket]], None]
"""One launch, copy or all-reduce. It adds to the run's tickets, and may drop those that passed."""
Output: TypeAlias = tuple[Tensor, Span | None]
"""An output, and where it lies unless it is empty."""

_MOST_JOINED = 256 << 10


class Leg(NamedTuple):
    """The part of a run between two transfers to devices that it has not used yet."""

    devices: frozenset[int]
    uploads: Sequence[tuple[Queue, Allocation, Bytes]]
    actions: Sequence[Action]

    def start(self, tickets: list[Ticket]) -> None:
        for queue, allocation, data in self.uploads:
            queue.write(allocation, 0, data)
        for action in self.actions:
            action(tickets)

    def detached(self) -> Leg:
        """This leg with a copy of its inputs, which the plan's next run cannot change."""
        return self._replace(uploads=[(queue, to, data.copy()) for queue, to, data in self.uploads])


class Backlog:
    """The runs of one scheduler that have legs to go, oldest first, and the lock on its devices."""

    def __init__(self, lock: DeviceLock) -> None:
        self.lock = lock
        self.runs: list[Run] = []
        self.profiler: Callable[[Plan], Run] | None = None
        """While a profile is taken, this runs each plan, whose inputs are staged."""
        self.in_scratch: weakref.WeakSet[Run] = weakref.WeakSet()
        """The run whose lazy outputs the scratch holds, for as long as anyone could read them."""

    def save_lazy_outputs(self) -> None:
        """Copy them to the host, since the scratch is about to be used again."""
        if self.in_scratch:
            for run in list(self.in_scratch):
                run._save_lazy_outputs()
            self.in_scratch.clear()

    def wait_turn(self, devices: frozenset[int], before: Run | None = None) -> None:
        """Advance the runs, or those older than `before`, until they are done with `devices`."""
        for run in list(self.runs):
            if run is before:
                return
            while any(leg.devices & devices for leg in run._legs):
                self.advance(run)

    def advance(self, run: Run) -> None:
        """Start the next leg of `run`. An error is stored on the run, and not raised."""
        self.wait_turn(run._legs[0].devices, run)
        # The run counts as failed until the leg has started, which an interrupt may prevent.
        (leg, *later), cut_short = run._legs, DeviceError("the run was cut short")
        run._legs, run._error = [], cut_short
        try:
            leg.start(run._tickets)
        except DeviceError as error:
            run._error = without_frames(error)
        else:
            run._legs, run._error = later, None
        self._prune()

    def advance_all(self) -> None:
        """Start a leg of each run, so that a pipeline stays busy while it empties."""
        self._prune()
        for run in list(self.runs):
            if run._legs:
                self.advance(run)

    def flush(self) -> None:
        while self.runs:
            self.advance_all()

    def _prune(self) -> None:
        self.runs = [run for run in self.runs if run._legs]


class Run:
    """One submitted run of a plan."""

    def __init__(
        self,
        backlog: Backlog,
        tickets: list[Ticket],
        outputs: Mapping[str, Output],
        lazy_outputs: Mapping[str, Output],
        later: Sequence[Leg],
    ) -> None:
        self._backlog, self._tickets, self._outputs = backlog, tickets, outputs
        self._values: dict[str, Array] | None = None
        self._lazy_outputs, self._saved = lazy_outputs, dict[str, Array]()
        self._legs: list[Leg] = []
        self._error: DeviceError | None = None
        """Why a leg could not start, if one could not."""
        if lazy_outputs:
            backlog.in_scratch.add(self)
        if later:
            self._legs += (leg.detached() for leg in later)
            backlog.runs.append(self)

    def result(self, timeout: float | None = None) -> dict[str, Array]:
        """Wait for the outputs, or raise the error, which leaves written state undefined."""
        deadline = None if timeout is None else time.monotonic() + timeout
        values = self._backlog.lock.run(lambda: self._finish(deadline), timeout)
        raise_errors(self._tickets)
        if self._error:
            raise self._error
        return values

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Array:
        """Rows `start:stop` of any output. Of a lazy one, only those are copied from its device.

        While a run is referenced, the scheduler's next run first copies all its lazy outputs.
        """
        values = self.result()

        def rows() -> Array:
            if name in self._lazy_outputs:
                return _read(*self._lazy_outputs[name], slice(start, stop))
            if self._error:
                raise self._error
            if (array := values.get(name, self._saved.get(name))) is None:
                raise InputError(f"the plan has no output named {name!r}")
            return array[start:stop]

        return self._backlog.lock.run(rows)

    def _save_lazy_outputs(self) -> None:
        try:
            self._finish()
            if not self._error and not any(ticket.error for ticket in self._tickets):
                self._saved = {name: _read(*x) for name, x in self._lazy_outputs.items()}
        except DeviceError as error:  # It is this run's, and not that of the next.
            self._error = without_frames(error)
        self._lazy_outputs = {}

    def _finish(self, deadline: float | None = None) -> dict[str, Array]:
        if self._values is None:
            while self._legs:
                if deadline is None:
                    self._backlog.advance_all()
                else:  # A transfer through the host would wait with no limit.
                    self._wait(deadline)
                    self._backlog.advance(self)
            failed = self._wait(deadline) or self._error
            self._values = {} if failed else _read_all(self._outputs)
            self._outputs = {}  # A finished run keeps no device memory.
        return self._values

    def _wait(self, deadline: float | None) -> bool:
        """Wait for all that has started, and say whether any of it failed."""
        failed = False
        for ticket in self._tickets:
            ticket.queue.wait(ticket, deadline and deadline - time.monotonic())
            failed |= ticket.error is not None
        return failed


def _read_all(outputs: Mapping[str, Output]) -> dict[str, Array]:
    """Small outputs of one buffer take one read, since each read waits for the device."""
    spans = [span for _, span in outputs.values() if span]
    if 1 < len(spans) == len(outputs) and len({span.allocation for span in spans}) == 1:
        queue, allocation = spans[0].queue, spans[0].allocation
        if (size := max(span.offset + span.size for span in spans)) <= _MOST_JOINED:
            data = queue.read(allocation, 0, size)
            return {
                name: np.ndarray(tensor.shape, tensor.dtype.numpy, data, span.offset).copy()
                for (name, (tensor, _)), span in zip(outputs.items(), spans, strict=True)
            }
    return {name: _read(*output) for name, output in outputs.items()}


def _read(tensor: Tensor, span: Span | None, rows: slice | None = None) -> Array:
    shape = tensor.shape
    if rows:
        start, stop, _ = rows.indices(shape[0])
        shape = (max(stop - start, 0), *shape[1:])
        if span:
            row = span.size // tensor.shape[0]
            span = replace(span, offset=span.offset + start * row, size=shape[0] * row)
    return np.ndarray(shape, tensor.dtype.numpy, span.read() if span and span.size else None)


def raise_errors(tickets: Iterable[Ticket]) -> None:
    for ticket in tickets:
        if ticket.error:
            raise ticket.error
