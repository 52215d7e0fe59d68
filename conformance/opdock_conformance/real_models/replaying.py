"""Runs any consecutive steps of a program on their real buffers, and judges what they leave."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TypeAlias

from numpy.random import Generator

from opdock import Placeholder
from opdock.backend import Bytes, Dataflow, Device, Precision, Program, Step, Supported, View
from opdock_conformance.cases import Outcome, ViolationError, blame
from opdock_conformance.real_models.liveness import subgraph
from opdock_conformance.real_models.memory import Snapshot, Weights, extents, store
from opdock_conformance.stepwise import grouped, overlap, units, writes
from opdock_conformance.workloads.judging import Raw, evaluate, judge_step, perturbed

Sources: TypeAlias = dict[View, Snapshot]
"""For each operand of a step, a snapshot that has it as the step saw it."""


class Replayer:
    """One program's steps. A *span* of them is whole units, or lies within one fusion group.

    The device compiles and runs a span within the block that `watch` gives for it.
    """

    def __init__(
        self,
        device: Device,
        steps: Sequence[Step],
        weights: Weights,
        watch: Callable[[range], AbstractContextManager[object]],
        most_rows: int | None,
    ) -> None:
        self.steps, self.units = steps, units(steps)
        self._device, self._weights = device, weights
        self._watch, self._most_rows = watch, most_rows
        self._edges = {len(steps), *(unit.start for unit in self.units)}
        self._programs: dict[tuple[range, bool], Program] = {}
        """By their span, and whether it was compiled as a graph."""

    def __getitem__(self, span: range) -> Sequence[Step]:
        return self.steps[span.start : span.stop]

    def graph(self, span: range) -> Dataflow | None:
        """A span of several units as a graph, whose inner values the device need not store."""
        several = sum(unit.start in span for unit in self.units) > 1
        if several and isinstance(self.steps, Dataflow) and self._device.interface >= (1, 1):
            return subgraph(self.steps, span)
        return None

    def run(self, span: range, graph: Dataflow | None = None) -> None:
        """Run a span as one program, to its end. Without its `graph`, every result is stored."""
        key = span, graph is not None
        with self._watch(span):
            if key not in self._programs:
                whole = {span.start, span.stop} <= self._edges
                with blame("`compile`"):
                    steps = graph or (self[span] if whole else self._fused_anew(self[span]))
                    self._programs[key] = self._device.compile(steps)
            with blame("the run"):
                self._programs[key].run().wait()

    def forget(self, span: range) -> None:
        """Close the programs of a span that a search tried, since each may hold much memory."""
        if span not in self.units and len(span) < len(self.steps):
            for key in self._programs.keys() & {(span, False), (span, True)}:
                self._programs.pop(key).close()

    def snapshot(self, span: range, *, reads: bool = False) -> Snapshot:
        """All that a span may change, as it is now, and if asked all else but its weights."""
        return Snapshot(self._variables(self[span]) if reads else writes(self[span]))

    def observe(self, span: range) -> tuple[dict[int, Sources], Snapshot]:
        """Run a span. Gives the operands of each step that it does not hide, and its results."""
        before = self.snapshot(span, reads=True)
        self.run(span)
        after, seen = self.snapshot(span, reads=len(span) > 1), {}
        for at in span:
            step, earlier = self.steps[at], writes(self.steps[span.start : at])
            later = writes(self.steps[at + 1 : span.stop])
            operands = [view for segments in step.operands for view in segments]
            fresh = [view for view in operands if overlap([view], earlier)]
            results = [view for segments in step.results for view in segments]
            if not overlap(results, later) and not overlap(fresh, [*step.writes, *later]):
                seen[at] = {view: after if view in fresh else before for view in operands}
        return seen, after

    def check(self, span: range) -> Outcome:
        """Run a span, and judge each step on the operands that the device really had."""
        seen, after = self.observe(span)
        outcomes = [self.judge(self.steps[at], sources, after) for at, sources in seen.items()]
        precisions = tuple(each for outcome in outcomes for each in outcome.precisions)
        return Outcome(precisions=precisions, worst=max((x.worst for x in outcomes), default=0))

    def judge(self, step: Step, sources: Sources, after: Snapshot) -> Outcome:
        results = [[*map(after.raw, segments)] for segments in step.results]
        operands, precision = self._operands(step, sources.__getitem__), self.precision(step)
        worst = judge_step(step, operands, results, precision, most_rows=self._most_rows)
        return Outcome(precisions=(str(precision),), worst=worst)

    def substitute(self, span: range, rng: Generator | None = None) -> None:
        """Put the reference's results where the device would put its own.

        With `rng`, each is as far off as its bound allows, or up to twice that.
        """
        for step in self[span]:
            operands = self._operands(step, lambda view: Snapshot([view]))
            if rng:
                results = perturbed(step, operands, self.precision(step), rng)
            else:
                results = evaluate(step, operands)
            for segments, rows in zip(step.results, results, strict=True):
                for view in segments:
                    store(view, rows[: view.shape[0]])
                    rows = rows[view.shape[0] :]

    def precision(self, step: Step) -> Precision:
        """What the device declares, when it is asked as the planner asked it."""
        (offered,) = _on_placeholders([replace(step, workspace=None)])
        with blame("`supports`"):
            answer = self._device.supports(offered)
        if not isinstance(answer, Supported):
            raise ViolationError(f"`supports` accepted this step, and now gives {answer!r}")
        return answer.precision

    def close(self) -> None:
        while self._programs:
            self._programs.popitem()[1].close()

    def _variables(self, steps: Sequence[Step]) -> list[View]:
        return [view for view in _views(steps) if view not in self._weights]

    def _operands(self, step: Step, source: Callable[[View], Snapshot]) -> Raw:
        def raw(view: View) -> Bytes:
            return self._weights.raw(view) if view in self._weights else source(view).raw(view)

        return [[*map(raw, segments)] for segments in step.operands]

    def _fused_anew(self, steps: Sequence[Step]) -> list[Step]:
        """A part of a fusion group, in the groups that the device would make of that part alone."""
        if len(steps) == 1:
            return grouped(steps, ())
        return grouped(steps, self._device.fuse(_on_placeholders(steps)))


def _on_placeholders(steps: Sequence[Step]) -> list[Step]:
    """A step, or those of one group, as `supports` and `fuse` take them: with no real buffer."""
    # Each tensor has a placeholder of its own. In a group, no two tensors share their bytes.
    tensors = extents(view for step in steps for view in step.views)
    placeholders = [Placeholder("scratch", number) for number in range(len(tensors))]

    def detached(view: View) -> View:
        for (buffer, start, end), placeholder in zip(tensors, placeholders, strict=True):
            if buffer is view.buffer and start <= view.offset < end:
                return replace(view, buffer=placeholder)
        return replace(view, buffer=Placeholder("scratch", -1))  # It is empty.

    return [
        replace(step.map(detached), workspace=step.workspace and detached(step.workspace))
        for step in grouped(steps, ())
    ]


def _views(steps: Iterable[Step]) -> list[View]:
    return [view for step in steps for view in (*step.reads, *step.writes)]
