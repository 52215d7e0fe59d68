"""Flags that several commands share, declared once as the fields of a dataclass."""

import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Callable, Collection
from typing import Any

from typer import BadParameter, Option

from opdock import InputError, OpdockError
from opdock_llm.commands.variables import variables_of


def panel(title: str) -> Callable[..., Any]:
    """Typer's `Option`, for the flags that the help shows under this title."""
    return lambda *names, **options: Option(*names, rich_help_panel=title, **options)


def among(choices: Collection[str]) -> Callable[[str | None], str | None]:
    def check(value: str | None) -> str | None:
        if value is not None and value not in choices:
            raise BadParameter(f"{value!r} is not one of {', '.join(choices)}")
        return value

    return check


def comma_list(flag: str, text: str) -> list[str]:
    if not all(items := [item.strip() for item in text.split(",")]):
        raise InputError(f"{flag} has an empty entry")
    return items


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of each dataclass that `command` takes, in that parameter's place."""
    parameters = inspect.signature(command).parameters
    groups = {
        name: inspect.signature(each.annotation).parameters
        for name, each in parameters.items()
        if isinstance(each.annotation, type) and dataclasses.is_dataclass(each.annotation)
    }
    flat = [
        each.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in parameters.items()
        for each in groups.get(name, {name: parameter}).values()
    ]

    @functools.wraps(command)
    def flattened(**given: Any) -> None:
        for name, fields in groups.items():
            given[name] = parameters[name].annotation(**{key: given.pop(key) for key in fields})
        try:
            command(**given)
        except OpdockError:
            # An error names a flag, which the user may never have typed.
            if read := sorted(variables_of(flattened) & os.environ.keys()):
                note(f"flags were also read from {', '.join(read)}")
            raise

    flattened.__annotations__ = {each.name: each.annotation for each in flat}
    flattened.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    return flattened


def note(text: str) -> None:
    print(f"opdock: note: {text}", file=sys.stderr)
