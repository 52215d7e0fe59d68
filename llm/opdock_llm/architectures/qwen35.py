"""Qwen3.5: gated DeltaNet in most layers and gated attention in the rest, dense or routed."""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from opdock import Tensor, Weight, ops
from opdock_llm.modeling import weights
from opdock_llm.modeling.batch import Batch
from opdock_llm.modeling.export import Export
from opdock_llm.modeling.hugging_face import Dialect
from opdock_llm.modeling.layers import (
    SILU,
    Attention,
    Convolution,
    Experts,
    GatedFfn,
    Linear,
    Mixer,
    Rowwise,
    Scope,
    split,
)
from opdock_llm.modeling.model_file import ModelFile
from opdock_llm.modeling.transformer import PreNorm, Transformer

_L2_EPS = 1e-6

_DEFAULTS = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
}


def _convert(name: str, weight: Weight) -> Weight:
    if name == "ssm_a":
        return weights.mapped(weight, lambda log: -np.exp(log))
    if name.endswith("norm.weight") and name != "ssm_norm.weight":
        return weights.mapped(weight, lambda offset: 1 + offset)
    return weight


def _unfused(every: dict[str, Weight]) -> dict[str, Weight]:
    """llama.cpp's newer files join the projections of a DeltaNet in pairs."""
    result = dict(every)
    for name, weight in every.items():
        block, _, part = name.removesuffix(".weight").rpartition(".")
        output, rows = every.get(f"{block}.ssm_out.weight"), weight.shape[0]
        if part == "attn_qkv_gate" and output:
            cut, parts = max(0, rows - output.shape[-1]), ("attn_qkv", "attn_gate")
        elif part == "ssm_beta_alpha":
            cut, parts = rows // 2, ("ssm_beta", "ssm_alpha")
        else:
            continue
        del result[name]
        for each, span in zip(parts, ((0, cut), (cut, rows)), strict=True):
            own = f"{block}.{each}.weight"
            result[own] = replace(weights.rows(weight, *span), name=own)
    return result


