"""Plans, which are schedules bound to memory and compiled."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence

import numpy as np

from opdock.backend import Buffer, Step
from opdock.dtypes import Array, Bytes
from opdock.errors import InputError
from opdock.scheduling.device_storage import Location
from opdock.scheduling.liveness import Liveness
from opdock.scheduling.loans import Loans
from opdock.scheduling.lock import locked
from opdock.scheduling.pieces import to_step
from opdock.scheduling.queue import Allocation, Joint, Queue, Span, Ticket
from opdock.scheduling.runs import Action, Backlog, Leg, Output, Run, raise_errors
from opdock.scheduling.schedule import Schedule
from opdock.scheduling.staging import Launch, Stage, Transfer, devices_of, legs
from opdock.storage import Storage, Values


class Plan:
    """A graph ready to run. It keeps alive all that it binds, and no other plan can change it."""

    def __init__(
        self,
        schedule: Schedule,
        queues: Sequence[Queue],
        places: Sequence[Mapping[Storage, Location]],
        backlog: Backlog,
        loans: Loans,
    ) -> None:
        self.schedule: Schedule = schedule
        self._backlog, self._lock, self._loans = backlog, backlog.lock, loans
        self._queues, self._places = queues, places
        self._last: weakref.ref[Run] | None = None
        self.memory: tuple[dict[str, int], ...] = tuple(
            sizes | {"program": 0} for sizes in schedule.memory
        )
        """The schedule's `memory`, with what the compiled programs say that they hold."""
        liveness = Liveness(schedule._stages, {x.storage for x in schedule._outputs.values()})

        def span(storage: Storage, device: int) -> Span:
            return Span(queues[device], *places[device][storage], storage.nbytes)

        def action(stage: Stage) -> Action:
            if isinstance(stage, Launch):
                queue = queues[stage.device]
                executable = queue.compile(*bind(stage, queue, places[stage.device], liveness))
                if queue.device.interface >= (1, 1):
                    self.memory[stage.device]["program"] += executable.program.memory_used()
                return lambda tickets: tickets.append(queue.launch(executable))
            if isinstance(stage, Transfer):
                return _copy_action(
                    span(stage.storage, stage.source), span(stage.storage, stage.target)
                )
            return _all_reduce_action(
                [span(part.storage, device) for device, part in stage.parts.items()]
            )

        # Inputs are gathered on the host, so that each input buffer takes one write.
        staged: dict[int, dict[Allocation, Bytes]] = {}
        self._slots: dict[Storage, list[Array]] = {x: [] for x in schedule._inputs.values()}
        results: dict[Storage, Span] = {}
        for device, layout in enumerate(schedule._layouts):
            results |= {storage: span(storage, device) for storage in layout.outputs.places}
            buffers = staged[device] = {}
            for storage in layout.inputs.places:
                allocation, offset = places[device][storage]
                if allocation not in buffers:
                    buffers[allocation] = np.zeros(allocation.size, np.uint8)
                data = buffers[allocation][offset : offset + storage.nbytes]
                self._slots[storage].append(storage.dtype.decode(data).reshape(storage.shape))
        self._outputs = {name: (t, results.get(t.storage)) for name, t in schedule._outputs.items()}
        self._lazy_outputs: dict[str, Output] = {}
        for name, home in schedule._lazy_outputs.items():
            tensor, _ = self._outputs.pop(name)
            self._lazy_outputs[name] = tensor, None if home is None else span(tensor.storage, home)

        def leg(stages: Sequence[Stage]) -> Leg:
            devices = frozenset(device for stage in stages for device in devices_of(stage))
            # A device gets its inputs in the first leg that uses it.
            uploads = [
                (queues[at], *x) for at in sorted(devices) for x in staged.pop(at, {}).items()
            ]
            return Leg(devices, uploads, [action(stage) for stage in stages])

        self._first, *self._later = map(leg, legs(schedule._stages))

    def explain(self) -> str:
        """Where the ops run, what memory they take, and each departure from the graph."""
        return self.schedule.explain()

    def run(self, inputs: Mapping[str, Values] | None = None) -> dict[str, Array]:
        return self.submit(inputs).result()

    @locked
    def submit(self, inputs: Mapping[str, Values] | None = None) -> Run:
        """Start a run. The caller may change `inputs` at once, and submit any plan again."""
        inputs, declared = {} if inputs is None else inputs, self.schedule._inputs
        if not isinstance(inputs, Mapping):
            raise InputError(f"inputs go by name, in a dict, and not in a {type(inputs).__name__}")
        if inputs.keys() != declared.keys():
            raise InputError(f"the plan takes the inputs {list(declared)}, not {list(inputs)}")
        backlog = self._backlog
        if self._loans:
            self._loans.check([layout.states for layout in self.schedule._layouts])
        for name, storage in declared.items():
            values = storage._checked(inputs[name])
            for slot in self._slots[storage]:
                slot[...] = values
        if self._outputs and self._last and (last := self._last()):
            last._finish()  # This run is about to reuse the buffers of its outputs.
        backlog.save_lazy_outputs()
        if backlog.profiler:
            return backlog.profiler(self)
        if backlog.runs:
            backlog.wait_turn(self._first.devices)
        tickets: list[Ticket] = []
        self._first.start(tickets)
        run = Run(backlog, tickets, self._outputs, self._lazy_outputs, self._later)
        self._last = weakref.ref(run)
        return run


def bind(
    launch: Launch, queue: Queue, places: Mapping[Storage, Location], liveness: Liveness
) -> tuple[Sequence[Step], set[Allocation]]:
    """The steps of a launch as its device takes them, and the memory that they use."""

    def locate(storage: Storage) -> tuple[Buffer, int]:
        allocation, offset = places[storage]
        return allocation.buffer, offset

    steps = [to_step(call.node, locate, call.workspace, call.group) for call in launch.calls]
    used = {places[tensor.storage][0] for call in launch.calls for tensor in call.tensors()}
    if queue.device.interface < (1, 1):
        return steps, used
    return liveness.dataflow(launch, steps, locate), used


def _copy_action(source: Span, target: Span) -> Action:
    if (program := target.queue.device.compile_copy(source.region, target.region)) is not None:
        joint = Joint(program, [source], [target])
        return lambda tickets: tickets.extend(joint.launch())

    def copy(tickets: list[Ticket]) -> None:
        data = source.read()
        # Forget the launches that succeeded, or a run with many copies would take quadratic time.
        tickets[:] = [ticket for ticket in tickets if ticket.error or not ticket.done]
        raise_errors(tickets)
        target.write(data)

    return copy


def _all_reduce_action(parts: Sequence[Span]) -> Action:
    regions = [part.region for part in parts]
    if (program := regions[0].device.compile_all_reduce(regions)) is not None:
        joint = Joint(program, [], parts)
        return lambda tickets: tickets.extend(joint.launch())

    def add(tickets: list[Ticket]) -> None:
        total, *others = (part.read().view(np.float32) for part in parts)
        with np.errstate(all="ignore"):
            for other in others:
                total += other
        for part in parts:
            part.write(total.view(np.uint8))

    return add
