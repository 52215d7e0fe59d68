"""Choosing the next token from a row of logits."""

import math
from collections import Counter, OrderedDict, abc
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Protocol, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opdock import InputError, OpdockError

_FEWEST_COLUMNS = 1024
_COLDEST = 1e-100

Ids: TypeAlias = NDArray[np.intp]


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
    """Scales down the logits of the last `repeat_last_n` tokens, the prompt's among them."""
    repeat_last_n: int = 64
    """-1 is the whole context, and 0 turns `repeat_penalty` off."""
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
        _check("repeat_last_n", self.repeat_last_n, Integral, least=-1)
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

    def copy(self) -> Self: ...


class _RecentTokens:
    """The distinct tokens among a sequence's last `window`, or among all of them if that is -1."""

    def __init__(self, window: int, prompt: abc.Sequence[int]) -> None:
        self._window, self._length = math.inf if window < 0 else window, 0
        self._last_seen: OrderedDict[int, int] = OrderedDict()
        """Each token's latest position, oldest first."""
        for token in prompt if window < 0 else prompt[max(len(prompt) - window, 0) :]:
            self.add(token)

    def __iter__(self) -> abc.Iterator[int]:
        return iter(self._last_seen)

    def add(self, token: int) -> None:
        self._last_seen[token] = self._length
        self._last_seen.move_to_end(token)
        self._length += 1
        if self._length - next(iter(self._last_seen.values())) > self._window:
            self._last_seen.popitem(last=False)


class Sampler:
    """Samples for one sequence. It owns its generator, so other sequences cannot disturb it."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: abc.Sequence[int] = (),
        banned: abc.Iterable[int] = (),
        constraint: Constraint | None = None,
    ) -> None:
        self.sampling, self._prompt, self._constraint = sampling, prompt, constraint
        self._initial_constraint: Constraint | None = None
        self._rng = np.random.default_rng(sampling.seed)
        bias = {**sampling.logit_bias, **dict.fromkeys(banned, -math.inf)}
        self._biased, self._bias = np.fromiter(bias, np.intp), np.fromiter(bias.values(), float)
        self._forget_reply()

    def rng_state(self) -> Any:
        return self._rng.bit_generator.state

    def rewind(self, rng_state: Any, reply: abc.Sequence[int]) -> None:
        """Take back a draw that was interrupted, by replaying the reply that came before it."""
        self._rng.bit_generator.state = rng_state
        self._forget_reply()
        for token in reply:
            self._accept(token)

    def __call__(self, logits: NDArray[np.float32]) -> int:
        """The next token, given `[vocab]` logits. Wherever tokens tie, the lower id wins."""
        if not math.isfinite(logits[logits.argmax()]):
            raise OpdockError(
                "the model gave logits that are NaN or infinite: "
                "its weights are damaged, or the device computes wrongly"
            )
        token = self._draw(*self._shortlist(logits))
        # Testing one token costs far less than finding all that are allowed.
        if self._constraint and not self._constraint.allows(token):
            allowed = np.where(self._constraint.allowed(), logits, -np.inf)
            token = self._draw(*self._shortlist(allowed))
        self._accept(token)
        return token

    def _forget_reply(self) -> None:
        window = 0 if self.sampling.repeat_penalty == 1 else self.sampling.repeat_last_n
        self._recent, self._counts = _RecentTokens(window, self._prompt), Counter[int]()
        if self._initial_constraint:
            self._constraint = self._initial_constraint.copy()

    def _accept(self, token: int) -> None:
        if self._constraint:
            self._initial_constraint = self._initial_constraint or self._constraint.copy()
            self._constraint.advance(token)
        if self.sampling.presence_penalty or self.sampling.frequency_penalty:
            self._counts[token] += 1
        self._recent.add(token)

    def _shortlist(self, logits: NDArray[np.float32]) -> tuple[Ids, NDArray[np.float64]]:
        """Ids in order, with all among them that can pass top-k, and their adjusted logits."""
        sampling = self.sampling
        recent, counted = list(self._recent), list(self._counts)
        count = 1 if sampling.temperature == 0 else sampling.top_k or len(logits)
        listed = _contenders(logits, count + len(self._biased) + len(recent) + len(counted))
        listed[self._biased] = True
        if recent or counted:
            listed[recent + counted] = True
        ids = listed.nonzero()[0]
        values = logits[ids].astype(np.float64)
        if len(self._biased):
            values[ids.searchsorted(self._biased)] += self._bias
        if recent:
            old, penalty = values[at := ids.searchsorted(recent)], sampling.repeat_penalty
            values[at] = np.where(old > 0, old / penalty, old * penalty)
        if counted:
            repeats = sampling.frequency_penalty * np.fromiter(self._counts.values(), float)
            values[ids.searchsorted(counted)] -= sampling.presence_penalty + repeats
        return ids, values

    def _draw(self, ids: Ids, values: NDArray[np.float64]) -> int:
        sampling = self.sampling
        if (top := values[best := values.argmax()]) == -math.inf:
            raise InputError("every token that could come next is banned")
        if sampling.temperature == 0:
            return int(ids[best])
        drops = top - values
        # The filters keep a prefix of the ranking, so min-p can go first and leave less to sort.
        if sampling.top_k:
            ranking = drops.argsort(kind="stable")[: sampling.top_k]
            total = (odds := np.exp(-drops[ranking])).sum()
            odds = odds[odds >= sampling.min_p]
        else:
            total = (odds := np.exp(-drops)).sum()
            likely = (odds >= sampling.min_p).nonzero()[0]
            odds = odds[ranking := likely[drops[likely].argsort(kind="stable")]]
        kept = ranking[: odds[:-1].cumsum().searchsorted(sampling.top_p * total) + 1]
        if len(kept) == 1:
            return int(ids[best])
        # The floor keeps the quotient finite, and is below any gap between two logits.
        mass = np.exp(drops[kept] / -max(sampling.temperature, _COLDEST)).cumsum()
        return int(ids[kept[mass.searchsorted(self._rng.random() * mass[-1])]])


def likeliest(logits: NDArray[np.float32], count: int) -> Ids:
    """The ids of the `count` highest logits, in order."""
    ids = _contenders(logits, count).nonzero()[0]
    return ids[(-logits[ids]).argsort(kind="stable")[:count]]


def _contenders(logits: NDArray[np.float32], count: int) -> NDArray[np.bool_]:
    """A mask of the `count` highest logits, their ties, and few others."""
    if count >= len(logits):
        return np.ones(len(logits), np.bool_)
    # Folded into columns, at least `count` logits reach that many of the columns' maxima.
    columns = min(len(logits), max(_FEWEST_COLUMNS, 4 * count))
    peaks = np.maximum.reduce(logits[: len(logits) // columns * columns].reshape(-1, columns))
    peaks.partition(-count)
    mask: NDArray[np.bool_] = logits >= peaks[-count]
    return mask
