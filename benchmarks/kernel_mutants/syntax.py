"""Enough of C's syntax to find expressions in source whose macros have not been expanded."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_TOKEN = re.compile(
    r"""(?P<blank>//[^\n]*|/\*.*?\*/|\\\n)
    |(?P<directive>^[ ]*\#(?:\\\n|[^\n])*)
    |"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'
    |\.?\d(?:[eEpP][+-]|[\w.])*|\w+(?:\#\#\w+)*
    |<<=|>>=|->|\+\+|--|<<|>>|&&|\|\||[-+*/%&|^<>=!]=|\S""",
    re.VERBOSE | re.MULTILINE | re.DOTALL,
)
_MACRO = re.compile(r" *#define (\w+)(\([^)]*\))?")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}

ASSIGNMENTS = ("=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>=")
COMPARISONS = ("<", "<=", ">", ">=")
_LEVELS = (
    *((";", "return", "else", "case", "do"), (",",), ASSIGNMENTS, ("?", ":"), ("||",), ("&&",)),
    *(("|",), ("^",), ("&",), ("==", "!="), COMPARISONS, ("<<", ">>"), ("+", "-"), ("*", "/", "%")),
)
PRECEDENCE = {word: level for level, words in enumerate(_LEVELS) for word in words}
_STATEMENTS = ("if", "for", "while", "switch")


@dataclass(frozen=True)
class Token:
    text: str
    start: int
    stop: int


class Definition:
    """The tokens of a function or a macro. An expression is a `range` of their indices."""

    def __init__(
        self, name: str, tokens: Sequence[Token], body: int, parameters: Sequence[str] = ()
    ) -> None:
        self.name, self.tokens = name, tokens
        # A macro that uses a parameter only once may be given an argument such as `i++`.
        words = [token.text for token in tokens]
        self._effects = {*ASSIGNMENTS, "++", "--", *(x for x in parameters if words.count(x) == 1)}
        self.body = range(body, len(tokens))
        self.partner: dict[int, int] = {}
        """The index of each bracket's other half."""
        self.parent: list[int] = []
        """The index of the innermost bracket that is open at each token, or -1."""
        opened = [-1]
        for at, token in enumerate(tokens):
            if token.text in _CLOSERS.values() and len(opened) > 1:
                self.partner[at] = opened.pop()
                self.partner[self.partner[at]] = at
            self.parent.append(opened[-1])
            if token.text in _CLOSERS:
                opened.append(at)

    def __getitem__(self, at: int) -> str:
        """A token's text. Past either end is the end of a statement."""
        return self.tokens[at].text if 0 <= at < len(self.tokens) else ";"

    def words(self, span: range) -> list[str]:
        return [self[at] for at in span]

    def text(self, span: range) -> str:
        """The source of `span`, on one line."""
        tokens = self.tokens
        return "".join(
            " " * (at > span.start and tokens[at].start > tokens[at - 1].stop) + self[at]
            for at in span
        )

    def is_binary(self, at: int) -> bool:
        before = self[at - 1]
        return before in (")", "]") or (before not in PRECEDENCE and bool(re.match(r"\w", before)))

    def left_of(self, at: int, level: int) -> range:
        """The operand that ends before `at`, back to an operator that binds less than `level`."""
        start = at
        while not self._ends_operand(start - 1, level) and self[start - 1] not in "([{}":
            before = self.partner[start - 1] if self[start - 1] in ")]" else start - 1
            if self[before] == "(" and self[before - 1] in _STATEMENTS:
                break
            start = before
        return range(start, at)

    def right_of(self, at: int, level: int) -> range:
        """The operand that starts after `at`, up to an operator that binds less than `level`."""
        stop = at + 1
        while not self._ends_operand(stop, level) and self[stop] not in ")]}":
            stop = self.partner.get(stop, stop) + 1
        return range(at + 1, stop)

    def operands(self, at: int) -> tuple[range, range]:
        level = PRECEDENCE[self[at]]
        return self.left_of(at, level), self.right_of(at, level + 1)

    def split(self, opener: int, separator: str) -> list[range]:
        """The parts within a bracket, such as a call's arguments."""
        inside = range(opener + 1, self.partner[opener])
        cuts = [at for at in inside if self[at] == separator and self.parent[at] == opener]
        starts, stops = [opener, *cuts], [*cuts, inside.stop]
        return [range(start + 1, stop) for start, stop in zip(starts, stops, strict=True)]

    def member(self, at: int) -> range:
        """The whole of an access such as `task->in[0].stride[3]`, given its last name."""
        start = at
        while self[start - 1] in (".", "->"):
            start -= 2
            while self[start] in ")]":
                start = self.partner[start]
                start -= self.is_binary(start)
        return range(start, self.partner[at + 1] + 1 if self[at + 1] == "[" else at + 1)

    def statement(self, at: int) -> range:
        start = next(i for i in range(at, -2, -1) if i < self.body.start or self[i] in ";{}")
        return range(start + 1, next(i for i in range(at, self.body.stop + 1) if self[i] in ";{}"))

    def is_constant(self, span: range) -> bool:
        """Whether it has only numbers and the names of constants, which are in capitals."""
        words = self.words(span)
        return "sizeof" in words[:1] or all(
            word.isupper() and word not in ("BLOCK", "THREAD")
            for word in words
            if word.isidentifier() or "##" in word
        )

    def is_pure(self, span: range) -> bool:
        """Whether it may be evaluated twice. A call that is given an address may write to it."""
        return not any(
            self[at] in self._effects or (self[at] == "&" and not self.is_binary(at)) for at in span
        )

    def _ends_operand(self, at: int, level: int) -> bool:
        unary = self[at] in "+-*&" and not self.is_binary(at)
        return at < self.body.start or (not unary and PRECEDENCE.get(self[at], level) < level)


def definitions(source: str) -> Iterator[Definition]:
    """Each function and each macro."""
    tokens: list[Token] = []
    for match in _TOKEN.finditer(source):
        if not match["directive"]:
            tokens += _tokens([match])
        elif macro := _MACRO.match(source, match.start()):
            body = _tokens(list(_TOKEN.finditer(source, macro.end(), match.end())))
            yield Definition(macro[1], body, 0, re.findall(r"\w+", macro[2] or ""))
    file = Definition("", tokens, 0)
    for at in file.body:
        if file[at] == "{" and file.parent[at] < 0 and file[at - 1] == ")":
            name = file.partner[at - 1] - 1
            yield Definition(file[name], tokens[name : file.partner[at] + 1], at - name)


def _tokens(matches: Sequence[re.Match[str]]) -> list[Token]:
    return [Token(match[0], *match.span()) for match in matches if not match.lastgroup]
