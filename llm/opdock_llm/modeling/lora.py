"""LoRA adapters in a step's graph. Each row has its own scales, so all requests share one plan."""

from __future__ import annotations

from collections import abc
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opdock import Graph, InputError, Tensor, Weight, ops
from opdock.backend import Array
from opdock.dtypes import Bytes, f32

Scales: TypeAlias = tuple[float, ...]
"""One for each adapter of a model."""
Choice: TypeAlias = abc.Mapping[int, float] | abc.Sequence[float | abc.Mapping[str, float]]
"""A request's scales: by the adapters' ids, in their order, or in llama-server's form."""

_SCALES = "lora scales"
_LARGEST_SCALE = 1e6


class Adapted(NamedTuple):
    """The salt of a sequence that adapters apply to.

    A step reads the scales from here, and the cache is keyed by the salt. So state that was
    computed at some scales cannot be found at any others.
    """

    salt: str | None
    scales: Scales


Salt: TypeAlias = str | Adapted | None


@dataclass(frozen=True, eq=False)
class Update:
    """What one adapter adds to a matrix: `factor * b @ a`, times a request's scale."""

    adapter: int
    a: Weight
    """`[rank, inputs]`, or for an embedding, `[tokens, rank]`."""
    b: Weight
    """`[outputs, rank]`."""
    factor: float
    first_row: int = 0
    """The matrix's row for the first of `b`. It is 0 unless just one file fuses q, k and v."""
    _windows: dict[range, Weight] = field(default_factory=dict, init=False)

    def b_for(self, rows: range) -> Weight | None:
        """`b` for these rows of the matrix, with zeros where it has none. None if it has none."""
        b, start = self.b, rows.start - self.first_row
        if start >= b.shape[0] or start + len(rows) <= 0:
            return None

        def source(first: int, stop: int) -> Bytes:
            data = np.zeros((stop - first, b.dtype.nbytes(b.shape[1])), np.uint8)
            low, high = max(0, start + first), min(b.shape[0], start + stop)
            if low < high:
                data[low - start - first :][: high - low] = b.read(low, high)
            return data

        return self._windows.setdefault(
            rows, Weight(b.name, b.dtype, (len(rows), b.shape[1]), source)
        )


@dataclass(frozen=True, eq=False)
class Adapters:
    """A model's adapters, whose ids are their places here. Matrices go by their weights' names."""

    paths: tuple[str, ...] = ()
    scales: Scales = ()
    """Those that they were loaded with."""
    matmuls: abc.Mapping[str, abc.Sequence[Update]] = field(default_factory=dict)
    lookups: abc.Mapping[str, abc.Sequence[Update]] = field(default_factory=dict)
    """The updates of an embedding, which do not apply to a head that is tied to it."""

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def nbytes(self) -> int:
        lists = *self.matmuls.values(), *self.lookups.values()
        return sum(each.a.nbytes + each.b.nbytes for updates in lists for each in updates)

    def chosen(self, choice: Choice) -> Scales:
        """Checks a request's choice. An adapter that it leaves out has the scale 0."""
        pairs: list[tuple[Any, Any]]
        if isinstance(choice, abc.Mapping):
            pairs = list(choice.items())
        elif isinstance(choice, list | tuple):
            pairs = [
                (x.get("id"), x.get("scale", 0)) if isinstance(x, abc.Mapping) else (at, x)
                for at, x in enumerate(choice)
            ]
        else:
            raise InputError(f"lora must give scales by the adapters' ids, not {choice!r:.40}")
        scales = [0.0] * len(self)
        for id, scale in pairs:
            if type(id) is not int or not 0 <= id < len(self):
                loaded = f"the ids are 0 to {len(self) - 1}" if self else "none was loaded (--lora)"
                raise InputError(f"there is no LoRA adapter {id!r:.40}; {loaded}")
            scales[id] = checked_scale(scale)
        return tuple(scales)


