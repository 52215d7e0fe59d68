"""Qwen3.5's vision: a transformer over an image of any size, and an MLP that merges its patches."""

import math
from typing import Any, ClassVar

import numpy as np

from opdock import Tensor, Weight, ops
from opdock.backend import Array
from opdock.dtypes import Bytes, f32
from opdock_llm.architectures.qwen35 import Qwen35
from opdock_llm.architectures.vision.encoder import Block, Encoder, ImageTokens, Inputs, Markers
from opdock_llm.architectures.vision.tiling import grid_within
from opdock_llm.modeling.images import Style
from opdock_llm.modeling.layers import TANH_GELU, Heads, Linear, Scope, exact_gelu
from opdock_llm.modeling.model_file import ModelFile

MIN_TOKENS, MAX_TOKENS = 64, 4096
"""The default bounds for an image. The published processor's 16,384 would reserve over 1 GB."""

_VISUAL = r"(?:visual|vision_tower)\."
_LAYER_NAMES = {
    "norm1": "ln1",
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "norm2": "ln2",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
}


class Qwen35Block(Block):
    def __init__(self, scope: Scope, heads: int) -> None:
        self.heads, width = heads, scope.width
        self.norm, self.ffn_norm = scope.layer_norm("ln1"), scope.layer_norm("ln2")
        self.q, self.k, self.v = scope.linear("attn_qkv", 3 * width).split(width, width, width)
        self.output, self.up = scope.linear("attn_out", width), scope.linear("ffn_up", None)
        self.down = scope.linear("ffn_down", width, self.up.outputs)

    def keys_and_values(self, x: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        x = self.norm(x)
        return self._turned(self.k(x), inputs), self.v(x).reshape(x.shape[0], self.heads, -1)

    def queries(self, x: Tensor, inputs: Inputs) -> Tensor:
        return self._turned(self.q(self.norm(x)), inputs)

    def __call__(self, x: Tensor, mixed: Tensor) -> Tensor:
        x = x + self.output(mixed)
        return x + self.down(ops.unary("gelu", self.up(self.ffn_norm(x))))

    def _turned(self, x: Tensor, inputs: Inputs) -> Tensor:
        x, angles = x.reshape(x.shape[0], self.heads, -1), inputs["angles"]
        return ops.rope(x, angles[:, 0], angles[:, 1], pairs="halves")


class Qwen35Vision(Encoder):
    projector, model_types, family = "qwen3vl_merger", ("qwen3_5", "qwen3_5_moe"), Qwen35
    markers = Markers("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
    defaults: ClassVar[dict[str, Any]] = {
        "hidden_size": 1152,
        "depth": 27,
        "num_heads": 16,
        "patch_size": 16,
    }
    names: ClassVar[dict[str, str]] = {
        _VISUAL + r"patch_embed\.proj": "patch_embd",
        _VISUAL + "pos_embed": "position_embd",
        _VISUAL + r"merger\.norm": "post_ln",
        _VISUAL + r"merger\.linear_fc1": "mm.0",
        _VISUAL + r"merger\.linear_fc2": "mm.2",
        **{
            rf"{_VISUAL}blocks\.(\d+)\.{old}": rf"blk.\1.{new}" for old, new in _LAYER_NAMES.items()
        },
    }

    def __init__(self, file: ModelFile, text: ModelFile, sizes: ImageTokens) -> None:
        file.require(None, "hidden_act", among=TANH_GELU)
        if any(name.startswith("deepstack.") for name in file.file.weights):
            file.fail("it has deepstack layers, so it is Qwen3-VL's projector and not Qwen3.5's")
        width = file.count("embedding_length", "hidden_size")
        self.read_common(file, width, mean=0.5, deviation=0.5)
        self.style = Style(spatial=True)
        self.merge = file.count("spatial_merge_size", "spatial_merge_size", default=2)
        self._limit_sizes(file, sizes)

        scope, heads = self.scope, file.count("attention.head_count", "num_heads")
        if self.width % heads:
            file.fail(f"its vision width of {self.width} does not divide among {heads} heads")
        size = self.width // heads
        self.read_attention(file, Heads(heads, heads, size), scale=size**-0.5, base=10000)
        self.patch_embedding = Linear(self._still(file), scope.bias("patch_embd", self.width))
        self.places = file.weight("position_embd.weight", None, self.width)
        self.blocks = [Qwen35Block(layer, heads) for layer in scope.layers()]
        merged = self.width * self.merge**2
        self.norm, self.up = scope.layer_norm("post_ln"), scope.linear("mm.0", merged, merged)
        self.down = scope.linear("mm.2", None, merged)
        self.output_width = self.down.outputs

    def grid(self, height: int, width: int) -> tuple[int, int]:
        start = round(height / self.side), round(width / self.side)
        return grid_within((height, width), start, self.side, self._min_pixels, self._max_pixels)

    def position_inputs(self, cells: Array, grid: tuple[int, int]) -> dict[str, Array]:
        """Bilinear interpolation in the table, which is a square stretched over the image."""
        last = math.isqrt(self.places.shape[0]) - 1
        at = cells * last / np.maximum(np.array(grid) - 1, 1)
        near = np.minimum(at.astype(int)[..., None] + [0, 1], last)  # [patches, axis, 2]
        shares = np.stack([1 - at % 1, at % 1], axis=-1)
        rows = near[:, 0, :, None] * (last + 1) + near[:, 1, None]
        shares = shares[:, 0, :, None] * shares[:, 1, None]
        return {"places": rows.reshape(-1, 4), "shares": shares.reshape(-1, 4)}

    def project(self, x: Tensor) -> Tensor:
        return self.down(exact_gelu(self.up(self.norm(x).reshape(-1, self.up.outputs))))

    def _limit_sizes(self, file: ModelFile, sizes: ImageTokens) -> None:
        token = self.side**2
        most = "image_max_pixels", "processor.max_pixels", "processor.size.longest_edge"
        least = "image_min_pixels", "processor.min_pixels", "processor.size.shortest_edge"
        usual = min(file.count(*most, default=MAX_TOKENS * token), MAX_TOKENS * token)
        asked = token * (sizes.fewest or 0)
        self._max_pixels = token * sizes.most if sizes.most else max(usual, asked, token)
        fewest = asked or file.count(*least, default=MIN_TOKENS * token)
        self._min_pixels = min(fewest, self._max_pixels)
        self.max_tokens = self._max_pixels // token

    def _still(self, file: ModelFile) -> Weight:
        """The patch embedding for a still image: the sum of those for each frame of a video."""
        area, name = self.patch**2, "patch_embd.weight"
        if file.is_gguf:
            parts = [file.weight(x, self.width, 3 * area, exact=True) for x in (name, f"{name}.1")]
        else:
            frames = file.count(None, "temporal_patch_size", default=2)
            parts = [file.weight(name, self.width, 3 * frames * area, exact=True)]

        def source(start: int, stop: int) -> Bytes:
            rows = (
                f32.decode(x.read(start, stop)).reshape(stop - start, 3, -1, area) for x in parts
            )
            return f32.encode(np.concatenate([*rows], axis=2).sum(axis=2))

        return Weight(parts[0].name, f32, (self.width, 3 * area), source)
