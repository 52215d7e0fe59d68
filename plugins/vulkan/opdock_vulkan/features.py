"""The features that the kernels need of a physical device, and those that they can use."""

import os
import warnings
from collections.abc import Iterator
from typing import Any

from opdock_vulkan.abilities import Abilities
from opdock_vulkan.api import Handle, chain, ffi, vk
from opdock_vulkan.instance import instance
from opdock_vulkan.spirv import BINDINGS

WITHOUT_VARIABLE = "OPDOCK_VULKAN_WITHOUT"
OPTIONAL = ("subgroups", "integer-dot", "float16", "mapping")

MAX_THREADS = 256
"""The threads of the largest workgroup."""
MIN_SHARED_MEMORY = 32 << 10

_DOT = "VK_KHR_shader_integer_dot_product"
_MATRICES = "VK_KHR_cooperative_matrix"
_FULL_SUBGROUPS = "VK_EXT_subgroup_size_control"
_PORTABILITY = "VK_KHR_portability_subset"

# The extensions that count compute units, each with its structure and the field there.
_UNIT_COUNTS = {
    "VK_AMD_shader_core_properties2": (
        vk.VkPhysicalDeviceShaderCoreProperties2AMD,
        "activeComputeUnitCount",
    ),
    "VK_NV_shader_sm_builtins": (vk.VkPhysicalDeviceShaderSMBuiltinsPropertiesNV, "shaderSMCount"),
}

_SUBGROUP_OPERATIONS = vk.VK_SUBGROUP_FEATURE_ARITHMETIC_BIT | vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
_INTEL = 0x8086
_INTEL_SUBGROUP, _SUBGROUP = 16, 32
"""The sizes to ask for. The threads of an Intel subgroup share its registers, so 32 would spill."""

_MATRIX_FEATURES = ("shaderFloat16", "vulkanMemoryModel", "vulkanMemoryModelDeviceScope")
_MATRIX_DRIVERS = vk.lib.VK_DRIVER_ID_NVIDIA_PROPRIETARY, vk.lib.VK_DRIVER_ID_MESA_RADV
_AMD_DRIVERS = vk.lib.VK_DRIVER_ID_AMD_PROPRIETARY, vk.lib.VK_DRIVER_ID_AMD_OPEN_SOURCE
_LAVAPIPE_MATRIX_SUBGROUP = 8
"""lavapipe offers cooperative matrices at any subgroup size, but crashes at 16."""

# The structure that holds each extension's features, and the one that is wanted of it.
_EXTENSION_FEATURES = {
    _DOT: (vk.VkPhysicalDeviceShaderIntegerDotProductFeatures, "shaderIntegerDotProduct"),
    _MATRICES: (vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR, "cooperativeMatrix"),
    _FULL_SUBGROUPS: (vk.VkPhysicalDeviceSubgroupSizeControlFeatures, "computeFullSubgroups"),
}


def unwanted() -> set[str]:
    names = set(os.environ.get(WITHOUT_VARIABLE, "").lower().replace(",", " ").split())
    if unknown := sorted(names - set(OPTIONAL)):
        # Refusing would hide the GPU, and a model would then run on the CPU with no word of why.
        message = f"{WITHOUT_VARIABLE} names {unknown[0]!r}, but it takes {', '.join(OPTIONAL)}"
        warnings.warn(message, stacklevel=1)
    return names