def checked_scale(scale: Any) -> float:
    is_number = isinstance(scale, Real) and not isinstance(scale, bool)
    if not is_number or not -_LARGEST_SCALE <= scale <= _LARGEST_SCALE:
        limit = f"{_LARGEST_SCALE:,.0f}"
        raise InputError(f"an adapter's scale must be a number within ±{limit}, not {scale!r:.40}")
    return float(scale)


def pack_scales(
    adapters: Adapters, runs: abc.Iterable[tuple[Salt, int]], tokens: int
) -> dict[str, Array]:
    """The input of an `AdaptedGraph`, from each sequence's salt and its number of tokens."""
    if not adapters:
        return {}
    scales, row = np.zeros((tokens, len(adapters)), np.float32), 0
    for salt, count in runs:
        if isinstance(salt, Adapted):
            scales[row : row + count] = salt.scales
        row += count
    return {_SCALES: scales}


def salted(salt: str | None, scales: Scales) -> Salt:
    return Adapted(salt, scales) if any(scales) else salt


class AdaptedGraph(Graph):
    """The graph of a step of a model that has adapters."""

    def __init__(self, adapters: Adapters, tokens: int) -> None:
        super().__init__()
        self.adapters = adapters
        self.applied: set[Update] = set()
        self._scales = self.input(_SCALES, f32, (tokens, len(adapters)))
        self._row_ids: Tensor | None = None
        self._narrowed: set[object] = set()
        """The storage of each tensor whose rows are those that need logits, and not the tokens."""
        self._followed = 0
        self._columns: dict[tuple[int, float, bool], Tensor] = {}

    def narrow(self, rows: Tensor, ids: Tensor) -> None:
        """Note that `rows`, and all that is computed from them, belong to the tokens `ids`."""
        self._narrowed.add(rows.storage)
        self._row_ids = ids

    def add(self, y: Tensor, low: Tensor, update: Update, b: Weight) -> Tensor:
        """`y` with an update, from `low`, which is its input in the update's rank."""
        self.applied.add(update)
        # In place, a tensor split keeps `a` whole, and so needs no all-reduce as wide as `y`.
        ops.binary("mul", low, self._scale_of(update, low), out=low)
        return y + ops.matmul(low, self.tensor(b))

    def _scale_of(self, update: Update, x: Tensor) -> Tensor:
        """The update's scale for each row of `x`."""
        for node in self.nodes[self._followed :]:
            if any(each.storage in self._narrowed for each in node.inputs):
                self._narrowed.update(each.storage for each in node.outputs)
        self._followed = len(self.nodes)
        key = update.adapter, update.factor, x.storage in self._narrowed
        if key not in self._columns:
            scales = self._scales[:, update.adapter, None] * update.factor
            ids = self._row_ids if x.storage in self._narrowed else None
            self._columns[key] = scales if ids is None else ops.gather_rows(scales, ids)
        return self._columns[key].reshape(x.shape[0], *[1] * (len(x.shape) - 1))


def adapted(y: Tensor, x: Tensor, weight: Weight, first_row: int) -> Tensor:
    """`y`, which is `x` times these rows of a matrix, with any updates of that matrix."""
    if isinstance(graph := x.graph, AdaptedGraph):
        for update in graph.adapters.matmuls.get(weight.name, ()):
            if b := update.b_for(range(first_row, first_row + weight.shape[0])):
                y = graph.add(y, ops.matmul(x, graph.tensor(update.a)), update, b)
    return y


def look_up(embedding: Weight, ids: Tensor) -> Tensor:
    """The rows of an embedding, with any updates of it."""
    y = ops.gather_rows(ids.graph.tensor(embedding), ids)
    if isinstance(graph := ids.graph, AdaptedGraph):
        for update in graph.adapters.lookups.get(embedding.name, ()):
            y = graph.add(y, ops.gather_rows(graph.tensor(update.a), ids), update, update.b)
    return y
