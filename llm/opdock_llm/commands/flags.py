"""How flags are declared: each is a field of a `FlagGroup`, whose docstring is the flag's help."""

import csv
import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, NamedTuple, dataclass_transform

from typer import Argument, BadParameter, CallbackParam, Context, Option

from opdock import InputError, OpdockError

PREFIX = "LLAMA_ARG_"
ON, OFF = ("on", "1", "true", "enabled"), ("off", "0", "false", "disabled")
AUTO = ("auto", "-1")

_DOCUMENTED_FIELD = re.compile(r'\n    (\w+): .*(?:\n    [ )].*)*\n    """([\s\S]*?)"""')


class Flag(NamedTuple):
    usage: str
    default: Any
    variables: list[str]
    options: dict[str, Any]

    def for_typer(self, help: str, panel: str | None) -> Any:
        names, last = re.findall(r"(?: /)?-\S+", self.usage), self.usage.split()[-1]
        if self.variables and not self.options.get("envvar"):
            help += f" Also from {self.variables[0]}."
        options = {"metavar": None if "-" in last else last, "help": help, **self.options}
        return Option(*names, rich_help_panel=panel, **options) if names else Argument(**options)


def flag(usage: str, default: Any = None, *, env: str = "", **options: Any) -> Any:
    """Declares a flag. `usage` has its spellings and then any value, as in `--ctx-size -c N`.

    `env` has its variables, which may leave out `LLAMA_ARG_`. `options` go to Typer.
    """
    variables = [name if name.startswith("LLAMA_") else PREFIX + name for name in env.split()]
    envvar = variables[0] if len(variables) == 1 else variables or None
    return Flag(usage, default, variables, {"envvar": envvar, **options})


def switch(usage: str, default: bool | None, *, env: str, opposite: str = "") -> Any:
    """Declares a flag with no value, whose variable follows llama-server's rules and not Typer's.

    If the flag has a `--no-` form, `LLAMA_ARG_NO_...` turns it off, whatever that is set to.
    `opposite` is an older variable that turns it off by being on.
    """
    negations = [f"NO_{name}" for name in env.split() if "/" in usage]

    def resolve(context: Context, parameter: CallbackParam, value: bool | None) -> bool | None:
        if _is_typed(context, parameter.name):
            return value
        negated = any(PREFIX + name in os.environ for name in negations)
        if negated or (opposite and _is_on(opposite, False)):
            return False
        for name in reversed(env.split()):
            value = _is_on(name, value)
        return value

    variables = " ".join([env, *negations, opposite])
    return flag(usage, default, env=variables, envvar=None, callback=resolve)


def hidden_flag(usage: str, on_use: Callable[[str, Any], None]) -> tuple[Any, Flag]:
    """A row of a group's `table`, for a flag that only calls `on_use` with its names and value."""
    names = [word for word in usage.split() if word.startswith("-")]

    def callback(value: Any) -> None:
        if value is not None and value is not False:
            on_use(", ".join(names), value)

    kind = bool if usage.endswith(names[-1]) else int | None if usage.endswith(" N") else str | None
    return kind, flag(usage, False if kind is bool else None, callback=callback, hidden=True)


@dataclass_transform(kw_only_default=True)
class FlagGroup:
    """A subclass is a frozen dataclass of flags, which `--help` shows under its `title`.

    A `table` adds fields that are generated: the type and the flag for each name.
    """

    def __init_subclass__(cls, title: str | None = None, table: Mapping[str, Any] = {}) -> None:
        written = {k: (kind, getattr(cls, k)) for k, kind in inspect.get_annotations(cls).items()}
        hints, docs = {}, field_docs(cls) if written else {}
        for name, (kind, each) in {**table, **written}.items():
            hints[name] = Annotated[kind, each.for_typer(docs.get(name, ""), title)]
            setattr(cls, name, field(default=each.default, metadata={"flag": each}))
        cls.__annotations__ = hints
        # Generated methods would slow the start of every command, so all groups share `__init__`.
        dataclass(frozen=True, init=False, repr=False, eq=False)(cls)

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)


