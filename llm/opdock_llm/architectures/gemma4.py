"""Gemma 4: wider global heads, shared keys and values, an input for each layer, and experts."""

import math
from typing import ClassVar

from opdock import Tensor, ops
from opdock_llm.architectures.gemma import DEFAULTS, NAMES, Gemma, Sandwich, normed
from opdock_llm.modeling import weights
from opdock_llm.modeling.batch import Batch
from opdock_llm.modeling.export import Export
from opdock_llm.modeling.hugging_face import Dialect
from opdock_llm.modeling.layers import Attention, Experts, GatedFfn, Heads, RmsNorm, Rowwise, Scope
from opdock_llm.modeling.model_file import ModelFile

_DEFAULTS = DEFAULTS | {
    "num_hidden_layers": 30,
    "global_head_dim": 512,
    "rope_parameters": {
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1e6,
        }
    },
}
_NAMES = NAMES | {
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}


class LayerInputs:
    """A small vector for each token and layer, from the token's id and its embedding."""

    def __init__(self, scope: Scope, size: int) -> None:
        self.shape, self.width = (scope.checkpoint.layers, size), scope.width
        self.table = scope.weight("per_layer_token_embd.weight", None, math.prod(self.shape))
        self.project = scope.linear("per_layer_model_proj", math.prod(self.shape))
        self.norm = scope.rms_norm("per_layer_proj_norm", size)
        self.pad = scope.checkpoint.optional_count(None, "pad_token_id")

    def __call__(self, batch: Batch, embedded: Tensor, images: bool) -> Tensor:
        ids = batch.tokens
        if images:  # An image's tokens look up the padding token's row.
            ids = ops.where(ops.binary("lt", ids, 0), self.pad, ids)
        shape = (embedded.shape[0], *self.shape)
        projected = self.norm(self.project(embedded).reshape(*shape) / math.sqrt(self.width))
        looked_up = ops.gather_rows(batch.graph.tensor(self.table), ids).reshape(*shape)
        return (projected + looked_up * math.sqrt(shape[2])) / math.sqrt(2)


class DenseAndRouted:
    def __init__(self, scope: Scope, dense: Rowwise) -> None:
        self.dense, self.after_dense = dense, scope.rms_norm("post_ffw_norm_1")
        scale, root = scope.weight("ffn_gate_inp.scale", scope.width), math.sqrt(scope.width)
        self.router_norm = RmsNorm(weights.mapped(scale, lambda each: each / root), scope.eps)
        self.experts, self.experts_norm = Experts(scope, "gelu"), scope.rms_norm("pre_ffw_norm_2")
        self.after_experts = scope.rms_norm("post_ffw_norm_2")

    def __call__(self, x: Tensor) -> Tensor:
        routed = self.experts(self.experts_norm(x), routed_by=self.router_norm(x))
        return self.after_dense(self.dense(x)) + self.after_experts(routed)


class Gemma4Layer(Sandwich):
    def __init__(self, scope: Scope, attention: Attention, input_size: int) -> None:
        ffn = normed(scope, GatedFfn(scope, "gelu"))
        if scope.checkpoint.flag(None, "enable_moe_block", default="ffn_gate_inp.weight" in scope):
            ffn = DenseAndRouted(scope, ffn)
        super().__init__(scope, attention, ffn)
        if input_size:
            self.input_gate = scope.linear("inp_gate", input_size)
            self.input_projection = scope.linear("proj", scope.width, input_size)
            self.after_input = scope.rms_norm("post_norm")
        scale = "layer_output_scale.weight"
        self.scale = scope.weight(scale, 1) if scale in scope else None

    def __call__(self, batch: Batch, x: Tensor, own_input: Tensor | None = None) -> Tensor:
        x = super().__call__(batch, x)
        if own_input is not None:
            gated = ops.glu("gelu", self.input_gate(x), self.needed(batch, own_input))
            x = x + self.after_input(self.input_projection(gated))
        return x * x.graph.tensor(self.scale) if self.scale else x


