"""The vision transformer of CLIP and SigLIP, to which a family adds its projector and tiling."""

import math
import warnings
from typing import Any, ClassVar

from PIL.Image import Resampling

from opdock import Tensor, ops
from opdock.backend import Array
from opdock_llm.architectures.vision.encoder import Block, Encoder, ImageTokens, Inputs
from opdock_llm.architectures.vision.tiling import Layout, Size
from opdock_llm.modeling.images import Style
from opdock_llm.modeling.layers import SILU, TANH_GELU, Heads, Linear, Rowwise, Scope, exact_gelu
from opdock_llm.modeling.model_file import ModelFile
from opdock_llm.modeling.weights import reshaped

_TOWER = r"(?:(?:_?vision_tower|vision_model)\.)+"
_LAYER_NAMES = {
    "layer_norm1": "ln1",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.out_proj": "attn_out",
    "layer_norm2": "ln2",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
}
NAMES = {
    _TOWER + r"embeddings\.patch_embedding": "patch_embd",
    _TOWER + r"embeddings\.position_embedding": "position_embd",
    _TOWER + r"embeddings\.class_embedding": "class_embd",
    _TOWER + "pre_layrnorm": "pre_ln",
    _TOWER + "post_layernorm": "post_ln",
    **{rf"{_TOWER}encoder\.layers\.(\d+)\.{x}": rf"blk.\1.{y}" for x, y in _LAYER_NAMES.items()},
}
SIGLIP = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "layer_norm_eps": 1e-6,
}
"""What transformers assumes where a SigLIP's `vision_config` is silent."""


ACTIVATIONS: dict[str, Rowwise] = {
    "gelu": exact_gelu,
    "quick_gelu": lambda x: ops.glu("sigmoid", x * 1.702, x),
    **dict.fromkeys(TANH_GELU, lambda x: ops.unary("gelu", x)),
    **dict.fromkeys(SILU, lambda x: ops.unary("silu", x)),
}


def activation_of(file: ModelFile, key: str, default: str) -> Rowwise:
    return ACTIVATIONS[file.require(None, key, among=ACTIVATIONS) or default]


class VitBlock(Block):
    def __init__(self, scope: Scope, heads: int, activation: Rowwise) -> None:
        self.heads, self.activation, width = heads, activation, scope.width
        self.norm, self.ffn_norm = scope.layer_norm("ln1"), scope.layer_norm("ln2")
        self.q, self.k, self.v = (_biased(scope, f"attn_{part}", width) for part in "qkv")
        self.output, (up, down) = _biased(scope, "attn_out", width), _ffn_names(scope)
        self.up = _biased(scope, up, None)
        self.down = _biased(scope, down, width, self.up.outputs)

    def keys_and_values(self, x: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        x = self.norm(x)
        return self._heads(self.k(x)), self._heads(self.v(x))

    def queries(self, x: Tensor, inputs: Inputs) -> Tensor:
        return self._heads(self.q(self.norm(x)))

    def __call__(self, x: Tensor, mixed: Tensor) -> Tensor:
        x = x + self.output(mixed)
        return x + self.down(self.activation(self.up(self.ffn_norm(x))))

    def _heads(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], self.heads, -1)


def _biased(scope: Scope, name: str, outputs: int | None, inputs: int | None = None) -> Linear:
    weight = scope.weight(f"{name}.weight", outputs, inputs or scope.width)
    return Linear(weight, scope.weight(f"{name}.bias", weight.shape[0]))


def _ffn_names(scope: Scope) -> tuple[str, str]:
    """The FFN's first matrix and its second. llama.cpp's older converters swap their names."""
    if not scope.checkpoint.is_gguf:
        return "ffn_up", "ffn_down"
    outputs, inputs = scope.weight("ffn_up.weight", None, None).shape
    if outputs == inputs:
        cause = "are square, so it is not known which comes first; converters name them both ways"
        scope.checkpoint.fail(f"its vision tower's ffn_up and ffn_down {cause}")
    return ("ffn_down", "ffn_up") if outputs == scope.width else ("ffn_up", "ffn_down")


