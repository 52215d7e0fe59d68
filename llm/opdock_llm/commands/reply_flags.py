"""The flags that shape a reply. In the server they are the defaults of each request."""

import contextlib
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from opdock import InputError
from opdock_llm.commands.groups import AUTO, OFF, ON, among, panel
from opdock_llm.engine.sampling import Sampling

if TYPE_CHECKING:
    from opdock_llm.prompter import Prompter

_sampling, _chat = panel("Sampling"), panel("Chat")


@dataclass(frozen=True)
class SamplingFlags:
    temperature: Annotated[
        float,
        _sampling("--temp", "--temperature", metavar="T", help="0 takes the likeliest token."),
    ] = Sampling.temperature
    top_k: Annotated[int, _sampling(metavar="N", help="Keep this many tokens. 0 keeps all.")] = (
        Sampling.top_k
    )
    top_p: Annotated[
        float, _sampling(metavar="P", help="Keep this share of the probability. 1 keeps all.")
    ] = Sampling.top_p
    min_p: Annotated[
        float, _sampling(metavar="P", help="Keep tokens this likely, relative to the likeliest.")
    ] = Sampling.min_p
    presence_penalty: Annotated[
        float, _sampling(metavar="X", help="Comes off the logit of each token in the reply.")
    ] = Sampling.presence_penalty
    frequency_penalty: Annotated[
        float, _sampling(metavar="X", help="Comes off once for each time that it is there.")
    ] = Sampling.frequency_penalty
    repeat_penalty: Annotated[
        float, _sampling(metavar="X", help="Scales down the logits of the last 64 tokens.")
    ] = Sampling.repeat_penalty

    def sampling(self, seed: int | None = None) -> Sampling:
        return Sampling(**asdict(self), seed=seed)


@dataclass(frozen=True)
class TemplateFlags:
    chat_template_file: Annotated[
        Path | None, _chat(metavar="FILE", help="A Jinja template, in place of the model's.")
    ] = None
    chat_template_kwargs: Annotated[
        str, _chat(metavar="JSON", help="An object of variables for the template.")
    ] = "{}"
    reasoning: Annotated[
        str,
        _chat(
            "--reasoning",
            "-rea",
            metavar="on|off|auto",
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
