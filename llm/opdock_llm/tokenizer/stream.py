"""Decoding one token at a time."""

import codecs
from collections.abc import Callable


class TextStream:
    """An incremental decoder, from `Tokenizer.stream`. It holds back an unfinished character."""

    def __init__(self, piece: Callable[[int], bytes], *, strip_space: bool) -> None:
        self._piece = piece
        self._strip_space = strip_space
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, id: int) -> str:
        """The characters that this token completes. Invalid bytes give U+FFFD."""
        data = self._piece(id)
        if data and self._strip_space:
            data, self._strip_space = data.removeprefix(b" "), False
        return self._utf8.decode(data)

    def flush(self) -> str:
        """U+FFFD if the last character was left unfinished, else nothing."""
        return self._utf8.decode(b"", final=True)
