"""Passes a request to its model, and the response back as it comes."""

import asyncio
from contextlib import aclosing

import httpcore2
from starlette.types import Receive, Scope, Send

from opdock_llm.server.encoding import encoded
from opdock_llm.server.errors import ApiError, error_response, openai_error
from opdock_llm.server.gate import KEY_INDEX
from opdock_llm.server.router.child import BROKEN, Child
from opdock_llm.server.router.pool import Pool

_OF_ONE_HOP = {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
_NOT_FOR_MODEL = _OF_ONE_HOP | {b"host", b"content-length", b"expect", b"origin", b"cookie"}
_NOT_FOR_MODEL |= {b"authorization", b"proxy-authorization", b"x-api-key"}
_NOT_FOR_CLIENT = _OF_ONE_HOP | {b"date", b"vary"}
_END_OF_EVENT = b"\n\n"


class Relay:
    """The response to one request. It reads from the model only as fast as the client reads."""

    def __init__(self, pool: Pool, name: str, body: bytes, *, may_load: bool) -> None:
        self._pool, self._name, self._body, self._may_load = pool, name, body, may_load
        self._started = self._is_stream = self._complete = False
        self._named_events = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._forward(scope, send))
        left = asyncio.ensure_future(receive())  # After the body, only a disconnect can come.
        try:
            await asyncio.wait([work, left], return_when=asyncio.FIRST_COMPLETED)
        finally:
            left.cancel()
            if not self._complete:
                work.cancel()
            await asyncio.wait([work])
        if not work.cancelled():
            work.result()

    async def _forward(self, scope: Scope, send: Send) -> None:
        is_use = scope["method"] not in ("GET", "HEAD")
        for may_retry in True, False:
            async with self._pool.lease(
                self._name, may_load=self._may_load, is_use=is_use
            ) as model:
                try:
                    return await self._exchange(model.child, scope, send)
                except BROKEN as error:
                    if await model.child.is_dead(error):
                        self._pool.unload(model, failed=True)
                    # A connection is refused or reset if the process ended before it had read the
                    # request. One that it did read may be what ended it, and is not sent again.
                    unread = isinstance(error, httpcore2.NetworkError) and not self._started
                    if not (unread and may_retry):
                        break
        cause = f"model {self._name!r} stopped in mid-request; the next request loads it again"
        failure = ApiError(500, cause, code="model_crashed")
        if not self._is_stream:
            raise failure
        return await self._end(_error_event(failure, scope["path"], self._named_events), send)

    async def _exchange(self, child: Child, scope: Scope, send: Send) -> None:
        target = scope["raw_path"] + (scope["query_string"] and b"?" + scope["query_string"])
        headers = [(k, value) for k, value in scope["headers"] if k not in _NOT_FOR_MODEL]
        key, held = scope[KEY_INDEX] or 0, b""
        async with child.request(scope["method"], target, headers, self._body, key) as response:
            headers = [
                (k.lower(), x) for k, x in response.headers if k.lower() not in _NOT_FOR_CLIENT
            ]
            self._started = True
            self._is_stream = b"event-stream" in dict(headers).get(b"content-type", b"")
            await send(
                {"type": "http.response.start", "status": response.status, "headers": headers}
            )
            async with aclosing(response.aiter_stream()) as pieces:
                async for piece in pieces:
                    if self._is_stream:  # Whole events only, so that an error event can follow.
                        events, end, held = (held + piece).rpartition(_END_OF_EVENT)
                        due = events + end
                        self._named_events += due.count(b"\ndata: ")
                    else:  # The last piece ends the response, as the client may then hang up.
                        due, held = held, piece
                    if due:
                        await send({"type": "http.response.body", "body": due, "more_body": True})
            await self._end(held, send)

    async def _end(self, body: bytes, send: Send) -> None:
        await send({"type": "http.response.body", "body": body})
        self._complete = True


def _error_event(error: ApiError, path: str, named_events: int) -> bytes:
    """The end of a stream that has failed after so many `event:` lines, in its API's form."""
    data = bytes(error_response(error, path).body)
    if path.endswith("/responses"):
        body = openai_error(error)
        data = encoded(body["error"] | body | {"type": "error", "sequence_number": named_events})
    if path.endswith(("/responses", "/messages")):
        return b"event: error\ndata: %s\n\n" % data
    is_openai = path.endswith(("/v1/completions", "/chat/completions"))
    return b"data: %s\n\n%s" % (data, b"data: [DONE]\n\n" * is_openai)
