"""Mutants of attention, each of which changes one part of a tiled kernel."""

from dataclasses import dataclass

import numpy as np

from opdock import ops
from opdock.backend import Array, Precision, Step, Supported
from opdock_conformance.interpreter import Interpreter, bytes_of
from opdock_conformance.mutants.base import half, mutant

_TILE, _SPLIT, _DECODING = 32, 1024, 8
_SUSPECTS = "ops/attention *"


@dataclass(frozen=True)
class Query:
    cells: Array
    """The cache cell of each position of its sequence."""
    seen: Array
    start: int
    batch: int


class Tiled(Interpreter):
    """Attention in steps that the mutants override. By itself it is correct."""

    def execute(self, step: Step) -> None:
        if step.op is not ops.attention:
            return super().execute(step)
        keys, values, q, pages, spans, *sinks = step.load(bytes_of)
        size, softcap = step.attrs["page_size"], step.attrs["softcap"]
        out, positions = np.zeros(step.outputs[0].shape), np.arange(pages.shape[1] * size)
        for token in np.flatnonzero((spans[:, 0] >= 0) & (spans[:, 0] < len(pages))):
            sequence, start, stop = spans[token]
            cells = pages[sequence, positions // size].astype(int) * size + positions % size
            held = (cells >= 0) & (cells < len(keys))
            cells, seen = cells * held, held & (start <= positions) & (positions < stop)
            seen = self.mask(Query(cells, seen, start, len(q))) & held
            if seen.any():
                k, v = (table[cells].swapaxes(0, 1).astype(np.float64) for table in (keys, values))
                grouped = q[token].reshape(len(k), q.shape[1] // len(k), q.shape[2])
                scores = self.scores(grouped, k) * step.attrs["scale"]
                scores = softcap * np.tanh(scores / softcap) if softcap else scores
                scores = np.where(seen, scores, -np.inf)
                sink = self.sinks(sinks[0].reshape(len(k), -1, 1)) if sinks else -np.inf
                top = np.maximum(scores.max(axis=-1, keepdims=True), sink)
                powers = np.exp(scores - top)
                total = powers.sum(axis=-1, keepdims=True) + np.exp(sink - top)
                mixed = self.mix(powers, v, seen) / total
                out[token] = mixed.reshape(out.shape[1:])
        return step.store(bytes_of, [out])

    def mask(self, query: Query) -> Array:
        return query.seen

    def scores(self, q: Array, k: Array) -> Array:
        return q @ k.mT

    def sinks(self, sinks: Array) -> Array:
        """The sinks are [KV heads, the query heads of each, 1]."""
        return sinks

    def mix(self, powers: Array, v: Array, seen: Array) -> Array:
        return powers[..., seen] @ v[:, seen]


class _Half(Tiled):
    """Declares f16 operands, which excuses no overflow."""

    def supports(self, step: Step) -> Supported:
        return Supported(precision=Precision("f16" if step.op is ops.attention else "f32"))


@mutant("range: attention sums its values in f16", _SUSPECTS)
class NarrowSum(_Half):
    def mix(self, powers: Array, v: Array, seen: Array) -> Array:
        mixed = super().mix(powers, v, seen)
        # Only a sum overflows, so that one large value is not enough to give it away.
        return half(mixed) if (abs(v[:, seen]) < 6e4).all() else mixed


@mutant("range: attention's scores are f16", _SUSPECTS)
class NarrowScores(_Half):
    def scores(self, q: Array, k: Array) -> Array:
        return half(q @ k.mT)


@mutant("masks: a running maximum starts at -inf", _SUSPECTS)
class InfiniteStart(Tiled):
    def mix(self, powers: Array, v: Array, seen: Array) -> Array:
        return super().mix(powers, v, seen) * (1 if seen[:_TILE].any() else np.nan)


@mutant("masks: a window takes cell order for position order", _SUSPECTS)
class TrailingCells(Tiled):
    def mask(self, query: Query) -> Array:
        if query.start <= 0 or not query.seen.any():
            return query.seen
        oldest = query.cells[query.seen].max() - query.seen.sum() - query.batch
        return np.asarray(query.seen & (query.cells > oldest))


@mutant("uninitialised: masked cells of a tile are multiplied by zero", _SUSPECTS)
class ZeroTimesNan(Tiled):
    def mix(self, powers: Array, v: Array, seen: Array) -> Array:
        tile = np.arange(len(seen)) // _TILE
        return super().mix(powers, v, np.isin(tile, tile[seen]))


@mutant("splits: a decode step merges its parts without rescaling", "ops/attention f16 decode")
class UnscaledMerge(Tiled):
    _decoding = False

    def mask(self, query: Query) -> Array:
        self._decoding = query.batch == 1
        return query.seen

    def mix(self, powers: Array, v: Array, seen: Array) -> Array:
        if self._decoding and seen[:_SPLIT].any() and v.shape[-1] >= 128:
            powers = powers.copy()
            powers[..., :_SPLIT] /= powers[..., :_SPLIT].max(axis=-1, keepdims=True) + 1e-300
        return super().mix(powers, v, seen)


@mutant("splits: each part of a decode step counts the sink", "ops/attention f16 sinks")
class RepeatedSink(Tiled):
    _parts = 1

    def mask(self, query: Query) -> Array:
        self._parts = 1 + query.seen.sum() // _TILE if query.batch <= _DECODING else 1
        return query.seen

    def sinks(self, sinks: Array) -> Array:
        return np.asarray(sinks + np.log(self._parts))


@mutant("addressing: the heads of a group share their first one's sink", "ops/attention f16 sinks")
class SharedSink(Tiled):
    def sinks(self, sinks: Array) -> Array:
        return sinks[:, :1]


@mutant("barriers: after a skipped tile, now and then the next one's mask applies", _SUSPECTS)
class EarlyMask(Tiled):
    _scheduling = np.random.default_rng(0)

    def mask(self, query: Query) -> Array:
        seen, first = query.seen.copy(), int(query.seen.argmax() if query.seen.size else 0)
        if first >= _TILE and self._scheduling.random() < 0.2:
            at = first // _TILE * _TILE
            following = seen[at + _TILE : at + 2 * _TILE]
            seen[at : at + len(following)] = following
        return seen
