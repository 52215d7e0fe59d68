"""Opens a model for `opdock conform --model`, with the flags of `run` and `serve`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import typer

from opdock import InputError
from opdock.backend import Device
from opdock_conformance.real_models.runtime import OpenModel
from opdock_llm.commands.flags import with_flags
from opdock_llm.commands.model_flags import ModelFlags
from opdock_llm.measuring.batches import offer

_NAMED_BY_THE_COMMAND = "model_flag", "device", "split_mode", "tensor_split"


@contextmanager
def open_for_conform(model: str, words: Sequence[str], device: Device) -> Iterator[OpenModel]:
    with _parsed(model, words).plan(device) as planned:
        yield offer(planned)


def _parsed(model: str, words: Sequence[str]) -> ModelFlags:
    parsed: list[ModelFlags] = []

    def load(flags: ModelFlags) -> None:
        parsed.append(flags)

    application = typer.Typer(add_completion=False)
    application.command(add_help_option=False)(with_flags(load))
    command = typer.main.get_command(application)
    try:
        context = command.make_context("--model-flags", [*words, "--", model])
    except typer.TyperException as error:
        raise InputError(f"--model-flags: {error.format_message()}") from None
    for option in (x for x in command.params if x.name in _NAMED_BY_THE_COMMAND):
        source = context.get_parameter_source(name := option.name or "")
        if source and source.name == "COMMANDLINE":
            why = "the command names the model, and checks one device at a time"
            raise InputError(f"--model-flags cannot have {option.opts[0]}: {why}")
        context.params[name] = None  # A variable may have set it.
    command.invoke(context)
    return parsed[0]
