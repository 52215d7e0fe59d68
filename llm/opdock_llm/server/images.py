"""The images of a chat. They come only as data URLs: the server fetches and opens nothing."""

import base64
from concurrent.futures import ThreadPoolExecutor

from opdock import InputError
from opdock_llm.server import wire
from opdock_llm.server.errors import ApiError
from opdock_llm.vision.pictures import Picture

DECODERS = ThreadPoolExecutor(2, "opdock images")
"""Chats with images are prepared here, which bounds their memory and leaves the others' threads."""

_LONGEST_HEAD = 256
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")


def picture_of(part: wire.Part, param: str) -> Picture:
    url = part.image_url.url if isinstance(part.image_url, wire.ImageUrl) else part.image_url or ""
    head = url[:_LONGEST_HEAD].partition(",")[0].lower()
    if not (head.startswith("data:") and head.endswith(";base64")):
        cause = "an image must be a URL like data:image/png;base64,...: no other is fetched or read"
        raise ApiError(400, f"{param}: {cause}", param=param)
    try:
        text = url[len(head) + 1 :].encode("ascii").translate(_STANDARD_ALPHABET, b" \t\r\n")
        data = base64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise ApiError(400, f"{param}: its data is not base64", param=param) from None
    try:
        return Picture(data, f"the image in {param}")
    except InputError as error:
        raise ApiError(400, str(error), param=param) from None
