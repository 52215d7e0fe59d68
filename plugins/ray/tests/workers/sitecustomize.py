"""Stops any Python process of the cluster that would leave the loopback, and notes where to."""

import os
import sys
from pathlib import Path


def _guard(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.bind") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", "::1", "localhost"):
        with Path(os.environ["OPDOCK_TEST_STRAYS"]).open("a") as strays:
            print(event, repr(host), sys.argv[0], file=strays)
        raise OSError(f"{host!r} is not the loopback")


sys.addaudithook(_guard)
