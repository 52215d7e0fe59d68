"""A model's side of the pipes that tie its process to the router that started it.

The router writes one line of JSON to standard input, and keeps that pipe open. The system closes it
however the router ends, so a model never outlives its router.
"""

import json
import logging
import os
import signal
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import BinaryIO, Self

from opdock_llm.server.errors import log

VARIABLE = "OPDOCK_STARTED_BY_ROUTER"
_STDIN, _STDERR = 0, 2


@dataclass(frozen=True)
class RouterLink:
    names: Sequence[str]
    secret: str = field(repr=False)
    key_count: int
    stop_seconds: float

    @classmethod
    def attach(cls) -> Self | None:
        """The link to this process's router, or None if no router started it."""
        if not os.environ.pop(VARIABLE, None):
            return None
        # The pipe leaves standard input, where helper processes would inherit it.
        pipe = os.fdopen(os.dup(_STDIN), "rb", buffering=0)
        os.dup2(nothing := os.open(os.devnull, os.O_RDONLY), _STDIN)
        os.close(nothing)
        link = cls(**json.loads(pipe.readline()))
        threading.Thread(target=link._stop_at_end_of, args=[pipe], daemon=True).start()
        log.setLevel(logging.WARNING)  # The router logs the requests.
        return link

    @property
    def api_keys(self) -> list[str]:
        return [self.api_key(index) for index in range(self.key_count)]

    def api_key(self, index: int) -> str:
        """The key that stands for one of the router's, so that each keeps a cache of its own."""
        return f"{self.secret}-{index}"

    def report_ready(self, port: int) -> None:
        """The secret sets this line apart from anything that a model file can get printed."""
        os.write(_STDERR, f"\n{self.secret} {port}\n".encode())

    def port_in(self, line: str) -> int | None:
        """The port, if `report_ready` wrote this line."""
        secret, _, port = line.partition(" ")
        return int(port) if secret == self.secret else None

    def _stop_at_end_of(self, pipe: BinaryIO) -> None:
        pipe.read()
        signal.raise_signal(signal.SIGTERM)
        time.sleep(self.stop_seconds)
        os._exit(1)
