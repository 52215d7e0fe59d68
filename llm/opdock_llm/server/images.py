"""The images of a chat. They come only as data URLs: the server fetches and opens nothing."""

import math
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import PIL.Image

from opdock import InputError
from opdock_llm.architectures.vision.encoder import Encoder
from opdock_llm.model.pictures import Picture
from opdock_llm.modeling.images import Image
from opdock_llm.server import wire
from opdock_llm.server.errors import ApiError

DECODERS = ThreadPoolExecutor(2, "opdock images")
"""Chats with images are prepared here, which bounds their memory and leaves the others' threads."""
MAX_RESIZED = 2 << 30
"""The bytes of all requests' resized images. A file of a hundred bytes can make megabytes."""
LOW_DETAIL_SIDE = 512
"""The most pixels along a side of an image whose `detail` is `low`, as at OpenAI."""


class ImageMemory:
    """Counts the resized images of the requests in hand, from before they are decoded."""

    def __init__(self) -> None:
        self._held, self._lock = 0, threading.Lock()

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        with self._lock:
            if self._held + size > MAX_RESIZED:
                cause = f"the images in hand may take {MAX_RESIZED >> 20:,} MiB once resized"
                raise ApiError(429, f"the queue is full: {cause}", code="queue_full")
            self._held += size
        try:
            yield
        finally:
            with self._lock:
                self._held -= size


class _LowDetailPicture(Picture):
    """Takes fewer tokens, by shrinking what the model would see to `LOW_DETAIL_SIDE`."""

    def tokens(self, encoder: Encoder) -> int:
        return math.prod(_shrunk(*encoder.grid(self.height, self.width), encoder.side))

    def resized_for(self, encoder: Encoder) -> Image:
        full = super().resized_for(encoder)
        rows, columns = _shrunk(full.rows, full.columns, encoder.side)
        size = columns * encoder.side, rows * encoder.side
        pixels = np.asarray(PIL.Image.fromarray(full.pixels).resize(size))
        return Image(pixels, rows, columns, encoder.style)


def _shrunk(rows: int, columns: int, token_side: int) -> tuple[int, int]:
    longer = max(rows, columns)
    most = min(longer, LOW_DETAIL_SIDE // token_side)
    return max(1, rows * most // longer), max(1, columns * most // longer)


def picture_of(part: wire.Part, param: str) -> Picture:
    given = part.image_url
    url, detail = (given.url, given.detail) if isinstance(given, wire.ImageUrl) else (given, "auto")
    kind = _LowDetailPicture if detail == "low" else Picture
    try:
        return kind.from_url(url, f"the image in {param}")
    except InputError as error:
        raise ApiError(400, str(error), param=param) from None
