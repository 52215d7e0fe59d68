"""The flags that say where a model runs."""

from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

from opdock import InputError
from opdock.backend import DeviceInfo
from opdock_llm.commands.groups import note
from opdock_llm.commands.moot import AUTO, among

DeviceNames = Annotated[
    str | None,
    Option(
        "--device",
        "-dev",
        help="A device, or several by preference. By default, the best GPU or else the CPU.",
    ),
]


def _placing(*names: str, help: str, **options: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="Placement", **options)


@dataclass(frozen=True, kw_only=True)
class PlacementFlags:
    device: DeviceNames = None
    gpu_layers: Annotated[
        str, _placing("--n-gpu-layers", "--gpu-layers", "-ngl", help="all, or 0 for the CPU.")
    ] = "auto"
    split_mode: Annotated[
        str | None,
        _placing(
            "--split-mode",
            "-sm",
            callback=among(("none", "layer", "row", "tensor")),
            help="A model runs on one device.",
        ),
    ] = None
    tensor_split: Annotated[str | None, _placing("--tensor-split", "-ts", help="Refused.")] = None

    @property
    def devices(self) -> str | None:
        return "cpu" if self.gpu_layers == "0" or self.device == "none" else self.device

    def check_placement(self) -> None:
        """Refuse each value that needs what opdock lacks, and note those that change nothing."""
        several = "," in (self.device or "")
        splitting = "splitting a model over devices"
        needs = {
            "--tensor-split": "," in (self.tensor_split or "").replace("/", ",") and splitting,
            "--split-mode": several and self.split_mode not in (None, "none") and splitting,
        }
        if refused := [f"{flag} needs {feature}" for flag, feature in needs.items() if feature]:
            raise InputError(f"{'; '.join(refused)}, which opdock does not have; leave that out")
        if self.split_mode or self.tensor_split:
            flag = "--split-mode, -sm" if self.split_mode else "--tensor-split, -ts"
            note(f"{flag}: no effect, as the model runs on one device")
        if not (self.gpu_layers.isdecimal() or self.gpu_layers in ("all", *AUTO)):
            raise InputError(f"-ngl must be a number of layers or all, not {self.gpu_layers!r}")

    def check_offload(self, device: DeviceInfo, layers: int) -> None:
        if self.gpu_layers in ("0", *AUTO):
            return
        if device.kind in ("cpu", "reference"):
            note("--n-gpu-layers, -ngl: no effect, as the device is no GPU")
        elif self.gpu_layers != "all" and int(self.gpu_layers) < layers:
            raise InputError(
                f"-ngl {self.gpu_layers} (--n-gpu-layers) of {layers} layers needs a partial "
                "offload, which opdock does not have; give all or 0"
            )
