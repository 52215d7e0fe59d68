"""Gemma 4's vision: a transformer whose patches are pooled. A unified model has no layers."""

import math
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from opdock import Tensor, Weight, dtypes, ops
from opdock.backend import Array
from opdock_llm.architectures.gemma4 import Gemma4
from opdock_llm.architectures.vision.encoder import Block, Encoder, ImageTokens, Inputs, Markers
from opdock_llm.modeling import weights
from opdock_llm.modeling.hugging_face import LLAMA_NAMES
from opdock_llm.modeling.images import Style
from opdock_llm.modeling.layers import TANH_GELU, Heads, RmsNorm, Scope
from opdock_llm.modeling.model_file import ModelFile

_LAYER_NAMES = LLAMA_NAMES | {
    "input_layernorm": "ln1",
    "self_attn.o_proj": "attn_out",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
}
_PROJECTION = {
    r"embed_vision\.(?:multimodal_embedder\.)?embedding_projection": "mm.input_projection"
}
_EMBEDDER = r"(?:vision_embedder|embed_vision)\."
_TORCH_EPS = 1e-5


class Clipped:
    """A linear layer. The small models clip its input and its output, as they were trained to."""

    def __init__(self, scope: Scope, name: str, outputs: int | None, inputs: int | None = None):
        self.linear = scope.linear(name, outputs, inputs)
        self.before, self.after = (self._bounds(scope, f"{name}.{x}") for x in ("input", "output"))

    def __call__(self, x: Tensor) -> Tensor:
        return self._clip(self.linear(self._clip(x, self.before)), self.after)

    @staticmethod
    def _bounds(scope: Scope, stem: str) -> dict[str, float]:
        """The finite bounds, by the kind of op that applies each."""
        bounds = {}
        for kind, name, unbounded in ("max", "_min", -math.inf), ("min", "_max", math.inf):
            if stem + name in scope:
                weight = scope.weight(stem + name, 1)
                if math.isfinite(bound := dtypes.f32.decode(weight.read()).item()):
                    bounds[kind] = bound
                elif bound != unbounded:
                    scope.checkpoint.fail(f"tensor {weight.name!r} is {bound}, which is no bound")
        return bounds

    @staticmethod
    def _clip(x: Tensor, bounds: dict[str, float]) -> Tensor:
        for kind, bound in bounds.items():
            x = ops.binary(kind, x, bound)
        return x


class Gemma4Block(Block):
    def __init__(self, scope: Scope, heads: Heads) -> None:
        query, key_value, self.size = heads
        self.norm, self.after_attention = scope.rms_norm("ln1"), scope.rms_norm("attn_post_norm")
        self.q = Clipped(scope, "attn_q", query * self.size)
        self.k, self.v = (Clipped(scope, f"attn_{x}", key_value * self.size) for x in "kv")
        self.q_norm, self.k_norm = (scope.rms_norm(f"attn_{x}_norm", self.size) for x in "qk")
        self.v_norm = RmsNorm(None, scope.eps)
        self.output = Clipped(scope, "attn_out", scope.width, query * self.size)
        self.ffn_norm, self.after_ffn = scope.rms_norm("ln2"), scope.rms_norm("ffn_post_norm")
        self.gate = Clipped(scope, "ffn_gate", None)
        self.up = Clipped(scope, "ffn_up", inner := self.gate.linear.outputs)
        self.down = Clipped(scope, "ffn_down", scope.width, inner)

    def keys_and_values(self, x: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        x = self.norm(x)
        k, v = self.k_norm(self._heads(self.k(x))), self.v_norm(self._heads(self.v(x)))
        return _turned(k, inputs["angles"]), v

    def queries(self, x: Tensor, inputs: Inputs) -> Tensor:
        return _turned(self.q_norm(self._heads(self.q(self.norm(x)))), inputs["angles"])

    def __call__(self, x: Tensor, mixed: Tensor) -> Tensor:
        x = x + self.after_attention(self.output(mixed))
        normed = self.ffn_norm(x)
        return x + self.after_ffn(self.down(ops.glu("gelu", self.gate(normed), self.up(normed))))

    def _heads(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], -1, self.size)


def _turned(x: Tensor, angles: Tensor) -> Tensor:
    """Each half of a head is a RoPE of its own: the first by the column, the second by the row."""
    pairs, out = x.shape[2] // 4, x.graph.empty(x.dtype, x.shape)
    for half, axis in enumerate((1, 0)):
        own = slice(2 * pairs * half, 2 * pairs * (half + 1))
        cos, sin = (angles[:, at, pairs * axis : pairs * (axis + 1)] for at in range(2))
        ops.rope(x[..., own], cos, sin, pairs="halves", out=out[..., own])
    return out


