"""The grammar of a whole reply, from what a request demands of its form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from opdock_llm.chat.call_reader import Bound
from opdock_llm.chat.call_rules import CallRules
from opdock_llm.chat.calls import Tool
from opdock_llm.chat.dialects import Dialect
from opdock_llm.chat.gbnf import Gbnf
from opdock_llm.chat.reader import ReasoningFormat, ReplyReader
from opdock_llm.chat.rules import GAP, Rules, either
from opdock_llm.chat.skeleton_rules import loosely

ThoughtState: TypeAlias = Literal["open", "possible", "none"]
"""Whether the prompt has opened a thought, or the reply may open one."""


@dataclass(frozen=True)
class Demands:
    """A request's constraints on its reply: structured output and tool choice."""

    schema: dict[str, Any] | None = None
    """The JSON schema that the content must match."""
    strict: bool = True
    pattern: Gbnf | str | Sequence[str] | None = None
    """Instead of a schema: a grammar or a regex for the content, or the texts that it may be."""
    tools: Sequence[Tool] = ()
    """The tools that the reply may call."""
    must_call: bool = False
    several_calls: bool = True

    def reader(
        self, dialect: Dialect, thought: ThoughtState, reasoning_format: ReasoningFormat = "auto"
    ) -> ReplyReader:
        return ReplyReader(
            dialect,
            {tool.name: tool for tool in self.tools},
            thinking=thought == "open",
            several_calls=self.several_calls,
            bound=self._bound(thought),
            free_text=self._has_free_text,
            reasoning_format=reasoning_format,
        )

    def _bound(self, thought: ThoughtState) -> Bound:
        if not (self.must_call or any(tool.strict for tool in self.tools)):
            return "none"
        # Where the content is free, the grammar takes a thought that the model opens for content.
        return "reply" if self._has_free_text and thought != "open" else "answer"

    @property
    def _has_free_text(self) -> bool:
        return self.schema is None and self.pattern is None and not self.must_call

    def text_grammar(self) -> str | None:
        """The grammar in Lark of a text that is no chat's reply, or None if any will do."""
        content = self._content(rules := Rules())
        return content and rules.grammar(content)

    def _content(self, rules: Rules) -> str | None:
        """The expression that the content must match, if there is one."""
        if self.schema is not None:
            return rules.json(self.schema, strict=self.strict)
        if isinstance(self.pattern, Gbnf):
            return self.pattern.rule(rules)
        return None if self.pattern is None else rules.matching(self.pattern)

    def grammar(self, dialect: Dialect, thought: ThoughtState) -> str | None:
        """The grammar in Lark, or None if any reply will do. A `thought` may be any text."""
        if self._has_free_text and self._bound(thought) == "none":
            return None
        rules = Rules()
        content = None if self.must_call else self._content(rules)
        calls = CallRules(rules, dialect, self.tools, several=self.several_calls)
        thinking = rules.through(dialect.thought.closing)
        if self._has_free_text:
            return rules.grammar(f"{thinking if thought == 'open' else ''} {calls.amid_text()}")

        starts, answers = ([dialect.calls.first], [calls.at_start()]) if self.tools else ([], [])
        if content:
            starts.append(opening := "".join(dialect.turn.content_openings[:1]))
            marks = loosely(opening.lstrip())
            # Before a prefill, the template has written them.
            answers.append(f"{f'({marks})?' if marks and thought == 'none' else marks} {content}")
        answer = either(answers)
        if thought == "open":
            return rules.grammar(f"{thinking} {GAP} {answer}")
        if thought == "possible":
            starts.append(dialect.turn.thought.opening)
            opening, closing = map(loosely, dialect.thought)  # Some skip one with its closing mark.
            skipped = [] if dialect.turn.content_openings else [closing]
            answer = f"({either([f'{opening} {thinking}', *skipped])} {GAP})? {answer}"
        return rules.grammar(f"{GAP if any(x[:1].isspace() for x in starts) else ''} {answer}")
