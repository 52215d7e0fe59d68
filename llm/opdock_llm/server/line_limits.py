"""llama-server's two ways to end a completion of code at a line: by indent, and by time."""


class LineLimits:
    def __init__(self, min_indent: int, seconds: float | None) -> None:
        self._min_indent, self._seconds = min_indent, seconds
        self._indent: int | None = None
        """The spaces and tabs since the last newline, or None once anything else has come."""

    def cut(self, text: str, elapsed: float) -> int | None:
        """If the reply ends in this next piece of its text, how much of the piece is kept."""
        for at, character in enumerate(text if self._min_indent else ""):
            if self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and self._indent < self._min_indent:
                return at
            else:
                self._indent = 0 if character == "\n" else None
        late = self._seconds is not None and elapsed > self._seconds
        return len(text) if late and "\n" in text else None
