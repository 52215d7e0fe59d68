"""How an image is cut into tiles, each of which goes through the tower by itself."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import PIL.Image

from opdock.backend import Array

Size: TypeAlias = tuple[int, int]
"""A height and a width."""

MAX_TILES = 256
"""The most tiles that a model's settings may ask for. Published ones ask for 16 at most."""


class Layout(NamedTuple):
    """What becomes of an image of some size. It is known before any pixel is decoded."""

    size: Size
    """The resized image, in pixels."""
    tile: Size
    tokens: Sequence[range | str]
    """What the text model reads: rows of the tower's result, and the markers between them.

    That result has each tile's tokens in reading order, then the thumbnail's, then any newline.
    """
    thumbnail: Size | None = None

    @property
    def embeddings(self) -> int:
        """How many tokens come from the tower."""
        return sum(len(run) for run in self.tokens if isinstance(run, range))

    @property
    def pixels(self) -> int:
        return math.prod(self.size) + math.prod(self.thumbnail or (0,))

    def tiles(self, pixels: Array) -> list[Array]:
        """Views of the resized image's tiles, in reading order."""
        (height, width), (down, across) = self.size, self.tile
        tops, lefts = range(0, height, down), range(0, width, across)
        return [pixels[top : top + down, left : left + across] for top in tops for left in lefts]


def grid_within(size: Size, start: Size, side: int, fewest: int, most: int) -> Size:
    """The grid `start`, or a scaled one if that has not from `fewest` to `most` pixels.

    Its squares have `side` pixels along a side, and it is for an image of `size`.
    """
    (rows, columns), area, tokens = start, math.prod(size), most // side**2
    if rows * columns * side**2 > most:
        shrink = math.sqrt(area / most)
        rows, columns = (max(1, math.floor(length / shrink / side)) for length in size)
    elif rows * columns * side**2 < fewest:
        growth = math.sqrt(fewest / area)
        rows, columns = (math.ceil(length * growth / side) for length in size)
    short = min(rows, columns, math.isqrt(tokens))  # Rounding up may pass the limit.
    long = min(max(rows, columns), tokens // short)
    return (long, short) if rows > columns else (short, long)


def centred(picture: PIL.Image.Image, size: Size, colour: tuple[int, ...]) -> PIL.Image.Image:
    """The picture in the middle of a larger canvas."""
    height, width = size
    canvas = PIL.Image.new("RGB", (width, height), colour)
    canvas.paste(picture, ((width - picture.width) // 2, (height - picture.height) // 2))
    return canvas
