"""Skeletons as expressions of a grammar."""

import re

from opdock_llm.chat.rules import literal
from opdock_llm.chat.skeletons import ID, NUMBER, atoms

_HOLES = {ID: "/[A-Za-z0-9_-]{1,40}/", NUMBER: "/[0-9]{1,3}/"}


def exactly(skeleton: str) -> str:
    parts = re.split(f"([{ID}{NUMBER}])", skeleton)
    return " ".join(_HOLES.get(part) or literal(part) for part in parts)


def loosely(skeleton: str) -> str:
    """The skeleton, with any short white space for each of its line breaks."""
    return " ".join(_lexemes(skeleton))


def any_start_of(skeleton: str) -> str:
    lexemes = _lexemes(skeleton)
    return "".join(f"({lexeme} " for lexeme in lexemes) + ")?" * len(lexemes)


def _lexemes(skeleton: str) -> list[str]:
    """One for each atom. The lexer is greedy, so skeletons that start alike must share theirs."""
    lexemes = []
    for part in re.split(r"(\s+)", skeleton):
        if "\n" in part:  # If it were unbounded, a model could stall in it.
            lexemes.append(rf"/[ \n]{{1,{max(len(part), 4)}}}/?")
        else:
            lexemes += map(exactly, atoms(part))
    return lexemes
