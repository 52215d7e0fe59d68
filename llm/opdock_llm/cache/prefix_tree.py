"""The one index of idle state: a tree of token prefixes, with a node for each page."""

from __future__ import annotations

import bisect
from collections import OrderedDict, abc
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TypeAlias

from opdock_llm.cache.pools import Page, Pool, Sequence
from opdock_llm.modeling.lora import Salt

Tokens: TypeAlias = tuple[int, ...]

_TOKENS = attrgetter("tokens")


@dataclass(eq=False)
class _Node:
    parent: _Node | None
    tokens: Tokens
    """A whole page of tokens, or fewer in a leaf."""
    pages: list[Page] = field(default_factory=list)
    """Its one page of full attention, if the model has such layers."""
    children: list[_Node] = field(default_factory=list)
    """They are sorted by their tokens, and none of them is a prefix of another."""
    checkpoints: dict[Tokens, _Checkpoint] = field(default_factory=dict)
    """The checkpoints within its children, by the tokens that lead from its end to each."""
    anchored: int = 0
    """How many checkpoints end in its own page."""
    latest: _Node | None = None
    """The child that was used last."""
    key: abc.Hashable = None
    """A root's salt, and whether its state is approximate."""

    def closest_child(self, tokens: Tokens) -> tuple[_Node | None, int]:
        """The child that shares the longest prefix with `tokens`, and the length of that prefix."""
        at = bisect.bisect_left(self.children, tokens, key=_TOKENS)
        nearest = ((x, _common(x.tokens, tokens)) for x in self.children[max(0, at - 1) : at + 1])
        return max(nearest, key=lambda each: each[1], default=(None, 0))

    def ancestry(self) -> list[_Node]:
        """Itself, its parent, and so on up to a child of the root."""
        nodes = [self]
        while parent := nodes[-1].parent:
            nodes.append(parent)
        return nodes[:-1]


@dataclass(eq=False)
class _Checkpoint:
    """Sliding and recurrent pages which, with the nodes above, are the whole state at a prefix."""

    node: _Node
    tokens: Tokens
    """The tokens of `node` that come before it."""
    pages: dict[Pool, list[Page]]


