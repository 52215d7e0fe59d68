"""Chat templates: from a list of messages to a prompt's token ids."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn, Self, TypeAlias

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from opdock import InputError
from opdock_llm.files import Folder, GgufFile
from opdock_llm.tokenizer import Tokenizer
from opdock_llm.tokenizer.controls import Controls

Message: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class ChatTemplate:
    """A model's template. It is compiled on first use, so a broken one spoils only chats."""

    source: str = field(repr=False)
    tokenizer: Tokenizer = field(repr=False)
    tool_source: str | None = field(default=None, repr=False)
    """Some models have a second template, for chats with tools."""

    @classmethod
    def from_file(cls, file: GgufFile | Folder, tokenizer: Tokenizer) -> Self | None:
        """The model's template, or None if it has none."""
        source, tool_source = _sources(file)
        if not all(isinstance(text, str | None) for text in (source, tool_source)):
            raise InputError(f"{file.path}: its chat template is not text")
        return cls(source, tokenizer, tool_source) if source else None

    def render(
        self, messages: Sequence[Message], *, add_generation_prompt: bool = True, **kwargs: Any
    ) -> str:
        """The prompt as text. `kwargs` are more variables for the template, such as `tools`."""
        if not isinstance(messages, list | tuple) or not all(
            isinstance(message, Mapping) and isinstance(message.get("role"), str)
            for message in messages
        ):
            raise InputError("messages must be a list of objects, each with a role")
        source = (kwargs.get("tools") and self.tool_source) or self.source
        if not re.search("[\"']developer[\"']", source):
            # OpenAI's newer name for "system". A template that does not know it may drop the text.
            messages = [
                {**m, "role": "system"} if m["role"] == "developer" else m for m in messages
            ]

        vocabulary = self.tokenizer.vocabulary
        markers = {"bos_token": vocabulary.bos, "eos_token": vocabulary.eos}
        variables = {name: marker.text for name, marker in markers.items() if marker}
        try:
            return _compile(source).render(
                {"tools": None, "documents": None, **variables, **kwargs},
                messages=messages,
                add_generation_prompt=add_generation_prompt,
            )
        except InputError:
            raise
        except TemplateSyntaxError as error:
            cause = f"the chat template has a syntax error in line {error.lineno}: {error.message}"
            raise InputError(cause) from None
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(f"the chat template failed on these messages: {error}") from error

    def encode(
        self, messages: Sequence[Message], *, add_generation_prompt: bool = True, **kwargs: Any
    ) -> list[int]:
        """The prompt as ids. Only the template can write control tokens; messages hold text."""
        controls = self.tokenizer.vocabulary.controls
        mask = _Mask(controls)
        text = self.render(
            mask.hide(messages), add_generation_prompt=add_generation_prompt, **mask.hide(kwargs)
        )
        parts = [mask.show(p) if isinstance(p, str) else p for p in controls.split(text)]
        return self.tokenizer.encode_parts(parts, add_bos=True, add_eos=False)


class _Mask:
    """Hides what looks like a control token while a template runs.

    Its first character becomes an unguessable number followed by that character's code point.
    Digits come unchanged through trimming, changes of case, JSON and `repr`.
    """

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self._key = str(10**30 + secrets.randbelow(10**30))

    def hide(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        if not isinstance(value, str):
            return value
        runs, done = [], 0
        for at in self._controls.starts(value):
            runs.append(f"{value[done:at]}{self._key}{ord(value[at]):07}")
            done = at + 1
        return "".join(runs) + value[done:]

    def show(self, text: str) -> str:
        return re.sub(self._key + "([0-9]{7})", lambda match: chr(int(match[1])), text)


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


@lru_cache(maxsize=16)
def _compile(source: str) -> Template:
    """Templates are written for transformers, so this is the dialect that it defines."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return environment.from_string(source)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only passes it on."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it as an instance variable.

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would sort the keys and escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {reason}")
