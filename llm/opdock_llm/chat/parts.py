"""What a reader gives: the pieces of a reply's thought, content and calls."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class CallDelta:
    """A piece of a call. A call's first piece has its name, and its pieces' arguments join to JSON.

    Calls are numbered from 0, and each ends before the next starts. `Parts` has at most one piece
    of each call, so a reply that is pushed whole gives whole calls. A call that is cut short, or
    that cannot be read to its end, has only the start of that JSON.
    """

    index: int
    name: str | None
    arguments: str


@dataclass
class Parts:
    thought: str = ""
    content: str = ""
    calls: list[CallDelta] = field(default_factory=list)


class Passage:
    """A reply's thought or its content, without the white space that stands beside marks."""

    def __init__(self, *, holds_space: bool) -> None:
        self._holds_space, self._pieces = holds_space, list[str]()
        self._space = list[str]()
        """White space that is given only if more text follows it."""
        self.is_empty, self.after_mark = True, False
        self.last_character = "\n"

    def add(self, text: str, known: int = 0) -> int:
        """Gives how much of the text is new: the client has its `known` first characters."""
        kept = text.lstrip() if self.after_mark else text
        new = kept[max(known - len(text) + len(kept), 0) :]
        self.last_character = kept[-1:] or self.last_character
        if kept.strip():
            self.is_empty = self.after_mark = False
        body = new.rstrip() if self._holds_space else new
        if body:
            self._pieces += [*self._space, body]
            self._space = []
        self._space += filter(None, [new[len(body) :]])
        return len(new)

    def pass_mark(self) -> None:
        """A mark comes. Any texts on its two sides get the space before it, or a line break."""
        self.after_mark, self.last_character = True, "\n"
        self._space = [] if self.is_empty else self._space or ["\n"]

    def release_space(self) -> None:
        if not self.after_mark:
            self._pieces += self._space

    def drain(self) -> str:
        text, self._pieces = "".join(self._pieces), []
        return text


class Calls:
    """Numbers a reply's calls, and gathers their pieces."""

    def __init__(self, most: float) -> None:
        self._most, self.count, self._is_wanted = most, 0, False
        self._pieces: list[tuple[int, str | None, list[str]]] = []

    def start(self, name: str) -> None:
        self._is_wanted = self.count < self._most
        if self._is_wanted:
            self._pieces.append((self.count, name, []))
            self.count += 1

    def write(self, text: str) -> None:
        if self._is_wanted and text:
            self._pieces = self._pieces or [(self.count - 1, None, [])]
            self._pieces[-1][2].append(text)

    def drain(self) -> list[CallDelta]:
        pieces, self._pieces = self._pieces, []
        return [CallDelta(index, name, "".join(texts)) for index, name, texts in pieces]
