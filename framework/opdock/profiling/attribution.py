"""Finds the missing kernel behind each step, and the call that each copy is for."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from opdock.scheduling.lowering import Lowering, Origin, Placed
from opdock.scheduling.schedule import Schedule
from opdock.scheduling.staging import Launch, Stage, Transfer
from opdock.storage import Storage


class Cause(NamedTuple):
    scope: str = ""
    origin: Origin | None = None


def with_origins(schedule: Schedule) -> list[Stage]:
    """Its stages, with an origin for each call that the first device cannot run.

    Such a call has none yet if it followed its state or a split to another device, and so was never
    offered to the first.
    """
    trial = Lowering(schedule._devices, [layout.info for layout in schedule._layouts])
    origins: dict[int, Origin | None] = {}

    def traced(call: Placed) -> Placed:
        if call.origin:
            return call
        if (key := id(call.written)) not in origins:  # The pieces of one call share its origin.
            origins[key] = trial.lack(call, 0)
        return replace(call, origin=origins[key])

    return [
        replace(x, calls=tuple(map(traced, x.calls))) if isinstance(x, Launch) and x.device else x
        for x in schedule._stages
    ]


def causes(stages: Sequence[Stage]) -> list[Cause]:
    """One for each stage. A transfer is for the reader or the writer that left its own device."""
    found = [Cause()] * len(stages)
    writers: dict[Storage, Cause] = {}
    waiting: dict[Storage, int] = {}
    scope = ""
    for at, stage in enumerate(stages):
        if isinstance(stage, Transfer):
            found[at], waiting[stage.storage] = writers.get(stage.storage, Cause()), at
        elif isinstance(stage, Launch):
            for call, origin in zip(stage.calls, _nearest_fallbacks(stage), strict=True):
                cause = Cause(scope := call.node.scope, origin)
                for tensor in call.node.tensors():
                    transfer = waiting.pop(tensor.storage, None)
                    if transfer is not None and (origin or not found[transfer].origin):
                        found[transfer] = cause
                writers.update((tensor.storage, cause) for tensor in call.node.writes())
        else:
            found[at] = Cause(scope)
    return found


def _nearest_fallbacks(launch: Launch) -> Iterator[Origin | None]:
    """For each call, the last so far that fell back to this device, or else the first to come.

    A call that merely moved here, to be with its neighbours, thus passes its copies on to them.
    """
    away = [x.origin if x.origin and x.origin.home != x.device else None for x in launch.calls]
    nearest = next(filter(None, away), None)
    for origin in away:
        nearest = origin or nearest
        yield nearest
