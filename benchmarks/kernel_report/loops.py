"""Finds a kernel's inner loops in its machine code, and counts what one iteration does."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .assembly import Kind, Listing

_DOT_WEIGHTS = 4


@dataclass(frozen=True)
class Loop:
    """One thread's share of one iteration."""

    instructions: int
    """All of them, on both sides of every branch."""
    weights: int
    """Those that its dot instructions multiply."""
    loads: dict[int, int]
    """How many there are from global memory, by their width in bytes."""
    matrix: dict[str, int]
    """How many matrix instructions there are, by name."""


class _Value(NamedTuple):
    """What an instruction leaves in a register."""

    register: str
    writer: int
    kind: Kind


def inner_loops(listing: Listing) -> list[Loop]:
    """The innermost loops with matrix instructions, or else with dots, or else with loads.

    The one with the most of them is first. Code that is in no loop counts as one iteration.
    """
    code = listing.instructions
    successors = _successors(listing)
    bodies = list(_natural_loops(successors))
    for marked in (
        {at for at in successors if code[at].kind == "matrix"},
        {at for at in successors if code[at].kind == "dot"},
        {at for at in successors if code[at].loaded_bytes},
    ):
        if marked:
            busy = [body for body in bodies if body & marked] or [set(successors)]
            inner = [body for body in busy if not any(other < body for other in busy)]
            inner.sort(key=lambda body: -len(body & marked))
            return [_counted(listing, body) for body in inner]
    return []


def _successors(listing: Listing) -> dict[int, list[int]]:
    """Where each instruction that can be reached may go next."""
    successors: dict[int, list[int]] = {}
    pending = [0] if listing.instructions else []
    while pending:
        if (at := pending.pop()) not in successors:
            instruction = listing.instructions[at]
            following = [at + 1] * instruction.falls_through
            following += [listing.labels[instruction.target]] if instruction.target else []
            successors[at] = [x for x in following if x < len(listing.instructions)]
            pending += successors[at]
    return successors


def _natural_loops(successors: dict[int, list[int]]) -> Iterator[set[int]]:
    """The body of each loop. Compilers move blocks about, so a backward branch need not be one."""
    predecessors: defaultdict[int, list[int]] = defaultdict(list)
    for at, following in successors.items():
        for each in following:
            predecessors[each].append(at)
    latches: defaultdict[int, list[int]] = defaultdict(list)
    path, seen = {0: iter(successors.get(0, ()))}, {0}
    while path:  # Depth first: an edge to an instruction on the path closes a loop.
        at = next(reversed(path))
        if (step := next(path[at], None)) is None:
            del path[at]
        elif step in path:
            latches[step].append(at)
        elif step not in seen:
            seen.add(step)
            path[step] = iter(successors[step])
    for header, pending in latches.items():
        body = {header}
        while pending:
            if (at := pending.pop()) not in body:
                body.add(at)
                pending += predecessors[at]
        yield body


def _counted(listing: Listing, body: Collection[int]) -> Loop:
    code = [listing.instructions[at] for at in sorted(body)]
    loads = Counter(x.loaded_bytes for x in code if x.loaded_bytes)
    matrix = Counter(x.opcode for x in code if x.kind == "matrix")
    return Loop(len(code), _weights(listing, body), dict(sorted(loads.items())), dict(matrix))


def _weights(listing: Listing, body: Collection[int]) -> int:
    """Four for each dot, but for one with a constant, which only sums, and one that repeats.

    A dot repeats if it takes a word of weights that another row of activations took. The weights
    are the operand that the loop computes, as it unpacks them; activations are used as loaded.
    """
    code, first = listing.instructions, min(body)
    carried = {register for at in body for register in code[at].written}
    # On entry, a register that the loop writes may hold what any earlier iteration left in it.
    values = {
        register: _Value(register, at, code[at].kind)
        for at in range(first)
        for register in code[at].written
        if register not in carried
    }
    known: dict[object, _Value] = {}  # Compilers may compute a value again rather than keep it.
    words = set()
    for at in sorted(body):
        kind, written = code[at].kind, code[at].written
        sources = [values.get(x, _Value(x, -1, "load")) if x else None for x in code[at].sources]
        factors = [x for x in sources[:2] if x and x.kind != "constant"]
        if kind == "dot" and len(factors) == 2:
            unpacked = [x for x in factors if x.kind == "other" and x.writer in body]
            words.add(tuple(unpacked or factors))
        for register in written:
            value = _Value(register, at, kind)
            if kind == "other" and len(written) == 1:
                value = known.setdefault((code[at].form, *sources), value)
            values[register] = value
    return _DOT_WEIGHTS * len(words)
