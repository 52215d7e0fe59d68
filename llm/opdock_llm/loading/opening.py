"""From a user's names for a model and its devices to a decoder."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence

from opdock import DType, InputError, Scheduler, UnavailableError, Workload, dtypes, open_device
from opdock_llm.engine.decoder import MAX_PLANS, Decoder
from opdock_llm.files import Folder, GgufFile
from opdock_llm.loading.devices import DeviceChoice, Devices
from opdock_llm.loading.fitting import Fitting
from opdock_llm.loading.limits import Limits
from opdock_llm.loading.placement import HOSTS, Placement, is_host
from opdock_llm.modeling.architecture import Architecture, architecture_of, open_checkpoint
from opdock_llm.modeling.checkpoint import QUANT_TYPES
from opdock_llm.state.memory import Memory
from opdock_llm.vision.projectors import Projector, open_tower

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
    tried, and last for the one that is given. If a GPU that the user did not name fails on the
    model's kernels, the model is placed again without it.
    """
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"a model is a path or a hub name, not {model!r:.40}")
    kv = type_among("kv_type", kv_type, KV_TYPES)
    weights = None if quant is None else type_among("quant", quant, QUANT_TYPES)
    choice, limits = DeviceChoice(device, placement or Placement(), threads), limits or Limits()

    @functools.cache
    def opened() -> tuple[Architecture, GgufFile | Folder]:
        checkpoint = open_checkpoint(model, weights)
        return architecture_of(checkpoint), checkpoint.file

    # A mistyped device should not wait for a download, nor a mistyped model for a GPU's check.
    if device is None:
        opened()
    while True:
        with contextlib.ExitStack() as stack:
            devices, placement = choice.open(stack)
            named, present = len(devices), {x.name for each in devices if is_host(x := each.info)}
            for name in HOSTS:
                if name not in present:
                    with contextlib.suppress(UnavailableError):
                        devices.append(stack.enter_context(open_device(name, threads=threads)))
            scheduler = stack.enter_context(Scheduler(*devices))
            architecture, file = opened()
            architecture.tower = open_tower(mmproj, architecture, scheduler, kv, limits)
            decoder = Fitting(architecture, scheduler, named, kv, limits, equip).decoder(placement)
            if choice.accepts(devices[:named], functools.partial(_workloads, decoder)):
                yield decoder, file
                return


def _workloads(decoder: Decoder) -> list[Workload]:
    tower = decoder.architecture.tower
    beside = [*decoder.companions, *([tower.workload] if tower else [])]
    return [decoder.workload("this model"), *(workload() for workload in beside)]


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
    decoder.companions.append(functools.partial(other.workload, f"the {name}"))
    return other


def type_among(option: str, name: str, choices: Sequence[str]) -> DType:
    if str(name).lower() not in choices:
        raise InputError(f"{option} must be one of {', '.join(choices)}, not {name!r}")
    return dtypes.named(str(name))
