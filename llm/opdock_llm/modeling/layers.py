"""The parts that families share. Activations are `[tokens, width]` unless said otherwise."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

from opdock import Tensor, Weight, ops
from opdock_llm.modeling import weights
from opdock_llm.modeling.batch import Batch
from opdock_llm.modeling.cache_layout import KeyValues
from opdock_llm.modeling.lora import adapted
from opdock_llm.modeling.model_file import ModelFile
from opdock_llm.modeling.rotary import Rotary

Rowwise: TypeAlias = Callable[[Tensor], Tensor]
"""A part in which no token affects another. It may be given no rows at all."""

SILU = ("silu", "swish")
TANH_GELU = ("gelu_pytorch_tanh", "gelu_new")


def exact_gelu(x: Tensor) -> Tensor:
    """GELU by the error function. `ops.unary` has the tanh form, which is up to 5e-4 away."""
    return x * 0.5 * (ops.unary("erf", x * math.sqrt(0.5)) + 1)


def split(x: Tensor, *widths: int) -> list[Tensor]:
    """Consecutive parts of the last axis."""
    return [x[..., start:stop] for start, stop in _spans(widths)]


def _spans(widths: tuple[int, ...]) -> list[tuple[int, int]]:
    return list(itertools.pairwise(itertools.accumulate(widths, initial=0)))


@dataclass(frozen=True)
class Linear:
    weight: Weight
    bias: Weight | None = None
    first_row: int = 0
    """Where its weight starts in the file's tensor, which is what an adapter is for."""
    scale: Weight | None = None
    """One factor for the whole weight, which NVFP4 files keep apart from it."""

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    def split(self, *widths: int) -> list[Linear]:
        """The layers that give consecutive parts of this one's output."""
        return [
            Linear(
                weights.rows(self.weight, *span),
                self.bias and weights.rows(self.bias, *span),
                self.first_row + span[0],
                self.scale,
            )
            for span in _spans(widths)
        ]

    def __call__(self, x: Tensor) -> Tensor:
        y = ops.matmul(x, x.graph.tensor(self.weight))
        y = y * x.graph.tensor(self.scale) if self.scale else y
        y = y + x.graph.tensor(self.bias) if self.bias else y
        return adapted(y, x, self.weight, self.first_row)


@dataclass(frozen=True)
class RmsNorm:
    weight: Weight | None
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        weight = x.graph.tensor(self.weight) if self.weight else None
        return ops.rms_norm(x, weight, eps=self.eps)


@dataclass(frozen=True)
class LayerNorm:
    weight: Weight
    bias: Weight
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        weight, bias = x.graph.tensor(self.weight), x.graph.tensor(self.bias)
        return ops.layer_norm(x, weight, bias, eps=self.eps)


class Heads(NamedTuple):
    query: int
    key_value: int
    size: int


