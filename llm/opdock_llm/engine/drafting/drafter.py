"""What every drafter does, and what those that are models share."""

from abc import ABC, abstractmethod
from collections import abc, defaultdict
from dataclasses import dataclass

import numpy as np

from opdock.backend import Array
from opdock_llm.cache.manager import CacheManager
from opdock_llm.engine.filters import likeliest
from opdock_llm.engine.job import Job

_PRIOR_WEIGHT = 3
_FADING = 0.99
_PRIOR_OF_A_MODEL = 0.7
_RIVALS = 10
"""A token's probability is reckoned among this many of the likeliest."""


class Drafter(ABC):
    """Guesses tokens. A bad one only costs time, as the request's sampler chooses every token."""

    free = False
    """Whether a draft takes no time to speak of."""
    cache: CacheManager | None = None
    """Its own state, if it has any."""

    @abstractmethod
    def chances(self, job: Job, most: int) -> list[float]:
        """For each token that it could draft: the chance that it is kept, if those before are."""

    @abstractmethod
    def draft(self, lengths: abc.Mapping[Job, int]) -> dict[Job, list[int]]:
        """Up to so many tokens to follow each job's last, which has its pages but is not fed."""

    @abstractmethod
    def observe(self, job: Job, drafted: int, kept: int, hidden: Array | None) -> None:
        """Note that `job` kept so many of its drafted tokens, and got its next from `hidden`."""

    @abstractmethod
    def leave(self, job: Job) -> None:
        """Note that the job has stopped running, if only for now."""

    @abstractmethod
    def reset(self) -> None:
        """Forget every job, since a step has failed."""

    def load(self) -> None:  # noqa: B027
        """Load its weights."""

    def warm_up(self) -> None:  # noqa: B027
        """Build the plans that its drafts would wait for."""


@dataclass
class Tally:
    """How often guesses came true, lately."""

    hits: float = 0
    tries: float = 0

    def count(self, hits: int, tries: int) -> None:
        self.hits, self.tries = _FADING * self.hits + hits, _FADING * self.tries + tries

    def chance(self, prior: float) -> float:
        return (self.hits + _PRIOR_WEIGHT * prior) / (self.tries + _PRIOR_WEIGHT)


class ModelDrafter(Drafter):
    """A drafter that is judged by its recent drafts. Failures fade, so it is tried again."""

    def __init__(self, confidence: float) -> None:
        self._confidence = confidence
        self._tallies: defaultdict[Job, Tally] = defaultdict(Tally)

    def chances(self, job: Job, most: int) -> list[float]:
        return [self._tallies[job].chance(_PRIOR_OF_A_MODEL)] * most

    def observe(self, job: Job, drafted: int, kept: int, hidden: Array | None) -> None:
        self._tallies[job].count(kept, min(kept + 1, drafted))

    def leave(self, job: Job) -> None:
        self._tallies.pop(job, None)

    def reset(self) -> None:
        self._tallies.clear()

    def pick(self, logits: Array) -> int | None:
        """The index of the highest, if the model is confident of it."""
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            return None
        if self._confidence:
            rivals = logits[likeliest(logits, min(_RIVALS, len(logits)))]
            if np.exp(rivals - logits[best]).sum() * self._confidence > 1:
                return None
        return best
