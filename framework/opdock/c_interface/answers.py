"""Reads the structs that a library fills in."""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

from opdock.c_interface import abi
from opdock.c_interface.library import text
from opdock.errors import DeviceError
from opdock.interface import DeviceInfo, Timing
from opdock.precision import FUNCTIONS, Approximation, Precision
from opdock.ready_made import MappedBuffer

T = TypeVar("T")


def device_info(name: str, struct: abi.DeviceInfo, library_digest: str) -> DeviceInfo:
    total, free = struct.total_memory, struct.free_memory
    if struct.shares_host_memory and not total:
        total, free = MappedBuffer.host_memory()
    if struct.alignment <= 0 or total <= 0:
        field = "alignment" if struct.alignment <= 0 else "total_memory"
        raise DeviceError(f"{name} states no `{field}` above 0")
    # With the digest among the features, verdicts and stored programs lapse with the build.
    features = filter(None, [text(struct.features), f"library {library_digest}"])
    return DeviceInfo(
        name=name,
        description=text(struct.description),
        driver=text(struct.driver),
        features=", ".join(features),
        hardware_id=text(struct.hardware_id),
        kind=_named(abi.DEVICE_KINDS, struct.kind, "opdock_device_kind"),
        priority=struct.priority,
        total_memory=total,
        free_memory=free,
        max_buffer=struct.max_buffer or total,
        alignment=struct.alignment,
        batch_sizes=tuple(filter(None, struct.batch_sizes)),
        shares_host_memory=struct.shares_host_memory,
        deterministic=struct.deterministic,
        batch_invariant=struct.batch_invariant,
        accelerator=struct.accelerator,
        fixed_pools=struct.fixed_pools,
        attention_follows_spans=struct.attention_follows_spans,
        fast_top_k=struct.fast_top_k,
    )


@functools.lru_cache(256)
def precision(data: bytes) -> Precision:
    """That of an `opdock_precision` with these bytes."""
    struct = abi.Precision.from_buffer_copy(data)

    def format_of(field: str) -> Any:
        return _named(abi.FORMATS, getattr(struct, field), "opdock_format")

    errors = zip(FUNCTIONS, struct.absolute_error, struct.relative_error, strict=False)
    try:
        return Precision(
            format_of("kind"),
            struct.block,
            accumulator=format_of("accumulator"),
            result=format_of("result"),
            scale=format_of("scale"),
            saturates=struct.saturates,
            flushes=not struct.keeps_subnormals,
            approximations=tuple(
                Approximation(function, absolute=absolute, relative=relative)
                for function, absolute, relative in errors
                if absolute or relative
            ),
        )
    except ValueError as error:
        raise DeviceError(f"`supports` declared no valid precision: {error}") from None


class Timings(Sequence[Timing]):
    """Makes the timings when they are read. Making them between runs would slow a decode by 5%."""

    def __init__(self, starts: Sequence[float], stops: Sequence[float]) -> None:
        self._starts, self._stops = starts, stops

    @functools.cached_property
    def _timings(self) -> list[Timing]:
        steps: dict[tuple[float, float], list[int]] = {}
        for step, times in enumerate(zip(self._starts, self._stops, strict=True)):
            steps.setdefault(times, []).append(step)
        return [Timing(tuple(steps[times]), *times) for times in sorted(steps)]

    def __len__(self) -> int:
        return len(self._timings)

    def __getitem__(self, index: Any) -> Any:
        return self._timings[index]


def _named(names: Sequence[T], number: int, enum: str) -> T:
    if not 0 <= number < len(names):
        raise DeviceError(f"the library gave {number}, which is no {enum}")
    return names[number]
