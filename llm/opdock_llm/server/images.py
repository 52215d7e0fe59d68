"""The images of a chat. They come only as data URLs: the server fetches and opens nothing."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from opdock import InputError
from opdock_llm.server import wire
from opdock_llm.server.errors import ApiError
from opdock_llm.vision.pictures import Picture

DECODERS = ThreadPoolExecutor(2, "opdock images")
"""Chats with images are prepared here, which bounds their memory and leaves the others' threads."""
MAX_RESIZED = 2 << 30
"""The bytes of all requests' resized images. A file of a hundred bytes can make megabytes."""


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


def picture_of(part: wire.Part, param: str) -> Picture:
    url = part.image_url.url if isinstance(part.image_url, wire.ImageUrl) else part.image_url
    try:
        return Picture.from_url(url, f"the image in {param}")
    except InputError as error:
        raise ApiError(400, str(error), param=param) from None
