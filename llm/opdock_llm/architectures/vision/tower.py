"""The graphs of a vision encoder, cut into stages, and the state that they share.

A stage takes a chunk of patches from one layer's attention up to the next one's. So the plans and
their scratch do not depend on an image's size, and the engine's steps go on between stages.
"""

import functools
import math

import numpy as np

from opdock import DType, Graph, State, Tensor, ops
from opdock.backend import Array
from opdock.dtypes import f16, f32, i32
from opdock_llm.architectures.vision.encoder import Encoder
from opdock_llm.modeling.batch import power_of_two
from opdock_llm.modeling.images import Image, Style

_PAGE = 64


class Tower:
    """An encoder's graphs and state. `embeddings` holds one image's result for the text model."""

    def __init__(
        self, encoder: Encoder, kv_type: DType, context: int, max_buffer: int, device: int = 0
    ) -> None:
        """Its state lies on `device`, in buffers of up to `max_buffer`."""
        self.encoder, self._max_buffer, self._device = encoder, max_buffer, device
        self.max_tokens = min(encoder.max_tokens, context)
        """The most tokens in one image."""
        self.max_patches = patches = self.max_tokens * encoder.merge**2
        self.stages = range(len(encoder.blocks) + 1)
        self.embeddings = self._table(
            "image embeddings", f32, self.max_tokens, encoder.output_width
        )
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
        tables = self.embeddings, self._stream, *self._caches
        return [segment for table in tables for segment in table]

    def inputs(self, image: Image, stage: int, start: int, chunk: int) -> dict[str, Array]:
        """The inputs of a stage, for `chunk` patches from `start` on."""
        encoder, square = self.encoder, self.encoder.merge**2
        numbers, count = np.arange(start, start + chunk), len(image) * square
        live = numbers < count
        cells = encoder.cells(image, numbers * live)  # Padding repeats a patch, and is not stored.
        # Each patch's row, and its (sequence, start, stop) for attention.
        rows = np.stack([np.where(live, numbers, -1), 0 * live, 0 * live, count * live], axis=1)
        inputs = {"rows": rows, "tokens": rows[::square, 0] // square}
        if encoder.blocks:
            angles = encoder.angles(cells)
            inputs["angles"] = np.stack([np.cos(angles), np.sin(angles)], axis=1)
        if stage == 0:
            grid = image.rows * encoder.merge, image.columns * encoder.merge
            inputs["places"], inputs["shares"] = encoder.blend(cells, grid)
            inputs["patches"] = encoder.patches(image, cells)
        return inputs

    def graph(self, stage: int, chunk: int, columns: int) -> Graph:
        """The graph of a stage, whose attention has a page table of `columns`."""
        encoder, graph, side = self.encoder, Graph(), self.encoder.side
        sample = Image(np.zeros((side, side, 3), np.uint8), 1, 1, Style())
        given = {
            name: graph.input(name, i32 if values.dtype.kind == "i" else f32, values.shape)
            for name, values in self.inputs(sample, stage, 0, chunk).items()
        }
        rows, stream = given["rows"][:, 0], [*map(graph.tensor, self._stream)]

        def cache(layer: int) -> list[list[Tensor]]:
            tables = self._caches[layer % 2 * 2 :][:2]
            return [[graph.tensor(x).transpose(1, 0, 2) for x in table] for table in tables]

        if stage == 0:
            x = encoder.embed(given["patches"], self._blended(given["places"], given["shares"]))
        else:
            block, x = encoder.blocks[stage - 1], ops.gather_rows(stream, rows)
            q, (keys, values) = block.queries(x, given["angles"]), cache(stage - 1)
            pages, spans = graph.arange(columns)[None], given["rows"][:, 1:]
            mixed = ops.attention(
                keys, values, q, pages, spans, page_size=_PAGE, scale=encoder.scale
            )
            x = block(x, mixed.reshape(chunk, -1))
        if stage == len(encoder.blocks):
            table = [*map(graph.tensor, self.embeddings)]
            ops.scatter_rows(table, given["tokens"], encoder.project(x))
        else:
            made = encoder.blocks[stage].keys_and_values(x, given["angles"])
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

    def _blended(self, places: Tensor, shares: Tensor) -> Tensor:
        table = places.graph.tensor(self.encoder.places)
        taps = range(places.shape[1])
        terms = (ops.gather_rows(table, places[:, tap]) * shares[:, tap, None] for tap in taps)
        return functools.reduce(Tensor.__add__, terms)


def columns_for(patches: int) -> int:
    """The columns of a page table that holds this many patches."""
    return power_of_two(-(-patches // _PAGE))
