"""The socket and the process: from binding a port to the end of the drain."""

import gc
import ipaddress
import logging
import os
import socket
import sys
import threading
from types import FrameType

import uvicorn

from opdock import InputError
from opdock_llm.chat.grammar import STACK_BYTES
from opdock_llm.model import Model
from opdock_llm.server.app import create_app
from opdock_llm.server.chat_page import ChatPage
from opdock_llm.server.errors import log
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


def bind(host: str, port: int) -> socket.socket:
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
    if sys.platform == "linux":
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALL_SECONDS * 1000)
    return listener


def serve(model: Model, settings: Settings, listener: socket.socket) -> None:
    """Answer requests until SIGTERM or SIGINT, and then those that are in flight."""
    logging.basicConfig(format="opdock: %(message)s", level=logging.WARNING)
    log.setLevel(logging.INFO)
    server = Server(Service(model, settings))
    host = listener.getsockname()[0]
    if not settings.api_keys and not ipaddress.ip_address(host).is_loopback:
        log.warning("warning: there is no --api-key, so anyone who can reach %s can use it", host)
    gc.freeze()  # A full collection would stop every stream to walk the vocabulary and modules.
    sys.setswitchinterval(_SWITCH_SECONDS)
    server.run([listener])


class Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        app = create_app(service)
        config = uvicorn.Config(
            ChatPage(app) if service.settings.chat_page else app,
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
        super().__init__(config)
        self._engine = service.engine

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        usual = threading.stack_size(STACK_BYTES)
        try:
            with self._engine.threaded():
                await super().serve(sockets)
        finally:
            threading.stack_size(usual)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for host, port, *_ in (each.getsockname() for each in sockets or ()):
            log.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.server_state.tasks:
            log.info("finishing the requests in flight; signal again to stop at once")
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A drain is a success, so the signal is not raised again. A second one ends it at once."""
        if self.should_exit:
            os._exit(128 + sig)
        self.should_exit = True
