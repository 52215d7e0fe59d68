"""A logical device and its one queue. A timeline semaphore counts the submissions that are over."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from opdock import DeviceTimeoutError, UnavailableError
from opdock.backend import Program
from opdock_vulkan.api import Handle, chain, checked, doing, ffi, vk
from opdock_vulkan.hardware import Hardware
from opdock_vulkan.instance import raise_messages

_FOREVER = 2**64 - 1
_MOST_SINGLE_USE = 64
"""The most command buffers of `submit_once` that wait to be freed."""
_COMPUTE, _TRANSFER = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_SHADERS = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT
_COPIES = vk.VK_ACCESS_TRANSFER_READ_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT

_BETWEEN_DISPATCHES = vk.VkMemoryBarrier(
    srcAccessMask=vk.VK_ACCESS_SHADER_WRITE_BIT, dstAccessMask=_SHADERS
)
_AFTER_SUBMISSION = vk.VkMemoryBarrier(
    srcAccessMask=vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT,
    dstAccessMask=_SHADERS | _COPIES | vk.VK_ACCESS_HOST_READ_BIT | vk.VK_ACCESS_HOST_WRITE_BIT,
)


class Context:
    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.submitted = 0
        self._numbers, self._finished = itertools.count(1), 0
        self._single_use: deque[tuple[int, Handle]] = deque()
        self.programs: set[Program] = set()
        """The open programs. Vulkan wants them destroyed before the device."""
        family = _compute_family(hardware.handle)
        families = vk.vkGetPhysicalDeviceQueueFamilyProperties(hardware.handle)
        self.timestamp_bits: int = families[family].timestampValidBits
        """The width of the queue's timestamps, or 0 if it has none."""
        with ExitStack() as stack, doing("opening the device"):
            self.device = device = _create_device(hardware, family)
            stack.callback(vk.vkDestroyDevice, device, None)
            self._queue = vk.vkGetDeviceQueue(device, family, 0)
            pool = vk.VkCommandPoolCreateInfo(queueFamilyIndex=family)
            self._pool = vk.vkCreateCommandPool(device, pool, None)
            stack.callback(vk.vkDestroyCommandPool, device, self._pool, None)
            timeline = vk.VkSemaphoreTypeCreateInfo(semaphoreType=vk.VK_SEMAPHORE_TYPE_TIMELINE)
            semaphore = vk.vkCreateSemaphore(device, vk.VkSemaphoreCreateInfo(pNext=timeline), None)
            stack.callback(vk.vkDestroySemaphore, device, semaphore, None)
            self._cleanup = stack.pop_all()

        self._semaphore = semaphore
        # Each submission and wait reuses these structures, as making one takes longer than either.
        self._commands, self._value = ffi.new("VkCommandBuffer[1]"), ffi.new("uint64_t[1]")
        self._signal = vk.VkTimelineSemaphoreSubmitInfo(
            signalSemaphoreValueCount=1, pSignalSemaphoreValues=self._value
        )
        self._submission = vk.VkSubmitInfo(
            pNext=self._signal, pCommandBuffers=self._commands, pSignalSemaphores=[semaphore]
        )
        self._wait = vk.VkSemaphoreWaitInfo(pSemaphores=[semaphore], pValues=self._value)

    @contextmanager
    def recording(self) -> Iterator[Handle]:
        """A new command buffer. All later work, and the host after a wait, see what it writes."""
        with doing("recording commands"):
            wishes = vk.VkCommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
            (commands,) = vk.vkAllocateCommandBuffers(self.device, wishes)
            try:
                # A program may be run again while it is pending.
                again = vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT
                vk.vkBeginCommandBuffer(commands, vk.VkCommandBufferBeginInfo(flags=again))
                yield commands
                stages = _COMPUTE | _TRANSFER
                _barrier(
                    commands, stages, stages | vk.VK_PIPELINE_STAGE_HOST_BIT, _AFTER_SUBMISSION
                )
                vk.vkEndCommandBuffer(commands)
            except BaseException:
                self.discard([commands])
                raise

    def discard(self, commands: Sequence[Handle]) -> None:
        if commands:
            vk.vkFreeCommandBuffers(self.device, self._pool, len(commands), list(commands))

    def submit(self, commands: Handle) -> int:
        """Submit, and give the number to wait for. No number repeats, even after an interrupt."""
        self._commands[0], self._value[0] = commands, next(self._numbers)
        result = vk.lib.vkQueueSubmit(self._queue, 1, ffi.addressof(self._submission), ffi.NULL)
        checked(result, "submitting commands")
        self.submitted = self._value[0]
        return self.submitted

    def submit_once(self, commands: Handle) -> int:
        """As `submit`, for commands that it then frees. It may wait for earlier ones to end."""
        self._single_use.append((self.submit(commands), commands))
        while len(self._single_use) > _MOST_SINGLE_USE:
            self.wait(self._single_use[0][0])
            self.discard([self._single_use.popleft()[1]])
        return self.submitted

    def wait(self, number: int, timeout: float | None = None) -> None:
        if number <= self._finished:
            return
        self._value[0] = number
        patience = _FOREVER if timeout is None else int(min(max(timeout, 0) * 1e9, _FOREVER / 2))
        result = vk.lib.vkWaitSemaphores(self.device, ffi.addressof(self._wait), patience)
        if result == vk.VK_TIMEOUT:
            raise DeviceTimeoutError(f"{self.hardware.name} was still busy after {timeout} s")
        checked(result, "running commands")
        # A wait on a lost device may succeed. Then this fails, or finds the count at its limit.
        result = vk.lib.vkGetSemaphoreCounterValue(self.device, self._semaphore, self._value)
        checked(
            vk.VK_ERROR_DEVICE_LOST if self._value[0] == _FOREVER else result, "running commands"
        )
        self._finished = number
        raise_messages()

    def settle(self, number: int | None = None) -> None:
        """Wait for a submission, or for all, so that what it used can be destroyed.

        A lost device is no error here, since it uses nothing.
        """
        if number is None or number > self._finished:
            vk.lib.vkQueueWaitIdle(self._queue)

    def release_all(self) -> None:
        """Ends all use of the device's memory and pipelines."""
        self.settle()
        for program in list(self.programs):
            program.close()

    def close(self) -> None:
        self._cleanup.close()


