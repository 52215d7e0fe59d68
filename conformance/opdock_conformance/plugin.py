"""The plugin's entry point."""

import sys
from collections.abc import Callable

from opdock import OpdockError, Verdict, hookimpl

_FIRST_TIMEOUT = 180
"""Nobody can raise it, and a driver may have kernels to compile."""


@hookimpl
def opdock_commands() -> list[Callable[..., None]]:
    from opdock_conformance import commands

    return [commands.conform, commands.replay, commands.new_backend]


@hookimpl
def opdock_first_check(device: str) -> Verdict | None:
    from opdock_conformance.checker import run
    from opdock_conformance.layers import SUBJECTS
    from opdock_conformance.results import Settings

    print(f"opdock: checking {device} before its first use", file=sys.stderr)
    subjects = [x for x in SUBJECTS if x.layer in ("ops", "graphs") or x.name == "dialogue"]
    try:
        report = run(device, subjects, Settings("first use", 0, _FIRST_TIMEOUT))
    except OpdockError:
        return None  # It does not open, which the caller is about to hear for itself.
    if report.interrupted:
        raise KeyboardInterrupt
    # Its memory may be full only for now.
    return None if any(result.starved for result in report.results) else report.verdict
