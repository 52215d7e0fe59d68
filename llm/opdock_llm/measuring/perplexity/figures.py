"""The statistics that llama-perplexity prints, gathered in memory of a fixed size."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from opdock.backend import Array
from opdock_llm.measuring.perplexity.logit_files import RANGE

_BIN_BITS = 20
"""A percentile is known to so many leading bits of its f32, which is 1 part in 4,000."""
_KLD_PERCENTILES = (99.9, 99, 95, 90, 50, 10, 5, 1, 0.1)
_CHANGE_PERCENTILES = (99.9, 99, 95, 90, 75, 50, 25, 10, 5, 1, 0.1)
_TITLES = "PPL", "ln(PPL(Q)/PPL(base))", "KL Divergence", "Δp RMS", "Same top p"
COLUMNS = "chunk" + "".join(f"{title:>27}" for title in _TITLES)


class Estimate(NamedTuple):
    value: float
    error: float

    def exp(self) -> "Estimate":
        value = math.exp(self.value) if self.value < 700 else math.inf
        return Estimate(value, value * self.error)

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ± {self.error:{spec}}"


class Mean:
    def __init__(self) -> None:
        self.count, self._sum, self._squares = 0, 0.0, 0.0

    def add(self, value: float) -> None:
        self.count += 1
        self._sum += value
        self._squares += value * value

    def estimate(self) -> Estimate:
        mean = self._sum / self.count
        variance = max(self._squares / self.count - mean * mean, 0)
        return Estimate(mean, math.sqrt(variance / max(self.count - 1, 1)))


class Distribution(Mean):
    """A mean, with a histogram whose bins are the leading bits of a float."""

    def __init__(self) -> None:
        super().__init__()
        self._counts = np.zeros(1 << _BIN_BITS, np.uint32)
        self._lowest, self._highest = math.inf, -math.inf

    def add(self, value: float) -> None:
        super().add(value)
        self._counts[np.float32(value).view(np.uint32) >> 32 - _BIN_BITS] += 1
        self._lowest, self._highest = min(self._lowest, value), max(self._highest, value)

    def ranked(self, percentiles: Sequence[float]) -> Iterator[tuple[str, float]]:
        """The maximum, these percentiles and the minimum, by name."""
        bins, dropped = np.flatnonzero(self._counts), 32 - _BIN_BITS
        middles = (bins << dropped | 1 << dropped - 1).astype(np.uint32).view(np.float32)
        order = np.argsort(middles)
        ends, values = np.cumsum(self._counts[bins[order]]), middles[order]
        yield "Maximum", self._highest
        for percent in percentiles:
            rank, share = divmod(percent / 100 * (self.count - 1), 1)
            pair = values[np.searchsorted(ends, [rank, min(rank + 1, self.count - 1)], "right")]
            value = np.clip(pair @ [1 - share, share], self._lowest, self._highest)
            yield "Median" if percent == 50 else f"{percent:4.1f}%", float(value)
        yield "Minimum", self._lowest


class Comparison:
    """A model's predictions against those of a base model."""

    def __init__(self) -> None:
        self._loss, self._base_loss, self._excess = Mean(), Mean(), Mean()
        self._squared_change, self._same_top = Mean(), Mean()
        self._divergence, self._change = Distribution(), Distribution()

    def add(self, token: int, own: Array, base: Array) -> None:
        """Both are log-probabilities. A model may pad its vocabulary further than the other."""
        size = min(len(own), len(base))
        likely = np.flatnonzero(base[:size] > -RANGE)
        self._divergence.add(
            float(np.exp(base[likely], dtype=float) @ (base[likely] - own[likely]))
        )
        ours, theirs = float(own[token]), float(base[token])
        self._loss.add(-ours)
        self._base_loss.add(-theirs)
        self._excess.add(theirs - ours)
        self._change.add(change := 100 * (math.exp(ours) - math.exp(theirs)))
        self._squared_change.add(change * change)
        self._same_top.add(100.0 * float(own.argmax() == base.argmax()))

    def row(self, chunk: int) -> str:
        """The figures so far, under `COLUMNS`."""
        logs = (f"{x.estimate():10.5f}" for x in (self._excess, self._divergence))
        shares = (f"{x:6.3f} %" for x in (self._rms_change(), self._same_top.estimate()))
        cells = f"{self._loss.estimate().exp():9.4f}", *logs, *shares
        return f"{chunk:5}" + "".join(f"{cell:>27}" for cell in cells)

    def summary(self) -> Iterator[str]:
        own, base, excess = (x.estimate() for x in (self._loss, self._base_loss, self._excess))
        covariance = (own.error**2 + base.error**2 - excess.error**2) / 2
        ours, theirs = own.exp(), base.exp()
        shared = 2 * ours.value * theirs.value * covariance
        variance = ours.error * ours.error + theirs.error * theirs.error - shared
        difference = Estimate(ours.value - theirs.value, math.sqrt(max(variance, 0)))
        correlation = covariance / (own.error * base.error or math.nan)
        yield "====== Perplexity statistics ======"
        yield f"Mean PPL(Q)                   : {ours:10.6f}"
        yield f"Mean PPL(base)                : {theirs:10.6f}"
        yield f"Cor(ln(PPL(Q)), ln(PPL(base))): {100 * correlation:6.2f}%"
        yield f"Mean ln(PPL(Q)/PPL(base))     : {excess:10.6f}"
        yield f"Mean PPL(Q)/PPL(base)         : {excess.exp():10.6f}"
        yield f"Mean PPL(Q)-PPL(base)         : {difference:10.6f}"
        yield "\n====== KL divergence statistics ======"
        yield f"Mean    KLD: {self._divergence.estimate():10.6f}"
        yield from (f"{n:7} KLD: {x:10.6f}" for n, x in self._divergence.ranked(_KLD_PERCENTILES))
        yield "\n====== Token probability statistics ======"
        yield f"Mean    Δp: {self._change.estimate():6.3f} %"
        yield from (f"{n:7} Δp: {x:6.3f}%" for n, x in self._change.ranked(_CHANGE_PERCENTILES))
        yield f"RMS Δp    : {self._rms_change():6.3f} %"
        yield f"Same top p: {self._same_top.estimate():6.3f} %"

    def _rms_change(self) -> Estimate:
        square = self._squared_change.estimate()
        root = math.sqrt(square.value)
        return Estimate(root, square.error / (2 * root or 1))