def separate(commands: Handle) -> None:
    """Records that the dispatches from here on wait for those so far, and see their writes."""
    _barrier(commands, _COMPUTE, _COMPUTE, _BETWEEN_DISPATCHES)


def _barrier(commands: Handle, before: int, after: int, memory: Handle) -> None:
    vk.lib.vkCmdPipelineBarrier(
        commands, before, after, 0, 1, ffi.addressof(memory), 0, ffi.NULL, 0, ffi.NULL
    )


def _compute_family(handle: Handle) -> int:
    """A compute queue family, without graphics if possible so that the desktop stays responsive."""
    flags = [family.queueFlags for family in vk.vkGetPhysicalDeviceQueueFamilyProperties(handle)]
    able = [index for index, each in enumerate(flags) if each & vk.VK_QUEUE_COMPUTE_BIT]
    if not able:
        raise UnavailableError("it has no compute queue")
    return min(able, key=lambda index: flags[index] & vk.VK_QUEUE_GRAPHICS_BIT)


def _create_device(hardware: Hardware, family: int) -> Handle:
    extensions, features = hardware.features.to_enable(hardware.abilities)
    queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=family, pQueuePriorities=[1.0])
    wishes = vk.VkDeviceCreateInfo(
        pNext=chain(*features), pQueueCreateInfos=[queue], ppEnabledExtensionNames=extensions
    )
    return vk.vkCreateDevice(hardware.handle, wishes, None)
