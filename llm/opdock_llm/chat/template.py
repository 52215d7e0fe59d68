"""Chat templates: from a list of messages to a prompt's token ids."""

import secrets
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Self

from opdock import InputError
from opdock_llm.chat import sandbox
from opdock_llm.chat.alternation import with_alternating_roles
from opdock_llm.chat.dialects import reopen_turns
from opdock_llm.chat.efforts import usable_effort
from opdock_llm.chat.habits import Habits
from opdock_llm.chat.instructions import with_usable_instructions
from opdock_llm.chat.mask import Mask
from opdock_llm.chat.messages import Message, text_of, thought_of
from opdock_llm.chat.prefill import is_continued, joined, written
from opdock_llm.chat.probes import probe, variables_for
from opdock_llm.files import Folder, GgufFile
from opdock_llm.tokenizer import Vocabulary

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
RESERVED = frozenset({"messages", "tools", "add_generation_prompt", "continue_final_message"})
"""The variables that a chat itself sets."""


@dataclass(frozen=True, eq=False)
class ChatTemplate:
    """A model's template. It is compiled on first use, so a broken one spoils only chats."""

    source: str = field(repr=False)
    vocabulary: Vocabulary = field(repr=False)
    tool_source: str | None = field(default=None, repr=False)
    """Some models have a second template, for chats with tools."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    """Default values for the template's variables."""
    prefill_assistant: bool = True
    """Whether the reply continues a last message that is the assistant's, unless a chat says."""

    @classmethod
    def from_file(cls, file: GgufFile | Folder, vocabulary: Vocabulary) -> Self | None:
        """The model's template, or None if it has none."""
        source, tool_source = template_sources(file)
        return cls(source, vocabulary, tool_source) if source else None

    def source_for(self, tools: object) -> str:
        return self.tool_source if tools and self.tool_source else self.source

    def prefill(self, messages: Sequence[Message], tools: object, **choices: Any) -> str | None:
        """The text with which the last message starts the reply, or None if it is only history."""
        continued = is_continued(messages, by_default=self.prefill_assistant, **choices)
        return self._written(messages[-1], tools) if continued else None

    def _written(self, message: Message, tools: object) -> str:
        source = self.source_for(tools)
        content = _with_usable_content(message, source).get("content") or ""
        thought, content = thought_of(message), text_of(content, separator="")
        if not isinstance(content, str):
            raise InputError("the assistant's last message can be continued only if it is text")
        return written(thought, content, source)

    def render(
        self,
        messages: Sequence[Message],
        /,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        **kwargs: Any,
    ) -> str:
        """The prompt as text. `kwargs` are more variables for the template, such as `tools`."""
        if not isinstance(messages, list | tuple) or not all(
            isinstance(message, Mapping) and isinstance(message.get("role"), str)
            for message in messages
        ):
            raise InputError("messages must be a list of objects, each with a role")
        if continue_final_message:
            return self._render_prefilled(messages, kwargs)
        source = self.source_for(kwargs.get("tools"))
        messages = with_alternating_roles(with_usable_instructions(messages, source), source)
        messages = [_with_usable_content(message, source) for message in messages]
        if any(message["role"] == "assistant" for message in messages):
            messages = list(map(Habits.of(source).complete, messages))
        markers = {"bos_token": self.vocabulary.bos, "eos_token": self.vocabulary.eos}
        variables = {
            **{name: marker.text for name, marker in markers.items() if marker},
            **self.variables,
            **kwargs,
            "messages": messages,
            "add_generation_prompt": add_generation_prompt,
        }
        if effort := variables.get("reasoning_effort"):
            variables["reasoning_effort"] = usable_effort(effort, source)
        prompt = sandbox.render(source, variables_for(source, variables))
        return reopen_turns(prompt, source, add_generation_prompt=add_generation_prompt)

    def _render_prefilled(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The prefill does not go through the template, which may trim it or drop its thought."""
        history, tools = messages[:-1], variables.get("tools")
        text, place = self._written(messages[-1], tools), str(secrets.randbits(128))
        if history and not text:
            return self.render(history, **variables)
        stand_in = {"role": "assistant", "content": place, "reasoning_content": ""}
        whole = self.render([*history, stand_in], add_generation_prompt=False, **variables)
        before, found, _ = whole.partition(place)
        prompt = self.render(history, **variables) if history else before
        return joined(prompt, before if found else "", text, self.source_for(tools))

    def encode(self, messages: Sequence[Message], /, **kwargs: Any) -> list[int]:
        """The prompt as ids. Only the template can write control tokens; messages hold text."""
        return self.vocabulary.encode(self.parts(messages, **kwargs), add_bos=True, add_eos=False)

    def parts(self, messages: Sequence[Message], /, **kwargs: Any) -> list[str | int]:
        """The ids of the prompt's control tokens, and the runs of text between them."""
        mask = Mask(self.vocabulary, self.source_for(kwargs.get("tools")))
        hidden = {name: mask.hide(value) for name, value in kwargs.items()}
        if isinstance(messages, list | tuple):
            messages = list(map(mask.hide_message, messages))
        return mask.parts(self.render(messages, **hidden))


def _with_usable_content(message: Message, source: str) -> Message:
    content = message.get("content")
    if isinstance(content, str) and _reads_only_parts(source, message["role"]):
        return {**message, "content": [{"type": "text", "text": content}]}
    if not isinstance(content, list | tuple) or _reads_parts(source, message["role"]):
        return message
    return {**message, "content": text_of(content)}


@lru_cache(maxsize=64)
def _reads_parts(source: str, role: str) -> bool:
    text = _sample(source, role, [{"type": "text", "text": "sample", "unread": ""}])
    return "sample" in text and "unread" not in text


@lru_cache(maxsize=64)
def _reads_only_parts(source: str, role: str) -> bool:
    """Whether it would drop a message that is a string, as LLaVA's template does."""
    if "image" not in source:  # Only templates for images do that, so the others need no probe.
        return False
    return "sample" not in _sample(source, role, "sample") and _reads_parts(source, role)


def _sample(source: str, role: str, content: object) -> str:
    asking: Message = {"role": "user", "content": "a"}
    before = [] if role in ("system", "developer", "user") else [asking]
    after = [] if role == "user" else [asking]
    return probe(source, [*before, {"role": role, "content": content}, *after])


def template_sources(file: GgufFile | Folder) -> list[str | None]:
    """The default template and the one for tools."""
    return [_checked(file, each) for each in _sources(file)]


def _checked(file: GgufFile | Folder, source: object) -> str | None:
    if isinstance(source, bytes):  # The stray bytes are usually in a comment, and do no harm.
        warnings.warn(f"{file.path}: its chat template has bytes that are not UTF-8", stacklevel=2)
        return source.decode(errors="replace")
    if not isinstance(source, str | None):
        raise InputError(f"{file.path}: its chat template is not text")
    return source


def _sources(file: GgufFile | Folder) -> tuple[Any, Any]:
    """The default template and the one for tools, unchecked."""
    if isinstance(file, GgufFile):
        key = "tokenizer.chat_template"
        return file.metadata.get(key), file.metadata.get(f"{key}.tool_use")
    if source := file.read_text("chat_template.jinja"):
        return source, file.read_text("additional_chat_templates/tool_use.jinja")
    entry = file.read_json("tokenizer_config.json").get("chat_template")
    if entry is None:  # A multimodal model may keep it with its processor's settings.
        entry = file.read_json("chat_template.json").get("chat_template")
    if isinstance(entry, list) and all(isinstance(item, dict) for item in entry):
        named = {str(item.get("name")): item.get("template") for item in entry}
        return named.get("default"), named.get("tool_use")
    return entry, None
