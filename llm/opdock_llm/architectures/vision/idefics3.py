"""SmolVLM's and Idefics3's vision: SigLIP on a grid of tiles, and on a thumbnail after them."""

import math
import warnings
from typing import Any, ClassVar

import PIL.Image

from opdock import Tensor
from opdock_llm.architectures.llama import Llama
from opdock_llm.architectures.vision import vit
from opdock_llm.architectures.vision.encoder import ImageTokens, Markers, Resized
from opdock_llm.architectures.vision.tiling import MAX_TILES, Layout, Size
from opdock_llm.modeling.model_file import ModelFile

_AROUND, _GLOBAL = "<fake_token_around_image>", "<global-img>"
_LONGEST_SIDE = 4096
"""transformers scales no image past this, whatever the settings are."""
_USUAL_TILES = 4
"""The tiles along an image's longer side, where a folder is silent."""


class Idefics3Vision(vit.Vit):
    projector, model_types, family = "idefics3", ("idefics3", "smolvlm"), Llama
    markers, resample = Markers(_AROUND, "<image>", _AROUND), PIL.Image.Resampling.LANCZOS
    defaults: ClassVar[dict[str, Any]] = vit.SIGLIP | {
        "hidden_size": 1152,
        "num_attention_heads": 16,
        "patch_size": 32,
    }
    names: ClassVar[dict[str, str]] = vit.NAMES | {
        r"connector\.modality_projection\.proj": "mm.model.fc"
    }

    def __init__(self, file: ModelFile, text: ModelFile, sizes: ImageTokens) -> None:
        self.read_tower(file)
        self.read_tile(file, self.merge_of(file, "mm.model.fc"))
        self.note_fewest(file, sizes)
        self._limit_tiles(file, sizes)
        self.norm = self.scope.layer_norm("post_ln")
        self.projection = self.scope.linear("mm.model.fc", None, self.width * self.merge**2)
        self.output_width = self.projection.outputs

    def project(self, x: Tensor) -> Tensor:
        return self.projection(self.norm(x).reshape(-1, self.width * self.merge**2))

    def layout(self, height: int, width: int, max_side: int | None = None) -> Layout:
        tile, each = (self.tile, self.tile), self.max_tokens
        rows, columns = self._tiles(height, width)
        if rows * columns == 1 or self.max_tiles == 1 or max_side:
            return Layout(tile, tile, [_GLOBAL, range(each)])
        tokens: list[range | str] = []
        for at in range(rows * columns):
            row, column = divmod(at, columns)
            gap = "" if at == 0 else _AROUND if column else "\n" + _AROUND
            tokens += f"{gap}<row_{row + 1}_col_{column + 1}>", range(at * each, (at + 1) * each)
        first = rows * columns * each
        tokens += "\n\n" + _AROUND + _GLOBAL, range(first, first + each)
        return Layout((rows * self.tile, columns * self.tile), tile, tokens, thumbnail=tile)

    def resize(self, picture: PIL.Image.Image, layout: Layout) -> Resized:
        """Each step starts from the last one's pixels, as in transformers."""
        scaled = self.resized(picture, self._scaled(picture.height, picture.width))
        whole = self.resized(scaled, layout.size)
        return whole, layout.thumbnail and self.resized(whole, layout.thumbnail)

    def _scaled(self, height: int, width: int) -> Size:
        """The size at which the longer side is `_longest`. The shorter one is even."""
        ratio, longest = width / height, self._longest
        short = int(longest / ratio if width >= height else longest * ratio)
        short = min(max(1, short + short % 2), longest)
        return (short, longest) if width >= height else (longest, short)

    def _tiles(self, height: int, width: int) -> Size:
        height, width = self._scaled(height, width)
        ratio, long = width / height, math.ceil(self._longest / self.tile)
        short = int(long * self.tile / ratio if width >= height else long * self.tile * ratio)
        short = max(1, math.ceil(short / self.tile))
        return (short, long) if width >= height else (long, short)

    def _limit_tiles(self, file: ModelFile, sizes: ImageTokens) -> None:
        file.require(None, "processor.max_image_size.longest_edge", among=(self.tile,))
        keys = "preproc_image_size", "processor.size.longest_edge"
        self._longest = min(file.count(*keys, default=_USUAL_TILES * self.tile), _LONGEST_SIDE)
        along = math.ceil(self._longest / self.tile)
        if not file.flag(None, "processor.do_image_splitting", default=True):
            along = 1
        elif sizes.most:
            along = min(along, math.isqrt(max(1, sizes.most // self.max_tokens - 1)))
        elif file.is_gguf and file.setting(*keys) is None:
            along, most = 1, (along**2 + 1) * self.max_tokens
            cause = "it has no clip.vision.preproc_image_size, so an image is one tile"
            remedy = f"--image-max-tokens {most} splits it"
            warnings.warn(f"{file.file.path}: {cause}; {remedy}", stacklevel=2)
        if along**2 > MAX_TILES:
            file.fail(f"it splits an image in {along**2} tiles, and opdock in {MAX_TILES} at most")
        if along > 1:
            self._longest, self.max_tiles = min(self._longest, along * self.tile), along**2 + 1
