"""The mutation operators. Each finds its sites in a function, and says what to put there."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .syntax import ASSIGNMENTS, COMPARISONS, PRECEDENCE, Definition

_INTEGERS = ("int", "int32_t", "int64_t", "size_t", "i32", "i64")
"""The types of indices. The unsigned ones hold data."""
_NARROW = ("INT8", "UINT8", "INT16", "UINT16", "INT32", "UINT32")
_STRIDE = re.compile(r"(\w+_)?(stride|step|apart|pitch)|s[0-3]")
_OFFSET = re.compile(r"offsets?|i[0-3]")
_CLAMPS = ("min64", "max64", "MIN", "MAX")
_INDEXERS = ("row_at", "row_in", "entry_at", "ENTRY")
"""Functions and macros whose last two arguments may be indices along two axes."""
_EXITS = (["return", ";"], ["return", "NULL"], ["continue", ";"], ["break", ";"])


@dataclass(frozen=True)
class Edit:
    span: range
    replacement: str
    differs: str
    """A C condition that holds whenever the replacement has another value than the original.

    In it, `VALUE` stands for the value of `anchor`, which is then evaluated only once.
    """
    anchor: range
    """The expression at which `differs` can be evaluated."""


def _replace(code: Definition, span: range, replacement: str) -> Edit:
    differs = f"({code.text(span)}) != ({replacement})" if code.is_pure(span) else "1"
    return Edit(span, replacement, differs, span)


def _comparisons(code: Definition) -> Iterator[tuple[int, range, range]]:
    """Each comparison of integers: its operator's index, and its operands."""
    floats = {"value"}
    for at in range(len(code.tokens)):
        if code[at] == "float" and code[at + 1].isidentifier():
            floats.add(code[at + 1])
    for at in code.body:
        if code[at] in COMPARISONS:
            left, right = code.operands(at)
            whole = range(left.start, right.stop)
            real = any(x in floats or re.match(r"\d*\.\d", x) for x in code.words(whole))
            if left and right and not real and not code.is_constant(whole):
                yield at, left, right


def _calls(code: Definition, *names: str) -> Iterator[tuple[range, list[range]]]:
    """Each call of one of these, and its arguments."""
    for at in code.body:
        if code[at] in names and code[at + 1] == "(":
            yield range(at, code.partner[at + 1] + 1), code.split(at + 1, ",")


def _grouped(code: Definition, span: range) -> str:
    loose = any(code[at] in PRECEDENCE and code.parent[at] < span.start for at in span)
    return f"({code.text(span)})" if loose else code.text(span)


def bound(code: Definition) -> Iterator[Edit]:
    """A comparison that is off by one in either direction, or a lost `- 1`."""
    for at, left, right in _comparisons(code):
        a, b, whole = _grouped(code, left), _grouped(code, right), range(left.start, right.stop)
        changes = {
            "<": (f"{a} <= {b}", f"{a} + 1 < {b}"),
            "<=": (f"{a} < {b}", f"{a} <= {b} + 1"),
            ">": (f"{a} >= {b}", f"{a} > {b} + 1"),
            ">=": (f"{a} > {b}", f"{a} + 1 >= {b}"),
        }
        yield from (_replace(code, whole, change) for change in changes[code[at]])
    for at in code.body:
        if code[at] == "-" and code.is_binary(at):
            left, right = code.operands(at)
            if code.words(right) == ["1"] and not code.is_constant(left):
                yield _replace(code, range(left.start, right.stop), code.text(left))


def barrier(code: Definition) -> Iterator[Edit]:
    """A block that does not synchronize, or a task that does not wait for the earlier ones."""
    for call, _ in _calls(code, "sync_block"):
        yield Edit(call, "(void)0", "1", call)
    for at in code.body:
        if code[at] == "barrier" and code[at - 1] == "->":
            yield _replace(code, code.member(at), "0")


def tail(code: Definition) -> Iterator[Edit]:
    """A guard, a clamp, a last partial tile or a remainder loop that is missing."""
    for at, left, right in _comparisons(code):
        if (value := _without_guard(code, at, right)) is not None:
            yield _replace(code, range(left.start, right.stop), str(int(value)))
    for call, arguments in _calls(code, *_CLAMPS):
        if not code.is_constant(call):
            yield from (_replace(code, call, _grouped(code, each)) for each in arguments)
    for call, arguments in _calls(code, "clamp64"):
        x, low, high = map(code.text, arguments)
        yield from (_replace(code, call, y) for y in (f"max64({x}, {low})", f"min64({x}, {high})"))
    for call, (total, size) in _calls(code, "ceil_div", "CEIL_DIV", "round_up"):
        if not code.is_constant(call):
            a, b = _grouped(code, total), _grouped(code, size)
            yield _replace(code, call, a if code[call.start] == "round_up" else f"({a} / {b})")
    for at in code.body:
        if code[at] == "for":
            start, condition, step = code.split(at + 1, ";")
            resumes = not start or {"*", "/"} & {*code.words(start)}
            if resumes and condition and "++" in code.words(step):
                yield Edit(condition, "0", "1", condition)


