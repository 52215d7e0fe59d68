"""What a user may ask of a model's memory and batches."""

from dataclasses import dataclass

from opdock import InputError

ALL_FREE = -1
MAX_CHUNK = 2048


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
    """The requests that run at once."""
    chunk: int = 512
    """The most tokens in one step."""
    checkpoints: int | None = None
    """The most that are taken within one prompt."""

    def __post_init__(self) -> None:
        for name in "state_budget", "cache_ram":
            if not _whole(value := getattr(self, name), ALL_FREE):
                raise InputError(f"{name} must be a whole number of bytes, or -1, not {value!r}")
        for name, least in ("context", 1), ("parallel", 1), ("chunk", 1), ("checkpoints", 0):
            value = getattr(self, name)
            if not _whole(value, least) or (value is None and name in ("parallel", "chunk")):
                raise InputError(f"{name} must be a whole number, at least {least}, not {value!r}")


def _whole(value: object, least: int) -> bool:
    return value is None or (type(value) is int and value >= least)
