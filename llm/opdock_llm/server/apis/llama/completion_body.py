"""The bodies of `/completion` and `/infill`."""

from dataclasses import replace
from operator import countOf
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import Field, field_validator, model_validator

from opdock_llm.model.infill import Gap, Snippet
from opdock_llm.server.apis.options import MAX_CHOICES, Choices, Options, Stops, TopCount
from opdock_llm.server.request import GenerationRequest, ImageUrl, Infill, RawPrompt, RawPrompts
from opdock_llm.server.wire import MAX_PARTS, Body, FieldError, Some, Token

MEDIA_MARKER = "<__media__>"
"""The place of an image in a prompt's text."""
MAX_IMAGES = MAX_SNIPPETS = 1024
NO_SEED = 2**32 - 1
"""How llama-server shows a seed of -1. Clients send it back with the other defaults."""


class NativeOptions(Options):
    n: Choices = 1
    n_cmpl: Choices | None = None
    n_probs: TopCount = 0
    logprobs: TopCount | Literal[False] = 0
    """Another name for `n_probs`."""
    n_indent: Annotated[int, Field(ge=0)] = 0
    t_max_predict_ms: float = 0
    return_tokens: bool = False
    response_fields: Stops = []
    timings_per_token: bool = False

    @field_validator("seed")
    @classmethod
    def _random_seed(cls, seed: int) -> int:
        return -1 if seed == NO_SEED else seed

    def native_request(self, given: RawPrompts | Infill) -> GenerationRequest:
        n, top = self.n_cmpl or self.n, self.n_probs or self.logprobs or None
        milliseconds = self.t_max_predict_ms
        return replace(
            self.request_for(given, n=n, top_logprobs=top),
            warms_cache=True,
            min_indent=self.n_indent,
            line_seconds=milliseconds / 1000 if milliseconds > 0 else None,
        )


class MediaPrompt(Body):
    prompt_string: str
    multimodal_data: Annotated[Some[str], Field(max_length=MAX_IMAGES)] = []

    @model_validator(mode="after")
    def _has_a_place_for_each(self) -> Self:
        images = len(self.multimodal_data)
        if images and (places := self.prompt_string.count(MEDIA_MARKER)) != images:
            cause = f"has {images} images, but prompt_string has {MEDIA_MARKER} {places} times"
            raise FieldError("multimodal_data", cause)
        return self

    def parts(self) -> RawPrompt:
        first, *rest = self.prompt_string.split(MEDIA_MARKER, len(self.multimodal_data))
        parts: list[str | ImageUrl] = [first]
        for at, (data, text) in enumerate(zip(self.multimodal_data, rest, strict=True)):
            parts += ImageUrl(f"data:;base64,{data}", f"prompt.multimodal_data[{at}]"), text
        return parts


Prompt: TypeAlias = (
    str | Some[Annotated[Token | str, Field(union_mode="left_to_right")]] | MediaPrompt
)


class NativeBody(NativeOptions):
    prompt: Prompt | Annotated[Some[Prompt], Field(max_length=MAX_CHOICES)]

    @field_validator("prompt", mode="before")
    @classmethod
    def _few_texts(cls, prompt: Any) -> Any:
        """Counts them first, since each costs the event loop far more than an id does."""
        if isinstance(prompt, list):
            lists = [prompt, *(x for x in prompt[: MAX_CHOICES + 1] if isinstance(x, list))]
            if sum(len(x) - countOf(map(type, x), int) for x in lists) > MAX_PARTS:
                raise ValueError(f"there may be at most {MAX_PARTS:,} parts that are not ids")
        return prompt

    def request(self) -> GenerationRequest:
        """A list with any id in it is one prompt, and any other list is several."""
        given: Any = self.prompt
        several = isinstance(given, list) and given and int not in map(type, given)
        prompts = given if several else [given]
        images = sum(len(x.multimodal_data) for x in prompts if isinstance(x, MediaPrompt))
        return self.native_request(RawPrompts(list(map(_parts, prompts)), images=images))


class Extra(Body):
    filename: str = "tmp"
    text: str


class InfillBody(NativeOptions):
    input_prefix: str
    input_suffix: str
    input_extra: Annotated[Some[Extra], Field(max_length=MAX_SNIPPETS)] = []
    prompt: str = ""

    def request(self) -> GenerationRequest:
        snippets = [Snippet(each.filename, each.text) for each in self.input_extra]
        prefix, suffix = self.input_prefix, self.input_suffix
        gap = Gap(prefix=prefix, suffix=suffix, typed=self.prompt, snippets=snippets)
        return self.native_request(Infill(gap))


def _parts(prompt: Prompt) -> RawPrompt:
    if isinstance(prompt, MediaPrompt):
        return prompt.parts()
    return [prompt] if isinstance(prompt, str) else prompt
