"""The flags that shape a reply. In the server they are the defaults of each request."""

import contextlib
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from opdock import InputError
from opdock_llm.commands.flags import (
    AUTO,
    OFF,
    ON,
    FlagGroup,
    among,
    field_docs,
    flag,
    switch,
    yields_to,
)
from opdock_llm.commands.text_input import argument_text, read_file
from opdock_llm.engine.sampling import SETTINGS, Sampling, unknown_samplers

if TYPE_CHECKING:
    from opdock_llm.chat.shaping import Shaping
    from opdock_llm.model.prompter import Prompter
    from opdock_llm.model.sampling_defaults import SamplingDefaults

_RANDOM_SEEDS = -1, 2**32 - 1
"""llama.cpp's seed is unsigned, so its logs and some of its users give -1 as the second."""
_REASONING_FORMATS = "auto", "deepseek", "deepseek-legacy", "none"
_KEEP_THOUGHTS = "preserve_reasoning", "preserve_thinking"
_DROP_THOUGHTS = "clear_thinking", "truncate_history_thinking", "drop_thinking"
"""Each family of templates has a variable of its own for the thoughts of earlier turns."""


def _setting_flag(name: str, help: str) -> tuple[Any, Any]:
    names, kind = SETTINGS[name].flags or f"--{name.replace('_', '-')}", SETTINGS[name].kind
    return kind | None, flag(f"{names} {'N' if kind is int else 'X'}", env=name.upper(), help=help)


_TABLE = {k: _setting_flag(k, help) for k, help in field_docs(Sampling).items() if k in SETTINGS}


class LengthFlags(FlagGroup):
    max_tokens: int = flag("--max-tokens --predict --n-predict -n N", -1, env="N_PREDICT", min=-2)
    """The most tokens in a reply, unless a request says. -1 is no limit."""

    @property
    def limit(self) -> int | None:
        """llama.cpp's -2 stops when the context is full, as every reply does here."""
        return None if self.max_tokens < 0 else self.max_tokens


class SamplingFlags(FlagGroup, title="Sampling (by default, the model's own)", table=_TABLE):
    dry_sequence_breakers: list[str] | None = flag("--dry-sequence-breaker TEXT")
    """In place of DRY's own breakers. Repeat it for more, or give none."""
    seed: int = flag("--seed -s N", -1, env="SEED", min=-1)
    """Makes sampling repeatable. -1 is a new seed for each reply."""
    samplers: str | None = flag("--samplers NAMES")
    """Use only these samplers, as in "top_k;min_p;temperature"."""
    sampler_letters: str | None = flag("--sampler-seq --sampling-seq LETTERS")
    """The same by llama.cpp's letters, as in kmt."""
    ignore_eos: bool = flag("--ignore-eos", False)
    """Never sample an end token."""

    def chain(self) -> list[str] | None:
        """The samplers that may apply, or None for all."""
        if self.samplers and self.sampler_letters:
            raise InputError("--samplers and --sampler-seq both name the samplers; give one")
        names = re.findall(r"[^\s;,]+", self.samplers or "") or [*(self.sampler_letters or "")]
        if unknown := unknown_samplers(names):
            raise InputError(f"--samplers: opdock has no sampler {unknown[0]!r:.40}")
        return names or None

    def over(self, defaults: "SamplingDefaults") -> Sampling:
        """The settings of a reply, where a request gives none."""
        sampling = defaults.under(self.read())
        if not (chain := self.chain()):
            return sampling
        if not (sampling := sampling.with_only(chain)).agrees_with(chain):
            order = ";".join(sampling.active_samplers)
            raise InputError(f"--samplers cannot change the order, which is {order}")
        return sampling

    def read(self) -> dict[str, Any]:
        """The fields of `Sampling` that are given. They are checked before any model opens."""
        values = {name: getattr(self, name) for name in SETTINGS}
        values["seed"] = None if self.seed in _RANDOM_SEEDS else self.seed
        given: dict[str, Any] = {name: x for name, x in values.items() if x is not None}
        if texts := self.dry_sequence_breakers:
            given["dry_sequence_breakers"] = [_unescaped(x) for x in texts if x != "none"]
        Sampling(**given)
        self.chain()
        return given


def _unescaped(text: str) -> str:
    return text.replace("\\n", "\n").replace("\\t", "\t")


