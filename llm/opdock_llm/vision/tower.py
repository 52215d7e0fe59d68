"""Runs a vision encoder a piece at a time, in memory that is planned at load.

A piece takes a chunk of patches from one layer's attention up to the next one's. So the plans and
their scratch do not depend on an image's size, and the engine's steps go on between pieces.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections import abc
from typing import TypeAlias

import numpy as np

from opdock import (
    DType,
    Graph,
    OutOfMemoryError,
    Plan,
    Schedule,
    Scheduler,
    State,
    Tensor,
    Workload,
    ops,
)
from opdock.backend import Array
from opdock.dtypes import f16, f32, i32
from opdock_llm.state.pools import Sequence
from opdock_llm.vision.encoder import Encoder
from opdock_llm.vision.spans import FIRST_ROW, Image, Style

CHUNK, DECOMPOSED_CHUNK = 512, 64
"""The most patches in a piece."""

_PAGE = 64
_Key: TypeAlias = tuple[str | None, int]


class Tower:
    """It holds one image's embeddings, from which the text model's steps gather theirs.

    Making one allocates nothing. One thread uses it at a time.
    """

    def __init__(
        self, encoder: Encoder, scheduler: Scheduler, kv_type: DType, context: int
    ) -> None:
        self.encoder, self._scheduler = encoder, scheduler
        self.max_tokens = min(encoder.max_tokens, context)
        """Of one image."""
        self.runs = 0
        """How many times it has begun an image."""
        patches = self.max_tokens * encoder.merge**2
        self._embeddings = self._table(
            "image embeddings", f32, self.max_tokens, encoder.output_width
        )
        self._stream: list[State] = []
        self._caches: list[list[State]] = []
        """The keys and values of the even layers, and those of the odd."""
        if encoder.blocks:
            _, heads, size = encoder.heads
            dtype = f32 if kv_type is f32 else f16
            self._stream = self._table("image patches", f32, patches, encoder.width)
            names = ["image keys", "image values"] * min(2, len(encoder.blocks))
            self._caches = [self._table(name, dtype, patches, heads, size) for name in names]
        self._pages = _pages(patches)
        notes = self._schedule(self._stages[-1], encoder.merge**2).notes
        self._decomposed = any(x.kind == "decomposed" and x.op == ops.attention.name for x in notes)
        self._plans: list[Plan] = []
        self._chunk = self._largest_chunk()
        self._key: _Key | None = None
        self._left: list[tuple[int, int]] = []
        """The stage and the first patch of each piece still to run, the next one last."""

    @property
    def largest_step(self) -> int:
        """The most tokens that a step of the text model may have to take at once."""
        return self.max_tokens if self.encoder.style.bidirectional else 1

    @functools.cached_property
    def memory(self) -> list[int]:
        """The most bytes that it takes on each of the scheduler's devices."""
        stages = [self._schedule(stage, self._chunk).memory for stage in self._stages]
        sizes = [
            sum(x["weight"] + x["input"] for x in needs) + max(x["scratch"] for x in needs)
            for needs in zip(*stages, strict=True)
        ]
        for state in itertools.chain(self._embeddings, self._stream, *self._caches):
            sizes[state.device] += state.nbytes
        return sizes

    def workload(self) -> Workload:
        """Its steps, which are the same for every image."""
        return Workload("the vision tower", [self._schedule(x, self._chunk) for x in self._stages])

    def load(self) -> None:
        """Load the weights, and take the memory of the largest image."""
        self._plans = [self._scheduler.compile(self._graph(x, self._chunk)) for x in self._stages]

    def embeddings(self, ids: Tensor) -> Tensor:
        """Those of a step's image tokens, and zeros for its others."""
        return ops.gather_rows([*map(ids.graph.tensor, self._embeddings)], FIRST_ROW - ids)

    def allows(self, sequence: Sequence, most: int) -> tuple[int, int]:
        """The fewest and the most tokens for its next step. If the second is less, it must wait."""
        done = len(sequence.tokens)
        if not (span := next((span for span in sequence.images if done < span.stop), None)):
            return 1, most
        if done < span.start:
            return 1, min(most, span.start - done)
        left, ready = span.stop - done, self._key == _key(sequence, span.image) and not self._left
        return left if self.encoder.style.bidirectional else 1, min(most, left) if ready else 0

    def serve(self, sequences: abc.Iterable[Sequence]) -> None:
        """Work on an image at which one of these has arrived, about as long as a chunk takes."""
        spans = ((x, x.images.at(len(x.tokens))) for x in sequences if x.images)
        if not (images := {_key(x, span.image): span.image for x, span in spans if span}):
            return
        if self._key is None or self._key not in images:
            self._key = next(iter(images))
            self._begin(images[self._key])
        image, pieces = images[self._key], [self._left.pop() for _ in self._stages if self._left]
        runs = [self._plans[x].submit(self._inputs(image, x, start)) for x, start in pieces]
        for run in runs:
            run.result()

    def forget(self) -> None:
        """After a failed run, what it holds cannot be trusted."""
        self._key, self._left = None, []

    @property
    def _stages(self) -> range:
        return range(len(self.encoder.blocks) + 1)

    def _begin(self, image: Image) -> None:
        patches = len(image) * self.encoder.merge**2
        if not self._plans or (self._decomposed and self._pages != _pages(patches)):
            # Decomposed attention costs as much as its page table is long, whatever it holds.
            self._plans, self._pages = [], _pages(patches) if self._decomposed else self._pages
            self.load()
        pieces = itertools.product(self._stages, range(0, patches, self._chunk))
        self._left, self.runs = [*pieces][::-1], self.runs + 1

    def _table(self, name: str, dtype: DType, rows: int, *row: int) -> list[State]:
        """In segments of whole pages that fit a buffer. Heads come first, as in the KV cache."""
        rows, room = -(-rows // _PAGE) * _PAGE, self._scheduler.devices[0].info.max_buffer
        most = max(1, room // dtype.nbytes(_PAGE * math.prod(row))) * _PAGE
        lengths = (min(most, rows - start) for start in range(0, rows, most))
        return [State(name, dtype, (*row[:-1], length, row[-1]), pinned=True) for length in lengths]

    def _largest_chunk(self) -> int:
        """In patches, which make whole tokens."""
        square, stages = self.encoder.merge**2, {0, *self._stages[1:2], self._stages[-1]}
        most = DECOMPOSED_CHUNK if self._decomposed else CHUNK
        tokens = max(1, min(most // square, self.max_tokens))
        while tokens > 1:
            with contextlib.suppress(OutOfMemoryError):
                for stage in stages:
                    self._schedule(stage, tokens * square).check_fits()
                break
            tokens //= 2
        return tokens * square

    def _schedule(self, stage: int, chunk: int) -> Schedule:
        return self._scheduler.schedule(self._graph(stage, chunk))

    def _inputs(self, image: Image, stage: int, start: int, chunk: int = 0) -> dict[str, Array]:
        encoder, square = self.encoder, self.encoder.merge**2
        numbers, count = np.arange(start, start + (chunk or self._chunk)), len(image) * square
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

    def _graph(self, stage: int, chunk: int) -> Graph:
        encoder, graph, side = self.encoder, Graph(), self.encoder.side
        sample = Image(np.zeros((side, side, 3), np.uint8), 1, 1, Style())
        given = {
            name: graph.input(name, i32 if values.dtype.kind == "i" else f32, values.shape)
            for name, values in self._inputs(sample, stage, 0, chunk).items()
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
            pages, spans = graph.arange(self._pages)[None], given["rows"][:, 1:]
            mixed = ops.attention(
                keys, values, q, pages, spans, page_size=_PAGE, scale=encoder.scale
            )
            x = block(x, mixed.reshape(chunk, -1))
        if stage == len(encoder.blocks):
            table = [*map(graph.tensor, self._embeddings)]
            ops.scatter_rows(table, given["tokens"], encoder.project(x))
        else:
            made = encoder.blocks[stage].keys_and_values(x, given["angles"])
            for table, each in zip([stream, *cache(stage)], [x, *made], strict=True):
                ops.scatter_rows(table, rows, each)
        return graph

    def _blended(self, places: Tensor, shares: Tensor) -> Tensor:
        table = places.graph.tensor(self.encoder.places)
        taps = range(places.shape[1])
        terms = (ops.gather_rows(table, places[:, tap]) * shares[:, tap, None] for tap in taps)
        return functools.reduce(Tensor.__add__, terms)


def _key(sequence: Sequence, image: Image) -> _Key:
    """Salts share nothing, lest a quick reply show what another has sent."""
    return sequence.salt, image._key


def _pages(patches: int) -> int:
    return 1 << ((patches - 1) // _PAGE).bit_length()