class PrefixTree:
    """Full attention can resume at any token. The other pools resume only at a checkpoint."""

    def __init__(self, full: Pool | None, checkpointed: abc.Sequence[Pool], page_size: int) -> None:
        self._full, self._checkpointed, self._size = full, checkpointed, page_size
        self.forget()

    def forget(self) -> None:
        """Start afresh, and leave the pages to their pools."""
        self._roots: dict[abc.Hashable, _Node] = {}
        # Oldest first. A node is never older than what hangs from it, so the oldest can always go.
        self._ages: OrderedDict[_Node | _Checkpoint, None] = OrderedDict()

    def store(self, sequence: Sequence) -> None:
        if not sequence.tokens:
            return
        key = sequence.salt, sequence.approximate
        node = self._roots.setdefault(key, _Node(None, (), key=key))
        for number, tokens in enumerate(self._pages_of(sequence.tokens)):
            parent, (child, shared) = node, node.closest_child(tokens)
            if child is None or shared < min(len(tokens), len(child.tokens)):
                child = _Node(parent, ())
                at = bisect.bisect_left(parent.children, tokens, key=_TOKENS)
                parent.children.insert(at, child)
            node = child
            if len(tokens) > len(node.tokens):
                node.tokens = tokens
                if self._full:
                    page = self._full.hold([sequence.pages[self._full][number]], idle=True)
                    self._full.drop(node.pages, idle=True)
                    node.pages = page
        if self._checkpointed and tokens not in parent.checkpoints:
            pages = {x: x.hold(sequence.pages[x], idle=True) for x in self._checkpointed}
            parent.checkpoints[tokens] = _Checkpoint(node, tokens, pages)
            node.anchored += 1
        self._touch(node, parent.checkpoints.get(tokens))

    def restore(
        self, tokens: list[int], salt: Salt = None, *, approximate: bool = False
    ) -> tuple[Sequence, int]:
        """The longest prefix of `tokens` whose state is held, and how many of them it has seen.

        Only with `approximate` may that be approximate state, and only if that is longer.
        """
        path = self._match(tokens, (salt, False))
        other = self._match(tokens, (salt, True)) if approximate else []
        if approximate := _length(other) > _length(path):
            path = other
        node, checkpoint = path[-1][0] if path else None, None
        length = seen = _length(path)
        if self._checkpointed:
            checkpoint, length = self._last_checkpoint(path)
            node = checkpoint.node if checkpoint else None
        pages = {x: x.hold(checkpoint.pages[x] if checkpoint else ()) for x in self._checkpointed}
        if self._full:
            nodes = reversed(node.ancestry() if node else [])
            pages[self._full] = self._full.hold(page for each in nodes for page in each.pages)
        if node:
            self._touch(node, checkpoint)
        return Sequence(tokens[:length], pages, salt=salt, approximate=approximate), seen

    def nearest(self, tokens: list[int], salt: Salt) -> list[int]:
        """The latest of the stored sequences that start most like `tokens`, exact or not."""

        def in_tree(approximate: bool) -> tuple[int, list[int]]:
            path = self._match(tokens, (salt, approximate))
            node = path[-1][0] if path else self._roots.get((salt, approximate))
            while node and node.latest:
                node = node.latest
            nodes = reversed(node.ancestry() if node else [])
            return _length(path), [token for each in nodes for token in each.tokens]

        return max(in_tree(False), in_tree(True), key=lambda x: (x[0], len(x[1])))[1]

    def evict(self) -> bool:
        """Drop what was used longest ago, and say whether there was anything."""
        if not self._ages:
            return False
        oldest = next(iter(self._ages))
        if isinstance(oldest, _Node):
            self._remove(oldest)
            return True
        assert oldest.node.parent
        del self._ages[oldest], oldest.node.parent.checkpoints[oldest.tokens]
        oldest.node.anchored -= 1
        for pool, pages in oldest.pages.items():
            pool.drop(pages, idle=True)
        for node in oldest.node.ancestry():  # Pages that lead to no checkpoint restore nothing.
            if node.children or node.anchored:
                break
            self._remove(node)
        return True

    def _pages_of(self, tokens: list[int]) -> abc.Iterator[Tokens]:
        return (tuple(tokens[at : at + self._size]) for at in range(0, len(tokens), self._size))

    def _match(self, tokens: list[int], key: abc.Hashable) -> list[tuple[_Node, Tokens]]:
        """The nodes that `tokens` follow from the root, each with the tokens that they share."""
        node, path = self._roots.get(key), []
        for wanted in self._pages_of(tokens):
            node, shared = node.closest_child(wanted) if node else (None, 0)
            if node and shared:
                path.append((node, wanted[:shared]))
            if shared < self._size:
                break
        return path

    def _last_checkpoint(self, path: list[tuple[_Node, Tokens]]) -> tuple[_Checkpoint | None, int]:
        """The last one on a path, and how many tokens come before it."""
        for depth, (node, shared) in reversed(list(enumerate(path))):
            assert node.parent
            for offset in range(len(shared) if node.parent.checkpoints else 0, 0, -1):
                if checkpoint := node.parent.checkpoints.get(shared[:offset]):
                    return checkpoint, depth * self._size + offset
        return None, 0

    def _touch(self, node: _Node, checkpoint: _Checkpoint | None) -> None:
        # A checkpoint on a shared prefix may be anchored in a sibling, which must stay as long.
        entries: list[_Node | _Checkpoint] = [checkpoint, checkpoint.node] if checkpoint else []
        for each in (ancestry := node.ancestry()):
            assert each.parent
            each.parent.latest = each
        for entry in [*entries, *ancestry]:
            self._ages[entry] = None
            self._ages.move_to_end(entry)

    def _remove(self, leaf: _Node) -> None:
        assert leaf.parent
        siblings = leaf.parent.children
        del siblings[bisect.bisect_left(siblings, leaf.tokens, key=_TOKENS)], self._ages[leaf]
        if leaf.parent.latest is leaf:
            leaf.parent.latest = siblings[0] if siblings else None
        if not leaf.parent.parent and not siblings:
            del self._roots[leaf.parent.key]
        if self._full:
            self._full.drop(leaf.pages, idle=True)


def _length(path: list[tuple[_Node, Tokens]]) -> int:
    return sum(len(shared) for _, shared in path)


def _common(a: Tokens, b: Tokens) -> int:
    """The length of the prefix that they share."""
    if a[: len(b)] == b[: len(a)]:
        return min(len(a), len(b))
    return next(at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