class Vit(Encoder):
    """A tower with learned positions and no RoPE. By default it sees one square of a fixed size."""

    defaults: ClassVar[dict[str, Any]] = SIGLIP
    resample = Resampling.BILINEAR

    def read_tower(
        self,
        file: ModelFile,
        mean: float | list[float] = 0.5,
        deviation: float | list[float] = 0.5,
        activation: str = TANH_GELU[0],
    ) -> None:
        """Finds all but the last norm. The defaults hold where the file is silent."""
        width = file.count("embedding_length", "hidden_size")
        file.require("num_channels", "num_channels", among=(3,))
        self.read_common(file, width, mean, deviation)
        scope, heads = self.scope, file.count("attention.head_count", "num_attention_heads")
        if width % heads:
            file.fail(f"its vision width of {width} does not divide among {heads} heads")
        self.heads, self.scale = Heads(heads, heads, width // heads), (width // heads) ** -0.5
        self.style, self.leading = Style(), int("class_embd" in file)
        self.first = reshaped(file.weight("class_embd", width), 1, width) if self.leading else None
        self.first_norm = scope.layer_norm("pre_ln") if self.leading else None
        weight = file.weight("patch_embd.weight", width, 3 * self.patch**2)
        bias = None if self.leading else file.weight("patch_embd.bias", width)
        self.patch_embedding = Linear(weight, bias)
        self.places = file.weight("position_embd.weight", None, width)
        function = activation_of(file, "hidden_act", activation)
        self.blocks = [VitBlock(layer, heads, function) for layer in scope.layers()]

    def read_tile(self, file: ModelFile, merge: int) -> None:
        """Reads the one size of square for which it has positions."""
        self.merge, self.tile = merge, file.count("image_size", "image_size")
        patches = self.tile // self.patch
        if not patches or self.places.shape[0] != patches**2 + self.leading:
            found = f"{self.places.shape[0]} position embeddings"
            file.fail(f"its image_size of {self.tile} has {patches**2} patches, but it has {found}")
        if patches % merge:
            file.fail(f"its {patches} x {patches} patches cannot merge in squares of {merge}")
        self.max_tokens = self.tokens_in((self.tile, self.tile))

    def merge_of(self, file: ModelFile, projection: str) -> int:
        """The side of the square of patches that a projection takes side by side."""
        inputs = file.weight(f"{projection}.weight", None, None).shape[1]
        merge = math.isqrt(inputs // self.width)
        if inputs != self.width * merge**2:
            file.fail(f"its projector's {inputs} inputs are no square of patches of {self.width}")
        return merge

    def note_fewest(self, file: ModelFile, sizes: ImageTokens) -> None:
        if sizes.most and sizes.most < (fewest := self.max_tokens - self.dropped):
            cause = f"an image takes at least {fewest} tokens, and not --image-max-tokens"
            warnings.warn(f"{file.file.path}: {cause} {sizes.most}", stacklevel=2)

    def grid(self, height: int, width: int) -> Size:
        return self.tile // self.side, self.tile // self.side

    def layout(self, height: int, width: int, max_side: int | None = None) -> Layout:
        size = self.tile, self.tile
        return Layout(size, size, [range(self.dropped, self.max_tokens)])

    def position_inputs(self, cells: Array, grid: Size) -> dict[str, Array]:
        return {"places": cells[:, 0] * grid[1] + cells[:, 1] + self.leading}

    def positions(self, inputs: Inputs) -> Tensor:
        places = inputs["places"]
        x = ops.gather_rows(places.graph.tensor(self.places), places)
        # Only the class token's place is within this table. Each of the others gathers zeros.
        return x + ops.gather_rows(places.graph.tensor(self.first), places) if self.first else x

    def embed(self, patches: Tensor, places: Tensor) -> Tensor:
        x = super().embed(patches, places)
        return self.first_norm(x) if self.first_norm else x
