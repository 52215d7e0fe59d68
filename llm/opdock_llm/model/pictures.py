"""From the bytes of an image file to pixels, as a viewer would show them."""

import base64
import contextlib
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Self, TypeAlias

import numpy as np
import PIL.Image
from PIL import ImageOps
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from opdock import InputError
from opdock.backend import Array
from opdock_llm.architectures.vision.encoder import Encoder
from opdock_llm.architectures.vision.tiling import Layout
from opdock_llm.modeling.images import FIRST_ROW, Image

Source: TypeAlias = bytes | str | os.PathLike[str] | PIL.Image.Image
"""A file's bytes, its path or its data URL, or Pillow's image."""

MAX_PIXELS, MAX_SIDE = 64_000_000, 65_535
MAX_SCANS = 100
"""The most scans in a progressive JPEG. Encoders write about ten. Each visits every pixel."""

_PNG, _JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff"
_FORMATS: dict[bytes, Callable[[io.BytesIO], PIL.Image.Image]] = {
    _PNG: PngImageFile,
    _JPEG: JpegImageFile,
    b"RIFF": WebPImageFile,
}
_SCAN = re.compile(rb"\xff\xda\x00(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")
"""The start of a JPEG's scan: its marker, and a length that agrees with its count of channels."""
_EXTRAS = re.compile(rb"iCCP|[zi]TXt(?!Raw profile type exif)|acTL|fcTL|fdAT")
"""A PNG's chunks of compressed notes, and those that animate it."""
_URL = re.compile(r"data:|\w+://", re.IGNORECASE)
_DATA_URL = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")


class Picture:
    """An image of which only the header has been read, and found to be within the limits."""

    def __init__(
        self, source: Source, name: str = "the image", max_side: int | None = None
    ) -> None:
        """`max_side` caps the longer side, in pixels, of what the model sees."""
        self._name, self._max_side = name, max_side
        if isinstance(source, str) and _URL.match(source):
            source = _carried_by(source, name)
        elif isinstance(source, str | os.PathLike):
            self._name, source = str(source), _read(Path(source))
        if not isinstance(source, bytes | PIL.Image.Image):
            raise InputError(f"an image is bytes, a path or Pillow's image, not {source!r:.40}")
        self._source = self._screened(source) if isinstance(source, bytes) else source
        with self._opened() as image:
            self.width, self.height = image.size
        if not 0 < self.width * self.height <= MAX_PIXELS or max(image.size) > MAX_SIDE:
            raise InputError(
                f"{self._name} is {self.width:,} x {self.height:,} pixels, but an image may have "
                f"from 1 to {MAX_PIXELS:,}, and {MAX_SIDE:,} along a side"
            )

    @classmethod
    def from_url(cls, url: object, name: str = "the image", max_side: int | None = None) -> Self:
        """The image in a data URL. Nothing else is taken, so a client can have no file opened."""
        return cls(_carried_by(url, name), name, max_side)

    def tokens(self, encoder: Encoder) -> int:
        """The fewest that it may take. Markers are left out, and its EXIF may yet turn it."""
        return min(layout.embeddings for layout in self._layouts(encoder))

    def resized_pixels(self, encoder: Encoder) -> int:
        return max(layout.pixels for layout in self._layouts(encoder))

    def resized_for(
        self, encoder: Encoder, encode: Callable[[str], Iterable[int]] = lambda _: ()
    ) -> Image:
        """The image as the model takes it: upright, in RGB, and on white where transparent.

        `encode` gives the ids of the markers between its tiles.
        """
        with self._opened() as image:
            image.load()
            with contextlib.suppress(Exception):  # As in viewers, broken EXIF is ignored.
                if image is self._source:  # The caller's own image must not change.
                    image = ImageOps.exif_transpose(image)
                else:
                    ImageOps.exif_transpose(image, in_place=True)
            shown = _rgb(image)
            layout = encoder.layout(shown.height, shown.width, self._max_side)
            resized, thumbnail = encoder.resize(shown, layout)
            pixels = np.asarray(resized)
            tiles = layout.tiles(pixels) + ([np.asarray(thumbnail)] if thumbnail else [])
        ids: list[int] = []
        for run in layout.tokens:
            ids += encode(run) if isinstance(run, str) else (FIRST_ROW - row for row in run)
        sides = zip(layout.size, layout.tile, strict=True)
        rows, columns = (whole // tile * (tile // encoder.side) for whole, tile in sides)
        return Image(pixels, rows, columns, encoder.style, tiles, np.array(ids, np.int32))

    def _layouts(self, encoder: Encoder) -> Iterator[Layout]:
        for height, width in {(self.height, self.width), (self.width, self.height)}:
            yield encoder.layout(height, width, self._max_side)

    def _screened(self, data: bytes) -> bytes:
        if data.startswith(_JPEG) and len(_SCAN.findall(data)) > MAX_SCANS:
            raise InputError(f"{self._name} has more than the {MAX_SCANS} scans that a JPEG may")
        return _without_extras(data) if data.startswith(_PNG) else data

    @contextlib.contextmanager
    def _opened(self) -> Iterator[PIL.Image.Image]:
        source = self._source
        try:
            yield self._header(source) if isinstance(source, bytes) else source
        except (InputError, MemoryError):
            raise
        except Exception as error:  # Pillow's decoders raise errors of many kinds.
            raise InputError(f"{self._name} is broken: {error}") from None

    def _header(self, data: bytes) -> PIL.Image.Image:
        """Opens a file without `Image.open`, whose limit on pixels is a global setting."""
        for magic, kind in _FORMATS.items():
            if data.startswith(magic):
                return kind(io.BytesIO(data))
        raise InputError(f"{self._name} is not a PNG, JPEG or WebP file")


def _carried_by(url: object, name: str) -> bytes:
    if not isinstance(url, str) or not (head := _DATA_URL.match(url)):
        raise InputError(f"{name} is not a URL like data:image/png;base64,...: no other is fetched")
    try:
        text = url[head.end() :].encode("ascii").translate(_STANDARD_ALPHABET, b" \t\r\n")
        return base64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise InputError(f"the data of {name} is not base64") from None


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:  # Any other file is refused by its start, however long.
            start = file.read(len(_PNG))
            return start + file.read() if start.startswith(tuple(_FORMATS)) else start
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', error)}") from None


def _without_extras(png: bytes) -> bytes:
    """A PNG without its compressed notes and its animation.

    Pillow refuses a profile or a text that inflates past 1 MiB, as editors' XMP may. Before
    version 13 it also fills an animation's whole canvas while it reads the header.
    """
    kept, start, at = [], 0, len(_PNG)
    while png[at + 4 : at + 8].isalpha():
        stop = at + 12 + int.from_bytes(png[at : at + 4])  # Its length, kind, data and checksum.
        if _EXTRAS.match(png, at + 4):
            kept.append(png[start:at])
            start = stop
        at = stop
    return b"".join([*kept, png[start:]])


def _rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clip these, and not scale them.
        deep: Array = np.asarray(image)
        grey = (deep >> 8).astype(np.uint8)
        grey[deep == image.info.get("transparency", -1)] = 255
        image = PIL.Image.fromarray(grey)
    if image.has_transparency_data:
        white = PIL.Image.new("RGBA", image.size, "white")
        image = PIL.Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
