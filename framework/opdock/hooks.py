"""The hooks that a plugin may implement. A plugin is a module in the entry-point group `opdock`."""

from collections.abc import Callable, Iterable, Sequence

import pluggy

from opdock.backend import Backend, Step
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


@hookspec
def opdock_strategies() -> Iterable[object]:
    """An `opdock_conformance.OpStrategy` for each op of the plugin's own that is to be tested."""
    raise NotImplementedError


@hookspec(firstresult=True)
def opdock_first_check(device: str) -> Verdict | None:
    """Check a GPU that has no verdict yet, before its first use. Raise if that cannot be done."""
    raise NotImplementedError


@hookspec(firstresult=True)
def opdock_check_workload(
    device: str, name: str, samples: Sequence[Sequence[Step]]
) -> Verdict | None:
    """Check a GPU on the samples of a `Workload` that have not passed yet. There may be none."""
    raise NotImplementedError
