"""The physical devices that can run the kernels."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Mapping
from typing import Literal

import psutil

from opdock import UnavailableError
from opdock.backend import DeviceInfo
from opdock_vulkan.abilities import Abilities
from opdock_vulkan.api import Handle, chain, doing, driver_advice, ffi, vk
from opdock_vulkan.features import Features, unwanted
from opdock_vulkan.heaps import Heaps, MemoryType
from opdock_vulkan.instance import instance

QUAD = 16
"""The bytes of a kernel's widest load."""

_LARGEST_BUFFER = 1 << 30
"""Offsets are 32 bits, and larger allocations often fail though the memory is there."""
_CACHE_LINE = 128
_KINDS: dict[int, Literal["gpu", "integrated"]] = {
    vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "gpu",
    vk.VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU: "gpu",
    vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: "integrated",
}

# A driver resets a GPU whose submission runs too long: on Windows, and with amdgpu on recent Linux,
# after 2 s. After such resets, llama.cpp settled on 0.5 GFLOP for each compute unit of a weak AMD
# GPU, 2 for a newer one, and 200 in all. These kernels are less tuned, so they get half of the last
# two. The figures here count multiply-adds, which are two FLOP each.
_WEAK_UNIT_WORK, _STRONG_UNIT_WORK, _MOST_WORK = 250_000_000, 500_000_000, 50_000_000_000
_GUESSED_UNITS = {"gpu": 16, "integrated": 8, "software": 8}


class Hardware:
    def __init__(self, name: str, handle: Handle, features: Features) -> None:
        self.name, self.handle, self.features = name, handle, features
        self.limits = limits = features.properties.limits
        self.kind: Literal["gpu", "integrated", "software"] = _KINDS.get(
            features.properties.deviceType, "software"
        )
        without = unwanted()
        self.max_allocation: int = min(
            features.properties11.maxMemoryAllocationSize, _LARGEST_BUFFER
        )
        self.granule: int = max(QUAD, limits.minStorageBufferOffsetAlignment)
        """A binding starts at a multiple of this."""
        self.alignment: int = max(_CACHE_LINE, self.granule)
        largest = min(self.max_allocation, limits.maxStorageBufferRange)
        counted = features.compute_units()
        units = counted or _GUESSED_UNITS[self.kind]
        # The GPUs that are too old to accelerate integer dot products have the slowest units.
        strong = counted and self.kind == "gpu" and features.integer_dot()
        unit_work = _STRONG_UNIT_WORK if strong else _WEAK_UNIT_WORK
        self.abilities = Abilities(
            max_buffer=largest - largest % self.alignment,
            subgroup_size=1 if "subgroups" in without else features.subgroup_size(),
            submission_work=min(units * unit_work, _MOST_WORK),
            compute_units=units,
            tunes=self.kind != "software",
            integer_dot="integer-dot" not in without and features.integer_dot(),
            matrix_shape=None if without & {"subgroups", "float16"} else features.matrix_shape(),
        )
        memory = vk.vkGetPhysicalDeviceMemoryProperties(handle)
        types = enumerate(memory.memoryTypes[0 : memory.memoryTypeCount])
        self.heaps = Heaps(
            [MemoryType(index, x.heapIndex, x.propertyFlags) for index, x in types],
            [heap.size for heap in memory.memoryHeaps[0 : memory.memoryHeapCount]],
            integrated=self.kind != "gpu" and "mapping" not in without,
        )

    def info(self, taken: Mapping[int, int] | None = None, spare: int = 0) -> DeviceInfo:
        """`taken` is what a handle has allocated in each heap, and `spare` its idle bytes."""
        total = sum(self.heaps.sizes[heap] for heap in self.heaps.main)
        free = self.heaps.free(taken or {}, self._budgets())
        if shares_host_memory := self.kind != "gpu":
            # Heaps that exceed the system's memory hold some that the firmware set aside.
            system = psutil.virtual_memory()
            set_aside = total - system.total - sum((taken or {}).values())
            free = min(free, system.available + max(0, set_aside))
        return DeviceInfo(
            name=self.name,
            description=_text(self.features.properties.deviceName),
            kind=self.kind,
            priority=10,
            total_memory=total,
            free_memory=min(total, free + spare),
            shares_host_memory=shares_host_memory,
            max_buffer=self.abilities.max_buffer,
            alignment=self.alignment,
            deterministic=True,
            fixed_pools=not shares_host_memory,
            attention_follows_spans=True,
            fast_top_k=True,
            driver=self._driver(),
            hardware_id=f"{zlib.crc32(bytes(self.features.properties11.deviceUUID)):08x}",
        )

    def _driver(self) -> str:
        """The driver's version, and the optional paths in use, for which a verdict holds."""
        driver, abilities = self.features.properties12, self.abilities
        parts = [
            f"{_text(driver.driverName)} {_text(driver.driverInfo)}".strip(),
            *[f"subgroups of {abilities.subgroup_size}"] * (abilities.subgroup_size > 1),
            *["integer-dot"] * abilities.integer_dot,
            *["float16"] * bool(abilities.matrix_shape),
            *["mapping"] * self.heaps.unified,
        ]
        return ", ".join(parts)

    def _budgets(self) -> dict[int, int]:
        if "VK_EXT_memory_budget" not in self.features.extensions:
            return {}
        memory = vk.VkPhysicalDeviceMemoryProperties2()
        budget = vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT()
        vk.vkGetPhysicalDeviceMemoryProperties2(self.handle, chain(memory, budget))
        return {heap: budget.heapBudget[heap] - budget.heapUsage[heap] for heap in self.heaps.main}


@functools.cache
def usable() -> tuple[Hardware, ...]:
    """Discrete GPUs first and software last, or an `UnavailableError` that says what is lacking."""
    found, refusals = [], []
    with doing("listing the devices"):
        for handle in _physical_devices():
            properties = vk.vkGetPhysicalDeviceProperties(handle)
            if properties.apiVersion < vk.VK_MAKE_VERSION(1, 2, 0):
                refusals.append(f"{properties.deviceName} lacks Vulkan 1.2")
            elif missing := ", ".join((features := Features(handle)).missing()):
                refusals.append(f"{properties.deviceName} lacks {missing}")
            else:
                found.append((handle, features))
        if not found:
            why = "; ".join(refusals) or "no Vulkan driver finds a device"
            raise UnavailableError(f"{why}; {driver_advice()}")
        order = {kind: at for at, kind in enumerate(_KINDS)}
        found.sort(key=lambda each: order.get(each[1].properties.deviceType, len(order)))
        return tuple(Hardware(f"vulkan:{index}", *each) for index, each in enumerate(found))


def _physical_devices() -> list[Handle]:
    try:
        return list(vk.vkEnumeratePhysicalDevices(instance()))
    except vk.VkErrorInitializationFailed:  # The loader's answer when no driver has a device.
        return []


def _text(characters: Handle) -> str:
    return str(ffi.string(characters).decode(errors="replace"))
