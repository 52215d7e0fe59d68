"""Standard output and error that outlast a closed pipe, a lost terminal and a full disk."""

from __future__ import annotations

import sys
from typing import Any, TextIO, cast


def guard() -> None:
    """From now on, what stdout cannot take goes to stderr, and what that cannot take is dropped."""
    stderr = _Guarded(sys.stderr, None)
    sys.stdout, sys.stderr = cast(TextIO, _Guarded(sys.stdout, stderr)), cast(TextIO, stderr)


class _Guarded:
    def __init__(self, stream: TextIO | None, fallback: _Guarded | None) -> None:
        """`stream` is None for one that was closed when the process started."""
        self._stream, self._fallback, self._broken = stream, fallback, False

    def write(self, text: str) -> int:
        if self._stream and not self._broken:
            try:
                self._stream.write(text)
                self._stream.flush()
                return len(text)
            except OSError:
                self._broken = True
        return self._fallback.write(text) if self._fallback else len(text)

    def flush(self) -> None:
        """Every write has been flushed already."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
