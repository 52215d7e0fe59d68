"""Gemma 3's vision: SigLIP on one square, whose patches are averaged in groups."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from opdock import Tensor, Weight, dtypes, ops
from opdock_llm.architectures.gemma3 import Gemma3
from opdock_llm.architectures.vision import vit
from opdock_llm.architectures.vision.encoder import ImageTokens, Markers
from opdock_llm.files import Folder, GgufFile
from opdock_llm.modeling import weights
from opdock_llm.modeling.images import Style
from opdock_llm.modeling.layers import Linear, RmsNorm
from opdock_llm.modeling.model_file import ModelFile

_OLLAMA_NAMES = {
    "_embedding.": "_embd.",
    "post_layernorm": "post_ln",
    "layer_norm": "ln",
    "attn_output": "attn_out",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    "mm.mm_": "mm.",
}
_OLLAMA_TOKENS = "gemma3.mm.tokens_per_image"
_TOKENS, _MERGE = 256, 4


class Gemma3Vision(vit.Vit):
    projector, model_types, family = "gemma3", ("gemma3",), Gemma3
    markers = Markers("\n\n<start_of_image>", "<start_of_image>", "<end_of_image>\n\n")
    outer_settings = ("mm_tokens_per_image",)
    names: ClassVar[dict[str, str]] = vit.NAMES | {
        r"multi_modal_projector\.mm_input_projection_weight": "mm.input_projection.weight",
        r"multi_modal_projector\.mm_soft_emb_norm": "mm.soft_emb_norm",
    }

    @classmethod
    def adapt(cls, file: GgufFile | Folder) -> GgufFile | Folder:
        """ollama keeps the tower in the model's own file, under other names."""
        if isinstance(file, Folder) or "gemma3.vision.block_count" not in file.metadata:
            return file
        keys = {f"clip.{key.removeprefix('gemma3.')}": x for key, x in file.metadata.items()}
        keys["clip.vision.tokens_per_image"] = file.metadata.get(_OLLAMA_TOKENS, _TOKENS)
        return replace(file, metadata={**keys, **file.metadata}, weights=_respelled(file.weights))

    def __init__(self, file: ModelFile, text: ModelFile, sizes: ImageTokens) -> None:
        self.read_tower(file)
        self.read_tile(file, self._merge(file))
        self.note_fewest(file, sizes)
        file.require(None, "processor.size", among=({"height": self.tile, "width": self.tile},))
        file.require(None, "processor.do_pan_and_scan", among=(False,))
        self.style, self.norm = Style(bidirectional="all"), self.scope.layer_norm("post_ln")
        gain = file.weight("mm.soft_emb_norm.weight", self.width)
        gain = gain if file.is_gguf else weights.mapped(gain, lambda offset: 1 + offset)
        self.token_norm = RmsNorm(gain, self.scope.eps)
        matrix = file.weight("mm.input_projection.weight", self.width, None)
        self.projection = Linear(weights.transposed(matrix.astype(dtypes.f32)))
        self.output_width = self.projection.outputs

    def project(self, x: Tensor) -> Tensor:
        squares = self.norm(x).reshape(-1, self.merge**2, self.width).transpose(0, 2, 1)
        mean = ops.reduce("sum", squares).reshape(-1, self.width) / self.merge**2
        return self.projection(self.token_norm(mean))

    def _merge(self, file: ModelFile) -> int:
        if file.is_gguf and file.setting("tokens_per_image") is None:
            return file.count("projector.scale_factor", default=_MERGE)
        tokens = file.count("tokens_per_image", "mm_tokens_per_image", default=_TOKENS)
        patches = file.count("image_size", "image_size") // self.patch
        if tokens > patches**2:
            file.fail(f"its {patches} x {patches} patches are too few for {tokens} tokens an image")
        return patches // math.isqrt(tokens)


def _respelled(tensors: Mapping[str, Weight]) -> dict[str, Weight]:
    for old, new in _OLLAMA_NAMES.items():
        tensors = {name.replace(old, new): weight for name, weight in tensors.items()}
    return dict(tensors)
