"""A preset's keys, and the router's own command line, as arguments for a model's `opdock serve`."""

import difflib
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import redirect_stderr
from typing import Any, NamedTuple

from typer import Context, TyperException

from opdock import InputError, OpdockError
from opdock_llm.commands.flags import OFF, ON, PREFIX, flags_of
from opdock_llm.server.errors import log
from opdock_llm.server.router.preset_file import Pair

PRESET_ONLY = "load-on-startup", "stop-timeout", "dedup-cache-models"
"""The keys that are no flag of `serve`."""
BEHIND_ROUTER = (
    *("path", "api-prefix", "reuse-port"),
    *("cors-origins", "cors-methods", "cors-headers", "cors-credentials"),
    *("tools", "tools-runtime", "agent", "ag", "mcp-servers-config", "mcp-servers-json"),
)
"""llama-server's flags for its own HTTP front. In a model's process they reach no client."""

_FREE_TEXT = "TEXT", "JINJA", "GBNF"
"""The kinds of value in which even a `;` after a space may be meant as text."""
_NEGATION = f"{PREFIX}NO_"
_FLAG_OF_VARIABLE = {
    "endpoint-metrics": "metrics",
    "endpoint-props": "props",
    "static-path": "path",
    "checkpoint-min-spacing-nt": "checkpoint-min-step",
    "spec-draft-cache-type-k": "spec-draft-type-k",
    "spec-draft-cache-type-v": "spec-draft-type-v",
}
"""The variables of flags with no effect, where they are not named after their flags."""


class Setting(NamedTuple):
    where: str
    value: str = ""
    arguments: Sequence[str] = ()


Settings = dict[str, Setting]
"""By the name of the flag's field, so that two spellings of one flag replace each other."""


class _Spelling(NamedTuple):
    name: str
    negated: bool = False


class PresetKeys:
    """Knows the flags of the `serve` that was invoked. `check` takes them, and refuses bad ones."""

    def __init__(self, invocation: Context, check: Callable[..., None]) -> None:
        self._invocation, self._check = invocation, check
        options = (x for x in invocation.command.params if x.opts[0].startswith("-"))
        self._options: dict[str, Any] = {option.name: option for option in options}
        self.variables = {name: flag.variables for name, flag in flags_of(check).items()}
        """The variables of each flag."""
        self._spellings: dict[str, _Spelling] = {}
        for name, option in self._options.items():
            self._spellings |= {x.lstrip("-"): _Spelling(name) for x in option.opts}
            self._spellings |= {x.lstrip("-"): _Spelling(name, True) for x in option.secondary_opts}
            for variable in self.variables[name]:
                negated = variable.startswith(_NEGATION) and bool(option.secondary_opts)
                self._spellings[variable] = _Spelling(name, negated)
        self._spellings |= {name: _Spelling(name) for name in (*PRESET_ONLY, *BEHIND_ROUTER)}

    def typed(self) -> Iterator[tuple[str, Setting]]:
        """The flags on the router's command line."""
        for name, option in self._options.items():
            source, value = (
                self._invocation.get_parameter_source(name),
                self._invocation.params[name],
            )
            if source and source.name == "COMMANDLINE" and value is not None:
                yield name, self.setting(name, value, option.opts[0])

    def read(self, pair: Pair) -> tuple[str, Setting]:
        key = pair.key.upper()
        key = key if key.startswith("LLAMA_") else key.lower().replace("_", "-")
        if len(key) == 1 or pair.key in self._spellings:  # -C is not -c, and -Cb is not -cb.
            key = pair.key
        if key not in self._spellings and key.startswith(PREFIX):
            key = key.removeprefix(PREFIX).lower().replace("_", "-")
            key = _FLAG_OF_VARIABLE.get(key, key)
        # Some switches have only one of their two forms here, and `false` may ask for that one.
        opposite = key.removeprefix("no-") if key.startswith("no-") else f"no-{key}"
        if key in self._spellings:
            name, negated = self._spellings[key]
        elif opposite in self._spellings and pair.value.lower() in (*OFF, "no"):
            name, negated = self._spellings[opposite].name, not self._spellings[opposite].negated
        else:
            close = difflib.get_close_matches(pair.key.lower(), self._spellings, n=1, cutoff=0.7)
            hint = f"; the nearest is {close[0]}" if close else ""
            raise InputError(f"{pair.where}: `opdock serve` has no such flag{hint}")
        setting, option = Setting(pair.where, pair.value), self._options.get(name)
        if pair.comment[:1].strip() or (pair.comment and option and option.metavar in _FREE_TEXT):
            how = "put the value in quotes to keep the rest"
            log.warning(
                "note: %s: `%s` starts a comment; %s", pair.where, pair.comment.split()[0][0], how
            )
        if option and option.is_flag:
            return name, self.setting(name, is_on(setting) != negated, pair.where)
        if not (option and pair.value):  # An empty value leaves the flag at its default.
            return name, setting
        value: Any = pair.value.lower() if "on|off" in (option.metavar or "") else pair.value
        return name, self.setting(name, value, pair.where)

    def setting(self, name: str, value: Any, where: str) -> Setting:
        """A value is a word of its own after its flag, so it can never be read as another flag."""
        option, arguments = self._options[name], list[str]()
        if option.is_flag:
            return Setting(where, str(value), (option.opts if value else option.secondary_opts)[:1])
        for each in value if option.multiple and not isinstance(value, str) else [value]:
            arguments += option.opts[0], str(each)
        return Setting(where, str(value), arguments)

    def added(self, name: str, earlier: Setting | None, later: Setting) -> Setting:
        """A key that a section may have had before. A flag that can be repeated keeps both."""
        option = self._options.get(name)
        if earlier and option and option.multiple:
            return later._replace(arguments=[*earlier.arguments, *later.arguments])
        # One hidden option stands for several flags with no effect.
        if earlier and earlier.value != later.value and not (option and option.hidden):
            log.warning("note: %s: this replaces the section's earlier value", later.where)
        return later

    def check_alone(self, setting: Setting) -> None:
        """Refuse a value of the wrong type or range, even if no model will end up with it."""
        if setting.arguments and (problem := self._problem(setting.arguments, None)):
            raise InputError(f"{setting.where}: {problem}")

    def check_together(self, settings: Mapping[str, Setting]) -> None:
        """Refuse all that the model's process would refuse before it opens the model."""
        if not (problem := self._problem(arguments_of(settings), self._check)):
            return
        for name, setting in reversed([*settings.items()]):
            others = {key: each for key, each in settings.items() if key != name}
            if self._problem(arguments_of(others), self._check) != problem:
                raise InputError(f"{setting.where}: {problem}")
        raise InputError(problem)

    def _problem(self, arguments: Sequence[str], check: Callable[..., None] | None) -> str | None:
        try:
            with redirect_stderr(io.StringIO()):  # The model's process will print the notes.
                values = self._invocation.command.make_context("serve", [*arguments]).params
                if check:
                    check(**values)
        except TyperException as error:
            return error.message
        except OpdockError as error:
            return str(error)
        return None


def arguments_of(settings: Mapping[str, Setting]) -> list[str]:
    return [word for setting in settings.values() for word in setting.arguments]


def is_on(setting: Setting) -> bool:
    if (value := setting.value.lower()) not in (*ON, "yes", *OFF, "no"):
        raise InputError(f"{setting.where}: must be true or false, not {setting.value!r:.40}")
    return value in (*ON, "yes")