def _without_guard(code: Definition, at: int, right: range) -> bool | None:
    """The value of a comparison that lets everything through, or None if it is no guard."""
    opener, condition = code.parent[at], code.right_of(at, PRECEDENCE["||"])
    while opener >= 0 and code[opener - 1] in ("(", "&&", "||"):
        opener = code.parent[opener]
    keyword = code[opener - 1] if opener > 0 and code[opener] == "(" else ""
    if keyword == "if":
        after = code.partner[opener] + 1
        if code.words(range(after, after + 2)) in _EXITS:
            return False
    elif code[condition.stop] != "?" and "&&" not in code.words(code.statement(at)):
        return None
    elif keyword in ("for", "while"):
        earlier = code.words(code.left_of(at, PRECEDENCE["||"]))
        if not any(word in COMPARISONS for word in earlier):
            return None  # It is what ends the loop.
    return code[at] in ("<", "<=") or code.is_constant(right)


def narrow(code: Definition) -> Iterator[Edit]:
    """An integer variable, a loop's counter, an index or a byte offset that has too few bits."""
    spans = []
    for at in code.body:
        if code[at] == "=" and _declares_integer(code, at - 1):
            spans.append(code.right_of(at, PRECEDENCE["="]))
        elif code[at] == "for" and code[at + 2] in ("int64_t", "i64"):
            condition = code.split(at + 1, ";")[1]
            if code[condition.start] == code[at + 3] and code[condition.start + 1] in COMPARISONS:
                spans.append(condition[:1])
        elif code[at] == "*" and code.is_binary(at):
            left, right = code.operands(at)
            if left and any(map(_STRIDE.fullmatch, code.words(right))):
                spans += left, range(left.start, right.stop)
    for span in dict.fromkeys(spans):
        if not code.is_constant(span) and code[span.start] != "{":
            value = code.text(span)
            for kind in _NARROW:
                yield Edit(span, f"AS_{kind}({value})", f"VALUE != AS_{kind}(VALUE)", span)


def _declares_integer(code: Definition, name: int) -> bool:
    if code[name - 1] in _INTEGERS:
        return True
    earlier = [at for at in code.statement(name) if at < name]
    siblings = [code[at] for at in earlier if code.parent[at] == code.parent[name]]
    return code[name - 1] == "," and any(word in _INTEGERS for word in siblings[:2])


def swap(code: Definition) -> Iterator[Edit]:
    """The stride or offset of another axis or operand, or two indices in each other's place."""
    for pattern in _STRIDE, _OFFSET:
        uses = {at: code.member(at) for at in code.body if pattern.fullmatch(code[at])}
        uses = {at: span for at, span in uses.items() if _is_read(code, span)}
        for at, span in uses.items():
            others = [
                code.text(other)
                for name, other in uses.items()
                if name in code.statement(at)
                or (code[name] == code[at] and _is_local(code, other, at))
            ]
            own = code.text(span)
            for other in dict.fromkeys([*_other_axes(own), *others]):
                if other != own:
                    yield _replace(code, span, other)
    for _, arguments in _calls(code, *_INDEXERS):
        if len(arguments) > 2 and code.is_pure(
            both := range(arguments[-2].start, arguments[-1].stop)
        ):
            a, b = map(code.text, arguments[-2:])
            if a != b:
                yield Edit(both, f"{b}, {a}", f"({a}) != ({b})", arguments[-2])


def _other_axes(access: str) -> list[str]:
    if match := re.fullmatch(r"(.*(?:stride\[|\.s|\.i))([0-3])(\]?)", access):
        axes = range(3 if match[1].endswith(".i") else 4)
        return [f"{match[1]}{x}{match[3]}" for x in axes if abs(x - int(match[2])) == 1]
    if match := re.fullmatch(r"(.*offsets\[)\w+\]", access):
        return [f"{match[1]}0]", f"{match[1]}1]"]
    return []


def _is_read(code: Definition, span: range) -> bool:
    before, after = code[span.start - 1], code[span.stop]
    written = after in (*ASSIGNMENTS, "++", "--") or before in (*_INTEGERS, "++", "--")
    return not written and after not in (".", "->", "(") and code[span.start] not in ",{"


def _is_local(code: Definition, span: range, at: int) -> bool:
    """Whether an access is to a field of a variable that is in scope, and set, at `at`."""
    if len(span) != 3 or code[span.start + 1] != ".":
        return False
    first = code.words(range(len(code.tokens))).index(code[span.start])
    if first < code.body.start:
        return True
    block = code.parent[first]
    return code[block] == "{" and code.statement(first).stop < at < code.partner[block]


OPERATORS: dict[str, Callable[[Definition], Iterator[Edit]]] = {
    operator.__name__: operator for operator in (bound, barrier, tail, narrow, swap)
}
