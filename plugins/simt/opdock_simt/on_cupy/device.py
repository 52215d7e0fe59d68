"""The shared device, with the joint programs that CuPy's GPUs have."""

from collections.abc import Sequence

from opdock.backend import Program, Region
from opdock_simt.device import SimtDevice
from opdock_simt.on_cupy.memory import DeviceBuffer, own
from opdock_simt.on_cupy.runtime import CupyRuntime


class CupyDevice(SimtDevice):
    runtime: CupyRuntime

    def compile_copy(self, source: Region, target: Region) -> Program | None:
        if not (found := _locate([source, target])):
            return None
        (peer, _), addresses = found
        link = self.runtime.link(peer)
        return (
            link.program(addresses[0], addresses[1], target.size) if link.probation.passed else None
        )

    def compile_all_reduce(self, regions: Sequence[Region]) -> Program | None:
        if not (found := _locate(regions)):
            return None
        runtimes, addresses = found
        if len({runtime.hardware.index for runtime in runtimes}) < len(runtimes):
            return None  # NCCL allows one rank on a GPU.
        ring = self.runtime.ring(tuple(runtimes[1:]))
        return ring.program(addresses, regions[0].size) if ring.probation.passed else None


def _locate(regions: Sequence[Region]) -> tuple[list[CupyRuntime], list[int]] | None:
    """The regions' devices and addresses, or None if one is another backend's or host memory."""
    runtimes, addresses = [], []
    for region in regions:
        if not (isinstance(region.device, CupyDevice) and isinstance(region.buffer, DeviceBuffer)):
            return None
        runtimes.append(region.device.runtime)
        buffer = own(region.buffer, region.device.runtime.stream)
        addresses.append(buffer.address(region.offset, region.size))
    return runtimes, addresses
