"""A Vulkan driver that runs nothing, in place of the loader, under the plugin's real host code.

It describes an RDNA 3 card as RADV does. A call that it has no method for succeeds.
"""

import functools
import importlib
import importlib.util
import itertools
import mmap
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from opdock.backend import Device, Options

from .gpus import Gpu
from .ledger import Ledger, Pipeline

_EXTENSIONS = (
    "VK_AMD_shader_core_properties2",
    "VK_EXT_subgroup_size_control",
    "VK_KHR_cooperative_matrix",
    "VK_KHR_shader_integer_dot_product",
)
_LOCAL, _VISIBLE, _COHERENT, _CACHED = 1, 2, 4, 8
_MATRIX_SIDE = 16
_MATRIX_TYPES = ("FLOAT16", "FLOAT16"), ("FLOAT16", "FLOAT32"), ("SINT8", "SINT32")
"""Of the operands, and of the sums."""


def open_device(gpu: Gpu, ledger: Ledger) -> Device:
    """The plugin's own device. The process can use no other Vulkan driver afterwards."""
    driver = _Driver(gpu, ledger, _declarations())
    # The package opens the loader as it is imported, through this module's `ffi`.
    opener: Any = mock.Mock(wraps=driver.ffi, dlopen=lambda name: driver.library)
    sys.modules["vulkan._vulkancache"] = SimpleNamespace(ffi=opener)  # type: ignore[assignment]
    for name in "vulkan", "vulkan._vulkan":
        vars(importlib.import_module(name))["ffi"] = driver.ffi
    from opdock_vulkan.pipelines import Pipelines
    from opdock_vulkan.plugin import VulkanBackend

    look_up = Pipelines.__getitem__

    def named(pipelines: Pipelines, kernel: Any) -> Any:
        handle = look_up(pipelines, kernel)
        if handle not in driver.names:
            driver.names[handle] = str(kernel)
            ledger.kernels[str(kernel)] = driver.objects[handle]
        return handle

    mock.patch.object(Pipelines, "__getitem__", named).start()
    return VulkanBackend().open(0, Options())


def _declarations() -> Any:
    """The `vulkan` package's cffi declarations, without the rest of it."""
    if not (package := importlib.util.find_spec("vulkan")) or not package.origin:
        raise ModuleNotFoundError("No module named 'vulkan'", name="vulkan")
    scope: dict[str, Any] = {}
    exec(Path(package.origin).with_name("_vulkancache.py").read_bytes(), scope)
    return scope["ffi"]


class _Library:
    """What `ffi.dlopen` would give: Vulkan's constants, and the driver's methods as C functions."""

    def __init__(self, driver: "_Driver") -> None:
        self._driver = driver

    def __getattr__(self, name: str) -> Any:
        driver, ffi = self._driver, self._driver.ffi
        if not name.startswith("vk"):
            return ffi.integer_const(name)
        kind, answer = ffi.typeof(f"PFN_{name}"), getattr(driver, name, lambda *_: None)

        def call(*arguments: Any) -> Any:
            result = answer(*arguments)
            if name.startswith("vkCreate"):
                driver.create(arguments[-1], result)
                return 0
            return None if kind.result.kind == "void" else 0 if result is None else result

        setattr(self, name, function := ffi.callback(kind, call, onerror=_abort))
        return function


def _abort(*error: Any) -> None:
    """cffi would print an exception in a callback and go on, with wrong counts."""
    sys.excepthook(*error)
    os._exit(1)


