"""Ending a reply at a stop string, which may name control tokens that the reply does not show."""

from collections import abc

from opdock_llm.chat.reader import ReplyReader
from opdock_llm.chat.skeletons import MARKER


class _Search:
    """Looks for one stop string, in the reply's text with the control tokens that it names."""

    def __init__(self, stop: str) -> None:
        self.stop, self._tail = stop, ""
        self.shown: list[bool] = []
        """For each last character that may be part of the stop string, whether it is shown."""
        self.names_a_mark = bool(MARKER.search(stop))

    def reset(self) -> None:
        self._tail, self.shown = "", []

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
    """Passes a reply's text on, up to the first stop string that is complete.

    With a chat's `reader`, which is left as it is, a stop string sees only the content, unless it
    names a mark. So it cuts neither a thought nor a call.
    """

    def __init__(self, stops: abc.Iterable[str], reader: ReplyReader | None = None) -> None:
        self._searches = [_Search(stop) for stop in stops if stop]
        self._reader = reader.copy() if reader and self._searches else None
        self._held, self._unsorted, self._sorted = "", "", 0

    @property
    def held(self) -> str:
        """The end of the text, which is held back because a stop string may start there."""
        return self._held + self._unsorted

    def push(
        self, text: str, hidden_name: str, *, may_stop: bool, last: bool = False
    ) -> tuple[str, str | None]:
        """The text that is now sure to precede any stop string, and the stop string if one came.

        `hidden_name` names the latest token if it is a control token that the text leaves out.
        """
        is_named = bool(hidden_name) and any(hidden_name[:2] in x.stop for x in self._searches)
        runs = [(run, True, is_content) for run, is_content in self._runs(text, last or is_named)]
        released = ""
        for piece, shown, is_content in *runs, (hidden_name, False, True):
            self._held += piece if shown else ""
            stop, held = self._search(piece, shown, is_content, may_stop)
            cut = len(self._held) - held
            released, self._held = released + self._held[:cut], self._held[cut:]
            if stop is not None:
                return released, stop
        return released, None

    def _search(
        self, piece: str, shown: bool, is_content: bool, may_stop: bool
    ) -> tuple[str | None, int]:
        """The stop string that `piece` completes, if any, and how much of the text to hold back."""
        matches = []
        for search in self._searches:
            if not (is_content or search.names_a_mark):
                search.reset()
            elif (after := search.push(piece, shown=shown, may_stop=may_stop)) is not None:
                matches.append((after, sum(search.shown), search.stop))
        if matches:  # The match that ends first wins, and in a tie the one that starts first.
            _, held, stop = max(matches)
            return stop, held
        return None, max((sum(search.shown) for search in self._searches), default=0)

    def _runs(self, text: str, at_once: bool) -> list[tuple[str, bool]]:
        """The runs of text of which the reader now knows whether they are content."""
        if not (reader := self._reader):
            return [(text, True)]
        reader.push(text)
        text, start, done = self._unsorted + text, self._sorted, 0
        runs: list[tuple[str, bool]] = []
        known = max(len(text) - reader.undecided, 0)
        while reader.spoken:
            span = reader.spoken.popleft()
            begin, end = (max(at - start, done) for at in (span.start, span.stop))
            runs += (text[done:begin], False), (text[begin:end], True)
            done = end
        runs.append((text[done:known], False))
        if at_once:
            runs.append((text[known:], reader.in_content))
            known = len(text)
        self._unsorted, self._sorted = text[known:], start + known
        return [run for run in runs if run[0]]
