"""Devices that run a program a step at a time, to time each step or to check its results."""

from __future__ import annotations

import itertools
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opdock import ops
from opdock.backend import Array, Bytes, Device, Fence, Finished, Program, Step, Supported, View
from opdock.simulated import Wrapper
from opdock_conformance.cases import ViolationError, blame
from opdock_conformance.judge import judge, tolerance

_ELEMENTS = 1 << 22
"""The most elements of a weight to hold in float64 at once."""


class _Stepwise(Wrapper):
    def compile(self, steps: Sequence[Step]) -> Program:
        def unit(at: int) -> object:
            return at if steps[at].group is None else (steps[at].group,)

        units = [[steps[at] for at in run] for _, run in itertools.groupby(range(len(steps)), unit)]
        return _Units(self, [(self.inner.compile(each), each) for each in units])

    @abstractmethod
    def run_unit(self, program: Program, steps: Sequence[Step]) -> None:
        """Run one step, or one fusion group, to its end."""


@dataclass(frozen=True, eq=False)
class _Units(Program):
    device: _Stepwise
    units: Sequence[tuple[Program, Sequence[Step]]]

    def run(self) -> Fence:
        for program, steps in self.units:
            self.device.run_unit(program, steps)
        return Finished()

    def close(self) -> None:
        for program, _ in self.units:
            program.close()


class Timed(_Stepwise):
    """Logs the seconds from each step's launch to its fence. Nothing is fused."""

    def __init__(self, inner: Device) -> None:
        super().__init__(inner)
        self.log: list[tuple[Step, float]] = []

    def fuse(self, steps: Sequence[Step]) -> Iterable[range]:
        return ()

    def run_unit(self, program: Program, steps: Sequence[Step]) -> None:
        began = time.perf_counter()
        program.run().wait()
        self.log.append((steps[0], time.perf_counter() - began))


class Compared(_Stepwise):
    """Raises a `ViolationError` at the first step that is past its bound.

    Each is judged on the operands that the device really had, so no error is blamed downstream.
    """

    def __init__(self, inner: Device) -> None:
        super().__init__(inner)
        self.steps, self.worst = 0, 0.0
        self._plain: dict[tuple[int, int], Bytes] = {}
        self._last_label = ""

    def pack(self, data: Bytes, target: View) -> None:
        self._plain[id(target.buffer), target.offset] = data.copy()
        super().pack(data, target)

    def run_unit(self, program: Program, steps: Sequence[Step]) -> None:
        before = [[*map(self._fetch, step.operands)] for step in steps]
        step = steps[0]
        try:
            with blame("it"):
                program.run().wait()
            for at, (step, operands) in enumerate(zip(steps, before, strict=True)):
                # What an earlier step of the group wrote can be seen only now.
                fresh = [view for earlier in steps[:at] for view in earlier.writes]
                for index, views in enumerate(step.operands):
                    if any(a.meets(b) for a in views for b in fresh):
                        operands[index] = self._fetch(views)
                self.worst = max([self.worst, *self._judge(step, operands)])
                self.steps, self._last_label = self.steps + 1, step.label or self._last_label
        except ViolationError as violation:
            where = f"with {step.label}" if step.label else f"after the op with {self._last_label}"
            message = f"op {self.steps}, {signature(step)}, {where}\n{violation}"
            raise ViolationError(message, violation.picture) from None

    def _fetch(self, segments: Sequence[View]) -> Bytes:
        """An operand's bytes on the device, as `[..., row bytes]`."""

        def rows(view: View) -> Bytes:
            if view.packing:
                data = self._plain[id(view.buffer), view.offset]
            else:
                size = view.end - view.offset
                memory = view.buffer.read(view.offset, size) if size else np.empty(0, np.uint8)
                data = replace(view, offset=0).raw(memory)
            return data.reshape(*view.shape[:-1], view.dtype.nbytes(view.shape[-1]))

        return rows(segments[0]) if len(segments) == 1 else np.concatenate([*map(rows, segments)])

    def _judge(self, step: Step, data: list[Bytes]) -> Iterator[float]:
        answer = self.inner.supports(step)
        assert isinstance(answer, Supported)
        results = [views[0].dtype.decode(self._fetch(views)) for views in step.results]
        for name, some, got in _pieces(step, data, results):
            operands = [dtype.decode(x) for dtype, x in zip(step.types, some, strict=True)]
            bounds = tolerance(step.op, operands, step.types, step.attrs, answer.precision)
            for at, expected in enumerate(step.op.evaluate(operands, step.attrs)):
                types, bound = [step.results[at][0].dtype], bounds[at]
                yield judge(name, got[at], expected, bound, types, free_nans=True)


def _pieces(
    step: Step, data: list[Bytes], results: list[Array]
) -> Iterator[tuple[str, list[Bytes], list[Array]]]:
    """The step as smaller ones, each with the name of its results, its operands and its results."""
    if step.op is ops.gather_rows:
        table, ids = data[0], step.types[1].decode(data[1])
        known = (ids >= 0) & (ids < len(table))
        renumbered = step.types[1].encode(np.where(known, np.cumsum(known) - 1, -1))
        yield "out", [table[ids[known]], renumbered], results
    elif step.op is ops.matmul:
        (a, b), rows = data, max(1, _ELEMENTS // max(1, step.inputs[1].shape[-1]))
        for start in range(0, b.shape[-2], rows):
            name, cut = f"out[..., {start}:]" if start else "out", slice(start, start + rows)
            yield name, [a, b[..., cut, :]], [results[0][..., cut]]
    else:
        yield "out" if step.outputs else "table", data, results


def signature(step: Any) -> str:
    """The op, kinds and operand types of a step, or of a call in a graph, as text."""
    kinds = [value for value in step.attrs.values() if isinstance(value, str)]
    firsts = (*(table[0] for table in step.tables), *step.inputs)
    operands = (f"{x.dtype}{list(x.shape)}" for x in firsts)
    return f"{' '.join([step.op.name, *kinds])}({', '.join(operands)})"
