"""Ending a reply at a stop string, which may name control tokens that the reply does not show."""

from collections import abc


class _Search:
    """Looks for one stop string, in the reply's text with the control tokens that it names."""

    def __init__(self, stop: str) -> None:
        self.stop, self._tail = stop, ""
        self.shown: list[bool] = []
        """For each last character that may be part of the stop string, whether it is shown."""

    def push(self, text: str, *, shown: bool, may_stop: bool) -> int | None:
        """If this completes the stop string, how many characters of `text` follow it."""
        stop, tail = self.stop, self._tail + text
        if not text or not (shown or text in stop or (len(stop) > 1 and text.startswith(stop))):
            return None
        start, after = tail.find(stop) if may_stop else -1, None
        if start >= 0:
            after = len(tail) - start - len(stop)
        else:
            starts = range(max(len(tail) - len(stop) + 1, 0), len(tail) + 1)
            start = next(at for at in starts if stop.startswith(tail[at:]))
        self._tail, self.shown = tail[start:], (self.shown + [shown] * len(text))[start:]
        return after


class StopStrings:
    """Passes a reply's text on, up to the first stop string that is complete."""

    def __init__(self, stops: abc.Iterable[str]) -> None:
        self._searches = [_Search(stop) for stop in stops if stop]
        self.held = ""
        """The end of the text, which is held back because a stop string may start there."""

    def push(self, text: str, hidden_name: str, *, may_stop: bool) -> tuple[str, str | None]:
        """The text that is now sure to precede any stop string, and the stop string if one came.

        `hidden_name` names the latest token if it is a control token that the text leaves out.
        """
        self.held += text
        stop, held = None, 0
        for piece, shown in (text, True), (hidden_name, False):
            # The match that ends first wins, and in a tie the one that starts first.
            if matches := [
                (after, sum(search.shown), search.stop)
                for search in self._searches
                if (after := search.push(piece, shown=shown, may_stop=may_stop)) is not None
            ]:
                _, held, stop = max(matches)
                break
            held = max((sum(search.shown) for search in self._searches), default=0)
        cut = len(self.held) - held
        released, self.held = self.held[:cut], self.held[cut:]
        return released, stop
