"""The grammar of a reply that must be JSON, match a regex, or be one of some choices."""

from llguidance import regex_to_lark

from opdock_llm.chat.rules import Rules, either, literal
from opdock_llm.server import wire


def grammar_of(constraint: wire.Constraint, *, strict: bool) -> str:
    rules = Rules()
    if isinstance(constraint, dict):
        return rules.grammar(rules.json(constraint, strict=strict))
    if isinstance(constraint, str):
        return rules.grammar(rules.terminal(f"/{regex_to_lark(constraint, 'd')}/"))
    return rules.grammar(rules.terminal(either([*map(literal, constraint)])))
