"""A model's process, as the router sees it."""

import asyncio
import contextlib
import json
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict
from functools import partial
from socket import SO_RCVBUF, SOL_SOCKET

import httpcore2

from opdock_llm.server.errors import log
from opdock_llm.server.router.catalog import Entry
from opdock_llm.server.router_link import VARIABLE, RouterLink

BROKEN = httpcore2.NetworkError, httpcore2.RemoteProtocolError
"""What a request raises if the process ends under it."""

_HOST = "127.0.0.1"
_RECEIVE_BUFFER = 64 << 10
"""The default buffer would take megabytes of a stream that the client is not reading."""
_LONGEST_LINE = 1 << 14
_LAST_WORDS_SECONDS = 1


class Child:
    """Making one starts the process. It listens on loopback, with keys that only the router has."""

    def __init__(self, entry: Entry, key_count: int) -> None:
        self._name, self._loop = entry.name, asyncio.get_running_loop()
        self._link = RouterLink(entry.names, secrets.token_hex(), key_count, entry.stop_seconds)
        self._port: asyncio.Future[int] = self._loop.create_future()
        self.exited: asyncio.Future[int] = self._loop.create_future()
        """Gives the exit status, once the process has ended and its memory is free."""
        self.stopping, self._last_line = False, ""
        # `-P` keeps a file in the working folder from standing in for a module.
        command = [sys.executable, "-P", "-m", "opdock", "serve", "--host", _HOST, "--port", "0"]
        self._process = subprocess.Popen(
            [*command, "--no-webui", *entry.arguments],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**entry.environment, VARIABLE: "1", "PYTHONIOENCODING": "utf-8"},
            # Ctrl-C is for the router, which first lets the requests finish.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        assert self._process.stdin
        self._stdin = self._process.stdin
        with contextlib.suppress(OSError):  # If it has ended already, its exit status says so.
            self._stdin.write(json.dumps(asdict(self._link)).encode() + b"\n")
        threading.Thread(target=self._watch, daemon=True).start()

    async def ready(self) -> bool:
        """Waits until the model has loaded, or else the process has ended."""
        await asyncio.wait([self._port, self.exited], return_when=asyncio.FIRST_COMPLETED)
        return not self.exited.done()

    async def is_dead(self, error: Exception) -> bool:
        """Whether a request that broke with `error` shows that the process takes no more."""
        if not isinstance(error, httpcore2.ConnectError):
            await asyncio.wait([self.exited], timeout=2 * _LAST_WORDS_SECONDS)
            return self.exited.done()
        return True

    def stop(self) -> None:
        if not self.stopping:
            self.stopping = True
            self._stdin.close()
            self._loop.call_later(self._link.stop_seconds, self._process.kill)

    @property
    def cause(self) -> str:
        """Why the process ended."""
        if (status := self.exited.result()) < 0:
            hint = ", as when the system runs out of memory" * (-status == signal.SIGKILL)
            return f"its process got signal {-status} ({signal.strsignal(-status)}){hint}"
        return f"its process ended with status {status}: {self._last_line}"

    @contextlib.asynccontextmanager
    async def request(
        self,
        method: str,
        target: bytes,
        headers: Sequence[tuple[bytes, bytes]] = (),
        body: bytes = b"",
        key_index: int = 0,
    ) -> AsyncIterator[httpcore2.Response]:
        """A request on a connection of its own, so that leaving the block cancels it."""
        url = httpcore2.URL(scheme="http", host=_HOST, port=self._port.result(), target=target)
        key = f"Bearer {self._link.api_key(key_index)}".encode()
        # With `Connection: close`, refusing a body that is too long would reset the connection.
        headers = [*headers, (b"authorization", key)]
        options = [(SOL_SOCKET, SO_RCVBUF, _RECEIVE_BUFFER)]
        async with (
            httpcore2.AsyncHTTPConnection(url.origin, socket_options=options) as connection,
            connection.stream(method, url, headers=headers, content=body) as response,
        ):
            yield response

    def _watch(self) -> None:
        # A helper that the process started may keep the pipe open, so its end proves nothing.
        reader = threading.Thread(target=self._read_output, daemon=True)
        reader.start()
        status = self._process.wait()
        reader.join(_LAST_WORDS_SECONDS)
        self._stdin.close()
        self._loop.call_soon_threadsafe(self.exited.set_result, status)

    def _read_output(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            for data in iter(partial(output.readline, _LONGEST_LINE), b""):
                line = data.decode(errors="replace").rstrip().removeprefix("opdock: ")
                if port := self._link.port_in(line):
                    self._loop.call_soon_threadsafe(self._port.set_result, port)
                elif line:
                    self._last_line = line
                    log.info("[%s] %s", self._name, line)
