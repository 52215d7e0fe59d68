"""Ending a reply at a stop string, which may name control tokens that the reply does not show."""

from collections import abc, deque

from opdock_llm.chat.scanner import Scanner


class _Search:
    """Looks for one stop string, in the reply's text with the control tokens that it names."""

    def __init__(self, stop: str) -> None:
        self.stop, self._scanner = stop, Scanner([stop])
        self._shown: deque[bool] = deque()
        """For each character that the scanner holds back, whether the reply shows it."""

    @property
    def held(self) -> int:
        """How many of the reply's last characters are, or may yet be, part of the stop string."""
        return self._shown.count(True)

    def push(self, text: str, *, shown: bool) -> int | None:
        """If this completes the stop string, how many characters of `text` follow it."""
        if not shown and text not in self.stop:
            return None
        before, after = self._scanner.push(text)
        self._shown += [shown] * len(text)
        for _ in before:
            self._shown.popleft()
        return None if after is None else len(after)


class StopStrings:
    """Passes a reply's text on, up to the first stop string that is complete."""

    def __init__(self, stops: abc.Iterable[str]) -> None:
        self._searches = [_Search(stop) for stop in stops if stop]
        self._held = ""

    def push(self, text: str, *, shown: bool = True) -> tuple[str, str | None]:
        """The text that is now sure to precede any stop string, and the stop string if one came.

        Text that is not `shown` is the name of a control token.
        """
        self._held += text if shown else ""
        # The match that ends first wins, and of two that end together the one that starts first.
        matches = [
            (after, search.held, search.stop)
            for search in self._searches
            if (after := search.push(text, shown=shown)) is not None
        ]
        if matches:
            _, held, stop = max(matches)
        else:
            held, stop = max((search.held for search in self._searches), default=0), None
        cut = len(self._held) - held
        released, self._held = self._held[:cut], self._held[cut:]
        return released, stop

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
