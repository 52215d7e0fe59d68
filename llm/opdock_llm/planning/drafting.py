"""What a user may ask of drafting."""

import os
from dataclasses import dataclass
from numbers import Real

from opdock import InputError

_STEP_ROWS = 32
"""The rows of a step, unless one draft is longer. More seldom pay, and plans hold their logits."""


@dataclass(frozen=True, kw_only=True)
class Drafting:
    model: str | os.PathLike[str] | None = None
    """A smaller model with the same vocabulary, a Gemma 4's assistant, or an MTP head's file."""
    mtp: bool = False
    """Whether, with no `model`, to draft with the MTP head in the model's own file."""
    ngram: bool = False
    """Whether to draft what followed the last tokens where they came before."""
    max_tokens: int = 16
    """The most tokens in a draft."""
    min_tokens: int = 0
    """A shorter draft is not checked."""
    min_probability: float = 0.0
    """A model's draft ends before a token to which it gives less than this probability."""
    adaptive: bool = True
    """Whether drafts are only as long as pays. If not, no step's shape depends on a clock."""

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | os.PathLike | None):
            raise InputError(f"a draft model is a path or a hub name, not {self.model!r:.40}")
        for name in "max_tokens", "min_tokens":
            if type(value := getattr(self, name)) is not int or value < 0:
                raise InputError(f"{name} must be a whole number, 0 or more, not {value!r:.40}")
        for name in "mtp", "ngram", "adaptive":
            if not isinstance(value := getattr(self, name), bool):
                raise InputError(f"{name} must be True or False, not {value!r:.40}")
        if self.min_tokens > self.max_tokens:
            raise InputError(
                f"min_tokens (--spec-draft-n-min) is {self.min_tokens}, "
                f"which is more than max_tokens (--spec-draft-n-max), {self.max_tokens}"
            )
        if not isinstance(chance := self.min_probability, Real) or not 0 <= chance <= 1:
            raise InputError(
                f"min_probability (--spec-draft-p-min) must be from 0 to 1, not {chance!r:.40}"
            )


def step_rows(drafting: Drafting, parallel: int) -> int:
    """The most tokens in a step that checks the drafts of so many requests."""
    each = 1 + drafting.max_tokens
    return min(parallel * each, max(_STEP_ROWS, each))
