"""llama.cpp's GBNF grammars, rewritten in llguidance's Lark.

llguidance's own converter makes a lexeme of each rule that it can. Its lexer is greedy and never
goes back, so with `word ::= [a-z]+` a reply to `word "s"` could never end. Here a grammar with no
recursion is one lexeme, and in any other each character is one. Both keep GBNF's meaning.
"""

import graphlib
import re
from dataclasses import dataclass
from typing import NoReturn, Self

from opdock import InputError
from opdock_llm.chat.rules import Rules

MAX_LENGTH, MAX_RULES, MAX_NESTING, MAX_REPEATS = 1 << 17, 1000, 24, 10_000
MAX_LEVELS = 2500
"""The rules, and the levels of parentheses in each, together. llguidance recurses through them,
and with this many it needs about 5 MiB of stack."""

_LEXEME = re.compile(
    r"""(?P<space>[ \t]+|\#[^\r\n]*) | (?P<line>[\r\n]+)
    | (?P<rule>[\w-]++)[ \t]*::= | (?P<name>[\w-]+)
    | "(?P<text>(?:[^"\\]|\\.)*+)" | \[(?P<set>(?:[^\]\\]|\\.)*+)\]
    | (?P<repeat>[*+?]|\{\s*(?P<least>[0-9]{1,9})\s*(?P<range>,\s*(?P<most>[0-9]{1,9})?\s*)?\})
    | (?P<sign>.)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHARACTER = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {x: x for x in '\\"[]-'}


@dataclass(frozen=True)
class Gbnf:
    """A grammar that has been checked."""

    source: str
    bodies: tuple[tuple[str | int, ...], ...]
    """For each rule, the root's first: Lark, with the indices of the rules that it refers to."""
    is_recursive: bool

    @classmethod
    def parse(cls, source: str) -> Self:
        if len(source) > MAX_LENGTH:
            raise InputError(f"a grammar may have at most {MAX_LENGTH:,} characters")
        bodies, uses = _Parser(source).rules()
        if "root" not in bodies:
            raise InputError("the grammar has no rule named root")
        if missing := sorted(set().union(*uses.values()) - bodies.keys()):
            raise InputError(f"the grammar uses the rule {missing[0]:.40}, but does not define it")
        reached, indices = ["root"], {"root": 0}
        for name in reached:  # The list grows as it is read.
            for used in sorted(uses[name] - indices.keys()):
                indices[used] = len(reached)
                reached.append(used)
        try:
            graphlib.TopologicalSorter({name: uses[name] for name in reached}).prepare()
            is_recursive = False
        except graphlib.CycleError:
            is_recursive = True
        numbered = (tuple(indices.get(part, part) for part in bodies[name]) for name in reached)
        return cls(source, tuple(numbered), is_recursive)

    def rule(self, rules: Rules) -> str:
        prefix = "gbnf_" if self.is_recursive else "GBNF_"
        for at, body in enumerate(self.bodies):
            parts = (f"{prefix}{part}" if isinstance(part, int) else part for part in body)
            rules.define(f"{prefix}{at}", " ".join(parts))
        return f"{prefix}0"


def _in_regex(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:x}}}"


