"""Choosing the next token from a row of logits."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
from numpy.typing import NDArray

from opdock import InputError, OpdockError


@dataclass(frozen=True)
class Sampling:
    """The filters apply in the order given here, and then the temperature, as in llama.cpp."""

    temperature: float = 0.8
    """0 always takes the likeliest token."""
    top_k: int = 40
    """Keep this many tokens. 0 keeps all."""
    top_p: float = 0.95
    """Keep the fewest tokens that have this share of the probability left. 1 keeps all."""
    min_p: float = 0.05
    """Keep tokens at least this likely, relative to the likeliest. 0 keeps all."""
    seed: int | None = None
    """None draws a new one for each sampler."""

    def __post_init__(self) -> None:
        _check("temperature", self.temperature, Real)
        _check("top_k", self.top_k, Integral)
        _check("top_p", self.top_p, Real, most=1)
        _check("min_p", self.min_p, Real, most=1)
        if self.seed is not None:
            _check("seed", self.seed, Integral)


def _check(name: str, value: float, kind: type, most: float = math.inf) -> None:
    if not isinstance(value, kind) or not 0 <= value <= most or value == math.inf:
        noun = "a whole number" if kind is Integral else "a number"
        span = "0 or more" if most == math.inf else f"from 0 to {most}"
        raise InputError(f"{name} must be {noun}, {span}, not {value!r}")


class Sampler:
    """Samples for one sequence. It owns its generator, so other sequences cannot disturb it."""

    def __init__(self, sampling: Sampling) -> None:
        self.sampling = sampling
        self._rng = np.random.default_rng(sampling.seed)

    def __call__(self, logits: NDArray[np.float32]) -> int:
        """The next token, given `[vocab]` logits. Wherever tokens tie, the lower id wins."""
        if not np.isfinite(logits).all():
            raise OpdockError(
                "the model gave logits that are NaN or infinite: "
                "its weights are damaged, or the device computes wrongly"
            )
        if self.sampling.temperature == 0:
            return int(logits.argmax())
        ids = self._candidates(logits)
        scores = logits[ids].astype(np.float64)
        with np.errstate(over="ignore"):  # A tiny temperature gives -inf, whose weight is 0.
            mass = np.exp((scores - scores[0]) / self.sampling.temperature).cumsum()
        return int(ids[mass.searchsorted(self._rng.random() * mass[-1])])

    def _candidates(self, logits: NDArray[np.float32]) -> NDArray[np.intp]:
        """The ids that pass the filters, likeliest first. There is always one."""
        top_k, top_p, min_p = self.sampling.top_k, self.sampling.top_p, self.sampling.min_p
        if 0 < top_k < len(logits):
            ids = np.flatnonzero(logits >= np.partition(logits, -top_k)[-top_k])
            ids = ids[np.argsort(-logits[ids], kind="stable")[:top_k]]
        else:
            ids = np.arange(len(logits))
        odds = np.exp(logits[ids].astype(np.float64) - logits.max())
        share = top_p * odds.sum()

        # Both filters keep a prefix of the ranking, so min-p can go first and leave less to sort.
        kept = np.flatnonzero(odds >= min_p)
        kept = kept[np.argsort(-odds[kept], kind="stable")]
        return ids[kept[: odds[kept].cumsum().searchsorted(share) + 1]]
