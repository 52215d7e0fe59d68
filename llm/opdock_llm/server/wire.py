"""The bodies of requests. A null field is an absent one, and a field not named here is ignored."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    StringConstraints,
    field_validator,
    model_validator,
)

MAX_CHOICES = 32
MAX_LOGPROBS = 20
MAX_BIASES = 1 << 18
MAX_DEPTH = 48
MAX_PARTS = 1 << 15
"""Messages, with the parts of their content and their tool calls."""


def _shallow(value: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        items = (x for each in level for x in (each.values() if type(each) is dict else each))
        if not (level := [item for item in items if isinstance(item, dict | list)]):
            return value
    raise ValueError(f"this is nested more than {MAX_DEPTH} deep")


T = TypeVar("T")
Some = Annotated[list[T], Field(fail_fast=True)]
"""One error will do, however long the list."""
JsonObject = Annotated[dict[str, Any], AfterValidator(_shallow)]
Token = Annotated[int, Field(ge=0, lt=2**31)]
TokenText = Annotated[str, StringConstraints(pattern=r"^[0-9]{1,9}$")]
Bias = Annotated[  # Otherwise 0 would match False.
    Annotated[float, Field(ge=-100, le=100)] | Literal[False], Field(union_mode="left_to_right")
]
BiasPair = Annotated[tuple[Token, Bias], Field(strict=False)]
Limit = Annotated[int, Field(ge=-1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
Stop = Annotated[str, Field(max_length=1024)]
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]

_UNSUPPORTED = ("grammar", "functions", "function_call", "suffix", "audio", "mirostat", "lora")
"""To ignore one of these would be to answer another request than the one that was made."""


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _as_json_means_it(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("this must be a JSON object")
        given = {name: value for name, value in fields.items() if value is not None}
        return given | {k: int(x) for k, x in given.items() if type(x) is float and x.is_integer()}


class StreamOptions(Body):
    include_usage: bool = False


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


class Generating(Body):
    """What chats and completions have in common."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_completion_tokens: Limit | None = None
    max_tokens: Limit | None = None
    n_predict: Limit | None = None
    stop: Stop | Annotated[Some[Stop], Field(max_length=64)] = []
    ignore_eos: bool = False
    seed: int | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_k: Limit | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repeat_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[dict[TokenText, Bias], Field(fail_fast=True)] | Some[BiasPair] = {}
    response_format: ResponseFormat | None = None
    json_schema: JsonObject | None = None
    cache_prompt: bool | None = None
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _supported(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and (asked := [x for x in _UNSUPPORTED if fields.get(x)]):
            raise ValueError(f"{asked[0]} is not supported")
        return fields

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _few_biases(cls, biases: Any) -> Any:
        if isinstance(biases, dict | list) and len(biases) > MAX_BIASES:
            raise ValueError(f"there may be at most {MAX_BIASES:,}")
        return biases

    @property
    def strict(self) -> bool:
        """Whether to refuse a schema that cannot be wholly enforced."""
        form = self.response_format
        return form.json_schema.strict if form and form.json_schema else True

    @property
    def content_schema(self) -> JsonObject | None:
        """What the answer must be, if it must be JSON."""
        form = self.response_format
        if form is None or form.type == "text":
            return self.json_schema
        given = form.json_schema.definition if form.json_schema else form.definition
        return given or {"type": "object"}


class CompletionRequest(Generating):
    prompt: str | Some[Token] | Annotated[Some[str | Some[Token]], Field(max_length=MAX_CHOICES)]
    logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None
    echo: bool = False
    best_of: int | None = None


class ImageUrl(Body):
    url: str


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
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Some[Part] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Some[ToolCall] = []
    tool_call_id: str | None = None

    @property
    def parts(self) -> list[Part]:
        return [] if isinstance(self.content, str) else self.content

    @model_validator(mode="after")
    def _has_content(self) -> Self:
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
    def _remembered(cls, fields: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        tool = validate(fields)
        function = {key: x for key, x in fields["function"].items() if x is not None}
        tool._given = _shallow({**fields, "function": function})
        return tool

    @property
    def given(self) -> dict[str, Any]:
        """For the template, with the client's own keys in the client's order."""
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
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0
    reasoning_effort: str | None = None
    chat_template_kwargs: JsonObject = {}
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    @property
    def images(self) -> int:
        return sum(part.type == "image_url" for each in self.messages for part in each.parts)

    @field_validator("messages", mode="before")
    @classmethod
    def _few_enough(cls, messages: Any) -> Any:
        """Counted first, since the event loop does nothing else while it validates them."""
        listed = messages[: MAX_PARTS + 1] if isinstance(messages, list) else []
        fields = (x for each in listed if isinstance(each, dict) for x in each.values())
        if len(listed) + sum(len(x) for x in fields if isinstance(x, list)) > MAX_PARTS:
            raise ValueError(f"there may be at most {MAX_PARTS:,}, with their parts and calls")
        return messages


class TokenizeRequest(Body):
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeRequest(Body):
    tokens: Some[Token]
