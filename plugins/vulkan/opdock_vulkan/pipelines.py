"""Compute pipelines, made when first needed. They all share one layout."""

from contextlib import ExitStack, suppress

from opdock import DeviceError
from opdock.backend import DiskCache
from opdock_vulkan.api import Handle, checked, doing, ffi, vk
from opdock_vulkan.context import Context
from opdock_vulkan.planning.dispatch import Kernel
from opdock_vulkan.spirv import BINDINGS, shader, without_other_types, without_subgroups

STORAGE = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
COMPUTE = vk.VK_SHADER_STAGE_COMPUTE_BIT
SLICE_BYTES = 8
"""The size of the push constants: the first workgroup, and the one past the last."""

_DISK = DiskCache("vulkan")


class Pipelines:
    def __init__(self, context: Context) -> None:
        self._device = device = context.device
        self._subgroup_size = context.hardware.abilities.subgroup_size
        self._software = context.hardware.kind == "software"
        self._usual_size = context.hardware.features.properties11.subgroupSize
        self._pipelines: dict[Kernel, Handle] = {}
        made = context.hardware.features.properties
        identity = made.vendorID, made.deviceID, made.driverVersion, *made.pipelineCacheUUID
        self._key = repr(identity)
        with ExitStack() as stack, doing("opening the device"):
            self.set_layout = _create_set_layout(device)
            stack.callback(vk.vkDestroyDescriptorSetLayout, device, self.set_layout, None)
            layout = vk.VkPipelineLayoutCreateInfo(
                pSetLayouts=[self.set_layout],
                pPushConstantRanges=[vk.VkPushConstantRange(COMPUTE, 0, SLICE_BYTES)],
            )
            self.layout = vk.vkCreatePipelineLayout(device, layout, None)
            stack.callback(vk.vkDestroyPipelineLayout, device, self.layout, None)
            data = ffi.from_buffer(_DISK.load(self._key) or b"")
            cache = vk.VkPipelineCacheCreateInfo(initialDataSize=len(data), pInitialData=data)
            self._cache = vk.vkCreatePipelineCache(device, cache, None)
            stack.callback(vk.vkDestroyPipelineCache, device, self._cache, None)
            self._cleanup = stack.pop_all()

    def __getitem__(self, kernel: Kernel) -> Handle:
        if kernel not in self._pipelines:
            with doing(f"compiling {kernel}"):
                self._pipelines[kernel] = pipeline = self._create(kernel)
            self._cleanup.callback(vk.vkDestroyPipeline, self._device, pipeline, None)
        return self._pipelines[kernel]

    def close(self) -> None:
        if self._pipelines:
            self._save()
        self._cleanup.close()

    def _save(self) -> None:
        size = ffi.new("size_t *")
        with suppress(DeviceError):
            fetch = vk.lib.vkGetPipelineCacheData
            checked(fetch(self._device, self._cache, size, ffi.NULL), "saving pipelines")
            data = ffi.new("char[]", size[0])
            checked(fetch(self._device, self._cache, size, data), "saving pipelines")
            _DISK.store(self._key, ffi.buffer(data, size[0])[:])

    def _create(self, kernel: Kernel) -> Handle:
        source, settings, size = shader(kernel.name), dict(kernel.constants), self._subgroup_size
        if (
            "SUBGROUP_SIZE" in source.constants
            and not settings.get("THREADS", source.threads) % size
        ):
            settings["SUBGROUP_SIZE"] = size
        else:
            size = 1
        settings["SOFTWARE"] = self._software
        values = ffi.new("uint32_t[]", list(settings.values()))
        entries = [
            vk.VkSpecializationMapEntry(source.constants[name], 4 * at, 4)
            for at, name in enumerate(settings)
        ]
        constants = vk.VkSpecializationInfo(
            pMapEntries=entries, dataSize=ffi.sizeof(values), pData=values
        )
        spirv = without_other_types(source, settings.values())
        spirv = spirv if self._subgroup_size > 1 else without_subgroups(spirv)
        code = vk.VkShaderModuleCreateInfo(codeSize=len(spirv), pCode=spirv)
        module = vk.vkCreateShaderModule(self._device, code, None)
        try:
            full = vk.lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
            required = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(
                requiredSubgroupSize=size
            )
            stage = vk.VkPipelineShaderStageCreateInfo(
                pNext=None if size in (1, self._usual_size) else required,
                flags=full if size > 1 else 0,
                stage=COMPUTE,
                module=module,
                pName="main",
                pSpecializationInfo=constants,
            )
            wishes = vk.VkComputePipelineCreateInfo(stage=stage, layout=self.layout)
            return vk.vkCreateComputePipelines(self._device, self._cache, 1, [wishes], None)[0]
        finally:
            vk.vkDestroyShaderModule(self._device, module, None)


def _create_set_layout(device: Handle) -> Handle:
    bindings = [vk.VkDescriptorSetLayoutBinding(at, STORAGE, 1, COMPUTE) for at in range(BINDINGS)]
    wishes = vk.VkDescriptorSetLayoutCreateInfo(pBindings=bindings)
    return vk.vkCreateDescriptorSetLayout(device, wishes, None)
