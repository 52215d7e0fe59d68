"""The process's one Vulkan instance, and the validation layer if it is asked for."""

import functools
import os

from opdock import DeviceError, UnavailableError
from opdock_vulkan.api import Handle, doing, driver_advice, ffi, vk

VALIDATE_VARIABLE = "OPDOCK_VULKAN_VALIDATE"

_LAYER = "VK_LAYER_KHRONOS_validation"
_PORTABILITY = "VK_KHR_portability_enumeration"
_SHOWN_MESSAGES = 3
_OFF = ("", "0", "false", "no", "off")

_messages: list[str] = []


@functools.cache
def instance() -> Handle:
    layers, extensions, flags, features = [], [], 0, None
    with doing("starting"):
        offered = {x.extensionName for x in vk.vkEnumerateInstanceExtensionProperties(None)}
        if _PORTABILITY in offered:  # Without it the loader hides MoltenVK.
            extensions.append(_PORTABILITY)
            flags = vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR
        if validating := os.environ.get(VALIDATE_VARIABLE, "").lower() not in _OFF:
            layers.append(_LAYER)
            extensions += ["VK_EXT_debug_utils", "VK_EXT_validation_features"]
            features = _synchronization_validation()
        application = vk.VkApplicationInfo(
            pApplicationName="opdock", apiVersion=vk.VK_MAKE_VERSION(1, 2, 0)
        )
        wishes = vk.VkInstanceCreateInfo(
            pNext=features,
            flags=flags,
            pApplicationInfo=application,
            ppEnabledLayerNames=layers,
            ppEnabledExtensionNames=extensions,
        )
        try:
            handle = vk.vkCreateInstance(wishes, None)
        except vk.VkErrorIncompatibleDriver:
            raise UnavailableError(f"there is no Vulkan driver; {driver_advice()}") from None
        except vk.VkErrorLayerNotPresent:
            raise UnavailableError(
                f"{VALIDATE_VARIABLE} is set, but the validation layer is not installed "
                "(vulkan-validationlayers on Debian or Ubuntu)"
            ) from None
        if validating:
            _listen(handle)
    return handle


def raise_messages() -> None:
    """Raise whatever the validation layer has said since the last call as an error."""
    if _messages:
        messages = [_messages.pop(0) for _ in range(len(_messages))]
        shown = "\n".join(messages[:_SHOWN_MESSAGES])
        raise DeviceError(f"Vulkan's validation layer objects ({len(messages)} in all):\n{shown}")


def _synchronization_validation() -> Handle:
    # Recent layers ignore what shaders access unless they are told otherwise.
    os.environ.setdefault("VK_KHRONOS_VALIDATION_SYNCVAL_SHADER_ACCESSES_HEURISTIC", "1")
    return vk.VkValidationFeaturesEXT(
        pEnabledValidationFeatures=[vk.VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT]
    )


def _listen(handle: Handle) -> None:
    def note(severity: int, kind: int, data: Handle, _: Handle) -> bool:
        _messages.append(ffi.string(data.pMessage).decode(errors="replace"))
        return False

    messenger = vk.VkDebugUtilsMessengerCreateInfoEXT(
        messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
        | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
        # The general messages are the loader's, on drivers and layers that it passes over.
        messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT
        | vk.VK_DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT_EXT,
        pfnUserCallback=note,
    )
    vk.vkGetInstanceProcAddr(handle, "vkCreateDebugUtilsMessengerEXT")(handle, messenger, None)
