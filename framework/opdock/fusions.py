"""Runs of steps that transformers repeat, for a device whose launches are costly."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from opdock import ops
from opdock.dtypes import f32
from opdock.steps import Step, View

_MOST_MATMULS, _MOST_CHAINS = 4, 3


class Projection(NamedTuple):
    """Since 1.1. A `matmul` or `matmul_experts`, and the `add` that may follow it."""

    matmul: Step
    bias: Step | None
    """Its first operand is the matmul's result, and its second is one row, broadcast."""


@dataclass(frozen=True, kw_only=True)
class Projections:
    """Since 1.1. Matmuls of one operand, as for Q, K and V, and the steps that make the operand."""

    residual: Step | None = None
    """An `add` of f32, whose result is the operand of `producer`, which is then an `rms_norm`."""
    producer: Step | None = None
    """An `rms_norm`, `glu` or `attention`. Its result is dense, and so are the distinct rows of
    the matmuls' operand, which are the same elements."""
    members: tuple[Projection, ...] = ()
    """Up to four, of one op and with the same ids. There may be none after a residual."""

    @property
    def steps(self) -> list[Step]:
        """All of them, in the order of the program."""
        return list(filter(None, (self.residual, self.producer, *itertools.chain(*self.members))))


class HeadChain(NamedTuple):
    """Since 1.1. Steps on f32 `[T, H, D]`, each of which reads the result of the one before."""

    norm: Step | None = None
    """An `rms_norm` of each head."""
    rope: Step | None = None
    store: Step | None = None
    """A `scatter_rows` of each token's heads."""


@dataclass(frozen=True)
class HeadChains:
    """Since 1.1. What lies between the projections of Q, K and V and their attention."""

    chains: tuple[HeadChain, ...]
    """Up to three, with the same number of tokens. Their steps may alternate in the program."""

    @property
    def steps(self) -> list[Step]:
        """All of them, chain by chain."""
        return list(filter(None, itertools.chain(*self.chains)))


def fusions(steps: Sequence[Step]) -> Iterator[tuple[range, Projections | HeadChains]]:
    """Since 1.1. Disjoint runs of two or more `steps`, each with what it is.

    Within a run, no step writes what any other reads or writes, but for the results that its parts
    say are passed on. So one kernel may do all of it. Give the ranges from `Device.fuse`, and ask
    again about each group in `compile`.
    """
    start = 0
    while start < len(steps):
        projections, heads = _projections(steps, start), _head_chains(steps, start)
        longest = heads if len(heads.steps) > len(projections.steps) else projections
        if (count := len(longest.steps)) > 1:
            yield range(start, start + count), longest
        start += max(count, 1)


class _Run:
    """Takes one step after another, for as long as they depend on each other only as stated."""

    def __init__(self, steps: Sequence[Step], start: int) -> None:
        self._steps, self._start, self._stop = steps, start, start

    @property
    def next(self) -> Step | None:
        return self._steps[self._stop] if self._stop < len(self._steps) else None

    def take(self, source: Step | None = None) -> bool:
        """Take the next step, whose operand may be the result of `source`, if that is safe."""
        step = self._steps[self._stop]
        operand, others = step.inputs[_operand_index(step)], list(step.reads)
        others.remove(operand)
        if _meet(step.writes, step.reads):
            return False
        for earlier in self._steps[self._start : self._stop]:
            reads = others if earlier is source else step.reads
            if _meet(earlier.writes, (*reads, *step.writes)) or _meet(earlier.reads, step.writes):
                return False
        self._stop += 1
        return True


def _projections(steps: Sequence[Step], start: int) -> Projections:
    run, fusion = _Run(steps, start), Projections()
    if (step := run.next) and _is_add(step) and run.take():
        fusion = replace(fusion, residual=step)
        if not ((norm := run.next) and norm.op is ops.rms_norm and _follows(norm, step)):
            return fusion
    producers = ops.rms_norm, ops.glu, ops.attention
    if (step := run.next) and step.op in producers:
        if not run.take(fusion.residual):
            return fusion
        fusion = replace(fusion, producer=step)
    while (step := run.next) and _joins(step, fusion) and run.take(fusion.producer):
        after = run.next
        bias = after if after and _is_bias(after, step) and run.take(step) else None
        fusion = replace(fusion, members=(*fusion.members, Projection(step, bias)))
    return fusion


def _joins(step: Step, fusion: Projections) -> bool:
    if step.op not in (ops.matmul, ops.matmul_experts) or len(fusion.members) == _MOST_MATMULS:
        return False
    if fusion.members:
        first, shared = fusion.members[0].matmul, 1 if step.op is ops.matmul else 2
        return step.op is first.op and step.inputs[:shared] == first.inputs[:shared]
    if fusion.producer is None:
        return True
    result, operand = fusion.producer.outputs[0], _without_broadcasts(step.inputs[0])
    return bool(flat := _flattened(result)) and flat == _flattened(operand)


def _head_chains(steps: Sequence[Step], start: int) -> HeadChains:
    stages = ops.rms_norm, ops.rope, ops.scatter_rows
    run, tokens = _Run(steps, start), None
    chains: list[list[Step]] = []
    while (step := run.next) and step.op in stages:
        x = step.inputs[_operand_index(step)]
        if x.dtype is not f32 or len(x.shape) != 3 or tokens not in (None, x.shape[0]):
            break
        earlier = stages[: stages.index(step.op)]
        chain = next((c for c in chains if c[-1].op in earlier and _follows(step, c[-1])), None)
        source = chain[-1] if chain else None
        if not ((chain or len(chains) < _MOST_CHAINS) and run.take(source)):
            break
        if chain is None:
            chains.append(chain := [])
        chain.append(step)
        tokens = x.shape[0]
    by_op = ({step.op: step for step in chain} for chain in chains)
    return HeadChains(tuple(HeadChain(*map(each.get, stages)) for each in by_op))


def _operand_index(step: Step) -> int:
    """Which of its inputs may be the result of an earlier step of its run."""
    return 1 if step.op is ops.scatter_rows else 0


def _follows(step: Step, source: Step) -> bool:
    return step.inputs[_operand_index(step)] == source.outputs[0]


def _is_add(step: Step) -> bool:
    return step.op is ops.binary and step.attrs["kind"] == "add" and step.types[0] is f32


def _is_bias(step: Step, matmul: Step) -> bool:
    """With one row, only its zero stride tells a bias from a residual."""
    return _is_add(step) and _follows(step, matmul) and not any(step.inputs[1].strides[:-1])


def _meet(some: Sequence[View], others: Sequence[View]) -> bool:
    return any(view.meets(other) for view in some for other in others)


def _without_broadcasts(view: View) -> View:
    axes = zip(view.shape[:-1], view.strides[:-1], strict=True)
    outer = (extent if stride else 1 for extent, stride in axes)
    return replace(view, shape=(*outer, view.shape[-1]))


def _flattened(view: View) -> View | None:
    """Its elements as one row, if they are dense."""
    dense = View.dense(view.buffer, view.offset, view.dtype, view.shape)
    axes = zip(view.shape, view.strides, dense.strides, strict=True)
    if any(extent > 1 and stride != wanted for extent, stride, wanted in axes):
        return None
    return replace(dense, shape=(math.prod(view.shape),), strides=(1,))
