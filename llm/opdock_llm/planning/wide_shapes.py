"""The shapes of a model's steps, on devices whose attention costs only what its spans hold."""

import functools
from collections import abc
from dataclasses import dataclass

from opdock_llm.modeling.batch import BatchShape, bucket, power_of_two

_LEAST_COLUMNS, _GROWTH = 64, 8


@dataclass(frozen=True)
class WideShapes:
    """Pads all but the tokens generously, so that there are few enough shapes to build them all."""

    parallel: int
    """Each step has room for this many sequences and rows of logits, or for one of each token."""
    widest: tuple[int, ...]
    """The columns that each paged pool's table needs for a whole context."""

    def holding(
        self,
        tokens: int,
        logit_rows: int,
        sequences: int,
        pages: abc.Sequence[int],
        segments: tuple[int, ...],
    ) -> BatchShape:
        usual, most = min(tokens, self.parallel), max(pages, default=0)
        width = next((width for width in self.widths if width >= most), most)
        columns = (
            min(width, widest) if count <= widest else power_of_two(count)
            for count, widest in zip(pages, self.widest, strict=True)
        )
        rows = logit_rows and max(logit_rows, usual)
        # With a row of pages for each token, a device could not tell one draft from many decodes.
        if sequences > 1 or bucket(tokens) > 2 * self.parallel:
            sequences = min(max(sequences, usual), tokens)
        return BatchShape(bucket(tokens), bucket(rows), bucket(sequences), (*columns,), segments)

    def every(
        self, chunk: int, drafted: int, longest: abc.Sequence[int], segments: tuple[int, ...]
    ) -> list[BatchShape]:
        """All that requests take, with up to `drafted` rows of drafts and `longest` columns."""
        counts = sorted({bucket(count + 1) for count in range(chunk)})
        sizes = [(count, 1) for count in counts] + [(chunk, 0)]
        sizes += ((count, count) for count in counts if count <= bucket(drafted))
        shapes = (
            self.holding(tokens, rows, sequences, [min(width, x) for x in longest], segments)
            for width in self.widths
            for tokens, rows in sizes
            for sequences in (1, min(tokens, self.parallel))
        )
        return list(dict.fromkeys(shapes))

    @functools.cached_property
    def widths(self) -> list[int]:
        """Those that the widest table may have. The last is at least twice the one before."""
        widths, width, last = [], _LEAST_COLUMNS, max(self.widest, default=0)
        while 2 * width < last:
            widths.append(width)
            width *= _GROWTH
        return [*widths, last]
