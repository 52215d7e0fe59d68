"""An encoder's step: whole texts, whose tokens all see each other, and which leave no state."""

from collections import abc

import numpy as np

from opdock import Tensor, ops
from opdock.backend import Array
from opdock.dtypes import i32
from opdock_llm.modeling.batch import Batch, BatchShape
from opdock_llm.modeling.cache_layout import PAGE_SIZE


class WholeTexts:
    """What an encoder sees of a batch beside its tokens."""

    def __init__(self, batch: Batch) -> None:
        graph, shape = batch.graph, batch.shape
        columns, pages = _extents(shape)
        places = graph.input("places", i32, (shape.tokens, 5))
        self.positions, self.types, self._spans = places[:, 0], places[:, 1], places[:, 2:]
        self._cells = graph.input("cells", i32, (pages * PAGE_SIZE,))
        self._pages = graph.input("pages", i32, (shape.sequences, columns))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *, scale: float) -> Tensor:
        """Attention within each text. All three are `[tokens, heads, size]`."""
        # Kernels sum page by page. With pages of its own, a text's bits do not depend on its place.
        keys, values = (ops.gather_rows(x, self._cells) for x in (k, v))
        pages, spans = self._pages, self._spans
        return ops.attention(keys, values, q, pages, spans, page_size=PAGE_SIZE, scale=scale)


def pack_texts(
    texts: abc.Sequence[tuple[int, abc.Sequence[int]]], shape: BatchShape
) -> dict[str, Array]:
    """The inputs of `WholeTexts`, from each text's length and any token types."""
    columns, pages = _extents(shape)
    places = np.full((shape.tokens, 5), -1, np.int32)
    cells = np.full(pages * PAGE_SIZE, -1, np.int32)
    table = np.full((shape.sequences, columns), -1, np.int32)
    row = page = 0
    for index, (length, types) in enumerate(texts):
        positions, count = np.arange(length), -(-length // PAGE_SIZE)
        own = places[row : row + length]
        own[:, 0], own[:, 1], own[:, 2:] = positions, types or 0, (index, 0, length)
        cells[page * PAGE_SIZE :][:length] = row + positions
        table[index, :count] = range(page, page + count)
        row, page = row + length, page + count
    return {"places": places, "cells": cells, "pages": table}


def _extents(shape: BatchShape) -> tuple[int, int]:
    """The most pages of one text, and of all of them."""
    columns = -(-shape.tokens // PAGE_SIZE)
    return columns, columns + shape.sequences - 1
