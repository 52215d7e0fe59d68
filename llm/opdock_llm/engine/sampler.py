"""`Sampler`: picks a sequence's next token from a row of logits."""

import math
from collections import abc
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from opdock import InputError, OpdockError
from opdock_llm.engine import filters
from opdock_llm.engine.filters import Floats, Ids
from opdock_llm.engine.logits import LogitRow, RowSampler
from opdock_llm.engine.penalties import penalties_for
from opdock_llm.engine.sampling import Sampling

NOT_FINITE = (
    "the model gave logits that are NaN or infinite: "
    "its weights are damaged, or the device computes wrongly"
)


class Constraint(Protocol):
    """Limits which token may come next, as a grammar does."""

    def allows(self, token: int) -> bool: ...

    def allowed(self) -> NDArray[np.bool_]:
        """A mask over the vocabulary of the tokens that `allows` would accept."""

    def advance(self, token: int) -> None: ...

    def copy(self) -> Self: ...


class Sampler(RowSampler):
    """Samples for one sequence. It owns its generator, so other sequences cannot disturb it."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: abc.Sequence[int] = (),
        banned: abc.Iterable[int] = (),
        constraint: Constraint | None = None,
        *,
        spell: abc.Callable[[int], bytes] = lambda token: b"",
    ) -> None:
        """`spell` gives a token's text, in which DRY looks for its sequence breakers."""
        self.sampling, self._prompt, self._constraint = sampling, prompt, constraint
        self._spell, self._active = spell, sampling.active_samplers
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

    def choose(self, row: LogitRow) -> int:
        """The next token. Wherever tokens tie, the lower id wins."""
        with np.errstate(all="ignore"):  # A gap or a penalty that overflows removes its token.
            if shortlist := self._shortlist(row):
                ids, logits = shortlist
                token = int(ids[self._draw(logits)])
            else:
                if not math.isfinite(row.logits[row.logits.argmax()]):
                    raise OpdockError(NOT_FINITE)
                token = self._draw(logits := self._adjusted(row.logits))
            # Testing one token costs far less than finding all that are allowed.
            if self._constraint and not self._constraint.allows(token):
                logits = self._adjusted(row.logits) if shortlist else logits
                token = self._draw(np.where(self._constraint.allowed(), logits, -np.inf))
        self._accept(token)
        return token

    def _shortlist(self, row: LogitRow) -> tuple[Ids, Floats] | None:
        """What `_draw` would keep of the adjusted row, if the candidates are sure to hold it."""
        sampling, active = self.sampling, self._active
        cut = "top_k" in active and "top_n_sigma" not in active
        if not row.candidates or not (sampling.is_greedy or cut):
            return None
        (ids, logits), count = row.candidates, 1 if sampling.is_greedy else sampling.top_k
        if count > len(ids):
            return None
        if not len(self._biased) and not self._penalties:
            return ids[:count], logits[:count]
        # No other logit is above the last candidate, and no adjustment gives less for a higher one.
        ceilings = np.full(row.size, logits[-1])
        ceilings[ids] = logits
        kept = filters.likeliest(ceilings := self._adjusted(ceilings), count)
        return (kept, ceilings[kept]) if set(kept.tolist()) <= set(ids.tolist()) else None

    def _forget_reply(self) -> None:
        self._penalties = penalties_for(self.sampling, self._prompt, self._spell)
        if self._initial_constraint:
            self._constraint = self._initial_constraint.copy()

    def _accept(self, token: int) -> None:
        if self._constraint:
            self._initial_constraint = self._initial_constraint or self._constraint.copy()
            self._constraint.advance(token)
        for penalty in self._penalties:
            penalty.add(token)

    def _adjusted(self, logits: Floats) -> Floats:
        """The logits after the bias and the penalties."""
        if len(self._biased) or self._penalties:
            logits = logits.copy()
            logits[self._biased] += self._bias
            for penalty in self._penalties:
                penalty.apply(logits)
        return logits

    def _draw(self, logits: Floats) -> int:
        """Apply the filters and the temperature, and draw one of the tokens that are left."""
        sampling, active = self.sampling, self._active
        if (top := logits[best := int(logits.argmax())]) == -math.inf:
            raise InputError("every token that could come next is banned")
        if sampling.is_greedy or top == math.inf:
            return best
        # Top-k goes first to shorten the list. Top-n-sigma still measures every logit.
        ids = filters.likeliest(logits, sampling.top_k) if "top_k" in active else None
        gaps = top - (logits if ids is None else logits[ids])
        if "top_n_sigma" in active:
            gaps = filters.within(gaps, sampling.top_n_sigma * filters.deviation(logits))
        if "typ_p" in active:
            gaps = filters.typical(gaps, sampling.typical_p)
        if "top_p" in active:
            gaps = filters.top_p(gaps, sampling.top_p)
        if "min_p" in active:
            gaps = filters.within(gaps, -math.log(sampling.min_p))
        if "xtc" in active and self._rng.random() < sampling.xtc_probability:
            gaps = filters.exclude_top(gaps, sampling.xtc_threshold)
        at = filters.draw(gaps, sampling.temperature, self._rng)
        return at if ids is None else int(ids[at])