class _Common(Encoder):
    """What Gemma 4's towers share. They scale an image up or down to the most tokens allowed."""

    family, markers = Gemma4, Markers("<|image>", "<|image|>", "<image|>")

    def __init__(
        self, file: ModelFile, sizes: ImageTokens, width: int, table: Weight, axis: int
    ) -> None:
        """`table` has the position embeddings of the columns and the rows, along its `axis`."""
        self.read_common(file, width, mean=0, deviation=1)
        self.merge = file.count("projector.scale_factor", "pooling_kernel_size", default=3)
        self.max_tokens = sizes.most or file.count(None, "processor.max_soft_tokens", default=280)
        self._longest, self._channels_last = table.shape[1 - axis], not file.is_gguf
        self._strides = (1, self._longest) if axis == 0 else (2, 1)
        self.places = weights.reshaped(table, 2 * self._longest, width)
        self.projection = self.scope.linear("mm.input_projection", None)
        self.output_width = self.projection.outputs

    def grid(self, height: int, width: int) -> tuple[int, int]:
        side = self.side
        factor = math.sqrt(self.max_tokens * side**2 / (height * width))
        rows, columns = (math.floor(factor * length / side) for length in (height, width))
        if not rows * columns:
            rows, columns = height // width, width // height
        most = min(self.max_tokens, self._longest // self.merge)
        return max(1, min(rows, most)), max(1, min(columns, most))

    def position_inputs(self, cells: Array, grid: tuple[int, int]) -> dict[str, Array]:
        along, across = self._strides
        return {"places": cells[:, ::-1] * along + [0, across], "shares": np.ones(cells.shape)}

    def flatten(self, patches: Array) -> Array:
        stored = patches.reshape(len(patches), -1)
        return stored if self._channels_last else super().flatten(patches)

    def project(self, x: Tensor) -> Tensor:
        return self.projection(ops.rms_norm(x, eps=self.scope.eps))


class Gemma4Vision(_Common):
    projector, model_types = "gemma4v", ("gemma4",)
    defaults: ClassVar[dict[str, Any]] = {
        "hidden_size": 768,
        "num_hidden_layers": 16,
        "num_attention_heads": 12,
        "patch_size": 16,
    }
    names: ClassVar[dict[str, str]] = _PROJECTION | {
        r"vision_tower\.patch_embedder\.input_proj": "patch_embd",
        r"vision_tower\.patch_embedder\.position_embedding_table": "position_embd.weight",
        r"vision_tower\.(std_bias|std_scale)": r"\1",
        **{
            rf"vision_tower\.encoder\.layers\.(\d+)\.{old}(?:\.linear)?": rf"blk.\1.{new}"
            for old, new in _LAYER_NAMES.items()
        },
    }

    def __init__(self, file: ModelFile, text: ModelFile, sizes: ImageTokens) -> None:
        width = file.count("embedding_length", "hidden_size")
        table = file.weight("position_embd.weight", 2, None, width)
        super().__init__(file, sizes, width, table, axis=0)
        file.require(None, "hidden_activation", among=TANH_GELU)
        self.mean, self.deviation = self.mean + self.deviation / 2, self.deviation / 2  # To ±1.
        self.patch_embedding = self.scope.linear("patch_embd", width, 3 * self.patch**2)
        self.read_attention(file, self._heads(file), scale=1, base=100)
        self.blocks = [Gemma4Block(scope, self.heads) for scope in self.scope.layers()]
        standardize = file.flag(None, "standardize", default="std_bias" in file)
        self.standard = [file.weight(f"std_{x}", width) for x in ("bias", "scale") if standardize]
        # GGUF does not say. The models with an input for each layer are the causal ones.
        if text.is_gguf:
            bidirectional = not text.optional_count("embedding_length_per_layer_input")
        else:
            bidirectional = text.setting(None, "use_bidirectional_attention") == "vision"
        self.style = Style(bidirectional="sliding" if bidirectional else None)

    def project(self, x: Tensor) -> Tensor:
        square = self.merge**2
        total = ops.reduce("sum", x.reshape(-1, square, self.width).transpose(0, 2, 1))
        x = total.reshape(-1, self.width) * (math.sqrt(self.width) / square)
        if self.standard:
            bias, scale = map(x.graph.tensor, self.standard)
            x = (x - bias) * scale
        return super().project(x)

    def _heads(self, file: ModelFile) -> Heads:
        query = file.count("attention.head_count", "num_attention_heads")
        size = file.weight("blk.0.attn_q_norm.weight", None).shape[0]
        key_value = file.weight("blk.0.attn_k.weight", None, self.width).shape[0] // size
        if not key_value or query % key_value:
            file.fail(f"its {query} vision heads cannot share {key_value} KV heads evenly")
        return Heads(query, key_value, size)


class Gemma4UnifiedVision(_Common):
    projector, model_types = "gemma4uv", ("gemma4_unified",)
    defaults: ClassVar[dict[str, Any]] = {"patch_size": 16}
    names: ClassVar[dict[str, str]] = _PROJECTION | {
        _EMBEDDER + r"patch_ln(\d)": r"patch_norm.\1",
        _EMBEDDER + "pos_norm": "patch_norm.3",
        _EMBEDDER + "patch_dense": "patch_embd",
        _EMBEDDER + "pos_embedding": "position_embd.weight",
    }

    def __init__(self, file: ModelFile, text: ModelFile, sizes: ImageTokens) -> None:
        width = file.weight("patch_embd.bias", None).shape[0]
        axes = (2, None) if file.is_gguf else (None, 2)
        table = file.weight("position_embd.weight", *axes, width)
        super().__init__(file, sizes, width, table, axis=0 if file.is_gguf else 1)
        self.patch, self.merge = self.side, 1
        self.patch_embedding = self.scope.linear("patch_embd", width, inputs := 3 * self.patch**2)
        scope = replace(self.scope, eps=_TORCH_EPS)
        sizes_by_name = {"patch_norm.1": inputs, "patch_norm.2": width, "patch_norm.3": width}
        self.norms = [scope.layer_norm(name, size) for name, size in sizes_by_name.items()]
        causal = not text.is_gguf and text.setting(None, "use_bidirectional_attention") != "vision"
        self.style = Style() if causal else Style(bidirectional="all", ignores_windows=True)

    def embed(self, patches: Tensor, places: Tensor) -> Tensor:
        first, second, third = self.norms
        return third(second(self.patch_embedding(first(patches))) + places)
