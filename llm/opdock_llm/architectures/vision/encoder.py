"""What a family's vision tower is written against. Activations are `[patches, width]`."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from opdock import Tensor, Weight
from opdock.backend import Array
from opdock_llm.modeling.architecture import Architecture
from opdock_llm.modeling.images import Image, Style
from opdock_llm.modeling.layers import Heads, Scope
from opdock_llm.modeling.model_file import ModelFile
from opdock_llm.modeling.rotary import Rotary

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
        """Each is `[patches, heads, size]`."""

    @abstractmethod
    def queries(self, x: Tensor, angles: Tensor) -> Tensor: ...

    @abstractmethod
    def __call__(self, x: Tensor, mixed: Tensor) -> Tensor:
        """The residual stream after this layer, given what attention made of its queries."""


class Encoder(ABC):
    """Each token comes from a square of `merge` x `merge` patches, which are consecutive rows."""

    projector: ClassVar[str]
    """GGUF's `projector_type`."""
    model_types: ClassVar[tuple[str, ...]]
    """Of config.json."""
    family: ClassVar[type[Architecture]]
    """The text models that it feeds."""
    defaults: ClassVar[Mapping[str, Any]]
    """What transformers assumes where `vision_config` is silent."""
    names: ClassVar[Mapping[str, str]]
    """From patterns for the ends of a folder's tensor names to GGUF's names, without `v.`."""
    markers: ClassVar[Markers]

    style: Style
    patch: int
    """A patch's side, in pixels."""
    merge: int
    max_tokens: int
    width: int
    output_width: int
    places: Weight
    """The table of position embeddings."""
    blocks: Sequence[Block] = ()
    heads: Heads
    scale: float
    """Of attention's scores."""
    frequencies: Array
    """Of RoPE along each axis."""
    mean: Array
    deviation: Array
    """With `mean`, by channel: what normalizes pixels that run from 0 to 1."""

    @abstractmethod
    def __init__(self, checkpoint: ModelFile, text: ModelFile, sizes: ImageTokens) -> None:
        """Check the settings and find the weights. `text` is the model that it feeds."""

    @abstractmethod
    def grid(self, height: int, width: int) -> tuple[int, int]:
        """The rows and columns of tokens that an image of this size is resized to."""

    @abstractmethod
    def blend(self, cells: Array, grid: tuple[int, int]) -> tuple[Array, Array]:
        """The rows of `places` that each (row, column) of `grid` sums, and their shares."""

    @abstractmethod
    def embed(self, patches: Tensor, places: Tensor) -> Tensor:
        """From the pixels of each patch, in the order of `flatten`, and its position embedding."""

    @abstractmethod
    def project(self, x: Tensor) -> Tensor:
        """From the last layer's stream to `[tokens, output_width]`."""

    @property
    def side(self) -> int:
        """Of a token's square, in pixels."""
        return self.patch * self.merge

    def angles(self, cells: Array) -> Array:
        """Those of RoPE, as `[patches, pairs]`: the row's, then the column's."""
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


def scope_of(c: ModelFile, width: int) -> Scope:
    eps = c.number("attention.layer_norm_epsilon", "rms_norm_eps", default=1e-6)
    return Scope(c, width, eps, functools.partial(Rotary.from_checkpoint, c))


def layer_scopes(scope: Scope) -> list[Scope]:
    return [replace(scope, prefix=f"blk.{at}.", index=at) for at in range(scope.checkpoint.layers)]


def axial_frequencies(c: ModelFile, head_size: int, base: float) -> Array:
    """Half of a head turns by each axis. No GGUF file states the `base`."""
    if head_size % 4:
        c.fail(f"RoPE cannot turn a vision head of {head_size} along two axes")
    base = c.number(None, "rope_parameters.rope_theta", "rope_theta", default=base)
    return np.power(base, -np.arange(0, head_size, 4) / head_size)


def normalization(c: ModelFile, mean: float, deviation: float) -> tuple[Array, Array]:
    """The processor's, by channel, or else these."""

    def channels(name: str, default: float, above: float) -> Array:
        given = c.setting(name, f"processor.{name}")
        values = given if isinstance(given, list) else [default if given is None else given] * 3
        if len(values) != 3 or not all(type(x) in (int, float) and above < x < 256 for x in values):
            c.fail(f"its {name} must be three usable numbers, not {given!r:.40}")
        return np.array(values, np.float32)

    c.require(None, "processor.do_resize", among=(True,))
    c.require(None, "processor.resample", among=(_BICUBIC,))
    gain = c.number(None, "processor.rescale_factor", default=1 / 255) * 255
    gain = gain if c.flag(None, "processor.do_rescale", default=True) else 255
    if not c.flag(None, "processor.do_normalize", default=True):
        return np.zeros(3, np.float32), np.full(3, 1 / gain, np.float32)
    return channels("image_mean", mean, -256) / gain, channels("image_std", deviation, 0) / gain
