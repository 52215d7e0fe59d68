"""The input items of the Responses API, and their translation."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, Field

from opdock_llm.server import unsupported
from opdock_llm.server.apis.arguments import past_arguments
from opdock_llm.server.apis.blocks import unpacked
from opdock_llm.server.apis.openai.response_tools import INPUT, Tools, full_name
from opdock_llm.server.apis.transcript import Part, Transcript, Turn
from opdock_llm.server.errors import ApiError
from opdock_llm.server.request import ImageUrl, left_out
from opdock_llm.server.wire import BY_TYPE, Body, FieldError, Some

NOT_STORED = "cannot be used, as this server stores nothing; send the whole conversation as input"


class Text(Body):
    type: Literal["input_text", "output_text"]
    text: str


class Refusal(Body):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class Image(Body):
    type: Literal["input_image"]
    image_url: str
    detail: str = "auto"


class File(Body):
    type: Literal["input_file"]


Content: TypeAlias = str | Some[Annotated[Text | Refusal | Image, BY_TYPE]]


class Message(Body):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content
    status: str = "completed"


class Payload(Body):
    """An argument of the sender's call. OpenAI would have encrypted it, but here it is plain."""

    type: Literal["encrypted_content"]
    text: str = Field(alias="encrypted_content")


class AgentMessage(Body):
    """A task or a result from another of Codex's agents. Its text says who sent it."""

    type: Literal["agent_message"]
    content: Some[Annotated[Text | Image | Payload, BY_TYPE]]


class ReasoningText(Body):
    text: str


class Reasoning(Body):
    type: Literal["reasoning"]
    content: Some[ReasoningText] = []
    summary: Some[ReasoningText] = []
    encrypted_content: str = ""

    @property
    def thought(self) -> str:
        content, summary = ("\n".join(x.text for x in y) for y in (self.content, self.summary))
        return content or unpacked(self.encrypted_content) or summary


class _Call(Body):
    call_id: str
    name: str
    namespace: str = ""


class FunctionCall(_Call):
    type: Literal["function_call"]
    arguments: str

    @property
    def given(self) -> Any:
        return past_arguments(self.arguments)


class CustomCall(_Call):
    type: Literal["custom_tool_call"]
    input: str

    @property
    def given(self) -> Any:
        return {INPUT: self.input}


class CallOutput(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: str | Some[Annotated[Text | Refusal | Image | File, BY_TYPE]]


class AdditionalTools(Body):
    type: Literal["additional_tools"]
    tools: Tools


class ReasoningUpdate(Body):
    refused = unsupported.REASONING

    effort: str | None = None


class ConfigurationUpdate(Body):
    refused = unsupported.CONFIGURATION_UPDATE

    type: Literal["configuration_update"]
    reasoning: ReasoningUpdate = ReasoningUpdate()


def _typed(item: Any) -> Any:
    """A message and a reference may leave out their types."""
    if not isinstance(item, dict):
        return item
    kind = item.get("type") or ("item_reference" if item.keys() == {"id"} else "message")
    if kind == "item_reference":
        raise FieldError("id", NOT_STORED)
    return item | {"type": kind}


_Part: TypeAlias = Text | Refusal | Image | File | Payload
_Said: TypeAlias = Message | AgentMessage | Reasoning | FunctionCall | CustomCall | CallOutput
AnyItem: TypeAlias = _Said | AdditionalTools | ConfigurationUpdate
Item: TypeAlias = Annotated[AnyItem, BY_TYPE, BeforeValidator(_typed)]


def transcript_of(instructions: str, items: str | Sequence[AnyItem]) -> Transcript:
    """Items of one role in a row are one message, as many templates need roles to alternate."""
    transcript = Transcript([Turn("system", [instructions])] if instructions else [])
    if isinstance(items, str):
        return Transcript([*transcript, Turn("user", [items])])
    for at, item in enumerate(items):
        match item:
            case Message():
                if item.role in ("system", "developer"):  # The template decides how to join these.
                    transcript.append(Turn(item.role))
                parts = _parts(item.content, item.role, f"input[{at}].content")
                transcript.turn_of(item.role).parts += parts
            case AgentMessage():
                parts = _parts(item.content, "user", f"input[{at}].content")
                transcript.turn_of("user").parts += parts
            case Reasoning() if thought := item.thought:
                transcript.turn_of("assistant").thoughts.append(thought)
            case FunctionCall() | CustomCall():
                name = full_name(item.namespace, item.name)
                transcript.turn_of("assistant").add_call(item.call_id, name, item.given)
            case CallOutput():
                parts = _parts(item.output, "tool", f"input[{at}].output")
                transcript.append(Turn("tool", parts, call_id=item.call_id))
    return transcript


def _parts(content: str | Sequence[_Part], role: str, param: str) -> list[Part]:
    def translated(part: _Part, place: str) -> Part:
        if isinstance(part, File):
            return left_out("a file")
        if not isinstance(part, Image):
            return part.text
        if role not in ("user", "tool"):
            cause = f"images come from a user or a tool, and its role is {role}"
            raise ApiError(400, f"{place}: {cause}", param=place)
        return ImageUrl(part.image_url, place, low_detail=part.detail == "low")

    if isinstance(content, str):
        return [content]
    return [translated(part, f"{param}[{at}]") for at, part in enumerate(content)]
