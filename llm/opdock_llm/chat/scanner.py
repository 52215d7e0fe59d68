"""Finding a mark, such as `</think>`, in text that arrives in pieces."""


class Scanner:
    """Passes text on, but holds back an end that could yet become the mark."""

    def __init__(self, mark: str) -> None:
        self._mark, self.held = mark, ""

    def push(self, piece: str) -> tuple[str, str | None]:
        """The text that is now sure to precede the mark, and what follows the mark if it came."""
        text, mark = self.held + piece, self._mark
        before, found, after = text.partition(mark)
        starts = () if found else range(max(len(text) - len(mark) + 1, 0), len(text))
        cut = next((at for at in starts if mark.startswith(text[at:])), len(before))
        self.held = before[cut:]
        return before[:cut], after if found else None
