"""Router mode: one address for many models, each in a process of its own."""

from opdock_llm.server.router.app import route
from opdock_llm.server.router.catalog import Catalog, Entry

__all__ = ["Catalog", "Entry", "route"]
