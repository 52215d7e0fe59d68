"""Which device keeps a table of state: one that runs its ops, so that no step has to copy it."""

import contextlib
from collections import abc
from dataclasses import replace
from typing import NamedTuple

from opdock import Graph, GraphError, OutOfMemoryError, Schedule, State
from opdock.backend import Device


class StateHome(NamedTuple):
    device: int
    reason: str = ""
    """Why it is not the device that has the weights."""


def state_home(
    devices: abc.Sequence[Device],
    owner: int,
    graphs: abc.Sequence[Graph],
    names: abc.Container[str],
) -> StateHome:
    """The `owner`, or else the first device that runs all that `graphs` do with the named states.

    In `graphs`, those states are on device 0.
    """
    probes = _probes(graphs, names)
    if reason := _refusal(devices[owner], probes):
        for at, device in enumerate(devices):
            if at != owner and not _refusal(device, probes):
                return StateHome(at, reason)
    return StateHome(owner)


def _probes(graphs: abc.Sequence[Graph], names: abc.Container[str]) -> list[tuple[str, Graph]]:
    """Each distinct call on such a state, as its op's name and a graph of that call alone."""
    calls = {
        (str(node), *map(len, node.tables)): node
        for graph in graphs
        for node in graph.nodes
        if any(isinstance(x.storage, State) and x.storage.name in names for x, *_ in node.tables)
    }
    probes = []
    for node in calls.values():
        probe = Graph()
        tables = [[replace(x, graph=probe) for x in table] for table in node.tables]
        inputs = [probe.input(str(at), x.dtype, x.shape) for at, x in enumerate(node.inputs)]
        result = node.op(*tables, *inputs, **node.attrs)
        if node.outputs:
            probe.output("out", result)
        probes.append((node.op.name, probe))
    return probes


def _refusal(device: Device, probes: abc.Sequence[tuple[str, Graph]]) -> str:
    declined: dict[str, None] = {}
    for name, probe in probes:
        try:
            with contextlib.suppress(OutOfMemoryError):  # Planning will find sizes that fit.
                Schedule.of(probe, [device])
        except GraphError:
            declined[name] = None
    return f"{device.info.name} does not run {' or '.join(declined)} on it" if declined else ""
