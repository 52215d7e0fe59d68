"""ggml's devices: their order, their descriptions and their limits."""

import ctypes
import functools
import itertools
from contextlib import closing
from typing import Literal

from opdock import UnavailableError, dtypes
from opdock.backend import DeviceInfo, host_memory
from opdock_ggml import prototypes
from opdock_ggml.library import HOST_ALIGNMENT, Context, Library, load, text

_ORDER = prototypes.GPU, prototypes.INTEGRATED_GPU, prototypes.CPU, prototypes.ACCELERATOR
"""An accelerator, such as BLAS, has only large matmuls, so it comes after the CPU."""
_LEAST_BUFFER = 16 << 20
_PRIORITY = -10
"""A plugin that was written for a GPU is preferred to ggml's backend for it."""


class Adapter:
    """One of ggml's devices, which may be opened any number of times."""

    def __init__(self, library: Library, index: int, handle: int) -> None:
        self.library, self.name, self.handle = library, f"ggml:{index}", handle
        self.registry: int = library.ggml_backend_dev_backend_reg(handle)
        self.backend = text(library.ggml_backend_reg_name(self.registry))
        """ggml's name for its backend, such as `CPU` or `Vulkan`."""
        self.buffer_type: int = library.ggml_backend_dev_buffer_type(handle)
        self.on_host = self.backend in ("CPU", "BLAS")
        """Whether it computes on the host's memory, at any address."""
        self.plain_blocks = self.on_host or self.backend == "Vulkan"
        """Whether it is known to store blocks as GGUF does. Some backends pad or reorder them."""
        self._hardware = text(library.ggml_backend_dev_description(handle))
        self.is_lavapipe = "llvmpipe" in self._hardware
        self.freed_buffers = 0
        own = library.ggml_backend_buft_get_alignment(self.buffer_type)
        self.alignment: int = max(own, HOST_ALIGNMENT)

    def supports(self, node: int) -> bool:
        return bool(self.library.ggml_backend_dev_supports_op(self.handle, node))

    def size_of(self, tensor: int) -> int:
        """The bytes that a tensor needs. Some backends keep padding or scratch after its values."""
        return int(self.library.ggml_backend_buft_get_alloc_size(self.buffer_type, tensor))

    def info(self) -> DeviceInfo:
        library, (total, free) = self.library, self._memory()
        own_name = text(library.ggml_backend_dev_name(self.handle))
        type_ = library.ggml_backend_dev_type(self.handle)
        kind: Literal["gpu", "integrated", "software"] = "integrated"
        if self.on_host or self.is_lavapipe or "SwiftShader" in self._hardware:
            kind = "software"
        elif type_ == prototypes.GPU:
            kind = "gpu"
        return DeviceInfo(
            name=self.name,
            description=f"ggml's {own_name} on {self._hardware}",
            driver=f"ggml {library.version_name}, commit {text(library.ggml_commit())}",
            features=self._features(),
            kind=kind,
            priority=_PRIORITY,
            total_memory=total,
            free_memory=free if kind == "gpu" else min(free, host_memory()[1]),
            shares_host_memory=kind != "gpu",
            max_buffer=min(self._largest_tensor, total),
            alignment=self.alignment,
            accelerator=True,
            fixed_pools=True,
        )

    def _memory(self) -> tuple[int, int]:
        """Total and free bytes. ggml calls all of the host's free, and some devices report none."""
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self.library.ggml_backend_dev_memory(self.handle, ctypes.byref(free), ctypes.byref(total))
        return host_memory() if self.on_host or not total.value else (total.value, free.value)

    @functools.cached_property
    def _largest_tensor(self) -> int:
        """A buffer may be larger than a kernel can address, which only `supports_op` tells."""
        library = self.library
        largest: int = min(library.ggml_backend_buft_get_max_size(self.buffer_type), 1 << 48)
        with closing(Context(library)) as context:

            def adds(size: int) -> bool:
                x = context.tensor(dtypes.f32.id, (1024, size // dtypes.f32.nbytes(1024)))
                return self.supports(library.ggml_add(context.with_room(), x, x))

            powers = (1 << bit for bit in reversed(range(largest.bit_length())))
            sizes = [largest, *(size for size in powers if size >= _LEAST_BUFFER)]
            return next(filter(adds, sizes), largest)

    def _features(self) -> str:
        if not (get := self.library.procedure(self.registry, "ggml_backend_get_features")):
            return ""
        entries = map(get(self.registry).__getitem__, itertools.count())
        features = itertools.takewhile(lambda each: each.name, entries)
        return " ".join(f"{text(each.name)}={text(each.value)}" for each in features)


@functools.cache
def found(folder: str) -> list[Adapter]:
    library = load(folder)
    handles = list(map(library.ggml_backend_dev_get, range(library.ggml_backend_dev_count())))
    ordered = [x for type_ in _ORDER for x in handles if library.ggml_backend_dev_type(x) == type_]
    if not ordered:
        raise UnavailableError(f"the ggml in {folder} has no backend that loads")
    return [Adapter(library, index, handle) for index, handle in enumerate(ordered)]
