"""What a user may ask of drafting."""

import os
from dataclasses import dataclass
from numbers import Real

from opdock import InputError


@dataclass(frozen=True, kw_only=True)
class Drafting:
    model: str | os.PathLike[str] | None = None
    """A smaller model with the same vocabulary, or the assistant of a Gemma 4."""
    ngram: bool = False
    """Whether to draft what followed the last tokens where they came before."""
    most: int = 16
    """Tokens in a draft."""
    least: int = 0
    """A shorter draft is not checked."""
    confidence: float = 0.0
    """A model's draft ends before a token to which it gives less than this probability."""
    paced: bool = True
    """Whether drafts are only as long as pays. If not, no step's shape depends on a clock."""

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | os.PathLike | None):
            raise InputError(f"a draft model is a path or a hub name, not {self.model!r:.40}")
        for name in "most", "least":
            if type(value := getattr(self, name)) is not int or value < 0:
                raise InputError(f"{name} must be a whole number, 0 or more, not {value!r:.40}")
        if self.least > self.most:
            raise InputError(
                f"a draft cannot have {self.least} tokens or more, and {self.most} at most"
            )
        if not isinstance(self.confidence, Real) or not 0 <= self.confidence <= 1:
            raise InputError(f"confidence must be from 0 to 1, not {self.confidence!r:.40}")
