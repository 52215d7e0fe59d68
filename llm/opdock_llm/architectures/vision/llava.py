"""LLaVA's and TinyLLaVA's vision: an MLP on an inner layer of CLIP or SigLIP.

Version 1.5 sees one square. Version 1.6 adds the tiles of the grid that best fits the image.
"""

import itertools
import math
from dataclasses import replace
from typing import Any, ClassVar

import PIL.Image

from opdock import Tensor
from opdock_llm.architectures.vision import vit
from opdock_llm.architectures.vision.encoder import ImageTokens, Markers, Resized
from opdock_llm.architectures.vision.tiling import MAX_TILES, Layout, Size, centred
from opdock_llm.files import Folder, GgufFile
from opdock_llm.modeling.layers import TANH_GELU
from opdock_llm.modeling.model_file import ModelFile
from opdock_llm.modeling.transformer import Transformer
from opdock_llm.modeling.weights import reshaped

_CLIP = vit.SIGLIP | {"patch_size": 32, "layer_norm_eps": 1e-5}
_CLIP_MEAN, _CLIP_STD = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
_TOWERS = {"clip_vision_model": _CLIP, "siglip_vision_model": vit.SIGLIP}
_DROPPED = {"default": 1, "patch": 1, "full": 0, "cls_patch": 0}
"""How many of a tile's first tokens each `vision_feature_select_strategy` leaves out."""
_GRIDS = [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]
_THIN_TO_PAD, _THIN_TO_CROP = 3, 16
"""Past these ratios of its sides, transformers' order of steps makes too large an image."""
_ALWAYS_PADDED = 2048
"""Up to this side a square is small enough, however little of it the image fills."""


