"""What a user may ask of how several devices share a model."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Literal

from opdock import InputError
from opdock.backend import DeviceInfo

SPLIT_MODES = ("layer", "tensor", "row", "none")
HOSTS = ("cpu", "reference")
"""These take, in this order, the ops that other devices decline and the layers that do not fit."""

_LEAST_SHARE = 1e-12
"""A smaller share comes to nothing in any model, and dividing by it can overflow."""


def is_host(info: DeviceInfo) -> bool:
    """Whether it is this process's own `cpu` or `reference`, and no simulation."""
    return info.name == info.kind and info.name in HOSTS and info.shares_host_memory


def sharers(infos: Sequence[DeviceInfo], at: int) -> list[int]:
    """The devices whose memory is that of `infos[at]`: the host's, or a GPU that is open twice."""

    def memory(at: int) -> object:
        base, *simulations = infos[at].name.split("+")
        if infos[at].shares_host_memory:
            return None
        return at if any(name.startswith("capped=") for name in simulations) else base

    return [other for other in range(len(infos)) if memory(other) == memory(at)]


@dataclass(frozen=True, kw_only=True)
class Placement:
    split_mode: str | None = None
    """One of `SPLIT_MODES`, by default `layer`. `row` is `tensor`; `none` uses the first device."""
    tensor_split: str | Sequence[float] | None = None
    """A share for each device, such as `24,12`. By default they follow the free memory."""
    gpu_layers: int | Literal["auto", "all"] = "auto"
    """The layers that do not stay on the CPU. `auto` is as many as fit."""

    def __post_init__(self) -> None:
        if self.split_mode not in (None, *SPLIT_MODES):
            modes = ", ".join(SPLIT_MODES)
            raise InputError(f"--split-mode must be one of {modes}, not {self.split_mode!r:.40}")
        layers = self.gpu_layers
        if layers not in ("auto", "all") and (type(layers) is not int or layers < 0):
            raise InputError(
                f'gpu_layers must be a number of layers, "auto" or "all", not {layers!r:.40}'
            )
        if self.shares and len(self.shares) > 1 and self.split_mode == "none":
            raise InputError("--tensor-split gives several shares, but --split-mode is none")

    @property
    def by_tensor(self) -> bool:
        return self.split_mode in ("tensor", "row")

    @property
    def shares(self) -> tuple[float, ...] | None:
        """`tensor_split` as fractions that sum to 1."""
        if (given := self.tensor_split) is None:
            return None
        try:
            parts = list(map(float, re.split("[,/]", given)) if isinstance(given, str) else given)
            numbers = [float(part) for part in parts if isinstance(part, Real) and part >= 0]
        except (TypeError, ValueError, OverflowError):
            parts = numbers = []
        if len(numbers) < len(parts) or not 0 < sum(numbers) < math.inf:
            raise InputError(
                "--tensor-split must be a number for each device, such as 24,12, "
                f"with none below 0 and not all 0, not {given!r:.40}"
            )
        shares = (number / sum(numbers) for number in numbers)
        return tuple(share if share > _LEAST_SHARE else 0.0 for share in shares)
