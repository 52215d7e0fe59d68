"""The one index of idle state: a tree of token prefixes, with a node for each page."""

from __future__ import annotations

import itertools
from collections import OrderedDict, abc
from dataclasses import dataclass, field

from opdock_llm.state.pools import Page, Pool, Sequence


@dataclass(eq=False)
class _Node:
    parent: _Node | None
    tokens: tuple[int, ...]
    """A page of them, or fewer in a leaf."""
    pages: list[Page] = field(default_factory=list)
    """Its one page of full attention, if the model has any."""
    children: list[_Node] = field(default_factory=list)
    checkpoints: dict[int, _Checkpoint] = field(default_factory=dict)
    """By how many of its tokens they follow."""
    salt: str | None = None
    """Of a root."""

    def ancestry(self) -> list[_Node]:
        """Itself, and so on up to a child of the root."""
        nodes = [self]
        while parent := nodes[-1].parent:
            nodes.append(parent)
        return nodes[:-1]


@dataclass(eq=False)
class _Checkpoint:
    """With the nodes above it, the state of every layer at one prefix."""

    node: _Node
    offset: int
    pages: dict[Pool, list[Page]]


class Prefixes:
    """Full attention resumes at any token. The `others` resume only where there is a checkpoint."""

    def __init__(self, full: Pool | None, others: abc.Sequence[Pool], page_size: int) -> None:
        self._full, self._others, self._size = full, others, page_size
        self._clock = itertools.count()
        self.forget()

    def forget(self) -> None:
        """Start afresh, and leave the pages to their pools."""
        self._roots: dict[str | None, _Node] = {}
        # Oldest first. A node is never older than what hangs from it, so the oldest can always go.
        self._ages: OrderedDict[_Node | _Checkpoint, None] = OrderedDict()

    def store(self, sequence: Sequence) -> None:
        if not sequence.tokens:
            return
        node = self._roots.setdefault(sequence.salt, _Node(None, (), salt=sequence.salt))
        for number, start in enumerate(range(0, len(sequence.tokens), self._size)):
            tokens = tuple(sequence.tokens[start : start + self._size])
            child = next((x for x in node.children if _agree(x.tokens, tokens)), None)
            if child is None:
                node.children.append(child := _Node(node, ()))
            node = child
            if len(tokens) > len(node.tokens):
                node.tokens = tokens
                if self._full:
                    page = self._full.hold([sequence.pages[self._full][number]], idle=True)
                    self._full.drop(node.pages, idle=True)
                    node.pages = page
        offset = (len(sequence.tokens) - 1) % self._size + 1
        if self._others and offset not in node.checkpoints:
            pages = {pool: pool.hold(sequence.pages[pool], idle=True) for pool in self._others}
            node.checkpoints[offset] = _Checkpoint(node, offset, pages)
        self._touch(node, offset)

    def restore(self, tokens: list[int], salt: str | None = None) -> tuple[Sequence, int]:
        """The longest prefix of `tokens` whose state is held, and how many it has seen."""
        parent = best = self._roots.get(salt) or _Node(None, ())
        length = seen = 0
        for start in range(0, len(tokens), self._size):
            wanted, siblings = tuple(tokens[start : start + self._size]), parent.children
            for node in siblings:
                shared = _common(node.tokens, wanted)
                usable = (x for x in node.checkpoints if x <= shared) if self._others else [shared]
                if (offset := max(usable, default=0)) and start + offset > length:
                    best, length = node, start + offset
                if shared == self._size:
                    parent = node
                seen = max(seen, start + shared)
            if parent.children is siblings:
                break
        checkpoint = self._touch(best, (length - 1) % self._size + 1)
        pages = {x: x.hold(checkpoint.pages[x] if checkpoint else ()) for x in self._others}
        if self._full:
            path = reversed(best.ancestry())
            pages[self._full] = self._full.hold(page for node in path for page in node.pages)
        return Sequence(tokens[:length], pages, salt=salt), seen

    def evict(self) -> bool:
        """Drop what was used longest ago, and say whether there was anything."""
        if not self._ages:
            return False
        oldest = next(iter(self._ages))
        if isinstance(oldest, _Node):
            self._remove(oldest)
            return True
        del self._ages[oldest], oldest.node.checkpoints[oldest.offset]
        for pool, pages in oldest.pages.items():
            pool.drop(pages, idle=True)
        for node in oldest.node.ancestry():  # Pages that lead to no checkpoint restore nothing.
            if node.children or node.checkpoints:
                break
            self._remove(node)
        return True

    def _touch(self, node: _Node, offset: int) -> _Checkpoint | None:
        checkpoint = node.checkpoints.get(offset)
        for entry in (*([checkpoint] if checkpoint else ()), *node.ancestry()):
            self._ages[entry] = None
            self._ages.move_to_end(entry)
            held = [entry.pages] if isinstance(entry, _Node) else entry.pages.values()
            for page in itertools.chain(*held):
                page.last_used = next(self._clock)
        return checkpoint

    def _remove(self, leaf: _Node) -> None:
        assert leaf.parent
        leaf.parent.children.remove(leaf)
        if not leaf.parent.parent and not leaf.parent.children:
            del self._roots[leaf.parent.salt]
        del self._ages[leaf]
        if self._full:
            self._full.drop(leaf.pages, idle=True)


def _agree(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """Whether one is a prefix of the other."""
    return a[: len(b)] == b[: len(a)]


def _common(a: tuple[int, ...], b: tuple[int, ...]) -> int:
    if _agree(a, b):
        return min(len(a), len(b))
    return next(at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
