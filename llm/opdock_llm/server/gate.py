"""What a request must pass before any route sees it, and the last stop for its errors."""

import asyncio
import re
import secrets
from collections.abc import Sequence

from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from opdock_llm.server.errors import ApiError, error_response

MAX_BODY, MAX_BODIES = 16 << 20, 512 << 20
"""The most bytes of one body, and of the bodies of all requests in flight."""
MAX_WITH_IMAGES = 64 << 20
"""A body may be this long for a vision model, if the rest is data URLs, which parse quickly."""
MAX_BRACKETS = 1 << 18
"""Nothing else runs while a body is parsed, and arrays and objects are what takes the time."""
BODY_SECONDS = 60
KEY_INDEX = "opdock.key_index"
"""In a request's scope: which of the API keys it came with, or None if the server has none."""
IS_EXPOSED = "opdock.is_exposed"
"""In a request's scope: whether the server listens for other machines."""

_URLS_SOUGHT = 1024
_IMAGE_START = re.compile(rb';base64,|"data": ?"')
"""What comes before an image's base64: in a data URL, or in Anthropic's API."""
_LOCAL_ORIGIN = re.compile(
    r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?|(?!http)[\w+.-]+://.*"
)
"""A page on this machine, or an application's own view, such as an editor's."""
_ADDRESS = re.compile(r"([\d.]+|\[[\da-f:.]+\])(:\d+)?")
_LAN_NAME = re.compile(r"[\w-]+(\.(local|lan|internal|home\.arpa))?(:\d+)?")


def guarded(app: ASGIApp, api_keys: Sequence[str], *, images: bool) -> ASGIApp:
    """`app` behind a gate. That decides which pages may call, and CORS lets them read answers."""
    gate = Gate(app, api_keys, images)
    return CORSMiddleware(gate, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"])


class Gate:
    """ASGI middleware that checks the API key, origin and body size, and answers any error."""

    def __init__(self, app: ASGIApp, api_keys: Sequence[str], images: bool) -> None:
        self._longest = MAX_WITH_IMAGES if images else MAX_BODY
        self._app, self._buffered = app, 0
        self._keys = [key.encode(errors="surrogateescape") for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, replayed, started = bytearray(), False, False

        async def replay() -> Message:
            nonlocal replayed
            if replayed:
                return await receive()
            replayed = True
            return {"type": "http.request", "body": bytes(body)}

        async def watch(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        try:
            headers = MutableHeaders(scope=scope)
            headers["content-type"] = "application/json"  # `curl -d` says that it is a form.
            if scope["path"] not in ("/health", "/v1/health"):
                scope[KEY_INDEX] = self._authorize(headers, scope.get(IS_EXPOSED, False))
                if not await self._read(body, int(headers.get("content-length", 0)), receive):
                    return
            await self._app(scope, replay, watch)
        except Exception as error:
            failure = error_response(error, scope["path"])
            if not started:
                await failure(scope, receive, send)
        finally:
            self._buffered -= len(body)

    def _authorize(self, headers: Headers, is_exposed: bool) -> int | None:
        """The index of the request's API key."""
        if not self._keys:
            if not _needs_no_key(headers, is_exposed):
                cause = "a page at this address may call only a server with an --api-key"
                raise ApiError(403, cause)
            return None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        given = key.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")
        for index, known in enumerate(self._keys):
            if given and secrets.compare_digest(given.encode("latin-1"), known):
                return index
        cause = "the API key is wrong" if given else "send the API key as a bearer token"
        raise ApiError(401, cause, code="invalid_api_key")

    async def _read(self, body: bytearray, declared: int, receive: Receive) -> bool:
        """Fill `body`, and say whether the client stayed to the end of it."""
        more = True
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while more and max(len(body), declared) <= self._longest:
                    if (message := await receive())["type"] != "http.request":
                        return False
                    piece, more = message.get("body", b""), message.get("more_body", False)
                    body += piece
                    self._buffered += len(piece)
                    if piece and self._buffered > MAX_BODIES:
                        raise ApiError(429, "too many large requests are in flight")
        except TimeoutError:
            cause = f"the body did not come within {BODY_SECONDS} s"
            raise ApiError(408, cause, headers={"Connection": "close"}) from None
        if more or len(body) > self._longest:
            most = f"{self._longest >> 20} MiB"
        elif len(body) - _base64(body) > MAX_BODY:
            most = f"{MAX_BODY >> 20} MiB beside its images"
        elif body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
            most = f"{MAX_BRACKETS:,} opening brackets"
        else:
            return True
        raise ApiError(413, f"a body may have {most}", code="request_too_large")


def _needs_no_key(headers: Headers, is_exposed: bool) -> bool:
    """Whether a request is from no web page, from a local one, or from the server's own."""
    origin, host = headers.get("origin"), headers.get("host", "")
    if origin is None:
        # A page's image or frame comes with no origin, and its GET could make a router swap models.
        # In the mode `cors` a page always gives its origin, so that is a desktop application.
        site, mode, kind = (headers.get(f"sec-fetch-{x}") for x in ("site", "mode", "dest"))
        return site != "cross-site" or mode == "cors" or kind == "document"
    # Whoever answers for a name can serve a page under it, and then point the name at this server.
    # For a local name that is anyone on the network, who can reach an exposed server anyway.
    is_trusted = _ADDRESS.fullmatch(host) or (is_exposed and _LAN_NAME.fullmatch(host))
    is_own = is_trusted and origin in (f"http://{host}", f"https://{host}")
    return bool(is_own or _LOCAL_ORIGIN.fullmatch(origin))


def _base64(body: bytearray) -> int:
    """How many bytes of the body are images."""
    total = end = 0
    for _ in range(_URLS_SOUGHT):
        found = _IMAGE_START.search(body, end, total + MAX_BODY)
        if not found or (end := body.find(b'"', found.end())) < 0:
            break
        total += end - found.end()
    return total
