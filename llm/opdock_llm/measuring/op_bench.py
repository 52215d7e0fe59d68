"""Each op's GB/s and GFLOP/s: within a model's own steps, or alone at a real model's shapes."""

import contextlib
import statistics
from collections import abc
from dataclasses import asdict, dataclass
from typing import Any

from opdock import InputError, OutOfMemoryError, Profile, ProfileSpan, Scheduler, State
from opdock.backend import Device
from opdock_conformance.audit import route_of
from opdock_conformance.stepwise import signature
from opdock_llm.engine.inputs import Feed
from opdock_llm.engine.model_runner import ModelRunner
from opdock_llm.measuring.op_shapes import Load, Samples
from opdock_llm.model import open_runner
from opdock_llm.modeling.model_file import QUANT_TYPES
from opdock_llm.planning.limits import Limits
from opdock_llm.planning.parts import KV_TYPES, type_among

_WEIGHT_TYPES = ("f16", "q8_0", "q4_0")


@dataclass(frozen=True)
class Row:
    """One op's line in the report. The seconds, bytes and flops are those of one call."""

    phase: str
    op: str
    calls: int
    seconds: float
    bytes: int
    flops: int
    route: str = "native"

    def as_dict(self) -> dict[str, Any]:
        rates = {"gb_per_s": self.bytes, "gflop_per_s": self.flops}
        return asdict(self) | {name: round(self.rate(n), 3) for name, n in rates.items()}

    def rate(self, amount: int) -> float:
        """In billions a second. It is 0 if the op was quicker than a tick of the device's clock."""
        return amount / self.seconds / 1e9 if self.seconds else 0.0


def measure(device: Device, model: str | None, options: dict[str, Any], **work: int) -> list[Row]:
    """Times one prefill step, and one decode step after it. `options` are for loading a model."""
    prompt, depth, runs = min(work["prompt"], Limits.chunk), work["depth"], work["runs"]
    loads = {"prefill": Load(1, prompt, depth)} if prompt else {}
    loads |= {"decode": Load(work["parallel"], 1, depth + prompt)} if work["gen"] else {}
    if model is not None:
        with open_runner(model, device, vet=False, **options) as (runner, _):
            return [row for each in loads.items() for row in _in_model(runner, *each, runs)]
    cache = type_among("kv_type", options["kv_type"], KV_TYPES)
    names = [options["quant"]] if options["quant"] else _WEIGHT_TYPES
    weights = [type_among("quant", name, QUANT_TYPES) for name in names]
    samples = ((phase, Samples(load, weights, cache)) for phase, load in loads.items())
    return [row for each in samples for row in _alone(device, *each, runs)]


def _in_model(runner: ModelRunner, phase: str, load: Load, runs: int) -> list[Row]:
    cache, load = runner.cache, load._replace(tokens=min(load.tokens, runner.plan.chunk))
    if load.depth + load.tokens > runner.architecture.context_length:
        raise InputError("--depth and --prompt together exceed the model's context")
    bases, logs = [cache.begin() for _ in range(load.sequences)], []
    for base in bases if load.depth else ():
        runner.extend(base, [0] * load.depth)
    tokens = [at % runner.architecture.vocab_size for at in range(load.tokens)]
    with Profile(runner.scheduler) as profile:
        for _ in range(1 + runs):
            forks = [cache.fork(base) for base in bases]
            for fork in forks:
                cache.reserve(fork, load.tokens, alone=True)  # Page copies are not timed.
            profile.clear()
            runner.step([Feed(fork, tokens) for fork in forks])
            logs.append(_steps(profile))
            for fork in forks:
                cache.release(fork)
    alike: dict[str, list[tuple[ProfileSpan, float]]] = {}
    for spans in zip(*logs[1:], strict=True):
        name, seconds = " + ".join(map(signature, spans[0].calls)), [x.seconds for x in spans]
        alike.setdefault(name, []).append((spans[0], statistics.median(seconds)))
    rows = []
    for name, each in alike.items():
        spans, medians = zip(*each, strict=True)
        size, flops = sum(x.bytes for x in spans), sum(x.flops for x in spans)
        count = len(spans)
        rows.append(Row(phase, name, count, sum(medians) / count, size // count, flops // count))
    return sorted(rows, key=lambda row: -row.calls * row.seconds)


def _alone(device: Device, phase: str, samples: Samples, runs: int) -> abc.Iterator[Row]:
    """Times each op with no model. They take turns, so that none finds its weights in a cache."""
    with Scheduler(device, "reference") as scheduler, Profile(scheduler) as profile:
        graphs, plans = [], []
        for graph in samples.graphs():
            with contextlib.suppress(OutOfMemoryError):  # The device cannot hold this one.
                plans.append(scheduler.compile(graph))
                graphs.append(graph)
        for state in {x.storage for graph in graphs for x in graph.nodes[0].tensors()}:
            if isinstance(state, State) and state in samples.values:
                scheduler.write(state, samples.values[state])
        logs: list[list[list[ProfileSpan]]] = [[] for _ in plans]
        for _ in range(1 + runs):
            for plan, log in zip(plans, logs, strict=True):
                profile.clear()
                plan.run()
                log.append(_steps(profile))
    for graph, plan, log in zip(graphs, plans, logs, strict=True):
        if all(note.kind != "fallback" for note in plan.schedule.notes):
            seconds = statistics.median(sum(x.seconds for x in spans) for spans in log[1:])
            whole = [log[0][0].missing] if log[0][0].missing else log[0]
            size, flops = sum(x.bytes for x in whole), sum(x.flops for x in whole)
            yield Row(phase, signature(graph.nodes[0]), 1, seconds, size, flops, route_of(plan))


def _steps(profile: Profile) -> list[ProfileSpan]:
    """Those that ran on the device under test, and not on one that it fell back to."""
    return [span for span in profile.spans if span.calls and span.device == 0]


def table(rows: abc.Sequence[Row]) -> list[str]:
    lines, phase = [], ""
    for row in rows:
        if row.phase != phase:
            phase = row.phase
            lines.append(f"\n{'calls':>5}{'us a call':>12}{'GB/s':>8}{'GFLOP/s':>9}  {phase}")
        rate = f"{row.rate(row.flops):.1f}" if row.flops else ""
        lines.append(
            f"{row.calls:5}{row.seconds * 1e6:12,.0f}{row.rate(row.bytes):8.1f}{rate:>9}"
            f"  {row.op}" + f", {row.route}" * (row.route != "native")
        )
    return lines
