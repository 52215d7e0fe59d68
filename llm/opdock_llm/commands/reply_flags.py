"""The flags that shape a reply. In the server they are the defaults of each request."""

import contextlib
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from opdock import InputError
from opdock_llm.commands.moot import AUTO, OFF, ON, among
from opdock_llm.sampling import Sampling

if TYPE_CHECKING:
    from opdock_llm.prompter import Prompter


def _sampling(*names: str, help: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Sampling")


def _chat(*names: str, help: str, **options: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="Chat", **options)


@dataclass(frozen=True)
class SamplingFlags:
    temperature: Annotated[
        float, _sampling("--temp", "--temperature", help="0 takes the likeliest token.")
    ] = Sampling.temperature
    top_k: Annotated[int, _sampling(help="0 keeps all tokens.")] = Sampling.top_k
    top_p: Annotated[float, _sampling(help="1 keeps all tokens.")] = Sampling.top_p
    min_p: Annotated[float, _sampling(help="0 keeps all tokens.")] = Sampling.min_p
    presence_penalty: Annotated[float, _sampling(help="0 is none.")] = Sampling.presence_penalty
    repeat_penalty: Annotated[float, _sampling(help="1 is none.")] = Sampling.repeat_penalty

    def sampling(self, seed: int | None = None) -> Sampling:
        return Sampling(**asdict(self), seed=seed)


@dataclass(frozen=True)
class TemplateFlags:
    chat_template_file: Annotated[
        Path | None, _chat(help="A Jinja template, in place of the model's.")
    ] = None
    chat_template_kwargs: Annotated[
        str, _chat(help="A JSON object of variables for the template.")
    ] = "{}"
    reasoning: Annotated[
        str,
        _chat(
            "--reasoning",
            "-rea",
            callback=among(ON + OFF + AUTO),
            help="on or off sets the template's enable_thinking.",
        ),
    ] = "auto"

    def read(self) -> "TemplateChoice":
        """Whatever is wrong with them should not wait for a model to load."""
        from opdock_llm.chat import sandbox
        from opdock_llm.chat.template import RESERVED
        from opdock_llm.files.disk import DiskFile

        try:
            variables = json.loads(self.chat_template_kwargs)
        except (ValueError, RecursionError) as error:
            raise InputError(f"--chat-template-kwargs is not JSON: {error}") from None
        if not isinstance(variables, dict) or RESERVED & variables.keys():
            names = ", ".join(sorted(RESERVED))
            raise InputError(f"--chat-template-kwargs must be a JSON object, without {names}")
        if self.reasoning not in AUTO:
            variables.setdefault("enable_thinking", self.reasoning in ON)
        if self.chat_template_file is None:
            return TemplateChoice(None, variables)
        file = DiskFile.at(self.chat_template_file)
        source = file.read_text()
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(settings := json.loads(source), dict):  # Such as tokenizer_config.json.
                source = entry if isinstance(entry := settings.get("chat_template"), str) else ""
        try:
            sandbox.compiled(source)
        except InputError as error:
            raise file.error(str(error)) from None
        if "messages" not in source:
            raise file.error("this is no chat template, as it never reads `messages`")
        return TemplateChoice(source, variables)


@dataclass(frozen=True)
class TemplateChoice:
    source: str | None
    variables: dict[str, Any]

    def apply(self, prompter: "Prompter") -> None:
        from opdock_llm.chat import ChatTemplate

        template = (
            ChatTemplate(self.source, prompter.vocabulary) if self.source else prompter.template
        )
        prompter.template = template and replace(template, variables=self.variables)
