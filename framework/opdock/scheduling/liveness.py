"""Which of a launch's values come from before it, and which outlive it."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from opdock.dataflow import Dataflow, Value
from opdock.scheduling.pieces import Locate, Piece
from opdock.scheduling.staging import Launch, Stage, devices_of, exchanged
from opdock.steps import Step, View
from opdock.storage import Storage


class Liveness:
    """`results` are the temporaries that the caller reads after a run."""

    def __init__(self, stages: Sequence[Stage], results: Collection[Storage]) -> None:
        self._results = results
        self._first: dict[tuple[Storage, int], Stage] = {}
        self._last: dict[tuple[Storage, int], Stage] = {}
        for stage in stages:
            for device in devices_of(stage):
                calls = stage.calls if isinstance(stage, Launch) else ()
                used = {tensor.storage for call in calls for tensor in call.tensors()}
                for storage in used.union(exchanged(stage, device)):
                    self._first.setdefault((storage, device), stage)
                    self._last[storage, device] = stage

    def dataflow(self, launch: Launch, steps: Sequence[Step], locate: Locate) -> Dataflow:
        """The dataflow of `steps`, which are the calls of `launch`."""
        written = {tensor.storage for call in launch.calls for tensor in call.node.writes()}
        values: dict[Storage, Value] = {}

        def value(storage: Storage) -> Value:
            if storage not in values:
                whole = View.dense(*locate(storage), storage.dtype, storage.shape)
                if isinstance(storage, Piece) and storage.packing:
                    whole = replace(whole, packing=storage.packing)
                key, lasting = (storage, launch.device), type(storage) is not Storage
                wanted = lasting or storage in self._results or self._last[key] is not launch
                values[storage] = Value(
                    whole,
                    live_in=lasting or self._first[key] is not launch,
                    live_out=wanted and storage in written,
                    constant=isinstance(storage, Piece),
                )
            return values[storage]

        views = (view for step in steps for view in step.views)
        tensors = (tensor for call in launch.calls for tensor in call.tensors())
        return Dataflow(steps, zip(views, (value(x.storage) for x in tensors), strict=True))
