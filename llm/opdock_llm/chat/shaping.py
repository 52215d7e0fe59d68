"""The settings that shape a reply's thought and content, beside those of sampling."""

from dataclasses import dataclass, replace
from typing import Any, Self

from opdock import InputError
from opdock_llm.chat.budget import ThoughtBudget
from opdock_llm.chat.gbnf import Gbnf
from opdock_llm.chat.grammar import GrammarConstraint
from opdock_llm.chat.reader import ReasoningFormat, ReplyReader
from opdock_llm.chat.tokens import ReplyTokens

MAX_BUDGET_MESSAGE = 4096


@dataclass(frozen=True, kw_only=True)
class Shaping:
    grammar: Gbnf | None = None
    """What the content must match, where a request asks for no form of its own."""
    reasoning_budget: int = -1
    """The most tokens in a reply's thoughts, or -1."""
    reasoning_budget_message: str = ""
    """The last words of a thought that the budget closes."""
    reasoning_format: ReasoningFormat = "auto"

    def __post_init__(self) -> None:
        if not isinstance(self.reasoning_budget, int) or self.reasoning_budget < -1:
            raise InputError("the reasoning budget must be a whole number, -1 or more")
        if len(self.reasoning_budget_message) > MAX_BUDGET_MESSAGE:
            cause = f"may have at most {MAX_BUDGET_MESSAGE:,} characters"
            raise InputError(f"the reasoning budget's message {cause}")

    @property
    def keywords(self) -> dict[str, Any]:
        """These settings, as `Model.generate` takes them."""
        return {
            "grammar": self.grammar and self.grammar.source,
            "reasoning_budget": self.reasoning_budget,
            "reasoning_budget_message": self.reasoning_budget_message,
        }

    def under(self, **given: Any) -> Self:
        """These settings under a request's. None, and a budget of -1, leave one as it is."""
        return replace(self, **{name: x for name, x in given.items() if x not in (None, -1)})

    def constraint(
        self, reader: ReplyReader, tokens: ReplyTokens, grammar: GrammarConstraint | None
    ) -> ThoughtBudget | GrammarConstraint | None:
        """What a sampler needs to keep both to the budget and to a `grammar`."""
        if self.reasoning_budget < 0:
            return grammar
        budget, message = self.reasoning_budget, self.reasoning_budget_message
        return ThoughtBudget(budget, reader, tokens, message=message, grammar=grammar)
