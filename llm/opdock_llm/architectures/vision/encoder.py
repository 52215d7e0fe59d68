"""The base class of vision towers. Activations are `[patches, width]`."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
import PIL.Image
from PIL.Image import Resampling

from opdock import Tensor, Weight, ops
from opdock.backend import Array
from opdock_llm.architectures.vision.tiling import Layout, Size
from opdock_llm.files import Folder, GgufFile
from opdock_llm.modeling.architecture import Architecture
from opdock_llm.modeling.images import Style
from opdock_llm.modeling.layers import Heads, Linear, Scope
from opdock_llm.modeling.model_file import ModelFile

Inputs: TypeAlias = Mapping[str, Tensor]
"""What the host has worked out for a chunk of patches, such as RoPE's `angles`."""
Resized: TypeAlias = tuple[PIL.Image.Image, PIL.Image.Image | None]
"""A resized image, and its thumbnail if it has one."""

_FILTERS = {name: Resampling[name.upper()] for name in ("bilinear", "bicubic", "lanczos")}


class Markers(NamedTuple):
    """The tokens that a family's chat templates and processors put in an image's place."""

    opening: str
    placeholder: str
    closing: str


class ImageTokens(NamedTuple):
    """The user's bounds on the tokens of one image. None leaves a bound to the model."""

    fewest: int | None = None
    most: int | None = None


