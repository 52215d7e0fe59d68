"""A copy within a device by its driver, which owes nothing to the kernels that it is held to."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager

import numpy as np

from opdock.backend import DeviceInfo

Copy = Callable[[int], None]
"""Copies so many times, and waits."""


def driver_copy(info: DeviceInfo, size: int) -> AbstractContextManager[Copy] | None:
    match info.name.partition(":"):
        case "cuda" | "hip", _, index:
            return _cupy(int(index), size)
        case "vulkan", _, index:
            return _vulkan(int(index), size)
        case "opencl", _, index:
            return _opencl(int(index), size)
        case "cpu" | "reference", _, _:
            return _host(size)
    return None


@contextmanager
def _cupy(index: int, size: int) -> Iterator[Copy]:
    from cupy.cuda import Stream, runtime

    def copy(times: int) -> None:
        for _ in range(times):
            runtime.memcpyAsync(target, source, size, runtime.memcpyDeviceToDevice, stream.ptr)
        stream.synchronize()

    def allocate() -> int:
        address: int = runtime.malloc(size)
        stack.callback(runtime.free, address)
        return address

    runtime.setDevice(index)
    with ExitStack() as stack:
        source, target, stream = allocate(), allocate(), Stream(non_blocking=True)
        yield copy


@contextmanager
def _vulkan(index: int, size: int) -> Iterator[Copy]:
    from opdock_vulkan.api import vk
    from opdock_vulkan.context import Context
    from opdock_vulkan.hardware import usable
    from opdock_vulkan.memory import Allocator

    def copy(times: int) -> None:
        context.wait(max(context.submit(commands) for _ in range(times)))

    with closing(Context(usable()[index])) as context, closing(Allocator(context)) as allocator:
        source, target = (allocator.allocate(size, "state") for _ in range(2))
        with context.recording() as commands:
            whole = vk.VkBufferCopy(source.start, target.start, size)
            vk.vkCmdCopyBuffer(commands, source.block.buffer, target.block.buffer, 1, [whole])
        yield copy


@contextmanager
def _opencl(index: int, size: int) -> Iterator[Copy]:
    import pyopencl as cl

    from opdock_opencl import adapters

    def copy(times: int) -> None:
        for _ in range(times):
            cl.enqueue_copy(queue, target, source)
        queue.finish()

    context, data = adapters.found()[index].compiler.context, np.ones(size, np.uint8)
    source, target = (
        cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=data) for _ in range(2)
    )
    queue = cl.CommandQueue(context)
    yield copy


@contextmanager
def _host(size: int) -> Iterator[Copy]:
    def copy(times: int) -> None:
        for _ in range(times):
            np.copyto(target, source)

    source, target = np.ones((2, size), np.uint8)
    yield copy
