"""Compiles Vulkan pipelines for an AMD GPU on RADV's null device, which needs no GPU."""

import functools
import os
from typing import Any

from . import tools
from .gpus import Gpu
from .ledger import Pipeline
from .resources import REGISTER_BYTES, Compiled, CompileError, Resources

_INSPECTION = "VK_KHR_pipeline_executable_properties"
_MATRICES = b"SPV_KHR_cooperative_matrix"


def compiled(pipeline: Pipeline, gpu: Gpu) -> Compiled:
    """It needs a process of its own, whose only Vulkan driver becomes RADV."""
    vk, device, offered = _open(gpu, pipeline.extensions)
    if _MATRICES in pipeline.spirv and "VK_KHR_cooperative_matrix" not in offered:
        raise tools.MissingToolError("this RADV has no cooperative matrices: install a newer Mesa")
    ffi = vk.ffi
    try:
        which = vk.VkPipelineExecutableInfoKHR(pipeline=_create(vk, device, pipeline))
    except vk.VkError as error:
        raise CompileError(type(error).__name__) from None

    def query(name: str, structure: str, kind: int) -> tuple[Any, Any]:
        """The structures, and what fills them again. The package's wrappers leave `sType` unset."""
        function = ffi.cast(f"PFN_{name}", vk.lib.vkGetDeviceProcAddr(device, name.encode()))
        ask = functools.partial(
            function, device, ffi.addressof(which), count := ffi.new("uint32_t*")
        )
        ask(ffi.NULL)
        ask(items := ffi.new(f"{structure}[]", [{"sType": kind}] * count[0]))
        return items, ask

    statistics, _ = query(
        "vkGetPipelineExecutableStatisticsKHR",
        "VkPipelineExecutableStatisticKHR",
        vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR,
    )
    figures = {ffi.string(x.name).decode(): x.value.u64 for x in statistics}
    spills = max(figures["Scratch size"] // gpu.warp, REGISTER_BYTES * figures["Spilled VGPRs"])
    resources = Resources(figures["VGPRs"], spills, figures["LDS size"])
    forms, again = query(
        "vkGetPipelineExecutableInternalRepresentationsKHR",
        "VkPipelineExecutableInternalRepresentationKHR",
        vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INTERNAL_REPRESENTATION_KHR,
    )
    form = next(x for x in forms if ffi.string(x.name) == b"Assembly")
    form.pData = text = ffi.new("char[]", form.dataSize + 1)
    again(forms)
    if "s_endpgm" not in (assembly := ffi.string(text).decode()):
        return Compiled(resources, "", "this RADV cannot disassemble: install one built with LLVM")
    return Compiled(resources, assembly)


@functools.cache
def _open(gpu: Gpu, extensions: tuple[str, ...]) -> tuple[Any, Any, set[str]]:
    """The binding, a device with those of `extensions` that it has, and all that it has."""
    os.environ.update(
        dict.fromkeys(("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), str(tools.radv())),
        RADV_FORCE_FAMILY=gpu.architecture,
        MESA_SHADER_CACHE_DISABLE="true",
    )
    try:
        import vulkan as vk
    except OSError:
        raise tools.MissingToolError("the loader is missing: `apt install libvulkan1`") from None
    try:
        application = vk.VkApplicationInfo(apiVersion=vk.VK_MAKE_VERSION(1, 2, 0))
        instance = vk.vkCreateInstance(vk.VkInstanceCreateInfo(pApplicationInfo=application), None)
        physical, *_ = vk.vkEnumeratePhysicalDevices(instance)
    except (vk.VkError, ValueError):
        raise tools.MissingToolError(
            f"this RADV has no null device for {gpu.architecture}: install Debian's"
        ) from None
    offered = {x.extensionName for x in vk.vkEnumerateDeviceExtensionProperties(physical, None)}
    wishes = vk.VkDeviceCreateInfo(
        pNext=vk.VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR(
            pipelineExecutableInfo=True
        ),
        pQueueCreateInfos=[vk.VkDeviceQueueCreateInfo(pQueuePriorities=[1.0])],
        ppEnabledExtensionNames=[_INSPECTION, *offered.intersection(extensions)],
    )
    return vk, vk.vkCreateDevice(physical, wishes, None), offered


def _create(vk: Any, device: Any, pipeline: Pipeline) -> Any:
    compute, entries, values = vk.VK_SHADER_STAGE_COMPUTE_BIT, [], b""
    for number, value in pipeline.constants:
        entries.append(vk.VkSpecializationMapEntry(number, len(values), len(value)))
        values += value
    bindings = [vk.VkDescriptorSetLayoutBinding(*x, compute) for x in pipeline.bindings]
    described = vk.VkDescriptorSetLayoutCreateInfo(pBindings=bindings)
    layout = vk.VkPipelineLayoutCreateInfo(
        pSetLayouts=[vk.vkCreateDescriptorSetLayout(device, described, None)],
        pPushConstantRanges=[vk.VkPushConstantRange(compute, 0, pipeline.push_bytes)],
    )
    code = vk.VkShaderModuleCreateInfo(codeSize=len(pipeline.spirv), pCode=pipeline.spirv)
    size = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(
        requiredSubgroupSize=pipeline.subgroup_size
    )
    stage = vk.VkPipelineShaderStageCreateInfo(
        pNext=size if pipeline.subgroup_size else None,
        flags=pipeline.flags,
        stage=compute,
        module=vk.vkCreateShaderModule(device, code, None),
        pName="main",
        pSpecializationInfo=vk.VkSpecializationInfo(
            pMapEntries=entries, dataSize=len(values), pData=vk.ffi.from_buffer(values)
        ),
    )
    wishes = vk.VkComputePipelineCreateInfo(
        flags=vk.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR
        | vk.VK_PIPELINE_CREATE_CAPTURE_INTERNAL_REPRESENTATIONS_BIT_KHR,
        stage=stage,
        layout=vk.vkCreatePipelineLayout(device, layout, None),
    )
    return vk.vkCreateComputePipelines(device, None, 1, [wishes], None)[0]
