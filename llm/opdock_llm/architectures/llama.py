"""Llama, and the models that share its shape, such as SmolLM and TinyLlama."""

from dataclasses import dataclass
from typing import Self

from opdock import Tensor, ops
from opdock_llm.architecture import Architecture, KeyValues, Linear, RmsNorm
from opdock_llm.batch import Batch
from opdock_llm.checkpoint import Checkpoint
from opdock_llm.rotary import Rotary


@dataclass(frozen=True)
class Config:
    width: int
    heads: int
    kv_heads: list[int]
    """By layer."""
    head_size: int
    eps: float

    @classmethod
    def read(cls, c: Checkpoint) -> Self:
        layers = c.count("block_count", "num_hidden_layers")
        if layers > len(c):
            c.fail(f"it has {layers} layers by its settings, but only {len(c)} tensors")
        if f"blk.{layers}.attn_norm.weight" in c:
            c.fail(f"it has {layers} layers by its settings, but tensors for more")
        for setting, tensor in ("attention_bias", "attn_q"), ("mlp_bias", "ffn_up"):
            if c.setting(None, setting) and f"blk.0.{tensor}.bias" not in c:
                c.fail(f"{setting} is set in config.json, but it has no such biases")
        if (activation := c.setting(None, "hidden_act")) not in (None, "silu", "swish"):
            c.fail(f"the activation {activation!r} is not supported; llama uses silu")
        width = c.count("embedding_length", "hidden_size")
        heads = c.count("attention.head_count", "num_attention_heads")
        kv_heads = c.counts(layers, "attention.head_count_kv", "num_key_value_heads", default=heads)
        if any(heads % count for count in kv_heads):
            c.fail(f"its {heads} heads cannot share {max(kv_heads)} key and value heads evenly")
        head_size = c.count("attention.key_length", "head_dim", default=width // heads)
        eps = c.number("attention.layer_norm_rms_epsilon", "rms_norm_eps", default=1e-6)
        return cls(width, heads, kv_heads, head_size, eps)


class Layer:
    def __init__(self, c: Checkpoint, config: Config, index: int) -> None:
        self.index, self.head_size = index, config.head_size
        name, width = f"blk.{index}", config.width
        q_width, kv_width = (n * config.head_size for n in (config.heads, config.kv_heads[index]))
        self.attention_norm = RmsNorm(c.weight(f"{name}.attn_norm.weight", width), config.eps)
        self.q = Linear.load(c, f"{name}.attn_q", q_width, width)
        self.k = Linear.load(c, f"{name}.attn_k", kv_width, width)
        self.v = Linear.load(c, f"{name}.attn_v", kv_width, width)
        self.output = Linear.load(c, f"{name}.attn_output", width, q_width)
        self.ffn_norm = RmsNorm(c.weight(f"{name}.ffn_norm.weight", width), config.eps)
        self.gate = Linear.load(c, f"{name}.ffn_gate", None, width)
        self.up = Linear.load(c, f"{name}.ffn_up", self.gate.outputs, width)
        self.down = Linear.load(c, f"{name}.ffn_down", width, self.gate.outputs)

    def attend(self, batch: Batch, rotary: Rotary, x: Tensor) -> Tensor:
        tokens, x = x.shape[0], self.attention_norm(x)
        q, k, v = (part(x).reshape(tokens, -1, self.head_size) for part in (self.q, self.k, self.v))
        q, k = batch.rotate(rotary, q), batch.rotate(rotary, k)
        batch.store(self.index, k, v)
        mixed = batch.attend(self.index, q, scale=self.head_size**-0.5)
        return self.output(mixed.reshape(tokens, -1))

    def feed_forward(self, x: Tensor) -> Tensor:
        x = self.ffn_norm(x)
        return self.down(ops.glu("silu", self.gate(x), self.up(x)))


class Llama(Architecture):
    names = ("llama",)

    def __init__(self, checkpoint: Checkpoint) -> None:
        c, config = checkpoint, Config.read(checkpoint)
        self.embedding = c.weight("token_embd.weight", None, config.width)
        self.vocab_size = self.embedding.shape[0]
        self.context_length = c.count("context_length", "max_position_embeddings", default=2048)
        self.layers = [Layer(c, config, index) for index in range(len(config.kv_heads))]
        self.norm = RmsNorm(c.weight("output_norm.weight", config.width), config.eps)
        tied = c.setting(None, "tie_word_embeddings")
        if tied is None:
            tied = "output.weight" not in c
        self.head = (
            Linear(self.embedding)
            if tied
            else Linear.load(c, "output", self.vocab_size, config.width)
        )
        self.caches = {
            index: KeyValues(heads, config.head_size, config.head_size)
            for index, heads in enumerate(config.kv_heads)
        }
        # GGUF permutes the rows of q and k, which brings the two members of a pair together.
        pairs = "adjacent" if c.is_gguf else "halves"
        self.rotaries = (Rotary.from_checkpoint(c, config.head_size, pairs),)

    def __call__(self, batch: Batch) -> Tensor:
        x = ops.gather_rows(batch.graph.tensor(self.embedding), batch.tokens)
        for layer in self.layers:
            x = x + layer.attend(batch, self.rotaries[0], x)
            if layer is self.layers[-1]:
                x = batch.wanted(x)  # From here on, no row affects another.
            x = x + layer.feed_forward(x)
        return self.head(self.norm(x))
