"""How images stand among a sequence's tokens.

Each token of an image is a negative number made from all of the image's content. So whatever
compares tokens, as the cache of prefixes does, tells two images apart from their first token on.
"""

from __future__ import annotations

import hashlib
from collections import abc
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from opdock.backend import Array

FIRST_ROW = -2
"""The id in a step for an image's first embedding. The rest count down. Padding is -1."""

_INDEX_BITS = 32


@dataclass(frozen=True, eq=False)
class Style:
    """How a text model treats an image's tokens."""

    spatial: bool = False
    """Whether RoPE uses their rows and columns. An image then spans its longer side."""
    bidirectional: Literal["sliding", "all"] | None = None
    """The layers in which they attend to their image's later tokens."""
    ignores_windows: bool = False
    """Whether they attend to all of their image, however short a layer's window is."""


@dataclass(frozen=True, eq=False)
class Image:
    """An image from `Model.image`, resized for that model to `rows` x `columns` tokens.

    One of several tiles may have more tokens: a thumbnail's, and the markers between the tiles.
    """

    pixels: Array = field(repr=False)
    """The resized image, as u8 `[height, width, 3]`."""
    rows: int
    columns: int
    _style: Style = field(repr=False)
    _tiles: abc.Sequence[Array] = field(repr=False)
    """The pixels that go through the tower one after another: its tiles, then any thumbnail."""
    _ids: Array = field(repr=False)
    """What a step is given for each token: a marker's id, or that of a row of the embeddings."""
    _key: int = field(init=False, repr=False)
    """A hash of all its tiles and their order."""

    def __post_init__(self) -> None:
        digest = hashlib.sha256(repr([x.shape for x in (self._ids, *self._tiles)]).encode())
        for part in self._ids, *self._tiles:
            digest.update(np.ascontiguousarray(part).data)
        object.__setattr__(self, "_key", int.from_bytes(digest.digest()))

    def __len__(self) -> int:
        return len(self._ids)


Prompt: TypeAlias = ArrayLike | abc.Sequence[int | Image]
"""Token ids, with any images in their places."""


class Span(NamedTuple):
    image: Image
    start: int
    stop: int


class Spans(tuple[Span, ...]):
    """A prompt's images, in order. A step takes a sequence's text or one image, never both."""

    __slots__ = ()

    @classmethod
    def split(cls, prompt: Any) -> tuple[Any, Self]:
        """A prompt's text tokens, which are not checked, and its images."""
        if not isinstance(prompt, list | tuple):
            return prompt, cls()
        text: list[Any] = []
        spans, taken = [], 0
        for item in prompt:
            if isinstance(item, Image):
                spans.append(Span(item, len(text) + taken, len(text) + taken + len(item)))
                taken += len(item)
            else:
                text.append(item)
        return text, cls(spans)

    @property
    def tokens(self) -> int:
        return sum(len(span.image) for span in self)

    def merged(self, text: list[int]) -> list[int]:
        """The prompt's tokens, given those of its text."""
        tokens, used = list[int](), 0
        for image, start, _ in self:
            before = text[used : used + start - len(tokens)]
            first, used = FIRST_ROW - (image._key << _INDEX_BITS), used + len(before)
            tokens += *before, *range(first, first - len(image), -1)
        return tokens + text[used:]

    def at(self, position: int) -> Span | None:
        return next((span for span in self if span.start <= position < span.stop), None)

    def outside(self, point: int, end: int) -> int:
        """Moves a checkpoint out of an image, where it saves little. The prompt ends at `end`."""
        if not (span := self.at(point)) or point == span.start:
            return point
        return span.stop if span.stop < end else span.start

    def fed(
        self, done: int, tokens: abc.Sequence[int]
    ) -> tuple[abc.Sequence[int], abc.Sequence[int], list[tuple[int, int]]]:
        """The ids and positions of a step's tokens, and for spatial RoPE their rows and columns."""
        spatial = (x.image for x in self if x.image._style.spatial and x.stop <= done)
        position = done - sum(len(image) - max(image.rows, image.columns) for image in spatial)
        positions = range(position, position + len(tokens))
        if not (span := self.at(done)):
            return tokens, positions, []
        indices = range(done - span.start, done - span.start + len(tokens))
        ids = span.image._ids[indices.start : indices.stop].tolist()
        if not span.image._style.spatial:
            return ids, positions, []
        cells = [divmod(index, span.image.columns) for index in indices]
        return ids, [position - indices[0]] * len(tokens), cells

    def sight(self, done: int, sliding: bool) -> tuple[bool, bool]:
        """Whether every token of the step at position `done` attends to its last, and its first."""
        style = span.image._style if (span := self.at(done)) else Style()
        layers = style.bidirectional
        return layers == "all" or (layers == "sliding" and sliding), style.ignores_windows