class LlavaVision(vit.Vit):
    projector, model_types, family = "mlp", ("llava", "llava_next", "tinyllava"), Transformer
    markers, resample = Markers("", "<image>", ""), PIL.Image.Resampling.BICUBIC
    defaults: ClassVar[dict[str, Any]] = {}
    outer_settings = (
        *("vision_config", "vision_feature_layer", "vision_feature_select_strategy"),
        *("projector_hidden_act", "connector_type", "image_aspect_ratio", "image_grid_pinpoints"),
    )
    names: ClassVar[dict[str, str]] = vit.NAMES | {
        r"multi_modal_projector\.linear_1": "mm.0",
        r"multi_modal_projector\.linear_2": "mm.2",
        r"connector\._connector\.(\d+)": r"mm.\1",
        "image_newline": "image_newline",
    }

    @classmethod
    def adapt(cls, file: GgufFile | Folder) -> GgufFile | Folder:
        """A folder's defaults depend on its kind of tower."""
        if isinstance(file, GgufFile):
            return file
        kind = ModelFile(file).require(None, "vision_config.model_type", among=_TOWERS)
        return replace(file, config={**_TOWERS.get(kind, _CLIP), **file.config})

    def __init__(self, file: ModelFile, text: ModelFile, sizes: ImageTokens) -> None:
        if "class_embd" not in file:  # SigLIP has one activation, which its converter misreports.
            self.read_tower(file, activation=TANH_GELU[0])
        else:
            activation = "gelu" if _states(file, "clip.use_gelu") else "quick_gelu"
            self.read_tower(file, _CLIP_MEAN, _CLIP_STD, activation)
        self.read_tile(file, merge=1)
        strategy = file.require(None, "vision_feature_select_strategy", among=_DROPPED)
        self.dropped = self.leading if file.is_gguf else _DROPPED[strategy or "default"]
        self.note_fewest(file, sizes)
        self._choose_layers(file)

        file.require("mm_projector_type", "connector_type", among=("mlp2x_gelu",))
        if any(f"mm.{number}.weight" in file for number in (1, 3, 4)):
            file.fail("its projector has more than the two layers of LLaVA's")
        self.up = self.scope.linear("mm.0", None, self.width * len(self.features))
        self.activation = vit.activation_of(file, "projector_hidden_act", "gelu")
        self.down = self.scope.linear("mm.2", None, self.up.outputs)
        self.output_width = self.down.outputs
        self._read_grids(file, sizes)
        self._read_fitting(file)

    def project(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(self.norm(x) if self.norm else x)))

    def layout(self, height: int, width: int, max_side: int | None = None) -> Layout:
        one, each = super().layout(height, width), self.max_tokens
        if max_side or not self._grids:
            newline = [range(each, each + 1)] if self.newline else []
            return one._replace(tokens=[*one.tokens, *newline])
        size = min(self._grids, key=lambda grid: _misfit(grid, height, width))
        rows, columns = (length // self.tile for length in size)
        *tiles, thumbnail = (
            range(at * each + self.dropped, (at + 1) * each) for at in range(rows * columns + 1)
        )
        if self.newline:
            newline_row = range(thumbnail.stop, thumbnail.stop + 1)
            lines = self._lines(tiles, rows, columns, height, width)
            tiles = [run for line in lines for run in (*line, newline_row)]
        return Layout(size, one.tile, [thumbnail, *tiles], thumbnail=one.tile)

    def resize(self, picture: PIL.Image.Image, layout: Layout) -> Resized:
        (width, height), tile = picture.size, self.tile
        short, long = sorted(picture.size)
        if layout.thumbnail:
            fitted = self.resized(picture, _fitted(height, width, layout.size))
            return centred(fitted, layout.size, (0, 0, 0)), self.resized(picture, layout.thumbnail)
        if self._padding:
            if long > max(_THIN_TO_PAD * short, _ALWAYS_PADDED):
                picture, long = self.resized(picture, _fitted(height, width, layout.size)), tile
            picture = centred(picture, (long, long), self._padding)
        elif self._crops and long > _THIN_TO_CROP * short:
            picture = _middle(picture, short)
        elif self._crops:
            size = int(tile * height / short), int(tile * width / short)
            picture = _middle(self.resized(picture, size), tile)
        return self.resized(picture, layout.size), None

    def _lines(
        self, tiles: list[range], rows: int, columns: int, height: int, width: int
    ) -> list[list[range]]:
        """Each line of tokens across the tiles, without those that show only padding."""
        side = self.tile // self.patch
        down, across = rows * side, columns * side
        top = left = 0
        if width / height > across / down:
            top = (down - int(round(height * (across / width), 7))) // 2
        else:
            left = (across - int(round(width * (down / height), 7))) // 2
        return [
            [
                tile[line % side * side :][:side][max(0, left - x) : max(0, across - left - x)]
                for x, tile in zip(
                    range(0, across, side), tiles[line // side * columns :], strict=False
                )
            ]
            for line in range(top, down - top)
        ]

    def _choose_layers(self, file: ModelFile) -> None:
        """Finds the layers whose outputs the projector takes. 0 is the first one's input."""
        count, given = len(self.blocks), file.setting("feature_layer", "vision_feature_layer")
        # LLaVA's converter stores just the layers that are used, and no last norm. A file with one
        # is from another, and is made for llama.cpp, which skips the last layer and applies that.
        normed = file.is_gguf and "post_ln.weight" in file
        self.norm = self.scope.layer_norm("post_ln") if normed else None
        file.skip("post_ln.weight", "post_ln.bias")
        usual = -1 if file.is_gguf and not normed else -2
        layers = given if isinstance(given, list) else [usual if given is None else given]
        if not layers or not all(type(x) is int and -count - 1 <= x <= count for x in layers):
            file.fail(f"its vision feature layers, {given!r:.40}, are not among its {count} layers")
        if normed and len(layers) > 1:
            file.fail("it has several vision feature layers, and a last norm for just one")
        self.features = [layer % (count + 1) for layer in layers]
        self.blocks = self.blocks[: max(self.features)]

    def _read_grids(self, file: ModelFile, sizes: ImageTokens) -> None:
        given = file.setting("image_grid_pinpoints", "image_grid_pinpoints")
        if not given and "image_newline" in file and not file.is_gguf:
            given = _GRIDS
        self._any_shape = bool(given)
        grids = _grids(file, given, self.tile) if given else []
        kinds = "flat", "spatial_unpad"
        merging = file.require("mm_patch_merge_type", among=kinds) if given else "flat"
        if merging != "flat" and (merging or "image_newline" in file or not file.is_gguf):
            newline = file.weight("image_newline", self.output_width)
            self.newline = reshaped(newline, 1, self.output_width)
            if self.dropped != self.leading:
                file.fail("its vision_feature_select_strategy leaves no square of patches to tile")

        def tokens(grid: Size) -> int:
            newlines = grid[0] // self.patch if self.newline else 0
            return (math.prod(grid) // self.tile**2 + 1) * (
                self.max_tokens - self.dropped
            ) + newlines

        self._grids = [grid for grid in grids if tokens(grid) <= (sizes.most or math.inf)]
        self.max_tiles = 1 + max((math.prod(x) // self.tile**2 for x in self._grids), default=0)

    def _read_fitting(self, file: ModelFile) -> None:
        """How one square is made of an image: by padding, cropping or stretching."""
        square = {"height": self.tile, "width": self.tile}
        sizes = square, self.tile, {"shortest_edge": self.tile}
        size = file.require(None, "processor.size", among=sizes)
        self._crops = (
            bool(self.leading) if size is None else size != square
        ) and not self._any_shape
        if self._crops:
            file.require(None, "processor.do_center_crop", among=(True,))
            file.require(None, "processor.crop_size", among=sizes[:2])
        ratios = "pad", "square", *(["anyres"] if self._any_shape else [])
        ratio = file.require("image_aspect_ratio", "image_aspect_ratio", among=ratios)
        if ratio is None and not file.is_gguf:  # Only LLaVA's own processor pads.
            own = str(file.setting(None, "processor.image_processor_type")).startswith("LlavaImage")
            ratio = "pad" if own and file.flag(None, "processor.do_pad") else "square"
        pads = ratio in ("pad", None) and not self._any_shape
        self._padding = tuple(int(255 * x) for x in self.mean.tolist()) if pads else None


def _states(file: ModelFile, key: str) -> bool:
    return isinstance(file.file, GgufFile) and file.file.metadata.get(key) is True


def _grids(file: ModelFile, given: Any, tile: int) -> list[Size]:
    """The sizes in `image_grid_pinpoints`, which GGUF stores as one flat list."""
    pairs = given if isinstance(given, list) else [given]
    if file.is_gguf:
        pairs = [pairs[at : at + 2] for at in range(0, len(pairs), 2)]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs) or not all(
        type(x) is int and x > 0 and x % tile == 0 for x in itertools.chain(*pairs)
    ):
        file.fail(f"its image_grid_pinpoints are not pairs of multiples of {tile}: {given!r:.40}")
    if max(len(pairs), max(map(math.prod, pairs)) // tile**2) > MAX_TILES:
        file.fail(f"its image_grid_pinpoints have more than {MAX_TILES} grids or tiles")
    return [(height, width) for height, width in pairs]


def _misfit(grid: Size, height: int, width: int) -> tuple[int, int]:
    """The best grid keeps the most of an image's pixels, and then is the smallest."""
    scale = min(grid[0] / height, grid[1] / width)
    return -min(int(height * scale) * int(width * scale), height * width), math.prod(grid)


def _fitted(height: int, width: int, within: Size) -> Size:
    down, across = within[0] / height, within[1] / width
    if across < down:
        return min(math.ceil(height * across), within[0]), within[1]
    return within[0], min(math.ceil(width * down), within[1])


def _middle(picture: PIL.Image.Image, side: int) -> PIL.Image.Image:
    left, top = (picture.width - side) // 2, (picture.height - side) // 2
    return picture.crop((left, top, left + side, top + side))