class _Parser:
    def __init__(self, source: str) -> None:
        self._source, self._at = source, 0
        self._bodies: dict[str, list[str]] = {}
        self._uses: dict[str, set[str]] = {}
        self._body, self._used = list[str](), set[str]()
        self._groups: list[int] = []
        """Where each open parenthesis is in the body."""
        self._levels = self._deepest = 0
        self._item: int | None = None
        """Where the last item starts in the body, if a repetition may follow it."""

    def rules(self) -> tuple[dict[str, list[str]], dict[str, set[str]]]:
        """Each rule's body, as pieces of Lark and names, and the names that it uses."""
        for lexeme in _LEXEME.finditer(self._source):
            self._at = lexeme.start()
            if name := lexeme["rule"]:
                self._end_rule()
                self._body, self._used = self._bodies[name], self._uses[name] = [], set()
                if len(self._bodies) > MAX_RULES:
                    raise InputError(f"a grammar may have at most {MAX_RULES:,} rules")
            elif not (lexeme["space"] or lexeme["line"]):
                if not self._bodies:
                    self._fail("a rule must start with a name and ::=")
                self._add(lexeme)
        self._end_rule()
        return self._bodies, self._uses

    def _end_rule(self) -> None:
        if self._groups:
            self._fail("a parenthesis is not closed")
        self._levels, self._deepest = self._levels + self._deepest + bool(self._bodies), 0
        if self._levels > MAX_LEVELS:
            self._fail(f"there are more than {MAX_LEVELS:,} rules and levels of parentheses")
        self._end_alternative()

    def _end_alternative(self) -> None:
        self._body += ['""'] if self._item is None else []
        self._item = None

    def _add(self, lexeme: re.Match[str]) -> None:
        body, sign = self._body, lexeme["sign"]
        if lexeme["repeat"]:
            if self._item is None:
                self._fail(f"{lexeme[0]} follows nothing that it could repeat")
            if body[-1][0] in "*+?{":
                self._fail("a repetition of a repetition needs parentheses")
            body.append(self._repetition(lexeme))
        elif sign == "|":
            self._end_alternative()
            body.append("|")
        elif sign == "(":
            self._groups.append(len(body))
            self._item = None
            body.append("(")
            self._deepest = max(self._deepest, len(self._groups))
            if self._deepest > MAX_NESTING:
                self._fail(f"parentheses are nested more than {MAX_NESTING} deep")
        elif sign == ")" and self._groups:
            self._end_alternative()
            self._item = self._groups.pop()
            body.append(")")
        else:
            self._item = len(body)
            body.append(self._atom(lexeme))

    def _repetition(self, lexeme: re.Match[str]) -> str:
        if lexeme["least"] is None:
            return lexeme[0]
        least = int(lexeme["least"])
        most = least if not lexeme["range"] else lexeme["most"] and int(lexeme["most"])
        if not least <= (least if most is None else int(most)) <= MAX_REPEATS:
            self._fail(f"{lexeme[0]} must be in order, and at most {MAX_REPEATS:,}")
        if most == 0:  # Lark has no such repetition.
            self._body[self._item :] = []
            return '""'
        return f"{{{least},{'' if most is None else most}}}"

    def _atom(self, lexeme: re.Match[str]) -> str:
        if name := lexeme["name"]:
            self._used.add(name)
            return name
        if (text := lexeme["text"]) is not None:
            characters = [f"/{_in_regex(self._code(x))}/" for x in _CHARACTER.findall(text)]
            return f"({' '.join(characters)})" if characters else '""'
        if (members := lexeme["set"]) is not None:
            return self._set(members)
        if lexeme[0] in "<!":
            self._fail('tokens such as <think> are not supported; write their text, as "<think>"')
        if lexeme[0] != ".":
            fault = "is not closed" if lexeme[0] in '"[' else "is out of place"
            self._fail(f"{lexeme[0]!a} {fault}")
        return "/(?s:.)/"

    def _set(self, members: str) -> str:
        negated, ranges = members.startswith("^"), []
        left = _CHARACTER.findall(members, negated)[::-1]
        while left:
            first = last = self._code(left.pop())
            if len(left) > 1 and left[-1] == "-":
                _, last = left.pop(), self._code(left.pop())
            if last < first:
                self._fail("the ends of a range are in the wrong order")
            ranges.append(_in_regex(first) + f"-{_in_regex(last)}" * (last > first))
        if not ranges:
            self._fail("a set of characters is empty")
        return f"/[{'^' * negated}{''.join(ranges)}]/"

    def _code(self, written: str) -> int:
        if len(written) == 2 and written[1] not in _ESCAPES:
            self._fail(f"{written} is no escape")
        code = int(written[2:], 16) if len(written) > 2 else ord(_ESCAPES.get(written[1:], written))
        if code > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
            self._fail(f"{written!a} is no character")
        return code

    def _fail(self, cause: str) -> NoReturn:
        line = self._source.count("\n", 0, self._at) + 1
        raise InputError(f"the grammar has an error in line {line}: {cause}")
