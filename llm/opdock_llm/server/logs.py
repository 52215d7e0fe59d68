"""The server's log: a line for each request, written so that no request ever waits for it."""

import contextlib
import logging
import os
import queue
import sys
import threading
import time
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from opdock_llm.server.errors import log
from opdock_llm.server.gate import KEY_INDEX

MODEL_NAME = "opdock.model_name"
"""In a request's scope: the model that the router chose for it."""
MAX_BACKLOG = 10_000
"""The lines that may wait for a reader of the log. Any more are counted and dropped."""

_LONGEST_WORD = 80
_FLUSH_SECONDS = 1
_STDERR = 2


def start_logging() -> None:
    if not logging.root.handlers:
        logging.basicConfig(format="opdock: %(message)s", handlers=[BackgroundHandler(_STDERR)])
    log.setLevel(log.level or logging.INFO)


def flush_log() -> None:
    for handler in logging.root.handlers:
        handler.flush()


class RequestLog:
    """ASGI middleware that logs each request as it ends, with no body, query or header."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status, complete = time.monotonic(), "-", False

        async def watch(message: Message) -> None:
            nonlocal status, complete
            if message["type"] == "http.response.start":
                status = message["status"]
            else:
                complete = not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, watch)
        finally:
            # A local client chooses its address too, with `X-Forwarded-For`.
            client, path = map(_word, [(scope["client"] or "-")[0], scope["path"]])
            words = [client, f"{scope['method']:.16}", path, str(status)]
            words.append(f"{time.monotonic() - start:.3f}s")
            if (key := scope.get(KEY_INDEX)) is not None:
                words.append(f"key={key + 1}")
            if MODEL_NAME in scope:
                words.append(f"model={scope[MODEL_NAME]}")
            log.info("%s", " ".join(words if complete else [*words, "cancelled"]))


def _word(text: str) -> str:
    return quote(text[:_LONGEST_WORD], safe="/:")


class BackgroundHandler(logging.Handler):
    """Writes from a thread, since a full pipe or a paused terminal would stop every stream."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor, self._dropped = descriptor, 0
        self._encoding = getattr(sys.stderr, "encoding", "utf-8")
        self._backlog = queue.Queue[str | threading.Event](MAX_BACKLOG)
        threading.Thread(target=self._write, name="opdock log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        gap = f"opdock: {self._dropped:,} lines of the log were dropped\n" if self._dropped else ""
        try:
            self._backlog.put_nowait(f"{gap}{self.format(record)}\n")
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    def flush(self) -> None:
        with contextlib.suppress(queue.Full):
            self._backlog.put_nowait(written := threading.Event())
            written.wait(_FLUSH_SECONDS)

    def _write(self) -> None:
        while True:
            if isinstance(item := self._backlog.get(), threading.Event):
                item.set()
                continue
            # A thread that is stuck in `sys.stderr` holds a lock that Python needs to exit.
            data = item.encode(self._encoding, "backslashreplace")
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(self._descriptor, data) :]
