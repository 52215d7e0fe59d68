"""Choosing the next token from a row of logits."""

import math
from collections import Counter, abc, deque
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from opdock import InputError, OpdockError

REPEAT_WINDOW = 64

_LANES = 512
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Sampling:
    """As in llama.cpp: the bias and penalties, the filters in this order, and the temperature."""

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
    presence_penalty: float = 0.0
    """Comes off the logit of each token that the reply already has."""
    frequency_penalty: float = 0.0
    """Comes off once for each time that it has it."""
    repeat_penalty: float = 1.0
    """Scales down the logits of the last 64 tokens, the prompt's among them."""
    logit_bias: abc.Mapping[int, float] = field(default_factory=dict)
    """Added to the logits of these tokens. -inf bans one."""

    def __post_init__(self) -> None:
        _check("temperature", self.temperature, Real)
        _check("top_k", self.top_k, Integral)
        _check("top_p", self.top_p, Real, most=1)
        _check("min_p", self.min_p, Real, most=1)
        _check("presence_penalty", self.presence_penalty, Real, least=-2, most=2)
        _check("frequency_penalty", self.frequency_penalty, Real, least=-2, most=2)
        _check("repeat_penalty", self.repeat_penalty, Real, least=0.01, most=100)
        if self.seed is not None:
            _check("seed", self.seed, Integral)


def _check(name: str, value: float, kind: type, least: float = 0, most: float = math.inf) -> None:
    if not isinstance(value, kind) or not least <= value <= most or value == math.inf:
        noun = "a whole number" if kind is Integral else "a number"
        span = f"{least} or more" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name} must be {noun}, {span}, not {value!r}")


class Constraint(Protocol):
    """What a reply may go on with."""

    def allows(self, token: int) -> bool: ...

    def allowed(self) -> NDArray[np.bool_]:
        """For each token of the vocabulary."""

    def advance(self, token: int) -> None: ...


class Sampler:
    """Samples for one sequence. It owns its generator, so other sequences cannot disturb it."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: abc.Sequence[int] = (),
        banned: abc.Iterable[int] = (),
        constraint: Constraint | None = None,
    ) -> None:
        self.sampling, self._constraint = sampling, constraint
        self._rng = np.random.default_rng(sampling.seed)
        bias = {**sampling.logit_bias, **dict.fromkeys(banned, -math.inf)}
        self._biased, self._bias = np.fromiter(bias, np.intp), np.fromiter(bias.values(), float)
        self._copy: NDArray[np.float32] = np.empty(0, np.float32)
        self._counts: Counter[int] = Counter()
        self._recent = deque(prompt[-REPEAT_WINDOW:], maxlen=REPEAT_WINDOW)

    def __call__(self, logits: NDArray[np.float32]) -> int:
        """The next token, given `[vocab]` logits. Wherever tokens tie, the lower id wins."""
        if not math.isfinite(logits.max()):
            raise OpdockError(
                "the model gave logits that are NaN or infinite: "
                "its weights are damaged, or the device computes wrongly"
            )
        token = self._draw(logits := self._adjusted(logits))
        if self._constraint:
            # Testing one token costs far less than finding all that are allowed.
            if not self._constraint.allows(token):
                token = self._draw(np.where(self._constraint.allowed(), logits, -np.inf))
            self._constraint.advance(token)
        self._counts[token] += 1
        self._recent.append(token)
        return token

    def _adjusted(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        presence, frequency = self.sampling.presence_penalty, self.sampling.frequency_penalty
        repeat = self.sampling.repeat_penalty
        if not (self._biased.size or presence or frequency or repeat != 1):
            return logits
        if self._copy.shape != logits.shape:
            self._copy = np.empty_like(logits)  # Faulting in a new one costs as much as the rest.
        self._copy[:] = logits
        logits = self._copy
        logits[self._biased] += self._bias
        if repeat != 1:
            old = logits[ids := np.fromiter(self._recent, np.intp)]
            with np.errstate(over="ignore"):
                logits[ids] = np.where(old > 0, old / repeat, old * repeat).clip(max=_LARGEST)
        if presence or frequency:
            counts = np.fromiter(self._counts.values(), float)
            logits[np.fromiter(self._counts, np.intp)] -= presence + frequency * counts
        return logits

    def _draw(self, logits: NDArray[np.float32]) -> int:
        best = int(logits.argmax())
        if logits[best] == -math.inf:
            raise InputError("every token that could come next is banned")
        if self.sampling.temperature == 0:
            return best
        ids, gaps = self._candidates(logits, float(logits[best]))
        if len(ids) == 1:
            return best
        with np.errstate(over="ignore"):  # A tiny temperature gives -inf, whose weight is 0.
            mass = np.exp(gaps / self.sampling.temperature).cumsum()
        return int(ids[mass.searchsorted(self._rng.random() * mass[-1])])

    def _candidates(
        self, logits: NDArray[np.float32], best: float
    ) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """The ids that pass the filters, likeliest first, and their logits less the `best`."""
        top_k, top_p, min_p = self.sampling.top_k, self.sampling.top_p, self.sampling.min_p
        ranked = 0 < top_k < len(logits)
        ids = likeliest(logits, top_k) if ranked else np.arange(len(logits))
        gaps = logits[ids].astype(np.float64) - best
        odds = np.exp(gaps)

        # Both filters keep a prefix of the ranking, so min-p can go first and leave less to sort.
        kept = (odds >= min_p).nonzero()[0]
        if not ranked:
            kept = kept[np.argsort(-odds[kept], kind="stable")]
        kept = kept[: odds[kept].cumsum().searchsorted(top_p * odds.sum()) + 1]
        return ids[kept], gaps[kept]


def likeliest(logits: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """The ids of the `count` highest logits, in order. `count` is from 1 to their number."""
    peaks = logits
    if 2 * count <= _LANES <= len(logits):
        # At least `count` logits reach that many columns' maxima, and few others do.
        peaks = logits[: len(logits) // _LANES * _LANES].reshape(-1, _LANES).max(axis=0)
    ids: NDArray[np.intp] = (logits >= np.partition(peaks, -count)[-count]).nonzero()[0]
    return ids[(-logits[ids]).argsort(kind="stable")[:count]]
