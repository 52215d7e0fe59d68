"""The input items of the Responses API, and their translation."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator

from opdock_llm.server.apis.blocks import unpacked, whole_arguments
from opdock_llm.server.apis.openai.response_tools import INPUT, full_name
from opdock_llm.server.apis.transcript import Part, Transcript, Turn
from opdock_llm.server.errors import ApiError
from opdock_llm.server.request import ImageUrl
from opdock_llm.server.wire import BY_TYPE, Body, FieldError, Some

NOT_STORED = "cannot be used, as this server stores nothing; send the whole conversation as input"


class Text(Body):
    type: Literal["input_text", "output_text"]
    text: str


class Refusal(Body):
    type: Literal["refusal"]
    refusal: str


class Image(Body):
    type: Literal["input_image"]
    image_url: str
    detail: str = "auto"


Content: TypeAlias = str | Some[Annotated[Text | Refusal | Image, BY_TYPE]]


class Message(Body):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content
    status: str = "completed"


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
        """An agent keeps a call that was cut short, so refusing it would end its conversation."""
        try:
            return whole_arguments(self.arguments)
        except ValueError:
            return self.arguments


class CustomCall(_Call):
    type: Literal["custom_tool_call"]
    input: str

    @property
    def given(self) -> Any:
        return {INPUT: self.input}


class CallOutput(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


def _typed(item: Any) -> Any:
    """A message and a reference may leave out their types."""
    if not isinstance(item, dict):
        return item
    kind = item.get("type") or ("item_reference" if item.keys() == {"id"} else "message")
    if kind == "item_reference":
        raise FieldError("id", NOT_STORED)
    return item | {"type": kind}


AnyItem: TypeAlias = Message | Reasoning | FunctionCall | CustomCall | CallOutput
Item: TypeAlias = Annotated[AnyItem, BY_TYPE, BeforeValidator(_typed)]


def transcript_of(instructions: str, items: str | Sequence[AnyItem]) -> Transcript:
    """The assistant's items that stand together are one message."""
    transcript = Transcript([Turn("system", [instructions])] if instructions else [])
    if isinstance(items, str):
        return Transcript([*transcript, Turn("user", [items])])
    for at, item in enumerate(items):
        match item:
            case Message():
                if item.role != "assistant":
                    transcript.append(Turn(item.role))
                parts = _parts(item.content, item.role, f"input[{at}].content")
                transcript.turn_of(item.role).parts += parts
            case Reasoning() if thought := item.thought:
                transcript.turn_of("assistant").thoughts.append(thought)
            case FunctionCall() | CustomCall():
                name = full_name(item.namespace, item.name)
                transcript.turn_of("assistant").add_call(item.call_id, name, item.given)
            case CallOutput():
                parts = _parts(item.output, "tool", f"input[{at}].output")
                transcript.append(Turn("tool", parts, call_id=item.call_id))
    return transcript


def _parts(content: Content, role: str, param: str) -> list[Part]:
    def translated(part: Text | Refusal | Image, place: str) -> Part:
        if not isinstance(part, Image):
            return part.text if isinstance(part, Text) else part.refusal
        if role not in ("user", "tool"):
            cause = f"images come from a user or a tool, and its role is {role}"
            raise ApiError(400, f"{place}: {cause}", param=place)
        return ImageUrl(part.image_url, place, low_detail=part.detail == "low")

    if isinstance(content, str):
        return [content]
    return [translated(part, f"{param}[{at}]") for at, part in enumerate(content)]