class Gemma4(Gemma[Gemma4Layer]):
    names: ClassVar[tuple[str, ...]] = ("gemma4", "gemma4_text")
    dialect = Dialect(
        _DEFAULTS | {"sliding_window": 512, "hidden_size_per_layer_input": 256},
        _NAMES,
        aliases={"ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"},
    )

    def __init__(self, file: ModelFile) -> None:
        keys = "embedding_length_per_layer_input", "hidden_size_per_layer_input"
        size = file.optional_count(*keys)
        shared = file.optional_count("attention.shared_kv_layers", "num_kv_shared_layers")
        self.input_size, self.storing = size, file.layers - shared
        super().__init__(file)
        self.inputs = LayerInputs(self.scope, size) if size else None

    def sliding(self, file: ModelFile) -> list[bool]:
        *layers, last = super().sliding(file)
        return [*layers, last and file.is_gguf]  # transformers makes the last layer global.

    def layer(self, scope: Scope) -> Gemma4Layer:
        file, window = scope.checkpoint, self.windows[scope.index]
        lacks_v = file.is_gguf and "attn_v.weight" not in scope
        v_is_k = file.flag(None, "attention_k_eq_v", default=lacks_v)
        heads = self._heads(scope) if window is None else scope.heads("_swa")
        attention = Attention(
            scope,
            heads,
            window=window,
            local_rope=window is not None,
            scale=1,
            qk_norm=scope.rms_norm,
            v_norm=RmsNorm(None, scope.eps),
            v_is_k=v_is_k and window is None and "attn_qkv.weight" not in scope,
            source=self.source(scope, heads),
        )
        return Gemma4Layer(scope, attention, self.input_size)

    def body(self, batch: Batch, x: Tensor) -> Tensor:
        inputs = self.inputs(batch, x, images=batch.takes_images) if self.inputs else None
        for at, layer in enumerate(self.layers):
            x = layer(batch, x, None if inputs is None else inputs[:, at])
        return x

    def _heads(self, scope: Scope) -> Heads:
        """A global layer's heads. Before `per_layer_config`, config.json had keys for them."""
        file, heads = scope.checkpoint, scope.heads()
        if file.is_gguf or file.setting(None, "per_layer_config") is not None:
            return heads
        own = file.flag(None, "attention_k_eq_v")
        key_value = own and file.optional_count(None, "num_global_key_value_heads")
        return Heads(heads.query, key_value or heads.key_value, file.count(None, "global_head_dim"))

    def source(self, scope: Scope, heads: Heads) -> int | None:
        """The earlier layer whose KV cache this one reads, or None if it has its own."""
        if scope.index < self.storing:
            return None
        file, window = scope.checkpoint, self.windows[scope.index]
        unused = "k.weight", "k.bias", "v.weight", "v.bias", "k_norm.weight"
        file.skip(*(f"{scope.prefix}attn_{name}" for name in unused))
        alike = [at for at in range(self.storing) if self.windows[at] == window]
        if not alike:
            file.fail(f"layer {scope.index} shares keys and values, but none of its kind has any")
        return alike[-1]

    def export(self, file: ModelFile, export: Export) -> None:
        fused = {name: x for name, x in export.tensors.items() if "gate_up_exps" in name}
        export.tensors = {name: x for name, x in export.tensors.items() if name not in fused}
        super().export(file, export)
        export.architecture, size = "gemma4", min(x.key_size for x in self.caches.values())
        export.tensors |= fused  # llama.cpp's Gemma 4 has always had them as one.
        export.keys |= {
            "attention.sliding_window_pattern": [window is not None for window in self.windows],
            "attention.key_length_swa": size,
            "attention.value_length_swa": size,
            "embedding_length_per_layer_input": self.input_size,
        }


class Gemma4Unified(Gemma4):
    names = ("gemma4_unified", "gemma4_unified_text")
    dialect = Dialect(
        _DEFAULTS | {"sliding_window": 1024, "max_position_embeddings": 262144}, _NAMES
    )
