"""The flags that say where a model runs."""

from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

from opdock import InputError
from opdock_llm.commands.moot import AUTO
from opdock_llm.placement import Placement

_MOST_DIGITS = 18


def _placing(*names: str, help: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Placement")


@dataclass(frozen=True, kw_only=True)
class PlacementFlags:
    device: Annotated[
        str | None,
        _placing(
            "--device",
            "-dev",
            help="One device, or a comma list of them. By default, the best GPU or else the CPU.",
        ),
    ] = None
    split_mode: Annotated[
        str | None,
        _placing(
            "--split-mode",
            "-sm",
            help="layer (the default), tensor (or row), or none to use only the first device.",
        ),
    ] = None
    tensor_split: Annotated[
        str | None,
        _placing(
            "--tensor-split",
            "-ts",
            help="Each device's share, as 24,12. By default, by free memory.",
        ),
    ] = None
    gpu_layers: Annotated[
        str,
        _placing(
            "--n-gpu-layers",
            "--gpu-layers",
            "-ngl",
            help="The layers to take off the CPU: a number, all, or auto for those that fit.",
        ),
    ] = "auto"

    @property
    def devices(self) -> str | None:
        return "cpu" if self.device == "none" else self.device

    @property
    def placement(self) -> Placement:
        given = self.gpu_layers
        if not (given in ("all", *AUTO) or (given.isdecimal() and len(given) <= _MOST_DIGITS)):
            raise InputError(f"-ngl must be a number of layers, all or auto, not {given!r:.40}")
        return Placement(
            split_mode=self.split_mode,
            tensor_split=self.tensor_split,
            gpu_layers=None if given in AUTO else "all" if given == "all" else int(given),
        )
