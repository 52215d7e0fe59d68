"""The life of a request that generates: admitted, prepared, run and sent, or else dropped."""

import asyncio
import contextvars
import secrets
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable
from concurrent.futures import Executor
from typing import Any, ClassVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from opdock_llm.chat import sandbox
from opdock_llm.server import wire
from opdock_llm.server.encoding import encoded
from opdock_llm.server.errors import explained
from opdock_llm.server.gate import KEY_INDEX
from opdock_llm.server.generation import MAX_BACKLOG, Generation, GenerationParams, Piece
from opdock_llm.server.mailbox import Mailbox
from opdock_llm.server.service import Service

KEEP_ALIVE_SECONDS = 15

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Exchange(Response, ABC):
    """The response to a request that generates. A subclass gives the format of its route."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    executor: Executor | None = None
    """Where `prepare` runs, if not in the event loop's own threads."""

    def __init__(self, service: Service, request: wire.Generating, prompts: int = 1) -> None:
        super().__init__()
        self.service, self._request, self._choices = service, request, prompts * request.n
        self._generations: list[Generation] = []
        self._open: set[int] = set()
        self._over = threading.Event()
        names = service.settings.names  # There is one model, which answers to any name.
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if request.stream else self.whole_object,
            "created": int(time.time()),
            "model": request.model if request.model in names else names[0],
        }

    @abstractmethod
    def prepare(self) -> list[GenerationParams]:
        """The parameters of each choice. This may take long, so it runs in a thread."""

    @abstractmethod
    def opening(self, index: int) -> list[dict[str, Any]]:
        """The choices of the chunks that start a stream."""

    @abstractmethod
    def chunks(self, piece: Piece) -> list[dict[str, Any]]:
        """The choices of the chunks that stream one token."""

    @abstractmethod
    def whole(self, piece: Piece) -> dict[str, Any]:
        """The choice for a piece that has a whole reply."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self.service.admit(self._choices):
            preparing = asyncio.get_running_loop().run_in_executor(
                self.executor, contextvars.Context().run, self._prepare
            )
            work = asyncio.create_task(self._respond(preparing, scope, receive, send))
            left = asyncio.ensure_future(receive())  # After the body, only a disconnect can come.
            try:
                await asyncio.wait([work, left], return_when=asyncio.FIRST_COMPLETED)
            finally:
                left.cancel()
                unfinished = work.cancel()
                for index in list(self._open):
                    self._close(index, "cancelled")
                self._over.set()
                await asyncio.gather(preparing, return_exceptions=True)  # It counts until it ends.
        if not unfinished:
            work.result()

    def _prepare(self) -> list[GenerationParams]:
        sandbox.abandoned.set(self._over)
        return [] if self._over.is_set() else self.prepare()

    async def _respond(
        self,
        preparing: Awaitable[list[GenerationParams]],
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        choices, mailbox = await asyncio.shield(preparing), Mailbox[Piece]()
        backlog = MAX_BACKLOG * len(choices) if self._request.stream else sys.maxsize
        # The client chooses only what follows its key's index, so it cannot reach another's cache.
        salt = f"{scope[KEY_INDEX]}:{self._request.cache_salt or ''}"
        for index, params in enumerate(choices):
            generation = Generation(self.service.engine, params, index, mailbox, backlog, salt)
            self._generations.append(generation)
            self._open.add(index)
            generation.start()
        if self._request.stream:
            await self._stream(mailbox, send)
        else:
            body = await asyncio.to_thread(self._body, await self._collect(mailbox))
            await Response(body, media_type="application/json")(scope, receive, send)

    async def _collect(self, mailbox: Mailbox[Piece]) -> list[list[Piece]]:
        replies: list[list[Piece]] = [[] for _ in self._generations]
        while self._open:
            for piece in map(self._handle_end, await mailbox.take_urgent()):
                replies[piece.index].append(piece)
        return replies

    def _body(self, replies: list[list[Piece]]) -> bytes:
        """The JSON of a whole response, a choice at a time, since encoding one holds the GIL."""
        choices = b",".join(encoded(self.whole(_joined(pieces))) for pieces in replies)
        head = {**self._head, "usage": self._total_usage(), **self._timings(0)}
        return b'%s,"choices":[%s]}' % (encoded(head)[:-1], choices)

    async def _stream(self, mailbox: Mailbox[Piece], send: Send) -> None:
        async def write(*, more: bool = True) -> None:
            body = b"".join(b"data: %s\n\n" % encoded(event) for event in events)
            body = (body or b": waiting\n\n") if more else body + b"data: [DONE]\n\n"
            events.clear()
            await send({"type": "http.response.body", "body": body, "more_body": more})

        def add(choices: list[dict[str, Any]], piece: Piece, **more: Any) -> None:
            if options.include_usage:
                own, wanted = self._generations[piece.index], options.continuous_usage_stats
                more["usage"] = _usage([own], piece.sampled) if wanted else None
            events.extend({**self._head, **more, "choices": [choice]} for choice in choices)

        options, events = self._request.stream_options, list[dict[str, Any]]()
        for index in sorted(self._open):
            add(self.opening(index), Piece(index))
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        due = time.monotonic() + KEEP_ALIVE_SECONDS
        try:
            while self._open:
                if events or time.monotonic() >= due:
                    await write()
                    due = time.monotonic() + KEEP_ALIVE_SECONDS
                for piece in map(
                    self._handle_end, await mailbox.take_paced(due - time.monotonic())
                ):
                    if piece.end != "paused":
                        add(self.chunks(piece), piece, **self._timings(piece.index))
            if options.include_usage:
                events.append({**self._head, "choices": [], "usage": self._total_usage()})
        except Exception as error:
            events.append(explained(error).body)
        await write(more=False)

    def _handle_end(self, piece: Piece) -> Piece:
        if isinstance(piece.end, BaseException):
            self._close(piece.index, "failed")
            raise explained(piece.end)
        if piece.end == "paused":
            self._generations[piece.index].start()
        elif piece.end:
            self._close(piece.index, piece.end)
        return piece

    def _close(self, index: int, finish: str) -> None:
        self._open.remove(index)
        self._generations[index].cancel()
        self.service.metrics.record(self._generations[index], finish)

    def _timings(self, index: int) -> dict[str, Any]:
        """The field that llama-server adds for `timings_per_token`, if it was asked for."""
        asked = self._request.timings_per_token
        return {"timings": self._generations[index].timings()} if asked else {}

    def _total_usage(self) -> dict[str, Any]:
        firsts = self._generations[:: self._request.n]  # A prompt counts once.
        return _usage(firsts, sum(each.sampled for each in self._generations))


def _usage(prompts: list[Generation], completion_tokens: int) -> dict[str, Any]:
    prompt_tokens = sum(each.prompt_tokens for each in prompts)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
    }


def _joined(pieces: list[Piece]) -> Piece:
    scored = [each for piece in pieces for each in piece.scored]
    return Piece(pieces[0].index, "".join(x.text for x in pieces), scored, pieces[-1].end)
