"""What a user may ask of a model's memory and batches."""

import math
from dataclasses import dataclass

from opdock import InputError

ALL_FREE = -1
MAX_CHUNK = 2048

_IMAGE_TOKENS = "image_min_tokens", "image_max_tokens"


@dataclass(frozen=True, kw_only=True)
class Limits:
    state_budget: int | None = None
    """Bytes of sequence state on the device. By default they follow from `context`."""
    context: int | None = None
    """The tokens that the running requests must have room for together, and that none may pass."""
    fit: bool = True
    """Whether, with no `context`, less than the model's will do if memory is short."""
    cache_ram: int | None = 0
    """Bytes of host memory for idle prefixes, at most. None is as many as the device's pool has."""
    parallel: int = 8
    """The most requests that run at once."""
    chunk: int = 512
    """The most tokens in one step."""
    checkpoints: int | None = None
    """The most checkpoints that are taken within one prompt."""
    image_min_tokens: int | None = None
    image_max_tokens: int | None = None
    """An image is resized to take a number of tokens between these. By default, the model's."""

    def __post_init__(self) -> None:
        for name in "state_budget", "cache_ram":
            if not _whole(value := getattr(self, name), ALL_FREE):
                raise InputError(f"{name} must be a whole number of bytes, or -1, not {value!r}")
        for name in ("context", "parallel", "chunk", "checkpoints", *_IMAGE_TOKENS):
            value, least = getattr(self, name), int(name != "checkpoints")
            if not _whole(value, least) or (value is None and name in ("parallel", "chunk")):
                raise InputError(f"{name} must be a whole number, at least {least}, not {value!r}")
        if (self.image_min_tokens or 0) > (self.image_max_tokens or math.inf):
            raise InputError(
                f"image_min_tokens (--image-min-tokens) is {self.image_min_tokens}, which is "
                f"more than image_max_tokens (--image-max-tokens), {self.image_max_tokens}"
            )


def _whole(value: object, least: int) -> bool:
    return value is None or (type(value) is int and value >= least)
