"""A tiny decoder with each kind of sequence state, for the `models` layer to run."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from opdock import DType, Graph, State, Tensor, Weight, ops
from opdock.backend import Array
from opdock.dtypes import f32, i32
from opdock_conformance.cases import Part

Kind = Literal["full", "sliding", "recurrent", "experts"]

SEQUENCES, CONTEXT, VOCABULARY = 3, 48, 300

_WIDTH, _HIDDEN, _EXPERTS, _LAYERS = 64, 96, 6, 2
_KV_HEADS, _PAGE, _WINDOW, _TAPS = 2, 8, 11, 4
_PAGES = CONTEXT // _PAGE


@dataclass(frozen=True)
class Shapes(Part):
    kind: Kind
    head_size: int
    group: int
    weights: DType
    cache: DType
    segments: int


class Feed(NamedTuple):
    """The next `length` tokens of a sequence."""

    sequence: int
    start: int
    length: int


class Decoder:
    """A decoder whose weights depend only on their names, and its tokens on their positions."""

    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes
        self._storages: dict[str, Weight | State] = {}
        self._pages = (
            np.random.default_rng(0).permutation(SEQUENCES * _PAGES).reshape(SEQUENCES, -1)
        )

    def inputs(self, feeds: Sequence[Feed], tokens: int) -> dict[str, Array]:
        """The inputs of a graph of `tokens` rows. Rows past those of `feeds` are padding."""
        rows, pages = np.full((tokens, 7), -1), self._pages.copy()
        rows[:, 5], positions = SEQUENCES, np.zeros(tokens)
        fed = ((feed, at) for feed in feeds for at in range(feed.start, feed.start + feed.length))
        for row, ((sequence, start, count), at) in enumerate(fed):
            first = max(0, at + 1 - _WINDOW) if self._shapes.kind == "sliding" else 0
            if at == start:
                pages[sequence, : first // _PAGE] = -1  # They have left the window.
            source = -1 if at > start else sequence if at else SEQUENCES
            target = sequence if at == start + count - 1 else -1
            token = (sequence * 211 + at * at * 17) % VOCABULARY
            cell = pages[sequence, at // _PAGE] * _PAGE + at % _PAGE
            rows[row], positions[row] = (token, cell, sequence, first, at + 1, source, target), at
        angles = np.outer(positions, 0.7 ** np.arange(self._shapes.head_size // 2))
        return {"rows": rows, "pages": pages, "cos_sin": np.stack([np.cos(angles), np.sin(angles)])}

    def graph(self, tokens: int, *, drafter: bool = False) -> Graph:
        """One forward pass. A drafter has one layer of its own, on the last layer's cache."""
        graph = Graph()
        rows = graph.input("rows", i32, (tokens, 7))
        pages = graph.input("pages", i32, self._pages.shape)
        cos_sin = graph.input("cos_sin", f32, (2, tokens, self._shapes.head_size // 2))
        embedding = self._weight(graph, "embedding", VOCABULARY, _WIDTH)
        x = ops.gather_rows(embedding, rows[:, 0]) * _WIDTH**0.5
        for name in ["drafter"] if drafter else map(str, range(_LAYERS)):
            if self._shapes.kind == "recurrent" and name == "0":
                x += self._delta_net(self._norm(x, f"{name} norm"), rows[:, 5:])
            else:
                x += self._attend(self._norm(x, f"{name} norm"), name, rows, pages, cos_sin)
            x += self._feed_forward(self._norm(x, f"{name} second norm"), name, rows[:, 0])
        graph.output("logits", ops.matmul(self._norm(x, "last norm"), embedding))
        return graph

    def _attend(self, x: Tensor, name: str, rows: Tensor, pages: Tensor, cos_sin: Tensor) -> Tensor:
        size, tokens, sliding = self._shapes.head_size, x.shape[0], self._shapes.kind == "sliding"

        def heads(part: str, count: int) -> Tensor:
            y = self._linear(x, f"{name} {part}", count * size).reshape(tokens, count, size)
            pairs = "halves" if sliding else "adjacent"
            return y if part == "v" else ops.rope(y, cos_sin[0], cos_sin[1], pairs=pairs)

        q = heads("q", _KV_HEADS * self._shapes.group)
        owner = _LAYERS - 1 if name == "drafter" else name
        keys, values = (self._cache(x.graph, f"{owner} {part} cache") for part in "kv")
        if name != "drafter":
            k, v = heads("k", _KV_HEADS), heads("v", _KV_HEADS)
            ops.scatter_rows(keys, rows[:, 1], k)
            ops.scatter_rows(values, rows[:, 1], v)
        attrs = {"page_size": _PAGE, "scale": size**-0.5, "softcap": 5.0 * sliding}
        mixed = ops.attention(keys, values, q, pages, rows[:, 2:5], **attrs)
        return self._linear(mixed.reshape(tokens, -1), f"{name} output", _WIDTH)

    def _delta_net(self, x: Tensor, slots: Tensor) -> Tensor:
        graph, tokens, size, heads = x.graph, x.shape[0], 16, 4
        channels = 2 * heads * size
        history = self._state(graph, "history", f32, SEQUENCES, _TAPS - 1, channels)
        taps = self._weight(graph, "taps", channels, _TAPS, dtype=f32)
        y = ops.causal_conv1d(history, self._linear(x, "qkv", channels), taps, slots)
        y = ops.unary("silu", y).reshape(tokens, 2 * heads, size)
        qk = ops.rms_norm(y[:, :heads], eps=1e-2) * size**-0.5
        gates = self._linear(x, "gates", 2 * heads)
        decay = 0 - ops.unary("softplus", gates[:, :heads])
        beta = ops.unary("sigmoid", gates[:, heads:])
        states = self._state(graph, "states", f32, SEQUENCES, heads * size, size)
        mixed = ops.gated_delta(states, qk[:, :2], qk[:, 2:], y[:, heads:], decay, beta, slots)
        return self._linear(mixed.reshape(tokens, -1), "delta output", _WIDTH)

    def _feed_forward(self, x: Tensor, name: str, tokens: Tensor) -> Tensor:
        if self._shapes.kind != "experts":
            gate, up = (self._linear(x, f"{name} {part}", _HIDDEN) for part in ("gate", "up"))
            return self._linear(ops.glu("silu", gate, up), f"{name} down", _WIDTH)
        # The router scores tokens and not activations, where rounding could change its choice.
        scores = ops.gather_rows(
            self._weight(x.graph, f"{name} router", VOCABULARY, _EXPERTS, dtype=f32), tokens
        )
        best, ids = ops.top_k(scores, k=2)

        def experts(part: str, a: Tensor, outputs: int) -> Tensor:
            weight = self._weight(x.graph, f"{name} {part}", _EXPERTS, outputs, a.shape[-1])
            return ops.matmul_experts(weight, a, ids)

        hidden = ops.glu(
            "gelu", experts("gate", x[:, None], _HIDDEN), experts("up", x[:, None], _HIDDEN)
        )
        y = experts("down", hidden, _WIDTH) * ops.softmax(best)[:, :, None]
        return y[:, 0] + y[:, 1]

    def _norm(self, x: Tensor, name: str) -> Tensor:
        weight = self._weight(x.graph, name, _WIDTH, dtype=f32) + 1
        norm = ops.layer_norm if self._shapes.kind == "sliding" else ops.rms_norm
        return norm(x, weight, eps=1e-2)

    def _linear(self, x: Tensor, name: str, outputs: int) -> Tensor:
        return ops.matmul(x, self._weight(x.graph, name, outputs, x.shape[-1]))

    def _weight(self, graph: Graph, name: str, *shape: int, dtype: DType | None = None) -> Tensor:
        if name not in self._storages:
            values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape)
            dtype = dtype or self._shapes.weights
            self._storages[name] = Weight.from_array(
                name, values * shape[-1] ** -0.5, f32 if shape[-1] % dtype.block else dtype
            )
        return graph.tensor(self._storages[name])

    def _cache(self, graph: Graph, name: str) -> list[Tensor]:
        shapes = self._shapes
        shape = SEQUENCES * CONTEXT // shapes.segments, _KV_HEADS, shapes.head_size
        return [
            self._state(graph, f"{name} {at}", shapes.cache, *shape)
            for at in range(shapes.segments)
        ]

    def _state(self, graph: Graph, name: str, dtype: DType, *shape: int) -> Tensor:
        return graph.tensor(self._storages.setdefault(name, State(name, dtype, shape)))
