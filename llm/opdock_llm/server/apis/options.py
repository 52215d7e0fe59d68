"""The request fields of llama-server and vLLM that the bodies of all APIs share."""

import json
import math
import secrets
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BeforeValidator, Field, Json, field_validator, model_validator

from opdock import InputError
from opdock_llm.chat.gbnf import MAX_LENGTH, Gbnf
from opdock_llm.chat.grammar import MAX_PATTERN
from opdock_llm.chat.reader import ReasoningFormat
from opdock_llm.chat.shaping import MAX_BUDGET_MESSAGE
from opdock_llm.chat.template import RESERVED
from opdock_llm.engine.sampling import SETTINGS, Setting
from opdock_llm.server import unsupported
from opdock_llm.server.errors import ApiError
from opdock_llm.server.request import Chat, GenerationRequest, Infill, OutputFormat, RawPrompts
from opdock_llm.server.wire import MAX_DEPTH, Body, FieldError, JsonObject, LoraScales, Some, Token

MAX_CHOICES = 32
MAX_LOGPROBS = 20
MAX_BIASES = 1 << 18
MAX_BIASED_TEXTS = 1024
MAX_STOP_TOKENS = 1024
MAX_GUIDED_CHOICES = 4096


def _parsed(schema: Any) -> Any:
    """vLLM also takes a schema as the text of its JSON."""
    try:
        return json.loads(schema) if isinstance(schema, str) else schema
    except RecursionError:
        raise ValueError(f"this is nested more than {MAX_DEPTH} deep") from None


def _bounds(setting: Setting) -> Any:
    return Field(ge=setting.min, le=None if setting.max == math.inf else setting.max)


TokenText = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
Bias = Annotated[  # Otherwise 0 would match False.
    Annotated[float, Field(ge=-100, le=100)] | Literal[False], Field(union_mode="left_to_right")
]
BiasedText = Annotated[str, Field(min_length=1, max_length=1024)]
BiasKey = TokenText | Annotated[BiasedText, Field(pattern=r"[^0-9-]")]
BiasPair = Annotated[tuple[Token | BiasedText, Bias], Field(strict=False)]
Limit = Annotated[int, Field(ge=-1)]
TopCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Stop = Annotated[str, Field(max_length=1024)]
Stops = Annotated[Some[Stop], Field(max_length=64)]
Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
GuidedJson = Annotated[JsonObject, BeforeValidator(_parsed)]
GuidedRegex = Annotated[str, Field(max_length=MAX_PATTERN)]
GuidedChoices = Annotated[
    Some[Annotated[str, Field(min_length=1, max_length=MAX_PATTERN)]],
    Field(max_length=MAX_GUIDED_CHOICES),
]
GrammarText = Annotated[str, Field(max_length=MAX_LENGTH)]
Constraint: TypeAlias = dict[str, Any] | str | list[str]
"""What the content of a reply must match: a JSON schema, a regex or grammar, or some choices."""


def _pattern(field: str, given: str | list[str]) -> Gbnf | str | list[str]:
    try:
        return Gbnf.parse(given) if field.endswith("grammar") and isinstance(given, str) else given
    except InputError as error:
        raise ApiError(400, f"{field}: {error}", param=field) from None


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
    grammar: GrammarText = ""


class _SamplingFields(Body):
    """An optional field for each sampling setting."""

    __annotations__ = {name: Annotated[x.kind, _bounds(x)] | None for name, x in SETTINGS.items()}
    vars().update(dict.fromkeys(SETTINGS))


