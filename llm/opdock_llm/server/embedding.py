"""Runs a request that embeds or reranks, a few of its inputs at a time."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from fastapi import Response
from starlette.types import Receive, Scope, Send

from opdock import InputError
from opdock_llm.engine.request import Request
from opdock_llm.model.viewer import TooLongError
from opdock_llm.modeling.lora import Scales
from opdock_llm.modeling.pooling import Pooler
from opdock_llm.server.admission import Admitted
from opdock_llm.server.errors import ApiError
from opdock_llm.server.service import Service
from opdock_llm.tokenizer import Pair

MAX_INPUTS = 2048
"""In one request, as in OpenAI's API."""


class Embedding(Admitted[list[Pair]]):
    """It takes one place in the server's queue, and its inputs take turns in the engine's."""

    def __init__(
        self,
        service: Service,
        encode: Callable[[], list[Pair]],
        write: Callable[[Sequence[Pooler], int], bytes],
        *,
        param: str,
        lora: Scales,
        ranks: bool,
    ) -> None:
        """`write` makes the body from the results and the count of tokens. Both run in a thread."""
        super().__init__(service, 1)
        self._encode, self._write = encode, write
        self._param, self._lora, self._ranks = param, lora, ranks

    def prepare(self, held: ExitStack) -> list[Pair]:
        try:
            return self._encode()
        except InputError as error:
            code = "context_length_exceeded" if isinstance(error, TooLongError) else None
            raise ApiError(400, str(error), param=self._param, code=code) from None

    async def respond(self, texts: list[Pair], scope: Scope, receive: Receive, send: Send) -> None:
        poolers, tokens = await self._pooled(texts), sum(len(text.ids) for text in texts)
        self.service.metrics.embedded_tokens += tokens
        body = await asyncio.to_thread(self._write, poolers, tokens)
        await Response(body, media_type="application/json")(scope, receive, send)

    async def _pooled(self, texts: list[Pair]) -> list[Pooler]:
        loop, turns = asyncio.get_running_loop(), self.service.embedding_turns
        poolers, unfinished = list[Pooler](), set[Request]()
        outcome = loop.create_future()

        def finished(request: Request) -> None:
            turns.release()
            unfinished.discard(request)
            is_last = len(poolers) == len(texts) and not unfinished
            if (request.error or is_last) and not outcome.done():
                outcome.set_result(request.error)

        def listener(request: Request) -> None:
            loop.call_soon_threadsafe(finished, request)

        submit = self.service.model.embedder.submit
        try:
            for text in (text for text in texts if not outcome.done()):
                await turns.acquire()
                try:
                    request, pooler = submit(text, self._lora, ranks=self._ranks, listener=listener)
                except BaseException:
                    turns.release()
                    raise
                unfinished.add(request)
                poolers.append(pooler)
            if error := await outcome:
                raise error
            return poolers
        finally:
            for request in list(unfinished):
                request.cancel()
