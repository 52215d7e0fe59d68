"""A reply as a row of thoughts, texts and calls, as the Messages and Responses APIs have it."""

import base64
from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from opdock_llm.model.viewer import length_of
from opdock_llm.server.deltas import Delta, Finish, Scored, Usage
from opdock_llm.server.encoding import encoded
from opdock_llm.server.writer import Json, Prepared, Writer, new_id

Kind: TypeAlias = Literal["thought", "text", "call"]

_PACKED = "opdock1:"


@dataclass
class Block:
    index: int
    kind: Kind
    name: str = ""
    """A call's tool."""
    id: str = field(default_factory=lambda: new_id(""))
    fragments: list[str] = field(default_factory=list)
    scored: list[Scored] = field(default_factory=list)
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"

    @property
    def text(self) -> str:
        """All of it so far. A call's is the JSON of its arguments."""
        return "".join(self.fragments)


class BlockWriter(Writer):
    """Gathers one choice's deltas into blocks. A subclass gives the events of each block."""

    def __init__(self, prepared: Prepared) -> None:
        self.prepared, self.blocks = prepared, list[Block]()
        self.usage = Usage(length_of(prepared.choices[0].prompt))
        self.finish: Finish | None = None
        self.thought_tokens = 0
        self._calls: list[Block] = []
        self._unshown: list[Scored] = []
        """The logprobs of tokens whose text the reader still holds back."""

    @abstractmethod
    def response(self) -> Json:
        """The response, as it stands."""

    @abstractmethod
    def started(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def grown(self, block: Block, fragment: str, scored: Sequence[Scored]) -> Iterable[Json]: ...

    @abstractmethod
    def ended(self, block: Block) -> Iterable[Json]: ...

    def whole(self, replies: Sequence[Sequence[Delta]]) -> bytes:
        for delta in replies[0]:
            deque(self.events(delta), maxlen=0)
        return encoded(self.response())

    def events(self, delta: Delta) -> Iterator[Json]:
        self.usage, scored = delta.usage, [*self._unshown, *delta.scored]
        self._unshown = [] if delta.thought or delta.text or delta.calls else scored
        for call in delta.calls:
            if call.name is None:  # It ends before any thought or text of the same token starts.
                yield from self._grow(self._calls[call.index], call.arguments)
        if delta.thought:
            self.thought_tokens = delta.usage.completion_tokens
            yield from self._add("thought", delta.thought)
        if delta.text:
            yield from self._add("text", delta.text, scored)
        for call in delta.calls:
            if call.name is not None:
                yield from self._start("call", call.name)
                self._calls.append(self.blocks[-1])
                yield from self._grow(self.blocks[-1], call.arguments)
        if delta.finish:
            self.finish = delta.finish
            yield from self._end(cut_short=delta.finish.cut_short)

    def framed(self, event: Json) -> bytes:
        return b"event: %s\n%s" % (event["type"].encode(), super().framed(event))

    def _add(self, kind: Kind, fragment: str, scored: Sequence[Scored] = ()) -> Iterator[Json]:
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._start(kind)
        yield from self._grow(self.blocks[-1], fragment, scored)

    def _start(self, kind: Kind, name: str = "") -> Iterator[Json]:
        yield from self._end()
        self.blocks.append(Block(len(self.blocks), kind, name))
        yield from self.started(self.blocks[-1])

    def _grow(self, block: Block, fragment: str, scored: Sequence[Scored] = ()) -> Iterator[Json]:
        if fragment:
            block.fragments.append(fragment)
            block.scored += scored
            yield from self.grown(block, fragment, scored)

    def _end(self, *, cut_short: bool = False) -> Iterator[Json]:
        if self.blocks:
            self.blocks[-1].status = "incomplete" if cut_short else "completed"
            yield from self.ended(self.blocks[-1])


def packed(thought: str) -> str:
    """A thought for a field that clients send back unread. It is encoded, and is no secret."""
    return _PACKED + base64.b64encode(thought.encode(errors="replace")).decode()


def unpacked(text: str) -> str:
    """The thought that `packed` gave this text for. Another server's text holds none."""
    if not text.startswith(_PACKED):
        return ""
    try:
        return base64.b64decode(text.removeprefix(_PACKED)).decode()
    except ValueError:
        return ""
