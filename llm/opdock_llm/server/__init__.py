"""The HTTP server: one request model, with each API in `apis` as a translation of it."""

from opdock_llm.server.listening import bind, listen, serve
from opdock_llm.server.service import Settings

__all__ = ["Settings", "bind", "listen", "serve"]