def field_docs(cls: type) -> dict[str, str]:
    """The docstring under each field of a class. Python keeps those only in the source."""
    source = Path(inspect.getfile(cls)).read_text("utf-8")
    # Every command pays for this as it starts, and `ast` would take several times as long.
    heads = f"class {cls.__name__}(", f"class {cls.__name__}:"
    body = next(block for block in source.split("\n\n\n") if any(x in block for x in heads))
    return {name: " ".join(doc.split()) for name, doc in _DOCUMENTED_FIELD.findall(body)}


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Turns a function of flag groups into one that takes each flag, as Typer needs.

    A keyword-only parameter gets Typer's context.
    """
    groups, contexts = _groups_of(command), inspect.getfullargspec(command).kwonlyargs

    @functools.wraps(command)
    def flattened(**given: Any) -> None:
        try:
            values = (group(**{x.name: given[x.name] for x in fields(group)}) for group in groups)
            command(*values, **{name: given.get(name) for name in contexts})
        except OpdockError:
            # An error names a flag, which the user may never have typed.
            if read := sorted(variables_of(command) & os.environ.keys()):
                note(f"flags were also read from {', '.join(read)}")
            raise

    flat = [each for group in groups for each in fields(group)]
    parameters = [Parameter(x.name, Parameter.KEYWORD_ONLY, default=x.default) for x in flat]
    parameters += (Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in contexts)
    flattened.__annotations__ = {x.name: x.type for x in flat} | dict.fromkeys(contexts, Context)
    flattened.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return flattened


def flags_of(command: Callable[..., None]) -> dict[str, Flag]:
    """A command's flags, by the names of their fields."""
    return {x.name: x.metadata["flag"] for group in _groups_of(command) for x in fields(group)}


def variables_of(command: Callable[..., None]) -> set[str]:
    """The names of all the variables that a command's flags read."""
    return {name for each in flags_of(command).values() for name in each.variables}


def among(choices: Collection[str]) -> Callable[[str | None], str | None]:
    """A callback that refuses any other value."""

    def check(value: str | None) -> str | None:
        if value is not None and value not in choices:
            raise BadParameter(f"{value!r} is not one of {', '.join(choices)}")
        return value

    return check


def yields_to(*others: str) -> Callable[..., Any]:
    """A callback that drops a variable's value if a flag that sets the same thing is typed."""

    # Click handles all that is on the command line before it reads any variable.
    def resolve(context: Context, parameter: CallbackParam, value: Any) -> Any:
        overridden = any(_is_typed(context, other) for other in others)
        return None if overridden and not _is_typed(context, parameter.name) else value

    return resolve


def comma_list(name: str, text: str) -> list[str]:
    if not all(items := [item.strip() for item in text.split(",")]):
        raise InputError(f"{name} has an empty entry")
    return items


def quoted_lists(name: str, given: list[str] | None) -> list[str]:
    """The entries of comma lists. As in llama.cpp, one that has a comma goes in double quotes."""
    try:
        rows = [next(csv.reader([text])) or [""] for text in given or ()]
    except csv.Error as error:
        raise InputError(f"{name} is no comma list: {error}") from None
    if not all(entries := [entry for row in rows for entry in row]):
        raise InputError(f"{name} has an empty entry")
    return entries


def note(text: str) -> None:
    print(f"opdock: note: {text}", file=sys.stderr)


def _groups_of(command: Callable[..., None]) -> list[Any]:
    parameters = inspect.signature(inspect.unwrap(command)).parameters.values()
    return [x.annotation for x in parameters if x.kind is not Parameter.KEYWORD_ONLY]


def _is_typed(context: Context, parameter: str | None) -> bool:
    source = context.get_parameter_source(parameter or "")
    return source is not None and source.name == "COMMANDLINE"


def _is_on(variable: str, default: bool | None) -> bool | None:
    if (value := os.environ.get(name := PREFIX + variable)) and value not in ON + OFF:
        raise InputError(f"{name} must be one of {', '.join(ON + OFF)}, not {value!r:.40}")
    return value in ON if value else default
