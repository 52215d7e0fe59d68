"""Each op's GB/s and GFLOP/s: within a model's own steps, or alone at a real model's shapes."""

import contextlib
import math
import statistics
from collections import abc
from dataclasses import asdict, dataclass
from typing import Any

from opdock import InputError, OutOfMemoryError, Scheduler, State, Tensor, ops
from opdock.backend import Device, Step, View
from opdock_conformance.audit import route_of
from opdock_conformance.stepwise import Timed, signature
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
        return asdict(self) | {name: round(n / self.seconds / 1e9, 3) for name, n in rates.items()}


def measure(device: Device, model: str | None, options: dict[str, Any], **work: int) -> list[Row]:
    """Times one prefill step, and one decode step after it. `options` are for loading a model."""
    prompt, depth, runs = min(work["prompt"], Limits.chunk), work["depth"], work["runs"]
    loads = {"prefill": Load(1, prompt, depth)} if prompt else {}
    loads |= {"decode": Load(work["parallel"], 1, depth + prompt)} if work["gen"] else {}
    if model is not None:
        with open_runner(model, timed := Timed(device), vet=False, **options) as (runner, _):
            return [row for each in loads.items() for row in _in_model(runner, timed, *each, runs)]
    cache = type_among("kv_type", options["kv_type"], KV_TYPES)
    names = [options["quant"]] if options["quant"] else _WEIGHT_TYPES
    weights = [type_among("quant", name, QUANT_TYPES) for name in names]
    samples = ((phase, Samples(load, weights, cache)) for phase, load in loads.items())
    return [row for each in samples for row in _alone(device, *each, runs)]


def _in_model(runner: ModelRunner, timed: Timed, phase: str, load: Load, runs: int) -> list[Row]:
    cache, load = runner.cache, load._replace(tokens=min(load.tokens, runner.plan.chunk))
    if load.depth + load.tokens > runner.architecture.context_length:
        raise InputError("--depth and --prompt together exceed the model's context")
    bases, logs = [cache.begin() for _ in range(load.sequences)], []
    for base in bases if load.depth else ():
        runner.extend(base, [0] * load.depth)
    tokens = [at % runner.architecture.vocab_size for at in range(load.tokens)]
    for _ in range(1 + runs):
        forks = [cache.fork(base) for base in bases]
        for fork in forks:
            cache.reserve(fork, load.tokens, alone=True)  # Page copies are not timed.
        timed.log.clear()
        runner.step([Feed(fork, tokens) for fork in forks])
        logs.append(list(timed.log))
        for fork in forks:
            cache.release(fork)
    alike: dict[str, list[tuple[Step, float]]] = {}
    for entries in zip(*logs[1:], strict=True):
        step, seconds = entries[0][0], statistics.median(x for _, x in entries)
        alike.setdefault(signature(step), []).append((step, seconds))
    rows = (
        Row(phase, name, len(x), statistics.mean(s for _, s in x), *_work(x[0][0], load))
        for name, x in alike.items()
    )
    return sorted(rows, key=lambda row: -row.calls * row.seconds)


def _alone(device: Device, phase: str, samples: Samples, runs: int) -> abc.Iterator[Row]:
    """Times each op with no model. They take turns, so that none finds its weights in a cache."""
    timed = Timed(device)
    with Scheduler(timed, "reference") as scheduler:
        graphs, plans = [], []
        for graph in samples.graphs():
            with contextlib.suppress(OutOfMemoryError):  # The device cannot hold this one.
                plans.append(scheduler.compile(graph))
                graphs.append(graph)
        for state in {x.storage for graph in graphs for x in graph.nodes[0].tensors()}:
            if isinstance(state, State) and state in samples.values:
                scheduler.write(state, samples.values[state])
        times: list[list[float]] = [[] for _ in plans]
        for _ in range(1 + runs):
            for plan, own in zip(plans, times, strict=True):
                timed.log = []
                plan.run()
                own.append(sum(seconds for _, seconds in timed.log))
    for graph, plan, own in zip(graphs, plans, times, strict=True):
        if all(note.kind != "fallback" for note in plan.schedule.notes):
            (call,), seconds, route = graph.nodes, statistics.median(own[1:]), route_of(plan)
            yield Row(phase, signature(call), 1, seconds, *_work(call, samples.load), route)


def _work(call: Any, load: Load) -> tuple[int, int]:
    """The bytes that a step or a graph's call must move, and its multiply-adds times two."""

    def size(x: View | Tensor) -> int:
        axes = zip(x.shape, x.strides, strict=True)
        return x.dtype.nbytes(math.prod(n if stride else min(n, 1) for n, stride in axes))

    first, rows, flops = call.inputs[0], 0, 0
    results = sum(math.prod(out.shape) for out in call.outputs)
    match call.op:
        case ops.gather_rows | ops.scatter_rows:
            rows = first.shape[0]
        case ops.matmul:
            flops = 2 * results * first.shape[-1]
        case ops.matmul_experts:
            rows = min(sum(x.shape[0] for x in call.tables[0]), math.prod(first.shape[:2]))
            flops = 2 * results * first.shape[-1]
        case ops.attention:
            rows = load.sequences * (load.depth + load.tokens)
            seen = load.depth + (load.tokens + 1) / 2
            flops = int(2 * (math.prod(first.shape) + results) * seen)
        case ops.causal_conv1d:
            rows, flops = 2 * load.sequences, 2 * results * call.inputs[1].shape[1]
        case ops.gated_delta:
            rows, flops = 2 * load.sequences, 7 * results * first.shape[-1]
    tables = sum(rows * x.dtype.nbytes(math.prod(x.shape[1:])) for x, *_ in call.tables)
    return tables + sum(map(size, (*call.inputs, *call.outputs))), flops


def table(rows: abc.Sequence[Row]) -> list[str]:
    lines, phase = [], ""
    for row in rows:
        if row.phase != phase:
            phase = row.phase
            lines.append(f"\n{'calls':>5}{'us a call':>12}{'GB/s':>8}{'GFLOP/s':>9}  {phase}")
        rate = f"{row.flops / row.seconds / 1e9:.1f}" if row.flops else ""
        lines.append(
            f"{row.calls:5}{row.seconds * 1e6:12,.0f}{row.bytes / row.seconds / 1e9:8.1f}{rate:>9}"
            f"  {row.op}" + f", {row.route}" * (row.route != "native")
        )
    return lines
