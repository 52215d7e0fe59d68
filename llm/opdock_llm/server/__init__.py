"""The OpenAI-compatible server."""

from opdock_llm.server.listening import bind, serve
from opdock_llm.server.service import Settings

__all__ = ["Settings", "bind", "serve"]
