"""The base class of vision towers. Activations are `[patches, width]`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from opdock import Tensor, Weight
from opdock.backend import Array
from opdock_llm.modeling.architecture import Architecture
from opdock_llm.modeling.images import Image, Style
from opdock_llm.modeling.layers import Heads, Linear, Scope
from opdock_llm.modeling.model_file import ModelFile

_BICUBIC = 3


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
    def keys_and_values(self, x: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and the values, each `[patches, heads, size]`."""

    @abstractmethod
    def queries(self, x: Tensor, angles: Tensor) -> Tensor: ...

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
    markers: ClassVar[Markers]

    style: Style
    patch: int
    """A patch's side, in pixels."""
    merge: int
    max_tokens: int
    width: int
    output_width: int
    patch_embedding: Linear
    places: Weight
    """The table of position embeddings."""
    blocks: Sequence[Block] = ()
    heads: Heads
    scale: float
    """The scale on attention's scores."""
    frequencies: Array
    """RoPE's frequencies along each axis."""
    mean: Array
    deviation: Array
    """With `mean`, this normalizes each channel of pixels that run from 0 to 1."""

    @abstractmethod
    def __init__(self, file: ModelFile, text: ModelFile, sizes: ImageTokens) -> None:
        """Check the settings and find the weights. `text` is the model that it feeds."""

    @abstractmethod
    def grid(self, height: int, width: int) -> tuple[int, int]:
        """The rows and columns of tokens that an image of this size is resized to."""

    @abstractmethod
    def blend(self, cells: Array, grid: tuple[int, int]) -> tuple[Array, Array]:
        """The rows of `places` that each (row, column) of `grid` sums, and their shares."""

    def embed(self, patches: Tensor, places: Tensor) -> Tensor:
        """The first layer's input, from the flattened patches and their position embeddings."""
        return self.patch_embedding(patches) + places

    @abstractmethod
    def project(self, x: Tensor) -> Tensor:
        """From the last layer's stream to `[tokens, output_width]`."""

    def read_common(self, file: ModelFile, width: int, mean: float, deviation: float) -> None:
        """Reads the settings that all towers have. The last two are the family's defaults."""
        eps = file.number("attention.layer_norm_epsilon", "rms_norm_eps", default=1e-6)
        self.scope, self.width = Scope.of(file, width, eps), width
        self.patch = file.count("patch_size", "patch_size")
        self.mean, self.deviation = _normalization(file, mean, deviation)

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

    def angles(self, cells: Array) -> Array:
        """RoPE's angles, as `[patches, pairs]`: the row's, then the column's."""
        return (cells[:, :, None] * self.frequencies).reshape(len(cells), -1)

    def flatten(self, patches: Array) -> Array:
        """From `[patches, height, width, 3]` to rows, by default in a convolution's order."""
        return patches.transpose(0, 3, 1, 2).reshape(len(patches), -1)

    def cells(self, image: Image, patches: Array) -> Array:
        """The (row, column) of the patches with these numbers."""
        token, within = np.divmod(patches, self.merge**2)
        corners = np.stack(np.divmod(token, image.columns), axis=1) * self.merge
        cells: Array = corners + np.stack(np.divmod(within, self.merge), axis=1)
        return cells

    def patches(self, image: Image, cells: Array) -> Array:
        squares = image.pixels.reshape(image.rows * self.merge, self.patch, -1, self.patch, 3)
        pixels = squares[cells[:, 0], :, cells[:, 1]] / np.float32(255)
        return self.flatten((pixels - self.mean) / self.deviation)


def _normalization(file: ModelFile, mean: float, deviation: float) -> tuple[Array, Array]:
    """The processor's mean and deviation for each channel, or else the ones given."""

    def channels(name: str, default: float, above: float) -> Array:
        given = file.setting(name, f"processor.{name}")
        values = given if isinstance(given, list) else [default if given is None else given] * 3
        if len(values) != 3 or not all(type(x) in (int, float) and above < x < 256 for x in values):
            file.fail(f"its {name} must be three usable numbers, not {given!r:.40}")
        return np.array(values, np.float32)

    file.require(None, "processor.do_resize", among=(True,))
    file.require(None, "processor.resample", among=(_BICUBIC,))
    gain = file.number(None, "processor.rescale_factor", default=1 / 255) * 255
    gain = gain if file.flag(None, "processor.do_rescale", default=True) else 255
    if not file.flag(None, "processor.do_normalize", default=True):
        return np.zeros(3, np.float32), np.full(3, 1 / gain, np.float32)
    return channels("image_mean", mean, -256) / gain, channels("image_std", deviation, 0) / gain
