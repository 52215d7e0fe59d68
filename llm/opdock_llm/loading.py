"""From a user's names for a model and its devices to a decoder."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from opdock import DType, InputError, Scheduler, UnavailableError, dtypes, open_device
from opdock.backend import Device
from opdock_llm.architecture import architecture_of
from opdock_llm.checkpoint import QUANT_TYPES, Checkpoint
from opdock_llm.decoder import MAX_PLANS, Decoder
from opdock_llm.files import Folder, GgufFile, open_model
from opdock_llm.limits import Limits
from opdock_llm.state.memory import Memory

Devices: TypeAlias = str | Device | Sequence[str | Device] | None

KV_TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0")

_FALLBACKS = ("cpu", "reference")


@contextlib.contextmanager
def open_decoder(
    model: str | os.PathLike[str],
    device: Devices = None,
    *,
    kv_type: str = "f16",
    quant: str | None = None,
    threads: int | None = None,
    limits: Limits | None = None,
) -> Iterator[tuple[Decoder, GgufFile | Folder]]:
    """A decoder whose weights are not loaded yet, and its file."""
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"a model is a path or a hub name, not {model!r:.40}")
    kv = type_among("kv_type", kv_type, KV_TYPES)
    weights = None if quant is None else type_among("quant", quant, QUANT_TYPES)
    with contextlib.ExitStack() as stack:
        # Devices come first, as a mistyped one should not wait for a download.
        devices = _open_devices(stack, device, threads)
        scheduler = stack.enter_context(Scheduler(*devices, max_plans=MAX_PLANS))
        file = open_model(model)
        architecture = architecture_of(Checkpoint(file, weights))
        memory = Memory(architecture, scheduler, kv, limits or Limits())
        yield Decoder(architecture, scheduler, memory), file


def _open_devices(
    stack: contextlib.ExitStack, wanted: Devices, threads: int | None
) -> list[Device]:
    """The wanted devices, then the fallbacks. A device given as an object stays the caller's."""
    if isinstance(wanted, str):
        wanted = wanted.split(",")
    listed: Sequence[str | Device | None] = (
        (wanted or [None]) if isinstance(wanted, Sequence) else [wanted]
    )
    devices = [
        each
        if isinstance(each, Device)
        else stack.enter_context(open_device(each, threads=threads))
        for each in listed
    ]
    for name in _FALLBACKS:
        if all(device.info.name != name for device in devices):
            with contextlib.suppress(UnavailableError):
                devices.append(stack.enter_context(open_device(name, threads=threads)))
    return devices


def type_among(option: str, name: str, choices: Sequence[str]) -> DType:
    if str(name).lower() not in choices:
        raise InputError(f"{option} must be one of {', '.join(choices)}, not {name!r}")
    return dtypes.named(str(name))
