"""The flags that say which model to load, and where it runs."""

import os
import re
from collections.abc import Sequence

from opdock import InputError
from opdock.backend import DeviceInfo
from opdock_llm.commands.flags import AUTO, PREFIX, flag, note, switch, yields_to
from opdock_llm.commands.hub_flags import HubFlags, hub_name
from opdock_llm.planning.placement import Placement, is_host

_MAX_DIGITS = 18
_BACKENDS = {"CUDA": "cuda", "ROCm": "hip", "Vulkan": "vulkan"}
_SPELLING = re.compile(rf"\b({'|'.join(_BACKENDS)})(\d+)\b")
"""llama-server's names for devices."""
_OVERRIDE = "([^=]*)=([^,]+)(?:,|$)"


class SourceFlags(HubFlags, title="Model"):
    """The flags of every command that takes a model."""

    model: str | None = flag("MODEL")
    """A GGUF file, a Hugging Face folder or a hub name."""
    model_flag: str | None = flag(
        "--model -m MODEL", env="MODEL", callback=yields_to("model", "hf_repo")
    )
    """The same as the argument."""
    device: str | None = flag("--device -dev D", env="DEVICE")
    """A device, or a comma list to share the model. By default, the best GPU or else the CPU."""
    quant: str | None = flag("--quant TYPE")
    """Convert the matrices to a type such as q8_0, q4_k or f16."""
    kv_type: str = flag("--kv-type TYPE", "f16")
    """The KV cache's type: f16, bf16, f32, q8_0 or q4_0."""
    thread_count: int = flag("--threads -t N", -1, env="THREADS", min=-1)
    """For work on the host. -1 is its physical cores."""

    @property
    def names_a_model(self) -> bool:
        return bool(self.model or self.model_flag or self.hf_repo)

    @property
    def path(self) -> str:
        self.reach_hub()
        if self.hf_repo and self.model:
            raise InputError(f"{self.model!r} and -hf both name a model; give one")
        if self.hf_repo:  # As in llama.cpp, -m then names a file of the repository.
            return hub_name("-hf", self.hf_repo, self.hf_file or self.model_flag)
        if self.hf_file and self.hf_file != os.environ.get(f"{PREFIX}HF_FILE"):
            raise InputError("--hf-file needs a repository, as -hf")
        if self.model and self.model_flag:
            raise InputError(f"{self.model!r} and -m both name a model; give one")
        if not (path := self.model or self.model_flag):
            raise InputError("name a model, as MODEL or with -m or -hf")
        return path

    @property
    def model_is_typed(self) -> bool:
        flags = {"MODEL": self.model_flag, "HF_REPO": self.hf_repo}
        typed = (x not in (None, os.environ.get(PREFIX + name)) for name, x in flags.items())
        return bool(self.model) or any(typed)

    @property
    def devices(self) -> str | None:
        if self.device == "none":
            return "cpu"
        return self.device and _respelled(self.device)

    @property
    def threads(self) -> int | None:
        return None if self.thread_count == -1 else self.thread_count


class PlacementFlags(SourceFlags, title="Placement"):
    split_mode: str | None = flag("--split-mode -sm MODE", env="SPLIT_MODE")
    """layer (the default), tensor (or row), or none to use only the first device."""
    tensor_split: str | None = flag("--tensor-split -ts SHARES", env="TENSOR_SPLIT")
    """Each device's share, as 24,12. By default, by free memory."""
    gpu_layers: str = flag("--n-gpu-layers --gpu-layers -ngl N", "auto", env="N_GPU_LAYERS")
    """The layers to take off the CPU: a number, all, or auto for those that fit."""
    cpu_moe: bool = switch("--cpu-moe -cmoe", False, env="CPU_MOE")
    """Keep all experts on the CPU, and the rest of their layers on the GPU."""
    cpu_moe_layers: int | None = flag("--n-cpu-moe -ncmoe N", env="N_CPU_MOE", min=0)
    """--cpu-moe, for the first N layers."""
    cpu_ffn_layers: int | None = flag("--n-cpu-ffn -ncffn N", env="N_CPU_FFN", min=0)
    """Keep the dense FFN of the first N layers on the CPU."""
    override_tensor: list[str] | None = flag("--override-tensor -ot REGEX=D", env="OVERRIDE_TENSOR")
    """Put the tensors whose GGUF names match on that device. A comma list, and repeatable."""

    @property
    def placement(self) -> Placement:
        given = self.gpu_layers
        if not (given in ("all", *AUTO) or (given.isdecimal() and len(given) <= _MAX_DIGITS)):
            raise InputError(f"-ngl must be a number of layers, all or auto, not {given!r:.40}")
        return Placement(
            split_mode=self.split_mode,
            tensor_split=self.tensor_split,
            gpu_layers="auto" if given in AUTO else "all" if given == "all" else int(given),
            override_tensor=_devices_by_pattern(self.override_tensor or ()),
            cpu_moe=self.cpu_moe or self.cpu_moe_layers or 0,
            cpu_ffn=self.cpu_ffn_layers or 0,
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
        if all(map(is_host, used)):
            for override in (x for x in self.placement.overrides if x.is_for_host):
                note(f"{override.flag}: no effect, as every layer is on the CPU")


def _respelled(devices: str) -> str:
    return _SPELLING.sub(lambda x: f"{_BACKENDS[x[1]]}:{x[2]}", devices)


def _devices_by_pattern(lists: Sequence[str]) -> dict[str, str]:
    """A comma ends only a device's name, since a pattern may have one, as in `.{1,2}`."""
    devices: dict[str, str] = {}
    for text in lists:
        if not re.fullmatch(f"(?:{_OVERRIDE})+", text):
            raise InputError(f"-ot takes REGEX=DEVICE, such as exps=CPU, not {text!r:.80}")
        for pattern, device in re.findall(_OVERRIDE, text):
            devices.setdefault(pattern, _respelled(device.strip()))
    return devices
