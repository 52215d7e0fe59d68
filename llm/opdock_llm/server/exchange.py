"""Runs a request that generates, and hands its reply to an API's `Writer`."""

import asyncio
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack

from fastapi import Response
from starlette.types import Receive, Scope, Send

from opdock_llm.modeling.architecture import check_generates
from opdock_llm.server.admission import Admitted
from opdock_llm.server.choices import Choice, choices_of
from opdock_llm.server.errors import explained
from opdock_llm.server.gate import KEY_INDEX
from opdock_llm.server.generation import MAX_BACKLOG, Generation, Piece
from opdock_llm.server.mailbox import Mailbox
from opdock_llm.server.request import GenerationRequest
from opdock_llm.server.service import Service
from opdock_llm.server.writer import Json, Prepared, Writer

KEEP_ALIVE_SECONDS = 15

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Exchange(Admitted[Writer]):
    """The response to a request that generates, in any API."""

    def __init__(
        self, service: Service, request: GenerationRequest, writer: Callable[[Prepared], Writer]
    ) -> None:
        check_generates(service.model.planned.parts.architecture)
        super().__init__(service, request.choices, has_images=request.input.images > 0)
        self._request, self._new_writer = request, writer
        self._choices: list[Choice] = []
        self._generations: list[Generation] = []
        self._open: set[int] = set()

    def prepare(self, held: ExitStack) -> Writer:
        self._choices = choices_of(self.service, self._request, held)
        params = [choice.params for choice in self._choices]
        return self._new_writer(Prepared(self.service, self._request, params))

    async def respond(self, writer: Writer, scope: Scope, receive: Receive, send: Send) -> None:
        mailbox = Mailbox[Piece]()
        try:
            self._start(mailbox, scope[KEY_INDEX])
            if self._request.stream:
                await self._stream(writer, mailbox, send)
            else:
                body = await asyncio.to_thread(self._body, writer, await self._collect(mailbox))
                await Response(body, media_type="application/json")(scope, receive, send)
        finally:
            for index in list(self._open):
                self._close(index, "cancelled")

    def _start(self, mailbox: Mailbox[Piece], key_index: int | None) -> None:
        backlog = MAX_BACKLOG * len(self._choices) if self._request.stream else sys.maxsize
        # The client chooses only what follows its key's index, so it cannot reach another's cache.
        salt, engine = f"{key_index}:{self._request.cache_salt}", self.service.engine
        for index, choice in enumerate(self._choices):
            generation = Generation(engine, choice.params, index, mailbox, backlog, salt)
            self._generations.append(generation)
            self._open.add(index)
            self.service.generations[generation] = key_index
            generation.start()

    async def _collect(self, mailbox: Mailbox[Piece]) -> list[list[Piece]]:
        replies: list[list[Piece]] = [[] for _ in self._generations]
        while self._open:
            for piece in self._received(await mailbox.take_urgent()):
                replies[piece.index].append(piece)
        return replies

    def _body(self, writer: Writer, replies: list[list[Piece]]) -> bytes:
        """A whole reply is also read a token at a time, so it cannot differ from a streamed one."""
        pairs = zip(self._choices, replies, strict=True)
        return writer.whole([list(map(choice.read, pieces)) for choice, pieces in pairs])

    async def _stream(self, writer: Writer, mailbox: Mailbox[Piece], send: Send) -> None:
        def add(events: Iterable[Json]) -> None:
            frames.extend(map(writer.framed, events))

        async def write(*, more: bool = True) -> None:
            body = (b"".join(frames) or b": waiting\n\n") if more else b"".join(frames)
            frames.clear()
            await send({"type": "http.response.body", "body": body, "more_body": more})

        frames: list[bytes] = []
        add(writer.opening())
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        due = time.monotonic() + KEEP_ALIVE_SECONDS
        try:
            while self._open:
                if frames or time.monotonic() >= due:
                    add(() if frames else writer.keep_alive())
                    await write()
                    due = time.monotonic() + KEEP_ALIVE_SECONDS
                for piece in self._received(await mailbox.take_paced(due - time.monotonic())):
                    add(writer.events(self._choices[piece.index].read(piece)))
            add(writer.closing([generation.usage for generation in self._generations]))
        except Exception as error:
            add(writer.failure(explained(error)))
        frames.append(writer.trailer)
        await write(more=False)

    def _received(self, pieces: list[Piece]) -> Iterable[Piece]:
        """The pieces that add to a reply. It acts on those that end or pause a choice."""
        for piece in pieces:
            if isinstance(piece.end, BaseException):
                self._close(piece.index, "failed")
                raise explained(piece.end)
            if piece.end == "paused":
                self._generations[piece.index].start()
                continue
            if piece.end:
                self._close(piece.index, piece.end)
            yield piece

    def _close(self, index: int, finish: str) -> None:
        generation = self._generations[index]
        self._open.remove(index)
        generation.cancel()
        del self.service.generations[generation]
        self.service.metrics.record(generation, finish)
