"""The figures that the GPU backends are held to."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .kernels import MIXED

LAUNCHES, HOST_BYTES = 330, 4096
INSTRUCTIONS_PER_WEIGHT = {"q4_k": 2, "q4_0": 2, "q6_k": 3, MIXED: 3}


class Figure(NamedTuple):
    name: str
    value: float | None
    """None for a type of weight that no kernel takes dot products of."""
    most: float | None = None

    @property
    def missed(self) -> bool:
        return self.most is not None and (self.value is None or self.value > self.most)


def figures(report: dict[str, Any]) -> Iterator[Figure]:
    """Those of one backend's report."""
    decode, prefill, plans = report["decode"], report["prefill"], report["plans"]
    # HIP captures no graphs, and Vulkan cuts a long step for the driver's watchdog.
    graphs = 1 if report["gpu"]["backend"] == "cuda" else None
    yield Figure("Launches for a token", report["launches_per_token"], LAUNCHES)
    yield Figure("Bytes to the host for a token", report["host_bytes_per_token"], HOST_BYTES)
    yield Figure("Bytes to the device for a token", report["device_bytes_per_token"])
    yield Figure("Library calls for a token", decode["library_calls"], 0)
    yield Figure("Graphs or submissions for a token", decode["submissions"], graphs)
    yield Figure("Launches in a prefill", prefill["launches"])
    yield Figure("Library calls in a prefill", prefill["library_calls"], 0)
    yield Figure("Graphs or submissions in a prefill", prefill["submissions"], graphs)
    if plans:
        yield Figure("Plans in the warm-up", plans["warm_up"]["count"])
        yield Figure("Host seconds in the warm-up", plans["warm_up"]["seconds"])
        yield Figure("Plans after the warm-up", plans["after_warm_up"]["count"], 0)
        yield Figure("Host seconds in the longest stall", plans["after_warm_up"]["longest_seconds"])
    for target, kernels in report.get("kernels", {}).items():
        for dtype, value in report["instructions_per_weight"][target].items():
            most = INSTRUCTIONS_PER_WEIGHT[dtype]
            yield Figure(f"{target}: instructions for each weight, {dtype}", value, most)
        if any("registers" in x or "error" in x for x in kernels.values()):
            spilling = sum(bool(x.get("spill_bytes")) for x in kernels.values())
            yield Figure(f"{target}: kernels that spill", spilling, 0)
        if failures := sum("error" in x for x in kernels.values()):
            yield Figure(f"{target}: kernels that do not compile", failures, 0)


def instructions_per_weight(kernels: dict[str, dict[str, Any]]) -> dict[str, float | None]:
    """Of each type's worst kernel. It is empty if decode's kernels could not be disassembled."""
    if not all("loops" in x for x in kernels.values() if x["decode_launches"]):
        return {}
    worst = {
        dtype: max(
            (x["instructions_per_weight"] for x in kernels.values() if x.get("type") == dtype),
            default=None,
        )
        for dtype in INSTRUCTIONS_PER_WEIGHT
    }
    return {dtype: value for dtype, value in worst.items() if value or dtype != MIXED}
