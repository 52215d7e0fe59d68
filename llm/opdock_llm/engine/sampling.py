"""The settings of sampling. Their flags, request fields and docs all come from here."""

import functools
import math
import re
from collections import abc
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Annotated, Any, Self

from opdock import InputError

MAX_BREAKERS, MAX_BREAKER = 64, 40
"""How many sequence breakers DRY takes, and how many characters each may have."""

_CHAIN = "penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"
"""llama.cpp's default order of samplers. `Sampler` applies them in this order."""
_CHAIN_ALIASES = dict(zip("edskypmxt", _CHAIN, strict=True))
_CHAIN_ALIASES |= {name.replace("_", ""): name for name in _CHAIN}
_CHAIN_ALIASES |= {"temp": "temperature", "nucleus": "top_p", "typ": "typ_p"}
_CHAIN_ALIASES |= {"typical": "typ_p", "typicalp": "typ_p"}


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
_TYPICAL = Setting(off=lambda p: p >= 1, flags="--typical --typical-p", sampler="typ_p")
_SIGMAS = Setting(min=-1, off=lambda n: n <= 0, flags="--top-nsigma --top-n-sigma")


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
    top_n_sigma: Annotated[float, _SIGMAS] = -1.0
    """Keep tokens within this many standard deviations of the highest logit. -1 keeps all."""
    typical_p: Annotated[float, _TYPICAL] = 1.0
    """Keep the most typical tokens that have this share of the probability left. 1 keeps all."""
    xtc_probability: Annotated[float, Setting(max=1, off=0, sampler="xtc")] = 0.0
    """The chance that XTC removes all the top choices but the least likely of them."""
    xtc_threshold: Annotated[float, Setting()] = 0.1
    """The probability at which a token is a top choice. Above 0.5, XTC is off."""
    dry_multiplier: Annotated[float, Setting(off=0, sampler="dry")] = 0.0
    """DRY subtracts this from the logit of a token that would lengthen a repeat. 0 turns it off."""
    dry_base: Annotated[float, Setting()] = 1.75
    """Multiplies that for each token beyond the allowed length. Below 1 it is the default."""
    dry_allowed_length: Annotated[int, Setting()] = 2
    """How long a repeat may get with no penalty."""
    dry_penalty_last_n: Annotated[int, Setting(min=-1)] = 64
    """How many tokens DRY looks at, the prompt's among them. -1 is all, and 0 turns it off."""
    dry_sequence_breakers: abc.Sequence[str] = ("\n", ":", '"', "*")
    """No repeat reaches back past one of these texts."""
    seed: int | None = None
    """None draws a new one for each sampler."""
    logit_bias: abc.Mapping[int, float] = field(default_factory=dict)
    """Added to the logits of these tokens. -inf bans one."""

    def __post_init__(self) -> None:
        for name, setting in SETTINGS.items():
            setting.check(name, getattr(self, name))
        if self.seed is not None:
            Setting(kind=int).check("seed", self.seed)
        texts = self.dry_sequence_breakers
        if not isinstance(texts, list | tuple) or not all(isinstance(x, str) for x in texts):
            raise InputError(f"dry_sequence_breakers must be a list of texts, not {texts!r:.40}")
        if len(texts) > MAX_BREAKERS or any(len(text) > MAX_BREAKER for text in texts):
            most = f"{MAX_BREAKERS} texts of {MAX_BREAKER} characters"
            raise InputError(f"dry_sequence_breakers may have at most {most}")

    @property
    def is_greedy(self) -> bool:
        """Whether the highest logit always wins. Only two filters can remove it."""
        return not self.temperature and self._turned_on.isdisjoint(("typ_p", "xtc"))

    @property
    def active_samplers(self) -> list[str]:
        """The samplers that can change the reply, in order. No filter changes a greedy one."""
        chain = ("penalties", "dry", "temperature") if self.is_greedy else _CHAIN
        return [sampler for sampler in chain if sampler in self._turned_on]

    def agrees_with(self, samplers: abc.Iterable[str]) -> bool:
        """Whether llama.cpp would sample alike with this chain, given by names or by letters."""
        active = self.active_samplers
        return [name for name in _chain_names(samplers) if name in active] == active

    def with_only(self, samplers: abc.Iterable[str]) -> Self:
        """These settings, with each sampler turned off that this chain of llama.cpp's lacks."""
        unwanted = self._turned_on.difference(_chain_names(samplers))
        off: dict[str, Any] = {
            name: getattr(Sampling, name) if callable(setting.off) else setting.off
            for name, setting in SETTINGS.items()
            if (setting.sampler or name) in unwanted
        }
        return replace(self, **off)

    @functools.cached_property
    def _turned_on(self) -> set[str]:
        on = {x.sampler or k for k, x in SETTINGS.items() if x.is_on(getattr(self, k))}
        muted = {"xtc": self.xtc_threshold > 0.5, "dry": self.dry_penalty_last_n == 0}
        return {sampler for sampler in on if not muted.get(sampler)}


def _chain_names(samplers: abc.Iterable[str]) -> list[str]:
    return [_CHAIN_ALIASES.get(re.sub("[-_]", "", x.lower()), x) for x in samplers]


def unknown_samplers(samplers: abc.Iterable[str]) -> list[str]:
    return [name for name in _chain_names(samplers) if name not in _CHAIN]


SETTINGS: dict[str, Setting] = {
    name: replace(hint.__metadata__[0], kind=hint.__origin__)
    for name, hint in Sampling.__annotations__.items()
    if hasattr(hint, "__metadata__")
}
