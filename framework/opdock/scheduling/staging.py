"""Groups consecutive calls on one device into a program, with copies between the devices."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from opdock.backend import Device
from opdock.errors import DeviceError
from opdock.scheduling.lowering import Placed
from opdock.scheduling.pieces import Piece, to_step
from opdock.splitting.base import AllReduce
from opdock.storage import Input, State, Storage


@dataclass(frozen=True)
class Launch:
    """Consecutive calls on one device, which become one program."""

    device: int
    calls: tuple[Placed, ...]


@dataclass(frozen=True)
class Transfer:
    """Copies all of a storage, so that every view of it stays valid."""

    storage: Storage
    source: int
    target: int


Stage = Launch | Transfer | AllReduce


def stage(
    calls: Iterable[Placed | AllReduce], devices: Sequence[Device]
) -> tuple[list[Stage], dict[Storage, int]]:
    """The stages in order, and the device that holds each written storage at the end."""
    stages: list[Stage] = []
    current: dict[Storage, list[int]] = {}  # The devices that are up to date, the writer first.
    pending: list[Placed] = []

    def fetch(storage: Storage, device: int) -> None:
        if isinstance(storage, Input | Piece) or not storage.nbytes:
            return
        holders = current.setdefault(
            storage, [storage.device if isinstance(storage, State) else device]
        )
        if device not in holders:
            # Copy from the last device to get it, so that a pipeline's earlier ones can go on.
            stages.append(Transfer(storage, holders[-1], device))
            holders.append(device)

    def launch() -> None:
        if pending:
            stages.append(Launch(pending[0].device, _grouped(pending, devices[pending[0].device])))
            pending.clear()

    for call in calls:
        if isinstance(call, AllReduce):
            launch()
            for device, part in call.parts.items():
                fetch(part.storage, device)
                current[part.storage] = [device]
            stages.append(call)
            continue
        if pending and call.device != pending[0].device:
            launch()
        pending.append(call)
        # Outputs are fetched too, as a call may write only part of its storage.
        for tensor in call.node.tensors():
            fetch(tensor.storage, call.device)
        for tensor in call.node.writes():
            current[tensor.storage] = [call.device]
    launch()
    for storage in current:
        if isinstance(storage, State):
            fetch(storage, storage.device)
    return stages, {storage: holders[0] for storage, holders in current.items()}


def devices_of(stage: Stage) -> Collection[int]:
    if isinstance(stage, Launch):
        return (stage.device,)
    return (stage.source, stage.target) if isinstance(stage, Transfer) else stage.parts.keys()


def exchanged(stage: Stage, device: int) -> list[Storage]:
    """What `stage` takes from `device`, or brings to it."""
    if isinstance(stage, Launch) or device not in devices_of(stage):
        return []
    return [stage.storage if isinstance(stage, Transfer) else stage.parts[device].storage]


def legs(stages: Iterable[Stage]) -> list[list[Stage]]:
    """The stages, divided before each transfer to a device that the run has not used yet."""
    divided: list[list[Stage]] = [[]]
    visited: set[int] = set()
    for stage in stages:
        if isinstance(stage, Transfer) and visited and stage.target not in visited:
            divided.append([])
        divided[-1].append(stage)
        visited.update(devices_of(stage))
    return divided


def _grouped(calls: Sequence[Placed], device: Device) -> tuple[Placed, ...]:
    marked, free = list(calls), 0
    groups = list(device.fuse([to_step(call.node, workspace=call.workspace) for call in calls]))
    for group in groups:
        if not isinstance(group, range):
            raise DeviceError(
                f"{device.info.name}'s fuse must give ranges, and gave a {type(group).__name__}"
            )
    for group in sorted(groups, key=lambda group: group.start):
        if group.step != 1 or not free <= group.start < group.stop <= len(calls):
            raise DeviceError(f"{device.info.name} proposed an overlapping or empty group, {group}")
        for index in group:
            marked[index] = replace(calls[index], group=group.start)
        free = group.stop
    return tuple(marked)
