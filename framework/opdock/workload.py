"""The distinct steps that a program's plans give a device, so that they can be checked ahead."""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version

from opdock.backend import Buffer, Device, Purpose
from opdock.dtypes import Bytes
from opdock.errors import DeviceError
from opdock.scheduling.lowering import Placed
from opdock.scheduling.pieces import Piece, to_step
from opdock.scheduling.schedule import Schedule
from opdock.scheduling.staging import Launch
from opdock.steps import Step, View
from opdock.storage import Input, State, Storage
from opdock.tensor import dense_strides

_LONGEST_GROUP = 8
"""A longer fusion group is sampled in parts, or its sample might need the whole model's memory."""
_SEGMENT_BYTES = 2 << 20
"""A segment of state is cut to about this. Its real length follows the memory that is free."""
_RECURRENT_SLOTS = 5
"""A recurrence keeps this many, for a check to update one in place, snapshot, fork and start."""


@dataclass(frozen=True)
class Placeholder(Buffer):
    """In a workload's step, it stands for the buffer of one tensor."""

    purpose: Purpose
    number: int
    """Tells apart the buffers of one purpose within a sample."""
    name: str = field(default="", repr=False)
    """The name of the real weight that `source` reads."""
    source: Callable[[], Bytes] | None = field(default=None, repr=False, compare=False)
    """Reads a weight's plain bytes, in a sample that was asked for with its weights."""

    def write(self, offset: int, data: Bytes) -> None:
        raise DeviceError("a placeholder has no memory to write")

    def read(self, offset: int, size: int) -> Bytes:
        raise DeviceError("a placeholder has no memory to read")

    def close(self) -> None:
        raise DeviceError("a placeholder has no memory to free")


class Workload:
    """What a program will run, for `Registry.objection_to` to check on a GPU.

    A verdict on it is found again by the steps of the `typical` schedules and by `key`, which must
    stand for all else that decides the `others`. Those are made only if there is no verdict yet.
    """

    def __init__(
        self,
        name: str,
        typical: Sequence[Schedule],
        others: Callable[[], Iterable[Schedule]] = tuple,
        key: str = "",
    ) -> None:
        self.name: str = name
        """What messages call it, such as "this model"."""
        self._typical, self._key = typical, key
        self._others = functools.cache(lambda: list(others()))

    def digest(self, device: Device) -> str | None:
        """Identifies what it gives `device` to run, or is None if that is nothing."""
        if not (samples := _samples(self._typical, device)):
            return None
        return _digest([version("opdock"), self._key, sorted(samples)])

    def samples(self, device: Device, *, weights: bool = False) -> dict[str, tuple[Step, ...]]:
        """Each distinct step and fusion group, on `Placeholder` buffers, by its digest.

        With `weights`, each can read the weights of its first use, and so cannot be pickled.
        """
        return _samples([*self._typical, *self._others()], device, weights)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


def _samples(
    schedules: Iterable[Schedule], device: Device, weights: bool = False
) -> dict[str, tuple[Step, ...]]:
    """Samples that a device cannot tell apart have the same digest."""
    alignment, samples = device.info.alignment, dict[str, tuple[Step, ...]]()
    for schedule in schedules:
        for stage in schedule._stages:
            if isinstance(stage, Launch) and schedule._devices[stage.device] is device:
                for calls in _alone_and_grouped(stage.calls):
                    steps = _detached(calls, weights)
                    described = [_described(step, alignment) for step in steps]
                    precisions = [call.support.precision for call in calls]
                    samples.setdefault(_digest([described, precisions]), steps)
    return samples


def _alone_and_grouped(calls: Sequence[Placed]) -> Iterator[Sequence[Placed]]:
    yield from ([call] for call in calls)
    for group, members in itertools.groupby(calls, lambda call: call.group):
        fused = list(members) if group is not None else []
        yield from (fused[at : at + _LONGEST_GROUP] for at in range(0, len(fused), _LONGEST_GROUP))


def _detached(calls: Sequence[Placed], weights: bool) -> tuple[Step, ...]:
    """Steps that hold nothing of the model but, if asked, the means to read its `weights`."""
    counts: Counter[Purpose] = Counter()

    @functools.cache
    def locate(storage: Storage) -> tuple[Buffer, int]:
        counts[purpose := _purpose(storage)] += 1
        if weights and isinstance(storage, Piece):
            return Placeholder(purpose, counts[purpose], storage.name, storage.read), 0
        return Placeholder(purpose, counts[purpose]), 0

    return tuple(_with_short_state(to_step(call.node, locate)) for call in calls)


def _purpose(storage: Storage) -> Purpose:
    if isinstance(storage, Piece):
        return "weight"
    if isinstance(storage, State):
        return "state"
    return "input" if isinstance(storage, Input) else "scratch"


def _with_short_state(step: Step) -> Step:
    segments = [segment for table in step.tables for segment in table]
    if not segments or not all(map(_is_state, segments)):
        return step
    page = step.attrs.get("page_size", 1)
    widest = max(1, *(x.dtype.nbytes(math.prod(x.shape[1:])) for x in segments))
    least = _RECURRENT_SLOTS if step.op.reads_tables and step.op.writes_tables else 1
    rows = page * max(least, _SEGMENT_BYTES // widest // page)
    return replace(step, tables=tuple(tuple(_cut(x, rows) for x in t) for t in step.tables))


def _is_state(view: View) -> bool:
    return isinstance(view.buffer, Placeholder) and view.buffer.purpose == "state"


def _cut(segment: View, rows: int) -> View:
    """At most `rows` of it, with its axes in the same order in memory."""
    shape = (min(rows, segment.shape[0]), *segment.shape[1:])
    order = sorted(range(len(shape)), key=lambda axis: -segment.strides[axis])
    strides = dict(zip(order, dense_strides([shape[axis] for axis in order]), strict=True))
    return replace(segment, shape=shape, strides=tuple(strides[at] for at in range(len(shape))))


def _described(step: Step, alignment: int) -> object:
    aligned = step.map(lambda view: replace(view, offset=view.offset % alignment))
    return step.op, dict(step.attrs), aligned.tables, aligned.inputs, aligned.outputs