class Features:
    """The properties, features and extensions of a physical device that has Vulkan 1.2."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        offered = vk.vkEnumerateDeviceExtensionProperties(handle, None)
        self.extensions = {each.extensionName for each in offered}

        self.properties11 = vk.VkPhysicalDeviceVulkan11Properties()
        self.properties12 = vk.VkPhysicalDeviceVulkan12Properties()
        self._dot = vk.VkPhysicalDeviceShaderIntegerDotProductProperties()
        self._sizes = vk.VkPhysicalDeviceSubgroupSizeControlProperties()
        self._all = vk.VkPhysicalDeviceProperties2()
        optional = {_DOT: self._dot, _FULL_SUBGROUPS: self._sizes}
        known = [structure for name, structure in optional.items() if name in self.extensions]
        vk.vkGetPhysicalDeviceProperties2(
            handle, chain(self._all, self.properties11, self.properties12, *known)
        )
        self.properties = self._all.properties

        self._features11 = vk.VkPhysicalDeviceVulkan11Features()
        self._features12 = vk.VkPhysicalDeviceVulkan12Features()
        more = {name: _EXTENSION_FEATURES[name][0]() for name in self._extended(self.extensions)}
        asked = vk.VkPhysicalDeviceFeatures2(), self._features11, self._features12, *more.values()
        vk.vkGetPhysicalDeviceFeatures2(handle, chain(*asked))
        self._working = {x for x in more if getattr(more[x], _EXTENSION_FEATURES[x][1])}
        self._sets_sizes = _FULL_SUBGROUPS in more and more[_FULL_SUBGROUPS].subgroupSizeControl

    def missing(self) -> Iterator[str]:
        limits = self.properties.limits
        needs: dict[str, Any] = {
            "bufferDeviceAddress": self._features12.bufferDeviceAddress,
            "timelineSemaphore": self._features12.timelineSemaphore,
            "storageBuffer16BitAccess": self._features11.storageBuffer16BitAccess,
            "shaderSignedZeroInfNanPreserveFloat32": (
                self.properties12.shaderSignedZeroInfNanPreserveFloat32
            ),
            f"workgroups of {MAX_THREADS}": self._max_threads >= MAX_THREADS,
            "32 KiB of shared memory": limits.maxComputeSharedMemorySize >= MIN_SHARED_MEMORY,
            f"{BINDINGS} storage buffers": (limits.maxPerStageDescriptorStorageBuffers >= BINDINGS),
        }
        return (name for name, present in needs.items() if not present)

    def subgroup_size(self) -> int:
        """The size of subgroups.glsl's full subgroups, or 1 if the device lacks what they need."""
        offered, sizes = self.properties11, self._sizes
        if not (
            offered.subgroupSupportedOperations & _SUBGROUP_OPERATIONS == _SUBGROUP_OPERATIONS
            and offered.subgroupSupportedStages & vk.VK_SHADER_STAGE_COMPUTE_BIT
            and _FULL_SUBGROUPS in self._working
        ):
            return 1
        wanted = _INTEL_SUBGROUP if self.properties.vendorID == _INTEL else _SUBGROUP
        allowed = (
            self._sets_sizes
            and sizes.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT
            and sizes.minSubgroupSize <= wanted <= sizes.maxSubgroupSize
            and wanted * sizes.maxComputeWorkgroupSubgroups >= MAX_THREADS
        )
        return wanted if allowed else int(offered.subgroupSize)

    def integer_dot(self) -> bool:
        """A GPU that only emulates it is faster in f32. Software runs all that it can."""
        software = self.properties.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_CPU
        fast = software or self._dot.integerDotProduct4x8BitPackedSignedAccelerated
        return bool(_DOT in self._working and fast)

    def compute_units(self) -> int | None:
        """Only AMD's and NVIDIA's devices say how many they have."""
        for name in self.extensions & _UNIT_COUNTS.keys():
            structure, field = _UNIT_COUNTS[name]
            head, counts = vk.VkPhysicalDeviceProperties2(), structure()
            vk.vkGetPhysicalDeviceProperties2(self._handle, chain(head, counts))
            return int(getattr(counts, field)) or None
        return None

    def matrix_shape(self) -> tuple[int, int, int] | None:
        """The largest M, N and K that matrices.glsl can use."""
        ready = all(getattr(self._features12, name) for name in _MATRIX_FEATURES)
        size = self.subgroup_size()
        if not (ready and _MATRICES in self._working and self._has_matrix_units()):
            return None
        half, single = vk.VK_COMPONENT_TYPE_FLOAT16_KHR, vk.VK_COMPONENT_TYPE_FLOAT32_KHR
        shapes = (
            (x.MSize, x.NSize, x.KSize)
            for x in self._matrices()
            if (x.AType, x.BType, x.CType, x.ResultType) == (half, half, single, single)
            and x.scope == vk.VK_SCOPE_SUBGROUP_KHR
            and not x.saturatingAccumulation
        )
        # From 8 on, each matrix starts at a multiple of 16 bytes, as its load requires.
        # Attention gives a row one thread or two, and the smallest tile has 8 sums for each thread.
        usable = (
            (m, n, k)
            for m, n, k in shapes
            if {m, n, k} <= {8, 16} and size // m in (1, 2) and m * n <= 8 * size
        )
        return max(usable, default=None)

    def _has_matrix_units(self) -> bool:
        """Some drivers offer cooperative matrices where they are emulated, or slower."""
        driver = self.properties12.driverID
        if driver == vk.lib.VK_DRIVER_ID_MESA_LLVMPIPE:
            return self.subgroup_size() == _LAVAPIPE_MATRIX_SUBGROUP
        if self.properties.vendorID == _INTEL:  # Xe2 was the first to have no subgroups of 8.
            return bool(self._sizes.minSubgroupSize == _INTEL_SUBGROUP)
        if driver in _AMD_DRIVERS:  # RDNA 3 brought this, with the matrix units.
            return bool(self._dot.integerDotProduct4x8BitPackedMixedSignednessAccelerated)
        return driver in _MATRIX_DRIVERS

    def to_enable(self, abilities: Abilities) -> tuple[list[str], list[Handle]]:
        """The extensions and the feature structures with which to create the device."""
        matrices = bool(abilities.matrix_shape)
        used = {
            _DOT: abilities.integer_dot,
            _MATRICES: matrices,
            _FULL_SUBGROUPS: abilities.subgroup_size > 1,
        }
        names = {name for name in used if used[name]}
        structures = [
            vk.VkPhysicalDeviceVulkan11Features(storageBuffer16BitAccess=True),
            vk.VkPhysicalDeviceVulkan12Features(
                bufferDeviceAddress=True,
                timelineSemaphore=True,
                **dict.fromkeys(_MATRIX_FEATURES, matrices),
            ),
        ]
        for name in self._extended(names):
            structure, feature = _EXTENSION_FEATURES[name]
            structures.append(structure(**{feature: True}))
            if name == _FULL_SUBGROUPS:
                structures[-1].subgroupSizeControl = self._sets_sizes
        # A device that offers the portability subset must have it enabled.
        return sorted(names | ({_PORTABILITY} & self.extensions)), structures

    @property
    def _max_threads(self) -> int:
        limits = self.properties.limits
        return int(min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]))

    @staticmethod
    def _extended(extensions: set[str]) -> list[str]:
        return [name for name in _EXTENSION_FEATURES if name in extensions]

    def _matrices(self) -> Handle:
        # The package's wrapper leaves each `sType` unset.
        name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        query = ffi.cast(f"PFN_{name}", vk.lib.vkGetInstanceProcAddr(instance(), name.encode()))
        count = ffi.new("uint32_t *")
        query(self._handle, count, ffi.NULL)
        blank = {"sType": vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR}
        matrices = ffi.new("VkCooperativeMatrixPropertiesKHR[]", [blank] * count[0])
        query(self._handle, count, matrices)
        return matrices
