"""The bodies of requests.

A null field is an absent one. A field that is named neither here nor in `unsupported` is ignored.
"""

import json
import math
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    Json,
    field_validator,
    model_validator,
)

from opdock_llm.chat.grammar import MAX_PATTERN
from opdock_llm.engine.sampling import SETTINGS, Setting
from opdock_llm.server import unsupported

MAX_CHOICES = 32
MAX_LOGPROBS = 20
MAX_BIASES = 1 << 18
MAX_STOP_TOKENS = 1024
MAX_GUIDED_CHOICES = 4096
MAX_DEPTH = 48
MAX_PARTS = 1 << 15
"""The most messages, content parts and tool calls that a chat may have together."""


class FieldError(ValueError):
    """Blames one field, from a validator of the whole object that it is in."""

    def __init__(self, field: str, reason: str) -> None:
        super().__init__(f"{field} {reason}")
        self.field, self.reason = field, reason


def _parsed(schema: Any) -> Any:
    """vLLM also takes a schema as the text of its JSON."""
    try:
        return json.loads(schema) if isinstance(schema, str) else schema
    except RecursionError:
        raise ValueError(f"this is nested more than {MAX_DEPTH} deep") from None


def _shallow(value: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        items = (x for each in level for x in (each.values() if type(each) is dict else each))
        if not (level := [item for item in items if isinstance(item, dict | list)]):
            return value
    raise ValueError(f"this is nested more than {MAX_DEPTH} deep")


def _bounds(setting: Setting) -> Any:
    return Field(ge=setting.min, le=None if setting.max == math.inf else setting.max)


T = TypeVar("T")
Some = Annotated[list[T], Field(fail_fast=True)]
"""A list whose validation stops at the first error, however long the list is."""
JsonObject = Annotated[dict[str, Any], AfterValidator(_shallow)]
Token = Annotated[int, Field(ge=0, lt=2**31)]
TokenText = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
Bias = Annotated[  # Otherwise 0 would match False.
    Annotated[float, Field(ge=-100, le=100)] | Literal[False], Field(union_mode="left_to_right")
]
BiasPair = Annotated[tuple[Token, Bias], Field(strict=False)]
Limit = Annotated[int, Field(ge=-1)]
TopCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Stop = Annotated[str, Field(max_length=1024)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
GuidedJson = Annotated[JsonObject, BeforeValidator(_parsed)]
GuidedRegex = Annotated[str, Field(max_length=MAX_PATTERN)]
GuidedChoices = Annotated[
    Some[Annotated[str, Field(min_length=1, max_length=MAX_PATTERN)]],
    Field(max_length=MAX_GUIDED_CHOICES),
]
Constraint: TypeAlias = dict[str, Any] | str | list[str]
"""What the content of a reply must match: a JSON schema, a regex, or one of some choices."""


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    refused: ClassVar[unsupported.Table] = {}
    """Fields that must have a neutral value, unless the class declares them."""

    @model_validator(mode="before")
    @classmethod
    def _normalized(cls, fields: Any) -> Any:
        """Drops null fields, refuses unsupported ones, and reads `1.0` as a whole number."""
        if not isinstance(fields, dict):
            raise ValueError("this must be a JSON object")
        given = {name: value for name, value in fields.items() if value is not None}
        for name in sorted(cls.refused.keys() & given.keys()):
            if name not in cls.model_fields and not cls.refused[name](given[name], given):
                raise FieldError(name, "is not supported here, except at a value with no effect")
        return given | {k: int(x) for k, x in given.items() if type(x) is float and x.is_integer()}


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Body):
    definition: JsonObject = Field({}, alias="schema")
    strict: bool = True


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    definition: JsonObject | None = Field(None, alias="schema")

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None and self.definition is None:
            raise ValueError("the type json_schema needs the field json_schema")
        return self

    @property
    def given_schema(self) -> JsonObject | None:
        return self.json_schema.definition if self.json_schema else self.definition


class StructuredOutputs(Body):
    refused = unsupported.STRUCTURED_OUTPUTS

    definition: GuidedJson | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: GuidedRegex = ""
    choice: GuidedChoices = []


class _SamplingFields(Body):
    """An optional field for each sampling setting."""

    __annotations__ = {name: Annotated[x.kind, _bounds(x)] | None for name, x in SETTINGS.items()}
    vars().update(dict.fromkeys(SETTINGS))


class Generating(_SamplingFields):
    """What chats and completions have in common."""

    refused = unsupported.GENERATION

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_completion_tokens: Limit | None = None
    max_tokens: Limit | None = None
    n_predict: Limit | None = None
    min_tokens: Annotated[int, Field(ge=0)] = 0
    stop: Stop | Annotated[Some[Stop], Field(max_length=64)] = []
    stop_token_ids: Annotated[Some[Token], Field(max_length=MAX_STOP_TOKENS)] = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    ignore_eos: bool = False
    seed: int | None = None
    top_k: Limit | None = None
    """Unlike the flag, it may be -1, which keeps all tokens in vLLM."""
    repetition_penalty: Annotated[float, _bounds(SETTINGS["repeat_penalty"])] | None = None
    samplers: Stop | Annotated[Some[Stop], Field(max_length=64)] | None = None
    min_keep: int = 0
    dry_sequence_breakers: list[str] | Json[list[str]] | None = None
    truncate_prompt_tokens: Limit = -1
    logit_bias: Annotated[dict[TokenText, Bias], Field(fail_fast=True)] | Some[BiasPair] = {}
    response_format: ResponseFormat | None = None
    json_schema: JsonObject | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: GuidedJson | None = None
    guided_regex: GuidedRegex = ""
    guided_choice: GuidedChoices = []
    n_probs: TopCount = 0
    timings_per_token: bool = False
    cache_prompt: bool | None = None
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len({vars(self)["repeat_penalty"], self.repetition_penalty} - {None, 1}) > 1:
            raise FieldError("repetition_penalty", "conflicts with repeat_penalty")
        if 0 <= self.limit < self.min_tokens:
            raise FieldError("min_tokens", f"is more than the limit of {self.limit} tokens")
        constraints = list(self._constraints().items())
        for name, constraint in constraints[1:]:
            if constraint != constraints[0][1]:
                raise FieldError(name, f"conflicts with {constraints[0][0]}")
        return self

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _few_biases(cls, biases: Any) -> Any:
        if isinstance(biases, dict | list) and len(biases) > MAX_BIASES:
            raise ValueError(f"there may be at most {MAX_BIASES:,}")
        return biases

    @property
    def sampling(self) -> dict[str, Any]:
        """The sampling settings that it gives, as `SamplingDefaults.under` takes them."""
        names = {*SETTINGS, "repetition_penalty", "dry_sequence_breakers"}
        given = self.model_dump(include=names, exclude_none=True)
        if "repetition_penalty" in given:
            unused = given.get("repeat_penalty", 1) == 1
            given.pop("repeat_penalty" if unused else "repetition_penalty", None)
        pairs = dict(self.logit_bias).items()
        return given | {
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "seed": None if self.seed is None or self.seed == -1 else self.seed % 2**64,
            "logit_bias": {int(id): -math.inf if x is False or x == -100 else x for id, x in pairs},
        }

    @property
    def limit(self) -> int:
        """The most tokens that a choice may have, or -1. `max_tokens` is OpenAI's older name."""
        newer = self.max_completion_tokens
        limits = self.max_tokens if newer in (None, -1) else newer, self.n_predict
        return min((each for each in limits if each is not None and each >= 0), default=-1)

    @property
    def strict(self) -> bool:
        """Whether to refuse a schema that cannot be wholly enforced."""
        form = self.response_format
        return form.json_schema.strict if form and form.json_schema else True

    @property
    def content_schema(self) -> JsonObject | None:
        """What the answer must be, if it must be JSON."""
        return next((x for x in self._constraints().values() if isinstance(x, dict)), None)

    @property
    def content_pattern(self) -> str | list[str] | None:
        """The regex that the answer must match, or the choices that it has."""
        return next((x for x in self._constraints().values() if not isinstance(x, dict)), None)

    @property
    def grammar_fields(self) -> list[str]:
        """The fields from which the reply's grammar is made."""
        return list(self._constraints())

    def _constraints(self) -> dict[str, Constraint]:
        """Each constraint on the content, by the field that gives it."""
        form, outputs = self.response_format, self.structured_outputs
        form = form if form and form.type != "text" else None
        fields: dict[str, Constraint | None] = {
            "response_format": (form.given_schema or None) if form else None,
            "json_schema": self.json_schema,
            "guided_json": self.guided_json,
            "guided_regex": self.guided_regex or None,
            "guided_choice": self.guided_choice or None,
            "structured_outputs.json": outputs.definition,
            "structured_outputs.regex": outputs.regex or None,
            "structured_outputs.choice": outputs.choice or None,
        }
        given = {name: each for name, each in fields.items() if each is not None}
        # JSON mode asks for any object, which a schema from another field narrows.
        if (form or outputs.json_object) and not any(x and type(x) is dict for x in given.values()):
            name = "response_format" if form else "structured_outputs.json_object"
            return {name: {"type": "object"}} | {key: x for key, x in given.items() if x}
        return given


class CompletionRequest(Generating):
    prompt: str | Some[Token] | Annotated[Some[str | Some[Token]], Field(max_length=MAX_CHOICES)]
    logprobs: TopCount | None = None
    echo: bool = False
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _with_n_probs(self) -> Self:
        if self.n_probs:
            self.logprobs = max(self.logprobs or 0, self.n_probs)
        return self


class ImageUrl(Body):
    url: str
    detail: str = "auto"


class Part(Body):
    type: str
    text: str | None = None
    image_url: ImageUrl | str | None = None

    @model_validator(mode="after")
    def _has_its_field(self) -> Self:
        if self.type in ("text", "image_url") and getattr(self, self.type) is None:
            raise ValueError(f"a part of type {self.type} needs {self.type}")
        return self


class FunctionCall(Body):
    name: str
    arguments: str | JsonObject = ""


class ToolCall(Body):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Body):
    refused = unsupported.MESSAGE

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Some[Part] = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = Field(None, exclude=True)
    refusal: str = Field("", exclude=True)
    tool_calls: Some[ToolCall] = []
    tool_call_id: str | None = None

    @property
    def parts(self) -> list[Part]:
        return [] if isinstance(self.content, str) else self.content

    @model_validator(mode="after")
    def _with_content(self) -> Self:
        if self.reasoning_content is None and isinstance(self.reasoning, str):
            self.reasoning_content = self.reasoning
        if self.refusal and self.parts:
            self.content = [*self.parts, Part(type="text", text=self.refusal)]
        elif self.refusal:
            self.content = f"{self.content}\n{self.refusal}" if self.content else self.refusal
        if self.role in ("system", "developer", "user") and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        return self


