"""Mutants whose copies between devices, or all-reduces, go wrong."""

from collections.abc import Sequence

import numpy as np

from opdock.backend import Bytes, Fence, Finished, Program, Region
from opdock_conformance.interpreter import Script, bytes_of
from opdock_conformance.mutants.base import mutant
from opdock_conformance.mutants.programs import Queued

_COPY, _SUMS = "claims/copy between devices", "claims/all-reduce"


def _bytes(region: Region) -> Bytes:
    return bytes_of(region.buffer)[region.offset :][: region.size]


class Joined(Queued):
    """Has both joint programs. Correct, so long as nothing is overridden."""

    def compile_copy(self, source: Region, target: Region) -> Program:
        def start() -> Fence:
            self.catch_up([target, source])
            self.copy(source, target)
            return Finished()

        return Script(start)

    def compile_all_reduce(self, regions: Sequence[Region]) -> Program:
        def start() -> Fence:
            self.catch_up(regions)
            self.add(regions)
            return Finished()

        return Script(start)

    def catch_up(self, regions: Sequence[Region]) -> None:
        for region in regions:
            assert isinstance(region.device, Queued)
            region.device.drain()

    def copy(self, source: Region, target: Region) -> None:
        _bytes(target)[...] = _bytes(source)

    def add(self, regions: Sequence[Region]) -> None:
        total = sum(_bytes(region).view(np.float32) for region in regions)
        for region in regions:
            _bytes(region).view(np.float32)[...] = total


@mutant("joint: a copy does not wait for the run that writes its source", _COPY)
class EarlyCopy(Joined):
    def catch_up(self, regions: Sequence[Region]) -> None:
        super().catch_up(regions[:1])


@mutant("joint: the source's next run overtakes a copy", _COPY)
class LateCopy(Joined):
    def __init__(self) -> None:
        super().__init__()
        self._copies: list[tuple[Region, Region]] = []

    def copy(self, source: Region, target: Region) -> None:
        self._copies.append((source, target))

    def drain(self) -> None:
        while self._copies:
            super().copy(*self._copies.pop(0))
        super().drain()

    def compile_copy(self, source: Region, target: Region) -> Program:
        queued = super().compile_copy(source, target)
        return Script(lambda: queued.run() and self.launch([]))


@mutant("joint: an all-reduce leaves out the last elements", _SUMS)
class ShortSums(Joined):
    def add(self, regions: Sequence[Region]) -> None:
        super().add([Region(x.device, x.buffer, x.offset, x.size // 16 * 16) for x in regions])
