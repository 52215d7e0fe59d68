"""The `models` layer: tiny decoders end to end, in plain use and in scenarios that expose races."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, get_args

import numpy as np

from opdock import Plan, Run, Scheduler
from opdock.backend import Device
from opdock.dtypes import f16, f32, q4_0, q8_0
from opdock.simulated import Cramped
from opdock_conformance import oracle
from opdock_conformance.audit import Audited, Watched, companions, plan_for, route_of
from opdock_conformance.cases import Case, Outcome, Subject
from opdock_conformance.drawing import Drawer
from opdock_conformance.judge import demand_same
from opdock_conformance.layers.decoder import CONTEXT, SEQUENCES, Decoder, Feed, Kind, Shapes

Scenario = Literal["plain", "stale plans", "no waiting", "small buffers"]

_DESCRIPTIONS = {
    "plain": "one plan for each size of step",
    "stale plans": "a drafter that reads the cache builds and drops plans between the steps",
    "no waiting": "every step is submitted before any result is read",
    "small buffers": "no buffer is larger than 64 KiB",
}


@dataclass(frozen=True)
class Generation(Case):
    shapes: Shapes
    scenario: Scenario
    steps: tuple[tuple[int, ...], ...]
    """For each step, how many tokens each sequence adds."""
    patience = 4

    def check(self, device: Device) -> Outcome:
        def play(other: Device) -> oracle.Outputs:
            return self._run(other)[0]

        audit = Watched if self.scenario == "plain" else Audited
        audited = audit(Cramped(device) if self.scenario == "small buffers" else device)
        got, plans = self._run(audited)
        notes = [note for plan in plans for note in plan.schedule.notes]
        worst = oracle.hold_to(oracle.reference(play), got, play, audited.declared, notes)
        if self.scenario == "plain" and device.info.batch_invariant:
            apart, others = self._one_by_one()._run(Audited(device))
            # An accelerator may leave a step to its companion in one batch, and not in another.
            notes += (note for plan in others for note in plan.schedule.notes)
            for name in apart if all(note.kind != "fallback" for note in notes) else ():
                claim = "it declares batch invariance, but a sequence differs when it runs alone"
                demand_same(name, apart[name], got[name], claim)
        return audited.outcome(route_of(plans[-1]), worst)

    def _one_by_one(self) -> Generation:
        totals = np.sum(self.steps, axis=0)
        return replace(
            self, steps=tuple(tuple(row.tolist()) for row in np.diag(totals) if row.any())
        )

    def _run(self, device: Device) -> tuple[oracle.Outputs, list[Plan]]:
        decoder, lengths = Decoder(self.shapes), [0] * SEQUENCES
        plans: dict[int, Plan] = {}
        runs: list[tuple[str, list[Feed], Run]] = []
        bucket = partial(_bucket, device.info.batch_sizes)
        with Scheduler(device, *companions(device)) as scheduler:
            # Compiling waits for the device, so it all comes first.
            for size in {bucket(sum(counts)) for counts in self.steps}:
                plans[size] = plan_for(scheduler, decoder.graph(size))
            for counts in self.steps:
                feeds = [Feed(at, lengths[at], n) for at, n in enumerate(counts) if n]
                lengths, size = np.add(lengths, counts).tolist(), bucket(sum(counts))
                runs.append(("logits", feeds, plans[size].submit(decoder.inputs(feeds, size))))
                if self.scenario != "no waiting":
                    runs[-1][2].result()
                for size in (1, 2) if self.scenario == "stale plans" else ():
                    last = [Feed(feeds[0].sequence, lengths[feeds[0].sequence] - 1, 1)]
                    drafter = plan_for(scheduler, decoder.graph(size, drafter=True))
                    runs.append(("drafts", last, drafter.submit(decoder.inputs(last, size))))
            rows: dict[str, list[np.ndarray]] = {}
            for name, feeds, run in runs:
                logits = iter(run.result()["logits"])
                for feed in feeds:
                    own = rows.setdefault(f"sequence {feed.sequence}: {name}", [])
                    own += (next(logits) for _ in range(feed.length))
        return {name: np.stack(each) for name, each in rows.items()}, [*plans.values()]

    def __str__(self) -> str:
        return (
            f"a decoder of {self.shapes}\nwhere {_DESCRIPTIONS[self.scenario]}\n"
            f"and the {SEQUENCES} sequences add these numbers of tokens: {list(self.steps)}"
        )


def _bucket(asked_for: Sequence[int], tokens: int) -> int:
    sizes = (*sorted(asked_for), 1, 4, 16, SEQUENCES * CONTEXT // 3)
    return next(size for size in sizes if size >= tokens)


def _generation(kinds: tuple[Kind, ...], scenario: Scenario, d: Drawer) -> Generation:
    weights, cache = d.pick([f32, f16, q8_0, q4_0]), d.pick([f32, f16])
    head_size, group = d.pick([16, 32, 64]), d.pick([1, 2])
    shapes = Shapes(d.pick(kinds), head_size, group, weights, cache, d.pick([2, 3, 9]))
    prompts = (d.integer(1, 14), *(d.integer(0, 14) for _ in range(SEQUENCES - 1)))

    def step() -> tuple[int, ...]:
        counts = [d.pick([0, 1, 1, 5]) for _ in range(SEQUENCES)]
        return tuple(counts) if any(counts) else (1, *counts[1:])

    return Generation(shapes, scenario, (prompts, *d.several(step, 5), (1, *[0] * (SEQUENCES - 1))))


def _subject(name: str, kinds: tuple[Kind, ...], scenario: Scenario) -> Subject:
    return Subject("models", name, partial(_generation, kinds, scenario), 0.04)


SUBJECTS = [
    *(_subject(kind, (kind,), "plain") for kind in get_args(Kind)),
    *(_subject(scenario, get_args(Kind), scenario) for scenario in get_args(Scenario)[1:]),
]
