"""The life of a request with a prompt: admitted, prepared in a thread, and answered or dropped."""

import asyncio
import contextvars
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Generic, TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from opdock_llm.chat import sandbox
from opdock_llm.server.chat_prompt import ChatPrompt
from opdock_llm.server.encoding import json_response
from opdock_llm.server.images import DECODERS
from opdock_llm.server.request import Chat
from opdock_llm.server.service import Service

T = TypeVar("T")


class Admitted(Response, ABC, Generic[T]):
    """A response that takes `places` in the queue, and that is dropped if its client leaves."""

    def __init__(self, service: Service, places: int, *, has_images: bool = False) -> None:
        super().__init__()
        self.service, self._places = service, places
        self._executor = DECODERS if has_images else None
        self._over = threading.Event()

    @abstractmethod
    def prepare(self, held: ExitStack) -> T:
        """The slow work, which runs in a thread. `held` closes when the request is over."""

    @abstractmethod
    async def respond(self, prepared: T, scope: Scope, receive: Receive, send: Send) -> None:
        """Sends the response. It is cancelled if the client leaves."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def answer() -> None:
            await self.respond(await asyncio.shield(preparing), scope, receive, send)

        with self.service.admit(self._places), ExitStack() as held:
            preparing = asyncio.get_running_loop().run_in_executor(
                self._executor, contextvars.Context().run, self._prepare, held
            )
            work = asyncio.create_task(answer())
            left = asyncio.ensure_future(receive())  # After the body, only a disconnect can come.
            try:
                await asyncio.wait([work, left], return_when=asyncio.FIRST_COMPLETED)
            finally:
                left.cancel()
                unfinished = work.cancel()
                self._over.set()
                await asyncio.gather(preparing, work, return_exceptions=True)  # It still counts.
        if not unfinished:
            work.result()

    def _prepare(self, held: ExitStack) -> T:
        if self._over.is_set():
            raise ConnectionAbortedError
        sandbox.abandoned.set(self._over)
        return self.prepare(held)


class Inspection(Admitted[Response]):
    """Answers with JSON that tells of a chat's prompt, and generates nothing."""

    def __init__(self, service: Service, chat: Chat, answer: Callable[[ChatPrompt], Any]) -> None:
        super().__init__(service, 1, has_images=bool(chat.images))
        self._chat, self._answer = chat, answer

    def prepare(self, held: ExitStack) -> Response:
        return json_response(self._answer(ChatPrompt(self.service, self._chat, held)))

    async def respond(self, prepared: Response, scope: Scope, receive: Receive, send: Send) -> None:
        await prepared(scope, receive, send)