class TemplateFlags(FlagGroup, title="Chat"):
    chat_template: str | None = flag(
        "--chat-template JINJA", env="CHAT_TEMPLATE", callback=yields_to("chat_template_file")
    )
    """A template's text, or chatml, in place of the model's."""
    chat_template_file: Path | None = flag(
        "--chat-template-file FILE", env="CHAT_TEMPLATE_FILE", callback=yields_to("chat_template")
    )
    """A file with that template."""
    chat_template_kwargs: str = flag(
        "--chat-template-kwargs JSON",
        "{}",
        env="CHAT_TEMPLATE_KWARGS LLAMA_CHAT_TEMPLATE_KWARGS",
        callback=argument_text,
    )
    """An object of variables for the template."""
    reasoning: str = flag(
        "--reasoning -rea on|off|auto", "auto", env="REASONING", callback=among(ON + OFF + AUTO)
    )
    """on or off sets the template's enable_thinking."""
    reasoning_effort: str = flag("--reasoning-effort LEVEL", "default", env="REASONING_EFFORT")
    """Sets the template's reasoning_effort, such as low or high."""
    reasoning_preserve: bool | None = switch(
        "--reasoning-preserve/--no-reasoning-preserve", None, env="REASONING_PRESERVE"
    )
    """Whether earlier turns keep their thoughts, where the template offers the choice."""
    reasoning_budget: int = flag("--reasoning-budget N", -1, env="THINK_BUDGET", min=-1)
    """Close a reply's thought after this many tokens. -1 is no limit."""
    reasoning_budget_message: str = flag(
        "--reasoning-budget-message TEXT", "", env="THINK_BUDGET_MESSAGE", callback=argument_text
    )
    """The last words of a thought that the budget closes."""
    reasoning_format: str = flag(
        "--reasoning-format FORMAT", "auto", env="THINK", callback=among(_REASONING_FORMATS)
    )
    """A server gives thoughts apart (auto, deepseek), as content (none) or as both."""
    grammar: str | None = flag("--grammar GBNF", callback=argument_text)
    """A grammar that the content must match, unless a request asks for another form."""
    grammar_file: Path | None = flag("--grammar-file FILE")
    """A file with that grammar."""
    prefill_assistant: bool = switch(
        "--prefill-assistant/--no-prefill-assistant", True, env="PREFILL_ASSISTANT"
    )
    """Continue a last message that is the assistant's, or open a new turn."""

    def read(self) -> "TemplateChoice":
        """The template and its options, which are checked before any model opens."""
        from opdock_llm.chat.template import RESERVED

        try:
            variables = json.loads(self.chat_template_kwargs)
        except (ValueError, RecursionError) as error:
            raise InputError(f"--chat-template-kwargs is not JSON: {error}") from None
        if not isinstance(variables, dict) or RESERVED & variables.keys():
            names = ", ".join(sorted(RESERVED))
            raise InputError(f"--chat-template-kwargs must be a JSON object, without {names}")
        variables = self._reasoning_variables() | variables
        options = {"variables": variables, "prefill_assistant": self.prefill_assistant}
        return TemplateChoice(self._source(), options, self._shaping())

    def _reasoning_variables(self) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if self.reasoning not in AUTO:
            variables["enable_thinking"] = self.reasoning in ON
        if self.reasoning_effort not in ("", "default"):
            variables["reasoning_effort"] = self.reasoning_effort
        if (keep := self.reasoning_preserve) is not None:
            variables |= dict.fromkeys(_KEEP_THOUGHTS, keep)
            variables |= dict.fromkeys(_DROP_THOUGHTS, not keep)
        return variables

    def _source(self) -> str | None:
        from opdock_llm.chat.template import CHATML

        if self.chat_template and self.chat_template_file:
            raise InputError("--chat-template and --chat-template-file both give a template")
        if self.chat_template_file:
            return _template_in(self.chat_template_file)
        if (text := self.chat_template) and "{" not in text:
            if text != "chatml":
                raise InputError(
                    f"--chat-template takes Jinja text or chatml, not {text!r:.40}; leave it out "
                    "for the model's own template, or name a file with --chat-template-file"
                )
            return CHATML
        return _checked(text, "--chat-template") if text else None

    def _shaping(self) -> "Shaping":
        from opdock_llm.chat.gbnf import Gbnf
        from opdock_llm.chat.shaping import Shaping

        if self.grammar and self.grammar_file:
            raise InputError("--grammar and --grammar-file both give a grammar; give one")
        grammar = read_file(self.grammar_file) if self.grammar_file else self.grammar or None
        return Shaping(grammar=None if grammar is None else Gbnf.parse(grammar)).under(
            reasoning_budget=self.reasoning_budget,
            reasoning_budget_message=self.reasoning_budget_message,
            reasoning_format=self.reasoning_format,
        )


def _template_in(path: Path) -> str:
    source = read_file(path)
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(settings := json.loads(source), dict):  # Such as tokenizer_config.json.
            source = entry if isinstance(entry := settings.get("chat_template"), str) else ""
    return _checked(source, str(path))


def _checked(source: str, where: str) -> str:
    from opdock_llm.chat import sandbox

    try:
        sandbox.check(source)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    if "messages" not in source:
        raise InputError(f"{where}: this is no chat template, as it never reads `messages`")
    return source


class TemplateChoice(NamedTuple):
    source: str | None
    options: dict[str, Any]
    """Fields of `ChatTemplate`, for whichever template is used."""
    shaping: "Shaping"

    def apply(self, prompter: "Prompter") -> None:
        from opdock_llm.chat import ChatTemplate

        if self.source:
            prompter.template = ChatTemplate(self.source, prompter.vocabulary)
        prompter.template = prompter.template and replace(prompter.template, **self.options)
