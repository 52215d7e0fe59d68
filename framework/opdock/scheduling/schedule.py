"""A schedule: every decision about a graph, made before anything is allocated."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from opdock import ops
from opdock.backend import Device, DeviceInfo
from opdock.dtypes import f32, i32
from opdock.errors import GraphError, OutOfMemoryError
from opdock.graph import Graph, Node
from opdock.precision import Precision
from opdock.scheduling.liveness import Liveness
from opdock.scheduling.lowering import Lowering, Note, Placed, check_size, needed
from opdock.scheduling.memory import Layout, lay_out_scratch, side_by_side
from opdock.scheduling.pieces import Piece, to_step, unallocated
from opdock.scheduling.placement import improved
from opdock.scheduling.staging import Launch, Stage, Transfer, exchanged, stage
from opdock.simulated import Wrapper
from opdock.splitting.base import AllReduce, Split
from opdock.storage import Input, State, Storage
from opdock.tensor import Tensor
from opdock.units import format_bytes


@dataclass(frozen=True)
class DeviceLayout:
    """What one device holds for a schedule."""

    info: DeviceInfo
    pieces: tuple[Piece, ...]
    states: tuple[State, ...]
    scratch: Layout
    inputs: Layout
    outputs: Layout
    program_bytes: int
    """The most that its programs will hold."""

    @functools.cached_property
    def _weight_bytes(self) -> int:
        return sum(side_by_side(self.pieces, self.info).sizes)

    @property
    def memory(self) -> dict[str, int]:
        return {
            "weight": self._weight_bytes,
            "state": sum(state.nbytes for state in self.states),
            "scratch": sum(self.scratch.sizes),
            "input": sum(self.inputs.sizes),
            "output": sum(self.outputs.sizes),
            "program": self.program_bytes,
        }

    def without(self, other: DeviceLayout) -> DeviceLayout:
        """This layout, less the weights and state that `other` has too."""
        loaded, kept = {(piece.weight, piece.form) for piece in other.pieces}, set(other.states)
        pieces = tuple(piece for piece in self.pieces if (piece.weight, piece.form) not in loaded)
        return replace(self, pieces=pieces, states=tuple(x for x in self.states if x not in kept))


@dataclass(frozen=True)
class Schedule:
    """Where each op of a graph runs and what memory that takes. It holds none of that memory."""

    _devices: tuple[Device, ...]
    _stages: tuple[Stage, ...]
    _layouts: tuple[DeviceLayout, ...]
    _inputs: Mapping[str, Storage]
    _outputs: Mapping[str, Tensor]
    _lazy_outputs: Mapping[str, int | None]
    """The device in whose scratch each lies, unless it is empty."""
    notes: tuple[Note, ...]
    """Each decomposition, conversion, split, fallback and move, once for each call."""

    @staticmethod
    def of(graph: Graph, devices: Sequence[Device], split: Split | None = None) -> Schedule:
        """Schedule a graph for a scheduler that is yet to be made, of these devices and split."""
        return make_schedule(graph, devices, split or Split())

    @property
    def memory(self) -> tuple[dict[str, int], ...]:
        """For each device, the bytes by purpose, including those that other plans may use too.

        The purposes are those of buffers, and `program` for what compiled programs hold.
        """
        return tuple(layout.memory for layout in self._layouts)

    def memory_beside(self, other: Schedule, *more: Schedule) -> tuple[dict[str, int], ...]:
        """`memory`, less the weights and state that plans of the others hold already."""
        by_device = zip(*(each._layouts for each in (self, other, *more)), strict=True)
        return tuple(functools.reduce(DeviceLayout.without, each).memory for each in by_device)

    def check_fits(self) -> None:
        """Raise `OutOfMemoryError` unless all of it fits the memory that was free."""
        for layout in self._layouts:
            check_fits(layout.memory, layout.info)

    def explain(self) -> str:
        lines: list[str] = []
        for device, layout in enumerate(self._layouts):
            counts = Counter(map(_described, _calls_on(self._stages, device)))
            if counts or layout.states:
                free = format_bytes(layout.info.free_memory)
                lines.append(f"{layout.info.name}: {_sizes(layout.memory)}; {free} free")
                programs = len(_launches_on(self._stages, device))
                lines[-1] += f"; {programs} programs" * (programs > 1)
                lines += (f"  {n:5} x {call}" for call, n in counts.most_common())
        moved = {
            "copies between devices": [x.storage for x in self._stages if isinstance(x, Transfer)],
            "all-reduces": [x.reads()[0].storage for x in self._stages if isinstance(x, AllReduce)],
        }
        for kind, storages in moved.items():
            if storages:
                size = format_bytes(sum(storage.nbytes for storage in storages))
                lines.append(f"{kind}: {len(storages)}, {size} a run")
        lines += (f"{note} (x{count})" for note, count in Counter(self.notes).items())
        if not any(note.kind == "fallback" for note in self.notes):
            lines.append("no fallback")
        return "\n".join(lines)


def check_fits(needs: Mapping[str, int], info: DeviceInfo) -> None:
    if sum(needs.values()) > info.free_memory:
        free = format_bytes(info.free_memory)
        raise OutOfMemoryError(
            f"not enough memory on {info.name}: {_sizes(needs)}, but {free} is free"
        )


def make_schedule(graph: Graph, devices: Sequence[Device], split: Split) -> Schedule:
    infos = [device.info for device in devices]
    # Each output is read back whole, so one that is a view gets a temporary of its own.
    tail, outputs = Graph(), {}
    for name, tensor in graph.outputs.items():
        direct = type(tensor.storage) is Storage and tensor._whole
        outputs[name] = tensor if direct else ops.copy(replace(tensor, graph=tail))
    nodes = needed([*graph.nodes, *tail.nodes], (tensor.storage for tensor in outputs.values()))
    calls, spread = (Split() if _pinned(nodes) else split)._spread(nodes, outputs)
    outputs = dict(spread)
    results = {tensor.storage: None for tensor in outputs.values() if tensor.size}

    lowering = Lowering(devices, infos)
    for call in calls if calls is nodes else needed(calls, results):
        lowering.place(call)
    placed: Sequence[Placed | AllReduce] = lowering.placed
    if calls is nodes:  # A split has made its own choices.
        placed = improved([call for call in placed if isinstance(call, Placed)], lowering)
    stages, holders = stage(placed, devices)
    for name, tensor in outputs.items():
        if tensor.size and tensor.storage not in holders:
            raise GraphError(f"output {name!r} is never written")

    lazy = {name: holders.get(outputs[name].storage) for name in graph._lazy_outputs}
    eager = {x.storage: None for name, x in outputs.items() if x.size and name not in lazy}

    layouts = []
    for device, info in enumerate(infos):
        used = {t.storage: None for call in _calls_on(stages, device) for t in call.tensors()}
        for storage in (storage for each in stages for storage in exchanged(each, device)):
            check_size(storage, info)
            used[storage] = None
        pieces = tuple(s for s in used if isinstance(s, Piece))
        states = tuple(s for s in used if isinstance(s, State) and s.device == device)
        inputs = side_by_side((s for s in used if isinstance(s, Input)), info)
        kept = side_by_side((s for s in eager if holders[s] == device), info)
        rest = used.keys() - {*pieces, *states, *inputs.places, *kept.places}
        scratch = lay_out_scratch(stages, device, info, rest, results)
        programs = _program_bytes(stages, results, device, devices[device])
        layouts.append(DeviceLayout(info, pieces, states, scratch, inputs, kept, programs))
    return Schedule(
        tuple(devices),
        tuple(stages),
        tuple(layouts),
        dict(graph.inputs),
        outputs,
        lazy,
        tuple(lowering.notes),
    )


def _pinned(nodes: Sequence[Node]) -> bool:
    """Whether these calls write a pinned state. Then all that they use must be pinned."""
    written = (tensor.storage for node in nodes for tensor in node.writes())
    if not (pinned := next((x for x in written if isinstance(x, State) and x.pinned), None)):
        return False
    for storage in (tensor.storage for node in nodes for tensor in node.tensors()):
        if isinstance(storage, State) and not storage.pinned:
            raise GraphError(f"a graph writes {pinned.name}, so {storage.name} must be pinned too")
    return True


def _program_bytes(
    stages: Sequence[Stage], results: Collection[Storage], at: int, device: Device
) -> int:
    if device.interface < (1, 1) or not _has_program_memory(device):
        return 0
    liveness, total = Liveness(stages, results), 0
    for launch in _launches_on(stages, at):
        steps = [to_step(x.node, workspace=x.workspace, group=x.group) for x in launch.calls]
        total += device.program_memory(liveness.dataflow(launch, steps, unallocated))
    return total


def _has_program_memory(device: Device) -> bool:
    """Whether it is worth making the steps to ask."""
    method = type(device).program_memory
    if isinstance(device, Wrapper) and method is Wrapper.program_memory:
        return _has_program_memory(device.inner)
    return method is not Device.program_memory


def _launches_on(stages: Sequence[Stage], device: int) -> list[Launch]:
    return [x for x in stages if isinstance(x, Launch) and x.device == device]


def _calls_on(stages: Sequence[Stage], device: int) -> Iterator[Placed]:
    return (call for launch in _launches_on(stages, device) for call in launch.calls)


def _described(call: Placed) -> str:
    """As `matmul on q8_0 (precision int8/32)`. Plain f32 goes without saying."""
    types = sorted(map(str, {tensor.dtype for tensor in call.node.tensors()} - {f32, i32}))
    stored = f" on {' and '.join(types)}" if types else ""
    precision = call.support.precision
    return call.node.op.name + stored + f" (precision {precision})" * (precision != Precision())


def _sizes(memory: Mapping[str, int]) -> str:
    parts = ", ".join(f"{purpose} {format_bytes(size)}" for purpose, size in memory.items() if size)
    return f"needs {format_bytes(sum(memory.values()))} ({parts})"
