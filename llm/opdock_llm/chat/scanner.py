"""Finding marks in text that arrives in pieces."""

from collections.abc import Iterable


class Scanner:
    """Passes text on, but for an end that could yet become one of the `marks`."""

    def __init__(self, marks: Iterable[str]) -> None:
        self._marks = [mark for mark in marks if mark]
        self._openers = {mark[0] for mark in self._marks}
        self._longest = max(map(len, self._marks), default=0)
        self.held = ""

    def push(self, piece: str) -> tuple[str, str | None]:
        """The text that is now sure to precede any mark, and what follows the mark if one came."""
        text, self.held = self.held + piece, ""
        if self._openers.isdisjoint(text):
            return text, None
        # The mark that is complete first wins, so the cuts between pieces do not matter.
        found = [(at + len(mark), at) for mark in self._marks if (at := text.find(mark)) >= 0]
        if found:
            end, start = min(found)
            return text[:start], text[end:]
        for at in range(max(len(text) - self._longest + 1, 0), len(text)):
            if text[at] in self._openers and any(m.startswith(text[at:]) for m in self._marks):
                text, self.held = text[:at], text[at:]
                break
        return text, None

    def flush(self) -> str:
        held, self.held = self.held, ""
        return held
