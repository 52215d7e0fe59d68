"""The stages on a whole model: Llama-3-8B's shapes in Q4_K_M, with random weights."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager

import numpy as np

from opdock import UnavailableError, installed
from opdock.backend import Array, Device
from opdock.dtypes import f16
from opdock_llm.engine.inputs import Feed
from opdock_llm.engine.model_runner import ModelRunner
from opdock_llm.measuring import bench, op_bench
from opdock_llm.model import PlannedModel, open_runner
from opdock_llm.planning.workloads import workloads
from opdock_testing import generated

from . import bandwidth
from .settings import Row, Settings

PROMPT, CONTINUATION, WANTED = list(range(1, 129)), list(range(129, 133)), 16
"""The logits compared are those of the prompt's last `WANTED` tokens, and of each decode step."""
TOLERANCE = 0.1
"""Of each token's logits, in relative L2. Both sides round activations to int8, in every layer."""

_SEQUENCES = 8


def sizes_of(settings: Settings) -> generated.Sizes:
    return generated.SMALL if settings.small else generated.LLAMA_3_8B


def prompt_length(settings: Settings) -> int:
    return 32 if settings.small else 512


def generate(settings: Settings) -> Iterator[Row]:
    """Writes the model, and computes its logits on the host."""
    sizes, draft = sizes_of(settings), settings.model.with_suffix(".part")
    generated.write(draft, sizes, generated.weights(sizes, "Q4_K_M"))
    draft.replace(settings.model)
    yield {"model_bytes": settings.model.stat().st_size}
    oracle = "reference" if settings.device.partition(":")[0] == "cpu" else "cpu"
    try:
        installed().resolve(oracle)
    except UnavailableError:
        oracle = "reference"
    with open_runner(settings.model, oracle) as (runner, _):
        runner.load()
        np.save(draft := settings.folder / "draft.npy", _logits(runner))
    draft.replace(settings.expected_logits)
    yield {"logits_by": oracle}


def run(settings: Settings) -> Iterator[Row]:
    with _open(settings) as device:
        rate, row = bandwidth.measure(settings, device)
        began = time.perf_counter()
        with open_runner(settings.model, device, vet=False) as (runner, _):
            runner.load()
            loaded = time.perf_counter()
            runner.warm_up()  # As a server does.
            warm = time.perf_counter()
            yield row | {"load_seconds": loaded - began, "warm_up_seconds": warm - loaded}
            yield _speed(settings, runner, rate, depth=0, sequences=1)
            if settings.expected_logits.exists():
                yield from compare(_logits(runner), np.load(settings.expected_logits))
            else:
                yield {"logits_of": "the host are missing; see the stage `generate`", "ok": False}
            deep = 6 * prompt_length(settings)  # The state budget must hold it twice.
            yield _speed(settings, runner, rate, depth=deep, sequences=1)
            yield _speed(settings, runner, rate, depth=0, sequences=_SEQUENCES)


def each_op(settings: Settings) -> Iterator[Row]:
    """The steps of a prefill and a decode, as the device fuses and times them."""
    with _open(settings) as device:
        work = {"prompt": prompt_length(settings), "gen": 1, "depth": 0, "parallel": 1}
        rows = op_bench.measure(device, str(settings.model), {}, runs=_runs(settings), **work)
    for x in rows:
        rates = {"gb_per_s": x.rate(x.bytes), "tflop_per_s": x.rate(x.flops) / 1e3}
        yield {"phase": x.phase, "calls": x.calls, "us": x.seconds * 1e6, **rates, "op": x.op}


def workload(settings: Settings) -> Iterator[Row]:
    """The check that a GPU gets before a model's first use, which the other stages skip."""
    with _open(settings) as device, PlannedModel(settings.model, device, vet=False) as planned:
        checked = device.info.kind in ("gpu", "integrated")
        for each in workloads(planned.parts, planned.plan):
            objection = installed().objection_to(device, each)
            verdict = objection or ("passed" if checked else "only a GPU is checked")
            yield {"kernels_of": each.name, "verdict": verdict, "ok": not objection}


def compare(ours: Array, theirs: Array) -> Iterator[Row]:
    """Each is `[tokens, vocabulary]`."""
    distances = np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1)
    for phase, part in zip(("prefill", "decode"), np.split(distances, [WANTED]), strict=True):
        worst = float(part.max())
        yield {
            "logits_of": phase,
            "worst_l2": worst,
            "allowed": TOLERANCE,
            "ok": worst <= TOLERANCE,
        }


def _open(settings: Settings) -> AbstractContextManager[Device]:
    if not settings.model.exists():
        sys.exit("there is no model; see the stage `generate`")
    return installed().open(settings.device, vet=False)


def _runs(settings: Settings) -> int:
    return 1 if settings.small else 5


def _logits(runner: ModelRunner) -> Array:
    """The prompt is one step, and so takes the path of a timed prefill."""
    sequence = runner.cache.begin()
    feeds = Feed(sequence, PROMPT, WANTED), *(Feed(sequence, [x]) for x in CONTINUATION)
    logits = np.concatenate([runner.step([feed]).copy() for feed in feeds])
    runner.cache.release(sequence)
    return logits


def _speed(settings: Settings, runner: ModelRunner, rate: float, depth: int, sequences: int) -> Row:
    sizes, prompt = sizes_of(settings), prompt_length(settings)
    work = {"prompt": prompt, "gen": prompt // 8, "depth": depth, "parallel": sequences}
    speed = bench.measure(runner, runs=_runs(settings), **work)
    weights = generated.weights(sizes, "Q4_K_M")
    cell = 2 * sizes.layers * f16.nbytes(sizes.width // sizes.heads * sizes.kv_heads)
    # A step reads each weight but the embedding once, and each sequence's cache.
    step_bytes = sum(x.nbytes for x in weights if not x.name.startswith("token_embd"))
    step_bytes += sequences * (depth + work["gen"] // 2) * cell
    in_layers = sum(math.prod(x.shape) for x in weights if x.name.startswith("blk."))
    return {
        "depth": depth,
        "sequences": sequences,
        "prefill_tokens_per_s": speed["prefill"],
        "matmul_tflop_per_s": 2 * in_layers * speed["prefill"] / 1e12,
        "decode_tokens_per_s": speed["decode"],
        "of_bandwidth": step_bytes * speed["decode"] / sequences / rate,
    }
