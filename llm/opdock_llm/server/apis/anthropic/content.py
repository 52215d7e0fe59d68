"""The messages of Anthropic's API, and their translation."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import model_validator

from opdock_llm.server import unsupported
from opdock_llm.server.apis.anthropic.tools import ToolAddition, ToolChange, ToolRemoval
from opdock_llm.server.apis.blocks import unpacked
from opdock_llm.server.apis.transcript import Part, Transcript, Turn
from opdock_llm.server.errors import ApiError
from opdock_llm.server.request import ImageUrl, left_out
from opdock_llm.server.wire import BY_TYPE, Body, FieldError, JsonObject, Some

_BILLING_STAMP = re.compile(r"\Ax-anthropic-billing-header:(?: *\w+=[^;\n]{0,256};){0,32}\s*")
"""Claude Code starts its system prompt with this. It changes each time, and so spoils the cache."""


class Text(Body):
    type: Literal["text"]
    text: str


class Base64Source(Body):
    type: Literal["base64"]
    data: str


class UrlSource(Body):
    type: Literal["url"]
    url: str


class Image(Body):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, BY_TYPE]


class TextSource(Body):
    type: Literal["text"]
    data: str


class ContentSource(Body):
    type: Literal["content"]
    content: str | Some[Annotated[Text | Image, BY_TYPE]]


class PdfSource(Body):
    type: Literal["base64", "url"]


class Document(Body):
    refused = unsupported.CITED

    type: Literal["document"]
    source: Annotated[TextSource | ContentSource | PdfSource, BY_TYPE]
    title: str = ""
    context: str = ""


class SearchResult(Body):
    refused = unsupported.CITED

    type: Literal["search_result"]
    title: str
    source: str
    content: Some[Text]


class ToolReference(Body):
    type: Literal["tool_reference"]
    tool_name: str


Shown: TypeAlias = Text | Image | Document | SearchResult | ToolReference
"""A block that becomes plain content."""


class ToolResult(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Some[Annotated[Shown, BY_TYPE]] = ""
    is_error: bool = False


class ToolUse(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


class Thinking(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class OutputUpdate(Body):
    effort: str = ""


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: (
        str | Some[Annotated[Shown | ToolResult | ToolUse | Thinking | ToolChange, BY_TYPE]]
    ) = []
    output_config: OutputUpdate = OutputUpdate()
    clear_at: Literal["never", "next_user_message"] = "never"

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        given = self.model_fields_set
        if self.role != "system" and (misplaced := given & {"output_config", "clear_at"}):
            raise FieldError(min(misplaced), "is only for a message with the role system")
        if not given & {"content", "output_config"}:
            raise FieldError("content", "is required")
        return self

    @property
    def tool_changes(self) -> list[ToolChange]:
        blocks = [] if isinstance(self.content, str) else self.content
        return [block for block in blocks if isinstance(block, ToolChange)]


def transcript_of(system: str | Sequence[Text], messages: Sequence[Message]) -> Transcript:
    texts = [system] if isinstance(system, str) else [block.text for block in system]
    kept: list[Part] = [rest for text in texts if (rest := _BILLING_STAMP.sub("", text))]
    transcript = Transcript([Turn("system", kept)] if kept else [])
    last_user = max((at for at, x in enumerate(messages) if x.role == "user"), default=0)
    for at, message in enumerate(messages):
        is_cleared = message.clear_at == "next_user_message" and at < last_user
        if message.role != "system" or (message.content and not is_cleared):
            _add(transcript, message, f"messages[{at}].content")
    return transcript


def _add(transcript: Transcript, message: Message, param: str) -> None:
    role, content = message.role, message.content
    if isinstance(content, str) or not content:
        transcript.turn_of(role).parts += [content] if isinstance(content, str) else []
        return
    # Claude Code puts a PDF that a tool has read beside the result, and not within it.
    has_results = any(isinstance(block, ToolResult) for block in content)
    # Templates want a call's results right after it, before anything else that the user says.
    for at, block in sorted(enumerate(content), key=lambda x: not isinstance(x[1], ToolResult)):
        place = f"{param}[{at}]"
        match role, block:
            case "assistant", Thinking():
                transcript.turn_of(role).thoughts.append(
                    block.thinking or unpacked(block.signature)
                )
            case "assistant", ToolUse():
                transcript.turn_of(role).add_call(block.id, block.name, block.input)
            case "user", ToolResult():
                parts = list(_parts_of_all(block.content, f"{place}.content"))
                parts[:0] = ["Error:"] if block.is_error else []
                transcript.append(Turn("tool", parts, call_id=block.tool_use_id))
            case "system", ToolAddition() | ToolRemoval():
                pass  # It changes the list of tools, which a template shows only once.
            case _, Text():
                transcript.turn_of(role).parts.append(block.text)
            case "user", Document(source=PdfSource()) if not has_results:
                cause = "this server cannot read a PDF; send its text"
                raise ApiError(400, f"{place}.source: {cause}", param=f"{place}.source")
            case "user", Image() | Document() | SearchResult() | ToolReference():
                transcript.turn_of(role).parts += _parts(block, place)
            case _:
                cause = f"a message with the role {role} cannot have a block of type {block.type}"
                raise ApiError(400, f"{place}: {cause}", param=place)


def _parts_of_all(content: str | Sequence[Shown], param: str) -> Iterator[Part]:
    if isinstance(content, str):
        yield content
    else:
        for at, block in enumerate(content):
            yield from _parts(block, f"{param}[{at}]")


def _parts(block: Shown, param: str) -> Iterator[Part]:
    match block:
        case Text():
            yield block.text
        case Image(source=Base64Source() as source):  # Its bytes say what its type is.
            yield ImageUrl(f"data:;base64,{source.data}", param)
        case Image(source=UrlSource() as source):
            yield ImageUrl(source.url, param)
        case Document(source=PdfSource()):
            yield left_out("a PDF")
        case Document(source=TextSource() | ContentSource() as source):
            yield from filter(None, [block.title, block.context])
            content = source.data if isinstance(source, TextSource) else source.content
            yield from _parts_of_all(content, f"{param}.source.content")
        case SearchResult():
            yield from [block.title, block.source, *(each.text for each in block.content)]
        case ToolReference():
            yield f"The tool {block.tool_name} is available."
