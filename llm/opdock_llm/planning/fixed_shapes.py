"""The few shapes of a model's steps, for devices that ask for `batch_sizes`."""

from collections import abc
from dataclasses import dataclass, replace

from opdock.backend import DeviceInfo
from opdock_llm.modeling.batch import BatchShape
from opdock_llm.modeling.cache_layout import CacheLayout


@dataclass(frozen=True)
class FixedShapes:
    """Each size of step has at most two shapes: with the fewest rows of logits, and the most."""

    sizes: tuple[int, ...]
    """The numbers of tokens, in rising order."""
    max_logit_rows: int
    """One of the sizes."""
    parallel: int
    columns: tuple[int, ...]
    segments: tuple[int, ...]

    @property
    def shapes(self) -> list[BatchShape]:
        """All of them, the largest last."""
        return [
            BatchShape(tokens, rows, min(tokens, self.parallel), self.columns, self.segments)
            for tokens in self.sizes
            for rows in sorted({self.sizes[0], min(tokens, self.max_logit_rows)})
        ]

    def holding(
        self, tokens: int, logit_rows: int, sequences: int, pages: abc.Sequence[int]
    ) -> BatchShape | None:
        """The smallest shape that holds such a batch. Every batch of an engine has one."""
        if all(count <= most for count, most in zip(pages, self.columns, strict=True)):
            for x in self.shapes:
                if tokens <= x.tokens and logit_rows <= x.logit_rows and sequences <= x.sequences:
                    return x
        return None


def batch_sizes(infos: abc.Iterable[DeviceInfo]) -> list[int]:
    """Those that all these devices ask for, or else the first one's. It is empty if none asks."""
    asked = [set(info.batch_sizes) for info in infos if info.batch_sizes]
    return sorted(set.intersection(*asked) or asked[0]) if asked else []


def columns_for(cache: CacheLayout, longest: int, chunk: int) -> tuple[int, ...]:
    """The most pages that a sequence holds in each paged pool, during a step."""
    return tuple(replace(pool, largest_step=chunk).peak(longest) for pool in cache.paged)