class Options(_SamplingFields):
    """The fields that every route which generates takes."""

    refused = unsupported.GENERATION

    model: str | None = None
    stream: bool = False
    max_completion_tokens: Limit | None = None
    max_tokens: Limit | None = None
    n_predict: Limit | None = None
    min_tokens: Annotated[int, Field(ge=0)] = 0
    stop: Stop | Stops = []
    stop_token_ids: Annotated[Some[Token], Field(max_length=MAX_STOP_TOKENS)] = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    ignore_eos: bool | None = None
    seed: int | None = None
    top_k: Limit | None = None
    """Unlike the flag, it may be -1, which keeps all tokens in vLLM."""
    repetition_penalty: Annotated[float, _bounds(SETTINGS["repeat_penalty"])] | None = None
    samplers: Stop | Stops | None = None
    min_keep: int = 0
    dry_sequence_breakers: list[str] | Json[list[str]] | None = None
    truncate_prompt_tokens: Limit = -1
    logit_bias: Annotated[dict[BiasKey, Bias], Field(fail_fast=True)] | Some[BiasPair] = {}
    response_format: ResponseFormat | None = None
    json_schema: JsonObject | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: GuidedJson | None = None
    guided_regex: GuidedRegex = ""
    guided_choice: GuidedChoices = []
    grammar: GrammarText = ""
    guided_grammar: GrammarText = ""
    cache_prompt: bool | None = None
    n_cache_reuse: Annotated[int, Field(ge=0)] | None = None
    lora: LoraScales = []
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
        seed = secrets.randbits(63) if self.seed == -1 else self.seed  # It overrides `--seed` too.
        return given | {
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "seed": None if seed is None else seed % 2**64,
            "logit_bias": {key: x for key, x in self._biases.items() if isinstance(key, int)},
        }

    @cached_property
    def _biases(self) -> dict[int | str, float]:
        """By token or by text. Only an object has to write its ids as text."""
        given = self.logit_bias
        if isinstance(given, dict):
            given = [(int(k) if k.isascii() and k.isdigit() else k, x) for k, x in given.items()]
        return {key: -math.inf if x is False or x == -100 else x for key, x in given}

    @property
    def limit(self) -> int:
        """The most tokens that a choice may have, or -1. `max_tokens` is OpenAI's older name."""
        newer = self.max_completion_tokens
        limits = self.max_tokens if newer in (None, -1) else newer, self.n_predict
        return min((each for each in limits if each is not None and each >= 0), default=-1)

    def request_for(
        self,
        given: Chat | RawPrompts | Infill,
        *,
        n: int = 1,
        top_logprobs: int | None = None,
    ) -> GenerationRequest:
        text_bias = {key: x for key, x in self._biases.items() if isinstance(key, str)}
        if len(text_bias) > MAX_BIASED_TEXTS:
            cause = f"logit_bias may have at most {MAX_BIASED_TEXTS:,} texts"
            raise ApiError(400, cause, param="logit_bias")
        request = GenerationRequest(
            input=given,
            model=self.model,
            stream=self.stream,
            n=n,
            max_tokens=self.limit,
            min_tokens=self.min_tokens,
            stops=[self.stop] if isinstance(self.stop, str) else self.stop,
            stop_token_ids=self.stop_token_ids,
            include_stop=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            ignore_eos=self.ignore_eos,
            sampling=self.sampling,
            text_bias=text_bias,
            samplers=self.samplers,
            min_keep=self.min_keep,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            output=self._output(),
            top_logprobs=top_logprobs,
            cache_prompt=self.cache_prompt is not False,
            cache_reuse=self.n_cache_reuse,
            lora=self.lora,
            cache_salt=self.cache_salt or "",
        )
        if request.choices > MAX_CHOICES:
            raise ApiError(400, f"a request may have at most {MAX_CHOICES} choices", param="n")
        return request

    def _output(self) -> OutputFormat:
        form, constraints = self.response_format, self._constraints()
        return OutputFormat(
            schema=next((x for x in constraints.values() if isinstance(x, dict)), None),
            strict=form.json_schema.strict if form and form.json_schema else True,
            pattern=next(
                (_pattern(k, x) for k, x in constraints.items() if not isinstance(x, dict)), None
            ),
            params=list(constraints),
        )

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
            "grammar": self.grammar or None,
            "guided_grammar": self.guided_grammar or None,
            "structured_outputs.grammar": outputs.grammar or None,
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


class ChatOptions(Options):
    """The fields that every route with a chat takes."""

    reasoning_effort: str | None = None
    reasoning_format: ReasoningFormat | None = None
    reasoning_budget_tokens: Limit = -1
    thinking_budget_tokens: Limit = -1
    thinking_token_budget: Limit = -1
    reasoning_budget_message: Annotated[str, Field(max_length=MAX_BUDGET_MESSAGE)] | None = None
    chat_template_kwargs: JsonObject = {}
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_extra_params(cls, fields: Any) -> Any:
        """llama-server takes its own fields in `extra_params`, for APIs that lack them."""
        if not isinstance(fields, dict) or (extra := fields.get("extra_params")) is None:
            return fields
        if not isinstance(extra, dict):
            raise FieldError("extra_params", "must be a JSON object")
        return fields | extra

    def templated(self, chat: Chat) -> Chat:
        """A chat under these fields, which override what its API's own fields have set."""
        if taken := sorted(RESERVED & self.chat_template_kwargs.keys()):
            cause = f"chat_template_kwargs cannot set {taken[0]}"
            raise ApiError(400, cause, param="chat_template_kwargs")
        variables = effort_variables(self.reasoning_effort) | self.chat_template_kwargs
        choices = {"continue_final_message", "add_generation_prompt"}
        given = self.model_dump(include=choices, exclude_none=True)
        budgets = (
            self.reasoning_budget_tokens,
            self.thinking_budget_tokens,
            self.thinking_token_budget,
        )
        reasoning = self.model_dump(include={"reasoning_format", "reasoning_budget_message"})
        if (budget := next((x for x in budgets if x >= 0), None)) is not None:
            reasoning["reasoning_budget"] = budget
        given["reasoning"] = {**chat.reasoning, **reasoning}
        return replace(chat, variables={**chat.variables, **variables}, **given)


def effort_variables(effort: str | None) -> dict[str, Any]:
    """The template's variables for OpenAI's reasoning effort."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
