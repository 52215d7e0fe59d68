"""LFM2-VL's vision: SigLIP 2 on an image of any shape. A large one is tiles and a thumbnail."""

import math
import re
from dataclasses import replace
from typing import ClassVar

import numpy as np

from opdock import Tensor, dtypes
from opdock.backend import Array
from opdock_llm.architectures.lfm2 import Lfm2
from opdock_llm.architectures.vision import vit
from opdock_llm.architectures.vision.encoder import Encoder, ImageTokens, Inputs, Markers
from opdock_llm.architectures.vision.tiling import MAX_TILES, Layout, Size, grid_within
from opdock_llm.files import Folder, GgufFile
from opdock_llm.modeling.layers import Linear
from opdock_llm.modeling.model_file import ModelFile
from opdock_llm.modeling.weights import transposed

MIN_TOKENS, MAX_TOKENS = 64, 256
"""The default bounds for a thumbnail, or an image that is not split."""

_TORCH_EPS = 1e-5
_FIRST_TYPE = "lfm2-vl"
"""The first folders' type. Their own code stops at a feature layer, and transformers does not."""
_BLOCK = re.compile(r"(?:model\.)?blk\.(\d{1,9})\.")


class Lfm2Vision(vit.Vit):
    projector, model_types, family = "lfm2", ("lfm2_vl", _FIRST_TYPE), Lfm2
    markers = Markers("<|image_start|>", "<image>", "<|image_end|>")
    outer_settings = ("projector_hidden_act", "projector_use_layernorm", "vision_feature_layer")
    names: ClassVar[dict[str, str]] = vit.NAMES | {
        r"multi_modal_projector\.layer_norm": "mm.input_norm",
        r"multi_modal_projector\.linear_(\d)": r"mm.\1",
    }

    @classmethod
    def adapt(cls, file: GgufFile | Folder) -> GgufFile | Folder:
        """Drops the layers after the feature layer, which a file may store all the same."""
        settings = ModelFile(file)
        count = settings.count("block_count", "num_hidden_layers")
        if isinstance(file, Folder):
            if file.config["outer_model_type"] != _FIRST_TYPE:
                return file
            count += 1 + (settings.require(None, "vision_feature_layer", among=(-1, -2)) or -1)
            file = replace(file, config={**file.config, "num_hidden_layers": count})
        spare = {x for x in file.weights if (found := _BLOCK.match(x)) and int(found[1]) >= count}
        return replace(file, weights={k: x for k, x in file.weights.items() if k not in spare})

    def __init__(self, file: ModelFile, text: ModelFile, sizes: ImageTokens) -> None:
        self.read_tower(file)
        file.require(None, "processor.encoder_patch_size", among=(self.patch,))
        file.require(None, "processor.use_image_special_tokens", among=(True,))
        self.merge, self._channels_last = self.merge_of(file, "mm.1"), not file.is_gguf
        self._table_side = math.isqrt(count := self.places.shape[0])
        if self._table_side**2 != count or self.leading:
            file.fail(f"its {count} position embeddings are not those of a square of patches")
        self.blend = Linear(transposed(self.places.astype(dtypes.f32)))
        self._limit_sizes(file, sizes)

        scope, merged = replace(self.scope, eps=_TORCH_EPS), self.width * self.merge**2
        self.norm = self.scope.layer_norm("post_ln")
        stored = any(f"mm.input_norm.{part}" in file for part in ("weight", "bias"))
        normed = file.flag(None, "projector_use_layernorm", default=stored)
        self.token_norm = scope.layer_norm("mm.input_norm", merged) if normed else None
        self.up = scope.linear("mm.1", None, merged)
        self.activation = vit.activation_of(file, "projector_hidden_act", "gelu")
        self.down = scope.linear("mm.2", None, self.up.outputs)
        self.output_width = self.down.outputs

    def flatten(self, patches: Array) -> Array:
        stored = patches.reshape(len(patches), -1)
        return stored if self._channels_last else super().flatten(patches)

    def position_inputs(self, cells: Array, grid: Size) -> dict[str, Array]:
        """Each patch's shares of the table, which is stretched bilinearly and with antialiasing."""
        scale = self._table_side / np.array(grid)
        offsets = np.arange(self._table_side) + 0.5 - ((cells + 0.5) * scale)[..., None]
        shares = np.maximum(0, 1 - abs(offsets) / np.maximum(scale, 1)[:, None])
        shares /= shares.sum(axis=2, keepdims=True)  # [patches, axis, side]
        return {"shares": (shares[:, 0, :, None] * shares[:, 1, None]).reshape(len(cells), -1)}

    def positions(self, inputs: Inputs) -> Tensor:
        return self.blend(inputs["shares"])

    def project(self, x: Tensor) -> Tensor:
        x = self.norm(x).reshape(-1, self.width * self.merge**2)
        return self.down(self.activation(self.up(self.token_norm(x) if self.token_norm else x)))

    def grid(self, height: int, width: int) -> Size:
        start = max(1, round(height / self.side)), max(1, round(width / self.side))
        return grid_within((height, width), start, self.side, self._min_pixels, self._max_pixels)

    def layout(self, height: int, width: int, max_side: int | None = None) -> Layout:
        whole = Encoder.layout(self, height, width, max_side)
        rounded = (max(self.patch, round(x / self.side) * self.side) for x in (height, width))
        if max_side or not self._grids or math.prod(rounded) <= self._split_above:
            return whole
        (rows, columns), tile = self._tiles(height, width), (self.tile, self.tile)
        if rows * columns == 1:
            return Layout(tile, tile, [range(self.tokens_in(tile))])
        tokens: list[range | str] = []
        each, size = self.tokens_in(tile), (rows * self.tile, columns * self.tile)
        for at in range(rows * columns):
            marker = f"<|img_row_{at // columns + 1}_col_{at % columns + 1}|>"
            tokens += marker, range(at * each, (at + 1) * each)
        if not self._thumbnail:
            return Layout(size, tile, tokens)
        first = rows * columns * each
        tokens += "<|img_thumbnail|>", range(first, first + whole.embeddings)
        return Layout(size, tile, tokens, thumbnail=whole.size)

    def _tiles(self, height: int, width: int) -> Size:
        """The grid nearest to the image's shape. Of equals, the largest that it half fills."""
        errors = {grid: abs(width / height - grid[1] / grid[0]) for grid in self._grids}
        least = min(errors.values())
        first, *rest = (grid for grid, error in errors.items() if error == least)
        filled = (x for x in reversed(rest) if 2 * height * width > math.prod(x) * self.tile**2)
        return next(filled, first)

    def _limit_sizes(self, file: ModelFile, sizes: ImageTokens) -> None:
        token = self.side**2
        fewest, most = (
            file.optional_count(f"image_{bound}_pixels") // token
            or file.count(None, f"processor.{bound}_image_tokens", default=usual)
            for bound, usual in (("min", MIN_TOKENS), ("max", MAX_TOKENS))
        )
        keys = "preproc_max_pixels_tolerance", "processor.max_pixels_tolerance"
        self._split_above = most * token * file.number(*keys, default=2)
        most = max(most, sizes.fewest or 0)
        self.max_tokens = most = min(most, sizes.most or most)
        self._min_pixels, self._max_pixels = token * min(sizes.fewest or fewest, most), token * most

        self.tile = file.count("preproc_tile_size", "processor.tile_size", default=512)
        self._thumbnail = file.flag(None, "processor.use_thumbnail", default=True)
        low = file.count("preproc_min_tiles", "processor.min_tiles", default=2)
        high = file.count("preproc_max_tiles", "processor.max_tiles", default=10)
        self._grids: list[Size] = []
        if high == 1 or not file.flag(None, "processor.do_image_splitting", default=True):
            return
        if self.tile % self.side:
            file.fail(
                f"its tile_size of {self.tile} is no multiple of a token's {self.side} pixels"
            )
        if not low <= high <= MAX_TILES:
            file.fail(f"it asks for {low} to {high} tiles, which is no range within {MAX_TILES}")
        each = self.tokens_in((self.tile, self.tile))
        high = min(high, (sizes.most - most * self._thumbnail) // each) if sizes.most else high
        counts = range(low, high + 1)
        self._grids = [(n // x, x) for n in counts for x in range(1, n + 1) if n % x == 0]
        if self._grids:
            self.max_tokens, self.max_tiles = max(most, each), high + self._thumbnail
