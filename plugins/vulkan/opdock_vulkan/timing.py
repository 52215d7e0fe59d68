"""Programs that time their steps with timestamp queries."""

import itertools
import sys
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
from opdock_vulkan.planning.dispatch import Unit
from opdock_vulkan.program import Recorder, VulkanProgram

_WHEN_ALL_IS_DONE = vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT


class TimedVulkanProgram(VulkanProgram, TimedProgram):
    """Keeps the units in order, with a timestamp and a barrier after each.

    Vulkan orders timestamps only within a submission. So each submission starts with one of its
    own, and the time between two submissions is left out.
    """

    _most_kept = sys.maxsize  # Each submission has queries of its own.

    def __init__(
        self,
        units: Sequence[Unit],
        context: Context,
        store: Store,
        pipelines: Pipelines,
    ) -> None:
        self._steps = [unit.steps for unit in units]
        self._counts = [len(unit.dispatches) for unit in units]
        self._unit_of = [at for at, unit in enumerate(units) for _ in unit.dispatches]
        self._pools: list[tuple[Handle, list[int]]] = []
        """Each submission's queries, and the unit that ends at each but the first."""
        super().__init__([x for unit in units for x in unit.dispatches], context, store, pipelines)

    def timings(self) -> Sequence[Timing]:
        if self._cleanup is None:
            raise DeviceError("a program's timings were read after it was closed")
        context, ticks = self._context, [0] * len(self._counts)
        for pool, units in self._pools:
            stamps = ffi.new("uint64_t[]", len(units) + 1)
            size, stride, wide = (
                ffi.sizeof(stamps),
                ffi.sizeof("uint64_t"),
                vk.VK_QUERY_RESULT_64_BIT,
            )
            result = vk.lib.vkGetQueryPoolResults(
                context.device, pool, 0, len(stamps), size, stamps, stride, wide
            )
            checked(result, "reading timestamps")
            for unit, (before, after) in zip(units, itertools.pairwise(stamps), strict=True):
                ticks[unit] += (after - before) % (1 << context.timestamp_bits)  # It may wrap.
        period = context.hardware.limits.timestampPeriod * 1e-9
        ends = itertools.pairwise(period * x for x in itertools.accumulate(ticks, initial=0))
        return [Timing(steps, *span) for steps, span in zip(self._steps, ends, strict=True)]

    def _waves(self, bound: Sequence[Bound]) -> list[list[Bound]]:
        edges = itertools.pairwise(itertools.accumulate(self._counts, initial=0))
        return [wave for start, stop in edges for wave in waves(bound[start:stop])]

    def _fill(
        self, commands: Handle, parts: Sequence[Part], record: Recorder, stack: ExitStack
    ) -> None:
        runs = itertools.groupby(parts, lambda part: self._unit_of[part.dispatch])
        by_unit, device = {unit: list(own) for unit, own in runs}, self._context.device
        count = len(by_unit) + 1
        wishes = vk.VkQueryPoolCreateInfo(queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=count)
        pool = vk.vkCreateQueryPool(device, wishes, None)
        stack.callback(vk.vkDestroyQueryPool, device, pool, None)
        self._pools.append((pool, list(by_unit)))
        vk.lib.vkCmdResetQueryPool(commands, pool, 0, count)
        vk.lib.vkCmdWriteTimestamp(commands, _WHEN_ALL_IS_DONE, pool, 0)
        for query, own in enumerate(by_unit.values(), 1):
            record(commands, own)
            vk.lib.vkCmdWriteTimestamp(commands, _WHEN_ALL_IS_DONE, pool, query)
            separate(commands)
