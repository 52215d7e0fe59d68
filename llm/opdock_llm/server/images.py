"""The images of a chat. They come only as data URLs: the server fetches and opens nothing."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from opdock import InputError
from opdock_llm.model.pictures import Picture
from opdock_llm.server.errors import ApiError
from opdock_llm.server.request import ImageUrl

DECODERS = ThreadPoolExecutor(2, "opdock images")
"""The threads that prepare chats with images. Two bound the memory, and hold up no text chat."""
MAX_RESIZED = 2 << 30
"""The most bytes in all requests' resized images. A file of 100 bytes can make megabytes."""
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


def picture_of(image: ImageUrl) -> Picture:
    max_side = LOW_DETAIL_SIDE if image.low_detail else None
    try:
        return Picture.from_url(image.url, f"the image in {image.param}", max_side)
    except InputError as error:
        raise ApiError(400, str(error), param=image.param) from None