class Block(ABC):
    """A layer, in the two halves between which every patch must have its keys and values."""

    @abstractmethod
    def keys_and_values(self, x: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The keys and the values, each `[patches, heads, size]`."""

    @abstractmethod
    def queries(self, x: Tensor, inputs: Inputs) -> Tensor: ...

    @abstractmethod
    def __call__(self, x: Tensor, mixed: Tensor) -> Tensor:
        """The residual stream after this layer, given what attention made of its queries."""


class Encoder(ABC):
    """A vision tower. A token comes from `merge` x `merge` patches, which are consecutive rows."""

    projector: ClassVar[str]
    """GGUF's `projector_type`."""
    model_types: ClassVar[tuple[str, ...]]
    """The `model_type` of the folders that have this tower."""
    family: ClassVar[type[Architecture]]
    """The text models that it feeds."""
    defaults: ClassVar[Mapping[str, Any]]
    """What transformers assumes where `vision_config` is silent."""
    names: ClassVar[Mapping[str, str]]
    """GGUF's name, without `v.`, for each regex of a folder's tensor names."""
    outer_settings: ClassVar[tuple[str, ...]] = ()
    """The settings that it needs from outside `vision_config`."""
    markers: ClassVar[Markers]

    style: Style
    patch: int
    """A patch's side, in pixels."""
    merge: int
    max_tokens: int
    """The most tokens that the tower makes of one tile."""
    max_tiles = 1
    """The most tiles in an image, with its thumbnail."""
    leading = 0
    """How many class tokens come before a tile's patches."""
    dropped = 0
    """How many of a tile's first tokens the text model does not get."""
    resample = Resampling.BICUBIC
    width: int
    output_width: int
    patch_embedding: Linear
    places: Weight
    """The table of position embeddings."""
    blocks: Sequence[Block] = ()
    features: Sequence[int] = ()
    """The numbers of blocks after which `project` takes the stream, if not just after all."""
    newline: Weight | None = None
    """A learned token, `[1, output_width]`, that ends each line of an image."""
    heads: Heads
    scale: float
    """The scale on attention's scores."""
    frequencies: Array = np.empty(0)
    """RoPE's frequencies along each axis, if it has RoPE."""
    mean: Array
    deviation: Array
    """With `mean`, this normalizes each channel of pixels that run from 0 to 1."""

    @classmethod
    def adapt(cls, file: GgufFile | Folder) -> GgufFile | Folder:
        """The tower's part of a file, in the one form that `__init__` reads."""
        return file

    @abstractmethod
    def __init__(self, file: ModelFile, text: ModelFile, sizes: ImageTokens) -> None:
        """Check the settings and find the weights. `text` is the model that it feeds."""

    @abstractmethod
    def grid(self, height: int, width: int) -> Size:
        """The rows and columns of tokens that an image of this size is resized to."""

    def layout(self, height: int, width: int, max_side: int | None = None) -> Layout:
        """By default an image is one tile. `max_side` caps its longer side, in pixels."""
        grid = self.grid(height, width)
        most = min(max(grid), max_side // self.side) if max_side else max(grid)
        rows, columns = (max(1, length * most // max(grid)) for length in grid)
        size = rows * self.side, columns * self.side
        return Layout(size, size, [range(rows * columns)])

    def resize(self, picture: PIL.Image.Image, layout: Layout) -> Resized:
        thumbnail = layout.thumbnail and self.resized(picture, layout.thumbnail)
        return self.resized(picture, layout.size), thumbnail

    @abstractmethod
    def position_inputs(self, cells: Array, grid: Size) -> dict[str, Array]:
        """What `positions` needs to know of each (row, column) in a `grid` of patches."""

    def positions(self, inputs: Inputs) -> Tensor:
        """The position embeddings. By default each sums `shares` of the table's rows `places`."""
        places, shares = inputs["places"], inputs["shares"]
        table, taps = places.graph.tensor(self.places), range(places.shape[1])
        terms = (ops.gather_rows(table, places[:, tap]) * shares[:, tap, None] for tap in taps)
        return functools.reduce(Tensor.__add__, terms)

    def embed(self, patches: Tensor, places: Tensor) -> Tensor:
        """The first layer's input, from the flattened patches and their position embeddings."""
        return self.patch_embedding(patches) + places

    @abstractmethod
    def project(self, x: Tensor) -> Tensor:
        """From the last stream, or the `features` side by side, to `[tokens, output_width]`."""

    def read_common(
        self, file: ModelFile, width: int, mean: float | list[float], deviation: float | list[float]
    ) -> None:
        """Reads the settings that all towers have. The last two are the family's defaults."""
        keys = "attention.layer_norm_epsilon", "layer_norm_eps", "rms_norm_eps"
        eps = file.number(*keys, default=1e-6)
        self.scope, self.width = Scope.of(file, width, eps), width
        self.patch = file.count("patch_size", "patch_size")
        self.mean, self.deviation = _normalization(file, mean, deviation)
        filters = _FILTERS if file.is_gguf else [x.value for x in _FILTERS.values()]
        if given := file.require("image_resize_algo", "processor.resample", among=filters):
            self.resample = _FILTERS[given] if file.is_gguf else Resampling(given)

    def read_attention(self, file: ModelFile, heads: Heads, scale: float, base: float) -> None:
        """Sets up RoPE, which rotates half of a head by each axis. No GGUF states its `base`."""
        if heads.size % 4:
            file.fail(f"RoPE cannot turn a vision head of {heads.size} along two axes")
        base = file.number(None, "rope_parameters.rope_theta", "rope_theta", default=base)
        self.heads, self.scale = heads, scale
        self.frequencies = np.power(base, -np.arange(0, heads.size, 4) / heads.size)

    @property
    def side(self) -> int:
        """The side of a token's square, in pixels."""
        return self.patch * self.merge

    def resized(self, picture: PIL.Image.Image, size: Size) -> PIL.Image.Image:
        return picture.resize(size[::-1], self.resample)

    def tokens_in(self, tile: Sequence[int]) -> int:
        """How many tokens the tower makes of a tile of this shape."""
        return self.leading + math.prod(length // self.side for length in tile[:2])

    def angles(self, cells: Array) -> Array:
        """RoPE's angles, as `[patches, pairs]`: the row's, then the column's."""
        return (cells[:, :, None] * self.frequencies).reshape(len(cells), -1)

    def flatten(self, patches: Array) -> Array:
        """From `[patches, height, width, 3]` to rows, by default in a convolution's order."""
        return patches.transpose(0, 3, 1, 2).reshape(len(patches), -1)

    def cells(self, grid: Size, patches: Array) -> Array:
        """The (row, column) of the patches with these numbers. A class token is in row -1."""
        token, within = np.divmod(patches - self.leading, self.merge**2)
        corners = np.stack(np.divmod(token, grid[1] // self.merge), axis=1) * self.merge
        cells: Array = corners + np.stack(np.divmod(within, self.merge), axis=1)
        return cells

    def patches(self, tile: Array, grid: Size, cells: Array) -> Array:
        """The normalized pixels of some cells, as rows. A class token has zeros."""
        (rows, columns), side = grid, self.patch
        squares = tile[: rows * side, : columns * side].reshape(rows, side, columns, side, 3)
        pixels = squares[cells[:, 0], :, cells[:, 1]] / np.float32(255)
        patches: Array = self.flatten((pixels - self.mean) / self.deviation) * (cells[:, :1] >= 0)
        return patches


def _normalization(
    file: ModelFile, mean: float | list[float], deviation: float | list[float]
) -> tuple[Array, Array]:
    """The processor's mean and deviation for each channel, or else the ones given."""

    def channels(name: str, default: float | list[float], above: float) -> Array:
        given = file.setting(name, f"processor.{name}")
        given = default if given is None else given
        values = given if isinstance(given, list) else [given] * 3
        if len(values) != 3 or not all(type(x) in (int, float) and above < x < 256 for x in values):
            file.fail(f"its {name} must be three usable numbers, not {given!r:.40}")
        return np.array(values, np.float32)

    file.require(None, "processor.do_resize", among=(True,))
    gain = file.number(None, "processor.rescale_factor", default=1 / 255) * 255
    gain = gain if file.flag(None, "processor.do_rescale", default=True) else 255
    if not file.flag(None, "processor.do_normalize", default=True):
        return np.zeros(3, np.float32), np.full(3, 1 / gain, np.float32)
    return channels("image_mean", mean, -256) / gain, channels("image_std", deviation, 0) / gain
