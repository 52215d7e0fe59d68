"""What an API must say about its responses. `Exchange` does all the rest."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

from opdock_llm.server.deltas import Delta, Usage
from opdock_llm.server.encoding import encoded
from opdock_llm.server.errors import ApiError
from opdock_llm.server.generation import GenerationParams
from opdock_llm.server.request import GenerationRequest
from opdock_llm.server.service import Service

Json: TypeAlias = dict[str, Any]


class Prepared(NamedTuple):
    """A request that is about to run."""

    service: Service
    request: GenerationRequest
    choices: Sequence[GenerationParams]

    @property
    def model(self) -> str:
        """The name to answer with. There is one model, which answers to any."""
        names, asked = self.service.settings.names, self.request.model
        return asked if asked is not None and asked in names else names[0]


class Writer(ABC):
    """Writes one response: all at once by `whole`, or as the events of a stream by the others."""

    trailer: ClassVar[bytes] = b""
    """The bytes that end a stream."""

    @abstractmethod
    def whole(self, replies: Sequence[Sequence[Delta]]) -> bytes:
        """The JSON of a response, given the deltas of each choice. This runs in a thread."""

    def opening(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def events(self, delta: Delta) -> Iterable[Json]: ...

    def closing(self, usages: Sequence[Usage]) -> Iterable[Json]:
        """The events that follow the end of the last choice."""
        return ()

    def keep_alive(self) -> Iterable[Json]:
        """The events for a stream that has long been silent. Without any, it gets a comment."""
        return ()

    @abstractmethod
    def failure(self, error: ApiError) -> Iterable[Json]:
        """The events that end a stream which has failed."""

    def framed(self, event: Json) -> bytes:
        return b"data: %s\n\n" % encoded(event)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
