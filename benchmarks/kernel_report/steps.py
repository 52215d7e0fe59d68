"""Runs the real engine on a plugin's device over a null driver, and counts what it asks for."""

import itertools
import math
import multiprocessing
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np

from opdock import FallbackWarning, Weight
from opdock.backend import Buffer, Bytes, Device, Program, Purpose, Step, Tuner, View
from opdock.simulated import Wrapper
from opdock_llm import Model
from opdock_llm.engine.engine import Engine
from opdock_llm.model import PlannedModel
from opdock_testing import generated

from . import null_cupy, null_vulkan
from .gpus import Gpu
from .ledger import Ledger, Pipeline, RtcProgram, Tally

PROMPT = 512
PURE_TYPES = "q4_k", "q6_k", "q4_0"

_TURN_GROWTH, _TURN_TOKENS = 1.5, 3
_JOINING_PROMPTS = 1, 5, 17, 40, 100, 230, 700


@dataclass
class Plans:
    """The plans that some work built."""

    count: int = 0
    seconds: float = 0
    """The processor time of the calls that built them."""
    longest_seconds: float = 0


@dataclass
class Steps:
    prefill: Tally
    decode: Tally
    plans: dict[str, Plans]
    kernels: dict[str, RtcProgram | Pipeline]
    decode_by_type: dict[str, set[str]] = field(default_factory=dict)
    """The kernels that decode a model whose matrices all have that type."""


class Metered(Wrapper):
    """Counts the programs that are compiled and the bytes that are copied. It loads no weights."""

    def __init__(self, inner: Device, ledger: Ledger) -> None:
        super().__init__(inner)
        self._ledger = ledger

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        buffer = self.inner.allocate(size, purpose)
        kind = type(buffer)

        def read(offset: int, size: int) -> Bytes:
            self._ledger.tally.bytes_to_host += size
            return kind.read(buffer, offset, size)

        def write(offset: int, data: Bytes) -> None:
            self._ledger.tally.bytes_to_device += data.size
            if purpose != "weight":
                kind.write(buffer, offset, data)

        # A device takes only buffers of its own class, so they cannot be wrapped.
        vars(buffer).update(read=read, write=write)
        return buffer

    def pack(self, data: Bytes, target: View) -> None:
        pass

    def compile(self, steps: Sequence[Step]) -> Program:
        self._ledger.tally.programs += 1
        return self.inner.compile(steps)


def count(gpu: Gpu, sizes: generated.Sizes, *, plans: bool, prompt: int = PROMPT) -> Steps:
    """It counts in a process of its own, where the null driver takes the real one's place."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_count, gpu, sizes, plans, prompt).result()


def _count(gpu: Gpu, sizes: generated.Sizes, plans: bool, prompt: int) -> Steps:
    warnings.simplefilter("error", FallbackWarning)  # The host's work would go uncounted.
    ledger, driver = Ledger(), null_vulkan if gpu.backend == "vulkan" else null_cupy
    mock.patch.object(Tuner, "choose", lambda _, kind, candidates, measure: candidates[0]).start()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["OPDOCK_HOME"] = folder  # Nothing that a null driver makes may be kept.
        device, path = Metered(driver.open_device(gpu, ledger), ledger), Path(folder, "model.gguf")
        generated.write(path, sizes, generated.weights(sizes, "Q4_K_M"), sparse=True)
        with _engine(path, device) as engine:
            built = _plans(engine, ledger) if plans else {}
            steps = Steps(*two_steps(engine, ledger, prompt), built, ledger.kernels)
        sizes = sizes._replace(layers=2)  # The last layer differs from the others.
        for name in PURE_TYPES:
            generated.write(path, sizes, generated.weights(sizes, name, pure=True), sparse=True)
            with _engine(path, device) as engine:
                steps.decode_by_type[name] = set(two_steps(engine, ledger, prompt)[1].launches)
    return steps


@contextmanager
def _engine(path: Path, device: Device) -> Iterator[Engine]:
    def untouched(weight: Weight, start: int = 0, stop: int | None = None) -> Bytes:
        """Zeros that take no memory. Reading even a file's holes would take seconds."""
        *outer, row = len(range(weight.shape[0])[start:stop]), *weight.shape[1:]
        return np.zeros((*outer, weight.dtype.nbytes(row)), np.uint8)

    with (
        mock.patch.object(Weight, "read", untouched),
        Model(PlannedModel(path, device, threads=1, vet=False)) as model,
    ):
        yield model.engine


def two_steps(engine: Engine, ledger: Ledger, prompt: int) -> tuple[Tally, Tally]:
    """A greedy request's prefill and its next step, once an earlier one has built their plans."""

    def next_token() -> Tally:
        return ledger.during(lambda: next(tokens))

    for _ in range(2):
        tokens = iter(engine.submit([1] * prompt, max_tokens=2, cache=False))
        tallies = next_token(), next_token()
    return tallies


def _plans(engine: Engine, ledger: Ledger) -> dict[str, Plans]:
    """Those of the warm-up, and those of the traffic after it."""
    warm_up, later = Plans(), Plans()
    for plans, work in (warm_up, [engine.warm_up]), (later, _traffic(engine)):
        for call in work:
            began = time.process_time()
            if programs := ledger.during(call).programs:
                seconds = time.process_time() - began
                plans.count += programs
                plans.seconds += seconds
                plans.longest_seconds = max(plans.longest_seconds, seconds)
    return {"warm_up": warm_up, "after_warm_up": later}


def _traffic(engine: Engine) -> Iterator[Callable[[], object]]:
    """The steps of a chat that grows through the context, while more and more requests join it.

    Each turn's prompt is half as long again as the last. So the chat meets every length of page
    table without a step for each token.
    """
    lengths, firsts = itertools.cycle(_JOINING_PROMPTS), itertools.count(2)
    longest, length = engine.context_length - _TURN_TOKENS, 0
    for turn in itertools.count():
        if length == longest:
            return
        length = min(longest, math.ceil(_TURN_GROWTH * length) + _TURN_TOKENS)
        chat = engine.submit([1] * length, max_tokens=_TURN_TOKENS)
        while not chat.tokens and not chat.finish_reason:
            yield engine.step
        yield engine.step
        others = [
            engine.submit([next(firsts)] * min(longest, next(lengths)), max_tokens=1 + at)
            for at in range(turn % engine.parallel)
        ]
        while not all(request.finish_reason for request in (chat, *others)):
            yield engine.step
        for request in chat, *others:
            if request.error:
                raise request.error
