"""The `opdock` command: a shell for the plugins' subcommands, and `devices`."""

import faulthandler
import gc
import inspect
import io
import itertools
import json
import re
import sys
import textwrap
import warnings
from collections.abc import Callable
from dataclasses import asdict
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from opdock.backend import INTERFACE, DeviceInfo
from opdock.errors import OpdockError, UnavailableError
from opdock.registry import installed
from opdock.units import format_bytes

BAD_INPUT = 2
_HELP_COLUMN = 26


def devices(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List the plugins, their devices, limits and verdicts, and why a backend has no device."""
    registry = installed()
    listings = registry.listings()

    def describe(info: DeviceInfo) -> dict[str, object]:
        verdict = registry.verdict(info)
        return asdict(info) | {"verdict": asdict(verdict) if verdict else None}

    if as_json:
        plugins = [
            {"name": name, "distribution": source, "problem": registry.problems.get(name)}
            for name, source in registry.plugins.items()
        ]
        backends = [
            asdict(listing) | {"devices": [describe(info) for info in listing.devices]}
            for listing in listings
        ]
        print(
            json.dumps({"interface": INTERFACE, "plugins": plugins, "backends": backends}, indent=2)
        )
        return
    for listing in listings:
        if listing.problem:
            print(f"{listing.backend}: no device: {listing.problem}")
        for info in listing.devices:
            whose = "host memory" if info.shares_host_memory else "memory"
            print(f"{info.name}: {info.description}" + (f" ({info.driver})" if info.driver else ""))
            if info.kind == "software":
                print("  a software driver, which is used only when it is named")
            print(
                f"  {format_bytes(info.free_memory)} of {format_bytes(info.total_memory)} {whose} "
                f"free, largest buffer {format_bytes(info.max_buffer)}, alignment {info.alignment}"
                + (", batch-invariant" if info.batch_invariant else "")
            )
            if info.accelerator:
                print("  an accelerator, which leaves some ops to the next device")
            verdict = registry.verdict(info)
            print(f"  conformance: {verdict or 'not checked'}")
            for declared in verdict.numerics if verdict else ():
                print(f"    {declared}")
    print("\nplugins:")
    for name, source in registry.plugins.items():
        problem = registry.problems.get(name)
        print(
            f"  {name}" + f" ({source})" * bool(source) + f" is broken: {problem}" * bool(problem)
        )


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"opdock {version('opdock')}")
        raise typer.Exit


def _options(
    _: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Run language models on pluggable backends, and check that the backends compute correctly."""


class _PlainFlags:
    """Gives `--help` a default of False, since Typer would import pydantic to validate a None."""

    def get_help_option(self, ctx: Any) -> Any:
        ctx.help_option_names = ["--help", "-h"]
        option = super().get_help_option(ctx)  # type: ignore[misc]
        option.default = False
        return option


class _Group(_PlainFlags, TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for option in self.params:  # All are flags, and those for completion default to None.
            option.default = False
        return super().parse_args(ctx, args)


class _Command(_PlainFlags, TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        """List the flags under their titles. Rich's table and Click's would cut long names."""
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for option in self.get_params(ctx):
            if record := option.get_help_record(ctx):
                plain = "Arguments" if option.param_type_name == "argument" else "Options"
                title = getattr(option, "rich_help_panel", None) or plain
                sections.setdefault(title, []).append(record)
        wrapper = textwrap.TextWrapper(
            formatter.width - _HELP_COLUMN - 4, break_long_words=False, break_on_hyphens=False
        )
        for title in filter(sections.get, sections):
            # Click does not wrap a paragraph that starts with a backspace.
            rows = [(names, f"\b\n{wrapper.fill(text)}") for names, text in sections[title]]
            with formatter.section(title):
                formatter.write_dl(rows, col_max=_HELP_COLUMN)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Read `--a_b` as `--a-b`. Refuse an unknown `-tx`, which Click would read as `-t x`."""
        options = {name: x for x in self.get_params(ctx) for name in (*x.opts, *x.secondary_opts)}
        args = list(args)
        words = iter(enumerate(args))
        for at, word in itertools.takewhile(lambda each: each[1] != "--", words):
            name, equals, value = word.partition("=")
            if name.startswith("--") and name not in options and name.replace("_", "-") in options:
                args[at] = word = name.replace("_", "-") + equals + value
            if word in options and not getattr(options[word], "is_flag", True):
                next(words, None)
            elif re.match("-[a-zA-Z]{2}", word) and name not in options:
                ctx.fail(f"No such option: {word}")
        return super().parse_args(ctx, args)


def application() -> TyperGroup:
    """The command, with every subcommand. One that cannot be added is its plugin's problem."""
    root = typer.Typer(cls=_Group, no_args_is_help=True, rich_markup_mode=None)
    root.callback()(_options)
    group = typer.main.get_command(root)
    assert isinstance(group, TyperGroup)

    def add(function: Callable[..., None]) -> None:
        alone = typer.Typer(add_completion=False, rich_markup_mode=None)
        # Click would truncate a summary that it took from the docstring itself.
        summary = (inspect.getdoc(function) or "").partition("\n\n")[0]
        alone.command(cls=_Command, short_help=summary)(function)
        command = typer.main.get_command(alone)
        if command.name in group.commands:
            raise UnavailableError(f"there is already a command named {command.name!r}")
        group.add_command(command)

    add(devices)
    installed().collect("opdock_commands", add)
    return group


def _printable(message: object) -> str:
    """A message may quote a model's files, which must not get to control the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda x: ascii(x[0])[1:-1], str(message))


def main() -> None:
    faulthandler.enable(2)  # A crash in a backend's native code then says which call it was in.
    warnings.formatwarning = lambda message, *_, **__: f"opdock: warning: {_printable(message)}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A narrow locale must not cost a result.
    try:
        command = application()
        gc.freeze()  # Collecting the imported objects at exit is a fifth of a quick command.
        command(prog_name="opdock")
    except (OpdockError, MemoryError, OSError) as error:
        print(f"opdock: {_printable(error) or 'out of memory'}", file=sys.stderr)
        sys.exit(BAD_INPUT)
