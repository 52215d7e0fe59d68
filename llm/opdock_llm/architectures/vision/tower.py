"""The graphs of a vision encoder, cut into stages, and the state that they share.

A stage takes a chunk of one tile's patches from one layer's attention up to the next one's. So the
plans and their scratch do not depend on an image's size, and the engine's steps go on between them.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opdock import DType, Graph, State, Tensor, ops
from opdock.backend import Array
from opdock.dtypes import f16, f32, i32
from opdock_llm.architectures.vision.encoder import Encoder
from opdock_llm.modeling.batch import power_of_two
from opdock_llm.modeling.images import Image

_PAGE = 64


class Run(NamedTuple):
    """One stage, on a chunk of one tile's patches."""

    stage: int
    tile: Array
    start: int = 0
    """The chunk's first patch."""
    first_row: int = 0
    """Where the tile's tokens go in the table of embeddings."""
    newline_row: int = 0


class Tower:
    """An encoder's graphs and state. `embeddings` holds one image's result for the text model."""

    def __init__(
        self, encoder: Encoder, kv_type: DType, context: int, max_buffer: int, device: int = 0
    ) -> None:
        """Its state lies on `device`, in buffers of up to `max_buffer`."""
        self.encoder, self._max_buffer, self._device = encoder, max_buffer, device
        self.max_tokens = min(encoder.max_tokens, context + encoder.dropped)
        """The most tokens in one tile."""
        self.max_patches = patches = self.max_tokens * encoder.merge**2
        self.stages = range(len(encoder.blocks) + 1)
        rows = self.max_tokens * encoder.max_tiles + bool(encoder.newline)
        self.embeddings = self._table("image embeddings", f32, rows, encoder.output_width)
        self._features = {
            stage: self._table("image features", f32, patches, encoder.width)
            for stage in encoder.features
            if stage != self.stages[-1]
        }
        self._stream: list[State] = []
        self._caches: list[list[State]] = []
        """The keys and values of the even layers, and then those of the odd ones."""
        if encoder.blocks:
            _, heads, size = encoder.heads
            dtype = f32 if kv_type is f32 else f16
            self._stream = self._table("image patches", f32, patches, encoder.width)
            names = ["image keys", "image values"] * min(2, len(encoder.blocks))
            self._caches = [self._table(name, dtype, patches, heads, size) for name in names]

    @property
    def largest_step(self) -> int:
        """The most tokens that a step of the text model may have to take at once."""
        return self.max_tokens if self.encoder.style.bidirectional else 1

    @property
    def states(self) -> list[State]:
        tables = self.embeddings, self._stream, *self._caches, *self._features.values()
        return [segment for table in tables for segment in table]

    def patches_in(self, tile: Array) -> int:
        return self.encoder.tokens_in(tile.shape) * self.encoder.merge**2

    def runs(self, image: Image, chunk: int) -> Iterator[Run]:
        """The runs that encode an image, in order. Its tiles take turns in the same tables."""
        counts = [self.encoder.tokens_in(tile.shape) for tile in image._tiles]
        for at, tile in enumerate(image._tiles):
            rows = sum(counts[:at]), sum(counts)
            for stage in self.stages:
                starts = range(0, self.patches_in(tile), chunk)
                yield from (Run(stage, tile, start, *rows) for start in starts)

    def inputs(self, run: Run, chunk: int) -> dict[str, Array]:
        encoder, square = self.encoder, self.encoder.merge**2
        numbers, count = np.arange(run.start, run.start + chunk), self.patches_in(run.tile)
        live, (height, width, _) = numbers < count, run.tile.shape
        grid = height // encoder.patch, width // encoder.patch
        cells = encoder.cells(grid, numbers * live)  # Padding repeats a patch, and is not stored.
        # Each patch's row, and its (sequence, start, stop) for attention.
        rows = np.stack([np.where(live, numbers, -1), 0 * live, 0 * live, count * live], axis=1)
        tokens = np.where(live, run.first_row + numbers // square, -1)[::square]
        inputs = {"rows": rows, "tokens": tokens}
        if encoder.frequencies.size:
            angles = encoder.angles(cells)
            inputs["angles"] = np.stack([np.cos(angles), np.sin(angles)], axis=1)
        if run.stage == 0:
            inputs |= encoder.position_inputs(cells, grid)
            inputs["patches"] = encoder.patches(run.tile, grid, cells)
        if encoder.newline:
            inputs["newline"] = np.array([run.newline_row])
        return inputs

    def graph(self, stage: int, chunk: int, columns: int) -> Graph:
        """The graph of a stage, whose attention has a page table of `columns`."""
        encoder, graph, side = self.encoder, Graph(), self.encoder.side
        sample = Run(stage, np.zeros((side, side, 3), np.uint8))
        given = {
            name: graph.input(name, i32 if values.dtype.kind == "i" else f32, values.shape)
            for name, values in self.inputs(sample, chunk).items()
        }
        rows, stream = given["rows"][:, 0], [*map(graph.tensor, self._stream)]

        def cache(layer: int) -> list[list[Tensor]]:
            tables = self._caches[layer % 2 * 2 :][:2]
            return [[graph.tensor(x).transpose(1, 0, 2) for x in table] for table in tables]

        if stage == 0:
            x = encoder.embed(given["patches"], encoder.positions(given))
        else:
            block, x = encoder.blocks[stage - 1], ops.gather_rows(stream, rows)
            q, (keys, values) = block.queries(x, given), cache(stage - 1)
            pages, spans = graph.arange(columns)[None], given["rows"][:, 1:]
            mixed = ops.attention(
                keys, values, q, pages, spans, page_size=_PAGE, scale=encoder.scale
            )
            x = block(x, mixed.reshape(chunk, -1))
        if stage in self._features:
            ops.scatter_rows([*map(graph.tensor, self._features[stage])], rows, x)
        if stage == len(encoder.blocks):
            table = [*map(graph.tensor, self.embeddings)]
            ops.scatter_rows(table, given["tokens"], encoder.project(self._with_features(x, rows)))
            if encoder.newline:
                ops.scatter_rows(table, given["newline"], graph.tensor(encoder.newline))
        else:
            made = encoder.blocks[stage].keys_and_values(x, given)
            for table, each in zip([stream, *cache(stage)], [x, *made], strict=True):
                ops.scatter_rows(table, rows, each)
        return graph

    def _table(self, name: str, dtype: DType, rows: int, *row: int) -> list[State]:
        """Segments of whole pages that each fit a buffer. Heads come first, as in the KV cache."""
        rows = -(-rows // _PAGE) * _PAGE
        most = max(1, self._max_buffer // dtype.nbytes(_PAGE * math.prod(row))) * _PAGE
        lengths = (min(most, rows - start) for start in range(0, rows, most))
        shapes = ((*row[:-1], length, row[-1]) for length in lengths)
        return [State(name, dtype, x, device=self._device, pinned=True) for x in shapes]

    def _with_features(self, last: Tensor, rows: Tensor) -> Tensor:
        """The streams that the projector takes, side by side."""
        graph, stages = last.graph, self.encoder.features
        if len(stages) < 2:
            return last
        joined = graph.empty(f32, (last.shape[0], len(stages), last.shape[1]))
        for at, stage in enumerate(stages):
            kept = [*map(graph.tensor, self._features.get(stage, ()))]
            ops.copy(ops.gather_rows(kept, rows) if kept else last, out=joined[:, at])
        return joined.reshape(last.shape[0], -1)


def columns_for(patches: int) -> int:
    """The columns of a page table that holds this many patches."""
    return power_of_two(-(-patches // _PAGE))
