"""The flags that shape a reply. In the server they are the defaults of each request."""

import contextlib
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from opdock import InputError
from opdock_llm.commands.groups import among, panel
from opdock_llm.commands.text_input import argument_text, read_file
from opdock_llm.commands.variables import AUTO, OFF, ON, switch
from opdock_llm.engine.sampling import Sampling

if TYPE_CHECKING:
    from opdock_llm.model.prompter import Prompter

_sampling, _chat = panel("Sampling (by default, as the model recommends)"), panel("Chat")


@dataclass(frozen=True)
class SamplingFlags:
    """A flag that is None leaves the choice to the model's files."""

    temperature: Annotated[
        float | None,
        _sampling(
            "--temp",
            "--temperature",
            envvar="LLAMA_ARG_TEMPERATURE",
            metavar="T",
            help="0 takes the likeliest token.",
        ),
    ] = None
    top_k: Annotated[
        int | None,
        _sampling(
            envvar="LLAMA_ARG_TOP_K", metavar="N", help="Keep this many tokens. 0 keeps all."
        ),
    ] = None
    top_p: Annotated[
        float | None,
        _sampling(
            envvar="LLAMA_ARG_TOP_P",
            metavar="P",
            help="Keep this share of the probability. 1 keeps all.",
        ),
    ] = None
    min_p: Annotated[
        float | None,
        _sampling(
            envvar="LLAMA_ARG_MIN_P",
            metavar="P",
            help="Keep tokens this likely, relative to the likeliest.",
        ),
    ] = None
    presence_penalty: Annotated[
        float | None,
        _sampling(
            envvar="LLAMA_ARG_PRESENCE_PENALTY",
            metavar="X",
            help="Comes off the logit of each token in the reply.",
        ),
    ] = None
    frequency_penalty: Annotated[
        float | None,
        _sampling(
            envvar="LLAMA_ARG_FREQUENCY_PENALTY",
            metavar="X",
            help="Comes off once for each time that it is there.",
        ),
    ] = None
    repeat_penalty: Annotated[
        float | None,
        _sampling(
            envvar="LLAMA_ARG_REPEAT_PENALTY",
            metavar="X",
            help="Scales down the logits of recent tokens.",
        ),
    ] = None
    repeat_last_n: Annotated[
        int | None, _sampling(metavar="N", help="How many tokens are recent. -1 is all of them.")
    ] = None

    def read(self, seed: int | None = None) -> dict[str, Any]:
        """The fields of `Sampling` that are given. They are checked before any model opens."""
        fields: dict[str, Any] = {**asdict(self), "seed": seed}
        given = {name: value for name, value in fields.items() if value is not None}
        Sampling(**given)
        return given


@dataclass(frozen=True)
class TemplateFlags:
    chat_template_file: Annotated[
        Path | None,
        _chat(
            envvar="LLAMA_ARG_CHAT_TEMPLATE_FILE",
            metavar="FILE",
            help="A Jinja template, in place of the model's.",
        ),
    ] = None
    chat_template_kwargs: Annotated[
        str,
        _chat(
            envvar=["LLAMA_ARG_CHAT_TEMPLATE_KWARGS", "LLAMA_CHAT_TEMPLATE_KWARGS"],
            metavar="JSON",
            callback=argument_text,
            help="An object of variables for the template.",
        ),
    ] = "{}"
    reasoning: Annotated[
        str,
        _chat(
            "--reasoning",
            "-rea",
            envvar="LLAMA_ARG_REASONING",
            metavar="on|off|auto",
            callback=among(ON + OFF + AUTO),
            help="on or off sets the template's enable_thinking.",
        ),
    ] = "auto"
    prefill_assistant: Annotated[
        bool,
        switch(
            "--prefill-assistant/--no-prefill-assistant",
            envvar="LLAMA_ARG_PREFILL_ASSISTANT",
            help="Continue a last message that is the assistant's, or open a new turn.",
            rich_help_panel="Chat",
        ),
    ] = True

    def read(self) -> "TemplateChoice":
        """Whatever is wrong with them should not wait for a model to load."""
        from opdock_llm.chat.template import RESERVED

        try:
            variables = json.loads(self.chat_template_kwargs)
        except (ValueError, RecursionError) as error:
            raise InputError(f"--chat-template-kwargs is not JSON: {error}") from None
        if not isinstance(variables, dict) or RESERVED & variables.keys():
            names = ", ".join(sorted(RESERVED))
            raise InputError(f"--chat-template-kwargs must be a JSON object, without {names}")
        if self.reasoning not in AUTO:
            variables.setdefault("enable_thinking", self.reasoning in ON)
        source = _template_in(self.chat_template_file) if self.chat_template_file else None
        return TemplateChoice(source, variables, self.prefill_assistant)


def _template_in(path: Path) -> str:
    from opdock_llm.chat import sandbox

    source = read_file(path)
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(settings := json.loads(source), dict):  # Such as tokenizer_config.json.
            source = entry if isinstance(entry := settings.get("chat_template"), str) else ""
    try:
        sandbox.check(source)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if "messages" not in source:
        raise InputError(f"{path}: this is no chat template, as it never reads `messages`")
    return source


@dataclass(frozen=True)
class TemplateChoice:
    source: str | None
    variables: dict[str, Any]
    prefill_assistant: bool

    def apply(self, prompter: "Prompter") -> None:
        from opdock_llm.chat import ChatTemplate

        template = (
            ChatTemplate(self.source, prompter.vocabulary) if self.source else prompter.template
        )
        prompter.template = template and replace(
            template, variables=self.variables, prefill_assistant=self.prefill_assistant
        )
