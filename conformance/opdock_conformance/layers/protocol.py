"""The `protocol` layer: the order of calls, programs that must not be confused, and leaks."""

from __future__ import annotations

import ctypes
import gc
import statistics
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import psutil

from opdock import format_bytes, ops
from opdock.backend import Device, Step, View
from opdock.dtypes import i32
from opdock_conformance import handles
from opdock_conformance.accelerators.menus import plain_call
from opdock_conformance.audit import Audited, declines, with_workspace
from opdock_conformance.calls import Call, CallRunner
from opdock_conformance.cases import Case, NotRunError, Outcome, Subject, ViolationError, blame
from opdock_conformance.combinations.decoys import near_misses
from opdock_conformance.layers.dialogue import dialogue
from opdock_conformance.layers.programs import QUEUED
from opdock_conformance.layers.single import for_each_op
from opdock_conformance.strategies import STRATEGIES
from opdock_conformance.strategies.base import Strategy


@dataclass(frozen=True)
class Rebuilt(Case):
    """A call must be right after one that differs in one property has run in the same memory."""

    patience = 4  # It plans the call a dozen times, and a decomposed one may have many steps.

    call: Call

    def check(self, device: Device) -> Outcome:
        for change, decoy in [("other values", self.call), *near_misses(self.call)]:
            with CallRunner(device) as runner:
                with suppress(NotRunError):
                    runner.run(decoy, blank=decoy is self.call)
                try:
                    outcome = runner.judge(self.call, runner.run(self.call))
                except ViolationError as violation:
                    self.call.check(device)  # If it is wrong with no decoy, say just that.
                    violation.add(f"after the same call with {change}")
                    raise
        return outcome

    def __str__(self) -> str:
        return f"after calls that differ from it in one way, {self.call}"


@dataclass(frozen=True)
class Churn(Case):
    """Memory must level off while programs are built, run and closed."""

    patience = 4

    _PROGRAMS = 24
    _ROUNDS = 7
    _WINDOWS = 5
    """A bounded cache may fill for this many windows of rounds, less one."""
    _SLACK = 1024 * _PROGRAMS

    def check(self, device: Device) -> Outcome:
        for window in range(self._WINDOWS):
            levels = [self._round(device, window * self._ROUNDS + at) for at in range(self._ROUNDS)]
            leaks = {}
            for gauge in levels[0]:
                growth = [after[gauge] - before[gauge] for before, after in pairwise(levels)]
                # Other processes move the host's free memory, but not by one amount each round.
                steady = (
                    gauge != "device" or not device.info.shares_host_memory or len({*growth}) == 1
                )
                if steady and statistics.median_low(growth) > self._SLACK:
                    leaks[gauge] = statistics.median_low(growth) // self._PROGRAMS
            if not leaks:
                return Outcome()
        rates = (f"{gauge} memory by {format_bytes(size)}" for gauge, size in leaks.items())
        raise ViolationError(f"it leaks: each closed program and buffer grows {', '.join(rates)}")

    def _round(self, device: Device, number: int) -> dict[str, int]:
        data = np.ones(min(1 << 18, device.info.max_buffer), np.uint8)
        for index in range(self._PROGRAMS):
            with ExitStack() as stack:
                buffer = stack.enter_context(closing(device.allocate(data.size, "state")))
                buffer.write(0, data)
                starts = 0, 8192 + 64 * number
                x, out = (View(buffer, at, i32, (1 + index, 64), (64, 1)) for at in starts)
                step = Step(ops.binary, (), (x, x), (out,), {"kind": "add"})
                if declines(device, step):
                    call = plain_call(device, 1 + index)
                    stack.enter_context(CallRunner(device, Audited)).run(call)
                    continue
                program = device.compile([with_workspace(device, step, stack)])
                stack.enter_context(closing(program))
                for _ in range(3):
                    program.run().wait()
                buffer.read(0, data.size)
        _release_free_memory()
        process = psutil.Process().memory_info()
        return {"resident": process.rss, "mapped": process.vms, "device": -device.info.free_memory}

    def __str__(self) -> str:
        return "rounds of allocate, write, compile, run, read and close"


def _release_free_memory() -> None:
    """glibc keeps the pages that earlier cases freed, and a leak would fill those unseen."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@dataclass(frozen=True)
class Handles(Case):
    """Opening, using and closing one handle must not disturb another's buffers and programs."""

    patience = 4

    def check(self, device: Device) -> Outcome:
        call = plain_call(device, 100)
        with CallRunner(device) as runner:
            outcome = runner.judge(call, runner.run(call))
            with handles.open_another(device) as other:
                plain_call(device, 300).check(other)
                runner.judge(call, runner.run(call))
                plain_call(device, 200).check(other)
            runner.judge(call, runner.run(call))
        plain_call(device, 400).check(device)
        return outcome

    def __str__(self) -> str:
        return "calls on one handle, while another is opened, used and closed"


@dataclass(frozen=True)
class Closing(Case):
    closes = True

    def check(self, device: Device) -> Outcome:
        outcome = plain_call(device, 100).check(device)
        with blame("`close`"):
            device.close()
        return outcome

    def __str__(self) -> str:
        return "a call, then `close`, then the end of the process"


def of_ops(strategies: Sequence[Strategy]) -> list[Subject]:
    return for_each_op("protocol", "rebuilt", lambda d, x: Rebuilt(x.any_call(d)), 0.05, strategies)


SUBJECTS = [
    Subject("protocol", "dialogue", dialogue, 2),
    QUEUED,
    *of_ops(STRATEGIES),
    Subject("protocol", "handles", lambda d: Handles(), 0),
    Subject("protocol", "leaks", lambda d: Churn(), 0),
    Subject("protocol", "close", lambda d: Closing(), 0),
]
