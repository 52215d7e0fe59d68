"""A step's logits, which may stay on their device unless a sampler needs more than the highest."""

import functools
from abc import ABC, abstractmethod
from collections import abc
from typing import NamedTuple

import numpy as np

from opdock import Run
from opdock.backend import Array
from opdock_llm.engine.filters import Floats, Ids


class Candidates(NamedTuple):
    """The highest of a row of finite logits, in falling order. Ties go to the lower id."""

    ids: Ids
    logits: Floats


class LogitRow:
    def __init__(
        self, size: int, read: abc.Callable[[], Floats], candidates: Candidates | None = None
    ) -> None:
        self.size, self._read, self.candidates = size, read, candidates
        self.unreadable = False
        """Whether its copy from the device failed, which is no fault of a sampler."""

    @functools.cached_property
    def logits(self) -> Floats:
        """All of them, which may take a copy from the device."""
        self.unreadable = True
        logits, self.unreadable = self._read(), False
        return logits


class RowSampler(ABC):
    """A sampler that reads the whole of a row only if it must."""

    @abstractmethod
    def choose(self, row: LogitRow) -> int: ...

    def __call__(self, logits: Floats) -> int:
        return self.choose(LogitRow(len(logits), lambda: logits))


def of_rows(sampler: abc.Callable[[Floats], int]) -> abc.Callable[[LogitRow], int]:
    return sampler.choose if isinstance(sampler, RowSampler) else lambda row: sampler(row.logits)


class StepOutputs:
    """The first `count` rows of a step's outputs, which are those that are not padding."""

    def __init__(self, run: Run, count: int, vocab_size: int) -> None:
        self._run, self.count, self._vocab_size = run, count, vocab_size
        self._outputs = run.result() if count else {}
        self.hidden = self._outputs["hidden"][:count] if "hidden" in self._outputs else None
        """The rows that gave the logits, for a drafting head, or that a step embeds."""

    def logits(self, start: int, stop: int) -> Array:
        if start == stop:
            return np.empty((0, self._vocab_size), np.float32)
        return self._run.read("logits", start, stop)

    def row(self, at: int) -> LogitRow:
        outputs, candidates = self._outputs, None
        # The candidates hide a NaN, but the sums show it.
        checks = (outputs[name][at] for name in ("logit sums", "last logits") if name in outputs)
        if "candidates" in outputs and all(np.isfinite(x).all() for x in checks):
            candidates = Candidates(outputs["candidate ids"][at], outputs["candidates"][at])
        return LogitRow(self._vocab_size, lambda: self.logits(at, at + 1)[0], candidates)
