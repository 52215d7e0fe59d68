"""A request to generate, in the one form into which every API's body is translated."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeAlias

from opdock_llm.chat import Message
from opdock_llm.chat.gbnf import Gbnf
from opdock_llm.model.infill import Gap
from opdock_llm.server.wire import LoraScale


class ImageUrl(NamedTuple):
    """An image as the client sent it. It stands among the parts of a message's content."""

    url: str
    param: str
    """Its place in the body, for errors."""
    low_detail: bool = False


def left_out(kind: str) -> str:
    """What stands for a part of a tool's result. A refusal would end an agent's chat for good."""
    return f"[The tool gave {kind}, which was left out because you cannot read it.]"


@dataclass(frozen=True)
class ToolDefinition:
    name: str
    parameters: dict[str, Any]
    strict: bool
    shown: dict[str, Any]
    """The tool as the template gets it, which is in the form of OpenAI's chats."""

    @classmethod
    def of(cls, name: str, description: str, parameters: dict[str, Any], strict: bool) -> Self:
        schema = parameters or {"type": "object", "properties": {}}
        function = {"name": name, "description": description, "parameters": schema}
        return cls(name, parameters, strict, {"type": "function", "function": function})


@dataclass(frozen=True, kw_only=True)
class Chat:
    """A conversation, which the model's template turns into a prompt."""

    messages: Sequence[Message]
    """In the form of OpenAI's chats, as templates take them, but with each image an `ImageUrl`."""
    tools: Sequence[ToolDefinition] = ()
    callable_tools: Collection[str] | None = None
    """The names of the tools that the reply may call, if not all. The prompt shows them all."""
    must_call: bool = False
    several_calls: bool = True
    variables: Mapping[str, Any] = field(default_factory=dict)
    """More variables for the template."""
    reasoning: Mapping[str, Any] = field(default_factory=dict)
    """The settings of its thoughts that it gives, as `Shaping.under` takes them."""
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    param: str = "messages"
    """The body's field for the messages, for errors."""

    @property
    def images(self) -> int:
        contents = (message.get("content") for message in self.messages)
        lists = (content for content in contents if isinstance(content, list))
        return sum(isinstance(part, ImageUrl) for parts in lists for part in parts)

    def with_images_as(self, part_for: Callable[[ImageUrl], Any], *, role: str = "") -> Self:
        """Replaces every image, or those in the messages of one `role`."""

        def recast(message: Message) -> Message:
            content = message.get("content")
            if not isinstance(content, list) or role not in ("", message["role"]):
                return message
            parts = [part_for(part) if isinstance(part, ImageUrl) else part for part in content]
            return {**message, "content": parts}

        return replace(self, messages=list(map(recast, self.messages)))


RawPrompt: TypeAlias = Sequence[str | int | ImageUrl]
"""Token ids, images, and text in which control tokens are read as such."""


@dataclass(frozen=True)
class RawPrompts:
    """Prompts that go through no template. Each gets its own choices."""

    prompts: Sequence[RawPrompt]
    add_special: bool = True
    """Whether one that starts with text gets the BOS and EOS that the model expects."""
    images: int = 0
    """How many of the parts are images. A prompt may have millions of ids to count them among."""
    param: str = "prompt"


@dataclass(frozen=True)
class Infill:
    """A gap in a file, for a model that can fill in the middle."""

    gap: Gap
    param: str = "prompt"
    images = 0


@dataclass(frozen=True, kw_only=True)
class OutputFormat:
    """What the content of a reply must match."""

    schema: dict[str, Any] | None = None
    strict: bool = True
    """Whether to refuse a schema that cannot be wholly enforced."""
    pattern: Gbnf | str | Sequence[str] | None = None
    """Instead of a schema: a grammar, a regex, or the texts that the content may be."""
    params: Sequence[str] = ()
    """The body's fields that ask for it, for errors."""


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """Its unexplained fields mean what those of the same names do in a chat completion."""

    input: Chat | RawPrompts | Infill
    model: str | None
    stream: bool
    n: int
    max_tokens: int
    """The most tokens that a choice may have, or -1 for the server's default."""
    min_tokens: int
    stops: Sequence[str]
    stop_token_ids: Sequence[int]
    include_stop: bool
    """Whether the text keeps the stop string or end token that ends it."""
    skip_special_tokens: bool
    ignore_eos: bool | None
    sampling: Mapping[str, Any]
    """The sampling settings that it gives, as `SamplingDefaults.under` takes them."""
    samplers: Sequence[str] | None
    min_keep: int
    truncate_prompt_tokens: int
    output: OutputFormat
    top_logprobs: int | None
    """How many of the likeliest tokens come with each one's logprob. None asks for no logprobs."""
    cache_prompt: bool
    cache_reuse: int | None
    cache_salt: str
    lora: Sequence[LoraScale] = ()
    text_bias: Mapping[str, float] = field(default_factory=dict)
    """A bias for each token of these texts, which adds to `logit_bias`."""
    scores_prompt: bool = False
    """Whether the prompt's tokens get logprobs too, and so does an end token."""
    warms_cache: bool = False
    """Whether the prompt is computed, for the cache's sake, even if `max_tokens` is 0."""
    min_indent: int = 0
    """The reply ends at a later line that starts with fewer spaces and tabs."""
    line_seconds: float | None = None
    """The reply ends at the first newline that comes this long after its first token."""

    @property
    def choices(self) -> int:
        return self.n * (len(self.input.prompts) if isinstance(self.input, RawPrompts) else 1)

    @property
    def grammar_params(self) -> list[str]:
        """The body's fields from which the reply's grammar is made."""
        has_tools = isinstance(self.input, Chat) and self.input.tools
        return [*self.output.params, *(["tools"] if has_tools else [])]
