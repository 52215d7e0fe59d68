"""The OpenAI-compatible server."""

from opdock_llm.server.listening import bind, listen, serve
from opdock_llm.server.service import Settings

__all__ = ["Settings", "bind", "listen", "serve"]
