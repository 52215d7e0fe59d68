"""What a user may ask of how several devices share a model."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Literal, NamedTuple

from opdock import InputError
from opdock.backend import DeviceInfo

SPLIT_MODES = ("layer", "tensor", "row", "none")
HOSTS = ("cpu", "reference")
"""These take, in this order, the ops that other devices decline and the layers that do not fit."""

_LEAST_SHARE = 1e-12
"""A smaller share comes to nothing in any model, and dividing by it can overflow."""
_EXPERTS = re.compile(r"\.ffn_(up|down|gate|gate_up)_(ch)?exps")
_DENSE_FFN = re.compile(r"\.ffn_(up|down|gate)\.")
_BLOCK = re.compile(r"blk\.(\d{1,9})\.")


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


class TensorOverride(NamedTuple):
    """Puts some weights on `device`, wherever their layers are."""

    flag: str
    """How a user asks for it."""
    pattern: re.Pattern[str]
    device: str = "cpu"
    layers: int | None = None
    """If it is given, only so many layers count, from the first."""

    @property
    def is_for_host(self) -> bool:
        return self.device.lower() == "cpu"

    def matches(self, name: str) -> bool:
        """Whether it is for the tensor that GGUF calls `name`."""
        block = _BLOCK.match(name)
        in_range = self.layers is None or (block is not None and int(block[1]) < self.layers)
        return in_range and bool(self.pattern.search(name))


@dataclass(frozen=True, kw_only=True)
class Placement:
    split_mode: str | None = None
    """One of `SPLIT_MODES`, by default `layer`. `row` is `tensor`; `none` uses the first device."""
    tensor_split: str | Sequence[float] | None = None
    """A share for each device, such as `24,12`. By default they follow the free memory."""
    gpu_layers: int | Literal["auto", "all"] = "auto"
    """The layers that do not stay on the CPU. `auto` is as many as fit."""
    override_tensor: Mapping[str, str] = field(default_factory=dict)
    """The device of the tensors in whose GGUF names a regular expression is found."""
    cpu_moe: bool | int = False
    """Whether the experts stay on the CPU, or in how many layers, from the first."""
    cpu_ffn: int = 0
    """The layers, from the first, whose dense FFN stays on the CPU."""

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
        for name in "cpu_moe", "cpu_ffn":
            if not isinstance(count := getattr(self, name), int) or count < 0:
                raise InputError(f"{name} must be a number of layers, not {count!r:.40}")
        _overrides_in(self.override_tensor)

    @property
    def overrides(self) -> list[TensorOverride]:
        """In the order in which they are tried."""
        found = _overrides_in(self.override_tensor)
        if self.cpu_moe is True:
            found.append(TensorOverride("--cpu-moe", _EXPERTS))
        elif count := self.cpu_moe:
            found.append(TensorOverride(f"--n-cpu-moe {count}", _EXPERTS, layers=count))
        if count := self.cpu_ffn:
            found.append(TensorOverride(f"--n-cpu-ffn {count}", _DENSE_FFN, layers=count))
        return found

    @property
    def overrides_to_gpu(self) -> bool:
        return not all(override.is_for_host for override in self.overrides)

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


def _overrides_in(devices: Mapping[str, str]) -> list[TensorOverride]:
    texts = (*devices, *devices.values()) if isinstance(devices, Mapping) else [None]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"override_tensor must map patterns to device names, not {devices!r:.40}")
    found = []
    for pattern, device in devices.items():
        try:
            found.append(TensorOverride(f"-ot {pattern}={device}", re.compile(pattern), device))
        except (re.error, RecursionError, OverflowError) as error:
            raise InputError(f"-ot: {pattern!r:.80} is no regular expression: {error}") from None
    return found
