"""The commands with their flags, what they print as JSON, and the environment variables."""

import json
import os
import re
import subprocess
import sys
import tempfile
from enum import Enum
from pathlib import Path
from typing import Any, get_args, get_type_hints
from unittest import mock

from compatibility import MODEL, ROOT
from compatibility.outline import Outline, leaves
from compatibility.surfaces.json_keys import keys_of
from opdock import Verdict, cli, installed

_SHIPPED = ("framework/opdock", "*/opdock_*", "plugins/*/opdock_*")
_VARIABLE = re.compile(r'"((?:OPDOCK|LLAMA|RAY)_[A-Z_]*[A-Z])"')


def describe() -> Outline:
    group = cli.application()
    commands = {f"opdock {name}": _parameters(x) for name, x in sorted(group.commands.items())}
    return {
        "opdock": _parameters(group),
        **commands,
        **_printed(),
        "environment variables": leaves(_variables()),
    }


def _parameters(command: Any) -> Outline:
    """Each spelling of a flag has a line, so that a new one is an addition."""
    arguments = [x for x in command.params if x.param_type_name == "argument"]
    flags = {
        name: x
        for x in command.params
        if x not in arguments
        for name in (*x.opts, *x.secondary_opts)
    }
    named = {f"argument {at}": x for at, x in enumerate(arguments, 1)} | dict(sorted(flags.items()))
    hints = get_type_hints(command.callback)
    return dict(_parameter(name, x, hints.get(x.name)) for name, x in named.items())


def _parameter(name: str, x: Any, hint: Any) -> tuple[str, Outline]:
    if getattr(x, "is_flag", False):
        return name + " (the default)" * (bool(x.default) and name in x.opts), {}
    while get_args(hint):  # An optional one, or a list.
        hint = get_args(hint)[0]
    choices = leaves(member.value for member in hint) if issubclass(hint, Enum) else {}
    line = (
        f"{name} {'CHOICE' if choices else hint.__name__.upper()}"
        + "..." * (x.multiple or x.nargs < 0)
        + f" = {x.default}" * (x.default is not None)
        + " [required]" * x.required
    )
    return line, choices


def _printed() -> Outline:
    def run(*arguments: str | Path) -> Outline:
        command = [sys.executable, "-m", "opdock", *arguments, "--json"]
        return keys_of(json.loads(subprocess.check_output(command)))

    bench = "bench", str(MODEL), "--device=reference", "--prompt=2", "--gen=1", "--runs=1"
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, OPDOCK_HOME=home):
        verdict = Verdict(status="passed", profile="quick", seed=0, date="2000-01-01")
        installed().record(installed().resolve("reference"), verdict)
        return {
            "the keys of opdock devices --json": run("devices"),
            "the keys of opdock bench --json": run(*bench),
            "the keys of opdock bench --ops --json": run(*bench, "--ops"),
        }


def _variables() -> list[str]:
    sources = (path for package in _SHIPPED for path in ROOT.glob(f"{package}/**/*.py"))
    return sorted({name for path in sources for name in _VARIABLE.findall(path.read_text("utf-8"))})
