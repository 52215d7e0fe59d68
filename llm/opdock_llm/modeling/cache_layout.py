"""The shape of a model's sequence state: pools of pages, whose tables lie in equal segments.

A layout only declares tensors. The `cache` package decides which pages are in use.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from opdock import DType, Graph, InputError, State, Tensor
from opdock.dtypes import f32
from opdock_llm.modeling.rotary import Rotary

PAGE_SIZE = 64


@dataclass(frozen=True)
class KeyValues:
    """What one attention layer keeps for each position."""

    heads: int
    key_size: int
    value_size: int
    window: int | None = None
    """How many positions a query sees, its own among them. None is all of them."""
    rotary: Rotary | None = field(default=None, compare=False)
    """The RoPE of the keys, if nothing else in the model depends on a key's position."""


@dataclass(frozen=True, eq=False)
class PoolLayout(ABC):
    """Tables that are paged together, so that a page has the same index in each of them."""

    rows: Mapping[str, tuple[int, int]]
    """The shape of one cell in each table, by the table's name."""
    dtype: DType
    page_size: int
    """The cells in a page."""
    segment_pages: int = 1
    device: int = 0
    """The home of its tables, unless a split gives them others."""
    _states: dict[tuple[str, int], State] = field(default_factory=dict, init=False)

    @functools.cached_property
    def table_page_bytes(self) -> list[int]:
        """The bytes of a page in each table."""
        return [self.dtype.nbytes(self.page_size * a * b) for a, b in self.rows.values()]

    @functools.cached_property
    def page_bytes(self) -> int:
        return max(1, sum(self.table_page_bytes))

    def segments_for(self, pages: int) -> int:
        return max(1, -(-pages // self.segment_pages))

    def segment(self, name: str, index: int) -> State:
        """One segment of a table. Every graph gets the same object, and so the same memory."""
        if (name, index) not in self._states:
            shape = self._segment_shape(name)
            self._states[name, index] = State(name, self.dtype, shape, device=self.device)
        return self._states[name, index]

    def table(self, graph: Graph, name: str, segments: int) -> list[Tensor]:
        """The first segments of a table, each as `[cells, *row]`."""
        return [graph.tensor(self.segment(name, index)) for index in range(segments)]

    @abstractmethod
    def peak(self, length: int) -> int:
        """The most pages that one sequence holds on its way to `length`, in its shortest steps."""

    @abstractmethod
    def _segment_shape(self, name: str) -> tuple[int, ...]: ...


@dataclass(frozen=True, eq=False, kw_only=True)
class KeyValueLayout(PoolLayout):
    """The keys and values of the layers that have the same `window`."""

    window: int | None
    kept: int | None
    """How many earlier positions a sequence keeps between steps. None is all of them."""
    largest_step: int
    """The most tokens that a sequence may have to add at once."""
    rotaries: Mapping[str, Rotary]
    """The RoPE of each table of keys that has one."""

    @property
    def can_shift(self) -> bool:
        """Whether the keys of every layer can be turned to other positions."""
        return 2 * len(self.rotaries.keys() & self.rows.keys()) == len(self.rows)

    def first_page(self, length: int) -> int:
        """The number of the first page that a sequence of `length` tokens keeps."""
        return 0 if self.kept is None else max(0, length - self.kept) // self.page_size

    def peak(self, length: int) -> int:
        whole = -(-length // self.page_size)
        if self.kept is None:
            return whole
        return min(whole, -(-(self.kept + self.largest_step - 1) // self.page_size) + 1)

    def table(self, graph: Graph, name: str, segments: int) -> list[Tensor]:
        return [x.transpose(1, 0, 2) for x in super().table(graph, name, segments)]

    def _segment_shape(self, name: str) -> tuple[int, ...]:
        # Heads come first in memory, so that one head's page is one run of bytes.
        heads, size = self.rows[name]
        return heads, self.segment_pages * self.page_size, size


class RecurrentLayout(PoolLayout):
    """One page is all of a sequence's recurrent state."""

    def peak(self, length: int) -> int:
        return 1

    def _segment_shape(self, name: str) -> tuple[int, ...]:
        return self.segment_pages, *self.rows[name]


@dataclass(frozen=True, eq=False)
class CacheLayout:
    """All of a model's pools: one for each size of window, and one for recurrent state."""

    pools: tuple[PoolLayout, ...]
    page_size: int

    @classmethod
    def of(
        cls,
        caches: Mapping[int, KeyValues],
        recurrences: Mapping[str, tuple[int, int]],
        dtype: DType,
        page_size: int,
        *,
        context: int,
        largest_step: int = 1,
        beyond_window: int = 0,
    ) -> CacheLayout:
        """Sliding layers keep `beyond_window` more positions than they need themselves."""
        rows: dict[int | None, dict[str, tuple[int, int]]] = {}
        for layer, cache in caches.items():
            if cache.key_size % dtype.block or cache.value_size % dtype.block:
                raise InputError(
                    f"a {dtype} KV cache needs heads in multiples of {dtype.block} values, "
                    f"and this model's are of {cache.key_size}; an f16 cache takes any size"
                )
            # A window that the context cannot pass is full attention, which needs no checkpoints.
            # But an image's tokens may see each other in the sliding layers alone.
            slides = cache.window and (cache.window < context or largest_step > 1)
            shapes = (cache.heads, cache.key_size), (cache.heads, cache.value_size)
            tables = rows.setdefault(cache.window if slides else None, {})
            tables.update(zip(table_names(layer), shapes, strict=True))
        rotaries = {table_names(at)[0]: x.rotary for at, x in caches.items() if x.rotary}
        paged = functools.partial(KeyValueLayout, largest_step=largest_step, rotaries=rotaries)
        pools: list[PoolLayout] = [
            paged(x, dtype, page_size, window=window, kept=window and window - 1 + beyond_window)
            for window, x in rows.items()
        ]
        if recurrences:
            pools.append(RecurrentLayout(recurrences, f32, page_size=1))
        return cls(tuple(pools), page_size)

    @functools.cached_property
    def paged(self) -> list[KeyValueLayout]:
        """The pools of keys and values."""
        return [pool for pool in self.pools if isinstance(pool, KeyValueLayout)]

    @functools.cached_property
    def recurrent(self) -> RecurrentLayout | None:
        return next((pool for pool in self.pools if isinstance(pool, RecurrentLayout)), None)

    @functools.cached_property
    def checkpointed(self) -> list[PoolLayout]:
        """The pools that can resume only at a checkpoint: all but that of full attention."""
        return [x for x in self.pools if not isinstance(x, KeyValueLayout) or x.window]

    def pool_of(self, layer: int) -> KeyValueLayout:
        keys, _ = table_names(layer)
        return next(pool for pool in self.paged if keys in pool.rows)

    def with_segments(self, pages: Callable[[PoolLayout], int]) -> CacheLayout:
        """The same pools, each in segments of this many pages."""
        pools = tuple(replace(pool, segment_pages=pages(pool)) for pool in self.pools)
        return replace(self, pools=pools)

    def with_devices(self, devices: Iterable[int]) -> CacheLayout:
        """The same pools, with a home for each."""
        pools = (replace(pool, device=at) for pool, at in zip(self.pools, devices, strict=True))
        return replace(self, pools=tuple(pools))


def table_names(layer: int) -> tuple[str, str]:
    return f"the keys of layer {layer}", f"the values of layer {layer}"
