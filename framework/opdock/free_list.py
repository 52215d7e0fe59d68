"""A free list whose first fit takes logarithmic time, however many holes it has.

It is a treap: a search tree by address, which stays balanced because each node has a random
priority, above those of its children. Nodes never change, so an interrupt leaves no tree half made.
"""

from __future__ import annotations

from typing import NamedTuple


class FreeList:
    """The free ranges of an address space. Those that touch are joined."""

    def __init__(self) -> None:
        self._root: _Node | None = None

    def take(self, size: int, alignment: int) -> range | None:
        """Remove `size` bytes from the first hole that has them, padded if there is room."""
        if not self._root or self._root.longest < size:
            return None
        self._root, taken = _carve(self._root, size, size + -size % alignment)
        return taken

    def add(self, freed: range) -> None:
        start, stop = freed.start, freed.stop
        low, high = _split(self._root, start)
        if low and (before := _last(low)).stop == start:
            start, low = before.start, _split(low, before.start)[0]
        if high and (after := _first(high)).start == stop:
            stop, high = after.stop, _split(high, after.stop)[1]
        priority = hash((start, stop))  # As good as random, and the same in every run.
        self._root = _join(_join(low, _node(range(start, stop), priority, None, None)), high)


class _Node(NamedTuple):
    hole: range
    priority: int
    low: _Node | None
    high: _Node | None
    longest: int
    """The size of the largest hole in this subtree."""


def _node(hole: range, priority: int, low: _Node | None, high: _Node | None) -> _Node:
    longest = max(hole.stop - hole.start, low.longest if low else 0, high.longest if high else 0)
    return _Node(hole, priority, low, high, longest)


def _first(tree: _Node) -> range:
    return _first(tree.low) if tree.low else tree.hole


def _last(tree: _Node) -> range:
    return _last(tree.high) if tree.high else tree.hole


def _carve(tree: _Node, size: int, padded: int) -> tuple[_Node | None, range]:
    """What is left of a tree that has room for `size` bytes, and the range that they took."""
    hole, priority, low, high, _ = tree
    if low and low.longest >= size:
        low, taken = _carve(low, size, padded)
    elif hole.start + size <= hole.stop:
        taken, hole = hole[:padded], hole[padded:]
    else:
        assert high
        high, taken = _carve(high, size, padded)
    return _node(hole, priority, low, high) if hole else _join(low, high), taken


def _split(tree: _Node | None, address: int) -> tuple[_Node | None, _Node | None]:
    """The holes that start before `address`, and the others."""
    if not tree:
        return None, None
    if tree.hole.start < address:
        low, high = _split(tree.high, address)
        return _node(tree.hole, tree.priority, tree.low, low), high
    low, high = _split(tree.low, address)
    return low, _node(tree.hole, tree.priority, high, tree.high)


def _join(low: _Node | None, high: _Node | None) -> _Node | None:
    """One tree of both, given that every hole of `low` comes before those of `high`."""
    if not low or not high:
        return low or high
    if low.priority > high.priority:
        return _node(low.hole, low.priority, low.low, _join(low.high, high))
    return _node(high.hole, high.priority, _join(low, high.low), high.high)