class DeltaNet(Mixer):
    def __init__(self, layer: Scope) -> None:
        file = layer.checkpoint
        self.key_heads = file.count("ssm.group_count", "linear_num_key_heads")
        self.value_heads = heads = file.count("ssm.time_step_rank", "linear_num_value_heads")
        if heads % self.key_heads:
            file.fail(f"its {heads} value heads cannot share {self.key_heads} key heads evenly")
        self.key_size = file.count("ssm.state_size", "linear_key_head_dim")
        inner = file.count("ssm.inner_size", default=heads * self.key_size)
        value_size = file.count(None, "linear_value_head_dim", default=inner // heads or 1)
        self.widths = *[self.key_heads * self.key_size] * 2, heads * value_size
        # GGUF reorders the value heads, so that neighbours read different key heads.
        reordered = file.flag("ssm.v_head_reordered", default=file.is_gguf)
        self.order = "interleaved" if reordered else "grouped"

        self.qkv = layer.linear("attn_qkv", sum(self.widths))
        taps = file.count("ssm.conv_kernel", "linear_conv_kernel_dim")
        self.convolution = Convolution(layer, "ssm_conv1d", sum(self.widths), taps)
        alpha = layer.weight("ssm_alpha.weight", heads, layer.width, exact=True)
        bias = layer.weight("ssm_dt" if "ssm_dt" in layer else "ssm_dt.bias", heads)
        self.alpha = Linear(alpha, bias, scale=layer.scale("ssm_alpha"))
        self.rate = layer.weight("ssm_a", heads)
        self.beta = layer.linear("ssm_beta", heads, exact=True)
        self.gate = layer.linear("attn_gate", heads * value_size)
        self.norm = layer.rms_norm("ssm_norm", value_size)
        self.output = layer.linear("ssm_out", layer.width, heads * value_size)
        self.state = f"{layer.prefix}ssm_state"
        self.recurrences = self.convolution.recurrences | {
            self.state: (heads * self.key_size, value_size)
        }

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        tokens = x.shape[0]
        q, k, v = split(ops.unary("silu", self.convolution(batch, self.qkv(x))), *self.widths)
        q, k = self._scaled_to(self.key_size**-0.5, q), self._scaled_to(1, k)
        v = v.reshape(tokens, self.value_heads, -1)
        decay = x.graph.tensor(self.rate) * ops.unary("softplus", self.alpha(x))
        beta = ops.unary("sigmoid", self.beta(x))
        recalled = batch.gated_delta(self.state, q, k, v, decay, beta, heads=self.order)
        return self.output(ops.glu("silu", self.gate(x), self.norm(recalled).reshape(tokens, -1)))

    def _scaled_to(self, length: float, x: Tensor) -> Tensor:
        """Each key head at an L2 norm of `length`. An RMS norm would leave it at `sqrt(size)`."""
        size = self.key_size
        weight = x.graph.constant(np.full(size, length * size**-0.5))
        return ops.rms_norm(x.reshape(-1, self.key_heads, size), weight, eps=_L2_EPS / size)

    def export(self, export: Export) -> None:
        """Reorder the value heads as GGUF has them."""
        prefix, inner = self.state.removesuffix("ssm_state"), self.widths[2]
        export.keys["ssm.inner_size"] = inner
        heads = np.arange(self.value_heads).reshape(self.key_heads, -1).T.ravel()
        channels = np.arange(inner).reshape(len(heads), -1)[heads].ravel()
        keys = np.arange(2 * self.widths[0])
        after_keys = np.concatenate([keys, len(keys) + channels])
        orders = {
            **dict.fromkeys(("ssm_alpha.weight", "ssm_beta.weight", "ssm_a", "ssm_dt.bias"), heads),
            **dict.fromkeys(("attn_gate.weight", "ssm_out.weight"), channels),
            **dict.fromkeys(("attn_qkv.weight", "ssm_conv1d.weight"), after_keys),
        }
        for part, order in orders.items():
            weight, axis = export.tensors[prefix + part], int(part == "ssm_out.weight")
            export.tensors[prefix + part] = weights.taken(weight, order, axis)


class Qwen35(Transformer[PreNorm]):
    names: ClassVar[tuple[str, ...]] = ("qwen35", "qwen3_5", "qwen3_5_text")
    dialect = Dialect(_DEFAULTS, _NAMES, _convert, regroup=_unfused)

    def layer(self, scope: Scope) -> PreNorm:
        file = scope.checkpoint
        file.require(None, "hidden_act", among=SILU)
        file.require(None, "output_gate_type", among=SILU)
        file.require(None, "attn_output_gate", among=(True,))
        file.kinds(None, "layer_types", among=("full_attention", "linear_attention"))
        # Files state a layer's kind in several ways, but its tensors always tell.
        mixer = (
            Attention(scope, qk_norm=scope.rms_norm, gated=True)
            if "attn_output.weight" in scope
            else DeltaNet(scope)
        )
        return PreNorm(scope, mixer, self.ffn(scope), ffn_norm="post_attention_norm")

    def ffn(self, scope: Scope) -> Rowwise:
        return GatedFfn(scope, "silu")

    def export(self, file: ModelFile, export: Export) -> None:
        export.keys["rope.dimension_sections"] = [11, 11, 10, 0]
        super().export(file, export)
        recurrent = [isinstance(layer.mixer, DeltaNet) for layer in self.layers]
        export.keys["full_attention_interval"] = period = [*recurrent, False].index(False) + 1
        if recurrent != [(at + 1) % period != 0 for at in range(len(recurrent))]:
            export.keys["attention.recurrent_layers"] = recurrent
        nets = [layer.mixer for layer in self.layers if isinstance(layer.mixer, DeltaNet)]
        for net in nets:
            net.export(export)
        if all(recurrent) or any(x.widths[2] != x.value_heads * x.key_size for x in nets):
            export.beyond_llama_cpp("models with no attention, or with values wider than keys")


class Qwen35Moe(Qwen35):
    names = ("qwen35moe", "qwen3_5_moe", "qwen3_5_moe_text")
    dialect = Dialect(
        _DEFAULTS
        | {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2}
        | {"num_experts_per_tok": 8},
        _NAMES,
        _convert,
        regroup=_unfused,
    )

    def ffn(self, scope: Scope) -> Rowwise:
        scope.checkpoint.require("expert_weights_norm", "norm_topk_prob", among=(True,))
        routed, shared = Experts(scope, "silu"), GatedFfn(scope, "silu", "_shexp")
        vector = scope.weight("ffn_gate_inp_shexp.weight", scope.width)
        gate = Linear(weights.reshaped(vector, 1, scope.width))
        return lambda x: routed(x) + ops.unary("sigmoid", gate(x)) * shared(x)
