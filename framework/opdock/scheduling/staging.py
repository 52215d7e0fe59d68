"""Cut placed calls into one program for each stay on a device, with copies between them."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from opdock.backend import Device
from opdock.errors import DeviceError
from opdock.scheduling.lowering import Placed
from opdock.scheduling.pieces import Piece, to_step
from opdock.storage import Input, State, Storage


@dataclass(frozen=True)
class Launch:
    device: int
    calls: tuple[Placed, ...]


@dataclass(frozen=True)
class Transfer:
    """Copies all of a storage, so that every view of it stays valid."""

    storage: Storage
    source: int
    target: int


Stage = Launch | Transfer


def stage(
    calls: Iterable[Placed], devices: Sequence[Device]
) -> tuple[list[Stage], dict[Storage, int]]:
    """The stages in order, and the device that holds each written storage at the end."""
    stages: list[Stage] = []
    current: dict[Storage, list[int]] = {}  # Who has the latest bytes, the last writer first.
    for device, stay in itertools.groupby(calls, key=lambda call: call.device):
        run = list(stay)
        for call in run:
            # Outputs are fetched too, as a call may write only part of its storage.
            for storage in (tensor.storage for tensor in call.node.tensors()):
                if isinstance(storage, Input | Piece) or not storage.nbytes:
                    continue
                home = storage.device if isinstance(storage, State) else device
                holders = current.setdefault(storage, [home])
                if device not in holders:
                    stages.append(Transfer(storage, holders[0], device))
                    holders.append(device)
            for tensor in call.node.writes():
                current[tensor.storage] = [device]
        stages.append(Launch(device, _grouped(run, devices[device])))
    for storage, holders in current.items():
        if isinstance(storage, State) and storage.device not in holders and storage.nbytes:
            stages.append(Transfer(storage, holders[0], storage.device))
    return stages, {storage: holders[0] for storage, holders in current.items()}


def _grouped(calls: Sequence[Placed], device: Device) -> tuple[Placed, ...]:
    marked, free = list(calls), 0
    groups = device.fuse([to_step(call.node, workspace=call.workspace) for call in calls])
    for group in sorted(groups, key=lambda group: group.start):
        if group.step != 1 or not free <= group.start < group.stop <= len(calls):
            raise DeviceError(f"{device.info.name} proposed an overlapping or empty group, {group}")
        for index in group:
            marked[index] = replace(calls[index], group=group.start)
        free = group.stop
    return tuple(marked)
