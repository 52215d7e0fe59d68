"""Moving the cells of pages: within a pool, out to host memory, and back."""

from collections import abc

import numpy as np

from opdock import Graph, Plan, Run, Scheduler, Tensor, ops
from opdock.backend import Array
from opdock.dtypes import f32, i32
from opdock_llm.cache.pools import Cells, Copy, KeyValuePool, Page, Pool


class PageMover:
    """Cells travel as f32, from which every type of cache gets its own bits back."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._max_buffer = min(device.info.max_buffer for device in scheduler.devices)

    def prepare(self, pool: Pool, *, spills: bool) -> None:
        """Build the plan that copies a page, and if pages spill, those that read and write one."""
        for move in (_copy, _read, _write) if spills else (_copy,):
            self._plan(move, pool)

    def copy(self, pool: Pool, copies: abc.Sequence[Copy]) -> abc.Iterator[Run]:
        for source, target, count in copies:
            for _, ids in self._stretches(pool, count, source, target):
                yield self._plan(_copy, pool).submit({"ids": ids})

    def shift(
        self, pool: KeyValuePool, sources: Array, targets: Array, distance: int
    ) -> abc.Iterator[Run]:
        """Copy cells, and turn their keys as RoPE would for so many positions more."""
        stride, rotaries = self._stride(pool), pool.layout.rotaries
        names = {x: f"angles {at}" for at, x in enumerate(dict.fromkeys(rotaries.values()))}
        turns = {name: rotary.turn(distance).repeat(stride, 0) for rotary, name in names.items()}

        def build() -> Graph:
            graph = Graph()
            ids = graph.input("ids", i32, (2, stride))
            angles = {x: graph.input(name, f32, turns[name].shape) for x, name in names.items()}
            for name in pool.layout.rows:
                table = pool.layout.table(graph, name, pool.segments)
                rows = ops.gather_rows(table, ids[0])
                if rotary := rotaries.get(name):
                    cosines, sines = angles[rotary][:, 0], angles[rotary][:, 1]
                    rows = ops.rope(rows, cosines, sines, pairs=rotary.pairs)
                ops.scatter_rows(table, ids[1], rows)
            return graph

        plan = self._scheduler.plan(("shift", pool, pool.segments), build)
        ids = np.pad([sources, targets], [(0, 0), (0, -len(sources) % stride)], constant_values=-1)
        for start in range(0, len(sources), stride):
            yield plan.submit({"ids": ids[:, start : start + stride], **turns})

    def read(self, pool: Pool, page: Page) -> Cells:
        cells: Cells = {name: [] for name in pool.layout.rows}
        for count, ids in self._stretches(pool, page.filled, page.index, page.index):
            for name, values in self._plan(_read, pool).run({"ids": ids}).items():
                with np.errstate(all="ignore"):  # A cell may be claimed and never written.
                    cells[name].append(pool.layout.dtype.encode(values[:count]).copy())
        return cells

    def write(self, pool: Pool, page: Page, cells: Cells) -> abc.Iterator[Run]:
        stride, stretches = self._stride(pool), self._stretches(pool, page.filled, 0, page.index)
        for at, (count, ids) in enumerate(stretches):
            inputs = {
                name: np.zeros((stride, *row), np.float32) for name, row in pool.layout.rows.items()
            }
            for name, values in inputs.items():
                with np.errstate(all="ignore"):
                    values[:count] = pool.layout.dtype.decode(cells[name][at])
            yield self._plan(_write, pool).submit({"ids": ids, **inputs})

    def _stride(self, pool: Pool) -> int:
        """The cells that one run moves."""
        widest = max(1, *(f32.nbytes(a * b) for a, b in pool.layout.rows.values()))
        return max(1, min(pool.layout.page_size, self._max_buffer // widest))

    def _stretches(
        self, pool: Pool, count: int, source: int, target: int
    ) -> abc.Iterator[tuple[int, Array]]:
        """For each run, how many cells it moves, and their `[2, stride]` sources and targets."""
        stride = self._stride(pool)
        for start in range(0, count, stride):
            within = np.arange(start, start + stride)
            ids = np.array([[source], [target]]) * pool.layout.page_size + within
            yield min(stride, count - start), np.where(within < count, ids, -1)

    def _plan(self, move: abc.Callable[[str, list[Tensor], Tensor], None], pool: Pool) -> Plan:
        def build() -> Graph:
            graph = Graph()
            ids = graph.input("ids", i32, (2, self._stride(pool)))
            for name in pool.layout.rows:
                move(name, pool.layout.table(graph, name, pool.segments), ids)
            return graph

        return self._scheduler.plan((move, pool, pool.segments), build)


def _copy(name: str, table: list[Tensor], ids: Tensor) -> None:
    ops.scatter_rows(table, ids[1], ops.gather_rows(table, ids[0]))


def _read(name: str, table: list[Tensor], ids: Tensor) -> None:
    ids.graph.output(name, ops.gather_rows(table, ids[0]))


def _write(name: str, table: list[Tensor], ids: Tensor) -> None:
    rows = ids.graph.input(name, f32, (ids.shape[1], *table[0].shape[1:]))
    ops.scatter_rows(table, ids[1], rows)