class Function(Body):
    name: Name
    description: str = ""
    parameters: JsonObject = {}
    strict: bool = False


class Tool(Body):
    type: Literal["function"]
    function: Function
    _given: dict[str, Any]

    @model_validator(mode="wrap")
    @classmethod
    def _remembered(cls, fields: Any, validate: Callable[[Any], Self]) -> Self:
        tool = validate(fields)
        function = {key: x for key, x in fields["function"].items() if x is not None}
        tool._given = _shallow({**fields, "function": function})
        return tool

    @property
    def given(self) -> dict[str, Any]:
        """The tool as the template gets it, with the client's own keys in the client's order."""
        return self._given


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"]
    function: FunctionName


class ChatRequest(Generating):
    messages: Annotated[Some[Message], Field(min_length=1)]
    tools: Annotated[Some[Tool], Field(max_length=512)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: TopCount = 0
    reasoning_effort: str | None = None
    chat_template_kwargs: JsonObject = {}
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    @property
    def images(self) -> int:
        return sum(part.type == "image_url" for each in self.messages for part in each.parts)

    @property
    def grammar_fields(self) -> list[str]:
        return super().grammar_fields + (["tools"] if self.tools else [])

    @model_validator(mode="after")
    def _with_n_probs(self) -> Self:
        if self.n_probs:
            self.logprobs, self.top_logprobs = True, max(self.top_logprobs, self.n_probs)
        return self

    @field_validator("messages", mode="before")
    @classmethod
    def _few_enough(cls, messages: Any) -> Any:
        """Counts them first, since the event loop does nothing else while it validates them."""
        listed = messages[: MAX_PARTS + 1] if isinstance(messages, list) else []
        fields = (x for each in listed if isinstance(each, dict) for x in each.values())
        if len(listed) + sum(len(x) for x in fields if isinstance(x, list)) > MAX_PARTS:
            raise ValueError(f"there may be at most {MAX_PARTS:,}, with their parts and calls")
        return messages


class TokenizeRequest(Body):
    refused = unsupported.TOKENIZE

    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeRequest(Body):
    tokens: Some[Token]
