"""From a program's steps to launches, with the runs that `fusions` finds done together."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from opdock import ops
from opdock.backend import HeadChains, Projection, Projections, Step, dataflows, fusions
from opdock_simt.planning import activations, attention, heads, matvec, rows, tiles
from opdock_simt.runtime import Launch, Limits


class Task(NamedTuple):
    """Steps that run as one. With no `grids` it is one step, which runs as it would alone."""

    steps: Sequence[Step]
    grids: Iterable[Launch] | None = None


def tasks(steps: Sequence[Step], limits: Limits) -> list[Task]:
    """Each step is in one."""
    planner, found = _Planner(steps, limits), list[Task]()
    for number, members in itertools.groupby(steps, lambda step: step.group):
        group, done = list(members), 0
        for run, fusion in fusions(group) if number is not None else ():
            found += _alone(*group[done : run.start])
            found += planner.tasks(fusion)
            done = run.stop
        found += _alone(*group[done:])
    return found


class _Planner:
    def __init__(self, steps: Sequence[Step], limits: Limits) -> None:
        self._limits = limits
        # Steps go by identity, since they cannot be hashed.
        self._readers: dict[int, int] = {}
        """For each step whose result ends with the program, how many operands are views of it."""
        if any(step.group is not None for step in steps):
            for flow in dataflows(steps):
                reads = Counter(flow.value(view) for step in flow for view in step.reads)
                results = ((step, flow.value(step.outputs[0])) for step in flow if step.outputs)
                self._readers |= {id(step): reads[x] for step, x in results if not x.live_out}

    def tasks(self, fusion: Projections | HeadChains) -> Iterator[Task]:
        return self._heads(fusion) if isinstance(fusion, HeadChains) else self._projections(fusion)

    def _needed(self, step: Step, fused_readers: int = 1) -> bool:
        """Whether anything but the readers that it is fused with reads its result."""
        return self._readers.get(id(step)) != fused_readers

    def _heads(self, fusion: HeadChains) -> Iterator[Task]:
        chains = heads.fusable(fusion.chains, self._needed)
        taken = HeadChains(tuple(chains)).steps
        if len(taken) < 2:
            taken = []
        else:
            lasts = ((chain.rope or chain.norm, chain.store) for chain in chains)
            keeps = [bool(last and (not store or self._needed(last))) for last, store in lasts]
            yield Task(taken, [heads.launch(chains, keeps)])
        yield from _alone(*(x for x in fusion.steps if not any(x is step for step in taken)))

    def _projections(self, fusion: Projections) -> Iterator[Task]:
        quantized = [member for member in fusion.members if activations.words(member.matmul)]
        floats = [member for member in fusion.members if not activations.words(member.matmul)]
        producer, first = fusion.producer, quantized[0].matmul if quantized else None
        fed = first if producer and _can_quantize(producer) else None

        if producer:
            stores = not fed or self._needed(producer, len(quantized))
            yield self._producer(fusion.residual, producer, fed, stores)
        before = [activations.quantize(first)] if first and not fed else []
        yield from self._siblings(quantized, before)
        yield from self._siblings(floats, [])

    def _producer(self, residual: Step | None, step: Step, fed: Step | None, stores: bool) -> Task:
        """A step that makes the activations of the matmul `fed`, and `stores` its own result."""
        if step.op is ops.rms_norm:
            launch = rows.fused_norm(residual, step, fed, stores, self._limits)
            return Task([residual, step] if residual else [step], [launch])
        if fed is None:
            return Task([step])
        if step.op is ops.glu:
            return Task([step], [activations.quantize_glu(step, fed, stores=stores)])
        return Task([step], [*attention.attention(step, self._limits, fed)])

    def _siblings(self, members: Sequence[Projection], before: list[Launch]) -> Iterator[Task]:
        """Matmuls that all read the first one's activations, which `before` makes ready."""
        if not members:
            return
        a, limits = activations.operand(members[0].matmul), self._limits
        tiled, few_rows, biases = [], [], []
        for matmul, bias in members:
            if tiles.suits(matmul, limits):
                tiled.append(matmul)
                biases.append(bias)
            elif self._needed(matmul):
                few_rows.append(Projection(matmul, None))
                biases.append(bias)
            else:
                few_rows.append(Projection(matmul, bias))
        if tiled:
            yield Task(tiled, [*before, *tiles.launches(tiled, a, limits)])
            before = []
        for group in matvec.together(few_rows, a):
            steps = Projections(members=tuple(group)).steps
            yield Task(steps, [*before, *matvec.launches(group, a, limits)])
            before = []
        yield from _alone(*biases)


def _alone(*steps: Step | None) -> list[Task]:
    return [Task([step]) for step in steps if step]


def _can_quantize(producer: Step) -> bool:
    """A norm or a gate rounds only whole blocks of its own rows."""
    return producer.op is ops.attention or producer.outputs[0].shape[-1] % activations.BLOCK == 0
