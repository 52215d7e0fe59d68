"""Mutants of a folder of C: their names, their text, and a text with a probe for each."""

import hashlib
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from .operators import OPERATORS
from .syntax import definitions

Sources = Mapping[str, str]
"""The text of each file, by its name."""


@dataclass(frozen=True)
class Mutant:
    name: str
    """It lasts until the tokens of its function change, wherever in the file that moves."""
    operator: str
    file: str
    span: tuple[int, int]
    replacement: str
    differs: str
    anchor: tuple[int, int]

    def apply(self, sources: Sources) -> Sources:
        text, (start, stop) = sources[self.file], self.span
        return {**sources, self.file: text[:start] + self.replacement + text[stop:]}

    def diff(self, sources: Sources) -> str:
        text, (start, stop) = sources[self.file], self.span
        first, last = text.rfind("\n", 0, start) + 1, text.index("\n", stop)
        after = text[first:start] + self.replacement + text[stop:last]
        line = text.count("\n", 0, start) + 1
        removed = (f"-{each}" for each in text[first:last].splitlines())
        return "\n".join([f"@@ {self.file}:{line}", *removed, f"+{after}"])


def find(target: str, sources: Sources) -> list[Mutant]:
    """Every mutant of the text, whether or not a build compiles that part of it."""
    found = {}
    for file, text in sorted(sources.items()):
        for code in definitions(text):
            words = code.words(range(len(code.tokens)))
            for operator, edits in OPERATORS.items():
                for edit in edits(code):
                    key = hashlib.sha256(f"{words} {edit.span} {edit.replacement}".encode())
                    name = f"{target}/{file}/{code.name}/{operator}-{key.hexdigest()[:8]}"
                    span, anchor = (
                        (code.tokens[each.start].start, code.tokens[each.stop - 1].stop)
                        for each in (edit.span, edit.anchor)
                    )
                    found[name] = Mutant(
                        name, operator, file, span, edit.replacement, edit.differs, anchor
                    )
    return list(found.values())


def with_probes(sources: Sources, mutants: Sequence[Mutant]) -> Sources:
    """Sources that compute the same, and note each mutant that would have computed otherwise."""
    probes = defaultdict[tuple[str, int, int, bool], list[str]](list)
    for number, mutant in enumerate(mutants):
        place = mutant.file, *mutant.anchor, "VALUE" in mutant.differs.split()
        probes[place].append(f"PROBE({number}, {mutant.differs})")

    insertions = defaultdict[str, list[tuple[tuple[int, ...], str]]](list)
    for order, ((file, start, stop, by_value), calls) in enumerate(probes.items()):
        tests = " ".join(calls)
        before, after = f"(({{ {tests} }}), ", ")"
        if by_value:
            value = f"probed_{order}"
            tests = tests.replace("VALUE", value)
            # Nothing from 0 to 127 needs the six tests.
            before = f"({{ PROBE_AUTO {value} = ("
            after = f"); if ((unsigned long long){value} > 127) {{ {tests} }} {value}; }})"
        # Of those at one place, the longer expression opens first and closes last.
        insertions[file] += ((start, 1, -stop, order), before), ((stop, 0, -start, -order), after)

    probed = dict(sources)
    for file, pieces in insertions.items():
        for (at, *_), piece in sorted(pieces, reverse=True):
            probed[file] = probed[file][:at] + piece + probed[file][at:]
    return probed


def shuffled(mutants: Sequence[Mutant], seed: int) -> Iterator[Mutant]:
    """The mutants in a random order in which the operators take turns, until each runs out."""
    groups = [[each for each in mutants if each.operator == name] for name in OPERATORS]
    for group in groups:
        group.sort(key=lambda mutant: random.Random(f"{seed} {mutant.name}").random())
    return (mutant for turn in zip_longest(*groups) for mutant in turn if mutant)
