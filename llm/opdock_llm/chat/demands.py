"""The grammar of a whole reply, from what a request demands of its form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from opdock_llm.chat.calls import Tool
from opdock_llm.chat.dialects import Dialect
from opdock_llm.chat.rules import ANYTHING, GAP, Rules, either, literal


@dataclass(frozen=True)
class Demands:
    """A request's constraints on its reply: structured output and tool choice."""

    schema: dict[str, Any] | None = None
    """The JSON schema that the content must match."""
    strict: bool = True
    pattern: str | Sequence[str] | None = None
    """Instead of a schema: a regex that the content must match, or the texts that it may be."""
    tools: Sequence[Tool] = ()
    """The tools that the reply may call."""
    must_call: bool = False
    several_calls: bool = True

    def grammar(self, dialect: Dialect, thought: Literal["open", "possible", "none"]) -> str | None:
        """The grammar in Lark, or None if any reply will do. A `thought` may be any text."""
        free_text = self.schema is None and self.pattern is None and not self.must_call
        if free_text and not any(tool.strict for tool in self.tools):
            return None
        rules, answers = Rules(), []
        if self.tools:
            answers.append(self._calls(rules, dialect, after_text=free_text))
        if free_text:
            answers.append(ANYTHING if dialect.calls.marks else r"/(?s:\s*[^\s{].*)/")
        elif self.schema is not None and not self.must_call:
            answers.append(rules.json(self.schema, strict=self.strict))
        elif self.pattern is not None and not self.must_call:
            answers.append(rules.matching(self.pattern))

        thinking = f"{rules.through(dialect.thought.closing)} {'' if free_text else GAP}"
        if thought == "open":
            return rules.grammar(f"{thinking} {either(answers)}")
        if thought == "possible" and not free_text:
            opening = literal(dialect.thought.opening)
            return rules.grammar(f"({opening} {thinking})? {either(answers)}")
        return rules.grammar(either(answers))

    def _calls(self, rules: Rules, dialect: Dialect, *, after_text: bool) -> str:
        call = rules.rule(either([dialect.calls.rule(rules, tool) for tool in self.tools]))
        if not (marks := dialect.calls.marks):
            return call
        opening, closing = map(literal, marks)
        first = f"{rules.through(marks.opening) if after_text else opening} {call} {closing}"
        return f"{first} ({GAP} {opening} {call} {closing})*" if self.several_calls else first
