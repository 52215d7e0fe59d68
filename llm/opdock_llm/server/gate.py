"""What a request must pass before any route sees it, and the last stop for its errors."""

import asyncio
import secrets
from collections.abc import Sequence

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from opdock_llm.server.errors import ApiError, explained

MAX_BODY = 16 << 20
STALL_SECONDS = 30
"""How long a client may send nothing of its body, or take nothing of a response."""


class Gate:
    def __init__(self, app: ASGIApp, api_keys: Sequence[str]) -> None:
        self._app = app
        self._keys = [key.encode(errors="surrogateescape") for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def replay() -> Message:
            return read.pop() if read else await receive()

        async def watch(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        try:
            headers = MutableHeaders(scope=scope)
            if scope["path"] != "/health":
                self._authorize(headers)
            read = [await _whole_body(headers, receive)]
            headers["content-type"] = "application/json"  # `curl -d` says that it is a form.
            if read[0]["type"] == "http.request":
                await self._app(scope, replay, watch)
        except Exception as error:
            failure = explained(error)
            if not started:
                await failure.response(scope, receive, send)

    def _authorize(self, headers: Headers) -> None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        given = key.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")
        matches = (secrets.compare_digest(given.encode("latin-1"), each) for each in self._keys)
        if self._keys and not any(matches):
            cause = "the API key is wrong" if given else "send the API key as a bearer token"
            raise ApiError(401, cause, code="invalid_api_key")


async def _whole_body(headers: Headers, receive: Receive) -> Message:
    """One message with all of it, or else the one that says that the client has left."""
    body, declared = bytearray(), int(headers.get("content-length", 0))
    while max(len(body), declared) <= MAX_BODY:
        try:
            async with asyncio.timeout(STALL_SECONDS):
                message = await receive()
        except TimeoutError:
            cause = f"none of the body came for {STALL_SECONDS} s"
            raise ApiError(408, cause, headers={"Connection": "close"}) from None
        if message["type"] != "http.request":
            return message
        body += message.get("body", b"")
        if not message.get("more_body") and len(body) <= MAX_BODY:
            return {"type": "http.request", "body": bytes(body)}
    raise ApiError(413, f"a body may have at most {MAX_BODY >> 20} MiB", code="request_too_large")
