"""Programs that time their steps with timestamp queries."""

import itertools
from collections.abc import Sequence
from contextlib import ExitStack

from opdock import DeviceError
from opdock.backend import TimedProgram, Timing
from opdock_vulkan.api import Handle, checked, ffi, vk
from opdock_vulkan.binding import Bound
from opdock_vulkan.buffers import Store
from opdock_vulkan.context import Context, separate
from opdock_vulkan.ordering import Part, waves
from opdock_vulkan.pipelines import Pipelines
from opdock_vulkan.planning.dispatch import Dispatch
from opdock_vulkan.program import Recorder, VulkanProgram

_WHEN_ALL_IS_DONE = vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT


class TimedVulkanProgram(VulkanProgram, TimedProgram):
    """Keeps the steps in order, with a timestamp and a barrier after each.

    Vulkan orders timestamps only within a submission. So each submission starts with one of its
    own, and the time between two submissions is left out.
    """

    def __init__(
        self,
        by_step: Sequence[Sequence[Dispatch]],
        context: Context,
        store: Store,
        pipelines: Pipelines,
    ) -> None:
        self._counts = [len(each) for each in by_step]
        self._step_of = [step for step, each in enumerate(by_step) for _ in each]
        self._pools: list[tuple[Handle, list[int]]] = []
        """Each submission's queries, and the step that ends at each but the first."""
        super().__init__([x for each in by_step for x in each], context, store, pipelines)

    def timings(self) -> Sequence[Timing]:
        if self._cleanup is None:
            raise DeviceError("a program's timings were read after it was closed")
        context, ticks = self._context, [0] * len(self._counts)
        for pool, steps in self._pools:
            stamps = ffi.new("uint64_t[]", len(steps) + 1)
            size, stride, wide = (
                ffi.sizeof(stamps),
                ffi.sizeof("uint64_t"),
                vk.VK_QUERY_RESULT_64_BIT,
            )
            result = vk.lib.vkGetQueryPoolResults(
                context.device, pool, 0, len(stamps), size, stamps, stride, wide
            )
            checked(result, "reading timestamps")
            for step, (before, after) in zip(steps, itertools.pairwise(stamps), strict=True):
                ticks[step] += (after - before) % (1 << context.timestamp_bits)  # It may wrap.
        period = context.hardware.limits.timestampPeriod * 1e-9
        ends = itertools.pairwise(period * x for x in itertools.accumulate(ticks, initial=0))
        return [Timing((step,), start, stop) for step, (start, stop) in enumerate(ends)]

    def _waves(self, bound: Sequence[Bound]) -> list[list[Bound]]:
        edges = itertools.pairwise(itertools.accumulate(self._counts, initial=0))
        return [wave for start, stop in edges for wave in waves(bound[start:stop])]

    def _fill(
        self, commands: Handle, parts: Sequence[Part], record: Recorder, stack: ExitStack
    ) -> None:
        runs = itertools.groupby(parts, lambda part: self._step_of[part.dispatch])
        by_step, device = {step: list(own) for step, own in runs}, self._context.device
        count = len(by_step) + 1
        wishes = vk.VkQueryPoolCreateInfo(queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=count)
        pool = vk.vkCreateQueryPool(device, wishes, None)
        stack.callback(vk.vkDestroyQueryPool, device, pool, None)
        self._pools.append((pool, list(by_step)))
        vk.lib.vkCmdResetQueryPool(commands, pool, 0, count)
        vk.lib.vkCmdWriteTimestamp(commands, _WHEN_ALL_IS_DONE, pool, 0)
        for query, own in enumerate(by_step.values(), 1):
            record(commands, own)
            vk.lib.vkCmdWriteTimestamp(commands, _WHEN_ALL_IS_DONE, pool, query)
            separate(commands)
