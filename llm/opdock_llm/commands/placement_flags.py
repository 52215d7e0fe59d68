"""The flags that say where a model runs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from opdock import InputError
from opdock.backend import DeviceInfo
from opdock_llm.commands.groups import note, panel
from opdock_llm.commands.variables import AUTO
from opdock_llm.planning.placement import Placement, is_host

_MOST_DIGITS = 18
_BACKENDS = {"CUDA": "cuda", "ROCm": "hip", "Vulkan": "vulkan"}
_SPELLING = re.compile(rf"\b({'|'.join(_BACKENDS)})(\d+)\b")
"""llama-server's names for devices."""

_flag = panel("Placement")


def device_flag(help: str) -> Any:
    help = f"{help} By default, the best GPU or else the CPU."
    return _flag("--device", "-dev", envvar="LLAMA_ARG_DEVICE", metavar="D", help=help)


@dataclass(frozen=True, kw_only=True)
class PlacementFlags:
    device: Annotated[
        str | None,
        device_flag("One device, or a comma list of them."),
    ] = None
    split_mode: Annotated[
        str | None,
        _flag(
            "--split-mode",
            "-sm",
            envvar="LLAMA_ARG_SPLIT_MODE",
            metavar="MODE",
            help="layer (the default), tensor (or row), or none to use only the first device.",
        ),
    ] = None
    tensor_split: Annotated[
        str | None,
        _flag(
            "--tensor-split",
            "-ts",
            envvar="LLAMA_ARG_TENSOR_SPLIT",
            metavar="SHARES",
            help="Each device's share, as 24,12. By default, by free memory.",
        ),
    ] = None
    gpu_layers: Annotated[
        str,
        _flag(
            "--n-gpu-layers",
            "--gpu-layers",
            "-ngl",
            envvar="LLAMA_ARG_N_GPU_LAYERS",
            metavar="N",
            help="The layers to take off the CPU: a number, all, or auto for those that fit.",
        ),
    ] = "auto"

    @property
    def devices(self) -> str | None:
        if self.device == "none":
            return "cpu"
        return self.device and _SPELLING.sub(lambda x: f"{_BACKENDS[x[1]]}:{x[2]}", self.device)

    @property
    def placement(self) -> Placement:
        given = self.gpu_layers
        if not (given in ("all", *AUTO) or (given.isdecimal() and len(given) <= _MOST_DIGITS)):
            raise InputError(f"-ngl must be a number of layers, all or auto, not {given!r:.40}")
        return Placement(
            split_mode=self.split_mode,
            tensor_split=self.tensor_split,
            gpu_layers="auto" if given in AUTO else "all" if given == "all" else int(given),
        )

    def note_placement(self, used: Sequence[DeviceInfo]) -> None:
        """Note the flags that change nothing, given the devices that hold the model."""
        if self.split_mode not in (None, "none") and len(used) == 1:
            note("--split-mode, -sm: no effect, as the model runs on one device")
        shares = sum(map(bool, self.placement.shares or ()))
        if self.device and self.gpu_layers != "0" and len(used) < shares:
            note(f"--tensor-split, -ts: only {len(used)} of the {shares} shares come to a layer")
        if self.gpu_layers not in ("0", *AUTO) and all(map(is_host, used)):
            note("--n-gpu-layers, -ngl: no effect, as the device is no GPU")
