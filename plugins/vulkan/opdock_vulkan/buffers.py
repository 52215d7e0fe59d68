"""Buffers, which the host reaches through a mapping or else through a staging area."""

from __future__ import annotations

import functools

import numpy as np

from opdock import DeviceError
from opdock.backend import Buffer, Bytes
from opdock_vulkan.api import vk
from opdock_vulkan.context import Context
from opdock_vulkan.grids import grid_bytes
from opdock_vulkan.heaps import Use
from opdock_vulkan.memory import Allocator, Region

_STAGING_SIZE = 8 << 20


class Store:
    """All of a device's buffers."""

    def __init__(self, context: Context) -> None:
        self._context, self.allocator = context, Allocator(context)
        self.closed = False
        # The staging area is allocated now, as it may not fit once buffers have filled the heaps.
        staged = not context.hardware.heaps.unified
        self._staging = self.allocator.allocate(_STAGING_SIZE, "staging") if staged else None

    @functools.cached_property
    def grids(self) -> Region:
        """The grids of the IQ types. They are uploaded once, and stay until `close`."""
        region = self.allocator.allocate(grid_bytes().size, "arguments")
        self.write(region, 0, grid_bytes())
        return region

    def allocate(self, size: int, use: Use) -> VulkanBuffer:
        return VulkanBuffer(self, self.allocator.allocate(size, use), size)

    def write(self, region: Region, offset: int, data: Bytes) -> None:
        if (host := region.block.host) is not None:
            host[region.start + offset :][: data.size] = data
            return
        assert self._staging
        for at in range(0, data.size, _STAGING_SIZE):
            part = data[at : at + _STAGING_SIZE]
            self.write(self._staging, 0, part)
            self._copy_on_device((self._staging, 0), (region, offset + at), part.size)

    def read_into(self, region: Region, offset: int, data: Bytes) -> None:
        if (host := region.block.host) is not None:
            data[:] = host[region.start + offset :][: data.size]
            return
        assert self._staging
        for at in range(0, data.size, _STAGING_SIZE):
            part = data[at : at + _STAGING_SIZE]
            self._copy_on_device((region, offset + at), (self._staging, 0), part.size)
            self.read_into(self._staging, 0, part)

    def close(self) -> None:
        self.closed = True
        self.allocator.close()

    def _copy_on_device(
        self, source: tuple[Region, int], target: tuple[Region, int], size: int
    ) -> None:
        context = self._context
        buffers = (region.block.buffer for region, _ in (source, target))
        starts = (region.start + offset for region, offset in (source, target))
        with context.recording() as commands:
            vk.vkCmdCopyBuffer(commands, *buffers, 1, [vk.VkBufferCopy(*starts, size)])
        try:
            context.wait(context.submit(commands))
        except BaseException:
            context.settle()
            raise
        finally:
            context.discard([commands])


class VulkanBuffer(Buffer):
    def __init__(self, store: Store, region: Region, size: int) -> None:
        self.store, self.size = store, size
        self._region: Region | None = region

    @property
    def region(self) -> Region:
        if self._region is None or self.store.closed:
            raise DeviceError("a buffer was used after it was closed")
        return self._region

    def write(self, offset: int, data: Bytes) -> None:
        self._check(offset, data.size)
        self.store.write(self.region, offset, data)

    def read(self, offset: int, size: int) -> Bytes:
        self._check(offset, size)
        data = np.empty(size, np.uint8)
        self.store.read_into(self.region, offset, data)
        return data

    def close(self) -> None:
        if self._region and not self.store.closed:
            self.store.allocator.free(self._region)
        self._region = None

    def _check(self, offset: int, size: int) -> None:
        if not 0 <= offset <= offset + size <= self.size:
            raise DeviceError(f"{size} bytes at {offset} are outside a buffer of {self.size}")
