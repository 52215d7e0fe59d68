"""From a user's names for a model and its devices to a decoder."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from opdock import DType, InputError, Scheduler, UnavailableError, dtypes, installed, open_device
from opdock.backend import Device, DeviceInfo
from opdock_llm.engine.decoder import MAX_PLANS, Decoder
from opdock_llm.files import Folder, GgufFile, open_model
from opdock_llm.loading.fitting import Fitting
from opdock_llm.loading.limits import Limits
from opdock_llm.loading.placement import HOSTS, Placement, is_host
from opdock_llm.modeling.architecture import Architecture, architecture_of
from opdock_llm.modeling.checkpoint import QUANT_TYPES, Checkpoint
from opdock_llm.state.memory import Memory
from opdock_llm.vision.projectors import Projector, open_tower

Devices: TypeAlias = str | Device | Sequence[str | Device] | None

KV_TYPES = tuple(dtype.name for dtype in dtypes.CACHE_TYPES)


@contextlib.contextmanager
def open_decoder(
    model: str | os.PathLike[str],
    device: Devices = None,
    *,
    kv_type: str = "f16",
    quant: str | None = None,
    threads: int | None = None,
    limits: Limits | None = None,
    placement: Placement | None = None,
    mmproj: Projector = False,
    equip: Callable[[Decoder], object] = lambda decoder: None,
) -> Iterator[tuple[Decoder, GgufFile | Folder]]:
    """A decoder whose weights are not loaded yet, and its file.

    `equip` sets aside what must fit beside a decoder. It is called for each placement that is
    tried, and last for the one that is given.
    """
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"a model is a path or a hub name, not {model!r:.40}")
    kv = type_among("kv_type", kv_type, KV_TYPES)
    weights = None if quant is None else type_among("quant", quant, QUANT_TYPES)
    with contextlib.ExitStack() as stack:
        # Devices come first, as a mistyped one should not wait for a download.
        devices, placement = _open_devices(stack, device, threads, placement or Placement())
        named, present = len(devices), {x.name for each in devices if is_host(x := each.info)}
        for name in HOSTS:
            if name not in present:
                with contextlib.suppress(UnavailableError):
                    devices.append(stack.enter_context(open_device(name, threads=threads)))
        scheduler = stack.enter_context(Scheduler(*devices))
        file = open_model(model)
        architecture = architecture_of(Checkpoint(file, weights))
        limits = limits or Limits()
        architecture.tower = open_tower(mmproj, architecture, scheduler, kv, limits)
        yield Fitting(architecture, scheduler, named, kv, limits, equip).decoder(placement), file


def decoder_beside(
    decoder: Decoder, architecture: Architecture, limits: Limits, name: str = "draft model"
) -> Decoder:
    """Another model, with its own state, on the devices of `decoder`, which sets room aside."""
    scheduler = decoder.scheduler
    memory = Memory(
        architecture, scheduler, decoder.memory.kv_type, limits, shares=decoder.memory.shares
    )
    other = Decoder(architecture, scheduler, memory)
    sizing = memory.sizing
    decoder.set_aside(name, [x.model + sizing.most(x, memory.budget) for x in sizing.devices])
    scheduler.max_plans += MAX_PLANS
    return other


def _open_devices(
    stack: contextlib.ExitStack, wanted: Devices, threads: int | None, placement: Placement
) -> tuple[list[Device], Placement]:
    """The wanted devices, and what applies to them. One given as an object stays the caller's."""

    def opened(name: str | None) -> Device:
        return stack.enter_context(open_device(name, threads=threads))

    if placement.gpu_layers == 0:
        return [opened("cpu")], Placement()
    if isinstance(wanted, str):
        wanted = wanted.split(",")
    if listed := list(wanted) if isinstance(wanted, Sequence) else [wanted] * (wanted is not None):
        return [each if isinstance(each, Device) else opened(each) for each in listed], placement
    best, shares = opened(None), placement.shares
    if not shares and placement.split_mode in (None, "none"):
        return [best], placement
    peers = _peers(best.info)[: len(shares) - 1 if shares else None]
    names = sorted([best.info.name, *peers], key=lambda name: (len(name), name))
    if shares and len(shares) > len(names):
        message = f"--tensor-split has {len(shares)} shares, but there is only {', '.join(names)}"
        warnings.warn(f"{message}, so it has no effect; --device names others", stacklevel=2)
        placement = replace(placement, tensor_split=None)
    return [best if name == best.info.name else opened(name) for name in names], placement


def _peers(best: DeviceInfo) -> list[str]:
    """The other devices of its backend and kind that have not failed conformance."""
    registry = installed()
    (listing,) = (x for x in registry.listings() if x.backend == best.name.partition(":")[0])
    alike = (x for x in listing.devices if x.kind == best.kind and x.name != best.name)
    return [x.name for x in alike if not ((v := registry.verdict(x)) and v.status == "failed")]


def type_among(option: str, name: str, choices: Sequence[str]) -> DType:
    if str(name).lower() not in choices:
        raise InputError(f"{option} must be one of {', '.join(choices)}, not {name!r}")
    return dtypes.named(str(name))
