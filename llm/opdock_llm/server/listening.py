"""The socket and the process: from binding a port to the end of the drain."""

import asyncio
import gc
import ipaddress
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ssl import SSLContext
from types import FrameType

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from opdock import InputError
from opdock_llm.chat.grammar import STACK_BYTES
from opdock_llm.model import Model
from opdock_llm.server.app import create_app
from opdock_llm.server.chat_page import ChatPage
from opdock_llm.server.errors import ApiError, log
from opdock_llm.server.gate import IS_EXPOSED, guarded
from opdock_llm.server.logs import RequestLog, flush_log, start_logging
from opdock_llm.server.router_link import RouterLink
from opdock_llm.server.service import Service, Settings

STALL_SECONDS = 30
"""How long a client may take nothing of a response."""
DRAIN_SECONDS = 600

_SEND_BUFFER = 16 << 10
"""The default buffer would take megabytes of a stream before showing that nobody is reading."""
_SWITCH_SECONDS = 0.0005
"""The engine needs the GIL between any two steps, also while a long prompt is being prepared."""
_IDLE_SECONDS = 75
"""Longer than clients and proxies keep an idle connection, so they never reuse one as it closes."""
_POLL_SECONDS = 0.1
_GOODBYE_SECONDS = 3


def bind(host: str, port: int, *, drop_stalled: bool = True) -> socket.socket:
    """Take the port, so that a busy one is found before a model loads."""
    listener = None
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        if os.name == "posix":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        raise InputError(f"cannot listen on {host!r}, port {port}: {error}") from None
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
    if sys.platform == "linux" and drop_stalled:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALL_SECONDS * 1000)
    return listener


@contextmanager
def listen(
    listener: socket.socket,
    settings: Settings,
    tls: SSLContext | None = None,
) -> Iterator["Server"]:
    """Within the block a thread answers requests: with 503, until `serve` gives it a model."""
    loading = guarded(_still_loading, settings.api_keys, images=True)
    server = Server(loading, listener, settings, tls)
    listener.listen()
    server.thread.start()
    log.info("loading the model; until it is ready, %s answers 503", server.url)
    try:
        yield server
    finally:
        server.should_exit = server.force_exit = True
        server.thread.join()
        flush_log()


def serve(
    model: Model, settings: Settings, server: "Server", router: RouterLink | None = None
) -> None:
    """Answer requests until SIGTERM or SIGINT, and then those that are in flight.

    Under a `router` a lost device ends it too, since the router will start it again.
    """
    with server.capture_signals(), server.answering(Service(model, settings)):
        gc.freeze()  # A full collection would stop every stream to walk the vocabulary and modules.
        sys.setswitchinterval(_SWITCH_SECONDS)
        server.announce()
        if router:
            router.report_ready(server.port)
        while server.thread.is_alive():
            if router and model.engine.lost and not server.should_exit:
                log.error("a device is lost")
                server.should_exit = True
            time.sleep(_POLL_SECONDS)


async def _still_loading(scope: Scope, receive: Receive, send: Send) -> None:
    raise ApiError(503, "Loading model", code="model_loading", headers={"Retry-After": "1"})


class Server(uvicorn.Server):
    """Serves the chat page and `app`, which may be replaced while it runs."""

    def __init__(
        self,
        app: ASGIApp,
        listener: socket.socket,
        settings: Settings,
        tls: SSLContext | None = None,
    ) -> None:
        start_logging()
        whole = ChatPage(self._dispatch) if settings.chat_page else self._dispatch
        config = uvicorn.Config(
            RequestLog(whole),
            interface="asgi3",
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level=logging.ERROR,
            access_log=False,
            server_header=False,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        config.load()
        config.ssl = tls
        super().__init__(config)
        self.app, self._is_open = app, not settings.api_keys
        self._host, self.port, *_ = listener.getsockname()
        self.is_exposed = not ipaddress.ip_address(self._host).is_loopback
        self.thread = threading.Thread(target=self.run, args=[[listener]], daemon=True)
        """Runs it for `listen`, which leaves the main thread to load a model and take signals."""

    @property
    def url(self) -> str:
        host = f"[{self._host}]" if ":" in self._host else self._host
        return f"{'https' if self.config.ssl else 'http'}://{host}:{self.port}"

    @contextmanager
    def answering(self, service: Service) -> Iterator[None]:
        """Within the block the service's engine runs, and requests go to its routes."""
        usual = threading.stack_size(STACK_BYTES)
        try:
            with service.engine.threaded():
                self.app = create_app(service)
                yield
        finally:
            threading.stack_size(usual)

    def announce(self) -> None:
        """Log the line that scripts wait for."""
        if self._is_open and self.is_exposed:
            warning = "warning: there is no --api-key, so anyone who can reach %s can use it"
            log.warning(warning, self._host)
        log.info("listening on %s", self.url)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.server_state.tasks and not self.force_exit:
            log.info("finishing the requests in flight; signal again to stop at once")
        closing = asyncio.create_task(self._drop_idle_connections())
        await super().shutdown(sockets)
        closing.cancel()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A drain is a success, so the signal is not raised again. A second one ends it at once."""
        if self.should_exit:
            os._exit(128 + sig)
        self.should_exit = True

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[IS_EXPOSED] = self.is_exposed
        await self.app(scope, receive, send)

    async def _drop_idle_connections(self) -> None:
        """To close a TLS connection is to await the client's goodbye, and an idle one says none."""
        if not (self.config.ssl or self.force_exit):
            return
        while self.server_state.tasks and not self.force_exit:
            await asyncio.sleep(_POLL_SECONDS)
        await asyncio.sleep(0 if self.force_exit else _GOODBYE_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