class _Driver:
    def __init__(self, gpu: Gpu, ledger: Ledger, ffi: Any) -> None:
        self._gpu, self._ledger, self.ffi, self.library = gpu, ledger, ffi, _Library(self)
        self.objects: dict[Any, Any] = {}
        """What each handle stands for: whatever the method that created it returned."""
        self.names: dict[Any, str] = {}
        self._numbers, self._bound = itertools.count(1), ""
        self._extensions: tuple[str, ...] = ()

    def create(self, handles: Any, value: object, index: int = 0) -> None:
        handles[index] = self.ffi.cast(self.ffi.typeof(handles).item, next(self._numbers))
        self.objects[handles[index]] = value

    def vkGetInstanceProcAddr(self, instance: Any, name: Any) -> Any:
        function = getattr(self.library, self.ffi.string(name).decode())
        return self.ffi.cast("PFN_vkVoidFunction", function)

    def vkEnumeratePhysicalDevices(self, instance: Any, count: Any, handles: Any) -> None:
        count[0] = 1
        if handles:
            self.create(handles, None)

    def vkEnumerateDeviceExtensionProperties(self, gpu: Any, layer: Any, *out: Any) -> None:
        self._list([{"extensionName": name.encode()} for name in _EXTENSIONS], *out)

    def vkGetPhysicalDeviceQueueFamilyProperties(self, gpu: Any, *out: Any) -> None:
        flags = self.library.VK_QUEUE_COMPUTE_BIT | self.library.VK_QUEUE_TRANSFER_BIT
        self._list([{"queueFlags": flags, "queueCount": 1, "timestampValidBits": 64}], *out)

    def vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR(self, gpu: Any, *out: Any) -> None:
        def kind(name: str) -> int:
            return int(getattr(self.library, f"VK_COMPONENT_TYPE_{name}_KHR"))

        shapes = [
            dict.fromkeys(("MSize", "NSize", "KSize"), _MATRIX_SIDE)
            | dict.fromkeys(("AType", "BType"), kind(operands))
            | dict.fromkeys(("CType", "ResultType"), kind(sums))
            | {"scope": self.library.VK_SCOPE_SUBGROUP_KHR}
            for operands, sums in _MATRIX_TYPES
        ]
        self._list(shapes, *out)

    def vkGetPhysicalDeviceProperties(self, gpu: Any, properties: Any) -> None:
        self._fill(properties[0], self._properties)

    def vkGetPhysicalDeviceProperties2(self, gpu: Any, head: Any) -> None:
        for structure in self._chain(head):
            self._fill(structure, self._properties)

    def vkGetPhysicalDeviceFeatures2(self, gpu: Any, head: Any) -> None:
        for structure in head.features, *self._chain(head.pNext):
            for name in {*dir(structure)} - {"sType", "pNext"}:
                setattr(structure, name, True)

    def vkGetPhysicalDeviceMemoryProperties(self, gpu: Any, memory: Any) -> None:
        mappable = _VISIBLE | _COHERENT
        types = (_LOCAL, 0), (mappable, 1), (_LOCAL | mappable, 0), (mappable | _CACHED, 1)
        memory[0] = (len(types), types, 2, [(self._gpu.memory, _LOCAL), (self._gpu.memory, 0)])

    def vkCreateDevice(self, gpu: Any, wishes: Any, *_: Any) -> None:
        names = wishes.ppEnabledExtensionNames
        count = wishes.enabledExtensionCount
        self._extensions = tuple(self.ffi.string(names[at]).decode() for at in range(count))

    def vkCreateBuffer(self, device: Any, wishes: Any, *_: Any) -> int:
        return int(wishes.size)

    def vkGetBufferMemoryRequirements(self, device: Any, buffer: Any, needs: Any) -> None:
        needs.size, needs.alignment, needs.memoryTypeBits = self.objects[buffer], 16, 0xFFFF

    def vkAllocateMemory(self, device: Any, wishes: Any, allocator: Any, memory: Any) -> None:
        self.create(memory, None)

    def vkMapMemory(self, device: Any, memory: Any, at: int, size: int, _: int, out: Any) -> None:
        self.objects[memory] = out[0] = self.ffi.from_buffer(mmap.mmap(-1, size))

    def vkCreateShaderModule(self, device: Any, wishes: Any, *_: Any) -> bytes:
        return bytes(self.ffi.buffer(wishes.pCode, wishes.codeSize))

    def vkCreateDescriptorSetLayout(self, device: Any, wishes: Any, *_: Any) -> object:
        bindings = wishes.pBindings[0 : wishes.bindingCount]
        return tuple((x.binding, x.descriptorType, x.descriptorCount) for x in bindings)

    def vkCreatePipelineLayout(self, device: Any, wishes: Any, *_: Any) -> object:
        pushed = wishes.pPushConstantRanges[0].size if wishes.pushConstantRangeCount else 0
        return self.objects[wishes.pSetLayouts[0]], pushed

    def vkCreateComputePipelines(self, device: Any, cache: Any, count: int, *rest: Any) -> Pipeline:
        stage, layout = rest[0].stage, self.objects[rest[0].layout]
        given = stage.pSpecializationInfo
        entries = [given.pMapEntries[at] for at in range(given.mapEntryCount if given else 0)]
        values = bytes(self.ffi.buffer(given.pData, given.dataSize)) if entries else b""
        constants = tuple((x.constantID, values[x.offset :][: x.size]) for x in entries)
        size = next((x.requiredSubgroupSize for x in self._chain(stage.pNext)), None)
        spirv, (bindings, pushed) = self.objects[stage.module], layout
        return Pipeline(spirv, constants, stage.flags, size, bindings, pushed, self._extensions)

    def vkAllocateCommandBuffers(self, device: Any, wishes: Any, handles: Any) -> None:
        for index in range(wishes.commandBufferCount):
            self.create(handles, Counter(), index)

    def vkCmdBindPipeline(self, commands: Any, point: int, pipeline: Any) -> None:
        self._bound = self.names[pipeline]

    def vkCmdDispatch(self, commands: Any, *_: Any) -> None:
        self.objects[commands][self._bound] += 1

    vkCmdDispatchBase = vkCmdDispatchIndirect = vkCmdDispatch

    def vkQueueSubmit(self, queue: Any, count: int, submissions: Any, fence: Any) -> None:
        self._ledger.tally.submissions += count
        for each in submissions[0:count]:
            for commands in each.pCommandBuffers[0 : each.commandBufferCount]:
                self._ledger.tally.launches.update(self.objects[commands])

    @functools.cached_property
    def _properties(self) -> dict[str, object]:
        """By the name of the field, in whichever structure it is."""
        gpu, library = self._gpu, self.library
        dots = dir(self.ffi.new("VkPhysicalDeviceShaderIntegerDotProductProperties *"))
        return {
            "apiVersion": 1 << 22 | 3 << 12,
            "vendorID": 0x1002,
            "deviceType": library.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU,
            "deviceName": gpu.name.encode(),
            "driverID": library.VK_DRIVER_ID_MESA_RADV,
            "driverName": b"null",
            "activeComputeUnitCount": gpu.processors,
            "subgroupSize": gpu.warp,
            "minSubgroupSize": 32,
            "maxSubgroupSize": 64,
            "maxComputeWorkgroupSubgroups": 2**32 - 1,
            "subgroupSupportedOperations": 0xFF,
            "subgroupSupportedStages": library.VK_SHADER_STAGE_COMPUTE_BIT,
            "requiredSubgroupSizeStages": library.VK_SHADER_STAGE_COMPUTE_BIT,
            "cooperativeMatrixSupportedStages": library.VK_SHADER_STAGE_COMPUTE_BIT,
            "shaderSignedZeroInfNanPreserveFloat16": True,
            "shaderSignedZeroInfNanPreserveFloat32": True,
            **{name: True for name in dots if "8Bit" in name},
            "maxMemoryAllocationSize": 2**32 - 4,
            "maxMemoryAllocationCount": 2**32 - 1,
            "maxStorageBufferRange": 2**32 - 1,
            "minStorageBufferOffsetAlignment": 4,
            "maxPerStageDescriptorStorageBuffers": 1 << 23,
            "maxPushConstantsSize": 256,
            "maxComputeSharedMemorySize": 64 << 10,
            "maxComputeWorkGroupCount": [65535] * 3,
            "maxComputeWorkGroupInvocations": 1024,
            "maxComputeWorkGroupSize": [1024] * 3,
            "timestampPeriod": 10,
        }

    @functools.cached_property
    def _structures(self) -> dict[str, str]:
        return {name.upper(): name for name in self.ffi.list_types()[0]}

    def _chain(self, pointer: Any) -> Iterator[Any]:
        """The structures that `pNext` links, each as the type that its `sType` names."""
        while link := self.ffi.cast("VkBaseOutStructure *", pointer):
            label = self.ffi.string(self.ffi.cast("VkStructureType", link.sType))
            name = self._structures[label.replace("STRUCTURE_TYPE", "").replace("_", "")]
            yield self.ffi.cast(f"{name} *", link)[0]
            pointer = link.pNext

    def _fill(self, structure: Any, values: Mapping[str, object]) -> None:
        for name, field in self.ffi.typeof(structure).fields:
            if field.type.kind == "struct":
                self._fill(getattr(structure, name), values)
            elif name in values:
                setattr(structure, name, values[name])

    def _list(self, items: Sequence[Mapping[str, object]], count: Any, out: Any) -> None:
        count[0] = len(items)
        for at, values in enumerate(items if out else ()):
            self._fill(out[at], values)
