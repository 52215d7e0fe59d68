"""Programs, which are recorded once and then only submitted, unless they are very long."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from opdock import DeviceError
from opdock.backend import Fence, Program
from opdock_vulkan.api import Handle, doing, ffi, vk
from opdock_vulkan.binding import Binder, Bound, Range
from opdock_vulkan.buffers import Store
from opdock_vulkan.context import Context, separate
from opdock_vulkan.instance import raise_messages
from opdock_vulkan.memory import Region
from opdock_vulkan.ordering import Part, submissions, waves
from opdock_vulkan.pipelines import COMPUTE, SLICE_BYTES, STORAGE, Pipelines
from opdock_vulkan.planning.dispatch import Dispatch, ceil_div
from opdock_vulkan.spirv import BINDINGS

_BIND_POINT = vk.VK_PIPELINE_BIND_POINT_COMPUTE

Recorder = Callable[[Handle, Sequence[Part]], None]
"""Records consecutive parts in a command buffer, with the barriers between them."""


class Submitted(Fence):
    def __init__(self, context: Context, number: int) -> None:
        self._context, self._number = context, number

    def wait(self, timeout: float | None = None) -> None:
        self._context.wait(self._number, timeout)


class VulkanProgram(Program):
    """A program in one command buffer, or in several if one would run long enough to time out."""

    _most_kept = 128
    """A program of more submissions is recorded as it runs. On RADV each would hold 80 KiB."""

    def __init__(
        self, dispatches: Sequence[Dispatch], context: Context, store: Store, pipelines: Pipelines
    ) -> None:
        self._context, self._pipelines = context, pipelines
        self._commands: list[Handle] = []
        self._record_anew: Callable[[], Iterator[Handle]] = functools.partial(iter, ())
        self._last_run = 0
        self._cleanup: ExitStack | None = None
        binder = Binder(store, context.hardware)
        ordered = self._waves([binder.bind(dispatch) for dispatch in dispatches])
        with ExitStack() as stack:
            if ordered:
                arguments = store.allocate(binder.size, "arguments")
                stack.callback(arguments.close)
                region = arguments.region
                data = binder.arguments(region.block.address + region.start)
                arguments.write(0, np.frombuffer(data, np.uint8))
                sets = self._describe([x for wave in ordered for x in wave], region, stack)
                stack.callback(context.discard, self._commands)
                self._record(ordered, sets, stack)
            raise_messages()
            context.programs.add(self)
            stack.callback(context.programs.remove, self)
            self._cleanup = stack.pop_all()

    def run(self) -> Fence:
        if self._cleanup is None:
            raise DeviceError("a program was run after it was closed")
        for commands in self._commands:
            self._last_run = self._context.submit(commands)
        for commands in self._record_anew():
            self._last_run = self._context.submit_once(commands)
        return Submitted(self._context, self._context.submitted)

    def close(self) -> None:
        cleanup, self._cleanup = self._cleanup, None
        if cleanup:
            self._context.settle(self._last_run)
            cleanup.close()

    def _waves(self, bound: Sequence[Bound]) -> list[list[Bound]]:
        return waves(bound)

    def _describe(self, bound: Sequence[Bound], arguments: Region, stack: ExitStack) -> Handle:
        """A descriptor set for each dispatch."""
        device, count = self._context.device, len(bound)
        sizes = [vk.VkDescriptorPoolSize(STORAGE, count * BINDINGS)]
        with doing("binding buffers"):
            wishes = vk.VkDescriptorPoolCreateInfo(maxSets=count, pPoolSizes=sizes)
            pool = vk.vkCreateDescriptorPool(device, wishes, None)
            stack.callback(vk.vkDestroyDescriptorPool, device, pool, None)
            layouts = [self._pipelines.set_layout] * count
            sets = vk.vkAllocateDescriptorSets(
                device, vk.VkDescriptorSetAllocateInfo(descriptorPool=pool, pSetLayouts=layouts)
            )

        places, ranges = [], []
        for handle, each in zip(sets, bound, strict=True):
            start = arguments.start
            own = Range(arguments.block, start + each.arguments.start, start + each.arguments.stop)
            # A descriptor must be valid even if nothing is read through it.
            for binding, memory in {0: own, **each.descriptors}.items():
                block, start, stop = memory or own
                places.append((handle, binding, 0, 1, STORAGE))
                ranges.append((block.buffer, start, stop - start))
        buffers = ffi.new("VkDescriptorBufferInfo[]", ranges)
        head = vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET, ffi.NULL
        writes = [(*head, *place, ffi.NULL, buffers + at) for at, place in enumerate(places)]
        vk.lib.vkUpdateDescriptorSets(
            device, len(writes), ffi.new("VkWriteDescriptorSet[]", writes), 0, ffi.NULL
        )
        return sets

    def _record(self, ordered: Sequence[Sequence[Bound]], sets: Handle, stack: ExitStack) -> None:
        hardware = self._context.hardware
        numbered = [(at, each.dispatch) for at, wave in enumerate(ordered) for each in wave]
        across, down, _ = hardware.limits.maxComputeWorkGroupCount
        work, units = hardware.abilities.submission_work, hardware.abilities.compute_units
        sizes = [(dispatch.groups, dispatch.work) for _, dispatch in numbered]
        cuts = functools.partial(submissions, sizes, work, across * down, units)

        def record(commands: Handle, parts: Sequence[Part]) -> None:
            last_wave = numbered[parts[0].dispatch][0]
            for index, groups in parts:
                wave, dispatch = numbered[index]
                if wave != last_wave:
                    separate(commands)
                last_wave = wave
                self._dispatch(commands, dispatch, sets + index, groups, across)

        def record_each() -> Iterator[Handle]:
            for parts in cuts():
                with self._context.recording() as commands:
                    self._fill(commands, parts, record, stack)
                yield commands

        if any(itertools.islice(cuts(), self._most_kept, None)):
            for _, dispatch in numbered:
                self._pipelines[dispatch.kernel]  # No run should wait for a compiler.
            self._record_anew = record_each
        else:
            self._commands.extend(record_each())

    def _fill(
        self, commands: Handle, parts: Sequence[Part], record: Recorder, stack: ExitStack
    ) -> None:
        """Record one submission. `stack` is closed with the program."""
        record(commands, parts)

    def _dispatch(
        self, commands: Handle, dispatch: Dispatch, descriptors: Handle, groups: range, across: int
    ) -> None:
        layout, rows = self._pipelines.layout, ceil_div(len(groups), across)
        vk.lib.vkCmdBindPipeline(commands, _BIND_POINT, self._pipelines[dispatch.kernel])
        vk.lib.vkCmdBindDescriptorSets(
            commands, _BIND_POINT, layout, 0, 1, descriptors, 0, ffi.NULL
        )
        ends = ffi.new("uint32_t[]", [groups.start, groups.stop])
        vk.lib.vkCmdPushConstants(commands, layout, COMPUTE, 0, SLICE_BYTES, ends)
        vk.lib.vkCmdDispatch(commands, ceil_div(len(groups), rows), rows, 1)
