"""Sub-allocation. A device may allow only 4,096 allocations, so small buffers share blocks."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from opdock import OutOfMemoryError, format_bytes
from opdock.backend import Arena, Bytes, DeviceInfo
from opdock_vulkan.api import Handle, doing, vk
from opdock_vulkan.context import Context
from opdock_vulkan.heaps import MemoryType, Use

_BLOCK_SIZE = 32 << 20
_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
    | vk.lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
)


class Block:
    """One allocation, and one VkBuffer over all of it."""

    def __init__(self, device: Handle, kind: MemoryType, size: int, mapped: bool) -> None:
        self.kind, self.size, self.arena = kind, size, Arena(size)
        self.host: Bytes | None = None
        with ExitStack() as stack, doing(f"allocating {format_bytes(size)}"):
            self.buffer = _create_buffer(device, size)
            stack.callback(vk.vkDestroyBuffer, device, self.buffer, None)
            addressable = vk.VkMemoryAllocateFlagsInfo(
                flags=vk.lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT
            )
            wishes = vk.VkMemoryAllocateInfo(
                pNext=addressable,
                allocationSize=vk.vkGetBufferMemoryRequirements(device, self.buffer).size,
                memoryTypeIndex=kind.index,
            )
            memory = vk.vkAllocateMemory(device, wishes, None)
            stack.callback(vk.vkFreeMemory, device, memory, None)
            vk.vkBindBufferMemory(device, self.buffer, memory, 0)
            # The package's wrapper takes the address for a result code.
            where = vk.VkBufferDeviceAddressInfo(buffer=self.buffer)
            self.address: int = vk.lib.vkGetBufferDeviceAddress(device, vk.ffi.addressof(where))
            if mapped:
                self.host = np.frombuffer(vk.vkMapMemory(device, memory, 0, size, 0), np.uint8)
            self._cleanup = stack.pop_all()

    def close(self) -> None:
        self.host = None
        self._cleanup.close()


@dataclass(frozen=True)
class Region:
    block: Block
    start: int
    size: int


class Allocator:
    def __init__(self, context: Context) -> None:
        self._device, self._hardware = context.device, context.hardware
        self._blocks: list[Block] = []
        with doing("opening the device"):
            # Buffers of one usage all allow the same memory types.
            probe = _create_buffer(self._device, self._hardware.alignment)
            self._allowed = vk.vkGetBufferMemoryRequirements(self._device, probe).memoryTypeBits
            vk.vkDestroyBuffer(self._device, probe, None)

    @property
    def info(self) -> DeviceInfo:
        main = self._hardware.heaps.main
        spare = sum(x.size - x.arena.used for x in self._blocks if x.kind.heap in main)
        return self._hardware.info(self._taken(), spare)

    def allocate(self, size: int, use: Use) -> Region:
        hardware = self._hardware
        if size > hardware.abilities.max_buffer:
            raise OutOfMemoryError(
                f"{format_bytes(size)} is past the largest buffer on {hardware.name}, "
                f"{format_bytes(hardware.abilities.max_buffer)}"
            )
        size += -size % hardware.alignment
        failure = OutOfMemoryError(f"{hardware.name} has no memory of a type for {use}")
        for kind in hardware.heaps.choices(use):
            try:
                if self._allowed >> kind.index & 1:
                    return self._allocate_from(kind, size, hardware.heaps.mapped(use))
            except OutOfMemoryError as error:
                failure = OutOfMemoryError(str(error))  # Its frames would keep blocks alive.
        raise failure

    def free(self, region: Region) -> None:
        """Release a region. One empty block of each type is kept, since plans come and go."""
        block = region.block
        block.arena.give_back(region.start)
        twins = [x for x in self._empty() if x.kind == block.kind]
        if block in twins and (block.size != _BLOCK_SIZE or len(twins) > 1):
            self._drop([block])

    def close(self) -> None:
        self._drop(list(self._blocks))

    def _allocate_from(self, kind: MemoryType, size: int, mapped: bool) -> Region:
        for block in self._blocks:
            suits = block.kind == kind and (block.host is not None) == mapped
            if suits and (start := block.arena.take(size)) is not None:
                return Region(block, start, size)
        try:
            block = self._new_block(kind, size if size > _BLOCK_SIZE // 4 else _BLOCK_SIZE, mapped)
        except OutOfMemoryError:
            self._drop(self._empty())
            block = self._new_block(kind, size, mapped)
        block.arena.take(size)
        return Region(block, 0, size)

    def _new_block(self, kind: MemoryType, size: int, mapped: bool) -> Block:
        """Allocate a block, if the heap has room for it.

        Some drivers grant more than a heap holds, and then page or fail in a later run.
        """
        hardware = self._hardware
        left = hardware.heaps.sizes[kind.heap] - self._taken()[kind.heap]
        refusal = f"cannot allocate {format_bytes(size)} on {hardware.name}"
        if size > left:
            raise OutOfMemoryError(f"{refusal}, whose heap has {format_bytes(left)} left")
        if len(self._blocks) >= hardware.limits.maxMemoryAllocationCount:
            raise OutOfMemoryError(f"{refusal}, which allows {len(self._blocks):,} allocations")
        self._blocks.append(Block(self._device, kind, size, mapped))
        return self._blocks[-1]

    def _taken(self) -> Counter[int]:
        taken: Counter[int] = Counter()
        for block in self._blocks:
            taken[block.kind.heap] += block.size
        return taken

    def _empty(self) -> list[Block]:
        return [block for block in self._blocks if not block.arena.used]

    def _drop(self, blocks: list[Block]) -> None:
        for block in blocks:
            self._blocks.remove(block)
            block.close()


def _create_buffer(device: Handle, size: int) -> Handle:
    return vk.vkCreateBuffer(device, vk.VkBufferCreateInfo(size=size, usage=_USAGE), None)
