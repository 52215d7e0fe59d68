"""The GPUs that the null drivers describe, by their makers' specifications."""

from typing import NamedTuple


class Gpu(NamedTuple):
    backend: str
    name: str
    architecture: str
    warp: int
    processors: int
    memory: int


GPUS = (
    Gpu("cuda", "H100 SXM", "sm_90", 32, 132, 80 << 30),
    Gpu("hip", "Radeon RX 7900 XTX", "gfx1100", 32, 48, 24 << 30),  # HIP counts pairs of its CUs.
    Gpu("hip", "Instinct MI210", "gfx90a", 64, 104, 64 << 30),
    Gpu("vulkan", "Radeon RX 7900 XTX", "gfx1100", 64, 96, 24 << 30),
)
"""A backend's steps are counted on the first of its own, and its kernels on each."""
