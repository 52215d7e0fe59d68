"""From the bytes of an image file to pixels, as a viewer would show them."""

import contextlib
import io
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np
import PIL.Image
from PIL import ExifTags
from PIL.Image import Resampling, Transpose
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from opdock import InputError
from opdock.backend import Array
from opdock_llm.vision.encoder import Encoder
from opdock_llm.vision.spans import Image

Source: TypeAlias = bytes | str | os.PathLike[str] | PIL.Image.Image
"""A file's bytes, its path, or Pillow's image."""

MAX_PIXELS, MAX_SIDE = 64_000_000, 65_535

_FORMATS: dict[bytes, Callable[[io.BytesIO], PIL.Image.Image]] = {
    b"\x89PNG": PngImageFile,
    b"\xff\xd8\xff": JpegImageFile,
    b"RIFF": WebPImageFile,
}
_UPRIGHT = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
"""By EXIF's orientation."""


class Picture:
    """An image of which only the header has been read, and found to be within the limits."""

    def __init__(self, source: Source, name: str = "the image") -> None:
        self._name = name
        if isinstance(source, str | os.PathLike):
            self._name, source = str(source), _read(Path(source))
        if not isinstance(source, bytes | PIL.Image.Image):
            raise InputError(f"an image is bytes, a path or Pillow's image, not {source!r:.40}")
        self._source = source
        with self._opened() as image:
            self.width, self.height = image.size
        if not 0 < self.width * self.height <= MAX_PIXELS or max(image.size) > MAX_SIDE:
            raise InputError(
                f"{self._name} is {self.width:,} x {self.height:,} pixels, but an image may have "
                f"from 1 to {MAX_PIXELS:,}, and {MAX_SIDE:,} along a side"
            )

    def tokens(self, encoder: Encoder) -> int:
        return math.prod(encoder.grid(self.height, self.width))

    def resized_for(self, encoder: Encoder) -> Image:
        """Upright, in RGB, and on white where it is transparent."""
        with self._opened() as image:
            image.load()
            transposition = _UPRIGHT.get(_orientation(image))
            shown = _rgb(image) if transposition is None else _rgb(image).transpose(transposition)
            rows, columns = encoder.grid(shown.height, shown.width)
            side = encoder.patch * encoder.merge
            pixels = np.asarray(shown.resize((columns * side, rows * side), Resampling.BICUBIC))
        return Image(pixels, rows, columns, encoder.style)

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
        """Not by `Image.open`, whose own limit on pixels is a warning and a global setting."""
        for magic, kind in _FORMATS.items():
            if data.startswith(magic):
                return kind(io.BytesIO(data))
        raise InputError(f"{self._name} is not a PNG, JPEG or WebP file")


def _read(path: Path) -> bytes:
    try:
        if path.is_char_device():
            raise InputError(f"{path}: this is a device, and not an image")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', error)}") from None


def _orientation(image: PIL.Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show an image whose EXIF is broken as it lies.
        return 1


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