@dataclass(frozen=True)
class Scope:
    """Finds the weights and settings of layer `index`, or of what lies outside the layers."""

    checkpoint: ModelFile
    width: int
    eps: float
    rotary: Callable[[int, str, bool, bool], Rotary]
    """`Rotary.from_file`, cached so that the layers with the same RoPE share one."""
    prefix: str = ""
    index: int = -1

    @classmethod
    def of(cls, file: ModelFile, width: int, eps: float) -> Scope:
        return cls(file, width, eps, functools.cache(functools.partial(Rotary.from_file, file)))

    def layers(self) -> list[Scope]:
        indices = range(self.checkpoint.layers)
        return [replace(self, prefix=f"blk.{at}.", index=at) for at in indices]

    @property
    def is_last(self) -> bool:
        return self.index == self.checkpoint.layers - 1

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint

    def weight(self, name: str, *shape: int | None, exact: bool = False) -> Weight:
        return self.checkpoint.weight(self.prefix + name, *shape, exact=exact)

    def bias(self, name: str, size: int) -> Weight | None:
        return self.weight(f"{name}.bias", size) if f"{name}.bias" in self else None

    def scale(self, name: str, count: int = 1) -> Weight | None:
        """The factor of the matrix `name`, or of each of a stack of `count`, if it has one."""
        # That of the input is for rounding activations to few bits, which opdock does not do.
        self.checkpoint.skip(f"{self.prefix}{name}.input_scale")
        stored = self.checkpoint.stored(f"{self.prefix}{name}.scale")
        # Gemma 4's router has a tensor of that name which is as wide as the model.
        return self.weight(f"{name}.scale", count) if stored and stored.shape == (count,) else None

    def linear(
        self, name: str, outputs: int | None, inputs: int | None = None, *, exact: bool = False
    ) -> Linear:
        """With a bias if the file has one. The inputs default to the model's width."""
        weight = self.weight(f"{name}.weight", outputs, inputs or self.width, exact=exact)
        return Linear(weight, self.bias(name, weight.shape[0]), scale=self.scale(name))

    def rms_norm(self, name: str, size: int | None = None) -> RmsNorm:
        return RmsNorm(self.weight(f"{name}.weight", size or self.width), self.eps)

    def layer_norm(self, name: str, size: int | None = None) -> LayerNorm:
        weight, bias = (self.weight(f"{name}.{n}", size or self.width) for n in ("weight", "bias"))
        return LayerNorm(weight, bias, self.eps)

    def heads(self, suffix: str = "") -> Heads:
        """`suffix` picks another of GGUF's head sizes, where the file has it."""
        file, at = self.checkpoint, self.index
        query = file.count_at(at, "attention.head_count", "num_attention_heads", default=None)
        shared = file.count_at(at, "attention.head_count_kv", "num_key_value_heads", default=query)
        size = file.count_at(at, "attention.key_length", "head_dim", default=self.width // query)
        size = file.count(f"attention.key_length{suffix}", default=size)
        file.require(f"attention.value_length{suffix}", among=(size,))
        return Heads(query, shared, size)


class Mixer(ABC):
    """A token mixer, such as attention, with the KV cache or recurrent state that it needs."""

    caches: Mapping[int, KeyValues] = MappingProxyType({})
    recurrences: Mapping[str, tuple[int, int]] = MappingProxyType({})
    rotaries: tuple[Rotary, ...] = ()

    @abstractmethod
    def __call__(self, batch: Batch, x: Tensor) -> Tensor: ...


class Attention(Mixer):
    """Causal attention with grouped heads and RoPE."""

    def __init__(
        self,
        layer: Scope,
        heads: Heads | None = None,
        *,
        pairs: str | None = "halves",
        local_rope: bool = False,
        window: int | None = None,
        scale: float | None = None,
        qk_norm: Callable[[str, int], Rowwise] | None = None,
        v_norm: Rowwise | None = None,
        v_is_k: bool = False,
        gated: bool = False,
        sinks: bool = False,
        tempered: bool = False,
        source: int | None = None,
    ) -> None:
        """The less obvious options:

        pairs: which elements RoPE turns together, or None for no RoPE
        qk_norm: loads the norm that each head of q and k gets before RoPE
        v_is_k: v is the projection of k, before its norm
        gated: each head of q is followed by a gate for that head's result
        sinks: each head has a learned score that takes a share of its attention
        tempered: q has a RoPE of its own, whose gain grows with the position
        source: an earlier layer whose keys and values to read, so that this one has none
        """
        file = layer.checkpoint
        self.heads = query, key_value, size = heads or layer.heads()
        if query % key_value:
            file.fail(f"its {query} heads cannot share {key_value} key and value heads evenly")
        self.scale, self.gated, self.v_norm = scale or size**-0.5, gated, v_norm
        self.source = layer.index if source is None else source

        widths = {"q": query * size * (2 if gated else 1)}
        if source is None:
            widths |= dict.fromkeys("k" if v_is_k else "kv", key_value * size)
        if "attn_qkv.weight" in layer:
            fused = layer.linear("attn_qkv", sum(widths.values()) if source is None else None)
            if fused.outputs < widths["q"]:
                file.fail(f"{layer.prefix}attn_qkv has too few rows for its heads")
            linears = fused.split(*widths.values())
        else:
            linears = [layer.linear(f"attn_{part}", width) for part, width in widths.items()]
        self.projections = dict(zip(widths, linears, strict=True))
        self.norms = {n: qk_norm(f"attn_{n}_norm", size) for n in widths if qk_norm and n != "v"}
        self.output = layer.linear("attn_output", layer.width, query * size)
        if file.flag(None, "attention_bias") and not linears[0].bias:
            file.fail("attention_bias is set in config.json, but it has no such biases")
        self.sinks = layer.weight("attn_sinks.weight", query) if sinks else None
        if pairs:  # That of k comes first.
            kinds = (False, True) if tempered else (False,)
            self.rotaries = tuple(layer.rotary(size, pairs, local_rope, each) for each in kinds)
        if source is None:
            cache = KeyValues(key_value, size, size, window, *self.rotaries[:1])
            self.caches = {layer.index: cache}

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        tokens, (query, _, size) = x.shape[0], self.heads
        projected = {part: self._project(part, x) for part in self.projections}
        q = self._position(batch, "q", projected["q"][..., :size])
        if "k" in projected:
            self._store(batch, projected)
        mixed = batch.attend(self.source, q, scale=self.scale, sinks=self.sinks)
        if self.gated:
            mixed = ops.glu("sigmoid", projected["q"][..., size:], mixed)
        return self.output(mixed.reshape(tokens, query * size))

    def store(self, batch: Batch, x: Tensor) -> None:
        """Put the tokens' keys and values into the cache, and attend to nothing."""
        self._store(batch, {at: self._project(at, x) for at in self.projections if at != "q"})

    def _project(self, part: str, x: Tensor) -> Tensor:
        heads = self.heads.query if part == "q" else self.heads.key_value
        return self.projections[part](x).reshape(x.shape[0], heads, -1)

    def _store(self, batch: Batch, projected: Mapping[str, Tensor]) -> None:
        k, v = self._position(batch, "k", projected["k"]), projected.get("v", projected["k"])
        batch.store(self.source, k, self.v_norm(v) if self.v_norm else v)

    def _position(self, batch: Batch, part: str, x: Tensor) -> Tensor:
        x = self.norms[part](x) if self.norms else x
        return batch.rotate(self.rotaries[-1 if part == "q" else 0], x) if self.rotaries else x


class Convolution:
    """A causal depthwise convolution along the tokens."""

    def __init__(self, layer: Scope, name: str, channels: int, taps: int) -> None:
        self.name = layer.prefix + name
        self.taps = layer.weight(f"{name}.weight", channels, taps, exact=True)
        self.bias = layer.bias(name, channels)
        self.recurrences = {self.name: (taps - 1, channels)}

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        y = batch.convolve(self.name, x, x.graph.tensor(self.taps))
        return y + x.graph.tensor(self.bias) if self.bias else y


class GatedFfn:
    """`down(activation(gate(x)) * up(x))`, as wide as its tensors are."""

    def __init__(
        self, layer: Scope, activation: str, suffix: str = "", *, fused: bool = False
    ) -> None:
        """With `fused`, the gate is the first half of the tensor `ffn_up`."""
        self.activation = activation
        if fused:
            inner = layer.weight(f"ffn_down{suffix}.weight", layer.width, None).shape[1]
            self.gate, self.up = layer.linear(f"ffn_up{suffix}", 2 * inner).split(inner, inner)
        else:
            self.gate = layer.linear(f"ffn_gate{suffix}", None)
            self.up = layer.linear(f"ffn_up{suffix}", self.gate.outputs)
        self.down = layer.linear(f"ffn_down{suffix}", layer.width, self.gate.outputs)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(ops.glu(self.activation, self.gate(x), self.up(x)))


@dataclass(frozen=True)
class ExpertLinear:
    """One linear layer of every expert. It maps `[tokens, used or 1, inputs]` by the given ids."""

    weight: Weight
    bias: Weight | None
    """`[experts, 1, outputs]`. A device may pack a matrix for matmuls, which slows its gathers."""
    scale: Weight | None
    """`[experts, 1, 1]`."""

    def __call__(self, x: Tensor, ids: Tensor) -> Tensor:
        def chosen(table: Weight) -> Tensor:
            rows = ops.gather_rows(x.graph.tensor(table), ids.reshape(ids.size))
            return rows.reshape(*ids.shape, table.shape[-1])

        y = ops.matmul_experts(x.graph.tensor(self.weight), x, ids)
        y = y * chosen(self.scale) if self.scale else y
        return y + chosen(self.bias) if self.bias else y


class Experts:
    """Gated FFNs, of which a router picks a few for each token and weighs their results."""

    def __init__(
        self, layer: Scope, activation: str, *, renormalize: bool = True, biased: bool = False
    ) -> None:
        file, width = layer.checkpoint, layer.width
        self.activation, self.renormalize = activation, renormalize
        stated = file.optional_count("expert_count", "num_experts", "num_local_experts")
        self.router = layer.linear("ffn_gate_inp", stated or None, exact=True)
        count = self.router.outputs
        self.used = file.count("expert_used_count", "num_experts_per_tok", "top_k_experts")
        if self.used > count:
            file.fail(f"each token cannot use {self.used} of its {count} experts")

        def linear(part: str, outputs: int, inputs: int | None) -> ExpertLinear:
            name = f"ffn_{part}_exps"
            bias = layer.weight(f"{name}.bias", count, outputs, exact=True) if biased else None
            scale = layer.scale(name, count)
            return ExpertLinear(
                layer.weight(f"{name}.weight", count, outputs, inputs),
                bias and weights.reshaped(bias, count, 1, outputs),
                scale and weights.reshaped(scale, count, 1, 1),
            )

        self.down = linear("down", width, None)
        self.inner = inner = self.down.weight.shape[2]
        fused = "ffn_gate_up_exps.weight" in layer
        rows = {"gate_up": 2 * inner} if fused else {"gate": inner, "up": inner}
        self.gate_up = [linear(part, outputs, width) for part, outputs in rows.items()]

    def __call__(self, x: Tensor, routed_by: Tensor | None = None) -> Tensor:
        shares, ids = self.route(x if routed_by is None else routed_by)
        parts = [linear(x[:, None], ids) for linear in self.gate_up]
        gate, up = parts if len(parts) == 2 else split(parts[0], self.inner, self.inner)
        results = self.down(self.activate(gate, up), ids) * shares[..., None]
        return functools.reduce(operator.add, (results[:, slot] for slot in range(self.used)))

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        return ops.glu(self.activation, gate, up)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The share and the id of each chosen expert, as `[tokens, used]`."""
        scores = self.router(x)
        if self.renormalize:
            best, ids = ops.top_k(scores, k=self.used)
            shares = ops.softmax(best)
        else:
            shares, ids = ops.top_k(ops.softmax(scores), k=self.used)
        return shares, ids
