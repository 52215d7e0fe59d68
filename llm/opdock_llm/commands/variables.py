"""Flags that read llama-server's environment variables.

A flag that takes a value names its variable with Typer's `envvar`. This module has the flags for
which llama-server's rules are not Typer's.
"""

import inspect
import os
from collections.abc import Callable
from typing import Any, get_args

from typer import CallbackParam, Context, Option

from opdock import InputError

PREFIX = "LLAMA_ARG_"
ON, OFF = ("on", "1", "true", "enabled"), ("off", "0", "false", "disabled")
AUTO = ("auto", "-1")


def switch(*names: str, envvar: str, opposite: str | None = None, help: str, **options: Any) -> Any:
    """A flag with no value, whose variable is one of `ON` or `OFF`.

    If the flag has a `--no-` form, `LLAMA_ARG_NO_...` turns it off, whatever that is set to.
    `opposite` is an older variable that turns it off by being on.
    """
    negation = envvar.replace(PREFIX, f"{PREFIX}NO_") if "/" in names[0] else None

    def resolve(context: Context, flag: CallbackParam, value: bool) -> bool:
        if _on_command_line(context, flag.name):
            return value
        if (negation and negation in os.environ) or (opposite and _is_on(opposite, default=False)):
            return False
        return _is_on(envvar, default=value)

    option = Option(*names, callback=resolve, help=f"{help} Also from {envvar}.", **options)
    option.variables = [name for name in (envvar, negation, opposite) if name]
    return option


def cumulative(*names: str, envvar: str, help: str, **options: Any) -> Any:
    """A repeatable flag that adds to the value of its variable, even if that is empty."""

    def resolve(values: list[str] | None) -> list[str]:
        return [*([os.environ[envvar]] if envvar in os.environ else []), *(values or [])]

    option = Option(*names, callback=resolve, help=f"{help} Also from {envvar}.", **options)
    option.variables = [envvar]
    return option


def yields_to(other: str) -> Callable[..., str | None]:
    """A callback that drops a variable's value if `other`, which sets the same thing, is typed."""

    # Click handles all that is on the command line before it reads any variable.
    def resolve(context: Context, flag: CallbackParam, value: str | None) -> str | None:
        overridden = _on_command_line(context, other) and not _on_command_line(context, flag.name)
        return None if overridden else value

    return resolve


def variables_of(command: Callable[..., None]) -> set[str]:
    """The names of all the variables that a command's flags read."""
    names: set[str] = set()
    for parameter in inspect.signature(command).parameters.values():
        option = get_args(parameter.annotation)[1]
        declared = getattr(option, "variables", option.envvar) or []
        names.update([declared] if isinstance(declared, str) else declared)
    return names


def _on_command_line(context: Context, parameter: str | None) -> bool:
    source = context.get_parameter_source(parameter or "")
    return source is not None and source.name == "COMMANDLINE"


def _is_on(variable: str, *, default: bool) -> bool:
    if not (value := os.environ.get(variable)):
        return default
    if value not in ON + OFF:
        raise InputError(f"{variable} must be one of {', '.join(ON + OFF)}, not {value!r:.40}")
    return value in ON
