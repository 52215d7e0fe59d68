"""A server in a process of its own, and the least client that can talk to it."""

import json
import re
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from typing import Any

SERVE = [sys.executable, "-m", "opdock", "serve", "--port", "0"]
CHAT = "/v1/chat/completions"


class RefusedError(Exception):
    """The server answered with an error."""


@dataclass(frozen=True)
class Served:
    process: "subprocess.Popen[str]"
    port: int
    key: str = ""

    @contextmanager
    def post(self, body: dict[str, Any], path: str = CHAT) -> Iterator[HTTPConnection]:
        """Send a request. Leaving the block hangs up."""
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=300)) as connection:
            connection.request("POST", path, json.dumps(body), {"X-Api-Key": self.key})
            yield connection

    def chunks(
        self, body: dict[str, Any], path: str = CHAT
    ) -> Generator[dict[str, Any], None, None]:
        """Those of a streamed answer, or the one whole answer."""
        with self.post(body, path) as connection, connection.getresponse() as response:
            for line in response:
                if (text := line.removeprefix(b"data: ")).startswith(b"{"):
                    if (chunk := json.loads(text)).get("error"):
                        raise RefusedError(chunk["error"]["message"])
                    yield chunk

    def metrics(self) -> dict[str, float]:
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=300)) as connection:
            connection.request("GET", "/metrics")
            text = connection.getresponse().read().decode()
        return {name: float(x) for name, x in re.findall(r"^opdock_(\S+) (.*)", text, re.MULTILINE)}


@contextmanager
def started(command: Sequence[str]) -> Iterator[Served]:
    """It must still be up at the end of the block, and then drain cleanly."""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        log: deque[str] = deque(maxlen=40)
        try:
            for line in process.stderr:
                log.append(line)
                if found := re.search(r"listening on .*:(\d+)", line):
                    threading.Thread(target=log.extend, args=[process.stderr], daemon=True).start()
                    yield Served(process, int(found[1]))
                    break
            survived = process.poll() is None
            process.terminate()
            if process.wait(60) or not survived:
                raise SystemExit(f"the server ended with {process.returncode}:\n{''.join(log)}")
        finally:
            process.kill()
