"""One call of each op, at the shapes of a model of about a billion parameters."""

from collections import abc
from typing import Any, NamedTuple

import numpy as np

from opdock import DType, Graph, State, Weight, ops
from opdock.backend import Array
from opdock.dtypes import f32, i32
from opdock_llm.files.encoders import encode
from opdock_llm.modeling.cache_layout import PAGE_SIZE

_WIDTH, _HIDDEN, _HEADS, _KV_HEADS, _HEAD = 2048, 8192, 32, 8, 64
_EXPERTS, _CHOSEN, _EXPERT_HIDDEN = 32, 4, 512
_DELTA_HEADS, _DELTA_HEAD, _TAPS = 16, 128, 4
_DISTINCT_ROWS = 64


class Load(NamedTuple):
    """A step in which each of `sequences` adds `tokens` to the `depth` that it has."""

    sequences: int
    tokens: int
    depth: int


class Samples:
    """A graph for each op. Operands and results are state, so a run is the op and nothing else."""

    def __init__(self, load: Load, weights: abc.Sequence[DType], cache: DType) -> None:
        self.load, self._weights, self._cache = load, weights, cache
        self.values: dict[State, Array] = {}
        """What each state must hold before a run."""
        self._rng = np.random.default_rng(0)

    def graphs(self) -> abc.Iterator[Graph]:
        (sequences, tokens, depth), state, call = self.load, self._state, self._call
        count = sequences * tokens
        x, y = state(count, _WIDTH), state(count, _WIDTH)
        wide, vector = state(count, _HIDDEN), state(_WIDTH)
        sequence, position = np.divmod(np.arange(count), tokens)

        for dtype in self._weights:
            yield call(ops.matmul, x, self._weight(dtype, _HIDDEN, _WIDTH), out=wide.shape)
            yield call(ops.matmul, wide, self._weight(dtype, _WIDTH, _HIDDEN), out=x.shape)
        dtype = self._weights[-1]
        experts = self._weight(dtype, _EXPERTS, _EXPERT_HIDDEN, _WIDTH)
        ids = self._ids(self._rng.integers(_EXPERTS, size=(count, _CHOSEN)))
        a = state(count, 1, _WIDTH)
        yield call(ops.matmul_experts, experts, a, ids, out=(count, _CHOSEN, _EXPERT_HIDDEN))
        embedding = self._weight(dtype, _HIDDEN, _WIDTH)
        yield call(ops.gather_rows, embedding, self._ids(position), out=x.shape)

        each = -(-(depth + tokens) // PAGE_SIZE)
        cells, q = sequences * each * PAGE_SIZE, state(count, _HEADS, _HEAD)
        keys, values = (state(cells, _KV_HEADS, _HEAD, dtype=self._cache) for _ in "kv")
        pages = self._ids(np.arange(sequences * each).reshape(sequences, each))
        spans = self._ids(np.stack([sequence, 0 * position, depth + position + 1], axis=1))
        attrs = {"page_size": PAGE_SIZE, "scale": _HEAD**-0.5}
        yield call(ops.attention, keys, values, q, pages, spans, out=q.shape, **attrs)
        new_keys = state(count, _KV_HEADS, _HEAD)
        yield call(ops.scatter_rows, keys, self._ids(np.arange(count)), new_keys)
        turns = state(count, _HEAD // 2)
        yield call(ops.rope, q, turns, turns, pairs="halves", out=q.shape)

        ends = np.where(position[:, None] == [0, tokens - 1], sequence[:, None], -1)
        history, slots = state(sequences, _TAPS - 1, _HIDDEN), self._ids(ends)
        yield call(ops.causal_conv1d, history, wide, state(_HIDDEN, _TAPS), slots, out=wide.shape)
        memory = state(sequences, _DELTA_HEADS * _DELTA_HEAD, _DELTA_HEAD)
        k, decay = state(count, _DELTA_HEADS, _DELTA_HEAD), state(count, _DELTA_HEADS, mean=-0.5)
        beta = state(count, _DELTA_HEADS, mean=0.5)
        yield call(ops.gated_delta, memory, k, k, k, decay, beta, slots, out=k.shape)

        yield call(ops.rms_norm, x, vector, eps=1e-5, out=x.shape)
        yield call(ops.layer_norm, x, vector, vector, eps=1e-5, out=x.shape)
        yield call(ops.softmax, x, out=x.shape)
        yield call(ops.glu, "silu", wide, state(*wide.shape), out=wide.shape)
        yield call(ops.unary, "gelu", wide, out=wide.shape)
        yield call(ops.binary, "add", x, y, out=x.shape)
        yield call(ops.where, self._ids(self._rng.integers(2, size=x.shape)), x, y, out=x.shape)
        yield call(ops.reduce, "sum", x, out=(count, 1))
        yield call(ops.copy, x, out=x.shape)
        graph = Graph()
        best = (graph.tensor(State("best", dtype, (count, _CHOSEN))) for dtype in (f32, i32))
        ops.top_k(graph.tensor(state(count, _EXPERTS)), k=_CHOSEN, out=(next(best), next(best)))
        yield graph

    def _call(self, op: ops.Op, *arguments: Any, out: tuple[int, ...] = (), **attrs: Any) -> Graph:
        graph = Graph()
        if out:
            attrs["out"] = graph.tensor(State("out", f32, out))
        op(*(x if isinstance(x, str) else graph.tensor(x) for x in arguments), **attrs)
        return graph

    def _state(self, *shape: int, dtype: DType = f32, mean: float = 0) -> State:
        state = State("sample", dtype, shape)
        self.values[state] = mean + 0.05 * self._rng.standard_normal(shape, np.float32)
        return state

    def _ids(self, values: Array) -> State:
        state = State("ids", i32, values.shape)
        self.values[state] = values
        return state

    def _weight(self, dtype: DType, *shape: int) -> Weight:
        rows = encode(dtype, 0.02 * self._rng.standard_normal((_DISTINCT_ROWS, shape[-1])))
        rows = rows.reshape(_DISTINCT_ROWS, -1)
        data = np.resize(rows, (*shape[:-1], rows.shape[1]))
        return Weight.from_bytes("sample", dtype, shape, data)
