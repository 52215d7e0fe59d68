"""Run `opdock conform` on a GPU backend, and list the kernels that no run so far has reached."""

import argparse
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from unittest import mock

from opdock import OpdockError, cli, installed
from opdock_conformance import isolation

from . import backends, recording, survey
from .logs import Log

_SHADER = re.compile(r"(\w+)\((.*)\)")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("kernel_reach", description=__doc__)
    add = parser.add_argument
    add("--whole", action="store_true", help="demand each combination of a shader's constants")
    add("folder", type=Path, help="where runs add up")
    add("device", nargs="?", help="without one, only the folder's runs are summed up")
    add("conform", nargs=argparse.REMAINDER, help="the options of `opdock conform`")
    options = parser.parse_args(arguments)
    try:
        logs, status = Log.all_in(options.folder), 0
        if options.device:
            logs = [_survey(options.folder, options.device)]
            status = _conform(options.folder, options.device, options.conform)
    except (OpdockError, OSError) as error:
        parser.error(str(error))
    if not logs:
        parser.error(f"no run is recorded in {options.folder}")
    missing = [_report(log, options.whole) for log in logs]
    _report_the_rest(logs)
    return status or int(any(missing))


def _survey(folder: Path, name: str) -> Log:
    with installed().open(name, vet=False) as device:
        log, planned = Log.of(folder, device.info), survey.planned(device)
        folder.mkdir(parents=True, exist_ok=True)
        log.write("planned", planned)
        log.write("shipped", backends.shipped(device))
    return log


def _conform(folder: Path, device: str, options: Sequence[str]) -> int:
    opener = partial(recording.open_recorded, folder.resolve())
    with (
        mock.patch.object(isolation, "open_unvetted", opener),
        mock.patch.object(sys, "argv", ["opdock", "conform", device, *options]),
    ):
        try:
            cli.main()
        except SystemExit as end:
            return int(end.code or 0)
    return 0


def _parts(names: Iterable[str]) -> set[str]:
    """Each name, but in place of a Vulkan pipeline its shader alone and with each constant."""
    parts = set()
    for name in names:
        if shader := _SHADER.fullmatch(name):
            parts |= {f"{shader[1]}({constant})" for constant in ("", *shader[2].split(", "))}
        else:
            parts.add(name)
    return parts


def _report(log: Log, whole: bool) -> bool:
    """Print what the device's planner names and no run has reached, and say if there is any."""
    planned, ran = log.read("planned"), log.read("ran")
    print(
        f"\n{log.device}: {len(planned & ran)} of the {len(planned)} kernels and fusions "
        f"that its planner names have run, and {len(ran - planned)} others"
    )
    missing = planned - ran if whole else _parts(planned) - _parts(ran)
    _print("never ran", missing)
    return bool(missing)


def _report_the_rest(logs: Sequence[Log]) -> None:
    shipped = {name for log in logs for name in log.read("shipped")}
    met = _parts(name for log in logs for name in (*log.read("planned"), *log.read("ran")))
    if rest := shipped - met:
        print("\nThese are for other devices, or for calls that the survey lacks:")
        _print("not planned", rest)


def _print(label: str, names: Collection[str]) -> None:
    for name in sorted(names):
        print(f"  {label}: {name}")
