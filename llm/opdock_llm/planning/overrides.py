"""Finds the weights that a placement's overrides name, and the device of each."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from opdock import InputError, Weight
from opdock.backend import DeviceInfo
from opdock_llm.planning.placement import TensorOverride


class Overridden(NamedTuple):
    """The weights that one override decides, and the index of their device."""

    override: TensorOverride
    device: int
    weights: tuple[Weight, ...]


def overridden(
    overrides: Sequence[TensorOverride],
    weights: Iterable[Weight],
    gguf_names: Mapping[str, str],
    infos: Sequence[DeviceInfo],
    host: int | None,
) -> list[Overridden]:
    """A weight follows the first override that matches its name in GGUF."""
    left, found = {weight: gguf_names.get(weight.name, weight.name) for weight in weights}, []
    for override in overrides:
        device = host if override.is_for_host else _index_of(override.device, infos)
        if device is None:
            names = ", ".join(info.name for info in infos)
            raise InputError(
                f"{override.flag:.80} names a device that the model is not on; it has {names}, "
                "and --device names others"
            )
        matched = tuple(weight for weight, name in left.items() if override.matches(name))
        for weight in matched:
            del left[weight]
        found.append(Overridden(override, device, matched))
    return found


def _index_of(name: str, infos: Sequence[DeviceInfo]) -> int | None:
    """A bare backend is its first device, as in `--device`."""
    return next((at for at, info in enumerate(infos) if info.name in (name, f"{name}:0")), None)
