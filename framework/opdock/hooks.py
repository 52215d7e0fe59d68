"""The hooks that a plugin may implement. A plugin is a module in the entry-point group `opdock`."""

from collections.abc import Callable, Iterable

import pluggy

from opdock.backend import Backend
from opdock.verdicts import Verdict

GROUP = "opdock"

hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)


@hookspec
def opdock_backends() -> Iterable[Backend]:
    """The plugin's backends."""
    raise NotImplementedError


@hookspec
def opdock_commands() -> Iterable[Callable[..., None]]:
    """Typer functions, each of which becomes the subcommand of its name."""
    raise NotImplementedError


@hookspec(firstresult=True)
def opdock_first_check(device: str) -> Verdict | None:
    """Check for a few seconds a GPU that has no verdict yet, before its first use."""
    raise NotImplementedError
