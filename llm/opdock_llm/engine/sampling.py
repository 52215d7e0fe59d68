"""The sampling settings, and the sampler that picks the next token from a row of logits."""

import math
from collections import Counter, OrderedDict, abc
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Annotated, Any, Protocol, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opdock import InputError, OpdockError

_MIN_COLUMNS = 1024
_MIN_TEMPERATURE = 1e-100
_CHAIN = "penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"
"""llama.cpp's default order of samplers. Those that `Sampler` has, it applies in this order."""
_CHAIN_ALIASES = dict(zip("edskypmxt", _CHAIN, strict=True))
_CHAIN_ALIASES |= {"temp": "temperature", "nucleus": "top_p", "typical_p": "typ_p"}

Ids: TypeAlias = NDArray[np.intp]


@dataclass(frozen=True, kw_only=True)
class Setting:
    """Makes a field of `Sampling` a flag, a variable, a request field and a key of model files.

    Each of those has the field's own name, as in `--top-k` and `LLAMA_ARG_TOP_K`, unless it is
    given here. `flags` has every spelling, with spaces between. `sampler` is its name in
    llama.cpp's chain. `off` is the value that disables it, or a test for the values that do.
    """

    min: float = 0
    max: float = math.inf
    off: float | abc.Callable[[float], bool] | None = None
    flags: str = ""
    gguf_key: str = ""
    config_key: str = ""
    sampler: str = ""
    kind: type = float

    @property
    def bounds(self) -> str:
        return f"{self.min} or more" if self.max == math.inf else f"from {self.min} to {self.max}"

    def is_on(self, value: float) -> bool:
        return not self.off(value) if callable(self.off) else self.off not in (None, value)

    def check(self, name: str, value: float) -> None:
        number: type = Integral if self.kind is int else Real
        if not isinstance(value, number) or not self.min <= value <= self.max or value == math.inf:
            noun = "a whole number" if self.kind is int else "a number"
            raise InputError(f"{name} must be {noun}, {self.bounds}, not {value!r:.40}")


_PENALTY = Setting(min=-2, max=2, off=0, sampler="penalties")
_REPEAT_PENALTY = replace(
    _PENALTY, min=0.01, max=100, off=1, gguf_key="penalty_repeat", config_key="repetition_penalty"
)
_TEMPERATURE = Setting(off=1, flags="--temp --temperature", gguf_key="temp")


@dataclass(frozen=True)
class Sampling:
    """The settings of one reply. A field's docstring is its help, and its row in the docs."""

    temperature: Annotated[float, _TEMPERATURE] = 0.8
    """Divides the logits that the filters leave. 0 always takes the likeliest token."""
    top_k: Annotated[int, Setting(off=0)] = 40
    """Keep this many tokens. 0 keeps all."""
    top_p: Annotated[float, Setting(max=1, off=1)] = 0.95
    """Keep the fewest tokens that have this share of the probability left. 1 keeps all."""
    min_p: Annotated[float, Setting(max=1, off=0)] = 0.05
    """Keep tokens at least this likely, relative to the likeliest. 0 keeps all."""
    presence_penalty: Annotated[float, _PENALTY] = 0.0
    """Subtracted from the logit of each token that the reply already has."""
    frequency_penalty: Annotated[float, _PENALTY] = 0.0
    """Subtracted from a token's logit once for each time that the reply has it."""
    repeat_penalty: Annotated[float, _REPEAT_PENALTY] = 1.0
    """Scales down the logits of recent tokens, the prompt's among them."""
    repeat_last_n: Annotated[int, Setting(min=-1, gguf_key="penalty_last_n")] = 64
    """How many tokens are recent. -1 is the whole context, and 0 turns the repeat penalty off."""
    seed: int | None = None
    """None draws a new one for each sampler."""
    logit_bias: abc.Mapping[int, float] = field(default_factory=dict)
    """Added to the logits of these tokens. -inf bans one."""

    def __post_init__(self) -> None:
        for name, setting in SETTINGS.items():
            setting.check(name, getattr(self, name))
        if self.seed is not None:
            Setting(kind=int).check("seed", self.seed)

    @property
    def active_samplers(self) -> list[str]:
        """The samplers that can change the reply, in order. No filter changes a greedy one."""
        chain = _CHAIN if self.temperature else ("penalties", "temperature")
        on = [x.sampler or k for k, x in SETTINGS.items() if x.is_on(getattr(self, k))]
        return [sampler for sampler in chain if sampler in on]

    def agrees_with(self, samplers: abc.Iterable[str]) -> bool:
        """Whether llama.cpp would sample alike with this chain, given by names or by letters."""
        names = (_CHAIN_ALIASES.get(name := x.replace("-", "_"), name) for x in samplers)
        active = self.active_samplers
        return [name for name in names if name in active] == active


SETTINGS: dict[str, Setting] = {
    name: replace(hint.__metadata__[0], kind=hint.__origin__)
    for name, hint in Sampling.__annotations__.items()
    if hasattr(hint, "__metadata__")
}


class Constraint(Protocol):
    """Limits which token may come next, as a grammar does."""

    def allows(self, token: int) -> bool: ...

    def allowed(self) -> NDArray[np.bool_]:
        """A mask over the vocabulary of the tokens that `allows` would accept."""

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
        """The ids of all tokens that may pass top-k, and their logits after bias and penalties."""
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
        """Apply the filters and the temperature to a shortlist, and draw one of its tokens."""
        sampling = self.sampling
        if (top := values[best := values.argmax()]) == -math.inf:
            raise InputError("every token that could come next is banned")
        if sampling.temperature == 0:
            return int(ids[best])
        drops = top - values
        if sampling.top_k:
            ranking = drops.argsort(kind="stable")[: sampling.top_k]
            total = (odds := np.exp(-drops[ranking])).sum()
        else:
            # Each filter keeps a prefix of the ranking, so only what min-p keeps needs sorting.
            total = (odds := np.exp(-drops)).sum()
            likely = (odds >= sampling.min_p).nonzero()[0]
            odds = odds[ranking := likely[drops[likely].argsort(kind="stable")]]
        odds = odds[odds >= sampling.min_p]
        kept = ranking[: odds[:-1].cumsum().searchsorted(sampling.top_p * total) + 1]
        if len(kept) == 1:
            return int(ids[kept[0]])
        # The floor keeps the quotient finite, and is below any gap between two logits.
        mass = np.exp(drops[kept] / -max(sampling.temperature, _MIN_TEMPERATURE)).cumsum()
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
    columns = min(len(logits), max(_MIN_COLUMNS, 4 * count))
    peaks = np.maximum.reduce(logits[: len(logits) // columns * columns].reshape(-1, columns))
    peaks.partition(-count)
    mask: NDArray[np.bool_] = logits >= peaks[-count]
    return mask
