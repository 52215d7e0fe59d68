"""Tells opdock where the `example` backend's library is. All else is in C."""

from pathlib import Path

from opdock import hookimpl
from opdock.backend import Backend, LibraryBackend


class CBackend(LibraryBackend):
    name = "example"
    library = Path(__file__).with_name("backend.so")


@hookimpl
def opdock_backends() -> list[Backend]:
    return [CBackend()]
