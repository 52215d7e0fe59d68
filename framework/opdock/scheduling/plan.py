"""Plans, which are schedules bound to memory and compiled, and their runs."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from opdock.backend import Buffer
from opdock.dtypes import Array, Bytes
from opdock.errors import DeviceTimeoutError, InputError
from opdock.scheduling.pieces import to_step
from opdock.scheduling.queue import Allocation, Joint, Queue, Span, Ticket
from opdock.scheduling.residence import Place
from opdock.scheduling.schedule import Schedule
from opdock.scheduling.staging import Launch
from opdock.storage import Storage
from opdock.tensor import Tensor

_Stage = Callable[[list[Ticket]], None]
"""Does its part of a run, given the tickets of the run so far."""


class Run:
    """One submitted run of a plan."""

    def __init__(
        self,
        lock: threading.RLock,
        tickets: Sequence[Ticket],
        outputs: Mapping[str, tuple[Tensor, Span | None]],
    ) -> None:
        self._lock, self._tickets, self._outputs = lock, tickets, outputs
        self._values: dict[str, Array] | None = None

    def result(self, timeout: float | None = None) -> dict[str, Array]:
        """Wait for the outputs, or raise the error, which leaves written state undefined."""
        deadline = None if timeout is None else time.monotonic() + timeout
        if not self._lock.acquire(timeout=-1 if timeout is None else max(timeout, 0)):
            raise DeviceTimeoutError(f"another thread held the devices for {timeout} s")
        try:
            values = self._finish(deadline)
        finally:
            self._lock.release()
        _raise_errors(self._tickets)
        return values

    def _finish(self, deadline: float | None = None) -> dict[str, Array]:
        if self._values is None:
            failed = False
            for ticket in self._tickets:
                ticket.queue.wait(ticket, deadline and deadline - time.monotonic())
                failed |= ticket.error is not None
            self._values = {} if failed else {name: self._read(name) for name in self._outputs}
            self._outputs = {}  # A finished run keeps no device memory.
        return self._values

    def _read(self, name: str) -> Array:
        tensor, span = self._outputs[name]
        return np.ndarray(tensor.shape, tensor.dtype.numpy, span.read() if span else None)


class Plan:
    """A graph ready to run. It keeps alive all that it binds, and no other plan can change it."""

    def __init__(
        self,
        schedule: Schedule,
        queues: Sequence[Queue],
        places: Sequence[Mapping[Storage, Place]],
        lock: threading.RLock,
    ) -> None:
        self.schedule = schedule
        self._lock = lock
        self._last: weakref.ref[Run] | None = None

        def span(storage: Storage, device: int) -> Span:
            return Span(queues[device], *places[device][storage], storage.nbytes)

        self._stages = [
            _launcher(stage, queues[stage.device], places[stage.device])
            if isinstance(stage, Launch)
            else _copier(span(stage.storage, stage.source), span(stage.storage, stage.target))
            for stage in schedule._stages
        ]

        # Inputs are gathered on the host, so that each input buffer takes one write.
        self._uploads: dict[Allocation, tuple[Queue, Bytes]] = {}
        self._slots: dict[Storage, list[Array]] = {x: [] for x in schedule._inputs.values()}
        results: dict[Storage, Span] = {}
        for device, share in enumerate(schedule._shares):
            results |= {storage: span(storage, device) for storage in share.outputs.places}
            for storage in share.inputs.places:
                allocation, offset = places[device][storage]
                if allocation not in self._uploads:
                    self._uploads[allocation] = queues[device], np.zeros(allocation.size, np.uint8)
                data = self._uploads[allocation][1][offset : offset + storage.nbytes]
                self._slots[storage].append(storage.dtype.decode(data).reshape(storage.shape))
        self._outputs = {name: (t, results.get(t.storage)) for name, t in schedule._outputs.items()}

    def explain(self) -> str:
        """Where the ops run, what memory they take, and each departure from the graph."""
        return self.schedule.explain()

    def run(self, inputs: Mapping[str, ArrayLike] | None = None) -> dict[str, Array]:
        return self.submit(inputs).result()

    def submit(self, inputs: Mapping[str, ArrayLike] | None = None) -> Run:
        """Start a run. The caller may change `inputs` at once, and submit any plan again."""
        inputs, declared = {} if inputs is None else inputs, self.schedule._inputs
        if not isinstance(inputs, Mapping):
            raise InputError(f"inputs go by name, in a dict, and not in a {type(inputs).__name__}")
        if inputs.keys() != declared.keys():
            raise InputError(f"the plan takes the inputs {list(declared)}, not {list(inputs)}")
        with self._lock:
            for name, storage in declared.items():
                values = storage.fitting(inputs[name])
                for slot in self._slots[storage]:
                    slot[...] = values
            if self._outputs and self._last and (last := self._last()):
                last._finish()  # This run is about to reuse the buffers of its outputs.
            for allocation, (queue, data) in self._uploads.items():
                queue.write(allocation, 0, data)
            tickets: list[Ticket] = []
            for stage in self._stages:
                stage(tickets)
            run = Run(self._lock, tickets, self._outputs)
            self._last = weakref.ref(run)
            return run


def _launcher(launch: Launch, queue: Queue, places: Mapping[Storage, Place]) -> _Stage:
    def locate(storage: Storage) -> tuple[Buffer, int]:
        allocation, offset = places[storage]
        return allocation.buffer, offset

    steps = [to_step(call.node, locate, call.workspace, call.group) for call in launch.calls]
    executable = queue.compile(steps, {allocation for allocation, _ in places.values()})
    return lambda tickets: tickets.append(queue.launch(executable))


def _copier(source: Span, target: Span) -> _Stage:
    if (program := target.queue.device.compile_copy(source.region, target.region)) is not None:
        joint = Joint(program, [source], [target])
        return lambda tickets: tickets.extend(joint.launch())

    def copy(tickets: list[Ticket]) -> None:
        data = source.read()
        _raise_errors(tickets)
        target.write(data)

    return copy


def _raise_errors(tickets: Sequence[Ticket]) -> None:
    for ticket in tickets:
        if ticket.error:
            raise ticket.error
